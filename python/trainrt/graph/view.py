"""Where a value's elements lie in a buffer. Reshaping and slicing a view moves no data."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from trainrt.graph.dims import Extent, Shape


class Cut(NamedTuple):
    """Part of one axis. A `size` of None picks one position and drops the axis."""

    axis: int
    start: Extent
    size: Extent | None
    step: int = 1


type Window = tuple[Cut, ...]  # by rising axis


class View(NamedTuple):
    buffer: int
    dtype: str  # a DType, or "iota" or "uniform", whose elements are computed from their position
    offset: Extent
    shape: Shape
    strides: Shape
    own: bool = False  # a part of a shared buffer that only this thread writes

    @property
    def is_stored(self) -> bool:
        return self.dtype not in ("iota", "uniform")

    @property
    def is_dense(self) -> bool:
        return self.is_stored and _is_dense(self.shape, self.strides)

    @property
    def has_dense_rows(self) -> bool:
        return self.is_stored and (self.strides[-1] == 1 or self.shape[-1] == 1)

    def has_same_elements(self, other: View) -> bool:
        """True if both have each element at the same address."""
        return self[:4] == other[:4] and all(
            extent == 1 or a == b
            for extent, a, b in zip(self.shape, self.strides, other.strides, strict=True)
        )

    def permuted(self, order: Iterable[int]) -> View:
        axes = list(order)
        shape = tuple([self.shape[axis] for axis in axes])
        return self._with(self.offset, shape, tuple([self.strides[axis] for axis in axes]))

    def transposed(self) -> View:
        rank = len(self.shape)
        return self.permuted([*range(rank - 2), rank - 1, rank - 2])

    def padded(self, rank: int) -> View:
        """With leading axes of extent 1 added."""
        missing = rank - len(self.shape)
        if not missing:
            return self
        return self._with(self.offset, (1,) * missing + self.shape, (0,) * missing + self.strides)

    def expanded(self, shape: Shape) -> View:
        view = self.padded(len(shape))
        strides = [0 if n == 1 else step for n, step in zip(view.shape, view.strides, strict=True)]
        return self._with(self.offset, shape, tuple(strides))

    def cut(self, window: Window) -> View:
        offset, shape, strides = self.offset, list(self.shape), list(self.strides)
        for axis, start, size, step in reversed(window):
            offset += start * strides[axis]
            if size is None:
                del shape[axis], strides[axis]
            else:
                shape[axis], strides[axis] = size, strides[axis] * step
        return self._with(offset, tuple(shape), tuple(strides))

    def reshaped(self, shape: Shape) -> View | None:
        """None if the elements would have to move."""
        strides = _reshaped_strides(self.shape, self.strides, shape)
        return None if strides is None else self._with(self.offset, shape, strides)

    def regrouped(self, shape: Shape) -> View:
        """A reshape that cannot fail: of a dense view, or one that only splits or adds axes."""
        view = self.reshaped(shape)
        assert view is not None
        return view

    def _with(self, offset: Extent, shape: Shape, strides: Shape) -> View:
        return View(self.buffer, self.dtype, offset, shape, strides, self.own)


@lru_cache(maxsize=4096)
def dense_strides(shape: Shape) -> Shape:
    strides: list[Extent] = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


@lru_cache(maxsize=4096)
def _is_dense(shape: Shape, strides: Shape) -> bool:
    pairs = zip(shape, strides, dense_strides(shape), strict=True)
    return 0 in shape or all(extent == 1 or stride == dense for extent, stride, dense in pairs)


@lru_cache(maxsize=4096)
def _reshaped_strides(shape: Shape, strides: Shape, target: Shape) -> Shape | None:
    if _is_dense(shape, strides):
        return dense_strides(target)
    # Runs of axes that step evenly, innermost first. No new axis may straddle two runs.
    runs: list[tuple[Extent, Extent]] = []
    for extent, stride in zip(reversed(shape), reversed(strides), strict=True):
        if extent == 1:
            continue
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1] = (runs[-1][0] * extent, runs[-1][1])
        else:
            runs.append((extent, stride))
    result: list[Extent] = [0] * len(target)
    axis = len(target)
    for length, stride in runs:
        covered: Extent = 1
        while covered != length:
            if axis == 0:
                return None
            axis -= 1
            result[axis] = covered * stride
            covered *= target[axis]
    return tuple(result)
