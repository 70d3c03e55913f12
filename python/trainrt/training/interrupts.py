"""Holds Ctrl-C and SIGTERM back until training is in a state that can be saved."""

import os
import signal
import threading

# The functions of `signal` convert handlers to enums, which costs as much as a small step.
from _signal import getsignal as get_handler  # type: ignore[import-not-found]
from _signal import signal as set_handler
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from trainrt.training.signal_handlers import DeferredHandlers


class Terminated(SystemExit):
    """Stands for SIGTERM, with the exit status that a shell gives it."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)


class DeferredInterrupt:
    """While it is `holding`, a signal waits for `deliver`. A second Ctrl-C acts at once.

    With `needs_agreement`, a signal is only `received`, and the caller sets `waiting` once all
    ranks know of it. The user's handlers of other signals need no agreement: they run at `deliver`.
    """

    def __init__(self, *, needs_agreement: bool = False) -> None:
        self.received = 0  # a signal's number
        self.waiting = 0
        self.handlers = DeferredHandlers()
        self._needs_agreement = needs_agreement
        self._is_allowed = False
        self._is_terminating = False
        self._handlers: dict[int, Any] = {}  # those that were there before
        self._process = os.getpid()

    @contextmanager
    def holding(self, *, sigterm: bool) -> Iterator[None]:
        self.handlers.excluded = (signal.SIGINT, signal.SIGTERM) if sigterm else (signal.SIGINT,)
        with self.handlers:
            if threading.current_thread() is threading.main_thread():
                if callable(get_handler(signal.SIGINT)):
                    self._handlers[signal.SIGINT] = set_handler(signal.SIGINT, self._receive)
                if sigterm and signal.getsignal(signal.SIGTERM) not in (None, signal.SIG_IGN):
                    self._handlers[signal.SIGTERM] = signal.signal(signal.SIGTERM, self._receive)
            try:
                yield
            finally:
                self._restore_handlers()
                handler = self._handlers.get(signal.SIGTERM)
                if callable(handler) and (self._is_terminating or self.received == signal.SIGTERM):
                    handler(signal.SIGTERM, None)
                self.waiting = self.waiting or self.received
                self.deliver()

    def deliver(self) -> None:
        self.handlers.run_pending()
        number = self.waiting
        if not number:
            return
        self.waiting = self.received = 0
        if number == signal.SIGTERM:
            self._is_terminating = True
            raise Terminated
        self._handlers.get(number, signal.default_int_handler)(number, None)

    def poll(self) -> bool:
        """Runs the user's pending handlers. Returns whether Ctrl-C or SIGTERM has been received."""
        self.handlers.run_pending()
        return bool(self.received)

    @contextmanager
    def allowed(self) -> Iterator[None]:
        self.deliver()
        self._is_allowed = self.handlers.is_immediate = True
        try:
            yield
        finally:
            self._is_allowed = self.handlers.is_immediate = False

    def allowed_while_waiting[Item](self, items: Iterator[Item]) -> Iterator[Item]:
        """A loader may block for any length of time. This inlines `allowed`, for speed."""
        handlers = self.handlers
        while True:
            if self.waiting or handlers.pending:
                self.deliver()
            try:
                self._is_allowed = handlers.is_immediate = True
                item = next(items, None)
            finally:
                self._is_allowed = handlers.is_immediate = False
            if item is None:
                return
            yield item

    def _restore_handlers(self) -> None:
        for number, handler in self._handlers.items():
            set_handler(number, handler if callable(handler) else int(handler))

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # a loader's forked worker, which has no step to finish
            self._restore_handlers()
            signal.raise_signal(number)
            return
        if self._is_terminating and number == signal.SIGTERM:
            return  # a launcher and its scheduler may each send one
        at_once = self._is_allowed or (self.received and number == signal.SIGINT)
        self.received = number if at_once else max(self.received, number)
        if at_once or not self._needs_agreement:
            self.waiting = self.received
        if at_once:
            self.deliver()
