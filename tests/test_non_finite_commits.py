"""A step commits no NaN or infinity to weights, optimizer state or buffers."""

import math

import numpy as np
import pytest
import torch

import trainrt as rt
from training_helpers import everything, make_trainer, mlp, rows
from trainrt import nn, optim
from trainrt.nn import functional as F

UPDATE_MESSAGE = "update of '.*' would store NaN or an infinity"


def assert_step_is_rejected(trainer, batch, message=UPDATE_MESSAGE):
    before = everything(trainer)
    with pytest.raises(FloatingPointError, match=message):
        trainer.step(*batch)
    np.testing.assert_equal(everything(trainer), before)


class Scale(nn.Module):
    """The gradient of `weight` is the input. The loss is 0 whatever the weight is."""

    def __init__(self, size):
        super().__init__()
        self.weight = nn.Parameter(np.ones(size))

    def forward(self, x):
        return ((self.weight - self.weight.detach()) * x).sum()


def create_scale_trainer(name, size=1031, trainer_options=None, **options):
    model = Scale(size)
    optimizer = getattr(optim, name)(model.parameters(), **options)
    return rt.Trainer(model, lambda loss, _: loss, optimizer, **trainer_options or {})


@pytest.mark.parametrize("trainer_options", [{}, {"clip_grad_norm": 1.0}, {"accumulate": 2}])
@pytest.mark.parametrize("eps", [0, 1e-39])
@pytest.mark.parametrize("name", ["Adam", "AdamW", "RMSprop", "Adagrad"])
def test_a_zero_denominator_is_rejected(name, eps, trainer_options):
    trainer = create_scale_trainer(name, eps=eps, trainer_options=trainer_options)
    gradient = np.ones(1031, np.float32)
    gradient[-1] = 0
    for _ in range(trainer.accumulate - 1):
        trainer.step(gradient)
    assert_step_is_rejected(trainer, [gradient])
    trainer.step(np.ones(1031))
    assert (trainer.model.weight.numpy() < 1).all()


@pytest.mark.parametrize(
    ("name", "options", "magnitude"),
    [
        ("Adam", {}, 1e25),
        ("RMSprop", {"centered": True}, 1e25),
        ("Adagrad", {}, 1e20),
        ("SGD", {"lr": 100.0}, 1e37),
    ],
)
def test_a_finite_gradient_that_overflows_is_rejected(name, options, magnitude, threads):
    trainer = create_scale_trainer(name, 300_001, **options)
    gradient = np.ones(300_001, np.float32)
    for _ in range(2):
        trainer.step(gradient)
    gradient[170_000] = magnitude
    assert_step_is_rejected(trainer, [gradient])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"lr": 1.0, "weight_decay": 500.0}),
        ("SGD", {"lr": 0.0, "momentum": 1000.0}),
        ("AdamW", {"lr": 1.0, "weight_decay": 500.0}),
        ("RMSprop", {"lr": 0.0, "momentum": 1000.0}),
    ],
)
def test_gradual_growth_stops_at_the_last_finite_step(name, options):
    trainer, gradient = create_scale_trainer(name, **options), np.ones(1031, np.float32)
    with pytest.raises(FloatingPointError, match=UPDATE_MESSAGE):
        [trainer.step(gradient) for _ in range(30)]
    state = trainer.optimizer.state.get(trainer.model.weight, {})
    largest = np.max([np.abs(a).max() for a in (trainer.model.weight.numpy(), *state.values())])
    assert 1e35 < largest < math.inf


@pytest.mark.parametrize("change", ["weight", "state", "unused momentum", "lr"])
def test_a_change_between_steps_is_checked(change):
    trainer = create_scale_trainer("SGD", lr=4.0, momentum=0.9, weight_decay=1.0)
    optimizer, gradient = trainer.optimizer, np.ones(1031, np.float32)
    for _ in range(2):
        trainer.step(gradient)
    if change == "weight":
        trainer.model.weight[7] = 3e38
    elif change == "lr":
        optimizer.param_groups[0]["lr"] = 1e39
    else:
        state = optimizer.state_dict()
        state["state"][0]["momentum_buffer"] = np.full(1031, 3e38, np.float32)
        optimizer.load_state_dict(state)
    if change == "unused momentum":
        optimizer.param_groups[0]["momentum"] = 0
        trainer.step(gradient)
        optimizer.param_groups[0]["momentum"] = 0.9
    assert_step_is_rejected(trainer, [gradient])


def test_an_embedding_with_a_sparse_gradient_is_checked(threads):
    model = nn.Embedding(5000, 64)
    trainer = rt.Trainer(model, lambda out, y: (out * y).sum(), optim.Adagrad(model.parameters()))
    indices, factors = np.array([3, 4999, 3]), np.ones((3, 64), np.float32)
    assert "sum_rows" in [k.kind for k in trainer._next_program(indices, factors)[1].kernels]
    for _ in range(2):
        trainer.step(indices, factors)
    assert_step_is_rejected(trainer, [indices, factors * 1e20])
    trainer.optimizer.param_groups[0]["eps"] = 0
    assert_step_is_rejected(trainer, [indices, factors])


