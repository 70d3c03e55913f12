"""State that no rule names is still seen, or else the code is traced at each call."""

# The lambdas are the traced code under test, so they cannot be replaced by what they call.
# ruff: noqa: B009, B010, PLW0108, PLW0603

import builtins
import collections
import copy
import ctypes
import dataclasses
import datetime
import enum
import functools
import gc
import importlib
import json
import operator
import signal
import sqlite3
import subprocess
import sys
import textwrap
import time
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import trainrt as rt
from guard_helpers import Scaled, TraceCounter, X, assert_follows
from trainrt import nn, optim
from trainrt.frontend import compiled
from trainrt.frontend.guards import arrays
from trainrt.frontend.specialization import StaleProgramError
from trainrt.nn import functional as F
from trainrt.runtime import allocation

STEP = 0
requires_python_315 = pytest.mark.skipif(sys.version_info < (3, 15), reason="new in Python 3.15")


@dataclasses.dataclass
class Config:
    gain: float = 2.0

    def __repr__(self):
        return str(self.gain)


def get_computed_name():
    return "".join(reversed("niag"))


@pytest.mark.parametrize(
    "read",
    [
        lambda config: getattr(config, get_computed_name()),
        lambda config: vars(config)[get_computed_name()],
        lambda config: config.__dict__[get_computed_name()],
        lambda config: functools.reduce(getattr, [get_computed_name()], config),
        lambda config: next(map(operator.attrgetter(get_computed_name()), [config])),
        lambda config: object.__getattribute__(config, get_computed_name()),
        lambda config: eval("config." + get_computed_name()),
        lambda config: float(repr(config)),
        lambda config: 2 if config == Config() else 5,
        lambda config: dataclasses.astuple(config)[0],
        lambda config: next(iter(vars(copy.deepcopy(config)).values())),
        lambda config: float(json.dumps([config], default=vars)[10:13]),
    ],
)
def test_an_attribute_that_the_code_does_not_name(read):
    config = Config()
    assert_follows(lambda: read(config), lambda: setattr(config, "gain", 5.0))


def test_a_method_that_getattr_chooses():
    config = Config()

    class Losses:
        def compute_main(self):
            return config.gain

    losses = Losses()
    assert_follows(
        lambda name="main": getattr(losses, f"compute_{name}")(),
        lambda: setattr(config, "gain", 5.0),
    )


def test_a_simple_namespace_that_is_compared():
    config = types.SimpleNamespace(gain=2.0)
    default = copy.copy(config)
    assert_follows(lambda: 2 if config == default else 5, lambda: setattr(config, "gain", 5.0))


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda item: slice(item), lambda holder: holder.stop),
        (lambda item: KeyError(item), lambda holder: holder.args[0]),
        (
            lambda item: collections.defaultdict(lambda: item),
            lambda holder: holder.default_factory(),
        ),
        (lambda item: functools.cache(lambda: item), lambda holder: holder()),
        (lambda item: types.CellType(item), lambda holder: holder.cell_contents),
        (lambda item: enum.Enum("Setting", {"A": item}), lambda holder: holder.A.value),
        (lambda item: pd.Series([item]), lambda holder: holder.iloc[0]),
        pytest.param(
            lambda item: builtins.frozendict(a=item),
            lambda holder: holder["a"],
            marks=requires_python_315,
        ),
    ],
)
def test_a_list_inside_any_container(wrap, unwrap):
    gains = [2.0]
    holder = wrap(gains)
    assert_follows(lambda: unwrap(holder)[0], lambda: gains.__setitem__(0, 5.0))


def test_the_labels_of_a_data_frame():
    table = pd.DataFrame({"a": [2.0], "b": [5.0]})
    assert_follows(lambda: table["a"].iloc[0], lambda: setattr(table, "columns", ["b", "a"]))


def test_an_attribute_of_a_parameter():
    weight = nn.Parameter(np.ones(1))
    weight.gain = 2.0
    assert_follows(lambda: weight.gain, lambda: setattr(weight, "gain", 5.0))


def test_a_library_function_that_is_replaced(monkeypatch):
    assert_follows(lambda: np.sqrt(4), lambda: monkeypatch.setattr(np, "sqrt", lambda _: 5))


def test_a_layers_forward_that_is_replaced(monkeypatch):
    model = nn.Sequential(nn.Identity())
    assert model(X)[0, 0] == 1
    monkeypatch.setattr(nn.Identity, "forward", lambda self, x: 5 * x)
    assert model(X)[0, 0] == 5


@pytest.mark.parametrize("limit", [0, arrays.LARGEST_COMPARED_BYTES])
def test_a_large_read_only_array_that_an_older_view_writes(limit, monkeypatch):
    monkeypatch.setattr(arrays, "LARGEST_COMPARED_BYTES", limit)
    table = np.full(10**5, 2.0)
    older_view = table[:]
    table.flags.writeable = False
    assert_follows(lambda: table[0], lambda: older_view.fill(5))


