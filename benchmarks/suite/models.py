"""The benchmarked models, each written once for PyTorch and trainrt."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from types import ModuleType
from typing import Any, Protocol

import numpy as np

CLASSES = 10
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}

Shape = tuple[int, ...]
NamedArrays = Iterator[tuple[str, np.ndarray]]


class Model(Protocol):
    """A family of models. Its JAX twin is registered in jax_models.py."""

    def build(self, nn: ModuleType) -> Any:
        """The module, made from `torch.nn` or `trainrt.nn`."""

    def initial_weights(self, rng: np.random.Generator) -> NamedArrays:
        """Every entry of the module's `state_dict`."""

    def step_flops(self, input_shape: Shape) -> int:
        """The matrix and convolution FLOPs that one training step needs."""


@dataclass(frozen=True)
class MLP:
    """Linear layers with a per-channel PReLU between them."""

    widths: tuple[int, ...]

    def build(self, nn: ModuleType) -> Any:
        layers = []
        for inputs, outputs in pairwise(self.widths):
            layers += [nn.Linear(inputs, outputs), nn.PReLU(outputs)]
        return nn.Sequential(*layers[:-1])

    def initial_weights(self, rng: np.random.Generator) -> NamedArrays:
        for layer, (inputs, outputs) in enumerate(pairwise(self.widths)):
            if layer > 0:
                yield from prelu_weights(str(2 * layer - 1), inputs)
            yield from linear_weights(str(2 * layer), inputs, outputs, rng)

    def step_flops(self, input_shape: Shape) -> int:
        return sum(
            product_flops(input_shape[0], inputs, outputs, input_gradient=layer > 0)
            for layer, (inputs, outputs) in enumerate(pairwise(self.widths))
        )


@dataclass(frozen=True)
class Recurrent:
    """Recurrent layers, then the last time step, PReLU and Linear."""

    cell: str
    inputs: int
    hidden: int
    layers: int

    def build(self, nn: ModuleType) -> Any:
        cell, I, H, L = getattr(nn, self.cell), self.inputs, self.hidden, self.layers

        class Classifier(nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.rnn = cell(I, H, L, batch_first=True)
                self.act = nn.PReLU(H)
                self.head = nn.Linear(H, CLASSES)

            def forward(self, x: Any) -> Any:
                out, _ = self.rnn(x)
                return self.head(self.act(out[:, -1]))

        return Classifier()

    def initial_weights(self, rng: np.random.Generator) -> NamedArrays:
        H, G = self.hidden, GATES[self.cell] * self.hidden
        for layer in range(self.layers):
            I = H if layer else self.inputs
            shapes = {"weight_ih": (G, I), "weight_hh": (G, H), "bias_ih": (G,), "bias_hh": (G,)}
            for name, shape in shapes.items():
                yield f"rnn.{name}_l{layer}", uniform(shape, H, rng)
        yield from prelu_weights("act", H)
        yield from linear_weights("head", H, CLASSES, rng)

    def step_flops(self, input_shape: Shape) -> int:
        N, T, I = input_shape
        H, G = self.hidden, GATES[self.cell] * self.hidden
        return (
            product_flops(N * T, I, G, input_gradient=False)
            + product_flops(N * T, H, G) * (2 * self.layers - 1)
            + product_flops(N, H, CLASSES)
        )


def product_flops(rows: int, inputs: int, outputs: int, *, input_gradient: bool = True) -> int:
    """A matrix product, its weight gradient and, if it is needed, its input gradient."""
    return 2 * rows * inputs * outputs * (3 if input_gradient else 2)


def uniform(shape: Shape, fan_in: int, rng: np.random.Generator) -> np.ndarray:
    """PyTorch's default initialisation."""
    return (rng.uniform(-1, 1, shape) / np.sqrt(fan_in)).astype(np.float32)


def linear_weights(name: str, inputs: int, outputs: int, rng: np.random.Generator) -> NamedArrays:
    yield f"{name}.weight", uniform((outputs, inputs), inputs, rng)
    yield f"{name}.bias", uniform((outputs,), inputs, rng)


def prelu_weights(name: str, channels: int) -> NamedArrays:
    yield f"{name}.weight", np.full(channels, 0.25, np.float32)
