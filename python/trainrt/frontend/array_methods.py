"""Gives array subclasses PyTorch's meaning of the methods that NumPy defines differently."""

from collections.abc import Callable
from typing import Any

import numpy as np

from trainrt.frontend.trace import current
from trainrt.frontend.values import as_tensor, get_tensor_type

_NUMPY_KEYWORDS = frozenset(
    "axis axis1 axis2 ddof dtype initial keepdims kind order out where".split()
)


def make_tensor_method(name: str, *, needs_arguments: bool = False) -> Callable[..., Any]:
    """With `needs_arguments`, NumPy's method is used if there are none, since it then agrees."""

    def call_method(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_numpy_call = kwargs.keys() & _NUMPY_KEYWORDS or (
            needs_arguments and not args and not kwargs
        )
        if is_numpy_call and "dim" not in kwargs and hasattr(np.ndarray, name):
            return getattr(np.asarray(self), name)(*args, **kwargs)
        is_read_in_trace = current.trace and not name.endswith("_")
        operand = as_tensor(self) if is_read_in_trace else self
        return getattr(get_tensor_type(), name)(operand, *args, **kwargs)

    return call_method


class TensorMethods:
    """Each method is PyTorch's, unless it is given one of NumPy's keywords."""

    __slots__ = ()

    argsort = make_tensor_method("argsort")
    cumsum = make_tensor_method("cumsum", needs_arguments=True)
    repeat = make_tensor_method("repeat")
    sort = make_tensor_method("sort")
    std = make_tensor_method("std")
    var = make_tensor_method("var")
    all = make_tensor_method("all", needs_arguments=True)
    any = make_tensor_method("any", needs_arguments=True)
    argmax = make_tensor_method("argmax", needs_arguments=True)
    argmin = make_tensor_method("argmin", needs_arguments=True)
    max = make_tensor_method("max", needs_arguments=True)
    mean = make_tensor_method("mean", needs_arguments=True)
    min = make_tensor_method("min", needs_arguments=True)
    squeeze = make_tensor_method("squeeze")
    sum = make_tensor_method("sum", needs_arguments=True)
