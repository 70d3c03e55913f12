"""Small ONNX files for the importer's tests, written as text or exported from PyTorch."""

import warnings

import numpy as np
import onnx
import pytest
import torch


def parsed(text, opset=18, **initializers):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> {text}')
    for name, array in initializers.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def saved(model, folder):
    path = folder / "model.onnx"
    path.write_bytes(model.SerializeToString())
    return path


def exported(module, x, folder, dynamic=(0,), opset=14):
    """Without folding, so that the parameters keep PyTorch's names and shapes."""
    path = folder / "model.onnx"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module.eval(),
            (torch.from_numpy(x),),
            path,
            dynamo=False,
            opset_version=opset,
            do_constant_folding=False,
            input_names=["x"],
            dynamic_axes={"x": list(dynamic)},
        )
    return path


def assert_as_onnxruntime(model, path, atol=1e-5, **inputs):
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    expected = onnxruntime.InferenceSession(path, options).run(None, inputs)
    outputs = model(**inputs)
    for got, wanted in zip(outputs if len(expected) > 1 else [outputs], expected, strict=True):
        assert got.shape == wanted.shape
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=atol)
