"""Looks into objects without running their code, which might warn, load or count."""

import dis
import functools
import inspect
import re
import struct
import types
from typing import Any

_POINTER_BYTES = struct.calcsize("P")
_LONGEST_NAME_TEXT = 1000
_FORMAT_FIELD = re.compile(r"\{\w*([.\[][^{}:!]*)")
_NAMED_OPCODES = frozenset(dis.hasname)


@functools.lru_cache(maxsize=4096)
def get_attribute_names(code: types.CodeType) -> frozenset[str]:
    """Every name in `code`, and every string that could name an attribute."""
    names, constants = set(code.co_names), list(code.co_consts)
    while constants:
        constant = constants.pop()
        if isinstance(constant, str):
            names.update(find_names_in_text(constant))
        elif isinstance(constant, tuple | frozenset):
            constants += constant
    return frozenset(names)


@functools.lru_cache(maxsize=4096)
def get_global_names(code: types.CodeType) -> tuple[frozenset[str], bool]:
    """The names, and whether `code` imports. A name counts as a global unless its instruction is
    known to take an attribute, so a new opcode can only add guards."""
    named = [i for i in dis.get_instructions(code) if i.opcode in _NAMED_OPCODES]
    names = frozenset(i.argval for i in named if "ATTR" not in i.opname)
    return names, any("IMPORT" in i.opname for i in named)


@functools.lru_cache(maxsize=1024)
def get_method_names(kind: type) -> frozenset[str]:
    """The names in all the methods and properties that `kind` itself defines."""
    members = [m.fget if has_type(m, property) else m for m in vars(kind).values()]
    blocks = [inspect.unwrap(m).__code__ for m in members if type(m) is types.FunctionType]
    for code in blocks:
        blocks += [constant for constant in code.co_consts if type(constant) is types.CodeType]
    return frozenset().union(*[code.co_names for code in blocks])


def find_names_in_text(text: str) -> list[str]:
    """The attributes that `attrgetter(text)` or `text.format` would look up."""
    if len(text) > _LONGEST_NAME_TEXT:
        return []
    if "{" in text:
        return [name for field in _FORMAT_FIELD.findall(text) for name in re.findall(r"\w+", field)]
    parts = text.split(".")
    return parts if all(map(str.isidentifier, parts)) else []


def has_type(item: Any, kind: Any) -> bool:
    """Unlike isinstance, it does not ask a proxy for its `__class__`."""
    return issubclass(type(item), kind)


def get_stored_attribute(item: Any, name: str) -> Any:
    """None if it has none. A `__getattr__` or `__getattribute__` in Python is passed over."""
    kind: type = type(item)
    try:
        return get_native_method(kind, "__getattribute__")(item, name)
    except AttributeError, ReferenceError:
        return None


def get_module_name(item: Any) -> str:
    """The name of a module, or of the one that defines an object or its class."""
    attribute = "__name__" if has_type(item, types.ModuleType) else "__module__"
    return str(get_stored_attribute(item, attribute) or type(item).__module__)


@functools.lru_cache(maxsize=1024)
def get_native_method(kind: type, name: str) -> Any:
    """The special method that `kind` inherits from a compiled class."""
    methods = (vars(base).get(name) for base in kind.__mro__)
    return next(method for method in methods if type(method) is types.WrapperDescriptorType)


@functools.lru_cache(maxsize=1024)
def get_slots(kind: type) -> dict[str, type]:
    """The names that `__slots__` declares in `kind` and its bases, each with its class."""
    return {
        name: base
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if has_type(member, types.MemberDescriptorType)
    }


@functools.lru_cache(maxsize=1024)
def get_native_base(kind: type) -> type | None:
    """The first compiled class of `kind` whose instances have state beside their attributes."""
    for base in reversed(kind.__mro__):
        attribute_bytes = object.__basicsize__ + _POINTER_BYTES * len(get_slots(base))
        if base.__itemsize__ or base.__basicsize__ > attribute_bytes:
            return base
    return None


def identify_native_function(function: Any) -> tuple[str, str] | None:
    """The module and the name of a compiled callable. None if calling it runs Python code."""
    kind: Any = type(function)
    if kind is types.FunctionType or type(kind.__call__) is types.FunctionType:
        return None
    name = str(get_stored_attribute(function, "__name__") or kind.__name__)
    owner: Any
    if issubclass(kind, type):
        owner = function
    elif kind is types.BuiltinFunctionType and not function.__module__:
        receiver = function.__self__
        owner = receiver if has_type(receiver, type) else type(receiver)
    elif get_native_base(kind):
        owner = get_stored_attribute(function, "__objclass__")
        if not has_type(owner, type):
            # A wrapper, such as a cache, has the `__module__` of the function that it wraps.
            is_wrapper = kind.__module__ == "functools"
            return kind.__module__ if is_wrapper else get_module_name(function), name
    else:
        return None
    return (get_native_base(owner) or object).__module__, name