@pytest.mark.parametrize("read", [lambda path: path.read_text(), lambda path: np.loadtxt(path)])
def test_a_file(read, tmp_path):
    path = tmp_path / "gain.txt"
    path.write_text("2")
    assert_follows(lambda: float(read(path)), lambda: path.write_text("5"))


def test_a_compiled_object():
    database = sqlite3.connect(":memory:")
    database.execute("create table settings as select 2 as gain")
    assert_follows(
        lambda: database.execute("select gain from settings").fetchone()[0],
        lambda: database.execute("update settings set gain = 5"),
    )
    database.close()


@pytest.mark.parametrize(
    "read_clock",
    [
        lambda: time.time(),
        functools.partial(time.monotonic),
        ctypes.CDLL(None).clock,
        lambda: datetime.datetime.now().timestamp(),
    ],
)
def test_code_that_reads_a_clock_runs_at_each_call(read_clock):
    traces = TraceCounter()
    model = Scaled(lambda: traces() or read_clock() > 0)
    for _ in range(5):
        model(X)
    assert len(traces) == 5


def test_state_that_another_thread_reads():
    config = Config()
    with ThreadPoolExecutor(1) as pool:
        assert_follows(
            lambda: pool.submit(lambda: config.gain).result(),
            lambda: setattr(config, "gain", 5.0),
        )


def test_hidden_state_is_found_by_the_second_trace():
    model = Scaled(lambda: sys.getallocatedblocks())  # which guards take to be pure
    first = model(X)[0, 0]
    retained = [object() for _ in range(10**5)]
    assert model(X)[0, 0] > first + len(retained) / 2


class Base(nn.Module):
    count = 0


class AdvancesThroughSuper(Base):
    def forward(self, x):
        Base.count += 1
        return x * super().count


class AdvancesBySetattr(Base):
    def forward(self, x):
        setattr(self, "count", getattr(self, "count") + 1)
        return x * self.count


class AdvancesGlobal(Base):
    def forward(self, x):
        global STEP
        previous = STEP
        STEP += 1 if self.training else 2
        return x * (previous + 1)


@pytest.mark.parametrize("kind", [AdvancesThroughSuper, AdvancesBySetattr, AdvancesGlobal])
def test_a_counter_advances_once_for_each_call(kind, monkeypatch, compilations):
    monkeypatch.setattr(Base, "count", 0)
    monkeypatch.setitem(globals(), "STEP", 0)
    model = kind()
    assert [model(X)[0, 0] for _ in range(50)] == list(range(1, 51))
    assert len(compilations) == 1


class InitializesOnce(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.is_initialized, self.calls, self.shapes = False, 0, []
        self.register_buffer("mean", rt.zeros(3))

    def forward(self, x):
        if not self.is_initialized:
            self.mean.copy_(x.mean(0))
            self.is_initialized = True
            self.shapes.append(x.ndim)
        self.calls += 1
        return super().forward(x - self.mean)


def get_python_state(model):
    return model.is_initialized, model.calls, list(model.shapes)


@pytest.mark.parametrize("step_count", [0, 1, 8])
@pytest.mark.parametrize("method", ["explain", "gradients", "profile"])
def test_inspection_changes_no_python_state(method, step_count):
    model = InitializesOnce()
    trainer = rt.Trainer(model, F.mse_loss, optim.SGD(model.parameters()))
    for _ in range(step_count):
        trainer.step(X, X)
    expected = get_python_state(model)
    getattr(trainer, method)(X, X)
    assert get_python_state(model) == expected
    trainer.step(X, X)
    assert get_python_state(model) == (True, step_count + 1, [2])
    np.testing.assert_array_equal(model.mean.numpy(), 1)


@pytest.mark.parametrize("step_count", [0, 1, 8])
@pytest.mark.parametrize("bad_target", [X * np.nan, np.ones((2, 5))])
def test_a_failed_step_changes_no_python_state(bad_target, step_count):
    model = InitializesOnce()
    trainer = rt.Trainer(model, F.mse_loss, optim.SGD(model.parameters()))
    for _ in range(step_count):
        trainer.step(X, X)
    expected = get_python_state(model)
    with pytest.raises((FloatingPointError, ValueError)):
        trainer.step(X, bad_target)
    assert get_python_state(model) == expected


def test_inspection_rejects_an_iterator_that_it_could_not_restore():
    gains, model = iter([1, 2]), nn.Linear(3, 3)
    trainer = rt.Trainer(model, lambda y, _: y.sum() * next(gains), optim.SGD(model.parameters()))
    with pytest.raises(RuntimeError, match="iterator 'gains'"):
        trainer.explain(X)
    assert list(gains) == [1, 2]


@pytest.mark.counts_traces
def test_a_size_that_forward_stores_becomes_an_integer():
    traces = TraceCounter()

    class StoresShape(nn.Module):
        def forward(self, x):
            self.shape, self.row_count = x.shape, x.shape[0]
            return traces() or x + 1

    model = StoresShape()
    for _ in range(10):
        model(X)
    assert (model.shape, model.row_count, type(model.row_count)) == ((2, 3), 2, int)
    assert len(traces) == 3


def test_a_trace_at_each_call_is_reported_once_with_its_cause():
    history = []
    model = Scaled(lambda: history.append(None) or 2)
    with pytest.warns(RuntimeWarning, match="traced this code at each .*'history'") as caught:
        [model(X) for _ in range(150)]
    assert len(caught) == 1
    assert len(history) == 150


@pytest.mark.counts_traces
def test_code_whose_state_settles_stops_being_traced():
    traces, gains = TraceCounter(), np.zeros(1)
    model = Scaled(lambda: traces() or gains[0])
    for gain in [*range(40), *[40] * 40]:
        gains[0] = gain
        assert model(X)[0, 0] == gain
    count = len(traces)
    model(X)
    assert len(traces) == count


def test_the_checking_mode_finds_a_stale_program(monkeypatch):
    monkeypatch.setattr(compiled, "checks_guards", True)
    model = Scaled(lambda: sys.getrecursionlimit())
    model(X)
    model(X)
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + 1)
    try:
        with pytest.raises(StaleProgramError, match="constants"):
            model(X)
    finally:
        sys.setrecursionlimit(limit)


