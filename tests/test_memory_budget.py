"""Meeting a memory budget by recomputing, reuse in place, and the views of a step's costs."""

import contextlib
import copy
import re
from unittest import mock

import numpy as np
import pytest

import trainrt as rt
from oracle import normal
from trainrt import nn, optim
from trainrt.nn import functional as F
from trainrt.runtime import building


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.path = nn.Sequential(
            nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 16)
        )

    def forward(self, x):
        return F.relu(x + self.path(x))


class Stacked(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(16, 16, num_layers=6, batch_first=True, dropout=0.1)

    def forward(self, x):
        return self.rnn(x.reshape(-1, 50, 16))[0].reshape(-1, 16)


def residual_net():
    return nn.Sequential(*[Residual() for _ in range(8)])


@pytest.fixture
def batch(rng):
    return normal(rng, 1050, 16), rng.integers(0, 16, 1050)


def trainer_for(model, **options):
    return rt.Trainer(model, F.cross_entropy, optim.Adam(model.parameters()), **options)


@pytest.mark.parametrize("build", [residual_net, Stacked])
def test_a_budget_is_met_with_the_same_bits(build, batch, threads):
    model = build()
    budget = trainer_for(model).explain(*batch).arena_bytes * 2 // 3
    results = []
    for options in {}, {"memory_budget": budget}:
        rt.manual_seed(0)
        trainer = trainer_for(copy.deepcopy(model), **options)
        results.append(([trainer.step(*batch) for _ in range(3)], trainer.model.state_dict()))
    assert trainer.explain(*batch).arena_bytes <= budget
    assert trainer.explain(*batch).saved_bytes < trainer_for(model).explain(*batch).saved_bytes
    np.testing.assert_equal(*results)


def test_too_small_a_budget_is_refused_with_the_least_possible(batch, kernels):
    trainer = trainer_for(residual_net(), memory_budget=1000, kernels=kernels)
    with pytest.raises(MemoryError, match="memory_budget is 1000 bytes") as refusal:
        trainer.step(*batch)
    least = int(re.search(r"run in is (\d+)", str(refusal.value))[1])
    trainer.memory_budget = least - 1
    with pytest.raises(MemoryError):
        trainer.step(*batch)
    assert trainer.steps == 0
    trainer.memory_budget = least
    assert trainer.explain(*batch).arena_bytes == least


def test_the_budget_holds_when_batches_grow(batch):
    trainer = trainer_for(residual_net())
    trainer.memory_budget = budget = trainer.explain(*batch).arena_bytes * 2 // 3
    for rows in 300, 1050, 800:
        assert trainer.explain(batch[0][:rows], batch[1][:rows]).arena_bytes <= budget


@pytest.mark.parametrize("divisor", [2, 1000])
def test_a_budget_builds_few_programs(divisor, batch, monkeypatch):
    trainer = trainer_for(nn.Sequential(*[Residual() for _ in range(50)]))
    trainer.memory_budget = trainer.explain(*batch).arena_bytes // divisor
    generate_kernels = mock.Mock(wraps=building.generate_kernels)
    monkeypatch.setattr(building, "generate_kernels", generate_kernels)
    with contextlib.nullcontext() if divisor == 2 else pytest.raises(MemoryError):
        trainer.explain(*batch)
    assert 1 <= generate_kernels.call_count <= 3


@pytest.mark.parametrize("budget", [0, -1, "1GB"])
def test_a_budget_is_a_number_of_bytes(budget):
    with pytest.raises((TypeError, ValueError), match="memory_budget, in bytes"):
        trainer_for(nn.Linear(2, 2), memory_budget=budget)


def test_an_activation_overwrites_its_dying_input(rng):
    rt.set_num_threads(1)
    model = nn.Sequential(nn.Linear(4, 1024), nn.ReLU(), nn.Linear(1024, 2))
    model[0].requires_grad_(False)
    plan = trainer_for(model).explain(normal(rng, 512, 4), rng.integers(0, 2, 512))
    assert plan.arena_bytes < 1.2 * 512 * 1024 * 4


def test_profile_lists_every_kernel_and_changes_nothing(batch):
    model = residual_net()
    profiled, plain = (trainer_for(copy.deepcopy(model)) for _ in range(2))
    rt.manual_seed(0)
    profile = profiled.profile(*batch, runs=2)
    losses = [profiled.step(*batch) for _ in range(2)]
    rt.manual_seed(0)
    assert losses == [plain.step(*batch) for _ in range(2)]
    assert profiled.steps == 2
    assert len(profile.kernels) == plain.explain(*batch).kernel_count
    first = next(kernel for kernel in profile.kernels if kernel.kernel == "matmul")
    assert first.name == "0.path.0"
    assert first.gflops * first.seconds * 1e9 == pytest.approx(2 * 1050 * 16 * 16)
    assert "GFLOP/s" in str(profile)


def test_the_picture_shows_the_whole_arena(batch, tmp_path):
    plan = trainer_for(residual_net()).explain(*batch)
    (axes,) = plan.plot(tmp_path / "arena.png").axes
    top = max(bar.get_y() + bar.get_height() for bar in axes.patches)
    assert top * 2**20 == pytest.approx(plan.arena_bytes, abs=64)
    assert (tmp_path / "arena.png").read_bytes().startswith(b"\x89PNG")
