"""Kills a job at random moments of its saves, and checks what each kill leaves.

Every time, the checkpoint must load, must not have gone back, and must hold one step's weights
throughout. No more than one partial file may lie beside it.
"""

import argparse
import multiprocessing
import random
import tempfile
import time
from multiprocessing.synchronize import Event
from pathlib import Path

import numpy as np

import trainrt as rt
from trainrt import nn, optim

WIDTH = 512


def make_trainer() -> rt.Trainer:
    """Each step adds exactly one to every weight, so a mixture of two saves would show."""
    model = nn.Linear(WIDTH, WIDTH, bias=False)
    model.weight.copy_(0)
    return rt.Trainer(model, lambda out, y: -out.sum(), optim.SGD(model.parameters(), lr=1))


def train_and_save(trainer: rt.Trainer, path: Path, saving: Event) -> None:
    while True:
        trainer.step(np.ones((1, WIDTH)))
        saving.set()
        trainer.save(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100, help="that must land inside a save")
    wanted = parser.parse_args().kills
    context, delays = multiprocessing.get_context("fork"), random.Random(0)
    with tempfile.TemporaryDirectory() as directory:
        path, trainer = Path(directory, "run.safetensors"), make_trainer()
        trainer.save(path)
        start = time.perf_counter()
        trainer.save(path)
        save_seconds = time.perf_counter() - start
        kills, partials = 0, set()
        while len(partials) < wanted:
            if kills == 20 * wanted:
                raise SystemExit(f"only {len(partials)} of {kills} kills landed inside a save")
            saving, steps = context.Event(), trainer.steps
            job = context.Process(target=train_and_save, args=(trainer, path, saving))
            job.start()
            saving.wait(60)
            time.sleep(delays.uniform(0, 3 * save_seconds))
            job.kill()
            job.join()
            kills += 1
            trainer.load(path)
            litter = set(path.parent.iterdir()) - {path}
            partials |= litter
            is_whole = (trainer.module.weight.numpy() == trainer.steps).all()
            if trainer.steps < steps or not is_whole or len(litter) > 1:
                raise SystemExit(f"kill {kills} left step {trainer.steps}, {is_whole=}, {litter=}")
        print(
            f"{kills} kills, {len(partials)} of them inside a save: the checkpoint opened whole "
            f"each time and reached step {trainer.steps}, with at most one partial file beside it"
        )


if __name__ == "__main__":
    main()
