"""Gradient modes, and PyTorch objects that are left in ported code."""

import numpy as np
import pytest
import torch

import trainrt as rt
from oracle import check_function, normal
from trainrt import nn

SCOPES = [
    "with modes.no_grad(): y = x * x",
    "with modes.no_grad(): y = x.clone()",
    "with modes.no_grad(): y = x**1",
    "with modes.no_grad(): y = lib.rt.cat([x])",
    "with modes.no_grad(): y = x.float()",
    "y = x * x\nwith modes.no_grad(): y += x",
    "with modes.inference_mode(): y = x * x\ny = y.clone()",
    "with modes.inference_mode(), modes.enable_grad(): y = x * x\ny = y.clone()",
    "with modes.inference_mode(False): y = x * x",
    "with modes.no_grad(), modes.enable_grad(): y = x * x",
    "with lib.rt.no_grad(), modes.enable_grad(): y = x * x",
    "with modes.no_grad(), lib.rt.enable_grad(): y = x * x",
    "with modes.set_grad_enabled(False): y = x * x",
    "modes.set_grad_enabled(False); y = x * x; modes.set_grad_enabled(True)",
    "y = modes.no_grad()(lambda: x * x)()",
    "y = modes.no_grad(lambda: x * x)()",
    "y = modes.inference_mode(lambda: x * x)().clone()",
    "square = modes.set_grad_enabled(False)(lambda: x * x); y = x.sin() + square()",
    "@modes.no_grad()\ndef generate(): yield x * x\nitems = generate(); y = next(items) * x",
    "with modes.no_grad(): y = x * lib.rt.is_grad_enabled() + 1",
]


@pytest.mark.parametrize("uses_torch", [False, True])
@pytest.mark.parametrize("source", SCOPES)
def test_scope_matches_pytorch(source, uses_torch, rng):
    def run_source(lib, x):
        names = {"x": x, "lib": lib, "modes": torch if uses_torch else lib.rt}
        exec(source, names)
        return names["y"] * x

    check_function(run_source, normal(rng, 3))


@pytest.mark.parametrize("scope", [torch.no_grad, torch.inference_mode, rt.no_grad])
def test_program_does_not_depend_on_the_callers_mode(scope):
    square = rt.value_and_grad(lambda x: x * x)
    with scope():
        assert square(3.0) == (9, 6)
        assert torch.is_grad_enabled() == (scope is rt.no_grad)
    assert square(3.0) == (9, 6)


def test_mode_that_traced_code_leaves_off_ends_with_the_trace():
    def square_then_disable(x):
        result = x * x
        torch.set_grad_enabled(False)
        return result

    assert rt.value_and_grad(square_then_disable)(3.0) == (9, 6)
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("member", [torch.nn.Parameter(torch.ones(1)), torch.nn.ReLU()])
def test_torch_member_is_rejected(member):
    module = nn.Module()
    for register in module.__setattr__, module.add_module, module.register_parameter:
        with pytest.raises(TypeError, match=r"'member'.*torch\.nn\."):
            register("member", member)
    assert not hasattr(module, "member")


def test_torch_buffer_is_registered():
    module = nn.Module()
    module.saved = torch.nn.Buffer(torch.ones(1))
    module.transient = torch.nn.Buffer(torch.ones(1), persistent=False)
    assert (list(module.state_dict()), len(list(module.buffers()))) == (["saved"], 2)


@pytest.mark.parametrize(
    "expression",
    ["x * p", "p * x", "p.exp() - x", "torch.relu(x)", "torch.cat([x, x])", "torch.nn.Tanh()(x)"],
)
def test_torch_parameter_or_function_is_rejected(expression):
    names = {"torch": torch, "p": torch.nn.Parameter(torch.ones(2))}
    with pytest.raises(TypeError, match=r"trainrt\.nn"):
        rt.compile(lambda x: eval(expression, {**names, "x": x}))(np.ones(2))


@pytest.mark.parametrize("operator", ["+", "-", "*", "/", "//", "%", "**", "@", "<", "=="])
def test_torch_tensor_is_a_constant(operator):
    constant, x = torch.tensor([3.0, 5.0]), np.float32([2, 5])
    actual = rt.compile(lambda x: eval(f"c {operator} x", {"c": constant, "x": x}))(x)
    expected = eval(f"c {operator} x", {"c": constant, "x": torch.tensor(x)})
    np.testing.assert_allclose(actual, expected, rtol=1e-6)
