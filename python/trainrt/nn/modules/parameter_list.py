"""A list of parameters."""

import operator
from collections.abc import Iterable, Iterator
from typing import Any, Self

from trainrt.frontend.state import Parameter
from trainrt.nn.module import Module


class ParameterList(Module):
    """Its items are registered as "0", "1" and so on. Arrays become parameters."""

    def __init__(self, values: Iterable[Any] | None = None) -> None:
        super().__init__()
        self.extend(() if values is None else values)

    def append(self, value: Any) -> Self:
        return self.extend([value])

    def extend(self, values: Iterable[Any]) -> Self:
        for position, parameter in enumerate(list(map(_as_parameter, values)), len(self)):
            setattr(self, str(position), parameter)
        return self

    __iadd__ = extend

    def __len__(self) -> int:
        return sum(name.isdigit() for name in vars(self))

    def __iter__(self) -> Iterator[Parameter]:
        return iter([getattr(self, str(position)) for position in range(len(self))])

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return ParameterList(list(self)[index])
        return getattr(self, self._name(index))

    def __setitem__(self, index: int, value: Any) -> None:
        setattr(self, self._name(index), _as_parameter(value))

    def extra_repr(self) -> str:
        return ", ".join(str(tuple(parameter.shape)) for parameter in self)

    def _name(self, index: int) -> str:
        position = operator.index(index)
        name = str(position + len(self) if position < 0 else position)
        if name not in vars(self):
            raise IndexError(f"ParameterList: index {index} is out of range for {len(self)} items")
        return name


def _as_parameter(value: Any) -> Parameter:
    return value if isinstance(value, Parameter) else Parameter(value)
