"""Traced code that changes `requires_grad` gets PyTorch's gradients."""

import numpy as np
import pytest
import torch

import trainrt as rt


def freeze_then_train(model, x):
    model.critic.requires_grad_(False)
    frozen = model.critic(model.actor(x))
    model.critic.requires_grad_(True)
    return frozen + model.critic(x)


def train_then_freeze(model, x):
    trained = model.critic(x)
    model.critic.requires_grad_(False)
    frozen = model.critic(model.actor(x))
    model.critic.requires_grad_(True)
    return frozen + trained


def freeze_for_every_read(model, x):
    model.critic.requires_grad_(False)
    frozen = model.critic(model.actor(x))
    model.critic.requires_grad_(True)
    return frozen


def end_frozen(model, x):
    model.critic.requires_grad_(True)
    output = model.critic(model.actor(x))
    model.critic.requires_grad_(False)
    return output


def use_view_while_frozen(model, x):
    transposed = model.critic.weight.t()
    model.critic.requires_grad_(False)
    output = model.critic(x @ transposed.unsqueeze(0)[0])
    model.critic.requires_grad_(True)
    return output


def use_copy_after_unfreezing(model, x):
    model.critic.requires_grad_(False)
    copied, transposed = model.critic.weight.clone(), model.critic.weight.t()
    model.critic.requires_grad_(True)
    return model.critic(x @ copied @ transposed.unsqueeze(0)[0])


def make_model(nn, forward):
    model = type("ActorCritic", (nn.Module,), {"forward": forward})()
    model.actor, model.critic = nn.Linear(5, 5), nn.Linear(5, 5)
    return model


@pytest.mark.parametrize("is_in_loss", [False, True])
@pytest.mark.parametrize(
    "forward",
    [
        freeze_then_train,
        train_then_freeze,
        freeze_for_every_read,
        end_frozen,
        use_view_while_frozen,
        use_copy_after_unfreezing,
    ],
)
def test_steps_match_pytorch(forward, is_in_loss):
    torch.manual_seed(0)
    expected = make_model(torch.nn, forward).double()
    model = make_model(rt.nn, (lambda _, x: x) if is_in_loss else forward)
    model.load_state_dict(expected.state_dict())
    options = {"lr": 0.1, "weight_decay": 0.1}  # decay shows whether a parameter was updated
    optimizer = torch.optim.SGD(expected.parameters(), **options)

    def compute_loss(output, _):
        return (forward(model, output) if is_in_loss else output).square().mean()

    trainer = rt.Trainer(model, compute_loss, rt.optim.SGD(model.parameters(), **options))
    for x in np.random.default_rng(0).standard_normal((5, 7, 5)):
        optimizer.zero_grad()
        expected(torch.tensor(x)).square().mean().backward()
        optimizer.step()
        trainer.step(x)
    for name, weight in expected.state_dict().items():
        np.testing.assert_allclose(model.state_dict()[name], weight, atol=1e-6, err_msg=name)


def make_trainer(forward):
    model = make_model(rt.nn, forward)
    optimizer = rt.optim.SGD(model.parameters(), lr=0.01)
    return rt.Trainer(model, lambda output, _: output.square().mean(), optimizer)


@pytest.mark.counts_traces
def test_trace_is_reused_if_the_flag_is_restored(capsys):
    def forward(model, x):
        print("traced")
        return freeze_then_train(model, x)

    trainer = make_trainer(forward)
    for _ in range(10):
        trainer.step(np.ones((2, 5)))
    assert capsys.readouterr().out.count("traced") <= 2


def test_change_to_an_unread_parameter_is_repeated():
    def forward(model, x):
        model.critic.requires_grad_(False)
        return model.actor(x)

    trainer = make_trainer(forward)
    for _ in range(3):
        trainer.model.critic.requires_grad_(True)
        for _ in range(3):
            trainer.step(np.ones((2, 5)))
            assert not trainer.model.critic.weight.requires_grad


def test_failed_step_and_explain_leave_the_flag_unchanged():
    trainer = make_trainer(end_frozen)
    trainer.explain(np.ones((2, 5)))
    assert trainer.model.critic.weight.requires_grad
    with pytest.raises(FloatingPointError):
        trainer.step(np.full((2, 5), np.nan))
    assert trainer.model.critic.weight.requires_grad
