"""After any change to what traced code reads, the next call sees it."""

# The lambdas are the traced code under test, so they cannot be replaced by what they call.
# Their defaults, and a global, are state that they reach.
# ruff: noqa: B008, PLW0108, PLW0603

import argparse
import array
import collections
import dataclasses
import functools
import itertools
import operator
import types
import weakref

import numpy as np
import pandas as pd
import pytest
import torch

import trainrt as rt
from guard_helpers import Scaled, TraceCounter, X, assert_follows
from oracle import normal
from trainrt import nn, optim
from trainrt.nn import functional as F

GAIN = 2.0


@dataclasses.dataclass
class Config:
    gain: float = 2.0

    @property
    def indirect(self):
        return self.gain

    def __call__(self):
        return self.gain

    def __rmul__(self, other):
        return other * self.gain

    def __mod__(self, other):
        return self.gain % other

    def __str__(self):
        return str(self.gain)


@dataclasses.dataclass(slots=True)
class SlottedConfig:
    gain: float = 2.0


class Defaults:
    gain = 2.0


class AttributeDict(dict):
    __getattr__ = dict.__getitem__
    __setattr__ = dict.__setitem__


def by_pattern(config):
    match config:
        case Config(gain=found):
            return found


@pytest.mark.parametrize(
    "make",
    [
        Config,
        SlottedConfig,
        Defaults,
        lambda: type("Class", (), {"gain": 2.0}),
        lambda: type("Subclass", (Defaults,), {}),
        lambda: types.SimpleNamespace(gain=2.0),
        lambda: argparse.Namespace(gain=2.0),
        lambda: AttributeDict(gain=2.0),
        lambda: types.ModuleType("settings"),
        nn.Module,
        lambda: lambda: None,
    ],
)
@pytest.mark.parametrize("by_name", [False, True])
def test_attribute(make, by_name):
    holder, name = make(), "gain"
    if not hasattr(holder, name):
        holder.gain = 2.0
    read = (lambda: getattr(holder, name)) if by_name else (lambda: holder.gain)
    assert_follows(read, lambda: setattr(holder, name, 5.0))


@pytest.mark.parametrize(
    "reader",
    [
        lambda config: config,
        lambda config: config.__call__,
        lambda config: lambda: config.indirect,
        lambda config: lambda: 1 * config,
        lambda config: functools.partial(lambda c: c.gain, config),
        lambda config: lambda c=config: c.gain,
        lambda config: rt.no_grad()(lambda: config.gain),
        lambda config: rt.compile(lambda: config.gain),
        lambda config: lambda: sum(c.gain for c in [config]),
        lambda config: lambda r=weakref.ref(config): r().gain,
        lambda config: lambda a=np.array([config]): a[0].gain,
        lambda config: lambda get=operator.attrgetter("gain"): get(config),
        lambda config: lambda view=types.MappingProxyType({0: config}): view[0].gain,
        lambda config: lambda view={0: config}.values(): sum(c.gain for c in view),
        lambda config: lambda keys={lambda: config.gain: 0}: sum(key() for key in keys),
        lambda config: lambda f=np.vectorize(lambda x: x * config.gain): f(1),
        lambda config: functools.partial(by_pattern, config),
        lambda config: lambda proxy=weakref.proxy(config): proxy.gain,
        lambda config: lambda: config % 7,
        lambda config: lambda: float(f"{config}"),
        lambda config: lambda: float("{0.gain}".format(config)),  # noqa: UP030, UP032
        lambda config: lambda text="{c[0].gain:.1f}": float(text.format(c=[config])),
        lambda config: lambda fill="{.gain}".format: float(fill(config)),
    ],
)
def test_ways_to_reach_an_object(reader):
    config = Config()
    assert_follows(reader(config), lambda: setattr(config, "gain", 5.0))


@pytest.mark.parametrize(
    "make",
    [
        list,
        collections.deque,
        collections.UserList,
        np.array,
        lambda items: np.array(items * 4)[::2],
        lambda items: np.array(items, object),
        lambda items: dict(enumerate(items)),
        lambda items: collections.UserDict(enumerate(items)),
        torch.tensor,
        lambda items: torch.tensor(items, dtype=torch.bfloat16),
        lambda items: array.array("d", items),
        lambda items: collections.ChainMap(dict(enumerate(items))),
        pd.Series,
    ],
)
def test_item(make):
    container = make([2.0])
    assert_follows(lambda: float(container[0]), lambda: container.__setitem__(0, 5.0))


def test_array_that_is_reshaped_in_place():
    table = np.zeros((2, 5))
    assert_follows(lambda: len(table), lambda: table.resize((5, 2), refcheck=False))


def test_read_only_view_of_an_array_that_changes():
    base = np.full(3, 2.0)
    view = np.broadcast_to(base, (2, 3))
    assert_follows(lambda: view, lambda: base.fill(5))


@pytest.mark.parametrize(("size", "locks_again"), [(3, False), (3, True), (10**5, False)])
def test_read_only_array_that_is_unlocked(size, locks_again):
    table = np.full(size, 2.0)
    table.flags.writeable = False

    def change():
        table.flags.writeable = True
        table[0] = 5
        table.flags.writeable = not locks_again

    assert_follows(lambda view=table[:]: view[0], change)


