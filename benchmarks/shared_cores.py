"""How much two trainings that share two cores slow each other. Two times is the least possible."""

import multiprocessing
import os
import time
from typing import Any

import numpy as np

import trainrt as rt
from trainrt import nn, optim
from trainrt.nn import functional as F

SECONDS = 1.0


def mlp(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))


def cnn() -> nn.Module:
    block = [nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()]
    return nn.Sequential(*block, nn.Conv2d(32, 32, 3, padding=1))


def wide_cnn() -> nn.Module:
    """Its filters outweigh its images, so oneDNN's own threads run the convolutions."""
    return nn.Sequential(
        nn.Conv2d(128, 128, 5, padding=2), nn.ReLU(), nn.Conv2d(128, 128, 5, padding=2)
    )


def lstm(width: int) -> nn.Module:
    class Outputs(nn.LSTM):
        def forward(self, x: Any) -> Any:
            return super().forward(x)[0]

    return Outputs(width, width)


CASES = {
    "mlp-small": (lambda: mlp(128), (64, 128), "auto"),
    "mlp-large": (lambda: mlp(1024), (256, 1024), "auto"),
    "cnn": (cnn, (32, 32, 16, 16), "auto"),
    "wide cnn": (wide_cnn, (4, 128, 8, 8), "auto"),
    "cnn, batch 1": (
        lambda: nn.Sequential(
            nn.Conv2d(32, 32, 5, padding=2), nn.ReLU(), nn.Conv2d(32, 32, 5, padding=2)
        ),
        (1, 32, 16, 16),
        "auto",
    ),
    "lstm": (lambda: lstm(64), (50, 32, 64), "auto"),
    "wide lstm": (lambda: lstm(512), (50, 1, 512), "auto"),
    "transformer": (lambda: nn.TransformerEncoderLayer(128, 4, 256), (32, 16, 128), "auto"),
    "cnn, onednn": (cnn, (32, 32, 16, 16), "onednn"),
}


def seconds_a_step(trainer: rt.Trainer, x: Any) -> float:
    start, steps = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < SECONDS:
        trainer.step(x, x)
        steps += 1
    return elapsed / steps


def work(index: int, barrier: Any) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    rt.set_num_threads(2)
    for name, (make, shape, kernels) in CASES.items():
        model, x = make(), np.random.default_rng(0).standard_normal(shape, np.float32)
        trainer = rt.Trainer(model, F.mse_loss, optim.Adam(model.parameters()), kernels=kernels)
        trainer.step(x, x)
        for turn in range(2):
            barrier.wait()
            if turn == index:
                alone = seconds_a_step(trainer, x)
        barrier.wait()
        shared = seconds_a_step(trainer, x)
        print(f"{name:14}{alone * 1e6:10.0f}{shared * 1e6:10.0f}{shared / alone:8.2f}", flush=True)


def main() -> None:
    print(f"{'µs a step':14}{'alone':>10}{'shared':>10}{'ratio':>8}", flush=True)
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(2)
    workers = [context.Process(target=work, args=(index, barrier)) for index in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()


if __name__ == "__main__":
    main()
