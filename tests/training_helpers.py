"""A small model and data for the tests of optimizers, the Trainer, fit and checkpoints."""

import numpy as np
import pytest

import trainrt as rt
from oracle import PRECISIONS, TORCH, TRAINRT, assert_close, normal, to_torch, twin_models
from trainrt.frontend import compiled
from trainrt.nn import functional as F


def mlp(lib=TRAINRT):
    return lib.nn.Sequential(lib.nn.Linear(5, 19), lib.nn.Tanh(), lib.nn.Linear(19, 3))


def rows(count, seed=0):
    rng = np.random.default_rng(seed)
    x = normal(rng, count, 5)
    return x, (x[:, :3] + 0.5 * normal(rng, count, 3)).argmax(1)


def make_trainer(model=None, lr=0.01, **options):
    model = mlp() if model is None else model
    return rt.Trainer(model, F.cross_entropy, rt.optim.Adam(model.parameters(), lr), **options)


def everything(trainer):
    """All that a step may change, in a form that np.testing.assert_equal compares bit for bit."""
    sums = trainer.state.accumulator.pending_sums()
    return {
        "model": trainer.module.state_dict(),
        "optimizer": trainer.optimizer.state_dict(),
        "scheduler": trainer.scheduler and trainer.scheduler.state_dict(),
        "sums": [sums[p].copy() for p in trainer.optimizer.parameters() if p in sums],
        "counts": (trainer.steps, trainer.state.accumulator.batches),
        "random": rt.runtime.random.state.snapshot(),
    }


def forbid_tracing(monkeypatch):
    monkeypatch.setattr(
        compiled.Compiled, "_trace_variant", lambda *_: pytest.fail("it traced again")
    )


def check_steps(optimizer, *, scheduler=None, before_step=None, steps=20, **options):
    """Trains beside PyTorch. `optimizer(lib, model)` and `scheduler(lib, optimizer)` build those,
    and `before_step(step, model, optimizer)` may change them. Returns both sides' optimizers."""
    clip, accumulate = options.get("clip_grad_norm"), options.get("accumulate", 1)
    batches = [rows(11, seed) for seed in range(steps)]
    ours, *twins = twin_models(mlp)
    own = optimizer(TRAINRT, ours)
    schedule = scheduler and scheduler(TRAINRT, own)
    trainer = rt.Trainer(ours, F.cross_entropy, own, scheduler=schedule, **options)
    losses = [[], [], []]
    for step, batch in enumerate(batches):
        if before_step:
            before_step(step, ours, own)
        losses[0].append(trainer.step(*batch))

    steppers = [optimizer(TORCH, model) for model in twins]
    for model, stepper, dtype, history in zip(twins, steppers, PRECISIONS, losses[1:], strict=True):
        schedule = scheduler and scheduler(TORCH, stepper)
        for step, (x, y) in enumerate(to_torch(tuple(batches), dtype)):
            if before_step:
                before_step(step, model, stepper)
            loss = TORCH.F.cross_entropy(model(x), y)
            (loss / accumulate).backward()
            history.append(loss.item())
            if (step + 1) % accumulate == 0:
                if clip:
                    TORCH.nn.utils.clip_grad_norm_(model.parameters(), clip)
                stepper.step()
                stepper.zero_grad()
                if schedule:
                    schedule.step()

    assert_close(*losses, "losses")
    for name, array in ours.state_dict().items():
        assert_close(array, *(model.state_dict()[name] for model in twins), name)
    return own, steppers
