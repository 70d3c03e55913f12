"""A number that changes at every step gives the right result, and is not traced at every step."""

import concurrent.futures
import io
import json
import math
import statistics
import types

import numpy as np
import pytest
import torch

import trainrt as rt
from guard_helpers import TraceCounter
from oracle import normal
from trainrt import nn, optim
from trainrt.nn import functional as F

X = np.ones((2, 3), np.float32)
GAIN = 2.0


def test_annealed_loss_weight_compiles_once(compilations):
    class Annealed:
        weight = 1.0

        def __call__(self, output, extra):
            return self.weight * output.sum() + extra

    model, loss = nn.Linear(3, 1), Annealed()
    trainer = rt.Trainer(model, loss, optim.SGD(model.parameters(), lr=0.0))
    total = model(X).sum()
    compilations.clear()
    for weight in [*np.linspace(0, 1, 41), 0.5, 1.0, 0.0]:
        loss.weight = weight
        assert trainer.step(X, float(weight)) == pytest.approx(weight * total + weight, abs=1e-6)
    assert len(compilations) == 1


def closure_variable():
    def write(value):
        nonlocal gain
        gain = value

    gain = 2.0
    return lambda: gain, write


def attribute_of(holder):
    return lambda: holder.gain, lambda value: setattr(holder, "gain", value)


def item_of(holder):
    return lambda: holder["gain"], lambda value: holder.update(gain=value)


@pytest.mark.parametrize(
    "variable",
    [
        closure_variable,
        lambda: attribute_of(types.SimpleNamespace()),
        lambda: attribute_of(type("Class", (), {})),
        lambda: attribute_of(nn.Module()),
        lambda: item_of({}),
        lambda: (lambda: GAIN, lambda value: globals().update(GAIN=value)),
    ],
)
@pytest.mark.parametrize(
    ("use", "is_followed"),
    [
        (lambda x, w: w * x + x / w - w, True),
        (lambda x, w: (1 - w) ** 2 * x + abs(-w) * w, True),
        (lambda x, w: x * min(w, 1.5), True),
        (lambda x, w: x + 1 if w > 1.2 else x * w, True),
        (lambda x, w: x * w if isinstance(w, float) and w else x, True),
        (lambda x, w: x * math.exp(w), True),
        (lambda x, w: (x * x + 1) ** (w + 0.01) * np.clip(w, 0.5, 1.5), True),
        (lambda x, w: x * np.exp(w) + np.float32(2) * w, True),
        (lambda x, w: x * (w * np.ones(3)) * int(3 * w), False),
        (lambda x, w: x * float(f"{w:.1f}") + round(w), False),
        (lambda x, w: x * statistics.fmean([w, 1]) * len(json.dumps(w)), False),
    ],
)
@pytest.mark.counts_traces
def test_a_float_that_changes_at_every_step(variable, use, is_followed, monkeypatch):
    monkeypatch.setitem(globals(), "GAIN", GAIN)
    (read, write), traces, model = variable(), TraceCounter(), nn.Linear(3, 3)

    def loss(output, _):
        traces()
        return use(output, read()).sum()

    trainer, output = rt.Trainer(model, loss, optim.SGD(model.parameters(), lr=0.0)), model(X)
    values = np.linspace(0.25, 2, 15).tolist()
    for value in values:
        write(value)
        assert trainer.step(X) == pytest.approx(use(output, value).sum(), rel=1e-5, abs=1e-5)
        assert read() is value
    assert len(traces) <= 8 if is_followed else len(traces) >= len(values)


def test_a_layers_setting_that_changes_at_every_step(rng):
    model, x = nn.Sequential(nn.Linear(3, 3), nn.LeakyReLU(), nn.LayerNorm(3)), normal(rng, 5, 3)
    trainer = rt.Trainer(model, lambda y, _: (y.sum(), y), optim.SGD(model.parameters(), lr=0.0))
    for step in range(12):
        model[1].negative_slope = step / 10
        model[2].eps = 0.1 + step // 3
        np.testing.assert_allclose(trainer.step(x)[1], model(x), atol=1e-6)


