"""The arena: its size against the bound, with frozen layers, and under a budget."""

import argparse
import statistics
import time
from typing import Any

import trainrt as rt
from suite.report import markdown, milliseconds
from suite.workloads import WORKLOADS
from trainrt import nn, optim
from trainrt.nn import functional as F

ROUNDS = 15


def trainer_for(name: str, frozen: str = "") -> rt.Trainer:
    model = WORKLOADS[name].model.build(nn)
    model.load_state_dict(WORKLOADS[name].initial_weights())
    if frozen:
        rt.freeze(model, frozen)
    return rt.Trainer(model, F.cross_entropy, optim.Adam(model.parameters()))


def batch_for(name: str) -> tuple[Any, Any]:
    return WORKLOADS[name].inputs()[0], WORKLOADS[name].labels()[0]


def megabytes(size: float) -> str:
    return f"{size / 1e6:.1f}"


def bounds(names: list[str]) -> str:
    """The least that a process needs: weights, Adam's two arrays, and the peak of live values."""
    rows = []
    for name in names:
        trainer = trainer_for(name)
        plan = trainer.explain(*batch_for(name))
        state = sum(4 * p.numel() * (1 + 2 * p.requires_grad) for p in trainer.module.parameters())
        sizes = plan.arena_bytes, plan.peak_live_bytes + state
        rows.append(
            [name, *map(megabytes, sizes), f"{plan.arena_bytes / plan.peak_live_bytes:.2f}"]
        )
    return markdown(["Workload", "Arena (MB)", "Process bound (MB)", "Arena / live bytes"], rows)


def variants(name: str, trainers: dict[str, rt.Trainer]) -> list[list[str]]:
    """Each trainer against the first, timed in turns."""
    batch = batch_for(name)
    times: dict[str, list[float]] = {label: [] for label in trainers}
    for _ in range(ROUNDS):
        for label, trainer in trainers.items():
            start = time.perf_counter()
            trainer.step(*batch)
            times[label].append(time.perf_counter() - start)
    figures = [
        (statistics.median(times[k]), t.explain(*batch).arena_bytes) for k, t in trainers.items()
    ]
    return [
        [
            f"{name}{label}",
            milliseconds(seconds),
            f"{seconds / figures[0][0]:.0%}",
            megabytes(size),
            f"{size / figures[0][1]:.0%}",
        ]
        for label, (seconds, size) in zip(trainers, figures, strict=True)
    ]


def with_half_saved(name: str) -> rt.Trainer:
    """Under the largest budget at which forward keeps at most half as much for backward."""
    trainer = trainer_for(name)
    whole = plan = trainer.explain(*batch_for(name))
    while plan.saved_bytes > whole.saved_bytes / 2:
        trainer.memory_budget = plan.arena_bytes - 1
        plan = trainer.explain(*batch_for(name))
    return trainer


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(bounds(list(WORKLOADS)), end="\n\n")
    rows = variants(
        "rnn-large", {"": trainer_for("rnn-large"), ", RNN frozen": trainer_for("rnn-large", "rnn")}
    )
    for name in "resnet18", "mobilenet":
        halved = with_half_saved(name)
        rows += variants(name, {"": trainer_for(name), ", saved activations halved": halved})
    print(markdown(["Step", "ms", "Time", "Arena (MB)", "Arena"], rows))


if __name__ == "__main__":
    main()
