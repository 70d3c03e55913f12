"""A scheduler's interval, groups that are added after it, and when its errors are raised."""

import numpy as np
import pytest

import trainrt as rt
from oracle import TORCH, TRAINRT
from training_helpers import mlp, rows
from trainrt import optim
from trainrt.nn import functional as F
from trainrt.optim import lr_scheduler

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")


def create_trainer(create_scheduler):
    model = mlp()
    optimizer = optim.SGD(model[2].parameters(), 0.1)
    scheduler = create_scheduler(lr_scheduler, optimizer)
    return rt.Trainer(model, F.cross_entropy, optimizer, scheduler=scheduler)


def assert_step_is_rejected(trainer, error_type, message):
    before = trainer.steps, trainer.scheduler.state_dict(), trainer.model.state_dict()
    with pytest.raises(error_type, match=message):
        trainer.step(*rows(4))
    after = trainer.steps, trainer.scheduler.state_dict(), trainer.model.state_dict()
    np.testing.assert_equal(after, before)


@pytest.mark.parametrize(
    "create_scheduler",
    [
        lambda s, o, **options: s.StepLR(o, 1, 0.5, **options),
        lambda s, o, **options: s.MultiStepLR(o, range(1, 9), 0.5, **options),
        lambda s, o, **options: s.ExponentialLR(o, 0.5, **options),
        lambda s, o, **options: s.SequentialLR(
            o, [s.ExponentialLR(o, 0.5), s.LinearLR(o)], [9], **options
        ),
    ],
)
def test_fit_requires_an_interval_and_step_does_not(create_scheduler):
    trainer = create_trainer(create_scheduler)
    with pytest.raises(ValueError, match='interval="epoch"'):
        trainer.fit(*rows(8), batch_size=4)
    trainer.step(*rows(8))
    assert (trainer.steps, trainer.scheduler.get_last_lr()) == (1, [0.05])
    for interval, expected in ("epoch", 0.05), ("batch", 0.025):
        trainer = create_trainer(lambda s, o, i=interval: create_scheduler(s, o, interval=i))
        trainer.fit(*rows(8), batch_size=4)
        assert trainer.scheduler.get_last_lr() == [expected]


@pytest.mark.parametrize(
    "create_scheduler",
    [
        lambda s, o: s.StepLR(o, 2),
        lambda s, o: s.LinearLR(o),
        lambda s, o: s.CosineAnnealingLR(o, 8),
    ],
)
def test_an_added_group_follows_the_schedule_as_in_pytorch(create_scheduler):
    rates = []
    for library in TRAINRT, TORCH:
        model = mlp(library)
        optimizer = library.optim.SGD(model[2].parameters(), 0.1)
        scheduler = create_scheduler(library.optim.lr_scheduler, optimizer)
        scheduler.step()
        optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.3})
        for _ in range(5):
            scheduler.step()
        rates.append(scheduler.get_last_lr())
    np.testing.assert_allclose(*rates, rtol=1e-12)


def test_an_added_group_rises_to_its_own_rate_after_the_cosine_minimum():
    trainer = create_trainer(lambda s, o: s.CosineAnnealingLR(o, 2))
    trainer.optimizer.add_param_group({"params": trainer.model[0].parameters(), "lr": 0.3})
    for _ in range(4):
        trainer.step(*rows(4))
    np.testing.assert_allclose(trainer.scheduler.get_last_lr(), [0.1, 0.3])


@pytest.mark.parametrize(
    "create_scheduler",
    [
        lambda s, o: s.LambdaLR(o, lambda step: 0.5**step),
        lambda s, o: s.OneCycleLR(o, 0.1, 9),
        lambda s, o: s.SequentialLR(o, [s.LinearLR(o), s.OneCycleLR(o, 0.1, 9)], [5]),
    ],
)
def test_an_added_group_without_arguments_is_rejected_before_the_update(create_scheduler):
    trainer = create_trainer(create_scheduler)
    trainer.step(*rows(4))
    trainer.optimizer.add_param_group({"params": trainer.model[0].parameters()})
    assert_step_is_rejected(trainer, ValueError, "parameter group 1 was added")


@pytest.mark.parametrize(
    ("create_scheduler", "error_type", "message"),
    [
        (lambda s, o: s.OneCycleLR(o, 0.1, 3), ValueError, "total_steps is 3"),
        (
            lambda s, o: s.SequentialLR(o, [s.LinearLR(o), s.OneCycleLR(o, 0.1, 2)], [1]),
            ValueError,
            "total_steps is 2",
        ),
        (lambda s, o: s.LambdaLR(o, lambda step: [1, 0.5, 0.2][step]), IndexError, "range"),
    ],
)
def test_an_exhausted_schedule_raises_before_the_update(create_scheduler, error_type, message):
    trainer = create_trainer(create_scheduler)
    for _ in range(3):
        trainer.step(*rows(4))
    assert_step_is_rejected(trainer, error_type, message)


def test_multi_step_loads_pytorchs_state():
    scheduler, reference = (
        library.optim.lr_scheduler.MultiStepLR(
            library.optim.SGD(mlp(library).parameters(), 1.0), milestones, 0.5
        )
        for library, milestones in [(TRAINRT, [7]), (TORCH, [1, 1])]
    )
    scheduler.load_state_dict(reference.state_dict())
    scheduler.step()
    assert scheduler.get_last_lr() == [0.25]
