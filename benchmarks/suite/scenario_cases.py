"""Jobs other than a steady training step, each written once for PyTorch and trainrt.

A case takes a `Library` and returns seconds. It runs in a process of its own.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from suite.convolutional import resnet18
from suite.library import Library
from suite.transformer_cases import JOBS
from suite.workloads import WORKLOADS

rng = np.random.default_rng(0)


def normal(*shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def seconds(job: Callable[[], object]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def median_seconds(job: Callable[[], object]) -> float:
    job()
    deadline, times = time.perf_counter() + 0.5, []
    while len(times) < 5 or time.perf_counter() < deadline:
        times.append(seconds(job))
    return statistics.median(times)


def batch_for(name: str) -> tuple[np.ndarray, np.ndarray]:
    return WORKLOADS[name].inputs()[0], WORKLOADS[name].labels()[0]


def prelu(lib: Library, mode: str) -> float:
    """Forward and both gradients, on 32×64×32×32."""
    x, dy = normal(32, 64, 32, 32), normal(32, 64, 32, 32)
    slopes = normal({"all": 1, "channel": 64, "element": x[0].size}[mode])
    if mode == "element":  # PyTorch has no such mode; each element is a channel instead
        x, dy = x.reshape(32, -1), dy.reshape(32, -1)
    return median_seconds(lib.gradient_job(lib.F.prelu, (x, slopes), dy))


def predict_one(lib: Library, workload: str) -> float:
    """`model(x)` at batch 1."""
    model, x = WORKLOADS[workload].model.build(lib.nn), lib.array(batch_for(workload)[0][:1])
    with lib.inference_mode():
        return median_seconds(lambda: model(x))


def frozen_rnn(lib: Library) -> float:
    """A step of rnn-large with its RNN frozen."""
    model = WORKLOADS["rnn-large"].model.build(lib.nn)
    model.rnn.requires_grad_(False)
    return median_seconds(partial(lib.stepper(model), *batch_for("rnn-large")))


def whole_script(lib: Library) -> float:
    """1,000 steps of lstm-small, with the imports."""
    start = time.perf_counter()
    step = lib.stepper(WORKLOADS["lstm-small"].model.build(lib.nn))
    for x, y in zip(normal(1000, 32, 50, 8), rng.integers(10, size=(1000, 32)), strict=True):
        step(x, y)
    return lib.import_seconds + time.perf_counter() - start


def first_step(lib: Library) -> float:
    """Import, compile and the first step of rnn-small; for PyTorch, its import alone."""
    if lib.is_torch:
        return lib.import_seconds
    build, batch = WORKLOADS["rnn-small"].model.build, batch_for("rnn-small")
    return lib.import_seconds + seconds(lambda: lib.stepper(build(lib.nn))(*batch))


def ragged_lstm(lib: Library) -> float:
    """A step of a bidirectional LSTM(32, 64) on 32 sequences of 10 to 100 steps."""

    class Model(lib.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.rnn = lib.nn.LSTM(32, 64, batch_first=True, bidirectional=True)
            self.head = lib.nn.Linear(128, 10)

        def forward(self, x: Any, lengths: Any) -> Any:
            _, (h, _) = lib.run_ragged(self.rnn, x, lengths)
            return self.head(lib.rt.cat([h[0], h[1]], 1))

    x, y = (normal(32, 100, 32), rng.integers(10, 101, 32)), rng.integers(10, size=32)
    return median_seconds(partial(lib.stepper(Model()), x, y))


def changing_shapes(lib: Library) -> float:
    """3,000 steps of lstm-small with 10 to 200 time steps and 8 to 64 rows, with compilation."""
    step = lib.stepper(WORKLOADS["lstm-small"].model.build(lib.nn))
    x, y = normal(64, 200, 8), rng.integers(10, size=64)
    shapes = zip(rng.integers(8, 65, 3000), rng.integers(10, 201, 3000), strict=True)
    return sum(seconds(partial(step, x[:N, :T].copy(), y[:N])) for N, T in shapes)


def long_lstm(lib: Library, length: int) -> float:
    """A step of lstm-small on longer sequences."""
    step = lib.stepper(WORKLOADS["lstm-small"].model.build(lib.nn))
    return median_seconds(partial(step, normal(32, length, 8), rng.integers(10, size=32)))


def unrolled_cell(lib: Library, length: int, *, first: bool) -> float:
    """A gated cell, written by hand and unrolled: its first step, or a later one."""

    class Model(lib.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.gates = lib.nn.Linear(8 + 64, 4 * 64)
            self.head = lib.nn.Linear(64, 10)

        def forward(self, x: Any) -> Any:
            h = c = x.new_zeros(x.shape[0], 64)
            for x_t in x.unbind(1):
                i, f, g, o = self.gates(lib.rt.cat([x_t, h], 1)).chunk(4, 1)
                c = f.sigmoid() * c + i.sigmoid() * g.tanh()
                h = o.sigmoid() * c.tanh()
            return self.head(h)

    step = partial(lib.stepper(Model()), normal(32, length, 8), rng.integers(10, size=32))
    return seconds(step) if first else median_seconds(step)


def head_only_fit(lib: Library, *, by_hand: bool) -> float:
    """Ten epochs of ResNet-18's head on 256 images of 128×128. PyTorch runs a plain loop, or
    caches the features `by_hand`."""
    model = resnet18(lib.nn).eval().requires_grad_(False)
    model.fc.requires_grad_(True)
    x, y = normal(256, 3, 128, 128), rng.integers(10, size=256)
    if not lib.is_torch:
        trainer = lib.rt.Trainer(model, lib.F.cross_entropy, lib.rt.optim.Adam(model.parameters()))
        return seconds(lambda: trainer.fit(x, y, epochs=10, batch_size=16))

    model.to(memory_format=lib.rt.channels_last)
    x = np.ascontiguousarray(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    step = lib.stepper(model.fc if by_hand else model)
    start = time.perf_counter()
    if by_hand:
        with lib.inference_mode():
            x = np.concatenate([model[:-1](part) for part in lib.array(x).split(16)])
    for _ in range(10):
        for rows in rng.permutation(256).reshape(-1, 16):
            step(x[rows], y[rows])
    return time.perf_counter() - start


CASES: dict[str, Callable[[Library], float]] = {
    **{f"prelu-{mode}": partial(prelu, mode=mode) for mode in ("all", "channel", "element")},
    **{name: lambda lib, job=job: median_seconds(job(lib)) for name, job in JOBS.items()},
    "frozen-rnn": frozen_rnn,
    "head-only-fit": partial(head_only_fit, by_hand=False),
    "head-only-fit-by-hand": partial(head_only_fit, by_hand=True),
    "first-step": first_step,
    "whole-script": whole_script,
    **{
        f"predict-{name}": partial(predict_one, workload=name)
        for name in ("mlp-small", "mlp-large", "lstm-small", "lstm-large", "gru")
    },
    "ragged-lstm": ragged_lstm,
    "changing-shapes": changing_shapes,
    **{f"lstm-{length}": partial(long_lstm, length=length) for length in (50, 500)},
    **{f"unrolled-first-{n}": partial(unrolled_cell, length=n, first=True) for n in (100, 1000)},
    **{f"unrolled-step-{n}": partial(unrolled_cell, length=n, first=False) for n in (100, 1000)},
}
