"""Memory that outlives calls, and the arena that does not."""

import math
import threading
import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from trainrt.compiler.arena import ALIGNMENT
from trainrt.graph import DType
from trainrt.runtime.allocation import allocate_bytes, retry_allocation


def numpy_dtype(dtype: DType) -> np.dtype[Any]:
    if dtype is DType.BFLOAT16:
        import ml_dtypes  # slow to import, and rarely needed

        narrow: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return narrow
    return np.dtype(dtype.value)


def aligned_array(shape: tuple[int, ...], dtype: DTypeLike, *, zeroed: bool) -> NDArray[Any]:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = allocate_bytes(size + ALIGNMENT, zeroed=zeroed)
    start = -raw.__array_interface__["data"][0] % ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


class Storage:
    """An array at a fixed address, which programs share, and a count of the writes to it."""

    __slots__ = ("__weakref__", "_derived", "array", "version")

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.array = aligned_array(shape, dtype, zeroed=True)
        self.version = np.zeros(1, np.int64)
        self._derived: weakref.WeakValueDictionary[Hashable, Storage] | None = None

    @classmethod
    def holding(cls, contents: NDArray[Any]) -> Storage:
        storage = cls(contents.shape, contents.dtype)
        storage.array[...] = contents
        return storage

    def write(self, contents: ArrayLike, index: Any = ...) -> None:
        self.array[index] = contents
        self.version += 1

    def snapshot(self) -> NDArray[Any]:
        """A read-only copy."""
        contents = retry_allocation(self.array.copy)
        contents.flags.writeable = False
        return contents

    def derived(self, layout: Hashable, shape: tuple[int, ...]) -> Storage:
        """Room for the contents in another layout. Its version is the one that it was made from."""
        if self._derived is None:
            self._derived = weakref.WeakValueDictionary()
        storage = self._derived.get(layout)
        if storage is None:
            storage = self._derived[layout] = Storage(shape, self.array.dtype)
            storage.version[0] = -1
        return storage

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage.holding, (self.array,)


class ThreadArena(threading.local):
    """The one arena that all of a thread's calls use."""

    # It shrinks after this many calls in a row that need less than half of it.
    _SHRINK_AFTER_CALLS = 100

    def __init__(self) -> None:
        self._memory = aligned_array((0,), np.uint8, zeroed=False)
        self._recent_need = 0
        self._small_calls = 0

    def reserve(self, size: int) -> NDArray[Any]:
        capacity = len(self._memory)
        if size > capacity:
            self._resize(size)
        elif 2 * size >= capacity:
            self._small_calls = self._recent_need = 0
        else:
            self._small_calls += 1
            self._recent_need = max(self._recent_need, size)
            if self._small_calls == self._SHRINK_AFTER_CALLS:
                self._resize(self._recent_need)
        return self._memory

    def release_memory(self) -> None:
        self._memory = np.empty(0, np.uint8)
        self._small_calls = self._recent_need = 0

    def _resize(self, size: int) -> None:
        self.release_memory()
        self._memory = aligned_array((size,), np.uint8, zeroed=False)
