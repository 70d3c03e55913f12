import numpy as np
import pytest
import torch

import trainrt as rt
from oracle import TORCH, TRAINRT, assert_close, to_torch, twin_models
from training_helpers import check_steps, everything, forbid_tracing, make_trainer, mlp, rows
from trainrt import optim
from trainrt.nn import functional as F

EVERY_OPTION = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1, "maximize": True}),
    ("SGD", {"momentum": 0.8, "nesterov": True, "weight_decay": 0.01}),
    ("Adam", {}),
    ("Adam", {"betas": (0.7, 0.8), "eps": 1e-3, "weight_decay": 0.1, "amsgrad": True}),
    ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True, "maximize": True}),
    ("AdamW", {}),
    ("AdamW", {"betas": (0.5, 0.6), "weight_decay": 0.3, "amsgrad": True, "maximize": True}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.8, "eps": 1e-3, "momentum": 0.7, "weight_decay": 0.1}),
    ("RMSprop", {"centered": True, "momentum": 0.5, "maximize": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.2}),
    ("Adagrad", {"eps": 1e-2, "maximize": True}),
]
EACH_RULE = [EVERY_OPTION[i] for i in (1, 4, 10, 12)]


def builder(name, options):
    return lambda lib, model: getattr(lib.optim, name)(model.parameters(), **options)


@pytest.mark.parametrize(("name", "options"), EVERY_OPTION)
def test_weights_and_state_match_pytorch(name, options):
    ours, twins = check_steps(builder(name, options))
    state, *expected = (each.state_dict()["state"] for each in (ours, *twins))
    assert state.keys() == expected[0].keys()
    for number, arrays in state.items():
        assert arrays.pop("step") == 20
        assert arrays.keys() == expected[0][number].keys() - {"step"}
        for key, array in arrays.items():
            assert_close(array, *(each[number][key] for each in expected), key)


@pytest.mark.parametrize(("name", "options"), EACH_RULE)
def test_groups_with_clipping_and_accumulation(name, options, threads):
    def grouped(lib, model):
        first = {"params": model[0].parameters(), "lr": 0.003, "weight_decay": 0.0}
        groups = [first, {"params": model[2].parameters()}]
        return getattr(lib.optim, name)(groups, lr=0.02, **options)

    check_steps(grouped, clip_grad_norm=0.4, accumulate=3)


@pytest.mark.parametrize("clip", [0.05, 100])
def test_clipping(clip, threads, kernels):
    check_steps(builder("SGD", {"lr": 0.5}), clip_grad_norm=clip, kernels=kernels)


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize(("name", "options"), EACH_RULE)
def test_freezing_and_unfreezing_at_any_point(name, options, accumulate):
    def freeze(step, model, optimizer):
        model[0].requires_grad_(step in (2, 3, 4, 10, 14, 15, 16, 17))
        model[2].bias.requires_grad_(step % 5 < 2)

    optimizer = builder(name, options)
    check_steps(optimizer, before_step=freeze, accumulate=accumulate, clip_grad_norm=0.5)


@pytest.mark.parametrize(
    ("name", "options", "changes"),
    [
        ("SGD", {"dampening": 0.4}, {"lr": 0.2, "momentum": 0.9, "weight_decay": 0.1}),
        ("Adam", {}, {"lr": 0.02, "betas": (0.5, 0.9), "eps": 0.01, "weight_decay": 0.1}),
        ("RMSprop", {"momentum": 0.5}, {"alpha": 0.5, "momentum": 0.0, "eps": 0.01}),
        ("Adagrad", {}, {"lr": np.float32(0.125), "lr_decay": 0.1}),
    ],
)
def test_changing_numbers_does_not_trace_again(name, options, changes, monkeypatch):
    def change(step, model, optimizer):
        if step == 1:
            forbid_tracing(monkeypatch)
        if step % 4 == 3:
            group, source = optimizer.param_groups[0], changes if step % 8 == 3 else None
            group.update(source or {key: optimizer.defaults[key] for key in changes})

    check_steps(builder(name, options), before_step=change)


def test_adding_a_group():
    def add(step, model, optimizer):
        model[0].requires_grad_(step >= 7)
        if step == 7:
            optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.05})

    check_steps(lambda lib, model: lib.optim.Adam(model[2].parameters()), before_step=add)


@pytest.mark.parametrize(("name", "options"), [EVERY_OPTION[0], *EACH_RULE])
def test_continues_from_pytorchs_state(name, options):
    ours, *twins = twin_models(mlp)
    x, y = rows(9)
    for model in twins:
        stepper = builder(name, options)(TORCH, model)
        for step in range(6):
            if step == 3 and model is twins[1]:
                optimizer = getattr(TRAINRT.optim, name)(ours.parameters(), lr=5.0)
                ours.load_state_dict(model.state_dict())
                optimizer.load_state_dict(stepper.state_dict())
            stepper.zero_grad()
            TORCH.F.cross_entropy(model(to_torch(x, model[0].bias.dtype)), to_torch(y)).backward()
            stepper.step()
    trainer = rt.Trainer(ours, F.cross_entropy, optimizer)
    for _ in range(3):
        trainer.step(x, y)
    for key, array in ours.state_dict().items():
        assert_close(array, *(model.state_dict()[key] for model in twins), key)


