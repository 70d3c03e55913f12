"""Checksums that tell whether a run is given the data that it started on."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32

# Of a larger array, evenly spaced blocks are read, so that a save never waits for a whole disk.
MAX_ARRAY_BYTES = 1 << 30
MAX_BATCH_BYTES = 32 << 10  # read from each array of an iterable's batch, at every step
_BLOCK_BYTES = 256 << 10
_PLAIN_TYPES = (str, bytes, int, float, type(None))


def fingerprint_data(data: Any, checksum: int = 0) -> int:
    """The checksum of nested arrays and plain values, as a program reads them: it depends neither
    on strides, nor on the width of a dtype, nor on the order of a dict's keys."""
    for leaf in _iterate_leaves(data):
        if isinstance(leaf, np.ndarray):
            checksum = _fingerprint_array(leaf, checksum)
        else:
            checksum = crc32(repr(leaf).encode(), checksum)
    return checksum


def fingerprint_batch(data: Any, checksum: int) -> int:
    """A cheaper checksum, which reads the first `MAX_BATCH_BYTES` of each array."""
    if type(data) is not np.ndarray:
        for leaf in _iterate_leaves(data):
            is_array = isinstance(leaf, np.ndarray)
            encoded = np.asarray(leaf) if is_array else np.frombuffer(repr(leaf).encode(), np.uint8)
            checksum = fingerprint_batch(encoded, checksum)
        return checksum
    # Without the size, the same rows in batches of other sizes would have the same checksum.
    checksum = (checksum + data.size) & 0xFFFF_FFFF
    if data.nbytes > MAX_BATCH_BYTES:
        count = MAX_BATCH_BYTES // data.itemsize
        data = data.reshape(-1)[:count] if data.flags.c_contiguous else data.flat[:count]
    return crc32(data.tobytes(), checksum)


def _iterate_leaves(data: Any) -> Iterator[Any]:
    """Arrays, plain values and keys. Other objects have no value that another process shares."""
    if isinstance(data, np.ndarray) and data.dtype.hasobject:
        yield from _iterate_leaves(data.tolist())
    elif isinstance(data, (np.ndarray, *_PLAIN_TYPES)):
        yield data
    elif isinstance(data, Mapping):
        for key in sorted(data, key=str):
            yield from _iterate_leaves((key, data[key]))
    elif isinstance(data, tuple | list):
        for item in data:
            yield from _iterate_leaves(item)


def _fingerprint_array(array: NDArray[Any], checksum: int) -> int:
    checksum = crc32(repr(array.shape).encode(), checksum)
    array = np.atleast_1d(array)
    dtype: np.dtype[Any] = np.dtype(
        {"i": np.int64, "u": np.int64, "b": bool}.get(array.dtype.kind, np.float32)
    )
    row_bytes = max(1, math.prod(array.shape[1:]) * dtype.itemsize)
    block_rows = max(1, _BLOCK_BYTES // row_bytes)
    stride = block_rows * max(1, math.ceil(len(array) * row_bytes / MAX_ARRAY_BYTES))
    with np.errstate(all="ignore"):
        for start in range(0, len(array), stride):
            block = np.ascontiguousarray(array[start : start + block_rows], dtype)
            checksum = crc32(block.reshape(-1).view(np.uint8), checksum)
    return checksum
