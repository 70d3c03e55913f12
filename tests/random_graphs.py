"""Seeded random models that trainrt and PyTorch can both build."""

import random
from types import SimpleNamespace

import numpy as np
import torch

import random_layers  # noqa: F401 (it adds rules)
from oracle import TORCH, normal, to_torch
from random_rules import CLASSES, RULES

MOST_ELEMENTS = 8000
MOST_AXES = 5
# How PyTorch says that a step does not suit a shape.
MISFITS = (ValueError, IndexError, RuntimeError, AssertionError, ZeroDivisionError)


def _is_modest(value):
    return value.numel() <= MOST_ELEMENTS and value.ndim <= MOST_AXES and (value.abs() < 50).all()


class RandomGraph(random.Random):
    """Grows a model step by step, keeping those steps that PyTorch can run."""

    def __init__(self, seed):
        super().__init__(seed)
        torch.manual_seed(seed)
        self.rng = np.random.default_rng(seed)
        self.width = self.choice([1, 2, 3, 5, 8, 17])
        self.weights, self.modules, self.steps = {}, {}, []
        self.state = None
        self.first_batch = self.batch(may_be_empty=False)
        self.state = self._start(TORCH, self.build(TORCH), *to_torch(self.first_batch, torch.float))
        for _ in range(self.randint(2, 14)):
            while not self._grow():
                pass
        last = len(self.state.values) - 1
        self.outputs = [last, *self.sample(range(last), self.randint(0, 2))]
        if not self.state.values[last].requires_grad:  # give the trainer something to do
            self.outputs.append(max(i for i, v in enumerate(self.state.values) if v.requires_grad))

    def batch(self, may_be_empty=True):
        """A sequence, one value a row, tokens and labels. Extents often coincide."""
        extents = [1, 2, 3, 5, 7, 11, self.width, self.width]
        rows, length = self.choice(extents + [0] * may_be_empty), self.choice(extents)
        sequence = normal(self.rng, rows, length, self.width)
        other = sequence if self.random() < 0.3 else normal(self.rng, *sequence.shape)
        tokens = self.rng.integers(CLASSES, size=(rows, length))
        return sequence, other, normal(self.rng, rows, self.width), tokens, tokens[:, 0]

    def axis(self, shape):
        return self.randrange(len(shape))

    def partner(self, fits):
        """The position of an earlier value whose shape fits."""
        values = self.state.values
        order = self.sample(range(len(values)), len(values))
        return next(i for i in order if fits(tuple(values[i].shape)))

    def weight(self, *shape):
        """The name of a parameter. One of the same shape is often shared."""
        name = f"w{'x'.join(map(str, shape))}_{self.randrange(2)}"
        if name not in self.weights:
            self.weights[name] = np.asarray(normal(self.rng, *shape) / 2)
            setattr(self.state.model, name, torch.nn.Parameter(torch.tensor(self.weights[name])))
        return name

    def module(self, make):
        name = f"m{len(self.modules)}"
        setattr(self.state.model, name, make(TORCH))
        self.modules[name] = make
        return name

    def build(self, lib):
        graph = self

        class Model(lib.nn.Module):
            def forward(self, *inputs):
                state = graph._start(lib, self, *inputs)
                for step, operand in graph.steps:
                    state.values.append(step(state, state.values[operand]))
                return tuple(state.values[i] for i in graph.outputs)

        model = Model()
        model.gain = lib.nn.Parameter(lib.rt.ones(1))
        for name, array in self.weights.items():
            setattr(model, name, lib.nn.Parameter(lib.rt.tensor(array)))
        for name, make in self.modules.items():
            setattr(model, name, make(lib))
        if lib is TORCH:  # ones and zeros would hide a norm that ignores its weights or statistics
            for module in model.children():
                for tensor in module.state_dict().values():
                    if "Norm" in type(module).__name__ and tensor.is_floating_point():
                        tensor.uniform_(0.5, 1.5)
        return model

    def __str__(self):
        lines = [
            f"%{i} = {step.__qualname__.partition('.')[0]}(%{operand}): "
            f"{tuple(self.state.values[i].shape)}"
            for i, (step, operand) in enumerate(self.steps, 4)
        ]
        return "\n".join([f"%0: {self.first_batch[0].shape}", *lines, f"return {self.outputs}"])

    @staticmethod
    def _start(lib, model, sequence, other, row, tokens, labels):
        return SimpleNamespace(
            lib=lib,
            model=model,
            weight=lambda name: getattr(model, name),
            values=[other, row, sequence, sequence * model.gain],
            tokens=tokens,
            labels=labels,
        )

    def _grow(self):
        values = self.state.values
        operand = len(values) - 1 if self.random() < 0.7 else self.randrange(len(values))
        weights, modules = dict(self.weights), dict(self.modules)
        try:
            step = self.choice(RULES)(self, tuple(values[operand].shape))
            if len(self.modules) > len(modules) and 0 in values[operand].shape[1:]:
                raise ValueError("trainrt refuses a layer with no inputs")
            value = step(self.state, values[operand])
        except (*MISFITS, StopIteration):
            value = None
        if value is None or not _is_modest(value):
            self.weights, self.modules = weights, modules
            return False
        values.append(value)
        self.steps.append((step, operand))
        return True