@pytest.mark.parametrize("warm_steps", [0, 2])
@pytest.mark.parametrize(("name", "options"), EACH_RULE)
def test_loading_an_earlier_state_repeats_the_steps(name, options, warm_steps):
    model = mlp()
    trainer = rt.Trainer(model, F.cross_entropy, builder(name, options)(TRAINRT, model))
    for _ in range(warm_steps):
        trainer.step(*rows(9))
    weights, state = model.state_dict(), trainer.optimizer.state_dict()
    first = [trainer.step(*rows(9)) for _ in range(4)]
    model.load_state_dict(weights)
    trainer.optimizer.load_state_dict(state)
    assert [trainer.step(*rows(9)) for _ in range(4)] == first


def test_a_mismatched_state_changes_nothing():
    trainer, other = make_trainer(), mlp()
    trainer.step(*rows(9))
    before, state = everything(trainer), trainer.optimizer.state_dict()
    state["param_groups"][0]["lr"] = 3.0
    state["state"][3]["exp_avg"] = np.zeros(4)
    with pytest.raises(ValueError, match=r"parameter 3 has 'exp_avg' of shape \(4,\)"):
        trainer.optimizer.load_state_dict(state)
    with pytest.raises(ValueError, match=r"hold \[4\] parameters.*\[2\]"):
        trainer.optimizer.load_state_dict(optim.Adam(other[0].parameters()).state_dict())
    with pytest.raises(ValueError, match="kind of optimizer"):
        optim.SGD(other.parameters()).load_state_dict(before["optimizer"])
    np.testing.assert_equal(everything(trainer), before)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda p: optim.SGD([]), ValueError, "no parameters"),
        (lambda p: optim.SGD(p[0]), TypeError, "model.parameters"),
        (lambda p: optim.SGD(set(p)), TypeError, "got a set"),
        (lambda p: optim.SGD([{"lr": 1}]), TypeError, "'params'"),
        (lambda p: optim.SGD(torch.nn.Linear(1, 1).parameters()), TypeError, "torch"),
        (lambda p: optim.SGD([{"params": p}, {"params": p}]), ValueError, "two groups"),
        (lambda p: optim.SGD(p, nesterov=True), ValueError, "nesterov"),
        (lambda p: optim.SGD(p + p), ValueError, "twice in group 0"),
        (lambda p: optim.SGD([{"params": set(p)}]), TypeError, "got a set"),
        (lambda p: optim.Optimizer(p, {}), TypeError, "custom optimizer"),
        (lambda p: optim.Adam(p, lr=-1), ValueError, "lr"),
        (lambda p: optim.Adam(p, lr=float("nan")), ValueError, "lr"),
        (lambda p: optim.Adam(p, betas=0.9), ValueError, "betas"),
        (lambda p: optim.Adam(p, betas=(0.9, 1)), ValueError, "betas"),
        (lambda p: optim.Adam(p).step(), RuntimeError, "Trainer"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make(list(mlp().parameters()))


@pytest.mark.parametrize("method", ["step", "zero_grad"])
@pytest.mark.parametrize("owner", ["subclass", "instance", "class"])
def test_an_overridden_method_is_rejected(owner, method, monkeypatch):
    trainer = make_trainer()
    trainer.step(*rows(4))
    before = trainer.model.state_dict()

    def override_and_step():
        if owner == "subclass":
            subclass = type("Clipped", (optim.Adam,), {method: lambda self: None})
            trainer.optimizer = subclass(trainer.model.parameters())
        else:
            target = trainer.optimizer if owner == "instance" else optim.Adam
            monkeypatch.setattr(target, method, lambda *_: None)
        trainer.step(*rows(4))

    with pytest.raises(TypeError, match=rf"{method}\(\) is overridden"):
        override_and_step()
    np.testing.assert_equal(trainer.model.state_dict(), before)


def test_adamw_stays_decoupled_after_loading_adams_state():
    optimizer = optim.AdamW(mlp().parameters())
    optimizer.load_state_dict(torch.optim.Adam(mlp(TORCH).parameters(), 0.5).state_dict())
    group = optimizer.param_groups[0]
    assert (group["lr"], group["decoupled_weight_decay"]) == (0.5, True)


def test_state_rejects_writes():
    trainer = make_trainer()
    trainer.step(*rows(4))
    with pytest.raises(TypeError, match="assignment"):
        trainer.optimizer.state[trainer.model[0].bias]["exp_avg"] = np.zeros(19)
    with pytest.raises(AttributeError, match="clear"):
        trainer.optimizer.state.clear()


@pytest.mark.parametrize("container", [tuple, list])
def test_a_setting_that_changes_together_with_the_rate_takes_effect(container):
    optimizer = optim.Adam([rt.nn.Parameter(1.0)], betas=(0.9, 0.99))
    group = optimizer.param_groups[0]
    group["betas"] = container(group["betas"])
    for lr, beta in (0.5, 0.9), (0.25, 0.9), (0.125, 0.5):
        group["lr"] = lr
        if container is list:
            group["betas"][0] = beta
        elif beta != group["betas"][0]:
            group["betas"] = (beta, 0.99)
        optimizer.refresh()
        assert optimizer.settings[0].array[[0, 3]] == pytest.approx([lr, beta])
