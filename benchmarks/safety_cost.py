"""What a step pays for being safe, over the suite.

Each workload takes turns with a bare step on the same weights: a program with no checks for NaN,
which is called directly, with no guards, locks or look at the optimizer's settings.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from unittest import mock

import trainrt as rt
from suite.report import markdown, milliseconds
from suite.workloads import SUITE, WORKLOADS, Workload
from trainrt.ops import effects
from trainrt.training import step_graph

TURN_SECONDS = 0.005


def safe_and_bare(workload: Workload) -> list[Callable[[], float]]:
    model = workload.model.build(rt.nn)
    model.load_state_dict(workload.initial_weights())
    batch = workload.inputs()[0], workload.labels()[0]
    optimizer = rt.optim.Adam(model.parameters(), lr=1e-6)
    safe, bare = (rt.Trainer(model, rt.nn.functional.cross_entropy, optimizer) for _ in range(2))
    safe.step(*batch)
    with mock.patch.object(step_graph, "trace_checks"), mock.patch.object(effects, "check_update"):
        _, program, inputs = bare._programs.update.prepare(batch)
    assert not any(kernel.kind.startswith("check_") for kernel in program.kernels)
    return [lambda: safe.step(*batch), lambda: float(program.run(inputs)[0])]


def turn(step: Callable[[], float]) -> float:
    start, steps = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < TURN_SECONDS:
        step()
        steps += 1
    return elapsed / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=4, help="for each workload")
    seconds = parser.parse_args().seconds
    rows, ratios = [], []
    for name in SUITE:
        steps, turns = safe_and_bare(WORKLOADS[name]), []
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            turns.append([turn(step) for step in steps])
        ratios.append(statistics.median(safe / bare for safe, bare in turns))
        medians = map(statistics.median, zip(*turns, strict=True))
        rows.append([name, *map(milliseconds, medians), f"{ratios[-1] - 1:.1%}"])
    rows.append(["Geometric mean", "", "", f"{statistics.geometric_mean(ratios) - 1:.1%}"])
    print(markdown(["Workload", "Step (ms)", "Bare (ms)", "Cost"], rows))


if __name__ == "__main__":
    main()
