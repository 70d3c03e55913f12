"""Turns users' data into batches. It knows nothing of models or training."""

import math
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainrt.frontend import trees
from trainrt.frontend.arrays import as_array
from trainrt.optim.checks import real_number, whole_number
from trainrt.training.columns import ColumnNames, match_batch_columns, match_row_columns
from trainrt.training.fingerprints import fingerprint_data

DEFAULT_BATCH_SIZE = 32
# Rows are gathered this many bytes at a time: enough to spread NumPy's cost for a call over
# several small batches. From 128 KiB up, malloc may return a chunk's pages to the system, and each
# epoch would fault them in again.
CHUNK_BYTES = 120 << 10

type Batch = tuple[Any, Any, int]  # x, y and the number of rows

# The commonest structures of (x, y), whose batches need no putting together.
_PAIR = trees.flatten((np.empty(0), np.empty(0)), [], trees.data_leaf)
_X_ALONE = trees.flatten((np.empty(0), None), [], trees.data_leaf)

_shufflers = threading.local()


class Arrays:
    """Nested arrays with the same number of rows. Only the rows in use are ever copied."""

    def __init__(self, structure: Any, arrays: list[NDArray[Any]], batch_size: int) -> None:
        self.structure = structure  # of (x, y)
        self.arrays = arrays
        self.batch_size = batch_size
        self.may_change = False  # users' code runs during `fit`, and could write to the arrays
        self.has_list_columns = any(array.dtype.hasobject for array in arrays)
        with_rows = [array for array in arrays if array.ndim]
        self.rows = len(with_rows[0])
        self.is_pair = structure == _PAIR and len(with_rows) == 2 and not self.has_list_columns
        batch_bytes = batch_size * sum([array.nbytes for array in with_rows]) // self.rows
        self._chunk_rows = batch_size * max(1, CHUNK_BYTES // max(1, batch_bytes))
        self._prefetches = True

    def disable_prefetch(self) -> None:
        """Gathers each batch when it is used, so that it has what a callback has just written."""
        self._prefetches = False

    def compute_fingerprint(self) -> str:
        return f"{fingerprint_data(trees.unflatten(self.structure, iter(self.arrays))):08x}"

    def count(self, start: int = 0) -> int:
        """The number of batches from row `start` on."""
        return math.ceil((self.rows - start) / self.batch_size)

    def batches(self, order: NDArray[Any] | None = None, start: int = 0) -> Iterator[Batch]:
        """The rows in `order`, or in their own, from position `start` on."""
        stop = self.rows if order is None else len(order)
        if order is None and 0 < stop - start <= self.batch_size and not self.has_list_columns:
            parts = [array[start:] if array.ndim else array for array in self.arrays]
            x, y = trees.unflatten(self.structure, iter(parts))
            return iter([(x, y, stop - start)])
        whole = stop - (stop - start) % self.batch_size
        starts = [*range(start, whole, self._chunk_rows), *[whole] * (whole < stop), stop]
        # Built from C iterators, so that Python code runs for each chunk and not for each batch.
        return chain.from_iterable(map(self._chunk, repeat(order), starts, starts[1:]))

    def part(self, rows: slice) -> Arrays:
        arrays = [array[rows] if array.ndim else array for array in self.arrays]
        return Arrays(self.structure, arrays, self.batch_size)

    def _chunk(self, order: NDArray[Any] | None, start: int, stop: int) -> Iterator[Batch]:
        size = min(self.batch_size, stop - start)
        count = (stop - start) // size
        columns: list[Iterable[Any]] = []
        for array in self.arrays:
            if not array.ndim:
                columns.append(repeat(array, count))
                continue
            # For any other array, `take` would first copy the whole of it.
            can_take = array.flags.c_contiguous and array.flags.aligned
            column: Iterable[Any]
            if order is None:
                column = array[start:stop].reshape((count, size, *array.shape[1:]))
            elif self._prefetches:
                rows = array.take(order[start:stop], 0) if can_take else array[order[start:stop]]
                column = rows.reshape((count, size, *rows.shape[1:]))
            elif can_take:
                column = map(array.take, order[start:stop].reshape(count, size), repeat(0))
            else:
                column = map(array.__getitem__, order[start:stop].reshape(count, size))
            columns.append(map(np.ndarray.tolist, column) if array.dtype.hasobject else column)
        if self.structure == _PAIR:
            return zip(*columns, repeat(size, count), strict=False)
        if self.structure == _X_ALONE:
            return zip(*columns, repeat(None), repeat(size, count), strict=False)
        pairs = (trees.unflatten(self.structure, iter(row)) for row in zip(*columns, strict=True))
        return ((x, y, size) for x, y in pairs)


class Stream:
    """An iterable that makes its own batches, in its own order."""

    rows = None

    def __init__(self, what: str, iterable: Iterable[Any], column_names: ColumnNames) -> None:
        self._what = what
        self.iterable = iterable
        self._column_names = column_names
        self.is_single_use = isinstance(iterable, Iterator)

    def compute_fingerprint(self) -> str:
        """Of what can be read without iterating: the length, and the contents of a list or of a
        DataLoader's TensorDataset."""
        checksum = 0
        if type(self.iterable) is list:
            for batch in map(self._batch, self.iterable):
                checksum = fingerprint_data(batch, checksum)
        elif tensors := _find_dataset_tensors(self.iterable):
            checksum = fingerprint_data([as_array(tensor, self._what) for tensor in tensors])
        return f"{self.count()} batches, {checksum:08x}"

    def count(self, start: int = 0) -> int | None:
        try:
            return len(self.iterable) if isinstance(self.iterable, Sized) else None
        except TypeError:  # a DataLoader has a length only if its dataset has
            return None

    def batches(self) -> Iterator[Batch]:
        return self.read_batches()

    def read_batches(self, *, may_be_empty: bool = False) -> Iterator[Batch]:
        is_empty = True
        for item in self.iterable:
            is_empty = False
            yield self._batch(item)
        if is_empty and not may_be_empty:
            raise ValueError(f"{self._what}: the iterable gave no batches; is it empty or used up?")

    def _batch(self, item: Any) -> Batch:
        if type(item) is tuple and len(item) == 2:
            x, y = item
            if type(x) is type(y) is np.ndarray and x.ndim and x.dtype.kind != "O" != y.dtype.kind:
                return x, y, len(x)
        parts = list(item) if isinstance(item, tuple | list) else [item]
        if len(parts) not in (1, 2):
            raise ValueError(
                f"{self._what}: expected each batch to be x or (x, y), got {len(parts)} items; "
                "nest them, as in ((tokens, mask), y)"
            )
        # A DataLoader turns tuples into lists.
        x, y = (
            tuple(part) if isinstance(part, list) and _holds_arrays(part) else part
            for part in [*parts, None][:2]
        )
        structure, arrays = _flatten(*match_batch_columns(x, y, self._column_names))
        rows = next((len(array) for array in arrays if array.ndim), 1)
        x, y = trees.unflatten(structure, iter(arrays))
        return x, y, rows


Source = Arrays | Stream


def shuffled_order(key: list[int], rows: int) -> NDArray[Any]:
    """`Generator(Philox(key=key)).permutation(rows)`. Making a generator would cost a small model
    a whole step, so each thread resets one instead."""
    if not vars(_shufflers):
        _shufflers.generator = np.random.Generator(np.random.Philox(key=0))
        _shufflers.start = _shufflers.generator.bit_generator.state
    _shufflers.start["state"]["key"] = key
    _shufflers.generator.bit_generator.state = _shufflers.start
    order = np.arange(rows)
    _shufflers.generator.shuffle(order)
    return order


def source_of(
    what: str, x: Any, y: Any, batch_size: int | None, column_names: ColumnNames | None = None
) -> Source:
    """Tables are matched to `column_names`, which gains the names of those that it lacks."""
    column_names = {} if column_names is None else column_names
    if type(x) is not np.ndarray and _is_stream(x, y):
        _refuse_for_stream(what, y=y, batch_size=batch_size)
        return Stream(what, x, column_names)
    size = (
        DEFAULT_BATCH_SIZE if batch_size is None else whole_number(what, "batch_size", batch_size)
    )
    if isinstance(x, list | range):
        x = as_array(match_row_columns(x, "x", column_names), what)
    if isinstance(y, list | range):
        y = as_array(match_row_columns(y, "y", column_names), what)
    structure, arrays = _flatten(*match_batch_columns(x, y, column_names))
    lengths = [len(array) for array in arrays if array.ndim]
    if not lengths:
        raise TypeError(
            f"{what}: expected arrays, or an iterable of batches, got {type(x).__name__}; wrap a "
            "Dataset in a DataLoader"
        )
    if len(set(lengths)) > 1:
        raise ValueError(
            f"{what}: expected every array to have the same number of rows, got {lengths}; put "
            "samples along axis 0, or pass an iterable of batches"
        )
    if not lengths[0]:
        raise ValueError(f"{what}: expected at least one row, got none")
    if structure not in (_PAIR, _X_ALONE):
        pair = trees.unflatten(structure, iter(arrays))
        x, y = [_convert_list_columns(what, part, lengths[0], size) for part in pair]
        structure, arrays = _flatten_converted(x, y)
    return Arrays(structure, arrays, size)


def training_and_validation(
    x: Any,
    y: Any,
    batch_size: int | None,
    validation_data: Any,
    validation_split: float | None,
    epochs: int,
    column_names: ColumnNames,
) -> tuple[Source, Source | None]:
    training = source_of("fit", x, y, batch_size, column_names)
    validation: Source | None = None
    if validation_split is not None and validation_data is not None:
        raise ValueError("fit: got both validation_data and validation_split; give one")
    if validation_split is not None:
        if isinstance(training, Stream):
            _refuse_for_stream("fit", validation_split=validation_split)
        elif fraction := real_number("fit", "validation_split", validation_split, 1):
            kept = training.rows - round(fraction * training.rows)
            if not 0 < kept < training.rows:
                raise ValueError(
                    f"fit: validation_split={fraction} of {training.rows} rows leaves one side "
                    "empty; choose a fraction that leaves rows on both"
                )
            training, validation = training.part(slice(kept)), training.part(slice(kept, None))
    elif validation_data is not None:
        validation = _validation_source(validation_data, batch_size, column_names)
    for source in training, validation:
        if isinstance(source, Stream) and source.is_single_use and epochs > 1:
            raise ValueError(
                f"fit: a generator or iterator is used up after one epoch, but epochs is {epochs}; "
                "pass a list of batches, a DataLoader, or an object with __iter__"
            )
    return training, validation


def _validation_source(data: Any, batch_size: int | None, column_names: ColumnNames) -> Source:
    is_pair = isinstance(data, list) and len(data) == 2 and _holds_arrays(data)
    parts = list(data) if isinstance(data, tuple) or is_pair else [data]
    if len(parts) not in (1, 2):
        raise ValueError(f"validation_data: expected (x, y), got {len(parts)} items; nest them")
    x, y = [*parts, None][:2]
    batch_size = None if _is_stream(x, y) else batch_size
    return source_of("validation_data", x, y, batch_size, column_names)


def _flatten(x: Any, y: Any) -> tuple[Any, list[NDArray[Any]]]:
    if _is_plain_array(x):
        if y is None:
            return _X_ALONE, [x]
        if _is_plain_array(y):
            return _PAIR, [x, y]
    arrays: list[NDArray[Any]] = []
    pair = tuple([dict(part) if isinstance(part, Mapping) else part for part in (x, y)])
    structure = trees.flatten(pair, arrays, trees.data_leaf)
    return structure, [as_array(a, "an input") if a.dtype.hasobject else a for a in arrays]


def _is_plain_array(data: Any) -> bool:
    """Whether it is an array that needs no conversion and no range check."""
    return type(data) is np.ndarray and data.dtype.kind in "fib"


class _ListColumn(NamedTuple):
    """Python values, one for each row. `Arrays` holds them as an array of objects."""

    values: Sequence[Any]


def _convert_list_columns(what: str, data: Any, row_count: int, batch_size: int) -> Any:
    """Marks each sequence that has no arrays and `row_count` items, so that it is split too."""
    if isinstance(data, dict):
        return {k: _convert_list_columns(what, v, row_count, batch_size) for k, v in data.items()}
    if not isinstance(data, list | tuple | range):
        return data
    if _flatten(data, None)[1]:
        items = [_convert_list_columns(what, item, row_count, batch_size) for item in data]
        kind: Any = type(data)
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    if len(data) != row_count:
        return data
    if isinstance(data, list) or all(isinstance(item, str) for item in data):
        return _ListColumn(data)
    if row_count > batch_size:
        raise ValueError(
            f"{what}: a {type(data).__name__} has one item for each of the {row_count} rows, but "
            "would be passed whole to every batch; make it a list or an array to split it"
        )
    return data


def _flatten_converted(x: Any, y: Any) -> tuple[Any, list[NDArray[Any]]]:
    def convert_leaf(item: Any) -> Any:
        if isinstance(item, _ListColumn):
            return np.fromiter(item.values, object, len(item.values))
        return trees.data_leaf(item)

    arrays: list[NDArray[Any]] = []
    return trees.flatten((x, y), arrays, convert_leaf), arrays


def _find_dataset_tensors(loader: Any) -> Sequence[Any]:
    dataset = getattr(loader, "dataset", None)
    return getattr(dataset, "tensors", ()) if type(dataset).__name__ == "TensorDataset" else ()


def _holds_arrays(items: Iterable[Any]) -> bool:
    return any(getattr(item, "ndim", 0) > 0 for item in items)


def _is_stream(x: Any, y: Any) -> bool:
    if isinstance(x, list):  # of rows, unless its items look like batches
        first = x[0] if x and y is None else None
        if isinstance(first, tuple | list):
            return _holds_arrays(first) or any(isinstance(p, tuple | Mapping) for p in first)
        return isinstance(first, Mapping)
    is_array = hasattr(x, "__array__") or hasattr(x, "toarray")
    is_data = is_array or isinstance(x, tuple | Mapping | str | bytes | range)
    return not is_data and isinstance(x, Iterable)


def _refuse_for_stream(what: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(
                f"{what}: {name} applies to arrays, but x is an iterable that makes its own "
                f"(x, y) batches; leave {name} out"
            )
