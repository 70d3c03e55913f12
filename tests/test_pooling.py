"""Pooling, interpolation and the norms over channels, against PyTorch."""

import numpy as np
import pytest

import trainrt as rt
from oracle import TORCH, check_function, normal, to_torch
from trainrt import nn
from trainrt.nn import functional as F

pytestmark = pytest.mark.usefixtures("poisoned_arena")


def draw(rng, low, high, count):
    return tuple(int(n) for n in rng.integers(low, high + 1, count))


def random_image(rng, axes):
    return normal(rng, *draw(rng, 1, 5, 1), *draw(rng, 1, 40, 1), *draw(rng, 7, 12, axes))


@pytest.mark.parametrize("kind", ["max", "avg"])
def test_random_windows(kind, threads, kernels):
    rng = np.random.default_rng(threads)
    for axes in 1, 2, 2, 2, 2:
        kernel = draw(rng, 1, 4, axes)
        settings = {
            "stride": draw(rng, 1, 3, axes),
            "padding": tuple(int(rng.integers(size // 2 + 1)) for size in kernel),
            "ceil_mode": bool(rng.integers(2)),
        }
        if kind == "avg":
            settings["count_include_pad"] = bool(rng.integers(2))
        elif rng.integers(2):
            settings["dilation"] = draw(rng, 1, 2, axes)
        name = f"{kind}_pool{axes}d"
        check_function(
            lambda lib, x, n=name, k=kernel, s=settings: getattr(lib.F, n)(x, k, **s),
            random_image(rng, axes),
            kernels=kernels,
        )


@pytest.mark.parametrize(
    "function",
    [
        # oneDNN would divide the overhanging windows by the whole kernel.
        lambda F, x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        lambda F, x: F.avg_pool2d(x, 3, 2, 1, divisor_override=5),
        lambda F, x: F.max_pool2d(x.round(), 3, 2, 1),  # ties go to the first
        lambda F, x: F.max_pool2d(x[0], 2),
        lambda F, x: F.max_pool2d(x[:0], 2),
        lambda F, x: F.adaptive_avg_pool2d(x, 1),
        lambda F, x: F.adaptive_avg_pool1d(x.flatten(2)[:, :3], 1),
        lambda F, x: F.adaptive_avg_pool2d(x, (None, 13)),
        lambda F, x: F.adaptive_max_pool2d(x, (3, 4)),
        lambda F, x: F.adaptive_avg_pool1d(x[0], 3),
        lambda F, x: F.adaptive_max_pool1d(x[0], 7),
        lambda F, x: F.interpolate(x, scale_factor=(1.09, 2.09)),
        lambda F, x: F.interpolate(x, scale_factor=(1.09, 2.09), mode="bilinear"),
        lambda F, x: F.local_response_norm(x, 5, alpha=0.5),
        lambda F, x: F.local_response_norm(x, 4, alpha=0.5, beta=0.6, k=2),
        lambda F, x: F.local_response_norm(x[0], 3, alpha=0.5),
    ],
)
def test_particular_cases(function, kernels, rng):
    check_function(lambda lib, x: function(lib.F, x), normal(rng, 2, 16, 8, 10), kernels=kernels)


def test_max_pooling_keeps_nan_and_infinities(kernels, rng):
    x = normal(rng, 2, 3, 6, 6)
    x[0, 1, 2, 3], x[1, 0, :4, :4], x[1, 2, 0, 0] = np.nan, -np.inf, np.inf
    pooled = rt.compile(lambda x: F.max_pool2d(x, 3, 2, 1), kernels=kernels)(x)
    np.testing.assert_array_equal(pooled, TORCH.F.max_pool2d(to_torch(x), 3, 2, 1))


@pytest.mark.parametrize(
    "settings",
    [
        {"scale_factor": 2},
        {"scale_factor": 1.7},
        {"scale_factor": 0.6, "recompute_scale_factor": True},
        {"size": 5},
        {"size": 1},
    ],
    ids=str,
)
@pytest.mark.parametrize("axes", [1, 2])
def test_interpolation(axes, settings, rng):
    def resized(lib, x):
        linear = "linear" if axes == 1 else "bilinear"
        modes = [{"mode": mode} for mode in ("nearest", "nearest-exact", "area", linear)]
        modes.append({"mode": linear, "align_corners": True})
        return [lib.nn.Upsample(**settings, **mode)(x) for mode in modes]

    check_function(resized, random_image(rng, axes))


@pytest.mark.parametrize("shape", [(3, 12), (3, 12, 5), (5, 12, 4, 7)])
def test_group_norm(shape, threads, rng):
    arrays = normal(rng, *shape) + 3, normal(rng, 12), normal(rng, 12)
    check_function(lambda lib, x, w, b: lib.F.group_norm(x, 3, w, b), *arrays)


@pytest.mark.parametrize("shape", [(5, 19, 6, 7), (1, 40, 9), (2, 3, 2, 3, 4)])
def test_batch_norm(shape, threads, kernels, rng):
    mean, variance = normal(rng, shape[1]), normal(rng, shape[1]) ** 2 + 0.5

    def both_modes(lib, x, weight, bias):
        running = [x.new_tensor(mean), x.new_tensor(variance)]
        batch = lib.F.batch_norm(x, None, None, weight, bias, training=True)
        return batch, lib.F.batch_norm(x, *running, weight, bias)

    arrays = normal(rng, *shape), normal(rng, shape[1]), normal(rng, shape[1])
    check_function(both_modes, *arrays, kernels=kernels)


def test_a_large_mean_does_not_spoil_the_variance(rng):
    x = normal(rng, 4, 5, 16, 16) + 1000
    check_function(lambda lib, x: lib.F.batch_norm(x, None, None, training=True), x)


def test_dropout2d_drops_whole_channels():
    y = nn.Dropout2d(0.25)(np.ones((40, 50, 3, 2), np.float32)).reshape(2000, 6)
    assert (y == y[:, :1]).all()
    np.testing.assert_allclose(np.unique(y), [0, 4 / 3])
    assert (y == 0).mean() == pytest.approx(0.25, abs=0.04)
    assert (nn.Dropout2d().eval()(np.ones((2, 3, 4, 4))) == 1).all()


def test_stock_kernels_are_onednns_own(rng):
    layers = nn.BatchNorm2d(16), nn.MaxPool2d(2), nn.AvgPool2d(2), nn.LocalResponseNorm(5)
    model = nn.Sequential(nn.Conv2d(3, 16, 3), *layers)
    optimizer = rt.optim.SGD(model.parameters(), lr=0.1)
    trainer = rt.Trainer(model, lambda y, _: y.mean(), optimizer, kernels="onednn")
    plan = trainer.explain(normal(rng, 2, 3, 10, 10), None)
    used = {op.kind: op.implementation for op in plan.ops}
    assert "batch_norm:" in used["batch_norm"]
    assert "pooling:jit" in used["max_pool2d"]
    assert "pooling:jit" in used["avg_pool2d"]
    assert "lrn:" in used["local_response_norm"]


IMAGE = np.zeros((2, 3, 4, 4), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.max_pool2d(IMAGE, 5), r"window of \(5, 5\)"),
        (lambda: F.max_pool2d(IMAGE, 2, padding=2), "half the kernel_size"),
        (lambda: nn.MaxPool2d(2, return_indices=True), "return_indices"),
        (lambda: F.avg_pool2d(IMAGE, 2, divisor_override=0), "divisor_override"),
        (lambda: F.adaptive_avg_pool2d(IMAGE, 0), "output_size"),
        (lambda: F.interpolate(IMAGE), "either size or scale_factor"),
        (lambda: F.interpolate(IMAGE, 8, mode="bicubic"), "bicubic"),
        (lambda: F.interpolate(IMAGE, 8, mode="linear"), "3 axes"),
        (lambda: F.interpolate(IMAGE, 8, align_corners=True), "align_corners"),
        (lambda: F.interpolate(IMAGE, 8, mode="bilinear", antialias=True), "antialias"),
        (lambda: F.interpolate(IMAGE, scale_factor=0.1), "leaves no output"),
        (lambda: F.interpolate(IMAGE, (1, 10**10)), "at most 67108864"),
        (lambda: nn.GroupNorm(2, 3), "num_groups"),
        (lambda: nn.GroupNorm(1, 4)(IMAGE), "num_channels"),
        (lambda: nn.BatchNorm2d(3)(IMAGE[0]), r"\[N, C, H, W\]"),
        (lambda: nn.Dropout2d()(IMAGE[0, 0]), "3 or 4 axes"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_window_that_misses_the_image_is_not_activated(rng):
    pool = rt.compile(lambda x: F.max_pool1d(x.relu(), 2, 1, 1, 3))
    np.testing.assert_array_equal(pool(normal(rng, 2, 3, 2)), np.full((2, 3, 1), -np.inf))
