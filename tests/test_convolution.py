"""Convolutions against PyTorch, on each of the kernels that compute them."""

import numpy as np
import pytest

import trainrt as rt
from oracle import TORCH, TRAINRT, check_function, check_training, normal
from trainrt import nn
from trainrt.compiler import convolutions
from trainrt.nn import functional as F

pytestmark = [
    pytest.mark.usefixtures("poisoned_arena"),
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
]


def draw(rng, low, high, count):
    return tuple(int(n) for n in rng.integers(low, high + 1, count))


def random_settings(rng, axes):
    groups = int(rng.choice([1, 1, 2, 3, 19]))
    inputs, outputs = (1, 1) if groups == 19 else draw(rng, 1, 9, 2)
    settings = {
        "stride": draw(rng, 1, 3, axes),
        "padding": draw(rng, 0, 3, axes),
        "dilation": draw(rng, 1, 2, axes),
        "groups": groups,
    }
    return inputs, outputs, draw(rng, 1, 4, axes), settings


def implementations(layer, x, kernels="auto"):
    """The kernels of the layer's three passes."""
    before = nn.PReLU()
    model = nn.Sequential(before, layer)
    optimizer = rt.optim.SGD(model.parameters(), lr=0.1)
    trainer = rt.Trainer(model, lambda y, _: y.square().mean(), optimizer, kernels=kernels)
    return trainer.explain(x, None).ops[1].implementation


@pytest.mark.parametrize("seed", range(8))
def test_random_convolutions(seed, threads):
    rng = np.random.default_rng([seed, threads])
    axes = 1 + (seed % 4 > 0)
    inputs, outputs, kernel, settings = random_settings(rng, axes)
    groups = settings["groups"]
    check_function(
        lambda lib, *tensors: getattr(lib.F, f"conv{axes}d")(*tensors, **settings),
        normal(rng, *draw(rng, 1, 6, 1), inputs * groups, *draw(rng, 7, 15, axes)),
        normal(rng, outputs * groups, inputs, *kernel),
        normal(rng, outputs * groups),
        kernels="onednn" if seed % 3 == 2 else "auto",
    )


@pytest.mark.parametrize("seed", range(5))
def test_random_transposed_convolutions(seed, threads):
    rng = np.random.default_rng([seed, threads, 1])
    axes = 1 + (seed > 0)
    inputs, outputs, kernel, settings = random_settings(rng, axes)
    groups = settings["groups"]
    limits = np.maximum(settings["stride"], settings["dilation"])
    settings["output_padding"] = tuple(int(n) for n in rng.integers(limits))
    check_function(
        lambda lib, *tensors: getattr(lib.F, f"conv_transpose{axes}d")(*tensors, **settings),
        normal(rng, *draw(rng, 1, 5, 1), inputs * groups, *draw(rng, 7, 9, axes)),
        normal(rng, inputs * groups, outputs, *kernel),
        normal(rng, outputs * groups),
        kernels="onednn" if seed == 2 else "auto",
    )


@pytest.mark.parametrize(
    ("shape", "outputs", "settings"),
    [
        ((5, 32, 13, 18), 48, {"padding": 1}),
        ((1, 80, 9, 11), 96, {"padding": (0, 2)}),
        ((4, 65, 19, 13), 68, {"padding": 1}),
        ((3, 147, 4, 12), 21, {"padding": 1}),
        ((4, 19, 17, 14), 70, {"padding": (2, 1), "dilation": (2, 3)}),
        ((3, 7, 13, 9), 21, {"padding": 1}),
    ],
)
def test_winograd(shape, outputs, settings, threads, rng):
    x, weight = normal(rng, *shape), normal(rng, outputs, shape[1], 3, 3)
    assert "winograd" in implementations(nn.Conv2d(shape[1], outputs, 3, **settings), x)
    check_function(lambda lib, *t: lib.F.conv2d(*t, **settings), x, weight, normal(rng, outputs))


