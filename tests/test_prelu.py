"""PReLU in every mode, layout and rank, on the tuned kernel and on oneDNN's primitive."""

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

import trainrt as rt
from oracle import check_function, normal
from trainrt import nn, optim
from trainrt.nn import functional as F

MODES = ["all", "channel", "element"]
FORMATS = ["NCHW", "NHWC"]
SHAPES = [(37,), (5, 19), (3, 4, 17), (2, 3, 5, 7), (2, 3, 2, 5, 3)]


def slope_shapes(shape, mode, data_format):
    """The shape of the weight, and the one in which it broadcasts against the input."""
    if mode == "element":
        return shape[1:], shape[1:]
    if mode == "all" or len(shape) == 1:
        return (1,), ()
    if data_format == "NHWC":
        return shape[-1:], shape[-1:]
    return shape[1:2], (shape[1], *[1] * (len(shape) - 2))


def check(x, mode, data_format, kernels, rng):
    weight_shape, broadcast = slope_shapes(x.shape, mode, data_format)

    def reference(lib, x, weight):
        return torch.where(x > 0, x, weight.reshape(broadcast) * x)

    check_function(
        lambda lib, x, weight: F.prelu(x, weight, mode=mode, data_format=data_format),
        x,
        np.asarray(normal(rng, *weight_shape)),
        kernels=kernels,
        reference=reference,
    )


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("mode", MODES)
def test_every_mode_layout_and_rank(mode, data_format, shape, kernels, rng):
    check(normal(rng, *shape), mode, data_format, kernels, rng)


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("mode", MODES)
def test_joined_rows_and_their_tail_on_threads(mode, data_format, threads, kernels, rng):
    check(normal(rng, 23, 5, 11, 3), mode, data_format, kernels, rng)


@hypothesis_settings(max_examples=25)
@given(
    shape=st.lists(st.sampled_from([1, 2, 3, 16, 17]), min_size=1, max_size=4).map(tuple),
    mode=st.sampled_from(MODES),
    data_format=st.sampled_from(FORMATS),
)
def test_any_shape(shape, mode, data_format, kernels):
    rng = np.random.default_rng(0)
    check(normal(rng, *shape), mode, data_format, kernels, rng)


@pytest.mark.parametrize("slopes", [1, 4])
def test_the_mode_is_inferred_as_in_pytorch(slopes, kernels, rng):
    x, weight = normal(rng, 3, 4, 5), normal(rng, slopes)
    check_function(lambda lib, x, w: lib.F.prelu(x, w), x, weight, kernels=kernels)


def test_at_zero_the_slope_applies_and_gets_no_gradient(kernels):
    x, weight = np.array([[0.0, -0.0]], np.float32), np.array([0.25, -2], np.float32)
    y, pullback = rt.vjp(F.prelu, x, weight, kernels=kernels)
    to_x, to_weight = pullback(np.full_like(x, 3))
    assert y.tolist() == [[0, 0]]
    assert to_x.tolist() == [[0.75, -6]]
    assert to_weight.tolist() == [0, 0]


@pytest.mark.parametrize("shape", [(4, 3), (4, 3, 5)], ids=str)
def test_nan_is_carried(shape, kernels, rng):
    x = normal(rng, *shape)
    x[2, 1] = np.nan
    check_function(lambda lib, x, w: lib.F.prelu(x, w), x, normal(rng, 3), kernels=kernels)


@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 3, 0)], ids=str)
@pytest.mark.parametrize("mode", MODES)
def test_an_empty_input_gives_zero_slope_gradients(mode, shape, kernels):
    x = np.ones(shape, np.float32)
    weight = np.ones(slope_shapes(shape, mode, "NCHW")[0], np.float32)
    y, pullback = rt.vjp(lambda x, w: F.prelu(x, w, mode=mode), x, weight, kernels=kernels)
    to_x, to_weight = pullback(x)
    assert y.shape == to_x.shape == shape
    np.testing.assert_array_equal(to_weight, np.zeros_like(weight), strict=True)


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("mode", MODES)
def test_bfloat16_is_summed_in_float32(mode, data_format, kernels, rng):
    # Each slope's gradient has over 256 terms of one sign, where a bfloat16 sum stops growing.
    shape = (1500, 3, 5)
    weight_shape, broadcast = slope_shapes(shape, mode, data_format)
    arrays = normal(rng, *shape), normal(rng, *weight_shape), 1 + np.abs(normal(rng, *shape))
    x, weight, g = (array.astype(ml_dtypes.bfloat16) for array in arrays)
    y, pullback = rt.vjp(
        lambda x, w: F.prelu(x, w, mode=mode, data_format=data_format), x, weight, kernels=kernels
    )
    results = y, *pullback(g)

    x, weight, g = (torch.tensor(array.astype(np.float64)) for array in (x, weight, g))
    exact = torch.where(x.requires_grad_() > 0, x, weight.requires_grad_().reshape(broadcast) * x)
    exact.backward(g)
    for result, expected in zip(results, (exact.detach(), x.grad, weight.grad), strict=True):
        assert result.dtype == ml_dtypes.bfloat16
        np.testing.assert_allclose(result.astype(np.float64), expected, rtol=2**-8)  # one rounding


@pytest.mark.parametrize("shape", [*SHAPES, (1, 7), (300, 1, 9), (700, 3)], ids=str)
@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("mode", MODES)
def test_the_primitive_runs_jit_code(mode, data_format, shape, rng):
    class Activation(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(np.ones(slope_shapes(shape, mode, data_format)[0]))

        def forward(self, x):
            return F.prelu(x, self.weight, mode=mode, data_format=data_format)

    model, x = Activation(), normal(rng, *shape)
    trainer = rt.Trainer(model, F.mse_loss, optim.SGD(model.parameters(), 0.1), kernels="onednn")
    op = trainer.explain(x, x).ops[0]
    assert (op.kind, op.backward) == ("prelu", {"weights"})
    assert "onednn_prelu:jit" in op.implementation
    assert "onednn_prelu_backward:jit" in op.implementation
    assert "ref" not in op.implementation


@pytest.mark.parametrize(
    ("weight_shape", "options", "message"),
    [
        ((5,), {}, r"expected 3 slopes, one for each channel \(axis 1\)"),
        ((3,), {"data_format": "NHWC"}, r"expected 5 slopes, one for each channel \(axis 2\)"),
        ((3,), {"mode": "all"}, "expected one slope"),
        ((5, 3), {"mode": "element"}, r"expected slopes of shape \(3, 5\)"),
        ((3,), {"mode": "each"}, "expected mode 'all', 'channel' or 'element'"),
        ((3,), {"data_format": "CHWN"}, "expected data_format"),
    ],
)
def test_slopes_that_do_not_fit_are_refused(weight_shape, options, message):
    with pytest.raises(ValueError, match=message):
        F.prelu(np.ones((2, 3, 5)), np.ones(weight_shape), **options)
