"""Allocates large arrays, and runs the garbage collector when their total size has grown.

A dropped model or trainer is cyclic garbage, since its programs and guards refer back to it. The
collector counts objects and not bytes, so by itself it would let dozens of them accumulate.
"""

import gc
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

# A collection takes up to a few tenths of a second. It runs when the live bytes exceed those after
# the previous one by both of these, so allocating and freeing in a loop triggers at most one.
MIN_GROWTH_BYTES = 128 << 20
_GROWTH_FRACTION = 0.25
_MIN_TRACKED_BYTES = 4096

# Each evicts cache entries that may be the last references to a model. They run before collecting.
eviction_callbacks: list[Callable[[], None]] = []
# Each frees memory that is kept only for reuse. They run before a MemoryError is raised.
release_callbacks: list[Callable[[], None]] = []


class _Accounting:
    """Takes no lock, since a signal handler or a finalizer may allocate. A race between threads
    only moves a collection."""

    def __init__(self) -> None:
        self.live_bytes = 0
        self.baseline_bytes = 0
        self._references: dict[int, tuple[weakref.ref[Any], int]] = {}

    def collect_if_grown(self, size: int) -> None:
        growth = self.live_bytes + size - self.baseline_bytes
        if growth > max(MIN_GROWTH_BYTES, _GROWTH_FRACTION * self.baseline_bytes):
            self.collect_garbage()
            self.baseline_bytes += size

    def collect_garbage(self) -> None:
        for evict_entries in eviction_callbacks:
            evict_entries()
        gc.collect()
        self.baseline_bytes = self.live_bytes

    def track_array(self, array: NDArray[Any]) -> None:
        reference = weakref.ref(array, self._untrack_array)
        self._references[id(reference)] = (reference, array.nbytes)
        self.live_bytes += array.nbytes

    def _untrack_array(self, reference: weakref.ref[Any]) -> None:
        _, size = self._references.pop(id(reference))
        self.live_bytes -= size


_accounting = _Accounting()


def allocate_bytes(size: int, *, zeroed: bool) -> NDArray[np.uint8]:
    _accounting.collect_if_grown(size)
    array: NDArray[np.uint8] = retry_allocation(np.zeros if zeroed else np.empty, size, np.uint8)
    if size >= _MIN_TRACKED_BYTES:
        _accounting.track_array(array)
    return array


def retry_allocation[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Call `function`. After a MemoryError, free unused memory and call it once more."""
    try:
        return function(*arguments)
    except MemoryError:
        pass  # leaving the handler frees what the traceback holds
    free_unused_memory()
    return function(*arguments)


def free_unused_memory() -> None:
    for release_memory in release_callbacks:
        release_memory()
    _accounting.collect_garbage()
