"""Copies of Python state, with the guards that compare it and the means to restore it."""

import functools
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from trainrt.frontend.guards import arrays
from trainrt.frontend.guards.introspection import get_native_method, has_type
from trainrt.frontend.guards.variables import ABSENT, Variable
from trainrt.runtime import Guards

_LARGEST_CONFIG = 256  # a dict or list with more items holds data, and none of them is a variable
_RESTORABLE_CONTAINERS: tuple[Any, ...] = (OrderedDict, dict, list, set, deque)


class SavedState:
    def __init__(self, guards: Guards) -> None:
        self.guards = guards
        self._variables: list[tuple[str, Variable, Any]] = []  # name, location, saved value
        self._key_sets: list[tuple[Any, frozenset[str]]] = []
        self._containers: list[tuple[str, Any, list[Any]]] = []
        self._arrays: list[tuple[str, Any, Any]] = []

    def save_variable(self, name: str, variable: Variable) -> Any:
        """Returns its value."""
        holder, value = variable.holder, variable.get_value()
        self._variables.append((name, variable, value))
        if has_type(holder, dict | type):
            self.guards.watch_item(*variable)
        elif type(holder) is types.CellType:
            self.guards.watch_contents(holder)
        else:
            self.guards.watch_attribute(*variable)
        return value

    def save_keys(self, namespace: Any) -> None:
        """`namespace` is a dict or a class, in which a new name could hide or replace another."""
        self._key_sets.append((namespace, frozenset(_get_mapping(namespace))))
        self.guards.watch_keys(namespace)

    def save_container(self, name: str, container: Any) -> None:
        """`container` is any compiled object whose state is the objects that it refers to."""
        kind = type(container)
        if issubclass(kind, dict | list):
            self.guards.watch_contents(container)
        if kind is not dict and kind is not list:  # an OrderedDict keeps its order apart
            self.guards.watch_referents(container)
        if issubclass(kind, _RESTORABLE_CONTAINERS):
            self._containers.append((name, container, _list_members(container)))

    def save_array(self, name: str, array: Any) -> None:
        arrays.watch_array(self.guards, array)
        if (view := arrays.get_writable_view(array)) is not None:
            self._arrays.append((name, array, view.copy()))

    def list_variables(self) -> Iterator[tuple[str, Variable, Any]]:
        """Each location that holds one object, with its name and its saved value."""
        yield from self._variables
        for name, container, members in self._containers:
            if len(members) > _LARGEST_CONFIG:
                continue
            if has_type(container, dict):
                for key, value in members:
                    yield key if type(key) is str else name, Variable(container, key), value
            elif has_type(container, list):
                for index, value in enumerate(members):
                    yield name, Variable(container, index), value

    def list_changed_names(self) -> list[str]:
        return list(dict.fromkeys(name for name, _ in self._find_changes()))

    def restore(self) -> None:
        for _, undo in list(self._find_changes()):
            undo()

    def _find_changes(self) -> Iterator[tuple[str, Callable[[], Any]]]:
        """The name of each location that differs from its copy, and a function to restore it."""
        for name, variable, value in self._variables:
            if variable.get_value() is not value:
                yield name, functools.partial(_restore_variable, variable, value)
        for namespace, keys in self._key_sets:
            for key in _get_mapping(namespace).keys() - keys:
                yield key, functools.partial(_restore_variable, Variable(namespace, key), ABSENT)
        for name, container, members in self._containers:
            if (changed := _name_changed_member(name, container, members)) is not None:
                yield changed, functools.partial(_restore_members, container, members)
        for name, array, contents in self._arrays:
            view = arrays.get_writable_view(array)
            if view is None or view.shape != contents.shape:
                continue
            if view.tobytes() != contents.tobytes():
                yield name, functools.partial(np.copyto, view, contents)


def _get_mapping(namespace: Any) -> Mapping[str, Any]:
    return vars(namespace) if has_type(namespace, type) else namespace  # type: ignore[no-any-return]


def _restore_variable(variable: Variable, value: Any) -> None:
    if variable.get_value() is not value:
        variable.set_value(value)


def _get_container_type(container: Any) -> Any:
    return next(kind for kind in _RESTORABLE_CONTAINERS if has_type(container, kind))


def _list_members(container: Any) -> list[Any]:
    """A dict's members are its pairs of key and value. No method of a subclass runs."""
    kind: type = type(container)
    members = list(get_native_method(kind, "__iter__")(container))
    if issubclass(kind, dict):
        return [(key, dict.__getitem__(container, key)) for key in members]
    return members


def _name_changed_member(name: str, container: Any, expected: list[Any]) -> str | None:
    actual = _list_members(container)
    if has_type(container, dict):
        for (key, value), (old_key, old_value) in zip(actual, expected, strict=False):
            if key is not old_key or value is not old_value:
                return key if type(key) is str else name
        return name if len(actual) != len(expected) else None
    return name if list(map(id, actual)) != list(map(id, expected)) else None


def _restore_members(container: Any, members: list[Any]) -> None:
    kind = _get_container_type(container)
    kind.clear(container)
    if issubclass(kind, dict):
        for key, value in members:
            kind.__setitem__(container, key, value)
    else:
        (kind.update if kind is set else kind.extend)(container, members)
