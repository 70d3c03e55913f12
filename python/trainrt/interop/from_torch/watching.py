"""Watches the modules during an export, for what torch.export would drop in silence."""

import functools
import inspect
import pickle
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.utils import _pytree as pytree

from trainrt.interop.unsupported import Unsupported

CARRIED_STATE = "state that forward keeps outside a buffer"


class Watcher:
    def __init__(self, unsupported: Unsupported) -> None:
        self.called: set[str] = set()  # the paths of the modules that ran
        self.reassigned: set[str] = set()  # the paths of plain tensor attributes
        self._unsupported = unsupported
        self._running: list[tuple[str, list[Any], dict[str, Any]]] = []
        self._generators = _generator_states()

    @contextmanager
    def watching(self, module: torch.nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            for path, child in module.named_modules():
                enter = functools.partial(self._enter, path)
                stack.enter_context(child.register_forward_pre_hook(enter))
                stack.enter_context(child.register_forward_hook(self._leave))
            apply = inspect.getattr_static(torch.autograd.Function, "apply")

            def watched_apply(function: type, *args: Any, **kwargs: Any) -> Any:
                if function.__module__.partition(".")[0] != "torch":
                    what = f"the custom autograd.Function {function.__name__}"
                    self._unsupported.add(what, self._running[-1][0] if self._running else "")
                return apply.__get__(None, function)(*args, **kwargs)

            watched: Any = classmethod(watched_apply)
            stack.enter_context(mock.patch.object(torch.autograd.Function, "apply", watched))
            yield

    def _enter(self, path: str, module: torch.nn.Module, args: Any) -> None:
        self._check_generators()
        self.called.add(path)
        buffers = [(m._buffers, *pair) for m in module.modules() for pair in m._buffers.items()]
        self._running.append((path, buffers, dict(vars(module))))

    def _leave(self, module: torch.nn.Module, args: Any, output: Any) -> Any:
        self._check_generators()
        path, buffers, attributes = self._running.pop()
        for name, old in attributes.items():
            new, where = vars(module).get(name), f"{path}.{name}".lstrip(".")
            if torch.is_tensor(old) and new is not old:
                self.reassigned.add(where)
            elif type(old) is type(new) and isinstance(old, int | float) and abs(new - old) > 0:
                self._unsupported.add(CARRIED_STATE, where)
                vars(module)[name] = old
        for holder, name, old in buffers:
            if (new := holder.get(name)) is not old:
                holder[name] = old
                if old is None or new is None or new.shape != old.shape:
                    self._unsupported.add(f"a new shape for the buffer '{name}'", path)
                    continue
                # The assignment becomes a write, which a result that is the old tensor must miss.
                output = pytree.tree_map(lambda x, old=old: x.clone() if x is old else x, output)
                old.copy_(new.detach())
        return output

    def _check_generators(self) -> None:
        before, self._generators = self._generators, _generator_states()
        if self._running and before != self._generators:
            what = "random numbers from Python or NumPy, which would be drawn only once"
            self._unsupported.add(what, self._running[-1][0])


def _generator_states() -> tuple[Any, ...]:
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False))  # noqa: NPY002
