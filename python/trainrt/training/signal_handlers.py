"""Postpones the user's signal handlers until a trainer's state is consistent.

Python runs a handler between any two bytecodes, such as after a step's native commit and before
its scheduler has stepped. A handler that saved there would write a state that never existed.
"""

import os
import signal
import threading

# `signal.getsignal` converts its result to an enum, which is too slow to do at every step.
from _signal import getsignal  # type: ignore[import-not-found]
from _signal import signal as set_handler
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any

_SIGNALS = [
    int(getattr(signal, f"SIG{name}"))
    for name in ("TERM", "INT", "HUP", "QUIT", "USR1", "USR2", "ALRM", "VTALRM", "PROF", "XCPU")
]
_SIGINT = int(signal.SIGINT)
_default_handlers: list[Any] = []  # the latest handlers of `_SIGNALS` that included no custom one


def has_custom_handlers() -> bool:
    handlers = list(map(getsignal, _SIGNALS))
    if handlers == _default_handlers:
        return False
    if any(map(_is_custom, handlers)):
        return True
    _default_handlers[:] = handlers
    return False


def _is_custom(handler: Any) -> bool:
    return callable(handler) and handler is not signal.default_int_handler


def defer_keyboard_interrupt() -> bool:
    """Postpones a first Ctrl-C that has Python's default handler. If it returns True, the caller
    must call `deliver_keyboard_interrupt`."""
    if getsignal(_SIGINT) is not signal.default_int_handler:
        return False
    try:
        set_handler(_SIGINT, _record_keyboard_interrupt)
    except ValueError:  # only the main thread sets and runs handlers
        return False
    return True


def deliver_keyboard_interrupt() -> None:
    handler = set_handler(_SIGINT, signal.default_int_handler)
    if handler is signal.default_int_handler:
        raise KeyboardInterrupt
    if handler is not _record_keyboard_interrupt:  # the user has installed another
        set_handler(_SIGINT, handler)


def _record_keyboard_interrupt(number: int, frame: FrameType | None) -> None:
    """The restored handler is the record, and makes a second Ctrl-C act at once."""
    set_handler(_SIGINT, signal.default_int_handler)


class DeferredHandlers:
    """Within it, custom handlers run at `run_pending` and on exit, unless `is_immediate`."""

    def __init__(self) -> None:
        self.excluded: Collection[int] = ()
        self.is_immediate = False
        self.pending: dict[int, FrameType | None] = {}  # by signal number
        self._handlers: dict[int, Callable[..., Any]] = {}
        self._process_id: int | None = None  # while it is entered

    def __enter__(self) -> None:
        if has_custom_handlers() and threading.current_thread() is threading.main_thread():
            self._process_id = os.getpid()
            for number in _SIGNALS:
                if _is_custom(handler := getsignal(number)) and number not in self.excluded:
                    self._handlers[number] = handler
                    signal.signal(number, self._receive_signal)

    def __exit__(self, *error: object) -> None:
        self._process_id = None
        for number, handler in self._handlers.items():
            if getsignal(number) == self._receive_signal:  # or the user has installed another
                signal.signal(number, handler)
        self.run_pending()

    def run_pending(self) -> None:
        for number in list(self.pending):
            if number in self.pending:
                self._handlers[number](number, self.pending.pop(number))

    def _receive_signal(self, number: int, frame: FrameType | None) -> None:
        if self.is_immediate or self._process_id != os.getpid():
            self._handlers[number](number, frame)
        else:
            self.pending[number] = frame
