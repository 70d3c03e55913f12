"""What test_distributed.py runs under mpiexec: `mpi_jobs.py JOB DIRECTORY`.

The oracle is a trainer without `comm`, which the other tests compare with PyTorch.
"""

import copy
import json
import os
import signal
import sys
import time
import traceback
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI

import trainrt as rt
from trainrt import nn, optim
from trainrt.compiler import rules
from trainrt.nn import functional as F
from trainrt.training import ranks

comm = MPI.COMM_WORLD
RANK, LAST = comm.rank, comm.size - 1
DIRECTORY = Path(sys.argv[2])
CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


def mlp():
    return nn.Sequential(nn.Linear(5, 19), nn.Tanh(), nn.Linear(19, 3))


def noisy():
    return nn.Sequential(nn.Linear(5, 19), nn.BatchNorm1d(19), nn.Dropout(0.3), nn.Linear(19, 3))


def rows(count, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((count, 5), np.float32)
    return x, (x[:, :3] + rng.standard_normal((count, 3))).argmax(1)


def own(*arrays):
    """Uneven on purpose: the last rank has most."""
    edges = np.arange(comm.size + 1) ** 2 * len(arrays[0]) // comm.size**2
    return [array[edges[RANK] : edges[RANK + 1]] for array in arrays]


def make(build=mlp, loss=F.cross_entropy, *, comm=comm, seed=None, **options):
    """SGD, since Adam would hide a wrong scale. Only rank 0 starts from the oracle's weights."""
    rt.manual_seed((RANK if comm else 0) if seed is None else seed)
    model = build()
    optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.95, interval="batch")
    return rt.Trainer(model, loss, optimizer, scheduler=scheduler, comm=comm, **options)


def state(trainer):
    return {
        "model": trainer.module.state_dict(),
        "optimizer": trainer.optimizer.state_dict(),
        "counts": (trainer.steps, trainer.state.accumulator.batches),
        "random": rt.runtime.random.state.snapshot(),
    }


def assert_same_model(together, alone):
    weights = together.module.state_dict()
    for name, expected in alone.module.state_dict().items():
        np.testing.assert_allclose(weights[name], expected, rtol=1e-5, atol=2e-6, err_msg=name)
    np.testing.assert_equal(weights, comm.bcast(weights))


def compare_steps(batches, *arguments, between=lambda step, trainer: None, **options):
    together, alone = (make(*arguments, comm=c, **options) for c in (comm, None))
    for step, batch in enumerate(batches):
        for trainer in together, alone:
            between(step, trainer)
        assert together.step(*own(*batch)) == pytest.approx(alone.step(*batch), rel=1e-5)
    assert_same_model(together, alone)
    return together


def compare_fit(data, *arguments, callbacks=list, **options):
    together = make(*arguments)
    history = together.fit(*data, callbacks=callbacks(), **options)
    alone = make(*arguments, comm=None)
    expected = alone.fit(*data, callbacks=callbacks(), **options)
    assert history == {name: pytest.approx(values, rel=1e-5) for name, values in expected.items()}
    assert history == comm.bcast(history)
    assert_same_model(together, alone)
    return history


UNEVEN = [rows(count, count) for count in (19, 1, 2, 19, 30, 1, 19)]


@check
def ranks_share_the_cores():
    cores = rt.get_num_threads()
    make()
    assert rt.get_num_threads() == max(1, cores // comm.size)


@check
def uneven_and_empty_shards():
    compare_steps(UNEVEN)
    compare_steps(UNEVEN[:3], mlp, lambda out, y: F.cross_entropy(out, y) + out.square().mean())
    compare_steps(UNEVEN[:1], kernels="onednn")


@check
def several_threads_a_rank():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rules, "WORK_PER_THREAD", 0)
        patch.setitem(rt.runtime.threads.settings, "threads", 2)
        compare_steps(UNEVEN[:1] * 2, clip_grad_norm=0.1)


@check
def accumulation_clipping_and_freezing():
    def freeze(step, trainer):
        trainer.model[0].requires_grad_(step not in (2, 3))

    compare_steps(UNEVEN, accumulate=3, clip_grad_norm=0.2, between=freeze)


