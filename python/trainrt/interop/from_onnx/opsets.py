"""Converts a model in an old opset, so that the ops need to know only their newer forms."""

from collections.abc import Iterable
from typing import Any

import onnx
from onnx import version_converter

from trainrt.interop.from_onnx.operators import OLDEST_OPSET

_LARGEST_COPIED_TENSOR = 1024  # elements; shape inference reads only small tensors


def convert_opset(model: Any, nodes: Iterable[Any]) -> None:
    """Replaces the model's nodes with the converted `nodes`, which are in topological order.

    Raises RuntimeError if `onnx.version_converter` can't convert one.
    """
    graph = model.graph
    skeleton = onnx.ModelProto(ir_version=max(model.ir_version, 4), opset_import=model.opset_import)
    stored = {tensor.name for tensor in graph.initializer}
    skeleton.graph.node.extend(nodes)
    skeleton.graph.input.extend(value for value in graph.input if value.name not in stored)
    skeleton.graph.output.extend(onnx.ValueInfoProto(name=value.name) for value in graph.output)
    # The converter copies the model several times, so weights are passed as inputs without data.
    for tensor in graph.initializer:
        is_external = tensor.data_location == onnx.TensorProto.EXTERNAL
        if is_external or len(tensor.dims) > 1 or sum(tensor.dims) > _LARGEST_COPIED_TENSOR:
            value = onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            skeleton.graph.input.append(value)
        else:
            skeleton.graph.initializer.append(tensor)
    try:
        converted = version_converter.convert_version(skeleton, OLDEST_OPSET)
    except (version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise RuntimeError(str(error)) from error
    del graph.node[:], model.opset_import[:]
    graph.node.extend(converted.graph.node)
    graph.initializer.extend(t for t in converted.graph.initializer if t.name not in stored)
    model.opset_import.extend(converted.opset_import)
