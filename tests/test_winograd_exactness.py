"""Winograd's method gives exact zeros, NaN and infinities where a direct convolution does."""

import numpy as np
import pytest
import torch

import trainrt as rt
from oracle import assert_close, normal
from trainrt.compiler import convolution_kernels
from trainrt.nn import functional as F

pytestmark = pytest.mark.usefixtures("poisoned_arena", "forced_winograd")

GEOMETRIES = {
    "3x3": ((3, 16, 13, 18), (32, 16, 3, 3), {"padding": 1}),
    "odd-channels": ((2, 7, 9, 11), (21, 7, 3, 3), {"padding": (0, 2)}),
    "several-panels": ((1, 83, 9, 7), (70, 83, 3, 3), {"padding": 1}),
    "several-blocks": ((1, 40, 37, 35), (17, 40, 3, 3), {"padding": 3}),
    "dilated": ((2, 19, 17, 14), (35, 19, 3, 3), {"padding": (2, 1), "dilation": (2, 3)}),
    "5x5": ((2, 9, 14, 15), (20, 9, 5, 5), {"padding": 2}),
    "strided": ((2, 36, 20, 17), (19, 36, 5, 5), {"padding": 1, "stride": 2}),
    "2x3": ((2, 16, 10, 10), (16, 16, 2, 3), {}),
}


@pytest.fixture
def forced_winograd(monkeypatch):
    """Every pass that the kernel can compute uses it, however small the images are."""

    def is_supported(node, op, constant_filters):
        return not (op.geometry.is_strided and isinstance(op, convolution_kernels.ConvolutionData))

    monkeypatch.setattr(convolution_kernels, "_suits_winograd", is_supported)


def sample_sparse(rng, shape, density, varying_axes=(0, 1, 2, 3)):
    """Normal values under a random mask that is constant along the other axes."""
    mask_shape = [extent if axis in varying_axes else 1 for axis, extent in enumerate(shape)]
    return normal(rng, *shape) * (rng.random(mask_shape) < density)


def sample_image(rng, shape, pattern):
    if pattern == "blank-pixels":
        return sample_sparse(rng, shape, 0.05, (0, 2, 3))
    if pattern == "sparse":
        return sample_sparse(rng, shape, 0.01)
    image = normal(rng, *shape)
    if pattern == "rare-channels":
        image = np.maximum(image, 0)
        image[:, ::3] = sample_sparse(rng, shape, 0.01)[:, ::3]
        image[:, 1] = 0
    if pattern == "last-channels":
        image[:, :-2] = 0
        image[:, :, ::5] = 0
    return image


def sample_filters(rng, shape, pattern):
    if pattern == "dense":
        return normal(rng, *shape)
    if pattern == "masked-taps":
        return sample_sparse(rng, shape, 0.3, (0, 2, 3))
    return sample_sparse(rng, shape, {"pruned": 0.02, "zero": 0}[pattern])


def run_pytorch(x, filters, bias, dy, settings, dtype):
    tensors = [torch.tensor(array, dtype=dtype, requires_grad=True) for array in (x, filters, bias)]
    y = torch.conv2d(*tensors, **settings)
    gradients = torch.autograd.grad(y, tensors[:2], torch.tensor(dy, dtype=dtype))
    return [tensor.detach().numpy() for tensor in (y, *gradients)]


@pytest.mark.parametrize(
    ("image_pattern", "filter_pattern"),
    [
        ("blank-pixels", "dense"),
        ("blank-pixels", "masked-taps"),
        ("sparse", "pruned"),
        ("sparse", "zero"),
        ("rare-channels", "pruned"),
        ("last-channels", "dense"),
        ("last-channels", "pruned"),
        ("dense", "masked-taps"),
    ],
)
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_results_without_nonzero_products_are_exact(
    geometry, image_pattern, filter_pattern, threads, rng
):
    image_shape, filter_shape, settings = GEOMETRIES[geometry]
    x = sample_image(rng, image_shape, image_pattern)
    filters = sample_filters(rng, filter_shape, filter_pattern)
    bias = normal(rng, len(filters)) * (np.arange(len(filters)) % 2 == 0)
    y, pullback = rt.vjp(lambda *operands: F.conv2d(*operands, **settings), x, filters, bias)
    dy = sample_image(rng, y.shape, image_pattern)
    results = [y, *pullback(dy)[:2]]

    expected = run_pytorch(x, filters, bias, dy, settings, torch.float64)
    counts = run_pytorch(x != 0, filters != 0, 0 * bias, dy != 0, settings, torch.float64)
    for result, reference, product_count in zip(results, expected, counts, strict=True):
        np.testing.assert_array_equal(result[product_count == 0], reference[product_count == 0])
        np.testing.assert_allclose(result, reference, rtol=0, atol=1e-5 * np.abs(reference).max())


def test_a_fused_relu_applies_to_the_restored_bias(threads, rng):
    x = sample_image(rng, (2, 16, 12, 12), "blank-pixels")
    filters, bias = sample_filters(rng, (24, 16, 3, 3), "masked-taps"), normal(rng, 24)
    y = rt.compile(lambda *operands: F.conv2d(*operands).relu())(x, filters, bias)
    is_zero = (torch.conv2d(torch.tensor(x).abs(), torch.tensor(filters).abs()) == 0).numpy()
    expected = np.broadcast_to(np.maximum(bias, 0)[:, None, None], y.shape)
    assert is_zero.any()
    np.testing.assert_array_equal(y[is_zero], expected[is_zero])


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_a_non_finite_value_stays_in_its_receptive_field(geometry, value, threads, rng):
    image_shape, filter_shape, settings = GEOMETRIES[geometry]
    x, filters = normal(rng, *image_shape), normal(rng, *filter_shape)
    bias = normal(rng, len(filters))
    x[0, 2, 0, 0] = x[-1, -1, 5, 6] = value
    y, pullback = rt.vjp(lambda x: F.conv2d(x, filters, bias, **settings), x)
    dy = normal(rng, *y.shape)
    dy[-1, 3, 4, 2] = value
    exact = run_pytorch(x, filters, bias, dy, settings, torch.float64)
    single = run_pytorch(x, filters, bias, dy, settings, torch.float32)
    assert_close(y, exact[0], single[0])
    assert_close(pullback(dy)[0], exact[1], single[1])


def test_zero_inputs_do_not_hide_a_nan_in_the_filters(rng):
    filters = normal(rng, 16, 16, 3, 3)
    filters[5, 2, 1, 1] = np.nan
    y = F.conv2d(np.zeros((1, 16, 8, 8), np.float32), filters)
    assert np.isnan(y[:, 5]).all()
    assert not np.delete(y, 5, axis=1).any()