@check
def losses_that_do_not_divide_by_rows():
    x, y = rows(18)
    y[:10] = -100  # all of rank 0's
    weight = np.array([1, 5, 0.2], np.float32)
    compare_steps([(x, y)] * 2, mlp, lambda out, y: F.cross_entropy(out, y, weight))
    compare_steps([(x, y)] * 2, mlp, partial(F.cross_entropy, reduction="sum"))


def compute_row_losses(out, y):
    return F.cross_entropy(out, y, reduction="none")


@check
def losses_are_those_of_the_whole_batch_however_they_are_written():
    batches = [rows(count, count) for count in (19, 3, 2, 19)]
    batches[-1][1][:6] = -100
    weight = np.array([1, 5, 0.2], np.float32)
    for loss in [
        lambda out, y: 0.1 * compute_row_losses(out, y).sum(),
        lambda out, y: F.cross_entropy(out, y, reduction="sum") / 8 + out.square().mean(),
        lambda out, y: compute_row_losses(out, y).sum() / len(y),
        lambda out, y: compute_row_losses(out, y).sum() / (2 * y.shape[0]),
        lambda out, y: compute_row_losses(out, y) @ (y > 0).float() / 8,
        lambda out, y: F.cross_entropy(out, y, weight) + 0.3 * out.abs().mean(0).sum(),
        lambda out, y: (out - 1).square().mean().sqrt(),
        lambda out, y: 0.1 * out.square().mean() * len(y),
        lambda out, y: out.square().sum() * (1 / len(y)),
        lambda out, y: 0.01 * out.reshape(len(y), -1).square().sum(),
        lambda out, y: 1 - (out.sigmoid()[:, 0] * (y == 0)).sum() / out.sigmoid().sum(),
    ]:
        compare_steps(batches, mlp, loss)
        together, alone = (make(mlp, loss, comm=c) for c in (comm, None))
        x, y = rows(comm.size, 1)
        assert together.step(x[RANK:][:1], y[RANK:][:1]) == pytest.approx(alone.step(x, y), 1e-5)
        assert_same_model(together, alone)


@check
def a_penalty_on_weights_counts_once():
    class Penalized(nn.Sequential):
        def forward(self, x):
            return super().forward(x), self[0].weight.square().sum()

    def compute_loss(out, y):
        return 0.1 * F.cross_entropy(out[0], y, reduction="sum") + 0.05 * out[1]

    compare_steps(UNEVEN, lambda: Penalized(*mlp()), compute_loss)


@check
def a_loss_that_mixes_rows_is_rejected():
    for loss in [
        lambda out, y: (out @ out.T).mean(),
        lambda out, y: (out - out.mean(0)).square().mean(),
        lambda out, y: out.softmax(0).square().sum(),
        lambda out, y: out.amax(),
    ]:
        with pytest.raises(ValueError, match="function of sums and means over rows"):
            make(mlp, loss).step(*rows(8))


@check
def a_change_on_one_rank_is_rejected_before_the_step():
    def set_momentum_buffer(trainer):
        saved = trainer.optimizer.state_dict()
        saved["state"][1]["momentum_buffer"] = np.ones(19, np.float32)
        trainer.optimizer.load_state_dict(saved)

    for change, message in [
        (lambda t: t.optimizer.param_groups[0].update(lr=0.5), "lr of parameter group 0"),
        (lambda t: setattr(t, "clip_grad_norm", 2.0), "clip_grad_norm"),
        (lambda t: setattr(t, "accumulate", 2), "accumulate"),
        (lambda t: t.model[1].eval(), "the mode of 'model.1'"),
        (lambda t: t.model[2].bias.fill_(1.0), "checksum of 'model/2.bias'"),
        (set_momentum_buffer, "'momentum_buffer' for 'model/0.bias'"),
    ]:
        trainer = make()
        trainer.step(*rows(8))
        if RANK == LAST:
            change(trainer)
        before = state(trainer)
        for _ in range(2):
            with pytest.raises(ValueError, match=message):
                trainer.step(*rows(8))
        np.testing.assert_equal(state(trainer), before)
        change(trainer)
        trainer.step(*rows(8))
        np.testing.assert_equal(trainer.model.state_dict(), comm.bcast(trainer.model.state_dict()))


