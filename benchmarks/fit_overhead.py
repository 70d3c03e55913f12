"""How much `fit` on arrays adds to the time of its steps, on mlp-small.

The baseline is a bare loop of `trainer.step` over batches that were cut beforehand. The two take
turns, and the figure is the median of their ratios.
"""

import argparse
import statistics
import time

import numpy as np

import trainrt as rt
from trainrt import nn, optim
from trainrt.nn import functional as F

BATCH, WIDTH, STEPS = 64, 64, 1024


def measure(rows: int, rounds: int, **options: object) -> tuple[float, float, float]:
    """Microseconds for a bare step and for a batch of `fit`, and the median ratio."""
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((rows, WIDTH), np.float32), rng.integers(0, 10, rows)
    hidden = [nn.Linear(WIDTH, 128), nn.PReLU(128), nn.Linear(128, 128), nn.PReLU(128)]
    model = nn.Sequential(*hidden, nn.Linear(128, 10))
    trainer = rt.Trainer(model, F.cross_entropy, optim.Adam(model.parameters()))
    batches = [(x[i : i + BATCH], y[i : i + BATCH]) for i in range(0, rows, BATCH)]
    epochs = max(1, STEPS // len(batches))
    batches *= epochs

    bare, fitted = [], []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        for batch_x, batch_y in batches:
            trainer.step(batch_x, batch_y)
        middle = time.perf_counter()
        trainer.fit(x, y, epochs=epochs, batch_size=BATCH, **{"progress": False} | options)
        bare.append((middle - start) / len(batches) * 1e6)
        fitted.append((time.perf_counter() - middle) / len(batches) * 1e6)
    ratios = [slow / fast for slow, fast in zip(fitted, bare, strict=True)]
    step, fit, ratio = (statistics.median(values[1:]) for values in (bare, fitted, ratios))
    return step, fit, ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--progress", action="store_true", help="draw the bar while timing")
    arguments = parser.parse_args()
    print("  rows  shuffle  step (µs)  fit (µs)  added")
    for rows, shuffle in (1024, True), (8192, True), (65536, True), (65536, False):
        step, fit, ratio = measure(
            rows, arguments.rounds, shuffle=shuffle, progress=arguments.progress
        )
        print(f"{rows:6}  {shuffle!s:7}  {step:9.1f}  {fit:8.1f}  {ratio - 1:5.1%}")


if __name__ == "__main__":
    main()