@pytest.mark.parametrize(
    ("inputs", "outputs", "kernel", "settings"),
    [
        (16, 32, (5, 5), {"padding": 2}),
        (7, 83, (5, 5), {"padding": (0, 3)}),
        (70, 19, (5, 5), {"padding": 1, "stride": 2}),
        (21, 17, (3, 5), {"padding": 2, "stride": (1, 2)}),
        (19, 66, (7, 7), {"padding": 4, "dilation": (1, 2)}),
        (16, 16, (2, 3), {}),
    ],
)
def test_winograd_cuts_other_filters_into_pieces(inputs, outputs, kernel, settings, threads, rng):
    x, weight = normal(rng, 7, inputs, 27, 26), normal(rng, outputs, inputs, *kernel)
    assert "winograd" in implementations(nn.Conv2d(inputs, outputs, kernel, **settings), x)
    check_function(lambda lib, x, w: lib.F.conv2d(x, w, **settings), x, weight)


@pytest.fixture(params=["planar", "planar_source"])
def planar_kernel(request, monkeypatch):
    """Every pass runs on this kernel, whichever would be fastest."""
    monkeypatch.setattr(convolutions, "fastest_kernel", lambda *_: request.param)
    return request.param


# How an image [N, C, ...] lies in memory: the kernels read and write each of these in place.
LAYOUTS = [
    lambda x: x,
    lambda x: x.movedim(-1, 1),
    lambda x: x[..., 1:],
]


@pytest.mark.parametrize("seed", range(6))
def test_planar_kernels(seed, planar_kernel, threads):
    rng = np.random.default_rng([seed, threads, 2])
    axes, layout = 1 + (seed > 0), seed % 3
    groups = int(rng.choice([1, 1, 3])) if planar_kernel == "planar" else 1
    inputs, outputs = (int(rng.choice([1, 2, 3, 4, 5, 7, 8, 11, 16, 37, 70])) for _ in range(2))
    kernel, settings = draw(rng, 1, 1 if seed == 4 else 4, axes), random_settings(rng, axes)[-1]
    settings = {} if seed == 4 and threads % 2 else settings
    settings["groups"] = groups
    extents = draw(rng, 8, 23 if axes == 2 else 1500, axes)
    image = (*extents, inputs * groups) if layout == 1 else (inputs * groups, *extents)
    name = f"conv{axes}d"
    check_function(
        lambda lib, x, *rest: getattr(lib.F, name)(LAYOUTS[layout](x), *rest, **settings),
        normal(rng, *draw(rng, 1, 7, 1), *image),
        normal(rng, outputs * groups, inputs, *kernel),
        normal(rng, outputs * groups),
    )


