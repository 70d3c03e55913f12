"""The benchmarked convolutional networks, each written once for PyTorch and trainrt."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from suite import sketch
from suite.models import CLASSES, NamedArrays, Shape

CNN_CHANNELS = (3, 32, 64, 128)

# MobileNetV2's stages (Sandler et al., 2018): expansion, channels, blocks, the first one's stride.
MOBILENET_STAGES = [
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
]


@dataclass(frozen=True)
class Convolutional:
    network: Callable[[Any], Any]
    """Makes a Sequential from a namespace of layers."""
    frozen_layers: int = 0
    """This many of its first layers are frozen, and in eval mode."""

    def build(self, nn: Any) -> Any:
        module = self.network(nn)
        for layer in list(module.children())[: self.frozen_layers]:
            layer.requires_grad_(False).eval()
        return module

    def initial_weights(self, rng: np.random.Generator) -> NamedArrays:
        return self.build(sketch).initial_weights(rng)

    def step_flops(self, input_shape: Shape) -> int:
        ledger: list[int] = []
        self.build(sketch)(sketch.Activations(input_shape, False, ledger))
        return sum(ledger)


def cnn(nn: Any) -> Any:
    """For images of 32×32."""
    blocks = [
        nn.Sequential(nn.Conv2d(C, K, 3, 1, 1), nn.BatchNorm2d(K), nn.PReLU(K), nn.MaxPool2d(2))
        for C, K in pairwise(CNN_CHANNELS)
    ]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(CNN_CHANNELS[-1] * 4 * 4, CLASSES))


def resnet18(nn: Any, classes: int = CLASSES) -> Any:
    """He et al., 2015, with the usual names, so that published weights load."""

    class Block(nn.Module):
        def __init__(self, C: int, K: int, stride: int) -> None:
            super().__init__()
            self.conv1 = nn.Conv2d(C, K, 3, stride, 1, bias=False)
            self.bn1 = nn.BatchNorm2d(K)
            self.relu = nn.ReLU(inplace=True)
            self.conv2 = nn.Conv2d(K, K, 3, 1, 1, bias=False)
            self.bn2 = nn.BatchNorm2d(K)
            shortcut = [nn.Conv2d(C, K, 1, stride, bias=False), nn.BatchNorm2d(K)]
            self.downsample = nn.Sequential(*shortcut if stride > 1 else [])

        def forward(self, x: Any) -> Any:
            y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
            y += self.downsample(x)
            return self.relu(y)

    layers = OrderedDict(
        conv1=nn.Conv2d(3, 64, 7, 2, 3, bias=False),
        bn1=nn.BatchNorm2d(64),
        relu=nn.ReLU(inplace=True),
        maxpool=nn.MaxPool2d(3, 2, 1),
    )
    for number, (C, K) in enumerate(pairwise((64, 64, 128, 256, 512)), 1):
        layers[f"layer{number}"] = nn.Sequential(Block(C, K, K // C), Block(K, K, 1))
    layers.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(512, classes))
    return nn.Sequential(layers)


def mobilenet_v2(nn: Any) -> Any:
    """Without dropout, whose random numbers would differ between the engines."""

    def unit(C: int, K: int, size: int, stride: int = 1, groups: int = 1) -> list[Any]:
        convolution = nn.Conv2d(C, K, size, stride, size // 2, groups=groups, bias=False)
        return [convolution, nn.BatchNorm2d(K), nn.ReLU6(inplace=True)]

    layers, C = unit(3, 32, 3, 2), 32
    for expansion, K, blocks, first_stride in MOBILENET_STAGES:
        for stride in [first_stride] + [1] * (blocks - 1):
            wide = C * expansion
            block = nn.Sequential(
                *(unit(C, wide, 1) if expansion > 1 else []),
                *unit(wide, wide, 3, stride, groups=wide),
                *unit(wide, K, 1)[:-1],
            )
            layers.append(residual(nn, block) if stride == 1 and C == K else block)
            C = K
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, CLASSES)]
    return nn.Sequential(*layers, *unit(C, 1280, 1), *head)


def dilated_stack(nn: Any) -> Any:
    """Six residual layers of 64 channels, with dilations from 1 to 32, on 16 input channels."""
    layers = [
        residual(nn, nn.Sequential(nn.Conv1d(64, 64, 3, 1, 2**i, 2**i), nn.ReLU(inplace=True)))
        for i in range(6)
    ]
    head = [nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, CLASSES)]
    return nn.Sequential(nn.Conv1d(16, 64, 1), *layers, *head)


def residual(nn: Any, branch: Any) -> Any:
    class Residual(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.branch = branch

        def forward(self, x: Any) -> Any:
            return x + self.branch(x)

    return Residual()
