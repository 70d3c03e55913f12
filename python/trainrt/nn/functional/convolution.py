"""Convolutions."""

import operator
from typing import Any

from trainrt.frontend import Tensor
from trainrt.frontend.inference import traceable
from trainrt.frontend.values import float_value
from trainrt.graph import Value
from trainrt.nn.functional.images import Images, image_op, per_axis
from trainrt.ops import pointwise
from trainrt.ops.image import convolution
from trainrt.ops.image.convolution import Geometry
from trainrt.ops.image.resample import Taps, resample

PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


@traceable
def conv1d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """input [N, C, L] and weight [K, C / groups, S] to [N, K, Q]."""
    return convolve(1, input, weight, bias, stride, padding, dilation, groups)


@traceable
def conv2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """input [N, C, H, W] and weight [K, C / groups, R, S] to [N, K, P, Q]."""
    return convolve(2, input, weight, bias, stride, padding, dilation, groups)


@traceable
def conv_transpose1d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor:
    """input [N, C, L] and weight [C, K / groups, S] to [N, K, Q]."""
    return conv_transpose(1, input, weight, bias, stride, padding, output_padding, groups, dilation)


@traceable
def conv_transpose2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor:
    """input [N, C, H, W] and weight [C, K / groups, R, S] to [N, K, P, Q]."""
    return conv_transpose(2, input, weight, bias, stride, padding, output_padding, groups, dilation)


def convolve(
    axes: int,
    input: Any,
    weight: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    padding_mode: str = "zeros",
) -> Tensor:
    what = f"conv{axes}d"
    with image_op(what, input, axes) as images:
        filters, geometry = _filters(images, weight, stride, dilation, groups)
        _check_channels(images, geometry.filters[1] * groups)
        reach = _reach(geometry)
        before, after = padding_amounts(what, padding, reach, geometry.stride)
        padded = tuple(n + a + b for n, a, b in zip(images.extents, before, after, strict=True))
        if not all(map(filters.graph.env.at_least, padded, reach, strict=True)):
            expected = f"expected an input that is at least {reach} once padded"
            raise images.error(expected, "use a larger input, more padding or a smaller kernel")
        x = images.x
        if padding_mode != "zeros":
            _check_repeatable(images, padding_mode, after)
            x, before = resample(x, Taps(padding_mode, padding=before), padded), (0,) * axes
        elif any(map(operator.ge, after, reach, strict=True)):
            # oneDNN has JIT code only where every window touches the image.
            x, before = convolution.zero_padded(x, before, padded), (0,) * axes
        steps = zip(padded, reach, geometry.stride, strict=True)
        extents = tuple((n - span) // step + 1 for n, span, step in steps)
        shift = _bias(images, bias, geometry.filters[0])
        geometry = geometry._replace(padding=before)
        return images.result(convolution.convolve(x, filters, shift, geometry, extents))


def conv_transpose(
    axes: int,
    input: Any,
    weight: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    output_padding: Any,
    groups: int,
    dilation: Any,
) -> Tensor:
    what = f"conv_transpose{axes}d"
    with image_op(what, input, axes) as images:
        filters, geometry = _filters(images, weight, stride, dilation, groups)
        _check_channels(images, geometry.filters[0])
        cropped = per_axis(what, "padding", padding, axes, 0)
        extra = per_axis(what, "output_padding", output_padding, axes, 0)
        limits = map(max, geometry.stride, per_axis(what, "dilation", dilation, axes), strict=True)
        if any(map(operator.ge, extra, limits, strict=True)):
            raise filters.graph.error(
                what, f"expected output_padding below the stride or the dilation, got {extra}"
            )
        steps = zip(images.extents, geometry.stride, _reach(geometry), cropped, strict=True)
        reached = [(n - 1) * step + span - crop for n, step, span, crop in steps]
        extents = tuple(
            n - crop + more for n, crop, more in zip(reached, cropped, extra, strict=True)
        )
        env = filters.graph.env
        if not all(env.at_least(n, 1) for n in (*extents, *reached)):
            raise images.error(f"padding {cropped} leaves no output", "use less padding")
        # oneDNN takes no image that a further window would fit into.
        overhangs = zip(extents, reached, geometry.stride, strict=True)
        computed = tuple(end if env.at_least(n - end, step) else n for n, end, step in overhangs)
        y = convolution.transposed(images.x, filters, geometry._replace(padding=cropped), computed)
        y = convolution.zero_padded(y, (0,) * axes, extents)
        shift = _bias(images, bias, geometry.filters[1] * groups)
        return images.result(pointwise.add(y, shift) if shift else y)


def padding_amounts(
    what: str, padding: Any, reach: tuple[int, ...], stride: tuple[int, ...]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The padding before and after each axis, for filters that span `reach`."""
    if not isinstance(padding, str) or padding == "valid":
        amounts = per_axis(what, "padding", 0 if padding == "valid" else padding, len(reach), 0)
        return amounts, amounts
    if padding != "same":
        raise ValueError(f"{what}: expected padding 'same', 'valid' or integers, got {padding!r}")
    if max(stride) > 1:
        raise ValueError(f"{what}: padding 'same' needs a stride of 1, got {stride}; give amounts")
    return tuple((span - 1) // 2 for span in reach), tuple(span // 2 for span in reach)


def _filters(
    images: Images, weight: Any, stride: Any, dilation: Any, groups: int
) -> tuple[Value, Geometry]:
    what, axes = images.what, len(images.extents)
    filters = float_value(weight, what, "weight")
    graph = filters.graph
    shape = tuple(map(graph.env.specialize, filters.shape))
    if len(shape) != axes + 2 or 0 in shape:
        raise graph.error(what, f"expected a weight with {axes + 2} axes, none empty, got {shape}")
    if not hasattr(groups, "__index__") or groups < 1 or shape[0] % groups:
        message = f"expected groups to divide the first axis of the weight {shape}, got {groups!r}"
        raise graph.error(what, message)
    steps, gaps = per_axis(what, "stride", stride, axes), per_axis(what, "dilation", dilation, axes)
    # Dilation means nothing to a single tap, but would cost oneDNN its JIT code.
    gaps = tuple(gap if taps > 1 else 1 for gap, taps in zip(gaps, shape[2:], strict=True))
    return filters, Geometry(shape, steps, (), gaps, int(groups))


def _reach(geometry: Geometry) -> tuple[int, ...]:
    pairs = zip(geometry.kernel, geometry.dilation, strict=True)
    return tuple((taps - 1) * gap + 1 for taps, gap in pairs)


def _check_channels(images: Images, channels: int) -> None:
    if not images.x.graph.env.equal(images.x.shape[-1], channels):
        raise images.error(
            f"expected {channels} channels along axis {-len(images.extents) - 1}",
            "change in_channels, or move the channels before the spatial axes",
        )


def _check_repeatable(images: Images, mode: str, amounts: tuple[int, ...]) -> None:
    needed = tuple({"reflect": n + 1, "circular": n}.get(mode, 1) for n in amounts)
    if not all(map(images.x.graph.env.at_least, images.extents, needed, strict=True)):
        expected = f"padding_mode {mode!r} needs an input of at least {needed}"
        raise images.error(expected, "pad less, or use padding_mode 'zeros'")


def _bias(images: Images, bias: Any, channels: int) -> Value | None:
    if bias is None:
        return None
    value = float_value(bias, images.what, "bias")
    if not value.graph.env.equal_shapes(value.shape, (channels,)):
        message = f"expected a bias of shape ({channels},), got {value.sizes}"
        raise value.graph.error(images.what, message)
    return value
