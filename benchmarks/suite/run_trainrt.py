"""Training steps in trainrt."""

import sys

import numpy as np

import trainrt as rt
from suite.models import Model
from suite.workloads import LEARNING_RATE
from trainrt import nn, optim
from trainrt.nn import functional as F


class Runner:
    def __init__(
        self, model: Model, weights: dict[str, np.ndarray], threads: int, kernels: str = "auto"
    ) -> None:
        rt.set_num_threads(threads)
        module = model.build(nn)
        module.load_state_dict(weights)
        rule = getattr(optim, getattr(model, "optimizer", "Adam"))
        optimizer = rule(module.parameters(), lr=LEARNING_RATE)
        self.step = rt.Trainer(module, F.cross_entropy, optimizer, kernels=kernels).step

    def convert(self, array: np.ndarray) -> np.ndarray:
        return array

    def caveat(self) -> str:
        return "PyTorch was imported, which inflates memory" if "torch" in sys.modules else ""
