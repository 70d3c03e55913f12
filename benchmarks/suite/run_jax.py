"""Training steps in JAX: one jitted function that updates its donated state in place."""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax import numpy as jnp

from suite import jax_transformers  # noqa: F401 (it registers its models)
from suite.allocator import keep_freed_memory
from suite.jax_models import Weights, forward
from suite.models import Model
from suite.workloads import LEARNING_RATE

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8


class AdamState(NamedTuple):
    weights: Weights
    mean: Weights
    square: Weights
    steps: Array


def adam(state: AdamState, gradients: Weights) -> AdamState:
    steps = state.steps + 1
    step_size = LEARNING_RATE / (1 - BETA1**steps)
    scale = jax.lax.rsqrt(1 - BETA2**steps)
    mean = jax.tree.map(lambda m, g: BETA1 * m + (1 - BETA1) * g, state.mean, gradients)
    square = jax.tree.map(lambda v, g: BETA2 * v + (1 - BETA2) * g * g, state.square, gradients)
    weights = jax.tree.map(
        lambda w, m, v: w - step_size * m / (jnp.sqrt(v) * scale + EPSILON),
        state.weights,
        mean,
        square,
    )
    return AdamState(weights, mean, square, steps)


class Runner:
    """XLA flushes denormals by itself, and takes its thread count from the CPU affinity."""

    def __init__(
        self, model: Model, weights: dict[str, np.ndarray], threads: int, **settings: int
    ) -> None:
        # The loss is read after every step, so a hand-over to another thread only adds latency.
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        keep_freed_memory()

        def cross_entropy(weights: Weights, x: Array, y: Array) -> Array:
            log_probabilities = jax.nn.log_softmax(forward(model, weights, x, **settings))
            return -jnp.take_along_axis(log_probabilities, y[:, None], axis=1).mean()

        @partial(jax.jit, donate_argnums=0)
        def train(state: AdamState, x: Array, y: Array) -> tuple[AdamState, Array]:
            loss, gradients = jax.value_and_grad(cross_entropy)(state.weights, x, y)
            return adam(state, gradients), loss

        self.train = train
        transposed = {
            name: np.ascontiguousarray(array.T)
            for name, array in weights.items()
            if not name.endswith(("running_mean", "running_var", "num_batches_tracked"))
        }
        mean, square = (jax.tree.map(np.zeros_like, transposed) for _ in range(2))
        self.state = jax.device_put(AdamState(transposed, mean, square, np.float32(0)))

    def convert(self, array: np.ndarray) -> Array:
        return jax.device_put(array)

    def step(self, x: Array, y: Array) -> float:
        self.state, loss = self.train(self.state, x, y)
        return float(loss)

    def caveat(self) -> str:
        return ""
