"""rt.vjp and rt.value_and_grad."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import trainrt as rt
from oracle import normal
from trainrt import nn, optim
from trainrt.nn import functional as F


def test_every_float_argument_is_differentiated_by_default(rng):
    x, y, picks = normal(rng, 4), normal(rng, 4), np.array([0, 0, 3])
    _, pullback = rt.vjp(lambda x, picks, y, unused: (x * y)[picks], x, picks, y, x)
    counts = np.array([2, 0, 0, 1])
    assert_allclose(pullback(np.ones(3)), [y * counts, x * counts, np.zeros(4)])


def test_wrt_gives_the_order_and_the_same_array_may_come_twice(rng):
    x = normal(rng, 3)
    _, pullback = rt.vjp(lambda a, b: a - 2 * b, x, x, wrt=(-1, 0))
    assert_array_equal(pullback(np.ones(3)), [[-2] * 3, [1] * 3])


def test_nested_arguments_and_outputs(rng):
    x = normal(rng, 3)
    outputs, pullback = rt.vjp(
        lambda d: {"sum": d["a"] + d["b"][0], "rest": (d["a"] * 3, d["a"].argmax(), "note")},
        {"a": x, "b": (x,)},
    )
    assert outputs["rest"][1:] == (x.argmax(), "note")
    (gradient,) = pullback({"sum": x, "rest": (x, None, None)})
    assert_allclose([gradient["a"], *gradient["b"]], [4 * x, x])
    assert_array_equal(pullback({"sum": x})[0]["a"], x)


def test_a_pullback_owns_what_it_saved(rng, threads, kernels):
    def function(x):
        return (x * x).tanh()

    x = normal(rng, 7, 5)
    expected = 2 * x * (1 - np.tanh(x * x) ** 2)
    output, pullback = rt.vjp(function, x, kernels=kernels)
    x.fill(np.nan)
    output.fill(np.nan)
    for scale in 1, 2:
        rt.vjp(function, x, kernels=kernels)[1](x)
        assert_allclose(pullback(np.full((7, 5), scale))[0], scale * expected, atol=1e-5)


def test_a_pullback_uses_the_dropout_mask_and_buffer_of_its_forward():
    scale = nn.Buffer(np.float32(3))
    output, pullback = rt.vjp(lambda x: F.dropout(x) * scale, np.ones(50))
    rt.manual_seed(5)
    scale.copy_(7)
    assert_array_equal(pullback(np.ones(50))[0], output)


@pytest.mark.parametrize("how", ["copy", "step"])
def test_a_pullback_refuses_changed_weights(how, rng, kernels):
    model, x = nn.Sequential(nn.Linear(40, 40)), normal(rng, 2, 40)
    _, pullback = rt.vjp(model, x, kernels=kernels)
    model[0].bias.copy_(1)  # backward does not read it
    assert_allclose(pullback(x)[0], x @ model[0].weight.numpy(), atol=1e-5)
    if how == "copy":
        model[0].weight.copy_(0)
    else:
        rt.Trainer(model, F.mse_loss, optim.SGD(model.parameters(), lr=0.1)).step(x, x)
    with pytest.raises(RuntimeError, match=r"'0\.weight' has changed.*call vjp again"):
        pullback(x)


def test_any_callable_is_compiled_once(compilations):
    @dataclasses.dataclass
    class Unhashable:
        def __call__(self, x):
            return 2 * x

    layer, unhashable = nn.Tanh(), Unhashable()
    for _ in range(3):
        for function, slope in (layer, 1), (layer.forward, 1), (unhashable, 2):
            assert rt.vjp(function, np.zeros(1))[1](np.ones(1))[0] == slope
    assert len(compilations) == 3


def test_value_and_grad(rng):
    def function(x, y, *, scale=1.0):
        return (x * y).sum() * scale

    x, y = normal(rng, 4), normal(rng, 4)
    value, gradient = rt.value_and_grad(function)(x, y)
    assert type(value) is float
    assert value == pytest.approx(x @ y, abs=1e-6)
    assert_array_equal(gradient, y)
    assert_array_equal(rt.value_and_grad(function, wrt=(1, 0))(x, y, scale=2.0)[1], [2 * x, 2 * y])
    assert rt.value_and_grad(lambda x: x * x)(3.0) == (9, 6)
    assert_array_equal(rt.value_and_grad(function)(nn.Parameter(x), y)[1], y)


def test_modules_inside_need_backward_for_data_only(rng, compilations):
    model = nn.Linear(3, 2)
    _, gradient = rt.value_and_grad(lambda x: model(x).sum())(normal(rng, 3))
    assert_allclose(gradient, model.weight.numpy().sum(0), atol=1e-6)
    assert compilations[0].traced_ops[0].backward == {"data"}


X = np.ones(3, np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: rt.vjp(rt.tanh, X, wrt=1), ValueError, "among the 1 arguments"),
        (lambda: rt.vjp(rt.tanh, np.arange(3), wrt=0), TypeError, "not a float array"),
        (lambda: rt.vjp(rt.tanh, X, kernels="fast"), ValueError, "'auto' or 'onednn'"),
        (lambda: rt.vjp(X, X), TypeError, "expected a function"),
        (lambda: rt.vjp(rt.tanh, X)[1](X[:2]), ValueError, r"shape \(3,\), got \(2,\)"),
        (lambda: rt.vjp(lambda x: (x, x), X)[1](X), ValueError, "a tuple of 2"),
        (lambda: rt.value_and_grad(rt.tanh)(X), ValueError, r"one float.*\.mean\(\)"),
        (lambda: rt.value_and_grad(lambda x: 1.0)(X), TypeError, "to return a tensor"),
        (lambda: rt.compile(rt.value_and_grad(rt.sum))(X), RuntimeError, "call it outside"),
        (lambda: rt.compile(lambda x: x.sum().backward())(X), RuntimeError, "Trainer"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
