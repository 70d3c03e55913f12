"""Accepts arrays as users have them."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainrt.frontend.torch_objects import is_torch_tensor
from trainrt.graph import DType

_KINDS = {"f": DType.FLOAT32, "i": DType.INT64, "u": DType.INT64, "b": DType.BOOL}
_LARGEST_INTEGER = 2**63 - 1
UINT64_TYPE_NUMBERS = frozenset({np.dtype(np.uint64).num, np.dtype(np.ulonglong).num})


class DeferredRows:
    """Rows of an array that are gathered only if a program reads them."""

    __slots__ = ("_array", "_rows", "dtype", "ndim", "shape")

    def __init__(self, array: NDArray[Any], rows: NDArray[Any]) -> None:
        self._array, self._rows = array, rows
        self.dtype, self.ndim, self.shape = array.dtype, array.ndim, (len(rows), *array.shape[1:])

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray[Any]:
        return np.asarray(self._array[self._rows], dtype)


def as_array(data: Any, name: str) -> NDArray[Any]:
    """A NumPy array of numbers. Its type and strides are left as they are."""
    array = data if type(data) is np.ndarray and data.dtype.kind in _KINDS else _convert(data, name)
    if array.dtype.num in UINT64_TYPE_NUMBERS:
        check_int64_range(array, name)
    return array


def check_int64_range(unsigned: Any, name: str) -> None:
    largest = np.asarray(unsigned).max(initial=0)
    if largest > _LARGEST_INTEGER:
        raise _make_overflow_error(name, largest)


def convert_to_int64(array: NDArray[Any], name: str) -> NDArray[Any]:
    """Floats are truncated, and must be in range."""
    if array.dtype.kind == "f" and array.size:
        for extreme in float(array.min()), float(array.max()):
            if not -(2**63) <= extreme <= _LARGEST_INTEGER:
                raise _make_overflow_error(name, extreme)
    return array.astype(np.int64, copy=False)


def reject_masked(data: Any, name: str) -> None:
    """NumPy drops the mask when it converts a masked array, or a list of them."""
    masked_module = sys.modules.get("numpy.ma.core")
    if masked_module is None:
        return
    if isinstance(data, list | tuple):
        containers = (list, tuple, masked_module.MaskedArray)
        if any(issubclass(kind, containers) for kind in set(map(type, data))):
            for item in data:
                reject_masked(item, name)
    elif isinstance(data, masked_module.MaskedArray) and masked_module.is_masked(data):
        raise ValueError(f"{name}: got a masked array; fill its gaps first, with .filled(value)")


def _convert(data: Any, name: str) -> NDArray[Any]:
    if is_torch_tensor(data):
        data = data.detach()
        if data.is_floating_point() and data.element_size() < 4:  # NumPy lacks some of these
            data = data.float()
    elif isinstance(data, getattr(sys.modules.get("pandas"), "DataFrame", ())):
        data = _convert_data_frame(data, name)
    if hasattr(data, "toarray"):
        raise TypeError(f"{name}: got a sparse matrix; make each batch dense, with .toarray()")
    reject_masked(data, name)
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ValueError(
            f"{name}: expected a rectangular array, but its rows differ in length; pad them"
        ) from error
    if array.dtype == object and all(
        isinstance(x, int | float | np.number | np.bool_) for x in array.flat
    ):
        array = np.array(array.tolist()).reshape(array.shape)
        if array.dtype == object:  # it holds an integer of more than 64 bits
            raise _make_overflow_error(name, max(array.flat, key=abs))
    dtype_of(array.dtype, name)
    return array


def _convert_data_frame(frame: Any, name: str) -> Any:
    """Left to itself, pandas joins boolean or nullable columns with others as Python objects, and
    uint64 with int64 as floats."""
    dtypes = list(frame.dtypes)
    kinds = {dtype.kind for dtype in dtypes}
    are_native = all(isinstance(dtype, np.dtype) for dtype in dtypes)
    for index, dtype in enumerate(dtypes):
        if dtype.kind not in _KINDS:  # categorical and object columns may hold numbers
            _convert(frame.iloc[:, index], f"{name}, column {frame.columns[index]!r} ({dtype})")
    if not kinds <= _KINDS.keys() or (are_native and len(kinds) <= 1):
        return frame
    for index, dtype in enumerate(dtypes):
        column_name = f"{name}, column {frame.columns[index]!r}"
        if not isinstance(dtype, np.dtype) and frame.iloc[:, index].hasnans:
            raise TypeError(f"{column_name}: got missing values; fill them first, with .fillna()")
        if dtype.kind == "u" and "f" not in kinds:
            check_int64_range(frame.iloc[:, index], column_name)
    return frame.to_numpy("float64" if "f" in kinds else "bool" if kinds == {"b"} else "int64")


def _make_overflow_error(name: str, integer: Any) -> OverflowError:
    return OverflowError(
        f"{name}: expected integers in the range of int64, got {integer}; use a float dtype, or "
        "reduce the values first"
    )


def dtype_of(dtype: np.dtype[Any], name: str) -> DType:
    """The type that programs read such an array as."""
    if dtype.kind in _KINDS:
        return _KINDS[dtype.kind]
    if dtype.name == "bfloat16":
        return DType.BFLOAT16
    raise TypeError(
        f"{name}: expected real numbers or booleans, got {dtype}; encode text as integers, "
        "fill missing values, and convert with .astype('float32')"
    )


def parse_dtype(dtype: Any, what: str) -> DType:
    """A `dtype=` argument. Every float type is stored as float32, and every integer as int64."""
    if isinstance(dtype, DType):
        return dtype
    try:
        result = dtype_of(np.dtype(dtype), what)
    except TypeError:
        message = f"{what}: expected rt.float32, rt.int64 or rt.bool as a dtype, got {dtype!r}"
        raise TypeError(message) from None
    return DType.FLOAT32 if result is DType.BFLOAT16 else result


def parse_nominal_dtype(dtype: Any, what: str) -> np.dtype[Any]:
    """A `dtype=` argument, with its own width."""
    parse_dtype(dtype, what)
    result: np.dtype[Any] = np.dtype(dtype.value if isinstance(dtype, DType) else dtype)
    if result.num in UINT64_TYPE_NUMBERS:
        raise TypeError(f"{what}: dtype uint64 is not supported; use rt.int64")
    return result.newbyteorder("=") if result.byteorder in "<>" else result


def is_device(argument: Any) -> bool:
    """Whether an argument of `to` is a device, and not a dtype."""
    return str(argument).startswith(("cpu", "cuda", "mps", "xpu", "meta"))


def require_cpu(device: Any, what: str) -> None:
    if device is not None and str(device) != "cpu":
        raise ValueError(f"{what}: trainrt runs on the CPU, got device {device!r}; use 'cpu'")
