"""A step computes, checks and then commits, so one that fails changes nothing."""

import numpy as np
import pytest

import trainrt as rt
from oracle import normal
from trainrt import nn, optim
from trainrt.nn import functional as F
from trainrt.runtime import random


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(5, 4)
        self.head = nn.Linear(4, 3)
        self.register_buffer("total", np.zeros(4))

    def forward(self, tokens, features, extra=None):
        self.total += features.sum(0)[:4]
        h = F.dropout(self.embedding(tokens), 0.25) + self.head.weight[0]
        logits = self.head(h) + self.head(features)
        return logits if extra is None else extra(logits)


def everything(trainer):
    moments = [a for state in trainer.optimizer.state.values() for a in state.values()]
    return [
        a.tobytes() for a in (*trainer.model.state_dict().values(), *moments, random.state.array)
    ]


def last_row(array, value):
    array = array.copy()
    array[-1] = value
    return array


TOKENS, LABELS = np.arange(11) % 5, np.arange(11) % 3
FEATURES = normal(np.random.default_rng(0), 11, 4)
BAD = {
    "width": ({"features": np.ones((11, 5))}, ValueError, r"linear in layer 'head'.*4.*5"),
    "rows": ({"y": LABELS[:-1]}, ValueError, r"cross_entropy.*11.*10"),
    "float index": ({"tokens": TOKENS + 0.5}, TypeError, "embedding.*float32"),
    "text": ({"y": np.array(["cat"] * 11)}, TypeError, "encode text as integers"),
    "ragged": ({"features": [[1.0], [1.0, 2.0]]}, ValueError, "rows differ in length"),
    "label": ({"y": last_row(LABELS, 3)}, IndexError, "label 3 is out of range: expected 0 to 2"),
    "negative label": ({"y": last_row(LABELS, -1)}, IndexError, "label -1"),
    "index": ({"tokens": last_row(TOKENS, 2**40)}, IndexError, f"'embedding': index {2**40}"),
    "nan": ({"features": last_row(FEATURES, np.nan)}, FloatingPointError, "loss"),
    "infinity": ({"features": last_row(FEATURES, np.inf)}, FloatingPointError, "loss"),
    "gradient": ({"extra": lambda z: (z - z.detach()).sqrt()}, FloatingPointError, "gradient of"),
    "if": ({"extra": lambda z: z if z.sum() > 0 else -z}, TypeError, "Python `if`.*rt.where"),
    "item": ({"extra": lambda z: z / z.max().item()}, TypeError, r"item\(\)"),
    "numpy": ({"extra": np.asarray}, TypeError, "trainrt's function"),
    "own error": ({"extra": lambda z: 1 / 0}, ZeroDivisionError, "division"),
}


def step(trainer, y=LABELS, **changes):
    return trainer.step({"tokens": TOKENS, "features": FEATURES, **changes}, y)


def started(kernels):
    rt.manual_seed(1)
    model = Stateful()
    trainer = rt.Trainer(model, F.cross_entropy, optim.Adam(model.parameters()), kernels=kernels)
    step(trainer)
    return trainer


def test_a_failed_step_changes_nothing(threads, kernels):
    trainer = started(kernels)
    before = everything(trainer)
    for name, (changes, error, message) in BAD.items():
        with pytest.raises(error, match=message):
            step(trainer, **changes)
        assert everything(trainer) == before, name
    step(trainer)
    after = everything(trainer)
    assert all(old != new for old, new in zip(before, after, strict=True))

    untroubled = started(kernels)
    step(untroubled)
    assert everything(untroubled) == after


def test_gradients_and_explain_change_nothing(kernels):
    trainer = started(kernels)
    before = everything(trainer)
    trainer.gradients((TOKENS, FEATURES), LABELS)
    trainer.explain((TOKENS, FEATURES), LABELS)
    assert everything(trainer) == before


def test_a_failed_inference_call_changes_nothing():
    trainer = started("auto")
    before = everything(trainer)
    with pytest.raises(IndexError):
        trainer.model(last_row(TOKENS, 5), FEATURES)
    assert everything(trainer) == before
