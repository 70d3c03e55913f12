"""Looks for cliffs: times randomly drawn models beside PyTorch, through every interface."""

import argparse
import itertools
import logging
import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple

from suite.report import markdown, milliseconds
from suite.sweep_jobs import FILE_INTERFACES, INTERFACES, choose, start, turn
from suite.sweep_models import Case
from suite.worker import Worker

ROUNDS = 3
WORST_SHOWN = 10
TIME_COLUMNS = ["trainrt (ms)", "PyTorch (ms)"]

Times = dict[str, float]


class Timing(NamedTuple):
    ratio: float
    interface: str
    model: str
    ours: float
    theirs: float


def report(results: list[tuple[str, Times, Times]], interfaces: list[str]) -> str:
    timings = [
        Timing(
            theirs[interface] / ours[interface], interface, name, ours[interface], theirs[interface]
        )
        for interface in [*interfaces, "first step"]
        for name, ours, theirs in results
        if interface in ours
    ]
    computing = [t for t in timings if t.interface not in ("first step", *FILE_INTERFACES)]
    on_disk = [t for t in timings if t.interface in FILE_INTERFACES]
    tables = [
        summary_table(timings),
        worst_table("Worst cases", computing),
        worst_table("Worst cases of saving and loading", on_disk),
    ]
    reference = max(ours["reference code"] for _, ours, _ in results)
    note = f"oneDNN's reference code takes at most {reference:.1%} of a step."
    return "\n\n".join(filter(None, [*tables, note]))


def summary_table(timings: list[Timing]) -> str:
    rows = []
    for interface, group in itertools.groupby(timings, lambda timing: timing.interface):
        ratios, _, _, ours, theirs = zip(*group, strict=True)
        figures = statistics.geometric_mean(ratios), min(ratios), max(ratios)
        medians = (milliseconds(statistics.median(times)) for times in (ours, theirs))
        rows.append([interface, str(len(ratios)), *(f"{f:.2f}×" for f in figures), *medians])
    return markdown(["Interface", "Models", "Geometric mean", "Worst", "Best", *TIME_COLUMNS], rows)


def worst_table(title: str, timings: list[Timing]) -> str:
    rows = [
        [model, interface, milliseconds(ours), milliseconds(theirs), f"{ratio:.2f}×"]
        for ratio, interface, model, ours, theirs in sorted(timings)[:WORST_SHOWN]
    ]
    return markdown([title, "Interface", *TIME_COLUMNS, "Ratio"], rows) if rows else ""


def measure(
    workers: dict[str, Worker], seed: int, index: int, interfaces: list[str], folder: Path
) -> list[Times]:
    """Each engine's seconds by interface. They take turns, since a machine's speed drifts."""
    times = [worker.call(start, name, seed, index, folder) for name, worker in workers.items()]
    for interface in interfaces:
        if all(worker.call(choose, interface) for worker in workers.values()):
            rounds = [[worker.call(turn) for worker in workers.values()] for _ in range(ROUNDS)]
            for own, seconds in zip(times, zip(*rounds, strict=True), strict=True):
                own[interface] = statistics.median(seconds)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--models", type=int, default=100, help="how many to draw")
    parser.add_argument("--only", type=int, nargs="+", help="the numbers of the models to run")
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=INTERFACES)
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    results = []
    with Worker() as first, Worker() as second, tempfile.TemporaryDirectory() as folder:
        workers = {"trainrt": first, "torch": second}
        for index in options.only or range(options.models):
            ours, theirs = measure(workers, options.seed, index, options.interfaces, Path(folder))
            results.append((f"{index}: {Case(options.seed, index)}", ours, theirs))
            ratios = [
                f"{name} {theirs[name] / ours[name]:.1f}"
                for name in options.interfaces
                if name in ours
            ]
            logging.info(
                "%s | %s ms | %s",
                results[-1][0],
                milliseconds(theirs.get("step", 0)),
                ", ".join(ratios),
            )
    print(report(results, options.interfaces))


if __name__ == "__main__":
    main()
