"""`fit` computes a frozen prefix once for each sample, and trains as it would without that."""

import copy
import itertools
import signal

import numpy as np
import pytest

import trainrt as rt
from oracle import normal
from trainrt import nn, optim
from trainrt.nn import functional as F
from trainrt.training.prefix_cache import CachingArrays

ROWS = 45


class Model(nn.Module):
    def __init__(self, between=lambda features: features):
        super().__init__()
        self.rnn = nn.LSTM(5, 48)
        self.body = nn.Linear(48, 48)
        self.head = nn.Linear(48, 3)
        self.between = between
        self.scale = 1.0
        self.requires_grad_(False).head.requires_grad_(True)

    def forward(self, x):
        state = rt.zeros(1, x.shape[0], 48)
        time_major = self.rnn(x.transpose(0, 1) * self.scale, (state, state))[0]
        rows = self.body(self.between(time_major).reshape(-1, 48))
        return self.head(rows).reshape(x.shape[1], -1, 3).mean(0)


class Interfering(rt.Callback):
    def __init__(self, action, at_step):
        self.action, self.at_step = action, at_step

    def on_batch_end(self, run, loss):
        if run.trainer.steps == self.at_step:
            self.action(run.trainer.model)


@pytest.fixture
def data(rng):
    return normal(rng, ROWS, 6, 5), rng.integers(0, 3, ROWS)


@pytest.fixture
def fills(monkeypatch):
    """The row count of each cache that was filled."""
    rows, computed = [], CachingArrays._computed
    monkeypatch.setattr(
        CachingArrays, "_computed", lambda self, n: rows.append(self.rows) or computed(self, n)
    )
    return rows


def trainer_for(model):
    return rt.Trainer(model, F.cross_entropy, optim.SGD(model.parameters(), lr=0.5))


def check_like_uncached(model, data, callback=lambda x: [], **options):
    results = []
    for budget in {}, {"cache_budget": 0}:
        rt.manual_seed(1)
        twin, x = copy.deepcopy(model), data[0].copy()
        settings = {"epochs": 3, "batch_size": 11, "callbacks": callback(x), **options, **budget}
        results.append((trainer_for(twin).fit(x, data[1], **settings), twin.state_dict()))
    for cached, plain in zip(*results, strict=True):
        for name in plain:
            np.testing.assert_allclose(cached[name], plain[name], rtol=0, atol=2e-6, err_msg=name)


def test_each_sample_is_computed_once(data, fills, threads, kernels):
    check_like_uncached(Model(), data)  # whose last batch is one row
    check_like_uncached(Model(), data, validation_split=0.2, metrics=["accuracy"])
    assert fills == [45, 36, 9]


def test_cached_steps_do_not_run_the_prefix(data):
    trainer = trainer_for(Model())
    trainer.fit(*data, epochs=2, batch_size=9)
    (variant,) = trainer._without_metrics.update._variants
    assert "recurrent" not in {kernel.kind for kernel in variant.executable.kernels}


def test_explain_shows_what_is_cached(data):
    plan = trainer_for(Model()).explain(*data)
    assert {op.name for op in plan.ops if op.cached and op.name} == {"rnn", "body"}
    assert plan.cached_bytes_per_row == 6 * 48 * 4
    assert "inference, cached" in str(plan)


@pytest.mark.parametrize(
    "between",
    [
        lambda h: F.dropout(h, 0.5),
        lambda h: h - h.mean(1, keepdim=True),
        lambda h: h / h.shape[1],
        lambda h: h + rt.arange(h.shape[1]).unsqueeze(1),
        lambda h: h + rt.arange(len(h[0])).unsqueeze(1),
        lambda h: h * rt.ones(h.shape[1]).sum(),
    ],
    ids=["random", "across rows", "batch size", "position", "fixed position", "counted"],
)
def test_the_prefix_ends_where_a_row_depends_on_more_than_itself(between, data):
    model = Model(between)
    assert {op.name for op in trainer_for(model).explain(*data).ops if op.cached} <= {"rnn", ""}
    check_like_uncached(model, data)


