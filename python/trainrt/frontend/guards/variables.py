"""Locations that hold one Python object."""

import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from trainrt.frontend.guards.introspection import get_native_method, has_type

ABSENT: Any = object()  # the value of a variable that is not set


class Variable(NamedTuple):
    """An item of a dict or a list, or an attribute of anything else."""

    holder: Any
    key: Any

    @property
    def identity(self) -> tuple[int, Any]:
        return id(self.holder), self.key

    def make_reader(self) -> Callable[[], Any]:
        """A function that returns the value, and may raise if there is none."""
        holder: Any = self.holder
        if has_type(holder, dict):
            return functools.partial(dict.get, holder, self.key, ABSENT)
        if has_type(holder, list):
            return functools.partial(list.__getitem__, holder, self.key)
        if has_type(holder, type):
            return functools.partial(vars(holder).get, self.key, ABSENT)
        kind: type = type(holder)
        return functools.partial(get_native_method(kind, "__getattribute__"), holder, self.key)

    def get_value(self) -> Any:
        try:
            return self.make_reader()()
        except AttributeError, IndexError, ValueError:  # the last is from an empty closure cell
            return ABSENT

    def set_value(self, value: Any) -> None:
        """Passes over a `__setattr__` or `__setitem__` in Python."""
        kind: type = type(self.holder)
        action = "del" if value is ABSENT else "set"
        target = "item" if issubclass(kind, dict | list) else "attr"
        arguments = () if value is ABSENT else (value,)
        get_native_method(kind, f"__{action}{target}__")(self.holder, self.key, *arguments)


def get_cell_variable(cell: types.CellType) -> Variable:
    return Variable(cell, "cell_contents")
