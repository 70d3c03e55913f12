"""Decorators that let a function over tensors be called outside a trace too."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from trainrt.compiler.target import Target
from trainrt.frontend.aliasing import find_exact_layout
from trainrt.frontend.inference import traceable
from trainrt.frontend.state_views import StateView, WritableState
from trainrt.frontend.tensor_arrays import TensorArray, as_tensor_array
from trainrt.frontend.trace import Trace, current
from trainrt.frontend.values import wrap
from trainrt.graph import DType, View


def tensor_function[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """For a function that writes to no operand. Outside a trace it receives parameters and buffers
    as inputs, so that one program serves all of them."""
    run: Callable[..., Result] = traceable(function)

    @functools.wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if current.trace:
            return function(*args, **kwargs)
        result = run(*_replace_state(args), **{k: _replace_state(v) for k, v in kwargs.items()})
        return (
            result if _has_only_plain_arrays([*args, *kwargs.values()]) else as_tensor_array(result)
        )

    return call


def view_function[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """For a function that may return views of its first operand. Outside a trace, views of a
    parameter, a buffer or a TensorArray share its memory."""
    run = tensor_function(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if current.trace:
            return function(*args, **kwargs)
        if not args and (keyword := next(iter(kwargs.keys() & {"input", "tensor", "data"}), None)):
            args = (kwargs.pop(keyword),)
        source: Any = args[0] if args else None
        if isinstance(source, TensorArray):
            make_view = source.make_view
        elif isinstance(source, WritableState) and source.has_storage:
            make_view = functools.partial(StateView.from_layout, source)
        else:
            return run(*args, **kwargs)
        trace = Trace(Target(1, False))
        with trace.activate():
            root = _make_root_tensor(trace, _replace_state(source))
            result: Any = function(root, *args[1:], **kwargs)
            tensors = result if isinstance(result, tuple) else (result,)
            are_views = all(tensor.get_root() is root for tensor in tensors)
            layouts = list(filter(None, map(find_exact_layout, tensors))) if are_views else []
        if len(layouts) < len(tensors):
            copies: Any = run(*args, **kwargs)
            if are_views:  # that no strides describe, so a write would be lost
                copies.flags.writeable = False
            return copies
        hints = trace.graph.env.hints
        views = [
            make_view(hints[v.offset], hints.of(v.shape), hints.of(v.strides)) for v in layouts
        ]
        return tuple(views) if isinstance(result, tuple) else views[0]

    return call


def accept_numpy_keywords[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """PyTorch takes `axis` for `dim`, and `keepdims` for `keepdim`."""

    @functools.wraps(function)
    def renamed(*args: Any, **kwargs: Any) -> Result:
        for alias, name in ("axis", "dim"), ("keepdims", "keepdim"):
            if alias in kwargs and name not in kwargs:
                kwargs[name] = kwargs.pop(alias)
        return function(*args, **kwargs)

    return renamed


def along_dims[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    return accept_numpy_keywords(tensor_function(function))


def _has_only_plain_arrays(operands: list[Any]) -> bool:
    """Whether there are NumPy arrays among the operands, and nothing with a tensor's methods."""
    kinds = set(map(type, operands))
    for operand in operands:
        if type(operand) in (list, tuple):
            kinds.update(map(type, operand))
    return np.ndarray in kinds and not any(issubclass(kind, WritableState) for kind in kinds)


def _replace_state(item: Any) -> Any:
    """Parameters, buffers and their views become arrays, which are not copied."""
    if isinstance(item, WritableState):
        return np.asarray(item) if isinstance(item, StateView) else item.storage.array  # type: ignore[attr-defined]
    if type(item) in (list, tuple) and any(
        issubclass(kind, WritableState) for kind in set(map(type, item))
    ):
        return type(item)(map(_replace_state, item))
    return item


def _make_root_tensor(trace: Trace, array: Any) -> Any:
    root = wrap(trace.add_input(array.shape, DType(array.dtype.name)))
    strides = tuple([stride // array.itemsize for stride in array.strides])
    root.set_layout(View(0, array.dtype.name, 0, array.shape, strides))
    return root
