"""Context managers and decorators that switch gradients off and on inside traced code.

Outside a trace they change nothing: a Trainer, vjp or value_and_grad starts with gradients on.
"""

import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any

from trainrt.frontend.trace import current


def is_grad_enabled() -> bool:
    return not (current.trace and current.trace.graph.detached)


def _set_grad_mode(enabled: bool) -> None:
    if current.trace:
        current.trace.graph.detached = not enabled or current.trace.inference_mode


class _GradMode:
    def __init__(self, enabled: bool, inference: bool | None = None) -> None:
        """If `inference` is None, inference mode stays as it is."""
        self._enabled, self._inference = enabled, inference
        self._outer_modes: list[tuple[bool, bool]] = []

    def __enter__(self) -> None:
        if trace := current.trace:
            self._outer_modes.append((is_grad_enabled(), trace.inference_mode))
            if self._inference is not None:
                trace.inference_mode = self._inference
            _set_grad_mode(self._enabled)

    def __exit__(self, *exception: object) -> None:
        if (trace := current.trace) and self._outer_modes:
            enabled, trace.inference_mode = self._outer_modes.pop()
            _set_grad_mode(enabled)

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        enabled, inference = self._enabled, self._inference

        def call(*args: Any, **kwargs: Any) -> Any:
            with _GradMode(enabled, inference):
                return function(*args, **kwargs)

        def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            """The mode applies while the generator runs, and not while it is suspended."""
            generator = function(*args, **kwargs)
            resume, argument = generator.send, None
            while True:
                try:
                    with _GradMode(enabled, inference):
                        item = resume(argument)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, argument = generator.send, (yield item)
                except BaseException as error:
                    resume, argument = generator.throw, error

        wrapper = generate if inspect.isgeneratorfunction(function) else call
        return functools.wraps(function)(wrapper)


def no_grad(function: Callable[..., Any] | None = None) -> Any:
    """No gradient flows through the ops traced within."""
    return _GradMode(False) if function is None else _GradMode(False)(function)


def enable_grad(function: Callable[..., Any] | None = None) -> Any:
    """Switches gradients on again inside `no_grad`."""
    return _GradMode(True) if function is None else _GradMode(True)(function)


def inference_mode(mode: bool | Callable[..., Any] = True) -> Any:
    """As `no_grad`, but `enable_grad` has no effect within."""
    return _GradMode(False, True)(mode) if callable(mode) else _GradMode(not mode, mode)


class set_grad_enabled(_GradMode):  # noqa: N801
    """As in PyTorch, the call itself sets the mode, and leaving a `with` block restores it."""

    def __init__(self, mode: bool) -> None:
        super().__init__(bool(mode))
        super().__enter__()

    def __enter__(self) -> None:
        if not self._outer_modes:
            super().__enter__()

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        self.__exit__()
        return super().__call__(function)
