"""Computes a model's frozen prefix once for each sample, and adds the results to its batches."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32

from trainrt.frontend import trees
from trainrt.frontend.arrays import DeferredRows
from trainrt.frontend.compiled import Compiled
from trainrt.frontend.guards import UnrestorableStateError
from trainrt.runtime import Guards
from trainrt.training.batches import Arrays, Batch, Source
from trainrt.training.prefix_graph import Cacheable, WithCached

DEFAULT_BUDGET = 2 << 30
MAX_REFILLS_AFTER_EDITS = 1  # data that keeps changing is cheaper to leave uncached


# Called between the batches of a fill. If it returns True, the fill is abandoned.
type AbortCheck = Callable[[], bool]


def with_caches(
    prefix: Compiled,
    budget: float,
    training: Source,
    validation: Source | None,
    should_abort: AbortCheck,
) -> tuple[Source, Source | None]:
    """The training rows have the first claim on the budget. A list column is traced as constants,
    which differ between batches, so data that has one is not cached."""
    if not isinstance(training, Arrays) or training.has_list_columns:
        return training, validation
    cached = CachingArrays(training, prefix, lambda: budget, should_abort)
    if isinstance(validation, Arrays) and not validation.has_list_columns:
        validation = CachingArrays(validation, prefix, lambda: budget - cached.nbytes, should_abort)
    return cached, validation


class CachingArrays(Arrays):
    """Lives for one call of `fit`. Each pass over it first brings the cache up to date."""

    def __init__(
        self,
        source: Arrays,
        prefix: Compiled,
        budget: Callable[[], float],
        should_abort: AbortCheck,
    ) -> None:
        super().__init__(source.structure, source.arrays, source.batch_size)
        self._budget = budget
        self._prefix = prefix
        self._should_abort = should_abort
        self._results: list[NDArray[Any]] = []
        self._key: bytes | None = None  # of the prefix that the results came from
        self._weights = Guards()
        self._row_checksums = np.empty(0, np.uint32)  # of the cached rows of x, if they may change
        self._edit_count = 0  # the number of fills that an edit of x has invalidated
        x_leaves: list[Any] = []
        x = trees.unflatten(self.structure, iter(self.arrays))[0]
        trees.flatten(x, x_leaves, trees.data_leaf)
        self._x_array_count = len(x_leaves)

    @property
    def nbytes(self) -> int:
        return sum(result.nbytes for result in self._results)

    def batches(self, order: NDArray[Any] | None = None, start: int = 0) -> Iterator[Batch]:
        self.refresh()
        return (
            self._cached_batches(order, start) if self._results else super().batches(order, start)
        )

    def _cached_batches(self, order: NDArray[Any] | None, start: int) -> Iterator[Batch]:
        order = np.arange(self.rows) if order is None else order
        for first in range(start, len(order), self.batch_size):
            rows = order[first : first + self.batch_size]
            x, y = self._deferred(rows)
            if self._key is not None and self.may_change and self._are_rows_edited(rows):
                self._results, self._key = [], None
                self._edit_count += 1
            if self._key is not None and self._weights.hold():
                results = tuple([result.take(rows, 0) for result in self._results])
                y = WithCached(y, results, self._key)
            yield x, y, len(rows)

    def _deferred(self, rows: NDArray[Any]) -> Any:
        """A batch whose arrays are gathered only if the program reads them."""
        leaves = (DeferredRows(array, rows) if array.ndim else array for array in self.arrays)
        return trees.unflatten(self.structure, leaves)

    def refresh(self) -> None:
        size = min(self.batch_size, self.rows)
        cacheable: Cacheable | None = None
        with suppress(UnrestorableStateError):
            variant, _, _ = self._prefix.prepare(self._deferred(np.arange(size)), is_dry_run=True)
            cacheable = variant.result if variant.is_reusable else None
        if (
            cacheable is None
            or cacheable.row_bytes * self.rows > self._budget()
            or self._edit_count > MAX_REFILLS_AFTER_EDITS
        ):
            self._results, self._key = [], None
            return
        if cacheable.key == self._key and self._weights.hold():
            return
        self._results, self._key, self._weights = [], None, Guards()
        for storage in cacheable.state:
            self._weights.watch_bytes(storage.version)
        self._results = self._computed(size)
        self._key = cacheable.key if self._results else None

    def _computed(self, size: int) -> list[NDArray[Any]]:
        """In row order and at one batch size, so that a resumed run gets the same bits."""
        results: list[NDArray[Any]] = []
        self._row_checksums = np.empty(self.rows if self.may_change else 0, np.uint32)
        for first in range(0, self.rows, size):
            if self._should_abort():
                return []
            first = min(first, self.rows - size)
            rows = np.arange(first, first + size)
            if self.may_change:
                self._row_checksums[rows] = self._compute_row_checksums(rows)
            _, program, inputs = self._prefix.prepare(self._deferred(rows), is_dry_run=True)
            parts = program.run(inputs)
            results = results or [np.empty((self.rows, *p.shape[1:]), p.dtype) for p in parts]
            for result, part in zip(results, parts, strict=True):
                result[first : first + size] = part
        return results

    def _are_rows_edited(self, rows: NDArray[Any]) -> bool:
        return bool(self._compute_row_checksums(rows) != self._row_checksums[rows].tolist())

    def _compute_row_checksums(self, rows: NDArray[Any]) -> list[int]:
        checksums, indices = [0] * len(rows), rows.tolist()
        for array in self.arrays[: self._x_array_count]:
            contents: Iterable[Any]
            if not array.ndim:
                contents = repeat(array.tobytes())
            else:
                contents = (array[index].tobytes() for index in indices)
            checksums = list(map(crc32, contents, checksums, strict=False))
        return checksums
