"""Compares a Trainer's results and state with its twin's.

tests/oracle.py allows at least 10 float32 epsilons, relative to the largest value, for one
computation. Here each trained batch may add that much, since no draw amplifies errors. After 20
batches that is 3e-5, and one missed or repeated batch moves a weight by about 1e-3.
"""

import numpy as np
import pytest
import torch

from oracle import EPSILON
from sequences.settings import get_settings


def assert_results_close(actual, expected, step_count, label):
    """`actual` and `expected` are numbers or arrays, nested in dicts and tuples.

    If `expected` is None, nothing is compared.
    """
    if isinstance(expected, tuple):
        actual, expected = dict(enumerate(actual)), dict(enumerate(expected))
    if isinstance(expected, dict):
        assert set(actual) == set(expected), f"{label}: {list(actual)} != {list(expected)}"
        for key, item in expected.items():
            assert_results_close(actual[key], item, step_count, f"{label}/{key}")
    elif expected is not None:
        actual = np.asarray(actual)
        expected = np.asarray(expected.detach() if torch.is_tensor(expected) else expected)
        assert actual.shape == expected.shape, f"{label}: {actual.shape} != {expected.shape}"
        # Weights and activations are of order 1, so a small result has their absolute error.
        tolerance = 10 * EPSILON * (1 + step_count) * np.abs(expected).max(initial=1)
        error = np.abs(actual - expected).max(initial=0)
        assert error <= tolerance, f"{label}: error {error:.2g} exceeds {tolerance:.2g}"


def assert_states_close(trainer, twin):
    assert trainer.steps == twin.steps, f"steps: {trainer.steps} != {twin.steps}"
    actual, expected = get_settings(trainer), get_settings(twin)
    differences = {k: (actual[k], v) for k, v in expected.items() if repr(actual[k]) != repr(v)}
    assert not differences, f"settings differ, as (actual, expected): {differences}"
    actual, expected = _get_learning_rates(trainer), _get_learning_rates(twin)
    assert actual == pytest.approx(expected, rel=1e-12), f"learning rates: {actual} != {expected}"
    assert_results_close(trainer.model.state_dict(), twin.model.state_dict(), twin.steps, "model")
    actual, expected = _get_optimizer_state(trainer), _get_optimizer_state(twin)
    if isinstance(twin.optimizer, torch.optim.SGD):  # whose updates only trainrt counts
        actual = {index: {"momentum_buffer": s["momentum_buffer"]} for index, s in actual.items()}
    assert_results_close(actual, expected, twin.steps, "optimizer")


def _get_learning_rates(trainer):
    return [group["lr"] for group in trainer.optimizer.param_groups]


def _get_optimizer_state(trainer):
    """PyTorch's Adagrad has state before a parameter's first update; that is left out."""
    states = trainer.optimizer.state_dict()["state"]
    return {index: state for index, state in states.items() if state and state.get("step", 1)}
