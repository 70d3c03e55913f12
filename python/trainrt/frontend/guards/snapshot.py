"""Finds the Python state that running code can read, and saves it before that code runs.

The walk starts from the traced callables, and grows as the observer reports code and calls. Of an
object's attributes it follows those that reported code names, or all of them once compiled code
has been given the object. So what a model merely holds is never compared. Of everything else that
an object holds, it follows all that the garbage collector sees. An object whose state can't be
seen makes the trace unguardable.
"""

import builtins
import contextvars
import gc
import io
import logging
import sys
import threading
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from trainrt.frontend.guards import arrays, introspection
from trainrt.frontend.guards.function_caches import CACHE_TYPE, watch_cache
from trainrt.frontend.guards.introspection import get_stored_attribute, has_type
from trainrt.frontend.guards.object_kinds import (
    IMMUTABLE_TYPE_FLAG,
    IMMUTABLE_WRAPPERS,
    GuardedModule,
    get_weak_target,
    is_ignored,
    is_read_by_compiled_code,
    is_standard_builtin,
    is_user_defined,
    list_special_methods,
)
from trainrt.frontend.guards.packages import (
    ModuleKind,
    classify_module,
    is_pure_function,
    is_pure_module,
)
from trainrt.frontend.guards.randomness import GeneratorStates
from trainrt.frontend.guards.saved_state import SavedState
from trainrt.frontend.guards.variables import ABSENT, Variable, get_cell_variable
from trainrt.frontend.sizes import SymbolicSize
from trainrt.frontend.values import Traceable
from trainrt.runtime import Guards

_SCALARS = frozenset({type(None), bool, int, float, complex, bytes, range, object})
_IMPLICIT_NAMES = ("forward", "__match_args__")
# trainrt's own, whose code is not observed.
_REQUIRES_GRAD_ACCESSORS = ("requires_grad", "requires_grad_", "freeze", "unfreeze")
_LOCK_MODULES = ("_thread", "_multiprocessing")

type _Scope = tuple[str, str]  # a class's module and qualified name


class UnrestorableStateError(RuntimeError):
    """A trace that must change nothing can reach state that could not be restored."""


class _Namespace:
    """The attributes of a module, a class or an instance that have not been followed yet."""

    __slots__ = ("holder", "is_guarded", "owner", "values")

    def __init__(self, owner: Any, holder: Any, values: dict[str, Any], is_guarded: bool) -> None:
        self.owner = owner
        self.holder = holder  # the dict, the class, or the object with slots, that has them
        self.values = values
        self.is_guarded = is_guarded  # as a whole, so that an attribute needs no guard of its own


