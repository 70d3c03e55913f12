"""Reads a tensor's data, from the model's file or from one beside it, trusting no declared size."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from trainrt.frontend.values import MAX_RANK
from trainrt.interop.from_onnx.network import COMPUTED_AS

# These round or wrap around in their own way, so they are accepted only on their way to a Cast.
WIDENED_TO = dict.fromkeys((2, 3, 4, 5), "int64") | dict.fromkeys((10, 11, 16), "float32")
READ_AS = COMPUTED_AS | WIDENED_TO


def type_name(code: int) -> str:
    known = code in onnx.TensorProto.DataType.values()
    return str(onnx.TensorProto.DataType.Name(code)).lower() if known else f"number {code}"


def read_tensor(tensor: Any, name: str, model: Path) -> NDArray[Any]:
    shape = tuple(tensor.dims)
    if len(shape) > MAX_RANK or min(shape, default=0) < 0:
        expected = f"expected at most {MAX_RANK} sizes, none negative"
        raise ValueError(f"tensor '{name}' declares the shape {shape[:20]}; {expected}")
    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type))
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        array = _read_external(tensor, name, dtype, model)
    else:
        try:
            array = onnx.numpy_helper.to_array(tensor)
        except ValueError as error:
            message = f"tensor '{name}' declares the shape {shape}, which its data does not have"
            raise ValueError(f"{message} ({error})") from None
    with np.errstate(over="ignore"):
        return array.astype(READ_AS[tensor.data_type], copy=False)


def list_data_files(model: Any, path: Path) -> list[str]:
    """The external data files of the model at `path`, including those of unused tensors."""
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    tensors = [*model.graph.initializer, *(each.t for node in nodes for each in node.attribute)]
    locations = {
        str(entry.value)
        for tensor in tensors
        for entry in tensor.external_data
        if entry.key == "location"
    }
    return [str((path.parent / location).absolute()) for location in sorted(locations)]


def _read_external(tensor: Any, name: str, dtype: np.dtype[Any], model: Path) -> NDArray[Any]:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, shape = entries.get("location", ""), tuple(tensor.dims)
    what = f"tensor '{name}' keeps its data in '{location}'"
    file = (model.parent / location).resolve()
    # A download cache links both the model and its data into one folder elsewhere.
    inside = file.is_relative_to(model.parent.resolve()) or file.parent == model.resolve().parent
    if not inside or Path(location).is_absolute() or ".." in Path(location).parts:
        raise ValueError(f"{what}, outside the model's folder; only files within it are read")
    if not file.is_file():
        raise FileNotFoundError(f"from_onnx('{model}'): {what}, which is missing; put it beside it")
    size = math.prod(shape) * dtype.itemsize
    offset, length = entries.get("offset", "0"), entries.get("length", str(size))
    if not offset.isdecimal() or length != str(size):
        expected = f"expected a whole offset, and {size} bytes for the shape {shape}"
        raise ValueError(f"{what} at offset {offset!r} with length {length!r}; {expected}")
    if (end := int(offset) + size) > (available := file.stat().st_size):
        raise ValueError(
            f"{what} up to byte {end} for the shape {shape}, but that file has {available}; it "
            "may be truncated"
        )
    return np.fromfile(file, dtype, math.prod(shape), offset=int(offset)).reshape(shape)