def test_global(monkeypatch):
    assert_follows(lambda: GAIN, lambda: monkeypatch.setitem(globals(), "GAIN", 5.0))


def test_global_read_by_a_helper_object(monkeypatch):
    class Helper:
        def __init__(self):
            self.value = GAIN

    assert_follows(lambda: Helper().value, lambda: monkeypatch.setitem(globals(), "GAIN", 5.0))


def test_global_read_by_a_layer_that_is_made_in_forward(monkeypatch):
    class Gain(nn.Module):
        def __init__(self):
            self.value = GAIN

        def forward(self):
            return self.value

    assert_follows(lambda: Gain()(), lambda: monkeypatch.setitem(globals(), "GAIN", 5.0))


def test_global_read_by_name(monkeypatch):
    assert_follows(lambda: globals()["GAIN"], lambda: monkeypatch.setitem(globals(), "GAIN", 5.0))


def test_closure_variable():
    gain = 2.0

    def change():
        nonlocal gain
        gain = 5.0

    assert_follows(lambda: gain, change)


def test_attribute_that_appears_later():
    config = types.SimpleNamespace()
    assert_follows(lambda: getattr(config, "gain", 2.0), lambda: setattr(config, "gain", 5.0))


@pytest.mark.parametrize(
    "make", [Defaults, lambda: type("Class", (), {}), lambda: types.ModuleType("m"), nn.Module]
)
def test_attribute_that_takes_anothers_place(make):
    holder = make()
    holder.other = None

    def change():
        del holder.other
        holder.gain = 5.0

    assert_follows(lambda: getattr(holder, "gain", 2.0), change)


@pytest.mark.parametrize("name", ["__code__", "__defaults__", "__kwdefaults__"])
def test_function_that_is_redefined(name):
    def read(a=0.0, *, b=0.0):
        return a + b + 2.0

    def other(a=3.0, *, b=3.0):
        return a + b + 5.0

    assert_follows(read, lambda: setattr(read, name, getattr(other, name)))


@pytest.mark.parametrize("base", [object, nn.Module])
@pytest.mark.parametrize("members", [{}, {"__slots__": ()}])
def test_object_that_changes_class(base, members):
    old, new = (type("Settings", (base,), {"gain": gain, **members}) for gain in (2.0, 5.0))
    holder = old()
    assert_follows(lambda: holder.gain, lambda: setattr(holder, "__class__", new))


def test_class_that_changes_bases():
    kind, base = type("Subclass", (Defaults,), {}), type("Base", (), {"gain": 5.0})
    assert_follows(lambda: kind.gain, lambda: setattr(kind, "__bases__", (base,)))


def test_object_that_is_given_a_new_dict():
    config = Config()
    assert_follows(lambda: config.gain, lambda: setattr(config, "__dict__", {"gain": 5.0}))


def test_object_passed_as_an_argument():
    config, run = Config(), rt.compile(lambda x, config: x * config.gain)
    assert run(X, config)[0, 0] == 2
    config.gain = 5.0
    assert run(X, config)[0, 0] == 5


def test_counter_that_forward_moves_and_uses(compilations):
    class WarmUp(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x * min(self.calls, 3)

    model = WarmUp()
    assert [model(X)[0, 0] for _ in range(5)] == [1, 2, 3, 3, 3]
    assert len(compilations) == 1


def advance(container, key):
    container[key] += 1
    return float(container[key])


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (lambda: {"calls": 0}, lambda state: advance(state, "calls")),
        (lambda: {"nested": [0]}, lambda state: advance(state["nested"], 0)),
        (collections.Counter, lambda state: advance(state, "calls")),
        (lambda: np.zeros(1), lambda state: advance(state, 0)),
        (list, lambda state: state.append(None) or len(state)),
        (set, lambda state: state.add(len(state)) or len(state)),
        (lambda: collections.deque([1, 2, 3, 4]), lambda state: state.popleft()),
        (lambda: itertools.count(1), lambda state: next(state)),
        (lambda: iter([1, 2, 3, 4]), lambda state: sum(itertools.islice(state, 1))),
        (lambda: (n + 1 for n in range(4)), lambda state: next(state)),
    ],
)
def test_state_that_forward_moves_in_place(make, read, compilations):
    state = make()
    model = Scaled(lambda: read(state))
    assert [model(X)[0, 0] for _ in range(4)] == [1, 2, 3, 4]
    assert len(compilations) == 1


@pytest.mark.counts_traces
def test_a_cache_that_forward_fills_is_not_traced_for_ever():
    cache, traces = {}, TraceCounter()
    model = Scaled(lambda: traces() or cache.setdefault("gain", 2.0))
    assert [model(X)[0, 0] for _ in range(8)] == [2] * 8
    assert len(traces) == 3


def test_a_log_that_forward_appends_to_gets_one_entry_for_each_call():
    log = []
    model = Scaled(lambda: log.append("called") or 2.0)
    assert [model(X)[0, 0] for _ in range(40)] == [2] * 40
    assert len(log) == 40