@pytest.mark.parametrize("at_step", [2, 5], ids=["mid-epoch", "between epochs"])
@pytest.mark.parametrize(
    "action",
    [
        lambda model: model.body.weight.mul_(2),
        lambda model: model.body.requires_grad_(True),
        lambda model: setattr(model, "scale", 3.0),
    ],
    ids=["weights", "unfreezing", "attribute"],
)
def test_a_change_drops_the_cache(action, at_step, data, fills):
    check_like_uncached(Model(), data, lambda x: [Interfering(action, at_step)])
    assert fills == [ROWS, ROWS]


@pytest.mark.parametrize("steps", [[2], [5], [2, 7, 8, 12]])
@pytest.mark.parametrize("index", [..., (7, 0, 0)], ids=["all rows", "one element"])
def test_data_that_a_callback_rewrites_is_seen(data, fills, steps, index):
    def make_callbacks(x):
        return [Interfering(lambda _: x.__setitem__(index, x[index] + 1), step) for step in steps]

    check_like_uncached(Model(), data, make_callbacks, epochs=4)
    assert fills == [ROWS, ROWS]


def test_a_signal_does_not_wait_for_the_fill(data, tmp_path, monkeypatch):
    model, saver = Model(), rt.Checkpoint(tmp_path / "run")
    whole, interrupted = (trainer_for(copy.deepcopy(model)) for _ in range(2))
    rt.manual_seed(1)
    expected = whole.fit(*data, epochs=2, batch_size=5)
    gather, batch_counter = CachingArrays._deferred, itertools.count(1)

    def gather_and_terminate(self, rows):
        if next(batch_counter) == 3:
            signal.raise_signal(signal.SIGTERM)
        return gather(self, rows)

    monkeypatch.setattr(CachingArrays, "_deferred", gather_and_terminate)
    rt.manual_seed(1)
    with pytest.raises(SystemExit):
        interrupted.fit(*data, epochs=2, batch_size=5, callbacks=[saver])
    assert (next(batch_counter), interrupted.steps) == (4, 0)
    assert interrupted.fit(*data, epochs=2, batch_size=5, callbacks=[saver]) == expected


def test_nothing_is_cached_past_the_budget_or_for_one_epoch(data, fills):
    trainer = trainer_for(Model())
    trainer.fit(*data, epochs=2, cache_budget=ROWS * 6 * 48 * 4 - 1)
    trainer.fit(*data)
    assert fills == []


def test_resuming_gives_the_same_bits(data, tmp_path):
    model, path = Model(), tmp_path / "run.safetensors"
    whole, first, second = (trainer_for(copy.deepcopy(model)) for _ in range(3))
    rt.manual_seed(1)
    whole.fit(*data, epochs=3, batch_size=10)
    rt.manual_seed(1)
    first.fit(
        *data, epochs=3, batch_size=10, callbacks=[Interfering(lambda _: first.save(path), 9)]
    )
    second.load(path)
    second.fit(*data, epochs=3, batch_size=10)
    np.testing.assert_equal(second.model.state_dict(), whole.model.state_dict())


def test_a_changing_float_that_passes_through_the_cached_value(data):
    class Annealing(rt.Callback):
        def __init__(self):
            self.weight = 1.0

        def on_batch_end(self, run, loss):
            self.weight *= 0.9
            run.trainer.model.scale = [1.0, 2.0, 1.0, 3.0][run.trainer.steps % 4]

        def loss(self, output, y):
            return self.weight * F.cross_entropy(output, y)

    def trained(**options):
        rt.manual_seed(0)
        model, annealing = Model(), Annealing()
        trainer = rt.Trainer(model, annealing.loss, optim.SGD(model.parameters(), lr=0.5))
        trainer.fit(*data, epochs=2, batch_size=5, callbacks=[annealing], **options)
        return model.head.weight.numpy()

    np.testing.assert_allclose(trained(), trained(cache_budget=0), atol=1e-6)
