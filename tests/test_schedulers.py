import numpy as np
import pytest
import torch

from oracle import TORCH, TRAINRT
from training_helpers import check_steps, forbid_tracing, mlp
from trainrt import optim
from trainrt.optim import lr_scheduler

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")


def create_halving_scheduler(schedulers, optimizer):
    class HalvingLR(schedulers.LRScheduler):
        def get_lr(self):
            return [group["lr"] / 2 for group in self.optimizer.param_groups]

    return HalvingLR(optimizer)


SCHEDULES = {
    "step": lambda s, o: s.StepLR(o, 4, 0.5),
    "multi-step": lambda s, o: s.MultiStepLR(o, [9, 0, 3, 9]),
    "exponential": lambda s, o: s.ExponentialLR(o, 0.9),
    "constant": lambda s, o: s.ConstantLR(o),
    "linear": lambda s, o: s.LinearLR(o),
    "linear to zero": lambda s, o: s.LinearLR(o, 1.0, 0.0, 20),
    "cosine": lambda s, o: s.CosineAnnealingLR(o, 7, 1e-3),
    "lambda": lambda s, o: s.LambdaLR(o, lambda step: 1 / (1 + step)),
    "lambdas": lambda s, o: s.LambdaLR(o, [lambda step: step / 9, lambda step: 0.9**step]),
    "one-cycle": lambda s, o: s.OneCycleLR(o, 0.1, 30),
    "one-cycle by group": lambda s, o: s.OneCycleLR(
        o, [0.1, 0.3], epochs=6, steps_per_epoch=5, base_momentum=[0.5, 0.6], div_factor=3
    ),
    "three phases": lambda s, o: s.OneCycleLR(
        o, 0.1, 31, pct_start=0.25, anneal_strategy="linear", three_phase=True, final_div_factor=9
    ),
    "one-cycle, rate only": lambda s, o: s.OneCycleLR(o, 0.1, 30, cycle_momentum=False),
    "warm-up": lambda s, o: s.SequentialLR(
        o, [s.LinearLR(o, 0.1, total_iters=5), s.CosineAnnealingLR(o, 25)], [5]
    ),
    "warm-up before one-cycle": lambda s, o: s.SequentialLR(
        o, [s.LinearLR(o, 0.1), s.OneCycleLR(o, 0.5, 30)], [3]
    ),
    "one-cycle before decay": lambda s, o: s.SequentialLR(
        o, [s.OneCycleLR(o, 0.5, 10), s.ExponentialLR(o, 0.8)], [10]
    ),
    "subclass after warm-up": lambda s, o: s.SequentialLR(
        o, [s.LinearLR(o, 0.1), create_halving_scheduler(s, o)], [3]
    ),
    "four parts": lambda s, o: s.SequentialLR(
        o,
        [s.ConstantLR(o, 0.1, 9), s.ExponentialLR(o, 0.8), s.LinearLR(o), s.StepLR(o, 2)],
        [3, 8, 20],
    ),
}


def two_groups(lib, kind="SGD", model=None):
    model = mlp(lib) if model is None else model
    groups = [{"params": model[0].parameters(), "lr": 0.05}, {"params": model[2].parameters()}]
    return getattr(lib.optim, kind)(groups, lr=0.02)


def settings(scheduler):
    groups = scheduler.optimizer.param_groups
    assert scheduler.get_last_lr() == [group["lr"] for group in groups]
    return [(g["lr"], *g.get("betas", [g.get("momentum")])) for g in groups]


def trajectory(scheduler, steps):
    values = [settings(scheduler)]
    for _ in range(steps):
        scheduler.step()
        values.append(settings(scheduler))
    return values


@pytest.mark.parametrize("kind", ["SGD", "Adam"])
@pytest.mark.parametrize("name", SCHEDULES)
def test_values_match_pytorch(name, kind):
    ours, theirs = (
        trajectory(SCHEDULES[name](lib.optim.lr_scheduler, two_groups(lib, kind)), 30)
        for lib in (TRAINRT, TORCH)
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-15)
    assert np.min(ours) >= 0


