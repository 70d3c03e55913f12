"""Reads and writes safetensors files, without copying their tensors on the way.

The library checks each file that is read. Its own reader copies every tensor, and its writer
gives the disk nothing to do until the end, so the data moves through here.
"""

import json
import mmap
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from trainrt.graph import DType
from trainrt.runtime.storage import numpy_dtype
from trainrt.training import files

type Tensors = dict[str, NDArray[Any]]

_DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{f"F{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    **{f"{kind.upper()}{8 * n}": np.dtype(f"{kind}{n}") for kind in "iu" for n in (1, 2, 4, 8)},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_LENGTH_BYTES = 8  # a file starts with its header's length
_LARGEST_HEADER = 100_000_000  # that the library reads
_WRITEBACK_BYTES = 2 << 20

to_json = json.JSONEncoder(allow_nan=False, check_circular=False, separators=(",", ":")).encode


def can_hold(dtype: np.dtype[Any]) -> bool:
    return dtype in _CODES


def bytes_of(array: NDArray[Any]) -> NDArray[np.uint8]:
    return array.ravel().view(np.uint8)


def write(
    path: Path,
    tensors: Tensors,
    metadata: Mapping[str, str],
    check: Callable[[], None] | None = None,
) -> None:
    """When it returns, the file is on the disk. Until then, `path` is as it was. `check` is as in
    `files.replacing`."""
    header: dict[str, Any] = {"__metadata__": metadata}
    contents, size = [], 0
    # The widest come first, so that every tensor is aligned.
    for name, array in sorted(tensors.items(), key=lambda pair: -pair[1].itemsize):
        code = _CODES.get(array.dtype) or {"bfloat16": "BF16"}[array.dtype.name]
        start, size = size, size + array.nbytes
        header[name] = {"dtype": code, "shape": array.shape, "data_offsets": (start, size)}
        contents.append(bytes_of(array))
    text = to_json(header).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    if len(text) > _LARGEST_HEADER:
        raise ValueError(
            f"cannot write '{path}': its header would take {len(text):,} bytes, but a safetensors "
            f"file's has at most {_LARGEST_HEADER:,}; keep long lists of numbers in arrays"
        )
    start_of_file = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    with files.replacing(path, check) as partial:
        try:
            with partial.open("r+b", buffering=1 << 16) as file:
                _stream(file, [start_of_file, *contents], len(start_of_file) + size)
        except OSError as error:
            raise OSError(f"cannot write '{path}', so it is as it was: {error}") from error


def peek_metadata(path: Path) -> Any:
    """What a file's header says, unchecked. Empty if it has no such header."""
    with path.open("rb", buffering=0) as file, suppress(ValueError, KeyError, TypeError):
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if length <= _LARGEST_HEADER:
            return json.loads(file.read(length).decode())["__metadata__"]
    return {}


def read(path: Path) -> tuple[Tensors, dict[str, str]]:
    """The tensors are read-only views of the mapped file, so copy any that is to be kept."""
    from safetensors import SafetensorError, safe_open

    with path.open("rb", buffering=0) as file:
        try:
            # Not by its name, which a save in another process may have given to a new file by now.
            with safe_open(f"/proc/self/fd/{file.fileno()}", "numpy") as header:
                slices = {name: header.get_slice(name) for name in header.offset_keys()}
                entries = [(name, s.get_dtype(), s.get_shape()) for name, s in slices.items()]
                metadata = header.metadata() or {}
        except SafetensorError as error:
            raise ValueError(
                f"'{path}' is truncated, or is not a safetensors file ({error}); use another copy, "
                "or convert a torch.save file with safetensors.torch.save_model"
            ) from error
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    tensors, offset = {}, _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
    for name, code, shape in entries:
        tensors[name] = np.ndarray(shape, _dtype(path, name, code), data, offset)
        offset += tensors[name].nbytes
    return tensors, metadata


def _stream(file: BinaryIO, contents: Iterable[Any], size: int) -> None:
    """Has the disk write each part while the next is copied, so that little is left for fsync."""
    if size > _WRITEBACK_BYTES:
        with suppress(OSError):  # it only saves time, and a full disk fails the writes too
            os.posix_fallocate(file.fileno(), 0, size)
    written = sent = 0
    for content in contents:
        for start in range(0, len(content), _WRITEBACK_BYTES):
            written += file.write(content[start : start + _WRITEBACK_BYTES])
            if due := (written - sent) // _WRITEBACK_BYTES * _WRITEBACK_BYTES:
                file.flush()
                # Linux starts to write the dirty pages of such a range, and does not wait.
                os.posix_fadvise(file.fileno(), sent, due, os.POSIX_FADV_DONTNEED)
                sent += due


def _dtype(path: Path, name: str, code: str) -> np.dtype[Any]:
    if code == "BF16":
        return numpy_dtype(DType.BFLOAT16)
    if code not in _DTYPES:
        raise ValueError(
            f"'{path}': expected '{name}' to be one of BF16, {', '.join(_DTYPES)}, got {code}; "
            "convert it to float32"
        )
    return _DTYPES[code]
