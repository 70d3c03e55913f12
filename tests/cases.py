"""Runs expressions over `rt`, `F` and `nn` in both trainrt and PyTorch."""

import numpy as np

import trainrt as rt
from oracle import PRECISIONS, TORCH, TRAINRT, assert_close, check_function, leaves, to_torch


def as_function(source, names):
    """`source` is statements joined by semicolons. The last one is the result."""
    *statements, result = source.split("; ")

    def function(lib, *tensors):
        scope = {**vars(lib), **dict(zip(names, tensors, strict=True)), "inf": np.inf}
        exec("\n".join(statements), scope)
        return eval(result, scope)

    return function


def used(source, arrays):
    names = compile(source.replace("; ", "\n"), "<case>", "exec").co_names
    return {name: array for name, array in arrays.items() if name in names}


def check(source, arrays, kernels="auto"):
    """Values, types and gradients."""
    arrays = used(source, arrays)
    check_function(as_function(source, arrays), *arrays.values(), kernels=kernels)


def check_values(source, arrays):
    arrays = used(source, arrays)
    function, inputs = as_function(source, arrays), tuple(arrays.values())
    ours = rt.compile(lambda *tensors: function(TRAINRT, *tensors))(*inputs)
    theirs = [leaves(function(TORCH, *to_torch(inputs, dtype))) for dtype in PRECISIONS]
    for results in zip(leaves(ours), *theirs, strict=True):
        assert_close(*results, source)


def run(source, arrays):
    arrays = used(source, arrays)
    function = as_function(source, arrays)
    return rt.compile(lambda *tensors: function(TRAINRT, *tensors))(*arrays.values())
