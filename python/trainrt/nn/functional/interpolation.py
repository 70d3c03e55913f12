"""Resizing images and sequences."""

import math
from typing import Any

from trainrt.frontend import Tensor
from trainrt.frontend.inference import traceable
from trainrt.frontend.values import float_value, is_number
from trainrt.graph import Extent, Value
from trainrt.nn.functional.images import Images, image_op
from trainrt.ops.image.resample import Taps, resample

# The numbers of spatial axes that each mode takes.
_MODES = {
    "nearest": (1, 2),
    "nearest-exact": (1, 2),
    "area": (1, 2),
    "linear": (1,),
    "bilinear": (2,),
}


@traceable
def interpolate(
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resizes [N, C, L] or [N, C, H, W] to `size`, or by `scale_factor`."""
    check_interpolation("interpolate", size, scale_factor, mode, align_corners)
    x = float_value(input, "interpolate")
    if antialias:
        raise x.graph.error("interpolate", "antialias is not supported; try mode 'area'")
    if size is not None and recompute_scale_factor:
        raise x.graph.error(
            "interpolate", "recompute_scale_factor needs a scale_factor, not a size"
        )
    if x.rank - 2 not in _MODES[mode]:
        ranks = " or ".join(str(axes + 2) for axes in _MODES[mode])
        message = f"mode {mode!r} expected an input with {ranks} axes, got shape {x.sizes}"
        raise x.graph.error("interpolate", message)
    rule = {"area": "adaptive", "bilinear": "linear"}.get(mode, mode)
    taps = Taps("linear_corners" if align_corners else rule)
    with image_op("interpolate", input, x.rank - 2) as images:
        if size is not None:
            return images.result(resample(images.x, taps, images.sizes("size", size)))
        factors = _factors(images, scale_factor)
        extents = tuple(
            _scaled(images, *pair) for pair in zip(images.extents, factors, strict=True)
        )
        if not recompute_scale_factor:
            steps = [1 / factor for factor in factors]
            if mode == "nearest" and len(steps) == 2:
                # There PyTorch drops the fraction of a factor that keeps or doubles the extent.
                ratios = zip(extents, images.extents, steps, strict=True)
                steps = [0.0 if _keeps_or_doubles(x, new, old) else s for new, old, s in ratios]
            taps = taps._replace(steps=tuple(steps))
        return images.result(resample(images.x, taps, extents))


def check_interpolation(
    what: str, size: Any, scale_factor: Any, mode: str, align_corners: bool | None
) -> None:
    if mode not in _MODES:
        raise ValueError(f"{what}: expected a mode out of {tuple(_MODES)}, got {mode!r}")
    if (size is None) == (scale_factor is None):
        raise ValueError(
            f"{what}: expected either size or scale_factor, got {size!r} and {scale_factor!r}"
        )
    if align_corners is not None and not mode.endswith("linear"):
        raise ValueError(f"{what}: align_corners needs a linear mode, got {mode!r}; leave it out")


def _keeps_or_doubles(x: Value, new: Extent, old: Extent) -> bool:
    return x.graph.env.equal(new, old) or x.graph.env.equal(new, 2 * old)


def _factors(images: Images, setting: Any) -> list[float]:
    axes = len(images.extents)
    factors = list(setting) if isinstance(setting, list | tuple) else [setting] * axes
    if len(factors) != axes or not all(is_number(f) and 0 < f < math.inf for f in factors):
        message = f"expected one or {axes} positive numbers as scale_factor, got {setting!r}"
        raise images.x.graph.error(images.what, message)
    return [float(factor) for factor in factors]


def _scaled(images: Images, extent: Extent, factor: float) -> Extent:
    env = images.x.graph.env
    if factor.is_integer():
        return extent * int(factor)
    scaled = math.floor(env.specialize(extent) * factor)
    if scaled < 1:
        raise images.error(f"scale_factor {factor} leaves no output", "use a larger one")
    return scaled
