"""The four configurations, and freezing that changes between steps."""

import numpy as np
import pytest

import trainrt as rt
from oracle import (
    PRECISIONS,
    TORCH,
    TRAINRT,
    assert_close,
    check_training,
    mixes,
    normal,
    to_torch,
    twin_models,
)
from trainrt import nn, optim
from trainrt.nn import functional as F


def branching(lib):
    class Model(lib.nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = lib.nn.Linear(4, 4)
            self.shared = lib.nn.Linear(4, 4, bias=False)
            self.act = lib.nn.PReLU(4)
            self.detached = lib.nn.Linear(4, 4, bias=False)
            self.unused = lib.nn.Linear(4, 4, bias=False)

        def forward(self, x):
            h = self.shared(self.stem(x).tanh())
            return self.shared(self.act(h)) + h * self.detached(h).detach()

    return Model()


def trainer_for(model, **options):
    return rt.Trainer(model, F.mse_loss, optim.Adam(model.parameters()), **options)


def configurations(plan):
    return {op.name: (op.config, set(op.backward), op.reason) for op in plan.ops}


def test_the_four_configurations(rng, threads, kernels):
    model, x = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4))), normal(rng, 7, 4)
    model[::2].requires_grad_(False)
    plan = trainer_for(model, kernels=kernels).explain(x, x)
    assert list(configurations(plan).values())[:4] == [
        ("inference", set(), "nothing at or before it trains"),
        ("training", {"weights"}, "it trains, and nothing before it does"),
        ("training", {"data"}, "its weights are frozen, but something before it trains"),
        ("training", {"data", "weights"}, "it trains, and so does something before it"),
    ]
    assert [op.kind for op in plan.ops] == ["linear"] * 4 + ["mse_loss"]
    assert all(op.implementation in str(plan) and op.reason in str(plan) for op in plan.ops)


def test_reasons_for_ops_that_the_gradient_misses(rng):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.teacher, self.cut = (nn.Linear(4, 4) for _ in range(3))

        def forward(self, x):
            h = self.first(x)
            with rt.no_grad():
                target = self.teacher(h)
            return h + target + self.cut(h).detach()

    x = normal(rng, 3, 4)
    found = configurations(trainer_for(Model()).explain(x, x))
    assert found["teacher"] == ("inference", set(), "it runs under no_grad")
    assert found["cut"] == ("inference", set(), "no gradient reaches it")


@pytest.mark.parametrize(
    "frozen", mixes(["stem.weight", "stem.bias", "shared.weight", "act.weight"])[:-1], ids="+".join
)
def test_any_mix_of_frozen_parameters(frozen, rng, kernels):
    check_training(
        branching,
        lambda lib, output, y: lib.F.mse_loss(output, y),
        lambda lib, parameters: lib.optim.AdamW(parameters, lr=0.01),
        [(normal(rng, 7, 4), normal(rng, 7, 4)) for _ in range(3)],
        frozen=frozen,
        kernels=kernels,
    )


def test_freezing_changes_between_steps(rng, threads, kernels):
    """Adam's state and step count start at the first update, and wait while it is frozen."""
    ours, *twins = models = twin_models(branching)
    trainer = trainer_for(ours, kernels=kernels)
    steppers = [TORCH.optim.Adam(twin.parameters()) for twin in twins]
    for frozen in ["stem", "stem", "unused", "shared", "act", "shared", "stem", "unused"]:
        batch = normal(rng, 7, 4), normal(rng, 7, 4)
        for model in models:
            getattr(model.requires_grad_(True), frozen).requires_grad_(False)
        trainer.step(*batch)
        for twin, stepper, dtype in zip(twins, steppers, PRECISIONS, strict=True):
            x, y = to_torch(batch, dtype)
            stepper.zero_grad()
            TORCH.F.mse_loss(twin(x), y).backward()
            stepper.step()
    for name, array in ours.state_dict().items():
        assert_close(array, *(twin.state_dict()[name] for twin in twins), name)


def test_a_parameter_that_never_trains_has_no_state_and_keeps_its_bits(rng, kernels):
    model, x = branching(TRAINRT), normal(rng, 7, 4)
    model.stem.weight.requires_grad_(False)[0] = [-0.0, 1e-42, 1, 2]
    held = [p for p in model.parameters() if p is not model.stem.bias]
    optimizer = optim.AdamW(held, weight_decay=0.5)
    trainer = rt.Trainer(model, F.mse_loss, optimizer, kernels=kernels)
    before = model.state_dict()
    for _ in range(3):
        trainer.step(x, x)
    changed = [
        n for n, array in model.state_dict().items() if array.tobytes() != before[n].tobytes()
    ]
    assert changed == ["shared.weight", "act.weight"]
    assert set(trainer.gradients(x, x)[1]) == set(changed)
    assert set(optimizer.storage) == {model.shared.weight, model.act.weight}


def test_a_frozen_weight_has_no_gradient_buffer(rng):
    rt.set_num_threads(1)
    model = nn.Sequential(nn.Linear(2, 512), nn.Linear(512, 512), nn.Linear(512, 2))
    trainer, x = trainer_for(model), normal(rng, 3, 2)
    weight_bytes = model[1].weight.numpy().nbytes
    assert trainer.explain(x, x).arena_bytes >= weight_bytes
    model[1].requires_grad_(False)
    assert trainer.explain(x, x).arena_bytes < weight_bytes / 2


def test_an_input_trains_as_a_parameter(rng, threads):
    model = nn.Linear(3, 2).requires_grad_(False)
    x, y = nn.Parameter(normal(rng, 7, 3)), normal(rng, 7, 2)
    start = x.numpy()
    trainer = rt.Trainer(model, F.mse_loss, optim.SGD([x], lr=0.5))
    assert trainer.explain(x, y).ops[0].backward == {"data"}
    trainer.step(x, y)
    gradient = 2 * (model(start) - y) @ model.weight.numpy() / y.size
    np.testing.assert_allclose(x.numpy(), start - 0.5 * gradient, atol=1e-6)
    np.testing.assert_allclose(model(x), model(x.numpy()), atol=1e-6)
