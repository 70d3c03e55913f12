"""What `x.shape` holds while tracing."""

import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from trainrt.graph import Extent, ShapeEnv


def size_of(extent: Extent, env: ShapeEnv) -> Any:
    extent = env.resolve(extent)
    return extent if isinstance(extent, int) else SymbolicSize(extent, env)


class Size(tuple[Any, ...]):
    __slots__ = ()

    def numel(self) -> Any:
        return math.prod(self)

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return Size(item) if isinstance(index, slice) else item


def _arithmetic(
    on_numbers: Callable[[Any, Any], Any],
    on_extents: Callable[[Extent, Extent], Extent] | None = None,
) -> tuple[Callable[[SymbolicSize, Any], Any], Callable[[SymbolicSize, Any], Any]]:
    """An operator and its reflection. With anything but an integer, the size is specialised."""

    def apply(size: SymbolicSize, left: Any, right: Any) -> Any:
        if not isinstance(left, numbers.Real) or not isinstance(right, numbers.Real):
            return NotImplemented
        if on_extents and all(isinstance(part, numbers.Integral) for part in (left, right)):
            return size_of(on_extents(_extent(left), _extent(right)), size.env)
        return on_numbers(*(int(p) if isinstance(p, SymbolicSize) else p for p in (left, right)))

    return lambda a, b: apply(a, a, b), lambda a, b: apply(a, b, a)


def _comparison(
    on_numbers: Callable[[Any, Any], Any], on_extents: Callable[[ShapeEnv, Extent, Extent], bool]
) -> Callable[[SymbolicSize, Any], Any]:
    def compare(size: SymbolicSize, other: Any) -> Any:
        if isinstance(other, numbers.Integral):
            return on_extents(size.env, size.extent, _extent(other))
        return on_numbers(int(size), other) if isinstance(other, numbers.Real) else NotImplemented

    return compare


def _extent(integer: Any) -> Extent:
    return integer.extent if isinstance(integer, SymbolicSize) else int(integer)


class SymbolicSize:
    """An integer that may differ between calls of one program.

    Arithmetic keeps it symbolic, and comparing it sets a guard. Code that needs the number itself,
    such as `range`, gets it, and is then compiled for each value.
    """

    __slots__ = ("env", "extent")

    def __init__(self, extent: Extent, env: ShapeEnv) -> None:
        self.extent = extent
        self.env = env

    __add__, __radd__ = _arithmetic(operator.add, operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub, operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul, operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv, operator.floordiv)
    __mod__, __rmod__ = _arithmetic(operator.mod, lambda a, b: a - a // b * b)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)
    __pow__, __rpow__ = _arithmetic(operator.pow)
    __eq__ = _comparison(operator.eq, ShapeEnv.equal)
    __ge__ = _comparison(operator.ge, ShapeEnv.at_least)
    __gt__ = _comparison(operator.gt, lambda env, a, b: not env.at_least(b, a))
    __le__ = _comparison(operator.le, lambda env, a, b: env.at_least(b, a))
    __lt__ = _comparison(operator.lt, lambda env, a, b: not env.at_least(a, b))

    def __neg__(self) -> Any:
        return size_of(-self.extent, self.env)

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __bool__(self) -> bool:
        return not self.env.equal(self.extent, 0)

    def __index__(self) -> int:
        return self.env.specialize(self.extent)

    def __hash__(self) -> int:
        return hash(int(self))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(int(self), dtype)

    def __repr__(self) -> str:
        return repr(self.env.hints[self.extent])

    def __format__(self, specification: str) -> str:
        return format(int(self), specification)


numbers.Integral.register(SymbolicSize)