def test_a_steady_step_does_not_read_the_state_to_check_it():
    """A NaN that is written without invalidating the bound record would be found by a dry run."""
    trainer = make_trainer()
    trainer.step(*rows(4))
    trainer.optimizer.state_storage(trainer.model[2].bias, "exp_avg_sq").array[0] = np.nan
    trainer.step(*rows(1))
    assert trainer.steps == 2


def test_an_overflowing_running_variance_is_rejected(threads, kernels):
    trainer = make_trainer(nn.Sequential(nn.BatchNorm1d(5), mlp()), kernels=kernels)
    x, y = rows(9)
    trainer.step(x, y)
    x[2, 1] = 1e30
    assert_step_is_rejected(trainer, [x, y], "the new value of '0.running_var'|the loss")


class Recorder(nn.Module):
    def __init__(self, initial, compute_buffer):
        super().__init__()
        self.linear, self.compute_buffer = nn.Linear(1, 1), compute_buffer
        self.register_buffer("record", np.full(3, initial, np.float32))

    def forward(self, x, observed):
        self.record.copy_(self.compute_buffer(self.record, observed))
        return self.linear(x)


@pytest.mark.parametrize(
    ("initial", "compute_buffer", "expected", "rejected"),
    [
        (math.inf, lambda old, x: rt.where(x > 1, old.minimum(x), old), [math.inf, 2, 3], None),
        (-math.inf, lambda old, x: rt.cat([old[1:], x[2:]]), [-math.inf, -math.inf, 3], math.inf),
        (math.nan, lambda old, x: rt.cat([old[1:], x[2:]]), [math.nan, math.nan, 3], math.inf),
        (0, lambda old, x: x.masked_fill(x < 2, -math.inf), [-math.inf, 2, 3], math.nan),
        (0, lambda old, x: old + x * x, [1, 4, 9], 1e20),
    ],
)
def test_a_buffer_keeps_only_deliberate_non_finite_values(
    initial, compute_buffer, expected, rejected
):
    model = Recorder(initial, compute_buffer)
    trainer = rt.Trainer(model, F.mse_loss, optim.SGD(model.parameters()))
    x = np.ones((2, 1))
    trainer.step((x, np.array([1.0, 2, 3])), x)
    np.testing.assert_array_equal(model.record.numpy(), expected)
    if rejected is not None:
        batch = (x, np.array([1.0, 2, rejected])), x
        assert_step_is_rejected(trainer, batch, "the new value of 'record'")


class RunningTotal(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.total = nn.Parameter(1.0), nn.Buffer(0.0)

    def forward(self, x):
        self.total += x.sum()
        return x * self.weight


@pytest.mark.parametrize(
    "call",
    [
        lambda trainer, x: trainer.model(x),
        lambda trainer, x: trainer.predict(x),
        lambda trainer, x: trainer.evaluate(x, x),
        lambda trainer, x: rt.vjp(trainer.model, x),
        lambda trainer, x: rt.value_and_grad(lambda x: trainer.model(x).sum())(x),
    ],
)
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_call_that_does_not_train_checks_its_buffers(call, value):
    model = RunningTotal()
    trainer = rt.Trainer(model, F.mse_loss, optim.SGD(model.parameters(), 0.1))
    call(trainer, np.float32([1, 2]))
    with pytest.raises(FloatingPointError, match=r"total' is NaN or infinite, so the call changed"):
        call(trainer, np.float32([1, value]))
    assert model.total.item() == 3


def test_batch_norm_keeps_its_statistics_after_a_call_on_nan(threads):
    norm, x = nn.BatchNorm1d(3), np.ones((64, 3), np.float32)
    before = norm.state_dict()
    x[5, 1] = math.nan
    with pytest.raises(FloatingPointError, match="running_"):
        norm(x)
    np.testing.assert_equal(norm.state_dict(), before)
    assert np.isnan(norm.eval()(x)).sum() == 1


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad"])
def test_a_parameter_that_holds_a_masks_infinity_trains_as_in_pytorch(name, threads):
    initial, target = np.float32([0.5, -np.inf, -1.0]), np.array([0])
    model = nn.ParameterList([nn.Parameter(initial)])
    model.forward = lambda x: x + model[0]
    trainer = rt.Trainer(model, F.cross_entropy, getattr(optim, name)(model.parameters(), 0.1))
    twin = torch.tensor(initial, dtype=torch.float64, requires_grad=True)
    optimizer = getattr(torch.optim, name)([twin], 0.1)
    for _ in range(3):
        trainer.step(np.zeros((1, 3)), target)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(twin[None], torch.tensor(target)).backward()
        optimizer.step()
    np.testing.assert_allclose(model[0].numpy(), twin.detach(), rtol=1e-5)
