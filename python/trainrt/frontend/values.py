"""Converts between what user code holds (tensors, numbers, arrays) and the graph's values."""

import functools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from trainrt.frontend.arrays import as_array, convert_to_int64, dtype_of
from trainrt.frontend.layouts import make_permuted_layout
from trainrt.frontend.sizes import SymbolicSize
from trainrt.frontend.torch_objects import is_torch_tensor
from trainrt.frontend.trace import active_trace
from trainrt.graph import DType, Extent, Shape, Value
from trainrt.ops import assemble, pointwise, views

if TYPE_CHECKING:
    from trainrt.frontend.tensor import Tensor

MAX_RANK = 16


class Traceable:
    """The base of Tensor, for the modules that Tensor is built from."""

    __slots__ = ()

    @property
    def value(self) -> Value:
        raise NotImplementedError


@functools.cache
def get_tensor_type() -> type[Tensor]:
    from trainrt.frontend.tensor import Tensor  # which imports this module

    return Tensor


class ConstantSource:
    """A proxy for a number that may differ between calls of one program."""

    __slots__ = ()

    def bind_constant(self, index: int) -> Any:
        """Returns the number, which becomes the graph's constant at `index`, unchanged."""
        raise NotImplementedError


def wrap(value: Value) -> Tensor:
    return get_tensor_type()(value)


def wrap_view(base: Any, value: Value) -> Tensor:
    """A tensor that, like a PyTorch view, sees writes to `base` and passes its own on."""
    return get_tensor_type()(value, base if isinstance(base, get_tensor_type()) else None)


def wrap_time_major(value: Value) -> Tensor:
    """A [batch, time, features] result that PyTorch computes with time outermost in memory."""
    tensor = wrap(value)
    tensor.set_layout(make_permuted_layout(value, (1, 0, 2)))
    return tensor


def as_tensor(operand: Any) -> Tensor:
    return operand if isinstance(operand, get_tensor_type()) else wrap(value_of(operand))


def value_of(operand: Any, dtype: DType | None = None) -> Value:
    """With `dtype`, a number or an array is converted directly, and not by way of float32."""
    value = _convert_operand(operand, dtype)
    return value if dtype is None else pointwise.cast(value, dtype)


def _convert_operand(operand: Any, dtype: DType | None) -> Value:
    if isinstance(operand, Traceable):
        return operand.value
    graph = active_trace().graph
    if isinstance(operand, SymbolicSize):
        return views.extent_value(graph, operand.extent)
    if isinstance(operand, ConstantSource):
        operand = operand.bind_constant(len(graph.constants))
    if isinstance(operand, list | tuple) and _holds_tensors(operand):
        return assemble.concatenate([value_of(item, dtype) for item in operand], 0, stacked=True)
    name = f"an operand in layer '{graph.scope}'" if graph.scope else "an operand"
    if operand is None:
        raise TypeError(f"{name}: expected a tensor, an array or a number, got None")
    if getattr(operand, "requires_grad", False) is True and not graph.detached:
        raise _make_lost_gradient_error(operand, name)
    array = as_array(operand, name)
    if dtype is DType.INT64:
        array = convert_to_int64(array, name)
    dtype = dtype or dtype_of(array.dtype, name)
    return graph.constant(array, DType.FLOAT32 if dtype is DType.BFLOAT16 else dtype)


def _make_lost_gradient_error(operand: Any, name: str) -> TypeError:
    if is_torch_tensor(operand):
        return TypeError(
            f"{name}: got a torch.nn.Parameter or another PyTorch tensor that requires a "
            "gradient, which trainrt cannot compute; use trainrt.nn.Parameter to train it, or "
            ".detach() to make it a constant"
        )
    return TypeError(
        f"{name}: got a view of a parameter that was taken outside traced code, so no gradient "
        "would reach the parameter; take the view inside forward, or .clone() it for a constant"
    )


def optional_value(operand: Any) -> Value | None:
    return None if operand is None else value_of(operand)


def float_value(operand: Any, what: str, name: str = "input") -> Value:
    value = value_of(operand)
    pointwise.require_float(what, name, value)
    return value


def as_float_tensor(operand: Any, what: str, name: str = "input") -> Tensor:
    tensor = as_tensor(operand)
    pointwise.require_float(what, name, tensor.value)
    return tensor


def extent_of(size: Any) -> Extent:
    return size.extent if isinstance(size, SymbolicSize) else operator.index(size)


def unpacked(arguments: Sequence[Any], by_keyword: Any = None) -> Sequence[Any]:
    """PyTorch takes f(2, 3), f((2, 3)) and f(size=(2, 3))."""
    if by_keyword is not None:
        if arguments:
            raise TypeError(f"got sizes twice: {tuple(arguments)}, and {by_keyword} by keyword")
        arguments = [by_keyword]
    only_sequence = len(arguments) == 1 and isinstance(arguments[0], list | tuple)
    return arguments[0] if only_sequence else arguments


def shape_of(sizes: Sequence[Any], what: str) -> Shape:
    graph = active_trace().graph
    shape = tuple([extent_of(size) for size in unpacked(sizes)])
    if len(shape) > MAX_RANK or not all(graph.env.at_least(extent, 0) for extent in shape):
        got = graph.env.hints.of(shape)
        raise graph.error(what, f"expected at most {MAX_RANK} sizes, none negative, got {got}")
    return shape


def axis_of(x: Value, dim: Any, what: str, *, extra: int = 0) -> int:
    """`dim` counted from the front. `extra` is the number of axes that the op adds."""
    rank, axis = x.rank + extra, operator.index(dim)
    if not -rank <= axis < rank:
        expected = f"a dim from {-rank} to {rank - 1}" if rank else "no dim"
        message = f"expected {expected} for a tensor of shape {x.sizes}, got {axis}"
        raise x.graph.error(what, message, IndexError)
    return axis % rank


def axes_of(x: Value, dim: Any, what: str) -> list[int]:
    """None, or an empty sequence, stands for all axes."""
    dims = dim if isinstance(dim, list | tuple) else [] if dim is None else [dim]
    if x.rank == 0 and list(dims) in ([0], [-1]):
        return []
    axes = [axis_of(x, one, what) for one in dims]
    if len(set(axes)) != len(axes):
        raise x.graph.error(what, f"expected each dim once, got {dim}")
    return axes or list(range(x.rank))


def _holds_tensors(items: Any) -> bool:
    if isinstance(items, list | tuple):
        return any(map(_holds_tensors, items))
    return isinstance(items, Traceable)


def is_number(operand: Any) -> bool:
    return isinstance(operand, int | float | np.number)
