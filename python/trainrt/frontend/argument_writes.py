"""Rejects in-place writes to arguments whose purpose is to change the caller's array.

A program never writes to its inputs. That is invisible to code that uses an input as a temporary,
as `x /= 255` does, but would lose the state of code that is given a cache or an output array.
"""

from collections.abc import Callable
from typing import Any

from trainrt.frontend import trees
from trainrt.frontend.aliasing import Aliased
from trainrt.frontend.values import get_tensor_type
from trainrt.graph import DType, Role, Value


def call_with_checked_writes(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    arguments = {
        name: [(tensor, tensor.value) for tensor in _list_tensors(argument)]
        for name, argument in (*enumerate(args), *kwargs.items())
    }
    result = function(*args, **kwargs)
    for name, tensors in arguments.items():
        for tensor, initial in tensors:
            if tensor.value is not initial and _is_write_lost(tensor, initial, result):
                raise RuntimeError(
                    f"argument {name!r} is written in place and not returned, but the caller's "
                    "array never changes; return the written tensor and pass it to the next call, "
                    "keep it in a buffer, or write to a clone() if it is only a temporary"
                )
    return result


def _is_write_lost(tensor: Aliased, initial: Value, result: Any) -> bool:
    if result is None:
        return True
    if any(each.get_root() is tensor.get_root() for each in _list_tensors(result)):
        return False
    # The first input is data that a layer may overwrite. Another one is state if it receives
    # results that were computed from other inputs.
    first_input = initial.graph.placeholders[0]
    if initial.dtype is not DType.FLOAT32 or first_input in _find_ancestors(initial):
        return False
    return any(
        value is not initial and value.placeholder and value.placeholder.role is Role.INPUT
        for value in _find_ancestors(tensor.value)
    )


def _find_ancestors(value: Value) -> set[Value]:
    found, pending = {value}, [value]
    while pending:
        operands = set(pending.pop().node.operands) - found
        found |= operands
        pending += operands
    return found


def _list_tensors(tree: Any) -> list[Aliased]:
    leaves: list[Any] = []
    tensor_type = get_tensor_type()
    trees.flatten(tree, leaves, lambda item: item if type(item) is tensor_type else None)
    return [leaf for leaf in leaves if type(leaf) is tensor_type]  # arrays are always leaves
