"""The engines that are compared, and the settings that each is tried with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from suite.convolutional import Convolutional, cnn
from suite.models import Recurrent
from suite.transformers import Bert
from suite.workloads import Workload

Settings = dict[str, Any]


class Runner(Protocol):
    """One model in training. Made as `Runner(model, weights, threads, **settings)`."""

    def convert(self, array: np.ndarray) -> Any:
        """The engine's own array type. Conversion is not timed."""

    def step(self, x: Any, y: Any) -> float:
        """Train on one batch and return the loss."""

    def caveat(self) -> str:
        """What a reader must know to interpret the time, if anything."""


@dataclass(frozen=True)
class Engine:
    name: str
    module: str
    """Holds the engine's `Runner`. Only the engine's own process imports it."""
    candidates: Callable[[Workload], list[Settings]]
    """The best settings differ between machines, so each is timed and the fastest reported.
    An engine with none has no version of the workload."""
    is_peer: bool = True


def eager_candidates(workload: Workload) -> list[Settings]:
    if isinstance(workload.model, Convolutional):
        return [{"channels_last": True}, {}] if len(workload.input_shape) == 4 else [{}]
    return [{}, {"single_thread": True}]


def compile_candidates(workload: Workload) -> list[Settings]:
    if isinstance(workload.model, Convolutional):
        return [{"compiled": True, "channels_last": len(workload.input_shape) == 4}]
    return [{"compiled": True}, {"compiled": True, "single_thread": True}]


def jax_candidates(workload: Workload) -> list[Settings]:
    if isinstance(workload.model, Bert):
        return []
    if isinstance(workload.model, Recurrent):
        return [{"unroll": steps, "hoist": hoist} for steps in (2, 5) for hoist in (True, False)]
    if isinstance(workload.model, Convolutional) and workload.model != Convolutional(cnn):
        return []
    return [{}]


ENGINES = {
    engine.name: engine
    for engine in [
        Engine("trainrt", "suite.run_trainrt", lambda _: [{}], is_peer=False),
        Engine(
            "trainrt-onednn", "suite.run_trainrt", lambda _: [{"kernels": "onednn"}], is_peer=False
        ),
        Engine("torch", "suite.run_torch", eager_candidates),
        Engine("torch-compile", "suite.run_torch", compile_candidates),
        Engine("jax", "suite.run_jax", jax_candidates),
    ]
}
