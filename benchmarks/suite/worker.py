"""Runs a Session in a process of its own, which uses no CPU between calls."""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, Self

from suite.session import Session

SESSION = Session()


class Worker:
    def __enter__(self) -> Self:
        self.process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        return self

    def __exit__(self, *_: object) -> None:
        self.process.shutdown()

    def call[Result](self, method: Callable[..., Result], *arguments: Any) -> Result:
        """Call a method of the process's Session."""
        return self.process.submit(call_then_settle, method, *arguments).result()


def call_then_settle[Result](method: Callable[..., Result], *arguments: Any) -> Result:
    result = method(SESSION, *arguments)
    wait_until_idle()
    return result


def wait_until_idle(interval: float = 0.02, attempts: int = 250) -> None:
    """Thread pools spin for a while after their last task, which would slow the next engine."""
    for _ in range(attempts):
        before = time.process_time()
        time.sleep(interval)
        if time.process_time() - before < 0.05 * interval:
            return
    raise RuntimeError("This engine's threads spin while idle. Is OMP_WAIT_POLICY set to active?")
