"""Keeps random numbers that are not trainrt's from being frozen into a program."""

import functools
import random
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from trainrt.frontend.guards.introspection import get_module_name, has_type
from trainrt.frontend.guards.packages import ModuleKind, classify_module

_ENTROPY_FUNCTIONS = frozenset({"urandom", "getrandom"})
_SYSTEM_RANDOM_CODE = random.SystemRandom.getrandbits.__code__
_SEED_CODE = random.Random.seed.__code__
_ENTROPY_MODULES = frozenset({"random", "secrets", "uuid"})
_FIX = (
    "but traced code is not run at each call, so calls would reuse the same numbers; use rt.rand, "
    "rt.randn or rt.randint, or draw them outside and pass them as an input"
)


class GeneratorStates:
    """The states of the generators that traced code can reach.

    A global one counts only if the code reaches its module, since another thread may be drawing.
    """

    def __init__(self) -> None:
        self._states: dict[int, tuple[str, Callable[[], Any], Any]] = {}

    def save(self, item: Any) -> None:
        """Does nothing unless `item` is a generator or leads to a global one."""
        kind, torch = type(item), sys.modules.get("torch")
        if item is random:
            self._save_state(item, "Python's random module", random.getstate)
        elif issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
            self._save_state(item, "a Python generator", item.getstate)
        elif "numpy.random" in sys.modules and _is_numpy_generator(item):
            self._save_state(item, "a NumPy generator", functools.partial(_read_numpy_state, item))
        elif torch and (issubclass(kind, torch.Generator) or _is_torch_code(item)):
            source = item if issubclass(kind, torch.Generator) else torch.default_generator
            read = functools.partial(_read_torch_state, source)
            self._save_state(source, "a PyTorch generator", read)

    def contains(self, item: Any) -> bool:
        return id(item) in self._states

    def reject_draws(self) -> None:
        for source, read, expected in self._states.values():
            if read() != expected:
                raise RuntimeError(f"random numbers were drawn from {source}, {_FIX}")

    def _save_state(self, item: Any, source: str, read: Callable[[], Any]) -> None:
        if id(item) not in self._states:
            self._states[id(item)] = source, read, read()


def is_entropy_function(module_name: str, function_name: str) -> bool:
    return function_name in _ENTROPY_FUNCTIONS or (
        function_name == "seed" and module_name.startswith("torch")
    )


def is_entropy_frame(frame: types.FrameType) -> bool:
    """NumPy's compiled code reads entropy through these Python functions too."""
    code = frame.f_code
    return code is _SYSTEM_RANDOM_CODE or (code is _SEED_CODE and frame.f_locals["a"] is None)


def reject_entropy(reader: types.FrameType, last_calls: Mapping[int, tuple[str, bool]]) -> None:
    """Raises, unless the entropy that `reader` reads may be discarded: `RandomState(0)` reads some.

    `last_calls` has, by the id of each code object, the name of the compiled function that it
    called last, and whether it passed arguments.
    """
    frame = reader
    while frame.f_back and frame.f_globals.get("__name__") in _ENTROPY_MODULES:
        frame = frame.f_back
    if classify_module(frame.f_globals.get("__name__")) is not ModuleKind.USER:
        return  # a copy of a generator starts as an unseeded one
    name, has_arguments = last_calls.get(id(frame.f_code), ("", False))
    if name != "jumped" and not (name == "RandomState" and has_arguments):
        raise RuntimeError(
            f"random numbers were drawn from the system's entropy in {frame.f_code.co_qualname}, "
            f"as an unseeded generator does, {_FIX}"
        )


def _is_torch_code(item: Any) -> bool:
    is_code = has_type(item, types.ModuleType | types.BuiltinFunctionType | types.FunctionType)
    return is_code and get_module_name(item).partition(".")[0] == "torch"


def _is_numpy_generator(item: Any) -> bool:
    module = np.random  # which is slow to import
    kinds = module.Generator, module.RandomState, module.BitGenerator, module.SeedSequence
    return item is module or has_type(item, kinds)


def _read_torch_state(generator: Any) -> Any:
    return generator.get_state().numpy().tobytes()


def _read_numpy_state(source: Any) -> Any:
    def freeze_state(state: Any) -> Any:
        if isinstance(state, dict):
            return [freeze_state(part) for part in state.values()]
        return state.tobytes() if isinstance(state, np.ndarray) else state

    if isinstance(source, np.random.Generator):
        source = source.bit_generator
    if isinstance(source, np.random.BitGenerator):  # `spawn` moves only its seed sequence
        return freeze_state(source.state), getattr(source.seed_seq, "n_children_spawned", None)
    if isinstance(source, np.random.SeedSequence):
        return source.n_children_spawned
    return freeze_state(source.get_state(legacy=False))
