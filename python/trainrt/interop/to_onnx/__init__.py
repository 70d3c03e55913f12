"""Writes a module as an ONNX file."""

import os
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any


def to_onnx(
    model: Callable[..., Any],
    example_inputs: Any,
    path: str | os.PathLike[str],
    *,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
) -> None:
    """Write what `model`, a module or a method of one, computes in eval mode.

    `example_inputs` is a tuple (`model(*inputs)`), a dict (`model(**inputs)`) or one array. The
    batch axis is dynamic, and so is every other axis that the model's code leaves free.
    """
    if find_spec("onnx") is None:
        raise ModuleNotFoundError("to_onnx needs the onnx package; pip install 'trainrt[onnx]'")
    from trainrt.interop.to_onnx.export import export  # onnx is slow to import

    export(model, example_inputs, path, input_names, output_names)
