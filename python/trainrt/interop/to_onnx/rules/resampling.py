"""Pooling, interpolation and padding that repeats the image, on [N, C, ...].

Each is ONNX's own op where that picks the same pixels, and otherwise gathers them axis by axis.
"""

from typing import Any

import numpy as np

from trainrt.graph import DType, Extent, Node, Shape, Value, exact_quotient
from trainrt.interop.to_onnx.builder import Builder, Order, Rule
from trainrt.ops.image.resample import Resample, Taps

_PAD_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def channels_first(image: Value) -> Order:
    return (0, image.rank - 1, *range(1, image.rank - 1))


def window_count(padded: Extent, kernel: int, stride: int, dilation: int) -> Extent:
    return (padded - (kernel - 1) * dilation - 1) // stride + 1


def max_pool(b: Builder, x: str, taps: Taps, old: Shape, new: Shape) -> str:
    if taps.rule == "adaptive":
        return _adaptive_pool(b, "Max", x, old, new)
    return b.op("MaxPool", x, dilations=taps.dilation, **_windows(taps, old, new))


def _resample(b: Builder, node: Node) -> None:
    assert isinstance(node.op, Resample)
    taps, order = node.op.taps, channels_first(node.input)
    x, old, new = b.read(node.input, order), node.input.shape[1:-1], node.output.shape[1:-1]
    if taps.rule in ("window", "padded_window"):
        counts_padding = int(taps.rule == "padded_window")
        y = b.op("AveragePool", x, count_include_pad=counts_padding, **_windows(taps, old, new))
    elif taps.rule == "window_sum":
        y = _window_sums(b, x, taps, old, new)
    elif taps.rule == "adaptive":
        y = _adaptive_pool(b, "Average", x, old, new)
    elif taps.rule in _PAD_MODES:
        after = [m - n - before for n, m, before in zip(old, new, taps.padding, strict=True)]
        amounts = b.sizes([0, 0, *taps.padding, 0, 0, *after])
        y = b.op("Pad", x, amounts, mode=_PAD_MODES[taps.rule])
    else:
        y = _interpolate(b, x, taps, node)
    b.bind(node.output, y, order)


def _windows(taps: Taps, old: Shape, new: Shape) -> dict[str, Any]:
    padded = [extent + 2 * amount for extent, amount in zip(old, taps.padding, strict=True)]
    rounded_down = tuple(
        map(window_count, padded, taps.kernel, taps.stride, taps.dilation, strict=True)
    )
    return {
        "kernel_shape": taps.kernel,
        "strides": taps.stride,
        "pads": taps.padding * 2,
        "ceil_mode": int(rounded_down != new),
    }