def test_many_sizes_that_len_fixes_compile_once_each(compilations):
    run = rt.compile(lambda x: x.sum() / len(x))
    for row_count in [*range(2, 50)] * 2:
        assert run(np.ones(row_count)) == 1
    assert len(compilations) == 48


def test_a_function_does_not_keep_a_dropped_models_weights():
    model = nn.Linear(3, 3)
    F.linear(X, model.weight)
    storage = weakref.ref(model.weight.storage)
    del model
    for evict_entries in allocation.eviction_callbacks:
        evict_entries()
    gc.collect()
    assert storage() is None


@pytest.mark.parametrize(
    "import_line",
    ["", pytest.param("lazy import schedule, random", marks=requires_python_315)],
)
def test_modules_that_a_trace_imports(import_line, tmp_path):
    (tmp_path / "schedule.py").write_text(
        "step = 0\ndef advance():\n    global step\n    step += 1\n    return step\n"
    )
    script = f"""
        {import_line}
        import numpy as np, trainrt as rt

        def scale(x):
            {"" if import_line else "import schedule"}
            return x * schedule.advance()

        def perturb(x):
            {"" if import_line else "import random"}
            return x * random.random()

        run, x = rt.compile(scale), np.ones(1)
        assert [run(x).item() for _ in range(8)] == list(range(1, 9))
        run = rt.compile(perturb)
        try:
            assert run(x) != run(x)
        except RuntimeError as error:
            assert "random numbers" in str(error)
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], cwd=tmp_path, check=True)


def test_a_persistent_namespace_of_exec():
    namespace = {"gain": 2.0}
    assert_follows(lambda: eval("gain", namespace), lambda: namespace.update(gain=5.0))


def test_a_float64_input_that_a_cast_would_round():
    run = rt.compile(lambda x: x.long())
    assert run(np.float32([2.0**24])).item() == 2**24
    with pytest.raises(OverflowError):
        run(np.array([2.0**24 + 1]))


def test_a_dry_run_keeps_what_a_signal_handler_did(monkeypatch):
    def handle_signal(number, frame):
        global STEP
        STEP += 1

    def compute_loss(output, _):
        signal.raise_signal(signal.SIGUSR1)
        return output.sum()

    monkeypatch.setitem(globals(), "STEP", 0)
    model, previous = nn.Linear(3, 3), signal.signal(signal.SIGUSR1, handle_signal)
    try:
        rt.Trainer(model, compute_loss, optim.SGD(model.parameters())).explain(X)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert STEP == 1


@pytest.mark.parametrize(
    "get_module", [importlib.import_module, __import__, sys.modules.__getitem__]
)
def test_a_module_that_is_found_by_its_name(get_module, monkeypatch):
    module = types.ModuleType("computed_settings")
    module.gain = 2.0
    monkeypatch.setitem(sys.modules, module.__name__, module)
    assert_follows(
        lambda: get_module("computed_settings").gain, lambda: setattr(module, "gain", 5.0)
    )


def test_a_name_that_was_added_to_builtins(monkeypatch):
    monkeypatch.setattr(builtins, "added_gain", 2.0, raising=False)
    assert_follows(lambda: added_gain, lambda: setattr(builtins, "added_gain", 5.0))  # noqa: F821


def test_a_row_of_a_structured_array():
    table = np.full(1, 2, [("gain", "f")])
    assert_follows(lambda row=table[0]: row["gain"], lambda: table["gain"].fill(5))


def test_an_attribute_that_a_parameter_gets_later():
    weight = nn.Parameter(np.ones(1))
    assert_follows(lambda: getattr(weight, "gain", 2), lambda: setattr(weight, "gain", 5))


def test_the_default_of_a_function_that_is_only_inspected():
    def scale(gain=2):
        return gain

    assert_follows(lambda: scale.__defaults__[0], lambda: setattr(scale, "__defaults__", (5,)))
