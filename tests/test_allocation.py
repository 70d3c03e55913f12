"""Dropped models are freed before their memory accumulates."""

import gc
import weakref

import numpy as np
import pytest

import trainrt as rt
from trainrt import nn, optim
from trainrt.nn import functional as F
from trainrt.runtime import allocation


@pytest.fixture
def collections(monkeypatch):
    """A list with an entry for each explicit collection. Automatic ones are disabled."""
    calls, collect = [], gc.collect
    monkeypatch.setattr(allocation, "_accounting", allocation._Accounting())
    monkeypatch.setattr(allocation, "MIN_GROWTH_BYTES", 4 << 20)
    monkeypatch.setattr(gc, "collect", lambda: calls.append(collect()))
    gc.disable()
    yield calls
    gc.enable()


def train_model(model, x):
    rt.Trainer(model, F.mse_loss, optim.Adam(model.parameters())).step(x, x)


USES = {
    "train": train_model,
    "call": lambda model, x: model(x),
    "compile": lambda model, x: rt.compile(model)(x),
    "functional": lambda model, x: F.linear(x, model.weight),
    "argument": rt.compile(lambda model, x: model(x)),
}


def use_and_drop_model(use):
    """Returns a weak reference to its weight, of 1 MiB."""
    model = nn.Linear(512, 512)
    use(model, np.ones((2, 512), "f"))
    return weakref.ref(model.weight.storage)


@pytest.mark.parametrize("name", USES)
def test_dropped_models_do_not_accumulate(name, collections):
    weights = [use_and_drop_model(USES[name]) for _ in range(10)]
    assert sum(weight() is not None for weight in weights) <= 6


def test_allocating_and_freeing_in_a_loop_collects_once(collections):
    for _ in range(20):
        allocation.allocate_bytes(8 << 20, zeroed=False)
    assert len(collections) == 1


def test_a_failed_allocation_is_retried_after_a_collection(collections):
    weight = use_and_drop_model(train_model)

    def allocate():
        if weight() is not None:
            raise MemoryError
        return "allocated"

    assert weight() is not None
    assert allocation.retry_allocation(allocate) == "allocated"


def test_an_impossible_allocation_raises_memory_error():
    with pytest.raises(MemoryError):
        allocation.allocate_bytes(1 << 60, zeroed=False)
