"""The onnx package's own test cases for each op. A case is either right or refused."""

import functools
import importlib
import pkgutil
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as node_cases

import trainrt as rt
from trainrt.interop.from_onnx.operators import OPERATORS
from trainrt.interop.unsupported import UnsupportedModelError

# The package files its cases by op, in lower case; this is the exception.
FILES = {"Range": "rangeop"}


@functools.cache
def cases_by_op():
    """Cases are made when their file is imported, so only the files of our ops are."""
    wanted = {FILES.get(op, op).lower() for op in OPERATORS}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for module in pkgutil.iter_modules(node_cases.__path__):
            if module.name.replace("_", "") in wanted:
                importlib.import_module(f"{node_cases.__name__}.{module.name}")
    found = {}
    for case in node_cases._NodeTestCases:
        if len(case.model.graph.node) == 1 and "_expanded" not in case.name:
            found.setdefault(case.model.graph.node[0].op_type, []).append(case)
    return found


def as_array(data):
    return onnx.numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else data


def run(case, path):
    """The cases feed shapes and axes as data. Real models store them, so they are stored here."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    (node,), (arrays, expected) = model.graph.node, case.data_sets[0]
    inputs = {i.name: as_array(array) for i, array in zip(model.graph.input, arrays, strict=True)}
    operator = OPERATORS[node.op_type]
    for slot, name in operator.bind(node.input):
        if name and slot in operator.static:
            stored = onnx.numpy_helper.from_array(np.asarray(inputs.pop(name)), name)
            model.graph.initializer.append(stored)
    onnx.save(model, path)
    outputs = rt.from_onnx(path)(**inputs)
    return outputs if isinstance(outputs, tuple) else [outputs], map(as_array, expected)


@pytest.mark.parametrize("op", sorted(OPERATORS))
def test_node_cases(op, tmp_path, record_property):
    passed, refused, wrong = [], [], {}
    for case in cases_by_op()[op]:
        try:
            for got, expected in zip(*run(case, tmp_path / "model.onnx"), strict=True):
                assert got.shape == expected.shape
                assert got.dtype.kind == expected.dtype.kind
                np.testing.assert_allclose(got, expected, case.rtol, case.atol)
            passed.append(case.name)
        except UnsupportedModelError as error:
            refused.append((case.name, [problem.what for problem in error.problems]))
        except Exception as error:
            wrong[case.name] = f"{type(error).__name__}: {error}"
    record_property("passed", passed)
    record_property("refused", refused)
    assert not wrong, "\n".join(f"{name}: {problem}" for name, problem in wrong.items())
    assert passed, refused
