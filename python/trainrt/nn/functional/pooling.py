"""Max, average and adaptive pooling."""

from typing import Any

from trainrt.frontend import Tensor
from trainrt.frontend.inference import traceable
from trainrt.graph import Extent, Shape, Value
from trainrt.nn.functional.images import Images, image_op, per_axis, prefers_stock
from trainrt.ops import pointwise
from trainrt.ops.image.block import Settings, block
from trainrt.ops.image.resample import Taps, resample
from trainrt.ops.stock import images as stock


@traceable
def max_pool1d(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    refuse_indices("max_pool1d", return_indices)
    return _max_pool(1, input, kernel_size, stride, padding, dilation, ceil_mode)


@traceable
def max_pool2d(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    refuse_indices("max_pool2d", return_indices)
    return _max_pool(2, input, kernel_size, stride, padding, dilation, ceil_mode)


@traceable
def avg_pool1d(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    return _avg_pool(1, input, kernel_size, stride, padding, ceil_mode, count_include_pad, None)


@traceable
def avg_pool2d(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    return _avg_pool(
        2, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )


@traceable
def adaptive_avg_pool1d(input: Any, output_size: Any) -> Tensor:
    return _adaptive_pool("avg", 1, input, output_size)


@traceable
def adaptive_avg_pool2d(input: Any, output_size: Any) -> Tensor:
    return _adaptive_pool("avg", 2, input, output_size)


@traceable
def adaptive_max_pool1d(input: Any, output_size: Any, return_indices: bool = False) -> Tensor:
    refuse_indices("adaptive_max_pool1d", return_indices)
    return _adaptive_pool("max", 1, input, output_size)


@traceable
def adaptive_max_pool2d(input: Any, output_size: Any, return_indices: bool = False) -> Tensor:
    refuse_indices("adaptive_max_pool2d", return_indices)
    return _adaptive_pool("max", 2, input, output_size)


def refuse_indices(what: str, return_indices: bool) -> None:
    if return_indices:
        raise ValueError(f"{what}: return_indices is not supported; use max(dim) for positions")


def _max_pool(
    axes: int, input: Any, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> Tensor:
    with image_op(f"max_pool{axes}d", input, axes) as images:
        taps = _windows(images, "window_sum", kernel, stride, padding, dilation)
        extents = _window_counts(images, taps, ceil_mode)
        # oneDNN's JIT code for pooling knows no dilation.
        if max(taps.dilation) == 1 and prefers_stock(images.x):
            return images.result(stock.pool(images.x, taps, extents))
        return images.result(_largest(images.x, taps, extents))


def _avg_pool(
    axes: int,
    input: Any,
    kernel: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Tensor:
    with image_op(f"avg_pool{axes}d", input, axes) as images:
        if divisor == 0:
            raise images.x.graph.error(images.what, "expected a divisor_override other than 0")
        rule = "window_sum" if divisor else "padded_window" if count_include_pad else "window"
        taps = _windows(images, rule, kernel, stride, padding, 1)
        extents = _window_counts(images, taps, ceil_mode)
        # oneDNN would count the part of a window that ceil_mode lets overhang the padding.
        expressible = rule == "window" or (rule == "padded_window" and not ceil_mode)
        pool = stock.pool if expressible and prefers_stock(images.x) else resample
        y = pool(images.x, taps, extents)
        return images.result(pointwise.div(y, float(divisor)) if divisor else y)


def _adaptive_pool(kind: str, axes: int, input: Any, output_size: Any) -> Tensor:
    with image_op(f"adaptive_{kind}_pool{axes}d", input, axes) as images:
        extents = images.sizes("output_size", output_size)
        pool = resample if kind == "avg" else _largest
        return images.result(pool(images.x, Taps("adaptive"), extents))


def _largest(x: Value, taps: Taps, extents: Shape) -> Value:
    return block([x], Settings(pooling=taps), extents)


def _windows(
    images: Images, rule: str, kernel: Any, stride: Any, padding: Any, dilation: Any
) -> Taps:
    what, axes = images.what, len(images.extents)
    taps = Taps(
        rule,
        per_axis(what, "kernel_size", kernel, axes),
        per_axis(what, "stride", kernel if stride in (None, (), []) else stride, axes),
        per_axis(what, "padding", padding, axes, 0),
        per_axis(what, "dilation", dilation, axes),
    )
    if any(2 * amount > size for amount, size in zip(taps.padding, taps.kernel, strict=True)):
        message = f"expected padding of at most half the kernel_size {taps.kernel}, got {padding}"
        raise images.x.graph.error(what, message)
    return taps


def _window_counts(images: Images, taps: Taps, ceil_mode: bool) -> Shape:
    env = images.x.graph.env
    counts: list[Extent] = []
    for extent, kernel, stride, padding, dilation in zip(images.extents, *taps[1:5], strict=True):
        room = extent + 2 * padding - (kernel - 1) * dilation - 1 + (stride - 1) * bool(ceil_mode)
        if not env.at_least(room, 0):
            expected = f"expected an input that a window of {taps.kernel} fits into"
            raise images.error(expected, "use a larger input, or pool less")
        # A last window must start inside the image.
        outside = ceil_mode and env.at_least(room // stride * stride, extent + padding)
        counts.append(room // stride + (0 if outside else 1))
    return tuple(counts)
