"""Reads training data from an .npz file. The headers are checked before any array is read."""

import math
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from trainrt.cli.model_file import Input
from trainrt.frontend.arrays import dtype_of


class _Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


def read(
    path: Path, inputs: Sequence[Input], target: str
) -> tuple[tuple[NDArray[Any], ...], NDArray[Any]]:
    """The arrays for the inputs, each of the kind that the model takes, and the targets."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {
                member.filename.removesuffix(".npy"): member for member in archive.infolist()
            }
            keys = _keys(list(members), inputs, target)
            headers = {key: _header(archive, members[key], key) for key in keys}
            _check_rows(headers)
            for key, declared in zip(keys, inputs, strict=False):
                _check_input(key, headers[key], declared)
            *arrays, targets = (_array(archive, members[key], key) for key in keys)
            for key, array, declared in zip(keys, arrays, inputs, strict=False):
                _check_range(key, array, declared)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(
            f"'{path}' is damaged, or is not an .npz file ({error}); write it with numpy.savez"
        ) from error
    except ValueError as error:
        raise ValueError(f"'{path}': {error}") from error
    pairs = zip(arrays, inputs, strict=True)
    return tuple(
        a if a.dtype.kind == i.dtype.kind else a.astype(i.dtype) for a, i in pairs
    ), targets


def _keys(present: list[str], inputs: Sequence[Input], target: str) -> list[str]:
    keys = [declared.name for declared in inputs]
    if len(keys) == 1 and keys[0] not in present and "x" in present:
        keys = ["x"]
    if missing := [key for key in keys if key not in present]:
        raise ValueError(
            f"it has the keys {present}, but no array for the model's inputs {missing}; save each "
            "under its input's name" + ", or as 'x'" * (len(keys) == 1)
        )
    if target not in present:
        raise ValueError(
            f"it has the keys {present}, but no targets under '{target}'; name their key with "
            "--target"
        )
    return [*keys, target]


def _header(archive: zipfile.ZipFile, member: zipfile.ZipInfo, key: str) -> _Header:
    with archive.open(member) as file:
        is_first_version = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
        stored = member.file_size - file.tell()
    if dtype.hasobject:
        raise ValueError(
            f"'{key}' holds pickled Python objects, which are never loaded; save it as a "
            "rectangular array of numbers"
        )
    dtype_of(dtype, f"'{key}'")
    if math.prod(shape) * dtype.itemsize != stored:
        raise ValueError(
            f"'{key}' declares the shape {shape}, but has {stored} bytes; save it again"
        )
    return _Header(shape, dtype)


def _check_rows(headers: dict[str, _Header]) -> None:
    rows = {key: header.shape[0] for key, header in headers.items() if header.shape}
    if len(rows) < len(headers) or len(set(rows.values())) > 1 or 0 in rows.values():
        shapes = ", ".join(f"'{key}' {header.shape}" for key, header in headers.items())
        raise ValueError(
            f"expected the same number of rows, at least one, along axis 0 of each array, got "
            f"{shapes}"
        )


def _check_input(key: str, header: _Header, declared: Input) -> None:
    pairs = zip(header.shape[1:], declared.shape[1:], strict=False)
    fits = all(isinstance(expected, str) or extent == expected for extent, expected in pairs)
    if declared.shape and not (fits and len(header.shape) == len(declared.shape)):
        expected = ", ".join(map(str, ["rows", *declared.shape[1:]]))
        raise ValueError(
            f"'{key}' has the shape {header.shape}, but the input '{declared.name}' takes "
            f"({expected}); reshape or transpose it"
        )
    if header.dtype.kind == "f" and declared.dtype.kind in "iub":
        raise ValueError(
            f"'{key}' is {header.dtype}, but the input '{declared.name}' takes {declared.dtype}; "
            f"convert it with .astype('{declared.dtype}')"
        )


def _check_range(key: str, array: NDArray[Any], declared: Input) -> None:
    """Converting to a narrower integer type would wrap around."""
    if declared.dtype.kind not in "iub" or not array.size:
        return
    limits = None if declared.dtype.kind == "b" else np.iinfo(declared.dtype)
    low, high = (limits.min, limits.max) if limits else (0, 1)
    if not low <= int(array.min()) <= int(array.max()) <= high:
        raise ValueError(
            f"'{key}' has values from {array.min()} to {array.max()}, but the input "
            f"'{declared.name}' takes {declared.dtype}, from {low} to {high}; rescale them"
        )


def _array(archive: zipfile.ZipFile, member: zipfile.ZipInfo, key: str) -> NDArray[Any]:
    with archive.open(member) as file:
        array: NDArray[Any] = npy.read_array(file, allow_pickle=False)
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        row = np.unravel_index(np.isfinite(array).argmin(), array.shape)[0]
        raise ValueError(f"'{key}' has NaN or an infinity in row {row}; fill or drop such rows")
    return array
