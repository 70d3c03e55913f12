"""One rank's part of the data of a data-parallel `fit`."""

from collections.abc import Iterator
from itertools import chain, repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainrt.training.batches import Arrays, Batch, Source
from trainrt.training.ranks import Ranks

_NOTHING: Batch = (np.empty(0), None, 0)


def with_own_batch_size(source: Source, ranks: Ranks) -> Source:
    """The same rows, in batches of the size of this rank's share of one."""
    if not isinstance(source, Arrays):
        return source
    size = len(range(ranks.rank, source.batch_size, ranks.size))
    return Arrays(source.structure, source.arrays, max(size, 1))


def shares_of_batches(
    own: Arrays, batch_size: int, order: NDArray[Any] | None, start: int, ranks: Ranks
) -> Iterator[Batch]:
    """The ranks take a batch's rows in turn. Each share comes with the whole batch's size."""
    order = np.arange(start, own.rows) if order is None else order[start:]
    is_own = np.arange(batch_size) % ranks.size == ranks.rank
    shares = own.batches(order[np.resize(is_own, len(order))])
    for first in range(0, len(order), batch_size):
        x, y, _ = next(shares, _NOTHING)
        yield x, y, min(batch_size, len(order) - first)


def until_all_end(own: Iterator[Batch], ranks: Ranks) -> Iterator[Batch]:
    """A rank whose iterable has ended goes on with empty batches."""
    for x, y, rows in chain(own, repeat(_NOTHING)):
        total = int(ranks.meet("fit's batch", rows).sum())
        if not total:
            return
        yield x, y, total


def whole_batches(source: Source, ranks: Ranks) -> Iterator[Batch]:
    """For validation, where the ranks take batches in turn."""
    if not isinstance(source, Arrays):
        return source.batches()
    rows = np.arange(source.rows)
    return source.batches(rows[rows // source.batch_size % ranks.size == ranks.rank])
