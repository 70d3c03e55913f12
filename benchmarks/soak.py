"""Checks that memory stays flat over many steps with changing shapes, and over many trainers."""

import argparse
import gc
import resource
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

import trainrt as rt
from trainrt import nn, optim
from trainrt.nn import functional as F

READINGS = 10
ALLOWED_GROWTH = 2.0  # MiB, over the second half; caches fill in the first


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.rnn, self.head = nn.GRU(4, 8, batch_first=True), nn.Linear(8, 3)

    def forward(self, x: rt.Tensor) -> rt.Tensor:
        return self.head(F.dropout(self.rnn(x)[0], 0.1).mean(1))


def new_trainer() -> rt.Trainer:
    model = Tagger()
    return rt.Trainer(model, F.cross_entropy, optim.Adam(model.parameters()))


def resident_mebibytes() -> float:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def stays_flat(name: str, count: int, action: Callable[[], None]) -> bool:
    readings = []
    for _ in range(READINGS):
        for _ in range(count // READINGS):
            action()
        readings.append(resident_mebibytes())
    print(f"{count} {name}, MiB:", *(f"{reading:.1f}" for reading in readings), flush=True)
    return readings[-1] - readings[READINGS // 2 - 1] <= ALLOWED_GROWTH


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200_000)
    parser.add_argument("--trainers", type=int, default=1000)
    arguments = parser.parse_args()
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((32, 32, 4), np.float32), rng.integers(3, size=32)

    def step(trainer: rt.Trainer) -> None:
        # Mostly small shapes, with a tail of far more than the caches hold.
        rows, length = rng.integers(1, 33 if rng.random() < 0.02 else 7, size=2)
        trainer.step(x[:rows, :length], y[:rows])

    trainer = new_trainer()
    flat = [
        stays_flat("steps", arguments.steps, lambda: step(trainer)),
        stays_flat("trainers", arguments.trainers, lambda: step(new_trainer())),
    ]
    sys.exit(None if all(flat) else "memory grew")


if __name__ == "__main__":
    main()