def counted_trainer(use):
    """A trainer whose loss is `use(output, y)`, the model's output, and a dot for each trace."""
    traces, model = io.StringIO(), nn.Linear(3, 3)

    def loss(output, y):
        traces.write(".")
        return use(output, y).sum()

    return rt.Trainer(model, loss, optim.SGD(model.parameters(), lr=0.0)), model(X), traces


@pytest.mark.parametrize("is_passed", [False, True])
@pytest.mark.parametrize("kind", [int, float, np.float32, np.int64])
@pytest.mark.parametrize(
    ("use", "is_followed"),
    [
        (lambda x, n: x * n + n, True),
        (lambda x, n: x * min(1.0, n / 20) + 0.5**n, True),
        (lambda x, n: x * (n // 3) if n % 2 else x - n, True),
        (lambda x, n: x * ((x > 0) + n > 8), True),
        (lambda x, n: x * [1, 2, 3][int(n) % 3] * n, False),
        (lambda x, n: x * len(range(int(n))) + x.shape[0] * n, False),
    ],
)
@pytest.mark.counts_traces
def test_a_step_counter(is_passed, kind, use, is_followed):
    state = types.SimpleNamespace(step=0)
    trainer, output, traces = counted_trainer(lambda x, y: use(x, y["n"] if y else state.step))
    for step in map(kind, range(40)):
        if not is_passed:
            state.step = step
        loss = trainer.step(X, {"n": step} if is_passed else None)
        assert loss == pytest.approx(use(output, step).sum(), rel=1e-5, abs=1e-5)
        assert type(state.step) in (int, kind)
    assert traces.tell() <= 8 or not is_followed


def test_an_integer_that_indexes_or_sets_a_shape():
    def use(x, n):
        return x[:, n % 3] * n + x[:, : 1 + n % 2].sum() + x.sum(n % 2)[0]

    trainer, output, _ = counted_trainer(use)
    for step in range(20):
        assert trainer.step(X, step) == pytest.approx(use(output, step).sum(), rel=1e-5, abs=1e-5)


def test_a_number_that_changes_its_type_or_is_special():
    trainer, output, _ = counted_trainer(lambda x, n: x * (x / n > 0) + 2**n)
    for n in 1, 2, 3, 4, -1, 5, 0.5, 1.5, 2.5, 0.0, -0.0, True, 6:
        with np.errstate(divide="ignore"):
            expected = (output * (output / n > 0) + 2**n).sum()
        assert trainer.step(X, n) == pytest.approx(expected, rel=1e-5)
    with pytest.raises(FloatingPointError):
        trainer.step(X, math.nan)


def test_changing_arguments_train_as_in_pytorch(rng):
    class Noisy(nn.Linear):
        def forward(self, x, level):
            return super().forward(x * (1 - level))

    def loss(output, y):
        return (output - y[0]).square().mean() * min(1, y[1] / 8)

    model, peer, x = Noisy(3, 3), torch.nn.Linear(3, 3).double(), normal(rng, 5, 3)
    model.load_state_dict(peer.state_dict())
    trainer = rt.Trainer(model, loss, optim.SGD(model.parameters(), 0.1), accumulate=2)
    optimizer, exact = torch.optim.SGD(peer.parameters(), 0.1), torch.tensor(x).double()
    for step in range(24):
        trainer.step((x, step / 30), (x, step))
        (loss(peer(exact * (1 - step / 30)), (exact, step)) / 2).backward()
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
    np.testing.assert_allclose(model.weight.numpy(), peer.weight.detach(), atol=1e-5)


def test_a_changing_number_returned_as_aux():
    model = nn.Linear(3, 3)
    trainer = rt.Trainer(
        model, lambda x, w: (x.sum() * w, {"w": 2 * w}), optim.SGD(model.parameters(), lr=0.0)
    )
    for step in range(8):
        returned = trainer.step(X, step / 4)[1]["w"]
        assert (type(returned), returned) == (float, step / 2)


def test_each_thread_gets_the_number_that_it_passed():
    trainer, output, _ = counted_trainer(lambda x, w: x * w)
    scaled = rt.compile(lambda x, w: x * w)

    def work(w):
        return trainer.step(X, w), scaled(X, w % 3)[0, 0]

    weights = np.arange(400.0)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        losses, products = zip(*pool.map(work, weights.tolist()), strict=True)
    np.testing.assert_allclose(losses, weights * output.sum(), rtol=1e-4)
    np.testing.assert_array_equal(products, weights % 3)


@pytest.mark.counts_traces
def test_a_frozen_layer_and_a_dropout_rate_do_not_fix_a_number():
    traces = io.StringIO()

    class Model(nn.Sequential):
        def forward(self, x, rate):
            traces.write(".")
            return F.dropout(rt.ones(4000), rate) + 0 * super().forward(x).sum()

    model = Model(nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 3))
    trainer = rt.Trainer(model, lambda y, _: (y.sum(), y), optim.SGD(model.parameters(), lr=0.0))
    for rate in np.linspace(0.1, 0.9, 12):
        kept = trainer.step((X, rate))[1]
        assert (kept == 0).mean() == pytest.approx(rate, abs=0.04)
        assert kept.max() == pytest.approx(1 / (1 - rate))
    assert traces.tell() == 6


@pytest.mark.parametrize(
    "use",
    [
        lambda x, w: x * (w if type(w) is float else 0.0),
        lambda x, w: x * w * (type(w) is float),
        lambda x, w: x * {float: w}.get(type(w), 0.0),
        lambda x, w: x * next(v for k, v in zip(map(type, [w]), [w], strict=True) if k is float),
        lambda x, w: x * (w if w.__class__ is float else 0.0),
        lambda x, w: x * math.copysign(1, w) * (w + 1),
        lambda x, w: x * round(w, 1) * divmod(w, 0.7)[1] * math.floor(w) * int(w),
        lambda x, w: x * {0.0: 3}.get(w, w),
        lambda x, w: x * w.real * w.is_integer(),
    ],
)
def test_code_that_could_tell_a_proxy_from_a_number(use):
    trainer, output, _ = counted_trainer(use)
    for weight in 1.0, 2.0, 0.0, -0.0, 3.0, 0.0, 1.5, 4.0, -2.25:
        assert trainer.step(X, weight) == pytest.approx(use(output, weight).sum(), abs=1e-5)


@pytest.mark.counts_traces
def test_a_long_chain_of_arithmetic_that_reuses_each_result():
    def use(x, rate):
        for _ in range(3000):
            rate = rate - 1e-4 * rate
        return x * rate

    trainer, output, traces = counted_trainer(use)
    for rate in np.linspace(1, 2, 10).tolist():
        assert trainer.step(X, rate) == pytest.approx(use(output, rate).sum(), rel=1e-5)
    assert traces.tell() == 6


def test_a_pullback_keeps_the_number_of_its_own_call():
    def scale(x, gain):
        return x * gain

    pullbacks = [rt.vjp(scale, X, float(gain), wrt=0)[1] for gain in range(8)]
    assert [pullback(X)[0][0, 0] for pullback in pullbacks] == list(range(8))


@pytest.mark.counts_traces
def test_row_counts_that_forward_stores_and_sums():
    traces = TraceCounter()

    class CountsRows(nn.Module):
        total = 0

        def forward(self, x):
            self.row_count = x.shape[0]
            self.total += len(x)
            return traces() or x.view(self.row_count, -1).sum()

    model = CountsRows()
    for row_count in [2, 3, 4] * 20:
        assert model(np.ones((row_count, 2))) == 2 * row_count
        assert model.row_count == row_count
    assert model.total == 180
    assert len(traces) <= 12
