"""How much faster several one-thread ranks are than one, on the same global batch.

Run it as `mpiexec -n 2 python benchmarks/scaling.py`. Rank 0 alone, without `comm`, and all ranks
together take turns, and the figure is the median of the ratios of their times.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from mpi4py import MPI

import trainrt as rt
from suite.workloads import LEARNING_RATE, WORKLOADS, Workload
from trainrt import nn, optim
from trainrt.nn import functional as F

TARGET = 1.7  # for two ranks on lstm-large


def stepper(workload: Workload, comm: Any) -> Callable[[int], float]:
    model = workload.model.build(nn)
    model.load_state_dict(workload.initial_weights())
    optimizer = optim.Adam(model.parameters(), LEARNING_RATE)
    trainer = rt.Trainer(model, F.cross_entropy, optimizer, comm=comm)
    own = slice(comm.rank, None, comm.size) if comm else slice(None)
    inputs = [np.ascontiguousarray(x[own]) for x in workload.inputs()]
    labels = [np.ascontiguousarray(y[own]) for y in workload.labels()]
    return lambda n: trainer.step(inputs[n % len(inputs)], labels[n % len(labels)])


def timed(step: Callable[[int], float], numbers: range) -> tuple[float, float]:
    """Seconds a step, and the last loss."""
    start = time.perf_counter()
    losses = [step(number) for number in numbers]
    return (time.perf_counter() - start) / len(numbers), losses[-1]


def wait_asleep(comm: Any) -> None:
    """A spinning rank would slow the one that is being timed alone."""
    request = comm.Ibarrier()
    while not request.Test():
        time.sleep(0.001)
    comm.Barrier()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="lstm-large", choices=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--steps", type=int, default=3, help="in each round")
    options = parser.parse_args()
    comm, workload = MPI.COMM_WORLD, WORKLOADS[options.workload]
    rt.set_num_threads(1)
    alone, together = stepper(workload, None), stepper(workload, comm)
    times = []
    for first in range(0, (options.rounds + 1) * options.steps, options.steps):
        numbers = range(first, first + options.steps)
        one, expected = (0.0, 0.0) if comm.rank else timed(alone, numbers)
        wait_asleep(comm)
        many, loss = timed(together, numbers)
        times.append((one, many, one / many))
    if comm.rank == 0:
        one, many, ratio = map(statistics.median, zip(*times[1:], strict=True))
        print(f"{workload.name}: 1 rank {one * 1e3:.3f} ms, {comm.size} ranks {many * 1e3:.3f} ms")
        print(f"last loss: {expected:.6f} and {loss:.6f}")
        has_target = (workload.name, comm.size) == ("lstm-large", 2)
        print(f"speed-up: {ratio:.2f}×" + f" (target {TARGET}×)" * has_target)


if __name__ == "__main__":
    main()