@pytest.mark.parametrize("shape", [(0, 3, 5, 5), (2, 3, 1, 9), (2, 3, 9, 1), (1, 1, 1, 1)])
@pytest.mark.parametrize("size", [1, 3])
def test_planar_kernels_on_degenerate_images(shape, size, planar_kernel, rng):
    x, weight = normal(rng, *shape), normal(rng, 2, shape[1], size, size)
    check_function(lambda lib, x, w: lib.F.conv2d(x, w, padding=size // 2), x, weight)


@pytest.mark.parametrize("stride", [1, 2])
def test_nan_reaches_only_the_outputs_that_read_it(stride, planar_kernel, rng):
    """In the planes, a row's last pixel lies next to the following row's first."""
    x, weight = normal(rng, 3, 2, 6, 8), normal(rng, 3, 2, 3, 3)
    x[0, 1, 2, -1], x[1, 0, -1, 0] = np.nan, np.inf
    expected = TORCH.F.conv2d(*map(TORCH.rt.tensor, (x, weight)), None, stride, 1)
    np.testing.assert_allclose(F.conv2d(x, weight, None, stride, 1), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("layer", "kernel"),
    [
        (lambda: nn.Conv2d(3, 4, 3), "planar:"),
        (lambda: nn.Conv2d(7, 3, 1, 2), "planar:"),
        (lambda: nn.Conv2d(3, 3, 3, groups=3), "planar:"),
        (lambda: nn.Conv2d(32, 64, 3, groups=32), "planar:"),
        (lambda: nn.Conv2d(3, 40, 3, 2), "planar_source:"),
    ],
)
def test_few_channels_leave_onednn(layer, kernel, rng):
    layer = layer()
    kernels = implementations(layer, normal(rng, 2, layer.in_channels, 40, 40))
    assert kernel in kernels
    assert "jit" not in kernels
    assert "brg" not in kernels


@pytest.mark.parametrize(
    ("inputs", "outputs", "kernel", "settings"),
    [
        (24, 40, 1, {}),
        (70, 150, 1, {}),
        (16, 4, 1, {"stride": 2, "padding": 1}),
        (20, 70, 3, {"dilation": 5, "padding": "same"}),
        (17, 33, 3, {"stride": 2, "padding": 1}),
        (3, 32, 7, {"stride": 2, "padding": 3}),
        (40, 40, 3, {"groups": 40, "stride": 2, "padding": 1}),
        (24, 24, 5, {"groups": 24, "padding": 2}),
        (8, 16, 3, {"groups": 8}),
    ],
)
def test_the_layers_of_common_networks(inputs, outputs, kernel, settings, threads, rng):
    weight = normal(rng, outputs, inputs // settings.get("groups", 1), kernel, kernel)
    check_function(
        lambda lib, *tensors: lib.F.conv2d(*tensors, **settings),
        normal(rng, 3, inputs, 6, 67),
        weight,
    )


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("padding", ["same", "valid", (2, 1)])
def test_padding_modes(mode, padding, rng):
    check_training(
        lambda lib: lib.nn.Sequential(
            lib.nn.Conv2d(2, 3, 1),
            lib.nn.Conv2d(3, 4, (4, 3), padding=padding, dilation=(1, 2), padding_mode=mode),
        ),
        lambda lib, output, _: output.square().mean(),
        lambda lib, parameters: lib.optim.SGD(parameters, lr=0.1),
        [(normal(rng, 2, 2, 6, width), None) for width in (7, 9)],
    )


def test_a_stride_may_be_far_longer_than_the_image(rng):
    x, weight = normal(rng, 2, 3, 6, 5), normal(rng, 4, 3, 2, 2)
    check_function(
        lambda lib, x, w: lib.F.conv2d(x, w, stride=32768),
        x,
        weight,
        reference=lambda lib, x, w: lib.F.conv2d(x[:, :, :2, :2], w),
    )


def test_a_single_image_needs_no_batch_axis(rng, kernels):
    x, weight = normal(rng, 3, 6, 5), normal(rng, 4, 3, 2, 2)
    check_function(lambda lib, x, w: lib.F.conv2d(x, w), x, weight, kernels=kernels)


@pytest.mark.parametrize("groups", [1, 4])
def test_an_empty_batch_has_zero_weight_gradients(groups, rng, kernels):
    arrays = normal(rng, 0, 4, 5, 5), normal(rng, 4, 4 // groups, 3, 3), normal(rng, 4)
    check_function(lambda lib, *t: lib.F.conv2d(*t, groups=groups), *arrays, kernels=kernels)


@pytest.mark.parametrize("padding", [0, 1])
def test_strided_pointwise_filters_on_few_channels(padding, rng, kernels):
    """The shape on which oneDNN's own weight gradient corrupts memory."""
    x, weight = normal(rng, 32, 4, 32, 32), normal(rng, 8, 4, 1, 1)
    check_function(lambda lib, *t: lib.F.conv2d(*t, None, 2, padding), x, weight, kernels=kernels)


@pytest.mark.parametrize(
    ("channels", "kernel", "settings"),
    [
        (32, 3, {"dilation": 4, "padding": 4}),
        (32, 3, {"dilation": 2, "stride": 2}),
        (32, 5, {"groups": 32, "padding": 2}),
        (32, 3, {"groups": 32, "dilation": 2}),
        (32, 3, {"groups": 4}),
        (3, 7, {"stride": 2, "padding": 3}),
        (4, 1, {"stride": 2}),
        (5, 2, {"padding": 3}),
    ],
)
def test_no_pass_runs_reference_code(channels, kernel, settings, rng):
    layer = nn.Conv2d(channels, 32, kernel, **settings)
    kernels = implementations(layer, normal(rng, 4, channels, 16, 16))
    assert "ref" not in kernels
    assert settings.get("groups") != channels or "gemm" not in kernels


def test_wide_dilations_do_not_unfold_the_input(rng):
    """oneDNN's weight gradient falls back to a copy of the input for each tap, and a GEMM."""
    assert "gemm" not in implementations(nn.Conv1d(32, 32, 3, 1, 32, 32), normal(rng, 2, 32, 256))
    assert "gemm" not in implementations(nn.Conv2d(32, 32, 3, 1, 4, 4), normal(rng, 2, 32, 16, 16))


def test_frozen_filters_serve_every_shape_and_follow_changes(threads, kernels, rng):
    layer = nn.Conv2d(20, 70, 3, stride=2)
    run = rt.compile(layer, kernels=kernels)
    for shape in (6, 20, 30, 30), (7, 20, 3, 3), (1, 20, 9, 64):
        x, weight = normal(rng, *shape), normal(rng, 70, 20, 3, 3)
        layer.weight.copy_(weight)
        expected = TORCH.F.conv2d(*map(TORCH.rt.tensor, (x, weight, layer.bias.numpy())), stride=2)
        np.testing.assert_allclose(run(x), expected, atol=2e-4)


def test_output_size_picks_the_output_padding(rng):
    layer, x = nn.ConvTranspose2d(2, 3, 3, stride=2, padding=1), normal(rng, 1, 2, 4, 4)
    assert rt.compile(lambda x: layer(x, output_size=(7, 8)))(x).shape == (1, 3, 7, 8)
    with pytest.raises(ValueError, match=r"output_size of \[7, 7\]"):
        rt.compile(lambda x: layer(x, output_size=(9, 8)))(x)


@pytest.mark.parametrize(
    "build",
    [
        lambda nn: nn.Conv1d(4, 6, 3, padding="same", groups=2, bias=False),
        lambda nn: nn.Conv2d(4, 60, (3, 2), 2, 1, 2, padding_mode="reflect"),
        lambda nn: nn.ConvTranspose2d(40, 6, 3, 2, output_padding=1, groups=2),
    ],
)
def test_layers_print_and_start_as_pytorchs_do(build):
    ours, theirs = build(TRAINRT.nn), build(TORCH.nn)
    assert sorted(repr(ours)) == sorted(repr(theirs))
    assert ours.weight.shape == theirs.weight.shape
    largest = np.abs(ours.weight.numpy()).max()
    assert largest == pytest.approx(theirs.weight.abs().max().item(), rel=0.1)


IMAGE, FILTERS = np.zeros((2, 3, 4, 4), np.float32), np.zeros((6, 3, 3, 3), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.Conv2d(4, 6, 3)(IMAGE), r"expected 4 channels.*\(2, 3, 4, 4\)"),
        (lambda: nn.Conv2d(3, 6, 5)(IMAGE), r"at least \(5, 5\)"),
        (lambda: nn.Conv1d(3, 6, 3)(IMAGE), r"\[N, C, L\]"),
        (lambda: nn.Conv2d(3, 6, 3, groups=2), "groups to divide"),
        (lambda: nn.Conv2d(3, 6, 3, 2, "same"), "stride of 1"),
        (lambda: nn.Conv2d(3, 6, 3, padding="full"), "'same', 'valid'"),
        (lambda: nn.Conv2d(3, 6, (1, 2, 3)), "kernel_size"),
        (lambda: nn.Conv2d(3, 6, 3, padding=4, padding_mode="reflect")(IMAGE), "pad less"),
        (lambda: nn.ConvTranspose2d(3, 6, 3, padding_mode="reflect"), "padding_mode"),
        (lambda: nn.ConvTranspose2d(3, 6, 3, output_padding=1)(IMAGE), "output_padding"),
        (lambda: nn.ConvTranspose2d(3, 6, 3, padding=3)(IMAGE), "leaves no output"),
        (lambda: F.conv2d(IMAGE, FILTERS, stride=0), "stride from 1"),
        (lambda: F.conv2d(IMAGE, FILTERS, padding=-1), "padding from 0"),
        (lambda: F.conv2d(IMAGE, FILTERS, np.zeros(5)), r"bias of shape \(6,\)"),
        (lambda: F.conv2d(IMAGE, FILTERS[0]), "weight with 4 axes"),
        (lambda: F.conv2d(IMAGE[:, :, :0], FILTERS), "one pixel"),
        (lambda: F.conv2d(IMAGE.astype(int), FILTERS), "floating-point input"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
