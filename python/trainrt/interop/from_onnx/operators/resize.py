"""Resize. The usual cases are `interpolate`; the others gather along one axis after another."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainrt.frontend import Tensor
from trainrt.frontend.functions import elementwise
from trainrt.frontend.values import as_tensor
from trainrt.interop.from_onnx.operators.registry import operator
from trainrt.nn import functional as F

# Positions are computed in float32 as onnxruntime does, since rounding decides the nearest pixel.
type _Positions = NDArray[np.float32]

# From positions in the output, the scale, and the old and new extents, to positions in the input.
_SOURCES: dict[str, Callable[[_Positions, float, int, int], _Positions]] = {
    "half_pixel": lambda at, scale, old, new: (at + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda at, scale, old, new: ((at + 0.5) / scale - 0.5) * float(new > 1),
    "align_corners": lambda at, scale, old, new: at * (old - 1) / max(new - 1, 1),
    "asymmetric": lambda at, scale, old, new: at / scale,
}
_TIE_TOLERANCE = 1e-6
_ROUNDINGS: dict[str, Callable[[_Positions], NDArray[Any]]] = {
    "round_prefer_floor": lambda at: np.ceil(at.astype(float) - 0.5 - _TIE_TOLERANCE),
    "round_prefer_ceil": lambda at: np.floor(at.astype(float) + 0.5 + _TIE_TOLERANCE),
    "floor": np.floor,
    "ceil": np.ceil,
}
_LARGEST_EXTENT = 2**24  # float32 can't count beyond it


@operator(
    "Resize",
    static=["roi", "scales", "sizes"],
    only={
        "mode": ["nearest", "linear"],
        "coordinate_transformation_mode": list(_SOURCES),
        "nearest_mode": list(_ROUNDINGS),
        "keep_aspect_ratio_policy": ["stretch"],
        "antialias": [0],
    },
)
def resize(
    x: Tensor,
    roi: Any = None,
    scales: Sequence[float] | None = None,
    sizes: Sequence[Any] | None = None,
    *,
    axes: Sequence[int] = (),
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    keep_aspect_ratio_policy: str = "stretch",
    antialias: int = 0,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
) -> Tensor:
    """`roi` and the last three attributes concern only modes that are refused."""
    changes: dict[int, tuple[Any, float]] = {}  # the new extent and the scale, by axis
    for axis, target in zip(axes or range(x.ndim), sizes or scales or (), strict=True):
        if not sizes and target > 1 and float(target).is_integer():  # the extent stays symbolic
            changes[axis % x.ndim] = x.shape[axis] * int(target), target
        elif target != (x.shape[axis] if sizes else 1):
            old = int(x.shape[axis])
            new = int(target) if sizes else int(np.float32(old) * np.float32(target))
            changes[axis % x.ndim] = new, new / old if sizes else target
    transformation = coordinate_transformation_mode
    if options := _interpolation(x, changes, mode, transformation, nearest_mode):
        size = [changes[axis][0] if axis in changes else x.shape[axis] for axis in range(2, x.ndim)]
        return F.interpolate(x, size, **options)
    for axis, (new, scale) in changes.items():
        old, new = int(x.shape[axis]), int(new)
        if new > _LARGEST_EXTENT:
            message = f"expected at most {_LARGEST_EXTENT} elements along axis {axis}, got {new}"
            raise x.value.graph.error("Resize", message)
        at = _SOURCES[transformation](np.arange(new, dtype=np.float32), scale, old, new)
        at = at.clip(0, old - 1)
        if mode == "nearest":
            x = x.index_select(axis, _ROUNDINGS[nearest_mode](at).astype(np.int64))
        else:
            below, above = np.floor(at), np.ceil(at)
            share = as_tensor((at - below).reshape(new, *[1] * (x.ndim - axis - 1)))
            first, second = (x.index_select(axis, end.astype(np.int64)) for end in (below, above))
            x = elementwise.lerp(first, second, share)
    return x


def _interpolation(
    x: Tensor, changes: dict[int, tuple[Any, float]], mode: str, transformation: str, rounding: str
) -> dict[str, Any]:
    """The arguments with which `interpolate` does the same, if there are any."""
    if x.ndim not in (3, 4) or not x.is_floating_point() or min(changes, default=0) < 2:
        return {}
    for axis, (new, scale) in changes.items():
        if isinstance(new, int) and (new < 2 or scale != new / x.shape[axis]):
            return {}
    if mode == "nearest":
        is_plain = (transformation, rounding) == ("asymmetric", "floor")
        # `interpolate` multiplies by the scale's reciprocal, which first rounds wrongly at 41.
        is_whole = all(scale in range(1, 41) for _, scale in changes.values())
        return {"mode": "nearest"} if is_plain and is_whole else {}
    if transformation == "asymmetric":
        return {}
    corners = transformation == "align_corners"
    return {"mode": "linear" if x.ndim == 3 else "bilinear", "align_corners": corners}
