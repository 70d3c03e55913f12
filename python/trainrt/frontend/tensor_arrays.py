"""The arrays that constructors such as `rt.zeros` return outside a trace."""

from typing import Any, cast

import numpy as np
from numpy.lib.stride_tricks import as_strided

from trainrt.frontend.array_methods import make_tensor_method
from trainrt.frontend.arrays import parse_dtype
from trainrt.frontend.state_views import StateView
from trainrt.frontend.trace import current
from trainrt.frontend.values import as_tensor, get_tensor_type

_TENSOR_DTYPES = frozenset(map(np.dtype, ("float32", "int64", "bool")))


class TensorArray(StateView):
    """A writable NumPy array with a tensor's methods, so that a ported `__init__` computes what
    PyTorch does. Arithmetic, indexing and trainrt's functions keep the type."""

    device = "cpu"

    def make_view(self, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        """`offset` and `strides` count elements, from this array's first element."""
        start = as_strided(self, (2,), (offset * self.itemsize if all(shape) else 0,))[1:]
        view = as_strided(start, shape, [stride * self.itemsize for stride in strides])
        if any(size > 1 and not stride for size, stride in zip(shape, strides, strict=True)):
            view.flags.writeable = False  # an expanded tensor
        return view.view(TensorArray)

    def __array_ufunc__(self, ufunc: Any, method: Any, /, *inputs: Any, **kwargs: Any) -> Any:
        result = super().__array_ufunc__(ufunc, method, *inputs, **kwargs)
        if "out" in kwargs or type(result) is not np.ndarray:
            return result
        if result.dtype == np.float64 and not kwargs and np.ndarray not in map(type, inputs):
            result = result.astype(np.float32)  # as in PyTorch, for `arange(n) / n`
        return as_tensor_array(result)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not callable(getattr(get_tensor_type(), name, None)):
            raise AttributeError(f"an array has no attribute '{name}'")
        return make_tensor_method(name).__get__(self)

    def write_random(self, distribution: str, offset: float, scale: float) -> None:
        if current.trace:
            raise RuntimeError(
                "traced code drew random numbers into an array that was made outside it; make the "
                "array a buffer, or use rt.rand_like or rt.randn_like"
            )
        super().write_random(distribution, offset, scale)

    def astype(self, *args: Any, **kwargs: Any) -> Any:
        return np.asarray(self).astype(*args, **kwargs)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        if current.trace:
            return as_tensor(self).to(*args, **kwargs)
        options = [item.dtype if isinstance(item, np.ndarray) else item for item in args]
        return get_tensor_type().to(self, *options, **kwargs)  # type: ignore[arg-type]

    def _get_nominal_dtype(self) -> np.dtype[Any]:
        return np.dtype(parse_dtype(self.dtype, "to").value)

    type = type_as = to

    diagonal = make_tensor_method("diagonal")


def as_tensor_array[Result](result: Result) -> Result:
    """Arrays of a tensor's dtypes, alone or in a tuple, become TensorArrays on the same memory."""
    converted: Any = result
    if type(converted) is np.ndarray and converted.dtype in _TENSOR_DTYPES:
        converted = converted.view(TensorArray)
    elif isinstance(result, tuple):
        items = map(as_tensor_array, result)
        converted = type(converted)(*items) if hasattr(result, "_fields") else tuple(items)
    return cast(Result, converted)
