"""Where PyTorch shares memory and trainrt copies, a difference that would show is an error."""

import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import trainrt as rt
from trainrt import nn, optim
from trainrt.nn import functional as F

X = np.random.default_rng(0).standard_normal((5, 4), np.float32)


def make_trainer(model):
    return rt.Trainer(model, F.mse_loss, optim.SGD(model.parameters(), 0.1))


@pytest.mark.parametrize(
    "share",
    [
        lambda layer, weight: setattr(layer, "weight", nn.Parameter(weight)),
        lambda layer, weight: setattr(layer, "weight", nn.Parameter(weight.T)),
        lambda layer, weight: setattr(layer, "weight", nn.Parameter(weight.data, False)),
        lambda layer, weight: setattr(layer.weight, "data", weight.data),
    ],
)
def test_training_both_users_of_shared_memory_is_rejected(share):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    share(model[1], model[0].weight)
    before = model[0].weight.numpy()
    with pytest.raises(RuntimeError, match=r"'1\.weight' would share its memory with '0\.weight'"):
        make_trainer(model).step(X, X)
    assert_array_equal(model[0].weight, before)


def test_a_cached_program_notices_a_write_to_the_other_tensor():
    online, target = nn.Linear(4, 4), nn.Linear(4, 4)
    trainer = make_trainer(online)
    trainer.step(X, X)
    target(X)
    for copy, source in zip(target.parameters(), online.parameters(), strict=True):
        copy.data = source.data
    assert_array_equal(target(X), online(X))
    trainer.step(X, X)
    with pytest.raises(RuntimeError, match="has since been written"):
        target(X)
    for copy, source in zip(target.parameters(), online.parameters(), strict=True):
        copy.data = source.data.clone()
    expected = online(X)
    trainer.step(X, X)
    assert_array_equal(target(X), expected)


def test_two_copies_of_one_tensor_are_linked():
    source, model = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    for layer in model:
        layer.weight.data = source.weight.data
    with pytest.raises(RuntimeError, match="would share its memory"):
        make_trainer(model).step(X, X)


def test_disjoint_parts_of_a_replaced_layer_train():
    fused, model = nn.Linear(8, 4), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    for layer, part in zip(model, fused.weight.chunk(2, 1), strict=True):
        layer.weight = nn.Parameter(part)
    trainer = make_trainer(model)
    losses = [trainer.step(X, X) for _ in range(3)]
    assert losses[2] < losses[0]
    storage = weakref.ref(fused.weight.storage)
    del fused, part
    gc.collect()
    assert storage() is None


def test_swapping_data_shares_nothing():
    model, average = nn.Linear(4, 4), nn.Linear(4, 4)
    trainer, expected = make_trainer(model), average.weight.numpy()
    for _ in range(2):
        model.weight.data, average.weight.data = average.weight.data, model.weight.data
        assert_array_equal(model.weight, expected)
        model.weight.data, average.weight.data = average.weight.data, model.weight.data
        trainer.step(X, X)
        assert_array_equal(average(X), F.linear(X, expected, average.bias))


class Decoder(nn.Module):
    def __init__(self, *, returns_cache):
        super().__init__()
        self.project, self.returns_cache = nn.Linear(4, 4), returns_cache

    def forward(self, x, cache):
        cache[:, 0] = self.project(x)
        return (cache.sum(1), cache) if self.returns_cache else cache.sum(1)


def test_a_write_to_a_cache_argument_is_rejected_unless_it_is_returned():
    cache = np.zeros((5, 3, 4), np.float32)
    model = Decoder(returns_cache=False)
    with pytest.raises(RuntimeError, match="argument 'cache' is written in place"):
        model(X, cache=cache)
    with pytest.raises(RuntimeError, match="argument 1 is written in place"):
        make_trainer(model).step((X, cache), X)
    total, written = Decoder(returns_cache=True)(X, cache)
    assert_array_equal(written[:, 0], total)


def test_a_function_that_only_writes_to_its_argument_is_rejected():
    def scale_rows(x):
        x *= 2

    with pytest.raises(RuntimeError, match="argument 0 is written in place"):
        rt.compile(scale_rows)(X)


def test_arguments_serve_as_temporaries():
    def preprocess(x, weights, labels):
        x *= weights
        weights /= 2
        labels[x > 0] = 0
        return x + weights + labels

    result = rt.compile(preprocess)(X, np.ones_like(X), np.ones(X.shape, int))
    assert_array_equal(result, X + 0.5 + (X <= 0))
