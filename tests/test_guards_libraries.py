"""Guards for traced code that calls into libraries and other packages, or draws random numbers."""

# The lambdas are the traced code under test, so they cannot be replaced by what they call.
# Their defaults are state that they reach.

import collections
import concurrent.futures
import contextvars
import cProfile
import ctypes
import functools
import importlib
import logging
import multiprocessing
import os
import sys
import threading
import types
import warnings
import weakref

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

import trainrt as rt
from guard_helpers import Scaled, TraceCounter, X, assert_follows
from trainrt import nn, optim
from trainrt.nn import functional as F


def relabel(series):
    series.index = series.index[::-1]


def teacher():
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(layer.weight, 2)
    return layer


def scheduler():
    return optim.lr_scheduler.ExponentialLR(optim.SGD(nn.Linear(1, 1).parameters(), 2.0), 2.5)


def linear_trainer():
    model = nn.Linear(3, 3)
    return rt.Trainer(model, F.mse_loss, optim.SGD(model.parameters(), 0.1))


@pytest.mark.parametrize(
    ("make", "read", "change"),
    [
        (threading.Event, lambda e: 5 if e.is_set() else 2, lambda e: e.set()),
        (lambda: contextvars.ContextVar("gain"), lambda v: v.get(2), lambda v: v.set(5)),
        (lambda: ctypes.c_double(2), lambda v: v.value, lambda v: v.__init__(5)),
        (
            lambda: multiprocessing.Value("i", 2),
            lambda v: v.value,
            lambda v: v.get_obj().__init__(5),
        ),
        (
            lambda: collections.OrderedDict(a=2, b=5),
            lambda d: next(iter(d.values())),
            lambda d: d.move_to_end("a"),
        ),
        (lambda: np.ma.array([2, 8], mask=[0, 1]), lambda a: a.mean(), lambda a: a.mask.fill(0)),
        (lambda: pd.Series([2, 5], ["a", "b"]), lambda s: s["a"], relabel),
        (lambda: scipy.sparse.csr_array([[2]]), lambda a: a.toarray(), lambda a: a.data.fill(5)),
        (teacher, lambda t: t(torch.ones(1)).item(), lambda t: t.weight.data.fill_(5)),
        (scheduler, lambda s: s.get_last_lr()[0], lambda s: s.step()),
        (linear_trainer, lambda t: 2 + 3 * t.steps, lambda t: t.step(X, X)),
        (
            lambda: nn.Linear(1, 1),
            lambda m: 2 if m.weight.requires_grad else 5,
            lambda m: m.requires_grad_(False),
        ),
    ],
)
@pytest.mark.counts_traces
def test_state_behind_a_librarys_methods(make, read, change):
    item, traces = make(), TraceCounter()
    model = Scaled(lambda: traces() or read(item))
    assert [model(X)[0, 0] for _ in range(4)] == [2] * 4
    assert len(traces) <= 2
    change(item)
    assert model(X)[0, 0] == 5


@pytest.mark.counts_traces
def test_a_logger_is_only_written_to(caplog):
    logger, traces = logging.getLogger(__name__), TraceCounter()
    config, name = types.SimpleNamespace(gain=2.0), "gain"
    model = Scaled(lambda: traces() or logger.warning("traced") or getattr(config, name))
    for _ in range(3):
        model(X)
        logger.warning("called")
    assert len(traces) == 2


PACKAGE = """
from . import settings

class Counter:
    calls = 0

    def advance(self):
        self.calls += 1
        return self.calls

class Helper:
    def __init__(self):
        self.value = settings.GAIN

def read(rarely=False):
    from .settings import GAIN

    return unused() if rarely else GAIN

def unused():
    return settings.TABLE[0]

def draw():
    import random

    return random.random()
"""


@pytest.fixture(params=["project", "site-packages"])
def package_name(request, tmp_path, monkeypatch):
    """Of a package that can be imported. Its name is also one of the standard library's."""
    folder = tmp_path / request.param / "turtle"
    folder.mkdir(parents=True)
    (folder / "__init__.py").write_text(PACKAGE)
    (folder / "settings.py").write_text("GAIN = 2.0\nTABLE = [7.0]")
    monkeypatch.syspath_prepend(folder.parent)
    yield "turtle"
    del sys.modules["turtle"], sys.modules["turtle.settings"]


@pytest.mark.parametrize("read", [lambda p: p.read(), lambda p: p.Helper().value])
@pytest.mark.parametrize("calls_before", [1, 3])
def test_a_packages_setting(package_name, read, calls_before):
    package = importlib.import_module(package_name)
    model = Scaled(lambda: read(package))
    assert [model(X)[0, 0] for _ in range(calls_before)] == [2] * calls_before
    package.settings.GAIN = 5.0
    assert model(X)[0, 0] == 5


def test_a_package_that_forward_imports(package_name):
    def read():
        import turtle

        return turtle.read()

    model = Scaled(read)
    assert model(X)[0, 0] == 2
    sys.modules["turtle.settings"].GAIN = 5.0
    assert model(X)[0, 0] == 5


def test_a_package_under_a_profiler(package_name):
    package = importlib.import_module(package_name)
    with cProfile.Profile():
        assert_follows(package.read, lambda: setattr(package.settings, "GAIN", 5.0))


