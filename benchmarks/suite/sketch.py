"""Stands in for `nn` to list a convolutional network's weights and count its FLOPs, so that no
engine's process has to import another engine."""

import math
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from suite.models import NamedArrays, Shape, product_flops, uniform


class Activations(NamedTuple):
    shape: Shape
    needs_gradient: bool
    ledger: list[int]
    """The FLOPs of each layer so far."""

    def __add__(self, other: Any) -> Any:
        return self._replace(needs_gradient=self.needs_gradient or other.needs_gradient)


class Module:
    trains = True

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __call__(self, x: Activations) -> Activations:
        return self.forward(x)

    def forward(self, x: Activations) -> Activations:
        return x

    def children(self) -> list[Module]:
        return [member for member in vars(self).values() if isinstance(member, Module)]

    def requires_grad_(self, trains: bool) -> Self:
        self.trains = trains
        for child in self.children():
            child.requires_grad_(trains)
        return self

    def eval(self) -> Self:
        return self

    def initial_weights(self, rng: np.random.Generator) -> NamedArrays:
        for name, member in vars(self).items():
            if isinstance(member, Module):
                yield from ((f"{name}.{key}", array) for key, array in member.initial_weights(rng))
            elif isinstance(member, np.ndarray):
                yield name, member


class Sequential(Module):
    def __init__(self, *layers: Any) -> None:
        named = layers and isinstance(layers[0], dict)
        vars(self).update(layers[0] if named else {str(i): m for i, m in enumerate(layers)})

    def forward(self, x: Activations) -> Activations:
        for layer in self.children():
            x = layer(x)
        return x


class MaxPool2d(Module):
    def __init__(self, size: int, stride: int = 0, padding: int = 0) -> None:
        self.shrink, self.stride = size - 2 * padding, stride or size

    def forward(self, x: Activations) -> Activations:
        extents = [(extent - self.shrink) // self.stride + 1 for extent in x.shape[2:]]
        return x._replace(shape=(*x.shape[:2], *extents))


class Convolution(MaxPool2d):
    def __init__(
        self,
        axes: int,
        inputs: int,
        outputs: int,
        size: int = 1,
        stride: int = 1,
        padding: int = 0,
        dilation: int = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__((size - 1) * dilation + 1, stride, padding)
        self.shapes = {"weight": (outputs, inputs // groups, *[size] * axes)}
        self.shapes |= {"bias": (outputs,)} if bias else {}
        self.outputs, self.fan_in = outputs, inputs // groups * size**axes

    def forward(self, x: Activations) -> Activations:
        batch, _, *extents = super().forward(x).shape
        sizes = (batch * math.prod(extents), self.fan_in, self.outputs)
        x.ledger.append(product_flops(*sizes) // 3 * (1 + self.trains + x.needs_gradient))
        return Activations(
            (batch, self.outputs, *extents), x.needs_gradient or self.trains, x.ledger
        )

    def initial_weights(self, rng: np.random.Generator) -> NamedArrays:
        return ((name, uniform(shape, self.fan_in, rng)) for name, shape in self.shapes.items())


class BatchNorm2d(Module):
    def __init__(self, channels: int) -> None:
        self.weight, self.running_var = np.ones((2, channels), np.float32)
        self.bias, self.running_mean = np.zeros((2, channels), np.float32)
        self.num_batches_tracked = np.zeros((), np.int64)


class PReLU(Module):
    def __init__(self, channels: int) -> None:
        self.weight = np.full(channels, 0.25, np.float32)


class Flatten(Module):
    """What follows it counts no pixels, so global pooling before it needs no shape of its own."""

    def forward(self, x: Activations) -> Activations:
        return x._replace(shape=x.shape[:2])


Linear, Conv1d, Conv2d = (partial(Convolution, axes) for axes in range(3))
ReLU = ReLU6 = AdaptiveAvgPool1d = AdaptiveAvgPool2d = Module
