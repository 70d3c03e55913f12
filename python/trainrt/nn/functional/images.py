"""What the functions on images share: their layouts, and settings with one entry an axis."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from trainrt.frontend import Tensor
from trainrt.frontend.trace import active_trace, as_one_op
from trainrt.frontend.values import extent_of, float_value, wrap
from trainrt.graph import Shape, Value, numel
from trainrt.ops import views
from trainrt.ops.image.layout import channels_first, channels_last

# oneDNN holds sizes in 32 bits, and multiplies some of them.
LARGEST_SETTING = 1 << 15
# Kernels hold a table with an entry for each position along an axis.
LONGEST_AXIS = 1 << 26


class Images:
    """An input [N, C, ...] or [C, ...] with `axes` spatial axes. `x` is [N, ..., C]."""

    def __init__(self, what: str, input: Any, axes: int) -> None:
        self.what = what
        self.given = x = float_value(input, what)
        if x.rank not in (axes + 1, axes + 2):
            layout = "C, L" if axes == 1 else "C, H, W"
            raise self.error(
                f"expected an input [N, {layout}] or [{layout}]", "add or drop an axis"
            )
        if not all(x.graph.env.at_least(extent, 1) for extent in x.shape[-axes - 1 :]):
            raise self.error("expected at least one channel and one pixel", "check the input")
        self.x = channels_last(x if x.rank == axes + 2 else views.unsqueeze(x, 0))

    @property
    def extents(self) -> Shape:
        return self.x.shape[1:-1]

    def error(self, expected: str, fix: str) -> ValueError:
        return self.given.graph.error(self.what, f"{expected}, got shape {self.given.sizes}; {fix}")

    def sizes(self, name: str, setting: Any) -> Shape:
        """The extents of an output. None keeps the input's."""
        axes, graph = len(self.extents), self.x.graph
        entries = list(setting) if isinstance(setting, list | tuple) else [setting] * axes
        if len(entries) == axes and all(n is None or hasattr(n, "__index__") for n in entries):
            pairs = zip(entries, self.extents, strict=True)
            extents = tuple(kept if n is None else extent_of(n) for n, kept in pairs)
            if all(graph.env.at_least(extent, 1) for extent in extents):
                return extents
        message = f"expected one or {axes} positive integers as {name}, got {setting!r}"
        raise graph.error(self.what, message)

    def result(self, y: Value) -> Tensor:
        """A channels-last value in the input's layout."""
        if not all(y.graph.env.at_least(LONGEST_AXIS, extent) for extent in y.shape[1:-1]):
            message = f"expected a result of at most {LONGEST_AXIS} along each axis"
            raise y.graph.error(self.what, f"{message}, got {y.sizes[1:-1]}; work in pieces")
        y = channels_first(y)
        return wrap(y if y.rank == self.given.rank else views.reshape(y, y.shape[1:]))


@contextmanager
def image_op(what: str, input: Any, axes: int) -> Iterator[Images]:
    # The permutation stays outside the op, so that the op's input comes from outside it too.
    images = Images(what, input, axes)
    with as_one_op(what):
        yield images


def prefers_stock(x: Value) -> bool:
    """oneDNN's primitives leave their results unwritten if the input is empty."""
    return active_trace().target.stock and x.graph.env.at_least(numel(x.shape), 1)


def per_axis(what: str, name: str, setting: Any, axes: int, least: int = 1) -> tuple[int, ...]:
    """An integer, or a sequence with one for all axes or one for each."""
    entries = list(setting) if isinstance(setting, list | tuple) else [setting]
    if len(entries) not in (1, axes) or not all(hasattr(n, "__index__") for n in entries):
        raise TypeError(f"{what}: expected one or {axes} integers as {name}, got {setting!r}")
    values = tuple(map(operator.index, entries)) * (axes // len(entries))
    if not all(least <= value <= LARGEST_SETTING for value in values):
        raise ValueError(
            f"{what}: expected {name} from {least} to {LARGEST_SETTING}, got {setting!r}"
        )
    return values