@check
def embeddings():
    def build():
        return nn.Sequential(nn.Embedding(5000, 4), nn.Flatten(), nn.Linear(8, 3))

    tokens = np.random.default_rng(0).integers(20, size=(3, 11, 2))
    compare_steps([(t, t[:, 0] % 3) for t in tokens], build, clip_grad_norm=0.5)


@check
def only_trainable_gradients_travel_and_aux_stays():
    trainer = make(mlp, lambda out, y: (F.cross_entropy(out, y), out))
    trainer.model[0].requires_grad_(False)
    sizes, add_up = [], trainer.replica.ranks.add_up
    x, y = own(*rows(3))
    expected = trainer.model(x) if len(x) else None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer.replica.ranks, "add_up", lambda a: sizes.append(a.size) or add_up(a))
        _, aux = trainer.step(x, y)
    assert sizes == [19 * 3 + 3]
    assert aux is None if expected is None else np.allclose(aux, expected, atol=1e-6)


@check
def a_new_head_is_rank_zeros():
    def replace(step, trainer):
        if step == 1:
            rt.manual_seed(7 + (RANK if trainer.comm else 0))
            trainer.model[2], trainer.scheduler = nn.Linear(19, 3), None
            trainer.optimizer = optim.SGD(trainer.model.parameters(), 0.1)

    trainer = compare_steps(UNEVEN[:1] * 3, between=replace)
    assert copy.deepcopy(trainer).comm is None
    assert trainer.explain(*rows(19)).ops


@check
def fit_with_validation_metrics_and_early_stopping():
    history = compare_fit(
        rows(45),
        epochs=30,
        batch_size=11,
        validation_data=rows(13, 1),
        metrics=["accuracy"],
        callbacks=lambda: [rt.EarlyStopping(patience=1)],
    )
    assert len(history["val_accuracy"]) < 30
    compare_fit(rows(5), batch_size=LAST, shuffle=False)  # the last rank never has a row


