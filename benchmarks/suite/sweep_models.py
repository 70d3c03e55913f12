"""Draws models of every family at random. Each is written once for PyTorch and trainrt."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from suite.library import Library

# A draw is repeated until its forward pass is below this, so that a sweep takes minutes.
MOST_FLOPS = 6e9
MOST_UNROLLED_STEPS = 200


class Draw:
    def __init__(self, seed: int, index: int) -> None:
        self.rng = np.random.default_rng([seed, index])

    def size(self, low: int, high: int) -> int:
        """Log-uniform, and half of the time a power of two."""
        exponent = self.rng.uniform(math.log2(low), math.log2(high))
        size = 2 ** round(exponent) if self.chance(0.5) else round(2**exponent)
        return min(max(size, low), high)

    def choice(self, *options: Any) -> Any:
        return options[self.rng.integers(len(options))]

    def chance(self, probability: float) -> bool:
        return bool(self.rng.random() < probability)

    def normal(self, *shape: int) -> np.ndarray:
        return self.rng.standard_normal(shape, np.float32)


@dataclass
class Body:
    """All of a model but its head."""

    text: str
    row_flops: float
    features: int
    layers: Callable[[Library], list[Any]]
    inputs: Callable[[int], np.ndarray]


def function_layer(lib: Library, function: Callable[..., Any], *modules: Any) -> Any:
    class Layer(lib.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.parts = lib.nn.ModuleList(modules)

        def forward(self, x: Any) -> Any:
            return function(x, *self.parts)

    return Layer()


def mlp(draw: Draw) -> Body:
    widths = [draw.size(3, 2048) for _ in range(draw.choice(2, 3, 4, 5))]
    pairs = list(pairwise(widths))
    activation, extra = (
        draw.choice("ReLU", "Tanh", "GELU", "SiLU"),
        draw.choice("", "", "LayerNorm", "Dropout"),
    )

    def layers(lib: Library) -> list[Any]:
        blocks = []
        for inputs, outputs in pairs:
            extras = (
                [getattr(lib.nn, extra)(0.1 if extra == "Dropout" else outputs)] if extra else []
            )
            blocks += [lib.nn.Linear(inputs, outputs), *extras, getattr(lib.nn, activation)()]
        return blocks

    flops = sum(2 * inputs * outputs for inputs, outputs in pairs)
    text = f"mlp {widths} {activation} {extra}"
    return Body(text, flops, widths[-1], layers, lambda N: draw.normal(N, widths[0]))


def recurrent(draw: Draw) -> Body:
    cell, gates = draw.choice(("RNN", 1), ("GRU", 3), ("LSTM", 4))
    I, H, T = draw.size(3, 512), draw.size(3, 1024), draw.size(1, 2000)
    L, directions, pooled = draw.choice(1, 1, 2, 3), draw.choice(1, 1, 2), draw.chance(0.5)

    def layers(lib: Library) -> list[Any]:
        rnn = getattr(lib.nn, cell)(I, H, L, batch_first=True, bidirectional=directions == 2)
        return [
            function_layer(
                lib, lambda x, rnn: rnn(x)[0].mean(1) if pooled else rnn(x)[0][:, -1], rnn
            )
        ]

    flops = 2 * T * gates * H * directions * (I + L * H + (L - 1) * directions * H)
    text = f"{'bi' * (directions - 1)}{cell}({I}, {H}, {L}) T={T}"
    return Body(text, flops, H * directions, layers, lambda N: draw.normal(N, T, I))


def custom_cell(draw: Draw) -> Body:
    I, H, T = draw.size(3, 256), draw.size(3, 512), draw.size(1, MOST_UNROLLED_STEPS)
    built_in = draw.chance(0.4)

    def layers(lib: Library) -> list[Any]:
        def unroll(x: Any, cell: Any) -> Any:
            h = x.new_zeros(x.shape[0], H)
            for x_t in x.unbind(1):
                if built_in:
                    h = cell(x_t, h)
                else:
                    gate, candidate = cell(lib.rt.cat([x_t, h], 1)).chunk(2, 1)
                    h = h + gate.sigmoid() * (candidate.tanh() - h)
            return h

        cell = lib.nn.GRUCell(I, H) if built_in else lib.nn.Linear(I + H, 2 * H)
        return [function_layer(lib, unroll, cell)]

    text = f"{'GRUCell' if built_in else 'own cell'}({I}, {H}) T={T}"
    return Body(text, 6 * T * H * (I + H), H, layers, lambda N: draw.normal(N, T, I))


def convolutional(draw: Draw) -> Body:
    axes = draw.choice(1, 2, 2)
    side = draw.size(8, 2000) if axes == 1 else draw.size(8, 128)
    channels = [draw.choice(1, 3, draw.size(3, 64))]
    channels += [draw.size(3, 256) for _ in range(draw.choice(1, 2, 3))]
    kernel, normed = draw.choice(1, 3, 3, 5), draw.chance(0.6)
    shrink = draw.choice("", "stride", "pool")
    pairs = list(pairwise(channels))

    def layers(lib: Library) -> list[Any]:
        def layer(name: str, *arguments: Any) -> Any:
            return getattr(lib.nn, f"{name}{axes}d")(*arguments)

        blocks = []
        for inputs, outputs in pairs:
            blocks.append(
                layer("Conv", inputs, outputs, kernel, 1 + (shrink == "stride"), kernel // 2)
            )
            blocks += [layer("BatchNorm", outputs)] * normed + [lib.nn.ReLU()]
            blocks += [layer("MaxPool", 2)] * (shrink == "pool")
        return [*blocks, layer("AdaptiveAvgPool", 1), lib.nn.Flatten()]

    flops = sum(
        2 * (inputs * kernel**axes + 16) * outputs * (side >> (depth if shrink else 0)) ** axes
        for depth, (inputs, outputs) in enumerate(pairs)
    )
    # Batch norm needs more than one value for each channel, even from one row.
    flops = math.inf if normed and shrink and side < 16 else flops
    text = f"Conv{axes}d {channels} k={kernel} side={side} {shrink} {'norm' * normed}"
    return Body(
        text, flops, channels[-1], layers, lambda N: draw.normal(N, channels[0], *[side] * axes)
    )


def transformer(draw: Draw) -> Body:
    heads, T, L = draw.choice(1, 2, 4, 8), draw.size(1, 2000), draw.choice(1, 2)
    width, words = heads * draw.size(3, 64), draw.size(20, 30000)
    hidden, dropout = draw.size(16, 2048), draw.choice(0.0, 0.1)

    def layers(lib: Library) -> list[Any]:
        encoders = [
            lib.nn.TransformerEncoderLayer(width, heads, hidden, dropout, batch_first=True)
            for _ in range(L)
        ]
        return [lib.nn.Embedding(words, width), *encoders, function_layer(lib, lambda x: x.mean(1))]

    flops = L * T * (2 * width * (4 * width + 2 * hidden + 2 * T) + 64 * heads * T)
    text = f"encoder({width}, {heads}, {hidden}, {dropout})×{L} T={T} words={words}"
    return Body(text, flops, width, layers, lambda N: draw.rng.integers(words, size=(N, T)))


def focal_loss(lib: Library, output: Any, y: Any) -> Any:
    log_p = output.log_softmax(1).gather(1, y.unsqueeze(1))
    return -((1 - log_p.exp()) ** 2 * log_p).mean()


FAMILIES = [mlp, recurrent, convolutional, transformer, mlp, recurrent, convolutional, custom_cell]
LOSSES: dict[str, Callable[[Library, Any, Any], Any]] = {
    "cross-entropy": lambda lib, output, y: lib.F.cross_entropy(output, y),
    "mse": lambda lib, output, y: lib.F.mse_loss(output, y),
    "focal": focal_loss,
}


class Case:
    def __init__(self, seed: int, index: int) -> None:
        self.draw = draw = Draw(seed, index)
        while True:
            self.body, self.batch = FAMILIES[index % len(FAMILIES)](draw), draw.size(1, 1024)
            if self.batch * self.body.row_flops < MOST_FLOPS:
                break
        self.outputs = draw.size(2, 200)
        self.loss = draw.choice("cross-entropy", *LOSSES)
        self.optimizer = draw.choice("Adam", "AdamW", "SGD")
        self.threads = draw.choice(1, 2, 2)
        self.freezing = draw.choice("none", "none", "prefix", "some")

    def __str__(self) -> str:
        settings = f"batch={self.batch} {self.loss} {self.optimizer} threads={self.threads}"
        return " ".join(f"{self.body.text} {settings} frozen={self.freezing}".split())

    def build(self, lib: Library) -> Any:
        model = lib.nn.Sequential(
            *self.body.layers(lib), lib.nn.Linear(self.body.features, self.outputs)
        )
        body = list(model.parameters())[:-2]
        rng = np.random.default_rng(len(body))
        cut = rng.integers(len(body)) + 1
        for position, parameter in enumerate(body):
            frozen = {"none": False, "prefix": position < cut, "some": rng.random() < 0.5}
            parameter.requires_grad_(not frozen[self.freezing])
        return model

    def data(self, batches: int) -> tuple[np.ndarray, np.ndarray]:
        rows = batches * self.batch
        if self.loss == "mse":
            return self.body.inputs(rows), self.draw.normal(rows, self.outputs)
        return self.body.inputs(rows), self.draw.rng.integers(self.outputs, size=rows)
