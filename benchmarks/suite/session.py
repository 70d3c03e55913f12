"""The measurements that are made inside an engine's own process."""

import importlib
import re
import time
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

from suite.engines import Runner, Settings
from suite.workloads import Workload

CHECKED_STEPS = 5
MIN_TIMED_STEPS = 3


@dataclass(frozen=True)
class Startup:
    import_seconds: float
    first_step_seconds: float
    """Building the model and optimizer, compiling, and one step."""
    losses: list[float]
    caveat: str


class Session:
    """One engine training one workload."""

    def start(self, module: str, workload: Workload, threads: int, settings: Settings) -> Startup:
        weights, inputs, labels = workload.initial_weights(), workload.inputs(), workload.labels()

        before_import = time.perf_counter()
        runner_class = importlib.import_module(module).Runner
        before_build = time.perf_counter()
        self.runner: Runner = runner_class(workload.model, weights, threads, **settings)
        del weights  # the runner has its own, and this copy would count towards its memory
        x, y = self.runner.convert(inputs[0]), self.runner.convert(labels[0])
        losses = [self.runner.step(x, y)]
        after_step = time.perf_counter()

        # On one batch the loss falls quickly, so a wrong gradient or update shows.
        losses += [self.runner.step(x, y) for _ in range(CHECKED_STEPS - 1)]
        self.inputs = cycle([self.runner.convert(array) for array in inputs])
        self.labels = cycle([self.runner.convert(array) for array in labels])
        return Startup(
            before_build - before_import, after_step - before_build, losses, self.runner.caveat()
        )

    def time_steps(self, seconds: float) -> list[float]:
        """The duration of each step in a turn of about `seconds`."""
        durations: list[float] = []
        deadline = time.perf_counter() + seconds
        while len(durations) <= MIN_TIMED_STEPS or time.perf_counter() < deadline:
            x, y = next(self.inputs), next(self.labels)
            start = time.perf_counter()
            self.runner.step(x, y)
            durations.append(time.perf_counter() - start)
        # The first step finds its caches cold and its threads asleep.
        return durations[1:]

    def peak_memory(self) -> int:
        """The process's peak resident bytes. getrusage would count the parent's too."""
        status = Path("/proc/self/status").read_text()
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])

    def fma_peak(self, threads: int) -> float:
        """The machine's peak GFLOP/s."""
        return importlib.import_module("trainrt.runtime").measure_fma_peak(threads)
