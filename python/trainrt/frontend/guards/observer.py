"""Reports to a snapshot the code that a trace runs, and the compiled functions that it calls."""

import functools
import importlib
import io
import logging
import sys
import threading
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from trainrt.frontend.guards import randomness
from trainrt.frontend.guards.introspection import has_type, identify_native_function
from trainrt.frontend.guards.live_numbers import LiveNumber
from trainrt.frontend.guards.packages import ModuleKind, classify_module, is_pure_function
from trainrt.frontend.guards.snapshot import StateSnapshot

monitoring = sys.monitoring
_EVENTS = monitoring.events
_TOOL_IDS = (4, 3)  # those that Python reserves for no kind of tool
_BRANCH_EVENTS = _EVENTS.BRANCH_LEFT | _EVENTS.BRANCH_RIGHT
_UNOBSERVED_MODULES = (ModuleKind.COMPILER, ModuleKind.LAYER, ModuleKind.OUTPUT)
# `isinstance` runs these, also for objects that trainrt only passes over in a module's attributes.
_TYPE_TEST_HOOKS = ("__getattribute__", "__class__", "__subclasshook__")
# Any other compiled function may read any attribute of its first argument.
_READ_NO_ATTRIBUTE = frozenset(
    map(id, (isinstance, issubclass, type, id, callable, hasattr, super, len, iter, next, print))
) | frozenset(map(id, (enumerate, zip, reversed, list, tuple)))


class Observer:
    def __init__(self, snapshot: StateSnapshot) -> None:
        self.snapshot = snapshot
        self.path: list[int] = []  # the user's code that started, and the branches that it took
        self.thread_id = threading.get_ident()
        self.has_events = False
        self.has_user_code = False
        self.has_mutation = False  # the code changed the state in the snapshot
        self._base_frame: types.FrameType | None = None
        self._module_count = len(sys.modules)
        self._code: dict[int, types.CodeType] = {}  # that may read any object, by id
        self._namespaces: set[tuple[int, int]] = set()  # ids of such code and of its globals
        self._methods: dict[int, types.CodeType] = {}  # that read only their own instance
        self._defined_code: set[int] = set()  # of the functions that observed code may create
        self._last_calls: dict[int, tuple[str, bool]] = {}  # by the id of the calling code

    @contextmanager
    def observe(self, base_frame: types.FrameType) -> Iterator[None]:
        """`base_frame` is the one that calls the traced code."""
        global _observer
        self._base_frame = base_frame
        _observer, tool_id = self, _acquire_tool_id()
        try:
            if tool_id is not None:
                monitoring.set_events(tool_id, _EVENTS.PY_START)
            _send_test_event()
            if not self.has_events:  # as at a debugger's prompt
                self.snapshot.mark_unguardable("code that sys.monitoring could not observe")
            yield
        finally:
            self.stop()

    def stop(self) -> None:
        """May be called early, once no more of the user's code will run."""
        global _observer  # noqa: PLW0603
        if _observer is not self:
            return
        _observer = self._base_frame = None
        if (tool_id := _acquire_tool_id()) is not None:
            monitoring.set_events(tool_id, 0)
            for code in self._code.values():
                monitoring.set_local_events(tool_id, code, 0)
        if self._code and self._has_imported():
            self.snapshot.mark_unguardable("a module that the trace imported")

    def handle_start(self, frame: types.FrameType, module_kind: ModuleKind) -> None:
        code, namespace = frame.f_code, frame.f_globals
        if (id(code), id(namespace)) not in self._namespaces:
            caller = frame.f_back
            if module_kind is not ModuleKind.USER and not (
                caller and id(caller.f_code) in self._code
            ):
                if id(code) not in self._methods and module_kind is ModuleKind.LIBRARY:
                    self._methods[id(code)] = code
                    self.snapshot.add_method(code, namespace["__name__"])
                if not randomness.is_entropy_frame(frame):
                    return
            if self._is_irrelevant(frame):
                return
            if module_kind is ModuleKind.USER and not self._is_found(code):
                # It came by a path that the walk does not know, and so may its data.
                self.snapshot.mark_unguardable(f"the state of the function {code.co_qualname}")
                if not self._has_imported():
                    return  # it may be a signal handler, whose changes must not be undone
            self._add_code(code, namespace, module_kind)
        if module_kind is ModuleKind.USER:
            self.path.append(id(code))
        elif "__dict__" in code.co_names:
            for argument in frame.f_locals.values():
                self.snapshot.add_dynamic_access(argument)
        if randomness.is_entropy_frame(frame):
            self._handle_entropy(frame)

    def handle_call(self, frame: types.FrameType, function: Any, argument: Any) -> None:
        if type(function) is types.MethodType:
            function, argument = function.__func__, function.__self__
        if function is importlib.import_module or function is __import__:
            self._handle_import(argument)
        elif function is logging.getLogger and type(argument) is str:
            self.snapshot.add_root("a logger", logging.getLogger(argument))
        names = identify_native_function(function)
        if names is None:
            return
        self._last_calls[id(frame.f_code)] = (names[1], argument is not monitoring.MISSING)
        if randomness.is_entropy_function(*names):
            self._handle_entropy(frame)
        elif not is_pure_function(*names) and not self._is_irrelevant(frame):
            self.snapshot.mark_unguardable(f"the result of {'.'.join(names)}")
        elif function is globals:
            self.snapshot.add_root("globals()", frame.f_globals)
        elif function is type and issubclass(type(argument), LiveNumber):
            argument.tape.abandon()
        elif type(argument) is types.BuiltinFunctionType:  # as in map(os.urandom, sizes)
            self.snapshot.check_native_function(argument)
        elif has_type(argument, io.IOBase) and names[0] == "builtins":  # as in next(file)
            self.snapshot.mark_unguardable("a file")
        if id(function) not in _READ_NO_ATTRIBUTE:
            self.snapshot.add_dynamic_access(argument)

    def _is_found(self, code: types.CodeType) -> bool:
        if code.co_name == "<module>":  # given to `eval` or `exec`
            return True
        return id(code) in self.snapshot.reached_code or id(code) in self._defined_code

    def _has_imported(self) -> bool:
        return len(sys.modules) != self._module_count

    def _add_code(
        self, code: types.CodeType, namespace: dict[str, Any], module_kind: ModuleKind
    ) -> None:
        self.has_user_code |= module_kind is ModuleKind.USER
        self._code[id(code)] = code
        self._namespaces.add((id(code), id(namespace)))
        self._defined_code.update(id(c) for c in code.co_consts if type(c) is types.CodeType)
        self.snapshot.add_code(code, namespace)
        if (tool_id := _acquire_tool_id()) is not None:
            branch_events = _BRANCH_EVENTS if module_kind is ModuleKind.USER else 0
            monitoring.set_local_events(tool_id, code, _EVENTS.CALL | branch_events)

    def _handle_import(self, name: Any) -> None:
        if type(name) is str and name in sys.modules:
            modules = sys.modules[name], sys.modules.get(name.partition(".")[0])
            self.snapshot.add_root("an import", modules)
        else:
            self.snapshot.mark_unguardable(f"the import of {name!r}")

    def _handle_entropy(self, frame: types.FrameType) -> None:
        if not self._is_irrelevant(frame):  # a module that is imported seeds itself, once
            self.snapshot.mark_unguardable("the system's entropy")
            randomness.reject_entropy(frame, self._last_calls)

    def _is_irrelevant(self, frame: types.FrameType | None) -> bool:
        """Whether the frame is part of an import, of writing a message, or of a type test."""
        while frame is not None and frame is not self._base_frame:
            if classify_module(frame.f_globals.get("__name__")) is ModuleKind.OUTPUT:
                return True
            code = frame.f_code
            if code.co_name in _TYPE_TEST_HOOKS and not self._is_found(code):
                return True
            if code.co_name in ("write", "flush"):
                stream = frame.f_locals.get("self")
                if stream is sys.stdout or stream is sys.stderr:
                    return True
            frame = frame.f_back
        return False


