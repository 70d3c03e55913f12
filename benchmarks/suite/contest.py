"""Times several engines on one workload, in turns, once their losses agree."""

import logging
import math
import statistics
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import numpy as np

from suite.engines import Engine, Settings
from suite.session import Session, Startup
from suite.worker import Worker
from suite.workloads import Workload

LOSS_TOLERANCE = 1e-3
TRIAL_ROUNDS = 3

log = logging.getLogger(__name__)


class LossMismatchError(Exception):
    """Two engines did not compute the same thing, so their times can't be compared."""


@dataclass
class Result:
    engine: Engine
    settings: Settings
    startup: Startup
    turn_medians: list[float] = field(default_factory=list)
    peak_memory: int = 0

    @property
    def seconds(self) -> float:
        return statistics.median(self.turn_medians)


Entrant = tuple[Worker, Result]


def run_contest(
    workload: Workload, engines: list[Engine], threads: int, rounds: int, turn_seconds: float
) -> list[Result]:
    """The result of each engine at the fastest of its settings."""
    engines = [engine for engine in engines if engine.candidates(workload)]
    with ExitStack() as workers:
        entrants: list[Entrant] = []
        for engine in engines:
            for settings in engine.candidates(workload):
                worker = workers.enter_context(Worker())
                startup = worker.call(Session.start, engine.module, workload, threads, settings)
                if workload.checked_as:
                    twin = replace(workload, model=workload.checked_as)
                    with Worker() as checker:
                        checked = checker.call(
                            Session.start, engine.module, twin, threads, settings
                        )
                    startup = replace(startup, losses=checked.losses)
                entrants.append((worker, Result(engine, settings, startup)))
        check_losses(workload, [result for _, result in entrants])

        finalists = [
            fastest([entrant for entrant in entrants if entrant[1].engine is engine], turn_seconds)
            for engine in engines
        ]

        for _ in range(rounds):
            for worker, result in finalists:
                durations = worker.call(Session.time_steps, turn_seconds)
                result.turn_medians.append(statistics.median(durations))
        for worker, result in finalists:
            result.peak_memory = worker.call(Session.peak_memory)
    return [result for _, result in finalists]


def fastest(entrants: list[Entrant], turn_seconds: float) -> Entrant:
    """The best of short, interleaved trials, so that one slow spell can't cost good settings."""
    best = [math.inf] * len(entrants)
    for _ in range(TRIAL_ROUNDS):
        for index, (worker, _) in enumerate(entrants):
            durations = worker.call(Session.time_steps, turn_seconds / TRIAL_ROUNDS)
            best[index] = min(best[index], statistics.median(durations))
    for (_, result), seconds in zip(entrants, best, strict=True):
        log.info("  trial of %s %s: %.3f ms", result.engine.name, result.settings, seconds * 1e3)
    return entrants[best.index(min(best))]


def check_losses(workload: Workload, results: list[Result]) -> None:
    reference = next((result for result in results if result.engine.is_peer), results[0])
    expected = reference.startup.losses
    for result in results:
        losses = result.startup.losses
        drift = workload.loss_drift * (np.arange(len(losses)) > 0)
        if not np.allclose(losses, expected, rtol=LOSS_TOLERANCE, atol=drift):
            raise LossMismatchError(
                f"{workload.name}: the first losses are {losses} in {result.engine.name} "
                f"{result.settings}, but {expected} in {reference.engine.name}"
            )
