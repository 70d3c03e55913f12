"""The time of a training step of an imported model, beside the same model written with trainrt.nn.

The two take turns, and the figure is the median of their ratios.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import trainrt as rt


def perceptron(nn: Any) -> Any:
    hidden = [nn.Linear(64, 128), nn.PReLU(128), nn.Linear(128, 128), nn.PReLU(128)]
    return nn.Sequential(*hidden, nn.Linear(128, 10))


def lstm(nn: Any) -> Any:
    class Classifier(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.rnn = nn.LSTM(32, 128, batch_first=True)
            self.head = nn.Linear(128, 10)

        def forward(self, x: Any) -> Any:
            return self.head(self.rnn(x)[0][:, -1])

    return Classifier()


def encoder(nn: Any) -> Any:
    class Classifier(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            layer = nn.TransformerEncoderLayer(128, 4, 512, activation="gelu", batch_first=True)
            self.encoder = nn.TransformerEncoder(layer, 2)
            self.head = nn.Linear(128, 10)

        def forward(self, x: Any) -> Any:
            return self.head(self.encoder(x).mean(1))

    return Classifier()


CASES = {perceptron: (64, 64), lstm: (32, 32, 32), encoder: (16, 32, 128)}


def measure(build: Callable[[Any], Any], seconds: float) -> tuple[float, float, float]:
    """Microseconds for a step of the written and of the imported model, and the median ratio."""
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal(CASES[build], np.float32), rng.integers(0, 10, CASES[build][0])
    written, imported = build(rt.nn), rt.from_torch(build(torch.nn), (x,))
    written.load_state_dict(imported.state_dict())
    loss = rt.nn.functional.cross_entropy
    trainers = [rt.Trainer(m, loss, rt.optim.Adam(m.parameters())) for m in (written, imported)]
    for trainer in trainers:
        trainer.step(x, y)

    times: list[list[float]] = [[], []]
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        for trainer, own in zip(trainers, times, strict=True):
            start = time.perf_counter()
            for _ in range(5):
                trainer.step(x, y)
            own.append((time.perf_counter() - start) / 5 * 1e6)
    ratio = statistics.median(second / first for first, second in zip(*times, strict=True))
    return statistics.median(times[0]), statistics.median(times[1]), ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3, help="for each model")
    seconds = parser.parse_args().seconds
    print("| model | written, µs | imported, µs | ratio |\n|---|---|---|---|")
    for build in CASES:
        written, imported, ratio = measure(build, seconds)
        print(f"| {build.__name__} | {written:.0f} | {imported:.0f} | {ratio:.3f} |")


if __name__ == "__main__":
    main()