@pytest.mark.counts_traces
def test_a_counter_that_forward_only_advances_counts_calls_without_traces():
    traces = TraceCounter()

    class Counted(nn.Module):
        calls = 0

        def forward(self, x):
            traces()
            self.calls += 1
            return x + 1

    model = Counted()
    for _ in range(40):
        model(X)
    assert model.calls == 40
    assert len(traces) <= 5


def test_modes_submodules_and_methods(monkeypatch):
    class Switch(nn.Module):
        def forward(self, x):
            return x + 1 if self.training else x - 1

    model = nn.Sequential(Switch(), nn.Identity())
    assert model(X)[0, 0] == 2
    assert model.eval()(X)[0, 0] == 0
    assert model.train()(X)[0, 0] == 2
    model[1] = Switch()
    assert model(X)[0, 0] == 3
    assert model.append(Switch())(X)[0, 0] == 4
    monkeypatch.setattr(Switch, "forward", lambda self, x: 2 * x)
    assert model(X)[0, 0] == 8


def test_a_cells_nonlinearity():
    cell, peer = nn.RNNCell(3, 4), torch.nn.RNNCell(3, 4)
    cell.load_state_dict(peer.state_dict())
    for cell.nonlinearity in "tanh", "relu":
        peer.nonlinearity = cell.nonlinearity
        np.testing.assert_allclose(cell(X), peer(torch.tensor(X)).detach(), atol=1e-6)


def test_frozen_packed_weights(rng, threads, kernels):
    frozen, head = nn.Linear(48, 64, bias=False), nn.Linear(64, 1)
    x, y = normal(rng, 9, 48), normal(rng, 9, 64)
    infer = rt.compile(frozen, kernels=kernels)
    watcher = rt.Trainer(
        frozen, lambda h, _: (head(h).sum(), h), optim.SGD(head.parameters(), 0), kernels=kernels
    )
    other = rt.Trainer(frozen, F.mse_loss, optim.SGD(frozen.parameters(), lr=1.0), kernels=kernels)
    for change in (
        lambda: None,
        lambda: frozen.weight.copy_(normal(rng, 64, 48)),
        lambda: frozen.weight.data.mul_(2),
        lambda: frozen.weight.__setitem__(0, 1.0),
        lambda: frozen.load_state_dict({"weight": normal(rng, 64, 48)}),
        lambda: other.step(x, y),
        lambda: setattr(frozen, "weight", nn.Parameter(normal(rng, 64, 48))),
    ):
        change()
        expected = x.astype(np.float64) @ frozen.weight.numpy().T
        np.testing.assert_allclose(infer(x), expected, atol=1e-4)
        np.testing.assert_allclose(watcher.step(x)[1], expected, atol=1e-4)


def test_thread_count(rng):
    model, x = nn.Linear(256, 256), normal(rng, 256, 256)
    trainer = rt.Trainer(model, F.mse_loss, optim.SGD(model.parameters(), lr=0.1))
    for count in 1, 3, 2, 1:
        rt.set_num_threads(count)
        assert trainer.explain(x, x).threads == count


def test_a_buffer_filled_in_forward_is_drawn_anew():
    noise = nn.Buffer(np.zeros(3))
    model = Scaled(lambda: noise.normal_())
    first, second = model(X), model(X)
    assert (first != second).all()
    np.testing.assert_array_equal(noise.numpy(), second[0])


def test_a_kept_tensor_is_refused():
    class Keeps(nn.Module):
        def forward(self, x):
            self.last = x
            return x

    model, kept = Keeps(), []
    with pytest.raises(RuntimeError, match=r"kept in 'last'.*register_buffer"):
        model(X)
    assert not hasattr(model, "last")
    with pytest.raises(RuntimeError, match="kept in 'kept'"):
        rt.compile(lambda x: kept.append(x))(X)
    assert not kept

    def leak(x):
        raise KeyError(x)

    with pytest.raises(KeyError) as leaked:
        rt.compile(leak)(X)
    with pytest.raises(RuntimeError, match="after its trace had ended"):
        leaked.value.args[0] + 1

    def keep(x):
        global KEPT
        KEPT = x

    with pytest.raises(RuntimeError, match="kept in 'KEPT'"):
        rt.compile(keep)(X)


@pytest.mark.parametrize("make", [lambda: Scaled(lambda: 2.0), lambda: nn.Sequential(nn.Tanh())])
@pytest.mark.counts_traces
def test_what_a_model_merely_holds_is_not_compared(make, compilations):
    model = make()
    model.vocabulary, model.corpus, model.log = list(range(1000)), np.zeros(1000), {}
    traces = TraceCounter()
    run = rt.compile(lambda x: traces() or model(x))
    run(X)
    model.log["loss"] = model.vocabulary[0] = model.corpus[0] = 1
    run(X)
    assert len(traces) == 2
    assert len(compilations) == 1


def test_results_are_never_overwritten():
    run = rt.compile(lambda x: (x, x + 1))
    x = X.copy()
    first = run(x)
    x += 5
    run(x)
    np.testing.assert_array_equal(first, [X, X + 1])
