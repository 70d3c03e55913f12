"""Ops that measure, make, rearrange, cut and join tensors."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from trainrt.frontend import Tensor
from trainrt.frontend.functions import creation
from trainrt.frontend.functions import shapes as fn
from trainrt.frontend.values import axis_of
from trainrt.interop.from_onnx.operators.registry import operator
from trainrt.nn import functional as F

type Sizes = Sequence[Any]

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}


def listed(value: Any) -> list[Any]:
    """Exporters give a scalar and a vector of one element for each other."""
    return list(value) if isinstance(value, list | tuple) else [value]


@operator("Shape")
def shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Sizes:
    return list(x.shape[start:end])


@operator("Size")
def size(x: Tensor) -> Any:
    return math.prod(x.shape)


@operator("ConstantOfShape", static=["shape"])
def constant_of_shape(shape: Sizes, *, value: Any = None) -> Tensor:
    return creation.full(listed(shape), 0.0 if value is None else value.item())


@operator("Range", static=["start", "limit", "delta"])
def arange(start: Any, limit: Any, delta: Any, *, stash_type: int = 1) -> Tensor:
    (start,), (limit,), (delta,) = listed(start), listed(limit), listed(delta)
    is_empty = limit < start if delta > 0 else limit > start
    return creation.arange(start, start if is_empty else limit, delta)


def reshaped(old: Sizes, new: Sizes, allowzero: int) -> list[Any]:
    return [old[axis] if not allowzero and size == 0 else size for axis, size in enumerate(new)]


@operator("Reshape", static=["shape"])
def reshape(x: Tensor, shape: Sizes, *, allowzero: int = 0) -> Tensor:
    return x.reshape(reshaped(x.shape, listed(shape), allowzero))


@operator("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze", static=["axes"])
def squeeze(x: Tensor, axes: Any = None) -> Tensor:
    result = fn.squeeze(x, None if axes is None else listed(axes))
    if axes not in (None, []) and result.ndim != x.ndim - len(listed(axes)):
        raise x.value.graph.error("Squeeze", f"expected 1 along axes {axes}, got shape {x.shape}")
    return result


@operator("Unsqueeze", static=["axes"])
def unsqueeze(x: Tensor, axes: Any) -> Tensor:
    added = listed(axes)
    for axis in sorted(axis_of(x.value, axis, "Unsqueeze", extra=len(added)) for axis in added):
        x = x.unsqueeze(axis)
    return x


@operator("Transpose")
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return fn.t(x) if perm is None else x.permute(perm)


@operator("Expand", static=["shape"])
def expand(x: Tensor, shape: Sizes) -> Tensor:
    sizes = [1] * (x.ndim - len(listed(shape))) + listed(shape)
    own = [1] * (len(sizes) - x.ndim) + list(x.shape)
    return x.expand([old if new == 1 else new for old, new in zip(own, sizes, strict=True)])


@operator("Tile", static=["repeats"])
def tile(x: Tensor, repeats: Sizes) -> Tensor:
    return fn.tile(x, listed(repeats))


@operator("Concat")
def concat(*pieces: Tensor, axis: int) -> Tensor:
    return fn.cat(pieces, axis)


@operator("Split", static=["split"], outputs=None)
def split(
    x: Tensor, split: Any = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> Sequence[Tensor]:
    if split is None:
        length = x.shape[axis_of(x.value, axis, "Split")]
        share = (length + outputs - 1) // outputs
        split = [min(share, max(length - part * share, 0)) for part in range(outputs)]
    return fn.split(x, listed(split), axis)


def axis_slices(
    shape: Sizes, starts: Any, ends: Any, axes: Any = None, steps: Any = None
) -> Iterator[tuple[int, slice, bool]]:
    """Each axis, a slice with a positive step, and whether to reverse the axis before it."""
    starts = listed(starts)
    axes = range(len(starts)) if axes is None else listed(axes)
    steps = [1] * len(starts) if steps is None else listed(steps)
    for axis, start, end, step in zip(axes, starts, listed(ends), steps, strict=True):
        length = shape[axis]
        if step > 0:
            yield axis % len(shape), slice(start, end, step), False
        else:
            first = min(max(start + length if start < 0 else start, 0), length - 1)
            last = min(max(end + length if end < 0 else end, -1), length - 1)
            yield axis % len(shape), slice(length - 1 - first, length - 1 - last, -step), True


@operator("Slice", static=["starts", "ends", "axes", "steps"])
def take_slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    for axis, part, flipped in axis_slices(x.shape, starts, ends, axes, steps):
        x = (x.flip(axis) if flipped else x)[(slice(None),) * axis + (part,)]
    return x


@operator("Pad", static=["pads", "axes"], only={"mode": list(_PAD_MODES)})
def pad(
    x: Tensor, pads: Sizes, value: Any = None, axes: Any = None, *, mode: str = "constant"
) -> Tensor:
    axes = range(x.ndim) if axes is None else [axis_of(x.value, a, "Pad") for a in listed(axes)]
    amounts = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    flat = [amount for axis in range(x.ndim)[::-1] for amount in amounts.get(axis, (0, 0))]
    has_value = value is not None and value.numel()
    crops, margins = [min(amount, 0) for amount in flat], [max(amount, 0) for amount in flat]
    if mode != "constant":
        return F.pad(F.pad(x, crops), margins, _PAD_MODES[mode])
    # A crop may reach into the other side's margin.
    return F.pad(F.pad(x, margins, value=value.reshape([]) if has_value else None), crops)


@operator("DepthToSpace", only={"mode": ["DCR", "CRD"]})
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (N, C, H, W), B = x.shape, blocksize
    if mode == "DCR":
        x = x.reshape(N, B, B, C // B**2, H, W).permute(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(N, C // B**2, B, B, H, W).permute(0, 1, 4, 2, 5, 3)
    return x.reshape(N, C // B**2, H * B, W * B)


@operator("SpaceToDepth", only={"mode": ["DCR", "CRD"]})
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (N, C, H, W), B = x.shape, blocksize
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    x = x.reshape(N, C, H // B, B, W // B, B).permute(order)
    return x.reshape(N, C * B**2, H // B, W // B)