_observer: Observer | None = None  # traces take turns, but other threads' code sends events too


def _send_test_event() -> None:
    pass


def _handle_start(code: types.CodeType, offset: int) -> Any:
    frame, observer = sys._getframe(1), _observer
    if observer is None or observer.thread_id != threading.get_ident():
        return None
    if code is _send_test_event.__code__:
        observer.has_events = True
        return None
    module_kind = classify_module(frame.f_globals.get("__name__"))
    if module_kind in _UNOBSERVED_MODULES:
        return monitoring.DISABLE
    observer.handle_start(frame, module_kind)
    return None


def _handle_call(code: types.CodeType, offset: int, function: Any, argument: Any) -> None:
    observer = _observer
    if observer is not None and observer.thread_id == threading.get_ident():
        observer.handle_call(sys._getframe(1), function, argument)


def _handle_branch(code: types.CodeType, offset: int, destination: int) -> None:
    observer = _observer
    if observer is not None and observer.thread_id == threading.get_ident():
        observer.path.append(destination)


@functools.cache
def _acquire_tool_id() -> int | None:
    for tool_id in _TOOL_IDS:
        if monitoring.get_tool(tool_id) is None:
            monitoring.use_tool_id(tool_id, "trainrt")
            monitoring.register_callback(tool_id, _EVENTS.PY_START, _handle_start)
            monitoring.register_callback(tool_id, _EVENTS.CALL, _handle_call)
            monitoring.register_callback(tool_id, _EVENTS.BRANCH_LEFT, _handle_branch)
            monitoring.register_callback(tool_id, _EVENTS.BRANCH_RIGHT, _handle_branch)
            return tool_id
    return None
