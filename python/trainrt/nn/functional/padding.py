"""Padding of the last axes."""

from collections.abc import Sequence
from typing import Any

from trainrt.frontend import Tensor
from trainrt.frontend.functions.shapes import cat
from trainrt.frontend.inference import traceable
from trainrt.frontend.trace import as_one_op
from trainrt.frontend.values import as_tensor, wrap

_MODES = ("constant", "reflect", "replicate", "circular")


@traceable
def pad(input: Any, pad: Sequence[Any], mode: str = "constant", value: Any = None) -> Tensor:
    """`pad` holds (before, after) for the last axis, then for the one before it, and so on. A
    negative amount crops."""
    x = as_tensor(input).clone()
    graph = x.value.graph
    if mode not in _MODES:
        raise graph.error("pad", f"expected a mode out of {_MODES}, got {mode!r}")
    if mode != "constant" and value not in (None, 0):
        raise graph.error("pad", f"mode {mode!r} takes no value, got {value}")
    if len(pad) % 2 or len(pad) > 2 * x.ndim:
        message = f"expected two amounts for each of up to {x.ndim} axes, got {tuple(pad)}"
        raise graph.error("pad", message)
    with as_one_op("pad"):
        for axis, before, after in zip(range(x.ndim)[::-1], pad[::2], pad[1::2], strict=False):
            length = x.shape[axis]
            start, stop = max(-before, 0), length - max(-after, 0)
            if stop < start:
                message = f"cannot crop {(before, after)} from axis {axis} of length {length}"
                raise graph.error("pad", message)
            pieces = [x.narrow(axis, start, stop - start)]
            source = pieces[0] if mode == "circular" else x
            if before > 0:
                pieces.insert(0, _margin(source, axis, before, mode, value, leading=True))
            if after > 0:
                pieces.append(_margin(source, axis, after, mode, value, leading=False))
            x = cat(pieces, axis)
        return wrap(x.value)


def _margin(x: Tensor, axis: int, width: Any, mode: str, value: Any, *, leading: bool) -> Tensor:
    length, shape = x.shape[axis], (*x.shape[:axis], width, *x.shape[axis + 1 :])
    if mode == "constant":
        return x.new_full(shape, 0 if value is None else value)
    needed = {"replicate": 1, "circular": width, "reflect": width + 1}[mode]
    if length < needed:
        message = f"mode {mode!r} needs {needed} elements along axis {axis}, got shape {x.shape}"
        raise x.value.graph.error("pad", f"{message}; pad less, or use mode 'constant'")
    if mode == "replicate":
        return x.narrow(axis, 0 if leading else length - 1, 1).expand(shape)
    if mode == "circular":
        return x.narrow(axis, length - width if leading else 0, width)
    return x.narrow(axis, 1 if leading else length - 1 - width, width).flip(axis)
