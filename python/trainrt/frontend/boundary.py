"""Where arrays become traced tensors, and tensors become a program's results."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from trainrt.frontend import trees
from trainrt.frontend.arrays import dtype_of
from trainrt.frontend.sizes import SymbolicSize
from trainrt.frontend.trace import Trace
from trainrt.frontend.values import MAX_RANK, Traceable, value_of, wrap
from trainrt.graph import DType, Role, Value
from trainrt.ops import pointwise


def trace_inputs(
    trace: Trace, structure: Hashable, arrays: list[Any], numbers: Sequence[Any] = ()
) -> Any:
    tensors = []
    for array in arrays:
        if array.ndim > MAX_RANK:
            raise ValueError(f"an input: expected at most {MAX_RANK} axes, got {array.ndim}")
        shape = tuple([trace.graph.env.new_symbol(n) if n > 1 else n for n in array.shape])
        tensors.append(wrap(widened(trace.add_input(shape, dtype_of(array.dtype, "an input")))))
        if array.dtype == np.float64:
            trace.nominal_types.float64_inputs.add(tensors[-1].value)
    trace.arguments = set(map(id, trees.statics(structure)))
    trace.generator = trace.add_input((2,), DType.INT64, Role.RANDOM)
    return trees.unflatten(structure, iter(tensors), iter(numbers))


def trace_outputs(trace: Trace, results: Any) -> Hashable:
    """Makes each tensor in `results` an output, and returns their structure."""
    leaves: list[Any] = []
    structure = trees.flatten(results, leaves, _result_leaf)
    for leaf in leaves:
        value = value_of(leaf)
        trace.add_output(narrow_source(value) or value)
    for item in trees.statics(structure):
        if any(isinstance(member, Traceable) for member in getattr(item, "__dict__", {}).values()):
            raise TypeError(
                f"cannot return tensors inside a {type(item).__name__}; return them in a tuple, a "
                "named tuple, a list or a dict"
            )
    trace.structures.append(structure)
    return structure


def widened(value: Value) -> Value:
    """Ops compute in float32, so a bfloat16 value reaches them converted."""
    return pointwise.cast(value, DType.FLOAT32) if value.dtype is DType.BFLOAT16 else value


def narrow_source(value: Value) -> Value | None:
    """The bfloat16 value that this one was widened from."""
    inputs = value.node.inputs
    return inputs[0] if inputs and inputs[0] and inputs[0].dtype is DType.BFLOAT16 else None


def _result_leaf(item: Any) -> Any:
    return item if isinstance(item, Traceable | SymbolicSize) else None
