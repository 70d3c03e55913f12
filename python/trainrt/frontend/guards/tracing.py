"""Runs user code under a trace, and finds out what it read and what it changed."""

import gc
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from trainrt.frontend.guards.function_caches import clear_traced_tensors
from trainrt.frontend.guards.introspection import has_type
from trainrt.frontend.guards.observer import Observer
from trainrt.frontend.guards.snapshot import StateSnapshot
from trainrt.frontend.sizes import Size, SymbolicSize
from trainrt.frontend.trace import Trace

_locks = [threading.RLock()]
os.register_at_fork(after_in_child=lambda: _locks.__setitem__(0, threading.RLock()))


@contextmanager
def lock_compiler() -> Iterator[None]:
    """One compilation at a time. The collector pauses, or it would take half of a long one."""
    with _locks[0]:
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_collecting:
                gc.enable()


@contextmanager
def guard_trace(
    trace: Trace,
    roots: Sequence[Any],
    *,
    is_dry_run: bool = False,
    previous: StateSnapshot | None = None,
) -> Iterator[Observer]:
    """Activates `trace`, for running `roots`, and adds what they read to `trace.guards`.

    The guards describe the state before the trace, so they fail afterwards if the code changed it.
    A dry run, or an exception, restores that state. With `previous`, the code is not observed, and
    is taken to read what it read then: that is faster, but gives no trace that can be reused.
    """
    with lock_compiler():
        snapshot = StateSnapshot(roots, trace.guards, must_restore=is_dry_run)
        observer = Observer(snapshot)
        if previous:
            snapshot.repeat_walk(previous)
        try:
            observing = nullcontext() if previous else observer.observe(sys._getframe(2))
            with trace.activate(), observing:
                yield observer
            snapshot.generators.reject_draws()
            observer.has_mutation = detect_mutation(trace, snapshot)
        except BaseException:
            for cache in snapshot.function_caches:
                clear_traced_tensors(cache)
            snapshot.restore()
            raise
        if is_dry_run:
            snapshot.restore()


def detect_mutation(trace: Trace, snapshot: StateSnapshot) -> bool:
    """Whether `trace`, which has ended, changed the state in `snapshot`."""
    for cache in snapshot.function_caches:
        clear_traced_tensors(cache)
    if snapshot.guards.hold():
        return False
    _remove_traced_objects(trace, snapshot.take_again())
    return not snapshot.guards.hold()


def kept_tensor_error(name: str) -> RuntimeError:
    return RuntimeError(
        f"a traced tensor was kept in '{name}', but forward is not run at each call, so the tensor "
        "holds no data; return it, or use register_buffer for state that persists"
    )


def _remove_traced_objects(trace: Trace, state: StateSnapshot) -> None:
    """Rejects a tensor that outlives its trace, and turns a size that does into an integer."""
    for name, item in state.tensors:
        if has_type(item, SymbolicSize):
            if item.env is trace.graph.env:
                int(item)
        elif not hasattr(item, "storage") and item._value.graph is trace.graph:
            raise kept_tensor_error(name)
    for _, variable, value in state.list_variables():
        if type(value) is SymbolicSize:
            variable.set_value(int(value))
        elif type(value) in (Size, tuple) and SymbolicSize in map(type, value):
            parts = [int(part) if type(part) is SymbolicSize else part for part in value]
            variable.set_value(type(value)(parts))