def _adaptive_pool(b: Builder, kind: str, x: str, old: Shape, new: Shape) -> str:
    if set(new) == {1}:
        return b.op(f"Global{kind}Pool", x)
    kernel = list(map(exact_quotient, old, new, strict=True))
    if all(isinstance(size, int) for size in kernel):
        return b.op(f"{kind}Pool", x, kernel_shape=kernel, strides=kernel)
    for axis, (n, m) in enumerate(zip(old, new, strict=True), 2):
        inputs, outputs = b.scalar(n), b.scalar(m)
        start = b.op("Mul", b.op("Unsqueeze", b.positions(m), [1]), inputs)
        first = b.op("Div", start, outputs)
        end = b.op("Div", b.op("Add", start, b.scalar(n + m - 1)), outputs)
        x = _pool_axis(b, kind, x, axis, len(old) + 1 - axis, (first, end), n // m + 2)
    return x


def _window_sums(b: Builder, x: str, taps: Taps, old: Shape, new: Shape) -> str:
    for axis, (n, m, kernel, stride, padding) in enumerate(
        zip(old, new, *taps[1:4], strict=True), 2
    ):
        start = b.op("Sub", b.op("Mul", b.op("Unsqueeze", b.positions(m), [1]), stride), padding)
        bounds = b.op("Max", start, 0), b.op("Min", b.op("Add", start, kernel), b.scalar(n))
        x = _pool_axis(b, "Sum", x, axis, len(old) + 1 - axis, bounds, kernel)
    return x


def _pool_axis(
    b: Builder, kind: str, x: str, axis: int, later: int, bounds: tuple[str, str], widest: Extent
) -> str:
    """Each output reads from its first bound up to its second. `later` axes follow this one."""
    first, end = bounds
    taps = b.op("Add", first, b.positions(widest))
    pixels = b.op("Gather", x, b.op("Min", taps, b.op("Sub", end, 1)), axis=axis)
    if kind == "Max":
        return b.op("ReduceMax", pixels, [axis + 1], keepdims=0)
    weights = b.cast(b.op("Less", taps, end), DType.FLOAT32)
    if kind == "Average":
        weights = b.op("Div", weights, b.cast(b.op("Sub", end, first), DType.FLOAT32))
    return b.op(
        "ReduceSum", b.op("Mul", pixels, b.with_axes_after(weights, later)), [axis + 1], keepdims=0
    )


def _interpolate(b: Builder, x: str, taps: Taps, node: Node) -> str:
    old, new = node.input.shape[1:-1], node.output.shape[1:-1]
    steps = (taps.steps * len(old))[: len(old)]
    factors = list(map(exact_quotient, new, old, strict=True))
    hints = b.graph.env.hints
    follows_extents = taps.rule == "linear_corners" or all(
        not step or np.isclose(hints[m] * step, hints[n], rtol=1e-9, atol=0)
        for n, m, step in zip(old, new, steps, strict=True)
    )
    is_nearest = taps.rule.startswith("nearest")
    is_whole = follows_extents and all(isinstance(factor, int) for factor in factors)
    if is_whole or (follows_extents and not is_nearest):
        settings = (
            {"mode": "nearest", "nearest_mode": "floor"} if is_nearest else {"mode": "linear"}
        )
        corners = "align_corners" if taps.rule == "linear_corners" else "half_pixel"
        settings["coordinate_transformation_mode"] = "asymmetric" if is_nearest else corners
        if is_whole:
            return b.op("Resize", x, None, np.array([1, 1, *factors], np.float32), **settings)
        sizes = b.sizes([node.output.shape[0], node.output.shape[-1], *new])
        return b.op("Resize", x, None, None, sizes, **settings)
    for axis, (n, m, step) in enumerate(zip(old, new, steps, strict=True), 2):
        if is_nearest:
            x = b.op("Gather", x, _nearest(b, n, m, step, taps.rule == "nearest-exact"), axis=axis)
        elif n != m:
            x = _blend_axis(b, x, axis, len(old) + 1 - axis, n, m, step)
    return x


def _nearest(b: Builder, old: Extent, new: Extent, step: float, centred: bool) -> str:
    distance = step or b.op("Div", *[b.cast(b.scalar(n), DType.FLOAT32) for n in (old, new)])
    positions = b.op("Add", b.cast(b.positions(new), DType.FLOAT32), 0.5 * centred)
    return b.op("Min", b.cast(b.op("Mul", positions, distance), DType.INT64), b.scalar(old - 1))


def _blend_axis(
    b: Builder, x: str, axis: int, later: int, old: Extent, new: Extent, step: float
) -> str:
    last = b.scalar(old - 1)
    centres = b.op("Mul", b.op("Add", b.cast(b.positions(new), DType.FLOAT32), 0.5), step)
    positions = b.op("Max", b.op("Sub", centres, 0.5), 0.0)
    fraction = b.with_axes_after(b.op("Sub", positions, b.op("Floor", positions)), later)
    below = b.cast(positions, DType.INT64)
    low, high = (
        b.op("Gather", x, b.op("Min", index, last), axis=axis)
        for index in (below, b.op("Add", below, 1))
    )
    return b.op("Add", low, b.op("Mul", b.op("Sub", high, low), fraction))


RULES: dict[type, Rule] = {Resample: _resample}