def test_a_packages_counter_and_random_numbers(package_name):
    package = importlib.import_module(package_name)
    model = Scaled(package.Counter().advance)
    assert [model(X)[0, 0] for _ in range(4)] == [1, 2, 3, 4]
    model = Scaled(package.draw)
    with pytest.raises(RuntimeError, match="same numbers"):
        [model(X) for _ in range(2)]


def test_a_packages_random_numbers_are_not_exported(package_name, tmp_path):
    with pytest.raises(RuntimeError, match="same numbers"):
        rt.to_onnx(Scaled(importlib.import_module(package_name).draw), X, tmp_path / "model.onnx")


@pytest.mark.parametrize("package_name", ["site-packages"], indirect=True)
@pytest.mark.counts_traces
def test_installed_code_is_followed_once_it_has_run(package_name):
    package, traces = importlib.import_module(package_name), TraceCounter()
    run = rt.compile(lambda x, rarely: traces() or x * package.read(rarely))
    run(X, False)
    for value in range(5):
        package.settings.TABLE[0] = value
        assert run(X, False)[0, 0] == 2
    assert len(traces) == 2
    for value in range(5):
        package.settings.TABLE[0] = value
        assert run(X, True)[0, 0] == value


@pytest.mark.parametrize(
    "read",
    [
        lambda: float(os.environ.get("GAIN", "2")),
        lambda: float(os.getenv("GAIN", "2")),
        lambda get=os.getenv: float(get("GAIN", "2")),
        lambda variables=os.environ: 5 if "GAIN" in variables else 2,
    ],
)
def test_an_environment_variable(read, monkeypatch):
    monkeypatch.delenv("GAIN", raising=False)
    assert_follows(read, lambda: monkeypatch.setenv("GAIN", "5"))


@pytest.mark.counts_traces
def test_an_environment_variable_that_is_set_as_it_was(monkeypatch):
    traces = TraceCounter()
    model = Scaled(lambda: traces() or float(os.environ["GAIN"]))
    for value in "2.0", "2.0", "5.0":
        monkeypatch.setenv("GAIN", value)
        assert model(X)[0, 0] == float(value)
    assert len(traces) == 4


def test_a_thread_local_setting():
    local = threading.local()
    model = Scaled(lambda: getattr(local, "gain", 5.0))
    local.gain = 2.0
    assert model(X)[0, 0] == 2
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(model, X).result()[0, 0] == 5


def test_the_walk_runs_no_code_of_the_objects_that_it_meets():
    ran = []

    class Lazy:
        __slots__ = ()
        __class__ = property(lambda self: ran.append("__class__") or Lazy)
        size = property(lambda self: ran.append("size"))

        def __getattr__(self, name):
            ran.append(name)

    class Watchful:
        def __getattribute__(self, name):
            ran.append(name)

    class Registry(dict):
        def __iter__(self):
            ran.append("__iter__")

        def values(self):
            ran.append("values")

    class LazyModule(types.ModuleType):
        __getattribute__ = Watchful.__getattribute__

    tensor = torch.ones(3, requires_grad=True) * 2
    held = [Lazy(), Watchful(), Registry(a=1), LazyModule("lazy"), weakref.proxy(Watchful())]
    held += [tensor, torch.nn.Linear(1, 1), torch.distributed.reduce_op]
    holder, name = types.SimpleNamespace(item=None), "grad"

    def read(rarely=False):
        item = holder.item
        return (item.size, item.H, item.volatile, getattr(item, name)) if rarely else 2

    for holder.item in held:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert Scaled(read)(X)[0, 0] == 2
        assert not caught
        assert not ran


@pytest.mark.parametrize("is_held", [False, True])
def test_a_branch_on_the_log_level(is_held):
    parent = logging.getLogger("test_guards")
    logger = parent.getChild("model")
    parent.setLevel(logging.INFO)
    get_logger = (lambda: logger) if is_held else (lambda: logging.getLogger("test_guards.model"))
    assert_follows(
        lambda: 5 if get_logger().isEnabledFor(logging.DEBUG) else 2,
        lambda: parent.setLevel(logging.DEBUG),
    )


@pytest.mark.counts_traces
@pytest.mark.parametrize("library", [np, rt])
@pytest.mark.parametrize("maxsize", [None, 8])
def test_a_mask_that_a_function_caches_for_each_size(library, maxsize):
    traces, make_mask = TraceCounter(), functools.lru_cache(maxsize)(lambda n: 1 * library.eye(n))
    run = rt.compile(lambda x: traces() or (x * make_mask(x.shape[0])).sum())
    for size in [2, 3, 4] * 5:
        assert run(np.ones((size, size))) == size
    assert len(traces) == 6


def test_a_function_cache_that_is_cleared():
    gains = iter([2, 5])
    get_gain = functools.cache(lambda: next(gains))
    get_gain()
    assert_follows(get_gain, get_gain.cache_clear)


@pytest.mark.counts_traces
@pytest.mark.parametrize("is_read", [False, True])
def test_a_config_that_intercepts_every_attribute(is_read):
    class Config:
        gain = 2.0

        def __getattribute__(self, name):
            return super().__getattribute__(name)

    traces = TraceCounter()
    model = Scaled(lambda: traces() or (model.config.gain if is_read else 2))
    setattr(model, "config" if is_read else "unread_config", Config())
    assert [model(X)[0, 0] for _ in range(5)] == [2] * 5
    assert len(traces) == 2
