"""Norms of values whose mean is large compared with their standard deviation."""

import numpy as np
import pytest
import torch

import trainrt as rt
from oracle import TORCH, TRAINRT, normal

pytestmark = pytest.mark.usefixtures("poisoned_arena")


def apply_layer_norm(lib, x, weight, bias):
    return lib.F.layer_norm(x, x.shape[1:], weight, bias, eps=1e-12)


def apply_group_norm(lib, x, weight, bias):
    return lib.F.group_norm(x, 3, weight, bias, eps=1e-12)


def apply_instance_norm(lib, x, weight, bias):
    return lib.F.group_norm(x, x.shape[1], weight, bias, eps=1e-12)


def apply_batch_norm(lib, x, weight, bias):
    return lib.F.batch_norm(x, None, None, weight, bias, training=True, eps=1e-12)


each_norm = pytest.mark.parametrize(
    ("norm", "shape"),
    [
        (apply_layer_norm, (11, 768)),
        (apply_layer_norm, (3, 7)),
        (apply_layer_norm, (2, 2051)),
        (apply_group_norm, (5, 21, 9, 7)),
        (apply_group_norm, (4, 33)),
        (apply_instance_norm, (3, 5, 101)),
        (apply_batch_norm, (37, 19)),
        (apply_batch_norm, (7, 3, 53)),
        (apply_batch_norm, (5, 32, 9, 7)),
    ],
)


@each_norm
def test_constant_input_normalizes_to_the_bias(norm, shape, threads, kernels, rng):
    weight, bias = normal(rng, shape[1]), normal(rng, shape[1])
    run = rt.compile(lambda *operands: norm(TRAINRT, *operands), kernels=kernels)
    expected = np.broadcast_to(bias.reshape(-1, *[1] * (len(shape) - 2)), shape)
    for value in 0.7, -37.1, 1234.567, 1e-20, 3e37:
        np.testing.assert_array_equal(run(np.full(shape, value, "f"), weight, bias), expected)


@each_norm
@pytest.mark.parametrize(("mean", "deviation"), [(300, 1), (-1e4, 0.1), (1e6, 1)])
def test_a_large_mean_loses_no_accuracy(norm, shape, mean, deviation, threads, kernels, rng):
    operands = [normal(rng, *shape) * deviation + mean, *normal(rng, 2, shape[1])]
    dy = normal(rng, *shape)
    y, pullback = rt.vjp(lambda *tensors: norm(TRAINRT, *tensors), *operands, kernels=kernels)
    # The norm is invariant to this exact shift, without which float64 itself loses digits.
    tensors = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in operands]
    expected_y = norm(TORCH, tensors[0] - mean, *tensors[1:])
    expected = [expected_y.detach(), *torch.autograd.grad(expected_y, tensors, torch.tensor(dy))]
    for result, reference in zip([y, *pullback(dy)], expected, strict=True):
        np.testing.assert_allclose(result, reference, rtol=0, atol=2e-6 * reference.abs().max())


def test_a_constant_row_leaves_the_other_rows_accurate(threads, kernels, rng):
    x = normal(rng, 20, 100)
    x[3], x[11, 5] = 3.3, np.nan
    y = rt.compile(lambda x: apply_layer_norm(TRAINRT, x, None, None), kernels=kernels)(x)
    assert not y[3].any()
    expected = apply_layer_norm(TORCH, torch.tensor(x).double(), None, None)
    np.testing.assert_allclose(y, expected, rtol=0, atol=2e-6)
