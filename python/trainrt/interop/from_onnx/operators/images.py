"""Convolution and pooling."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from trainrt.frontend import Tensor
from trainrt.interop.from_onnx.network import Network, Step
from trainrt.interop.from_onnx.operators.registry import operator
from trainrt.nn import functional as F

type Ints = Sequence[int]

_AUTO_PADS = ["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


def _check_window(step: Step, network: Network) -> Iterator[str]:
    rank = network.rank(step.input(1))
    axes = len(step.attributes.get("kernel_shape", ())) if rank is None else rank - 2
    if (auto_pad := step.attributes.get("auto_pad", "NOTSET")) not in _AUTO_PADS:
        yield f"with auto_pad={auto_pad}"
    if axes > 2:
        yield f"over {axes} axes"
    if step.op == "AveragePool" and max(step.attributes.get("dilations") or [1]) > 1:
        yield "with dilations"


def _windowed[Converter: Callable[..., Any]](
    name: str, limits: str = ""
) -> Callable[[Converter], Converter]:
    return operator(
        name,
        roles={"weight": ["weight", "bias"]},
        check=_check_window,
        limits="1 or 2 spatial axes" + limits,
    )


class _Window(NamedTuple):
    kernel: Ints
    strides: Ints
    dilations: Ints
    before: Ints
    after: Ints

    @property
    def reach(self) -> list[int]:
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]

    def padded_by(self, totals: Ints, auto_pad: str) -> _Window:
        halves = [total // 2 for total in totals], [total - total // 2 for total in totals]
        before, after = halves if auto_pad == "SAME_UPPER" else halves[::-1]
        return self._replace(before=before, after=after)


def _window(x: Tensor, kernel: Ints, strides: Ints, dilations: Ints, pads: Ints) -> _Window:
    axes = len(kernel)
    if axes not in (1, 2) or x.ndim != axes + 2:
        message = f"expected 1 or 2 spatial axes, got shape {x.shape} and kernel {tuple(kernel)}"
        raise x.value.graph.error("window", message)
    ones, pads = [1] * axes, list(pads) or [0] * 2 * axes
    return _Window(
        list(map(int, kernel)), strides or ones, dilations or ones, pads[:axes], pads[axes:]
    )


def _auto_padded(x: Tensor, window: _Window, auto_pad: str) -> _Window:
    if not auto_pad.startswith("SAME"):
        return window
    steps = zip(x.shape[2:], window.strides, window.reach, strict=True)
    totals = [max(span - 1 - (int((n - 1) % s) if s > 1 else 0), 0) for n, s, span in steps]
    return window.padded_by(totals, auto_pad)


def _pad(x: Tensor, before: Sequence[Any], after: Sequence[Any], value: float = 0.0) -> Tensor:
    pairs = list(zip(before, after, strict=True))
    return F.pad(x, [amount for pair in reversed(pairs) for amount in pair], value=value)


@_windowed("Conv")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    window = _auto_padded(x, _window(x, weight.shape[2:], strides, dilations, pads), auto_pad)
    padding: Any = window.before
    if window.before != window.after:
        x, padding = _pad(x, window.before, window.after), 0
    convolve = F.conv1d if x.ndim == 3 else F.conv2d
    return convolve(x, weight, bias, window.strides, padding, window.dilations, group)


@_windowed("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    window = _window(x, weight.shape[2:], strides, dilations, pads)
    extra = output_padding or [0] * len(window.kernel)
    if output_shape or auto_pad.startswith("SAME"):
        steps = list(zip(x.shape[2:], window.strides, window.reach, extra, strict=True))
        wanted = output_shape[-len(steps) :] or [n * s for n, s, _, _ in steps]
        full = [(n - 1) * s + span + more for n, s, span, more in steps]
        window = window.padded_by([int(a - b) for a, b in zip(full, wanted, strict=True)], auto_pad)
    transposed = F.conv_transpose1d if x.ndim == 3 else F.conv_transpose2d
    if window.before == window.after and min(window.before) >= 0:
        return transposed(
            x, weight, bias, window.strides, window.before, extra, group, window.dilations
        )
    y = transposed(x, weight, None, window.strides, 0, extra, group, window.dilations)
    y = _pad(y, [-amount for amount in window.before], [-amount for amount in window.after])
    return y if bias is None else y + bias.reshape(-1, *[1] * (x.ndim - 2))


def _is_native(window: _Window) -> bool:
    halves = zip(window.before, window.kernel, strict=True)
    return window.before == window.after and all(2 * amount <= size for amount, size in halves)


def _overhang(x: Tensor, window: _Window, ceil_mode: int) -> list[Any]:
    """How far the last window reaches beyond the padding."""
    amounts = []
    axes = zip(x.shape[2:], window.strides, window.reach, window.before, window.after, strict=True)
    for extent, stride, span, before, after in axes:
        room = extent + before + after - span
        last_start = (room + stride - 1) // stride * stride
        amounts.append(last_start - room if ceil_mode and last_start < extent + before else 0)
    return amounts


@_windowed("MaxPool", "; no `Indices`")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,  # of the indices, which are refused
    strides: Ints = (),
) -> Tensor:
    window = _auto_padded(x, _window(x, kernel_shape, strides, dilations, pads), auto_pad)
    pool = F.max_pool1d if x.ndim == 3 else F.max_pool2d
    ceil = bool(ceil_mode) and auto_pad == "NOTSET"
    if _is_native(window):
        return pool(x, kernel_shape, window.strides, window.before, window.dilations, ceil)
    after = [sum(pair) for pair in zip(window.after, _overhang(x, window, ceil), strict=True)]
    x = _pad(x, window.before, after, -math.inf)
    return pool(x, kernel_shape, window.strides, 0, window.dilations)


@_windowed("AveragePool", "; no dilation")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    window = _auto_padded(x, _window(x, kernel_shape, strides, dilations, pads), auto_pad)
    pool = F.avg_pool1d if x.ndim == 3 else F.avg_pool2d
    ceil = bool(ceil_mode) and auto_pad == "NOTSET"
    if _is_native(window):
        return pool(x, kernel_shape, window.strides, window.before, ceil, bool(count_include_pad))
    overhang = _overhang(x, window, ceil)

    def means(image: Tensor, margin: float) -> Tensor:
        padded = _pad(image, window.before, window.after, margin)
        return pool(_pad(padded, [0] * len(overhang), overhang), kernel_shape, window.strides)

    return means(x, 0.0) / means(x.new_ones(1, 1, *x.shape[2:]), float(count_include_pad))


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return F.adaptive_avg_pool2d(x, 1) if x.ndim == 4 else x.mean([*range(2, x.ndim)], keepdim=True)


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return F.adaptive_max_pool2d(x, 1) if x.ndim == 4 else x.amax([*range(2, x.ndim)], keepdim=True)


@operator("LRN")
def local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    if size % 2:
        return F.local_response_norm(x, size, alpha, beta, bias)
    # An even window has its longer half on the other side than PyTorch's.
    return F.local_response_norm(x.flip(1), size, alpha, beta, bias).flip(1)