@check
def fit_with_a_cached_prefix():
    def build():
        body = nn.Sequential(nn.Linear(5, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh())
        body.append(nn.Linear(256, 8))
        return nn.Sequential(body.requires_grad_(False), nn.Linear(8, 3))

    used, advance = [], rt.training.replica.Replica.advance
    with pytest.MonkeyPatch.context() as patch:
        spy = lambda self, p, x, y: used.append(type(y).__name__) or advance(self, p, x, y)  # noqa: E731
        patch.setattr(rt.training.replica.Replica, "advance", spy)
        compare_fit(rows(50), build, epochs=3, batch_size=13, validation_split=0.2)
    assert "WithCached" in used


@check
def fit_on_iterables_of_different_lengths():
    batches = [rows(20, 0), rows(20, 1), rows(1, 2)]
    together, alone = make(), make(comm=None)
    history = together.fit([tuple(own(*b)) for b in batches if len(own(*b)[0])], epochs=2)
    assert history["loss"] == pytest.approx(alone.fit(batches, epochs=2)["loss"], rel=1e-5)
    assert_same_model(together, alone)


@check
def dropout_differs_by_rank_and_step():
    trainer = make(noisy, lambda out, y: (F.cross_entropy(out, y), rt.rand_like(out)), seed=0)
    draws = [trainer.step(*rows(8))[1].tobytes() for _ in range(2)]
    assert len({draw for each in comm.allgather(draws) for draw in each}) == 2 * comm.size


@check
def a_fault_on_one_rank_commits_on_none():
    trainer, (x, y) = make(noisy, accumulate=2), rows(8)
    trainer.step(x, y)
    before = state(trainer)
    for batch, error, message in [
        ((x, y + 3), IndexError, "label . is out of range"),
        ((x * np.nan, y), FloatingPointError, "NaN"),
        ((x[:, :4], y), ValueError, "layer '0'"),
    ]:
        with pytest.raises(error, match=message if RANK == LAST else f"rank {LAST}.*{message}"):
            trainer.step(*(batch if RANK == LAST else (x, y)))
    with pytest.raises(ValueError, match="none on any"):
        trainer.step(x[:0], y[:0])
    with pytest.raises(FloatingPointError, match="every label is ignored"):
        trainer.step(x, np.full(8, -100))
    trainer.model[0].weight.requires_grad_(RANK > 0)
    with pytest.raises(ValueError, match=r"0\.weight on only some"):
        trainer.step(x, y)
    trainer.model[0].weight.requires_grad_(True)
    np.testing.assert_equal(state(trainer), before)
    trainer.step(x, y)
    assert trainer.steps == 2


@check
def ranks_that_differ_are_told():
    with pytest.raises(ValueError, match=r"'model/weight'.*\[3, 5\] on rank 0.*\[4, 5\] on rank 1"):
        make(lambda: nn.Linear(5, 3 + RANK))
    trainer = make()
    with pytest.raises(ValueError, match="the number of rows"):
        trainer.fit(*rows(10 + RANK))
    with pytest.raises(RuntimeError, match="out of step"):
        trainer.fit(*rows(10)) if RANK else trainer.step(*rows(10))
    with pytest.raises(FileNotFoundError):
        trainer.load(DIRECTORY / "absent")


class AtStep(rt.Callback):
    """Acts on the last rank alone."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_batch_end(self, run, loss):
        if run.rank == LAST and run.trainer.steps == self.step:
            self.action(run)


@check
def one_ranks_stop_error_or_ctrl_c_holds_for_all():
    trainer, data = make(), rows(200)
    trainer.fit(*data, epochs=5, callbacks=[AtStep(2, lambda run: run.stop())])
    assert trainer.steps == 2
    with pytest.raises(ZeroDivisionError):
        trainer.fit(*data, callbacks=[AtStep(4, lambda run: 1 / 0)])
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(*data, callbacks=[AtStep(6, lambda run: signal.raise_signal(signal.SIGINT))])
    assert trainer.steps == 6


@check
def saving_needs_only_rank_zero():
    path, batch = DIRECTORY / f"seen-by-{RANK}", rows(8, RANK)
    trainer = make(noisy, accumulate=2)
    trainer.step(*batch)
    trainer.save(path)
    assert path.exists() == (RANK == 0)
    expected = [trainer.step(*batch) for _ in range(3)]
    resumed = make(noisy, accumulate=2, seed=99)
    resumed.load(path)
    resumed.save(path)
    resumed.load(path)
    assert [resumed.step(*batch) for _ in range(3)] == expected


def checks():
    results = {}
    for function in CHECKS:
        try:
            function()
        except Exception, pytest.fail.Exception:
            results[function.__name__] = traceback.format_exc()
        else:
            results[function.__name__] = "passed"
        (DIRECTORY / f"results-{RANK}.json").write_text(json.dumps(results))


def long_fit(*callbacks):
    trainer = make(noisy, accumulate=2)
    history = trainer.fit(
        *rows(100), epochs=4, batch_size=20, validation_split=0.2, callbacks=callbacks
    )
    return history, state(trainer)


def terminated():
    def wait_for_the_signal(run):
        print("ready", flush=True)
        while not run._interrupt.received:
            time.sleep(0.01)

    long_fit(AtStep(7, wait_for_the_signal), rt.Checkpoint(DIRECTORY / "run", every_epochs=99))


def resumed():
    early = AtStep(7, lambda run: pytest.fail("it started again"))
    result = long_fit(early, rt.Checkpoint(DIRECTORY / "run", resume=True))
    np.testing.assert_equal(result, long_fit())


def failing(how, then=lambda trainer: trainer.step(*rows(8))):
    ranks.GRACE_SECONDS = 0.3
    trainer = make()
    if RANK == LAST:
        how()
    then(trainer)


JOBS = {
    "checks": checks,
    "terminated": terminated,
    "resumed": resumed,
    "raises": partial(failing, lambda: 1 / 0, lambda trainer: comm.Barrier()),
    "raises-early": lambda: 1 / 0 if RANK else make(),
    "exits": partial(failing, sys.exit),
    "killed": partial(failing, lambda: os.kill(os.getpid(), signal.SIGKILL)),
}

if __name__ == "__main__":
    JOBS[sys.argv[1]]()
