"""Sorts objects by how the snapshot's walk must treat them."""

import types
import weakref
from typing import Any

import numpy as np

from trainrt.frontend.guards import arrays
from trainrt.frontend.guards.introspection import get_module_name, has_type
from trainrt.frontend.guards.packages import (
    ModuleKind,
    classify_module,
)
from trainrt.runtime import Storage

_IGNORED_TYPES = (np.number, np.bool, np.character, np.dtype, types.CodeType, types.FrameType)
_IGNORED_TYPE_NAMES = frozenset({"BlockValuesRefs"})  # pandas' list of a block's views
_UNBOUND_DESCRIPTORS = (
    types.MemberDescriptorType,
    types.GetSetDescriptorType,
    types.WrapperDescriptorType,
    types.MethodDescriptorType,
)
IMMUTABLE_TYPE_FLAG = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
IMMUTABLE_WRAPPERS = (
    types.MethodType,
    property,
    staticmethod,
    classmethod,
    frozenset,
)  # never change


class GuardedModule:
    """The base of Module: every attribute is guarded, and submodules are always followed."""

    # What is compiled from a module lives and dies with it, outside the dict that it guards.
    __slots__ = ("_compiled",)
    _compiled: dict[Any, Any]


def is_user_defined(item: Any) -> bool:
    return classify_module(get_module_name(item)) is ModuleKind.USER


def is_standard_builtin(item: Any) -> bool:
    return has_type(item, type | types.BuiltinFunctionType) and not is_user_defined(item)


def is_read_by_compiled_code(kind: type) -> bool:
    """A library's compiled descriptors read such attributes as masks and labels, with no call."""
    is_library_array = arrays.is_array(kind) and not is_user_defined(kind)
    return is_library_array or kind.__module__.partition(".")[0] == "pandas"


def is_ignored(kind: type) -> bool:
    if issubclass(kind, GuardedModule | Storage | np.ndarray):
        return False
    module_kind = classify_module(kind.__module__)
    return (
        issubclass(kind, _IGNORED_TYPES + _UNBOUND_DESCRIPTORS)
        or kind.__name__ in _IGNORED_TYPE_NAMES
        or module_kind in (ModuleKind.COMPILER, ModuleKind.OUTPUT)
        or kind.__module__.startswith(("trainrt.runtime", "trainrt.interop"))
    )


def list_special_methods(members: dict[str, Any]) -> list[str]:
    """Python calls these without naming them."""
    return [
        name
        for name, member in members.items()
        if name.startswith("__")
        and name.endswith("__")
        and (callable(member) or has_type(member, IMMUTABLE_WRAPPERS))
    ]


def get_weak_target(reference: Any) -> Any:
    if has_type(reference, weakref.ref):
        return weakref.ref.__call__(reference)
    try:  # only a bound method gives a proxy's target away
        return getattr(reference.__repr__, "__self__", None)
    except ReferenceError:
        return None
