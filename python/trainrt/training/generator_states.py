"""The random generators that determine the order of an iterable's batches."""

import random
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from trainrt.nn import Module

_MAX_DEPTH = 3  # reaches a DataLoader's batch_sampler.sampler.generator

type _Accessors = tuple[Callable[[], Any], Callable[[Any], object]]  # get and set a state


class GeneratorStates:
    """The global generators of Python, NumPy and PyTorch, and those among the iterable's
    attributes. An `epoch` attribute counts as one, since samplers derive their seed from it."""

    def __init__(self, iterable: Any) -> None:
        self._accessors: dict[str, _Accessors] = {}
        if type(iterable) is list:
            return
        self._accessors["random"] = _make_python_accessors(random)
        self._accessors["numpy"] = _make_numpy_accessors(np.random)
        if torch := sys.modules.get("torch"):
            self._accessors["torch"] = _make_torch_accessors(torch.default_generator)
        self._accessors.update(_find_generators(iterable, "x", _MAX_DEPTH))

    def capture(self) -> dict[str, Any]:
        """The states, as values that a checkpoint can hold."""
        return {path: get_state() for path, (get_state, _) in self._accessors.items()}

    def restore(self, states: Mapping[str, Any]) -> None:
        for path, (_, set_state) in self._accessors.items():
            if path in states:
                set_state(states[path])


def are_states_equal(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return all(are_states_equal(item, second[key]) for key, item in first.items())
    return np.array_equal(first, second)


def _find_generators(holder: Any, path: str, depth: int) -> Iterator[tuple[str, _Accessors]]:
    torch = sys.modules.get("torch")
    if isinstance(holder, np.random.Generator):
        bit_generator = holder.bit_generator
        yield path, _make_attribute_accessors(bit_generator, "state")
    elif isinstance(holder, np.random.RandomState):
        yield path, _make_numpy_accessors(holder)
    elif type(holder) is random.Random:
        yield path, _make_python_accessors(holder)
    elif torch and isinstance(holder, torch.Generator):
        yield path, _make_torch_accessors(holder)
    elif depth and not isinstance(holder, type | ModuleType | Module):
        for name, item in list(getattr(holder, "__dict__", {}).items()):
            if name == "epoch" and type(item) is int:
                yield f"{path}.epoch", _make_attribute_accessors(holder, name)
            else:
                yield from _find_generators(item, f"{path}.{name}", depth - 1)


def _make_attribute_accessors(holder: Any, name: str) -> _Accessors:
    return partial(getattr, holder, name), partial(object.__setattr__, holder, name)


def _make_numpy_accessors(generator: Any) -> _Accessors:
    return partial(generator.get_state, legacy=False), generator.set_state


def _make_python_accessors(generator: Any) -> _Accessors:
    def get_state() -> dict[str, Any]:
        version, words, gaussian = generator.getstate()
        return {"version": version, "words": np.array(words, np.uint32), "gaussian": gaussian}

    def set_state(state: Mapping[str, Any]) -> None:
        generator.setstate((state["version"], tuple(state["words"].tolist()), state["gaussian"]))

    return get_state, set_state


def _make_torch_accessors(generator: Any) -> _Accessors:
    return (
        lambda: generator.get_state().numpy(),
        lambda state: generator.set_state(sys.modules["torch"].tensor(state)),
    )
