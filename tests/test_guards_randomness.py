"""Random numbers that are not trainrt's are refused in traced code, and never frozen."""

# The lambdas are the traced code under test, so they cannot be replaced by what they call.
# Their defaults are state that they reach.
# ruff: noqa: B008, PLW0108

import copy
import cProfile
import functools
import os
import random
import secrets
import sys
import uuid

import numpy as np
import pytest
import scipy.stats
import torch
from numpy.random import RandomState as Legacy
from numpy.random import default_rng as new_generator

from guard_helpers import Scaled, TraceCounter, X
from trainrt import nn

PYTHON_GENERATOR, NUMPY_GENERATOR = random.Random(0), np.random.default_rng(0)
UNSEEDED = [
    lambda: np.random.default_rng().random(),
    lambda seed=None: np.random.default_rng(seed).random(),
    lambda: new_generator().normal(),
    lambda make=new_generator: make().normal() > 9,
    lambda: np.random.Generator(np.random.PCG64()).random(),
    lambda: np.random.RandomState().rand(),
    lambda make=random.Random: make(None).gauss(),
    lambda: secrets.randbits(24),
    lambda draw=secrets.randbelow: draw(2),
    random.SystemRandom().random,
    lambda: os.urandom(1)[0],
    lambda draw=os.urandom: draw(1)[0],
    lambda draw=secrets.token_bytes: draw(1)[0],
    lambda: uuid.uuid4().int % 7,
    lambda: torch.Generator().seed() % 7,
]


@pytest.mark.parametrize(
    "draw",
    [
        lambda: random.random(),
        random.random,
        functools.partial(random.gauss, 0, 1),
        lambda: PYTHON_GENERATOR.random(),
        lambda: np.random.rand(),  # noqa: NPY002
        np.random.rand,
        lambda: NUMPY_GENERATOR.normal(size=3),
        NUMPY_GENERATOR.random,
        lambda: NUMPY_GENERATOR.spawn(1)[0].normal(),
        lambda seeds=np.random.SeedSequence(0): new_generator(seeds.spawn(1)[0]).normal(),
        lambda bits=np.random.PCG64(0): np.random.Generator(bits).normal(),
        lambda: torch.rand(1),
        lambda draw=torch.rand: draw(1),
        lambda source=torch.Generator(): torch.rand(1, generator=source),
        torch.distributions.Beta(1.0, 1.0).sample,
        *UNSEEDED,
    ],
)
def test_foreign_random_numbers_are_refused(draw):
    model = Scaled(draw)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"same numbers; use rt\.rand"):
            model(X)


def test_a_draw_is_refused_under_a_profiler():
    if sys.gettrace():
        pytest.skip("a debugger has the other hook")
    with cProfile.Profile(), pytest.raises(RuntimeError, match="same numbers"):
        Scaled(lambda: new_generator().normal())(X)


def test_a_draw_is_refused_under_both_a_profiler_and_a_debugger():
    model, debugger = Scaled(lambda: new_generator().normal()), sys.gettrace()
    sys.settrace(lambda *_: None)
    try:
        with cProfile.Profile(), pytest.raises(RuntimeError, match="same numbers"):
            model(X)
    finally:
        sys.settrace(debugger)


@pytest.mark.parametrize(
    "draw",
    [
        lambda seed=None: np.random.RandomState(seed).rand(),
        lambda read=functools.partial(os.urandom, 3): int.from_bytes(read()),
        lambda: scipy.stats.qmc.Sobol(1).random_base2(0),
    ],
)
def test_a_draw_that_cannot_be_proven_is_made_at_each_call(draw):
    model = Scaled(draw)
    assert len({model(X)[0, 0] for _ in range(8)}) > 4


@pytest.mark.parametrize(
    "draw", [lambda: np.random.default_rng(1).random(), lambda: random.Random(1).random()]
)
@pytest.mark.counts_traces
def test_a_seeded_generator_makes_a_constant(draw):
    traces = TraceCounter()
    model = Scaled(lambda: traces() or draw())
    assert [model(X)[0, 0] for _ in range(3)] == [np.float32(draw())] * 3
    assert len(traces) == 2


@pytest.mark.parametrize(
    "draw",
    [
        lambda: np.random.RandomState(1).rand(),
        lambda: Legacy(1).rand(),
        lambda: np.random.Generator(np.random.PCG64(1).jumped()).random(),
        lambda: copy.deepcopy(NUMPY_GENERATOR).random(),
        lambda: copy.deepcopy(PYTHON_GENERATOR).random(),
    ],
)
def test_entropy_that_is_dropped_is_not_refused(draw):
    assert Scaled(draw)(X)[0, 0] == np.float32(draw())


def test_a_module_may_seed_itself_when_forward_imports_it(tmp_path, monkeypatch):
    (tmp_path / "seeds_itself.py").write_text("import random\nSOURCE = random.Random()\nGAIN = 2")
    monkeypatch.syspath_prepend(tmp_path)

    def read():
        import seeds_itself

        return seeds_itself.GAIN + 0 * random.Random(0).random()

    assert Scaled(read)(X)[0, 0] == 2
    del sys.modules["seeds_itself"]


def test_a_method_that_draws_but_is_not_traced_is_left_alone():
    class Sampler(nn.Module):
        def forward(self, x):
            return x + 1 if self.training else self.sample()

        def sample(self):
            return np.random.default_rng().random()

    assert Sampler()(X)[0, 0] == 2
