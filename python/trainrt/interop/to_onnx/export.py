"""`to_onnx`, from checking its arguments to writing the file."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from trainrt.frontend import trees
from trainrt.frontend.arrays import as_array
from trainrt.interop.to_onnx import naming
from trainrt.interop.to_onnx.conversion import Interface, convert, state_names
from trainrt.interop.to_onnx.destination import require_replaceable
from trainrt.interop.to_onnx.dynamic_axes import (
    Difference,
    find_pinned_axes,
    get_minimum_sizes,
    trace_with_valid_axes,
)
from trainrt.interop.to_onnx.saving import save
from trainrt.interop.to_onnx.tracing import Axis, Traced, Tracer
from trainrt.nn import Module
from trainrt.nn.eval_mode import call_in_eval_mode


def export(
    model: Any,
    example_inputs: Any,
    path: str | os.PathLike[str],
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
) -> None:
    module = getattr(model, "__self__", model)
    if not isinstance(module, Module):
        kind = type(module)
        raise TypeError(
            f"to_onnx: expected trainrt's nn.Module or a method of one, got {kind.__module__}."
            f"{kind.__name__}; wrap a function in a module, or convert with rt.from_torch"
        )
    destination = require_replaceable(Path(path), module.modules())
    structure, arrays = _flattened(example_inputs)
    tracer = Tracer(model, module, structure, arrays)
    traced, differences = call_in_eval_mode([module], lambda: trace_with_valid_axes(tracer))
    if not traced.outputs:
        raise ValueError("to_onnx: expected the model to return at least one tensor, got none")

    if traced.changed_buffers:
        raise ValueError(
            f"to_onnx: forward changes the buffers {traced.changed_buffers} even in eval mode, but "
            "an ONNX file has no state; pass that state in and return it, or write it only if "
            "self.training"
        )

    taken = state_names(traced)
    defaults = naming.input_names_of(module.forward if model is module else model, structure)
    defaults = naming.imported_names(model, "input_names", defaults)
    inputs = naming.chosen_names("input_names", input_names, defaults, taken)
    defaults = naming.imported_names(
        model, "output_names", naming.output_names_of(traced.structure)
    )
    outputs = naming.chosen_names("output_names", output_names, defaults, [*taken, *inputs])
    types = ["float32" if a.dtype.kind == "f" and a.itemsize > 4 else a.dtype.name for a in arrays]
    pinned_axes = call_in_eval_mode(
        [module], lambda: list(find_pinned_axes(tracer, traced, differences))
    )
    for caveat in _caveats(traced, inputs, differences, pinned_axes):
        warnings.warn(f"to_onnx: {caveat}", stacklevel=3)
    interface = Interface(inputs, types, outputs, get_minimum_sizes(differences))
    save(*convert(traced, interface, type(module).__name__), destination)


def _flattened(example_inputs: Any) -> tuple[Any, list[NDArray[Any]]]:
    if isinstance(example_inputs, Mapping):
        arguments: Any = (), dict(example_inputs)
    else:
        arguments = example_inputs if isinstance(example_inputs, tuple) else (example_inputs,), {}
    arrays: list[NDArray[Any]] = []
    structure = trees.flatten(arguments, arrays, trees.data_leaf)
    return structure, [as_array(array, "to_onnx: an example input") for array in arrays]


def _caveats(
    traced: Traced,
    inputs: Sequence[str],
    differences: Sequence[Difference],
    pinned_axes: Sequence[Axis],
) -> Iterator[str]:
    """The ways in which the file is less than the model."""
    labels = {traced.batch_position: "batch"}
    if isinstance(traced.batch, int) and traced.batch_position not in [d.axis for d in differences]:
        yield (
            f"the model's code pins the batch size, so the file takes only batches of "
            f"{traced.batch}; look for a fixed size in a reshape or a buffer, or for len(), int() "
            "or a Python loop over the batch, and use x.shape[0] or -1 there"
        )
    for index, axis in pinned_axes:
        yield (
            f"the file takes only {traced.shapes[index][axis]} along the axis "
            f"'{inputs[index]}_axis_{axis}', although the model takes other sizes; look for int() "
            "of that size or a skip connection around a stride, or export one file for each size"
        )
    for (index, axis), size, is_lower_bound in differences:
        label = labels.get((index, axis), f"{inputs[index]}_axis_{axis}")
        accepted = f"sizes above {size}" if is_lower_bound else traced.shapes[index][axis]
        yield (
            f"the model's code takes another path when the axis {label!r} is {size}, so the file "
            f"takes only {accepted} there; look for a branch on a size, a slice that only some "
            "sizes reach or a squeeze() without an axis, or export one file for each size"
        )
