"""Exports a model, and compares the file's outputs in onnxruntime with the model's own."""

import numpy as np
import onnx
import pytest

import trainrt as rt
from oracle import leaves


class Function(rt.nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *inputs):
        return self.function(*inputs)


def session_of(path):
    onnx.checker.check_model(path, full_check=True)
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def run(session, *inputs):
    arrays = [leaf for leaf in leaves(inputs) if isinstance(leaf, np.ndarray)]
    names = [declared.name for declared in session.get_inputs()]
    return session.run(None, dict(zip(names, arrays, strict=True)))


def assert_same(actual, expected):
    """Both sides compute in float32, each in its own order."""
    for got, wanted in zip(leaves(actual), leaves(expected), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        scale = np.abs(wanted[np.isfinite(wanted)].astype(float)).max(initial=1)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-5 * scale)


def check_export(model, path, example, *others):
    """Returns the types of the file's nodes."""
    rt.to_onnx(model, example, path)
    session = session_of(path)
    model.eval()
    for inputs in example, *others:
        assert_same(run(session, *inputs), model(*inputs))
    return [node.op_type for node in onnx.load(path).graph.node]