@pytest.mark.parametrize("name", SCHEDULES)
def test_resumes_from_its_state(name):
    first, second = (SCHEDULES[name](lr_scheduler, two_groups(TRAINRT)) for _ in range(2))
    trajectory(first, 6)
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    second.load_state_dict(first.state_dict())
    assert trajectory(second, 20) == trajectory(first, 20)


@pytest.mark.parametrize("name", ["StepLR", "ExponentialLR", "LinearLR", "CosineAnnealingLR"])
def test_last_epoch_and_a_rate_set_by_hand(name):
    values = []
    for lib in TRAINRT, TORCH:
        optimizer, make = two_groups(lib), getattr(lib.optim.lr_scheduler, name)
        argument = 0.5 if name in ("ExponentialLR", "LinearLR") else 3
        trajectory(make(optimizer, argument), 2)
        optimizer.param_groups[0]["lr"] = 0.7
        values.append(trajectory(make(optimizer, argument, last_epoch=1), 9))
    np.testing.assert_allclose(*values, rtol=1e-9, atol=1e-15)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"patience": 1, "cooldown": 2, "factor": 0.5, "min_lr": [0.01, 0]},
        {"mode": "max", "patience": 0, "threshold": 0.1, "eps": 1e-4},
        {"patience": 2, "threshold": 0.05, "threshold_mode": "abs"},
    ],
)
def test_plateau_matches_pytorch(options, rng):
    ours, theirs = (
        lib.optim.lr_scheduler.ReduceLROnPlateau(two_groups(lib), **options)
        for lib in (TRAINRT, TORCH)
    )
    for metric in [*np.linspace(2, 1, 20) + 0.1 * rng.random(20), np.nan, *1 + rng.random(30)]:
        ours.step(metric)
        theirs.step(metric)
        assert settings(ours) == settings(theirs)
    assert ours.get_last_lr()[1] < 0.02


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize(
    ("name", "kind"), [("one-cycle", "SGD"), ("one-cycle", "Adam"), ("warm-up", "RMSprop")]
)
def test_the_trainer_steps_it_after_each_update(name, kind, accumulate, monkeypatch):
    check_steps(
        lambda lib, model: two_groups(lib, kind, model),
        scheduler=lambda lib, optimizer: SCHEDULES[name](lib.optim.lr_scheduler, optimizer),
        before_step=lambda step, *_: step == accumulate and forbid_tracing(monkeypatch),
        accumulate=accumulate,
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda s, o: s.StepLR(o, 0), "step_size"),
        (lambda s, o: s.StepLR(o, 1, interval="day"), "interval"),
        (lambda s, o: s.StepLR(o, 1, last_epoch=3), "initial_lr"),
        (lambda s, o: s.StepLR(torch.optim.SGD(mlp(TORCH).parameters()), 1), "trainrt.optim"),
        (lambda s, o: s.LinearLR(o, 0), "start_factor"),
        (lambda s, o: s.LambdaLR(o, [abs]), "each of the optimizer's 2 groups"),
        (lambda s, o: s.OneCycleLR(o, 0.1), "total_steps"),
        (lambda s, o: s.OneCycleLR(optim.Adagrad(mlp().parameters()), 1, 9), "cycle_momentum"),
        (lambda s, o: trajectory(s.OneCycleLR(o, 0.1, 9), 10), "stepped 10 times"),
        (lambda s, o: s.ReduceLROnPlateau(o, factor=1), "factor"),
        (lambda s, o: s.SequentialLR(o, [s.StepLR(o, 1)], [2]), "milestones"),
        (lambda s, o: s.SequentialLR(o, [s.ReduceLROnPlateau(o)], []), "metric"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(lr_scheduler, two_groups(TRAINRT))
