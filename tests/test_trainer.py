import copy
import multiprocessing

import numpy as np
import pytest
import torch

import trainrt as rt
from oracle import TORCH
from training_helpers import everything, forbid_tracing, make_trainer, mlp, rows
from trainrt import nn, optim
from trainrt.nn import functional as F


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"model": lambda x: x}, TypeError, "nn.Module or its method"),
        ({"model": mlp(TORCH)}, TypeError, "PyTorch's"),
        ({"loss_fn": "mse"}, TypeError, "loss_fn"),
        ({"loss_fn": nn.CrossEntropyLoss}, TypeError, r"CrossEntropyLoss\(\)"),
        ({"loss_fn": TORCH.F.cross_entropy}, TypeError, "PyTorch's"),
        ({"loss_fn": TORCH.nn.MSELoss()}, TypeError, "PyTorch's"),
        ({"optimizer": torch.optim.SGD(mlp(TORCH).parameters())}, TypeError, "PyTorch's"),
        ({"scheduler": 0.1}, TypeError, "scheduler"),
        (
            {"scheduler": optim.lr_scheduler.StepLR(optim.SGD(mlp().parameters()), 1)},
            ValueError,
            "another optimizer",
        ),
        ({"clip_grad_norm": 0}, ValueError, "clip_grad_norm"),
        ({"clip_grad_norm": float("nan")}, ValueError, "clip_grad_norm"),
        ({"accumulate": 0}, ValueError, "accumulate"),
        ({"accumulate": 1.5}, TypeError, "accumulate"),
        ({"kernels": "fast"}, ValueError, "kernels"),
    ],
)
def test_bad_arguments(change, error, message):
    model = mlp()
    good = {"model": model, "loss_fn": F.cross_entropy, "optimizer": optim.SGD(model.parameters())}
    with pytest.raises(error, match=message):
        rt.Trainer(**good | change)


def test_says_why_nothing_trains():
    trainer = make_trainer()
    trainer.model.requires_grad_(False)
    with pytest.raises(ValueError, match=r"nothing trains.*frozen"):
        trainer.step(*rows(4))
    assert trainer.gradients(*rows(4))[1] == {}
    trainer.model.requires_grad_(True)
    trainer.loss_fn = lambda output, y: output.detach().sum()
    with pytest.raises(ValueError, match=r"nothing trains.*detach"):
        trainer.step(*rows(4))
    assert trainer.steps == 0


@pytest.mark.parametrize("trainer_first", [False, True])
def test_a_replaced_head_is_reported(trainer_first):
    model = mlp()
    optimizer = optim.Adam(model.parameters())
    if trainer_first:
        trainer = rt.Trainer(model, F.cross_entropy, optimizer)
        trainer.step(*rows(4))
    model[2] = nn.Linear(19, 4)
    if not trainer_first:
        trainer = rt.Trainer(model, F.cross_entropy, optimizer)
    with pytest.raises(ValueError, match=r"no longer has.*lacks 2\.weight, 2\.bias"):
        trainer.step(*rows(4))
    trainer.optimizer = optim.Adam(model.parameters())
    before = model[2].bias.numpy()
    trainer.step(*rows(4))
    assert (model[2].bias.numpy() != before).all()


def test_one_optimizer_may_serve_two_models():
    body, heads = nn.Linear(5, 4), nn.ModuleList([nn.Linear(4, 3), nn.Linear(4, 3)])
    optimizer = optim.Adam([*body.parameters(), *heads.parameters()])
    for head in heads:
        rt.Trainer(nn.Sequential(body, head), F.cross_entropy, optimizer).step(*rows(4))
    assert [state["step"] for state in optimizer.state.values()] == [2, 2, 1, 1, 1, 1]


def test_changing_the_clipping_threshold_does_not_trace_again(monkeypatch):
    model = mlp()
    trainer = rt.Trainer(model, F.cross_entropy, optim.SGD(model.parameters(), 1.0))
    x, y = rows(8)
    for step, limit in enumerate([None, 0.01, 0.05, None, float("inf"), 0.02]):
        if step == 2:
            forbid_tracing(monkeypatch)
        trainer.clip_grad_norm, before = limit, model.state_dict()
        norm = np.sqrt(sum((g**2).sum() for g in trainer.gradients(x, y)[1].values()))
        trainer.step(x, y)
        moved = np.sqrt(sum(((a - before[k]) ** 2).sum() for k, a in model.state_dict().items()))
        assert moved == pytest.approx(min(norm, limit or norm), rel=1e-4)


@pytest.mark.parametrize("good_steps", [0, 1, 2])
def test_a_failed_step_leaves_accumulation_as_it_was(good_steps, threads):
    trainer = make_trainer(accumulate=3)
    trainer.scheduler = optim.lr_scheduler.ExponentialLR(trainer.optimizer, 0.5)
    x, y = rows(8)
    for _ in range(good_steps):
        trainer.step(x, y)
    before = everything(trainer)
    with pytest.raises(FloatingPointError):
        trainer.step(x * np.nan, y)
    with pytest.raises(IndexError):
        trainer.step(x, y + 3)
    trainer.gradients(x, y)
    trainer.explain(x, y)
    np.testing.assert_equal(everything(trainer), before)


def test_lowering_accumulate_averages_what_there_is():
    changed, steady = make_trainer(accumulate=8), make_trainer(accumulate=3)
    steady.model.load_state_dict(changed.model.state_dict())
    for seed in range(3):
        changed.accumulate = 1 if seed == 2 else 8
        for trainer in changed, steady:
            trainer.step(*rows(8, seed))
    np.testing.assert_equal(everything(changed), everything(steady))
    assert changed.optimizer.state


def warm_trainer():
    trainer = make_trainer(accumulate=2, clip_grad_norm=0.3)
    trainer.scheduler = optim.lr_scheduler.StepLR(trainer.optimizer, 2, interval="batch")
    trainer.fit(*rows(24), batch_size=8, metrics=["accuracy"])
    trainer.predict(rows(3)[0])
    trainer.model(rows(3)[0])
    return trainer


def test_a_copy_trains_alike_and_apart():
    original = warm_trainer()
    twin, before = copy.deepcopy(original), everything(original)
    losses = [twin.step(*rows(8)) for _ in range(5)]
    np.testing.assert_equal(everything(original), before)
    assert [original.step(*rows(8)) for _ in range(5)] == losses
    np.testing.assert_equal(everything(original), everything(twin))


def test_a_copy_whose_loss_reads_the_original_is_reported():
    model, temperature = mlp(), nn.Parameter(1.0)
    optimizer = optim.SGD([*model.parameters(), temperature])
    trainer = rt.Trainer(model, lambda out, y: F.cross_entropy(out * temperature, y), optimizer)
    trainer.step(*rows(4))
    with pytest.raises(ValueError, match="no longer has"):
        copy.deepcopy(trainer).step(*rows(4))


@pytest.mark.filterwarnings("ignore:This process.*multi-threaded")
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_modules_and_trainers_go_to_a_worker(method):
    trainer, (x, y) = warm_trainer(), rows(16)
    options = {"epochs": 2, "batch_size": 8, "shuffle": False}
    with multiprocessing.get_context(method).Pool(1) as pool:
        output = pool.apply_async(trainer.model, (x,)).get(60)
        history = pool.apply_async(trainer.fit, (x, y), options).get(60)
        returned = pool.apply_async(copy.copy, (trainer,)).get(60)
    np.testing.assert_array_equal(output, trainer.model(x))
    assert history == trainer.fit(x, y, **options) == returned.fit(x, y, **options)