class StateSnapshot(SavedState):
    def __init__(self, roots: Iterable[Any], guards: Guards, *, must_restore: bool = False) -> None:
        super().__init__(guards)
        self.unguarded_source: str | None = None  # something read that guards can't compare
        self.tensors: list[tuple[str, Any]] = []  # traced tensors and sizes, with their names
        self.function_caches: list[Any] = []
        self.generators = GeneratorStates()
        self.reached_code: set[int] = set()  # of the functions that were found, by id
        self._must_restore = must_restore
        self._roots = list(roots)
        self._history: list[tuple[Callable[..., None], tuple[Any, ...]]] = []
        self._pending: list[tuple[str, Any]] = []
        self._visited: dict[int, Any] = {}
        self._function_globals: set[int] = set()
        self._globals: set[tuple[int, str]] = set()
        self._names = set(_IMPLICIT_NAMES)
        self._method_names: defaultdict[_Scope, set[str]] = defaultdict(set)
        self._by_name: defaultdict[str, list[_Namespace]] = defaultdict(list)
        self._by_owner: defaultdict[int, list[_Namespace]] = defaultdict(list)
        self._by_scope: defaultdict[_Scope, list[_Namespace]] = defaultdict(list)
        self._started_code: dict[int, types.CodeType] = {}
        self._waiting_functions: defaultdict[int, list[types.FunctionType]] = defaultdict(list)
        self._follow("an argument", self._roots)
        self._walk()

    def add_code(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """`code` is about to run, with `namespace` as its globals, and may read any object."""
        self._history.append((StateSnapshot.add_code, (code, namespace)))
        global_names, has_import = introspection.get_global_names(code)
        is_user_code = classify_module(namespace.get("__name__")) is ModuleKind.USER
        # Any other dict was made by this trace for `exec`, or is already guarded as a container.
        is_persistent = id(namespace) in self._function_globals or namespace is (
            get_stored_attribute(sys.modules.get(str(namespace.get("__name__"))), "__dict__")
        )
        for name in global_names if is_persistent else ():
            if (id(namespace), name) not in self._globals:
                self._globals.add((id(namespace), name))
                self._follow_global(name, namespace)
        if has_import:
            self._follow("an import", _find_imported_modules(global_names, namespace))
        # A library's `__dict__` is that of an argument, which the observer reports.
        names = introspection.get_attribute_names(code)
        self._add_names(names if is_user_code else names - {"__dict__"})
        self._start_code(code)

    def add_method(self, code: types.CodeType, module_name: str) -> None:
        """`code` is about to run, and reads only instances of the class that defines it."""
        self._history.append((StateSnapshot.add_method, (code, module_name)))
        scope = (module_name, code.co_qualname.partition(".")[0])
        names = introspection.get_attribute_names(code) - self._method_names[scope]
        self._method_names[scope] |= names
        for namespace in self._by_scope.get(scope, ()):
            self._follow_attributes(namespace, names)
        self._start_code(code)

    def add_dynamic_access(self, item: Any) -> None:
        """Code is about to look up attributes of `item`, or by `item`, that it does not name."""
        if type(item) is str:
            names = set(introspection.find_names_in_text(item)) - self._names
            if not names:
                return
            self._add_names(names)
        elif item is getattr or item is vars:
            self._add_names(["__dict__"])
        elif id(item) in self._by_owner:
            self._follow_all_attributes(item)
        else:
            return
        self._history.append((StateSnapshot.add_dynamic_access, (item,)))
        self._walk()

    def add_root(self, name: str, item: Any) -> None:
        """Code is about to get `item` from the interpreter itself."""
        self._history.append((StateSnapshot.add_root, (name, item)))
        self._follow(name, [item])
        self._walk()

    def mark_unguardable(self, source: str) -> None:
        self.unguarded_source = self.unguarded_source or source

    def repeat_walk(self, other: StateSnapshot) -> None:
        """Saves what `other` would have saved, had it been taken now."""
        for add, arguments in other._history:
            add(self, *arguments)

    def take_again(self) -> StateSnapshot:
        snapshot = StateSnapshot(self._roots, Guards())
        snapshot.repeat_walk(self)
        return snapshot

    def _follow_global(self, name: str, namespace: dict[str, Any]) -> None:
        value = self.save_variable(name, Variable(namespace, name))
        builtin = vars(builtins).get(name, ABSENT) if value is ABSENT else ABSENT
        if builtin is not ABSENT and not is_standard_builtin(builtin):
            value = self.save_variable(name, Variable(vars(builtins), name))
        self._follow(name, [value])

    def _follow(self, name: str, items: Iterable[Any]) -> None:
        self._pending += [(name, item) for item in items if type(item) not in _SCALARS]

    def _walk(self) -> None:
        while self._pending:
            name, item = self._pending.pop()
            if type(item) is str:
                self._add_names(introspection.find_names_in_text(item))
            elif id(item) not in self._visited:
                self._visited[id(item)] = item
                self._visit(name, item)

    def _start_code(self, code: types.CodeType) -> None:
        self._started_code[id(code)] = code
        for function in self._waiting_functions.pop(id(code), ()):
            self._follow_closure(function)
        self._walk()

    def _add_names(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self._names:
                continue
            self._names.add(name)
            for namespace in self._by_name.pop(name, ()):
                self._follow_attributes(namespace, [name])
            if name in _REQUIRES_GRAD_ACCESSORS:
                self._add_names(["_requires_grad"])
            elif name == "__dict__":
                for namespaces in list(self._by_owner.values()):
                    self._follow_instance_dict(namespaces[0].owner)

    def _follow_instance_dict(self, owner: Any) -> None:
        if not has_type(owner, type | types.ModuleType):
            self._follow_all_attributes(owner)

    def _follow_all_attributes(self, owner: Any) -> None:
        """Its classes' attributes too."""
        kind = owner if has_type(owner, type) else type(owner)
        for item in owner, *kind.__mro__:
            for namespace in self._by_owner.pop(id(item), ()):
                # Following `__static_attributes__` or `__builtins__` would only add noise.
                names = [name for name in namespace.values if not name.startswith("__")]
                self._follow_attributes(namespace, names)

    def _follow_attributes(self, namespace: _Namespace, names: Iterable[str]) -> None:
        for name in names:
            if name in namespace.values:
                self._follow(name, [namespace.values.pop(name)])
                if not namespace.is_guarded:
                    self.save_variable(name, Variable(namespace.holder, name))

    def _add_namespace(
        self, owner: Any, holder: Any, values: Any, *, is_guarded: bool = False
    ) -> _Namespace:
        values = {name: value for name, value in values.items() if type(name) is str}
        namespace = _Namespace(owner, holder, values, is_guarded)
        self._follow_attributes(namespace, self._names.intersection(values))
        for name in values:
            self._by_name[name].append(namespace)
        if has_type(owner, type | types.ModuleType):
            if is_user_defined(owner):
                self._by_owner[id(owner)].append(namespace)
            return namespace
        self._by_owner[id(owner)].append(namespace)
        for base in type(owner).__mro__[:-1]:
            if classify_module(base.__module__) is ModuleKind.LAYER:  # its code is not observed
                names = introspection.get_method_names(base).intersection(values)
                self._follow_attributes(namespace, names)
                continue
            scope = (base.__module__, base.__qualname__)
            self._by_scope[scope].append(namespace)
            self._follow_attributes(namespace, self._method_names.get(scope, ()))
        return namespace

    def _visit(self, name: str, item: Any) -> None:
        kind: type = type(item)
        self.generators.save(item)
        if issubclass(kind, Traceable | SymbolicSize):
            self._visit_tensor(name, item)
        elif issubclass(kind, tuple):
            if classify_module(kind.__module__) is not ModuleKind.LAYER:  # an imported program
                self._follow(name, tuple.__iter__(item))
                self._visit_instance(item)
        elif kind is dict or kind is list:
            self.save_container(name, item)
            self._follow(name, gc.get_referents(item))
        elif kind is types.FunctionType:
            self._visit_function(item)
        elif kind is types.BuiltinFunctionType:
            is_method = not item.__module__
            self._follow(name, [item.__self__] if is_method else [])
        elif issubclass(kind, type):
            self._visit_class(item)
        elif issubclass(kind, types.ModuleType):
            self._visit_module(item)
        elif kind in weakref.ProxyTypes:  # any other look at it would reach its target
            self._follow(name, [get_weak_target(item)])
        elif issubclass(kind, logging.Logger):
            self._visit_logger(item)
        elif not is_ignored(kind):
            self._visit_instance(item)
            self._visit_native_state(name, item)

    def _visit_tensor(self, name: str, tensor: Any) -> None:
        self.tensors.append((name, tensor))
        if attributes := get_stored_attribute(tensor, "__dict__"):
            # The tracer guards what it reads of a parameter. A user may have added attributes.
            values = {key: value for key, value in attributes.items() if key != "storage"}
            self._add_namespace(tensor, attributes, values)
            self.save_keys(attributes)

    def _visit_logger(self, logger: logging.Logger) -> None:
        """Its code is not observed, but traced code may branch on its level."""
        self.save_variable("the log level", Variable(vars(logger.manager), "_disable"))
        self.save_variable("the log level", Variable(vars(logger), "level"))
        self._follow("a logger", [logger.parent, type(logger)])

    def _visit_function(self, function: types.FunctionType) -> None:
        code, module_kind = function.__code__, classify_module(function.__globals__.get("__name__"))
        self.reached_code.add(id(code))
        self._function_globals.add(id(function.__globals__))
        self._add_namespace(function, vars(function), vars(function))
        if module_kind is ModuleKind.USER:
            self.guards.watch_definition(function)
        if module_kind in (ModuleKind.COMPILER, ModuleKind.LAYER):  # its code is not observed
            self._follow(code.co_name, [vars(function).get("__wrapped__")])
        elif id(code) in self._started_code:
            self._follow_closure(function)
        else:
            self._waiting_functions[id(code)].append(function)

    def _follow_closure(self, function: types.FunctionType) -> None:
        code = function.__code__
        if not is_user_defined(function):
            values = [get_cell_variable(cell).get_value() for cell in function.__closure__ or ()]
            self._follow(code.co_name, values)
            return
        self.save_keys(vars(function))
        self._follow(code.co_name, [function.__defaults__, function.__kwdefaults__])
        for cell, name in zip(function.__closure__ or (), code.co_freevars, strict=True):
            self._follow(name, [self.save_variable(name, get_cell_variable(cell))])

    def _visit_class(self, kind: type) -> None:
        if (
            classify_module(kind.__module__) is ModuleKind.COMPILER
            or kind.__flags__ & IMMUTABLE_TYPE_FLAG
        ):
            return
        namespace = self._add_namespace(kind, kind, vars(kind))
        self._follow(kind.__name__, [*kind.__bases__, type(kind)])
        if is_user_defined(kind):
            self.guards.watch_definition(kind)
            self.save_keys(kind)
            self._follow_attributes(namespace, list_special_methods(namespace.values))

    def _visit_module(self, module: types.ModuleType) -> None:
        attributes = get_stored_attribute(module, "__dict__")
        namespace = self._add_namespace(module, attributes, attributes)
        self._follow("a module", [type(module)])
        if is_user_defined(module):
            self.guards.watch_definition(module)
            self.save_keys(attributes)
            self._follow_attributes(namespace, ["__getattr__"])

    def _visit_instance(self, item: Any) -> None:
        kind: type = type(item)
        if not kind.__flags__ & IMMUTABLE_TYPE_FLAG:
            self._follow(kind.__name__, [kind])
        attributes = get_stored_attribute(item, "__dict__")
        can_be_redefined = type(attributes) is dict or not kind.__flags__ & IMMUTABLE_TYPE_FLAG
        if can_be_redefined and not issubclass(kind, (threading.local, *IMMUTABLE_WRAPPERS)):
            self.guards.watch_definition(item)
        if issubclass(kind, GuardedModule):
            self.save_container(kind.__name__, attributes)
            namespace = self._add_namespace(item, attributes, attributes, is_guarded=True)
            members = [n for n, v in attributes.items() if has_type(v, GuardedModule | Traceable)]
            self._follow_attributes(namespace, members)
        elif has_type(attributes, dict) and not issubclass(kind, types.MethodType):
            self.save_keys(attributes)
            namespace = self._add_namespace(item, attributes, attributes)
            if kind is types.SimpleNamespace:  # its == and repr are compiled, and are not calls
                settings = [n for n, v in attributes.items() if type(v) in _SCALARS | {str}]
                self._follow_attributes(namespace, settings)
        slots = introspection.get_slots(kind).items()
        if names := [name for name, base in slots if base is not GuardedModule]:
            self._add_namespace(item, item, {n: Variable(item, n).get_value() for n in names})
        if "__dict__" in self._names or is_read_by_compiled_code(kind):
            self._follow_instance_dict(item)

    def _visit_native_state(self, name: str, item: Any) -> None:
        """What `item` holds other than attributes."""
        kind: type = type(item)
        base = introspection.get_native_base(kind)
        if arrays.is_array(kind) and not issubclass(kind, GuardedModule):
            self._visit_array(name, item)
        elif base is None or self.generators.contains(item) or issubclass(kind, io.IOBase):
            return  # a read from a file is a call, which the observer reports
        elif hasattr(base, "__next__"):
            self._reject_or_retrace(f"the iterator '{name}'")
        elif issubclass(kind, threading.local):  # it has a dict for each thread
            self.guards.watch_attribute(item, "__dict__")
        elif kind is contextvars.ContextVar:
            value = item.get(ABSENT)
            self.guards.watch_check(lambda: item.get(ABSENT) is value)
            self._follow(name, [value, *gc.get_referents(item)])
        elif issubclass(kind, weakref.ref):
            self._follow(name, [get_weak_target(item)])
        elif kind is CACHE_TYPE:
            self.function_caches.append(item)
            self._follow(name, watch_cache(self.guards, item))
        elif is_pure_module(base.__module__):
            self._visit_referents(name, item)
        elif base.__module__ not in _LOCK_MODULES and not hasattr(kind, "__code__"):  # Cython's
            self.mark_unguardable(f"the compiled object '{name}', a {kind.__qualname__}")

    def _visit_array(self, name: str, array: Any) -> None:
        if arrays.is_immutable(array):
            return
        if arrays.count_bytes(array) > arrays.LARGEST_COMPARED_BYTES:
            self.mark_unguardable(f"the array '{name}', which is too large to compare")
            return
        self.save_array(name, array)
        if has_type(array, np.ndarray) and array.dtype == object:
            self._follow(name, array.flat)

    def _visit_referents(self, name: str, item: Any) -> None:
        if not has_type(item, IMMUTABLE_WRAPPERS):
            self.save_container(name, item)
        attributes = get_stored_attribute(item, "__dict__")  # which are followed by name
        referents = [part for part in gc.get_referents(item) if part is not attributes]
        self._follow(name, referents)
        if not callable(item):
            return
        for part in referents:  # a wrapper calls these from C, where no call is observed
            if part is getattr or part is vars:
                self._add_names(["__dict__"])
            elif type(part) is types.BuiltinFunctionType:
                self.check_native_function(part)

    def check_native_function(self, function: Any) -> None:
        names = introspection.identify_native_function(function)
        if names and not is_pure_function(*names):
            self.mark_unguardable(f"the result of {'.'.join(names)}")

    def _reject_or_retrace(self, source: str) -> None:
        if self._must_restore:
            raise UnrestorableStateError(
                f"this call must change nothing, but the traced code can advance {source}; advance "
                "it outside, and pass the value in"
            )
        self.mark_unguardable(source)


def _find_imported_modules(names: Iterable[str], namespace: dict[str, Any]) -> list[Any]:
    """Every loaded module that an import of one of `names`, absolute or relative, could give."""
    parts = str(namespace.get("__package__") or "").split(".")
    packages = [".".join(parts[:count]) for count in range(len(parts) + 1)]
    full_names = {f"{package}.{name}".strip(".") for package in packages for name in names}
    full_names |= {name.partition(".")[0] for name in full_names}
    return [sys.modules.get(name) for name in full_names]
