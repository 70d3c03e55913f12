"""SIGTERM during fit, and kills during a save."""

import multiprocessing
import os
import signal
import time

import numpy as np
import pytest

import trainrt as rt
from training_helpers import everything, make_trainer, mlp, rows
from trainrt.runtime import Storage
from trainrt.training import checkpoint_format, files

FORK = multiprocessing.get_context("fork")


def seeded():
    rt.manual_seed(0)
    return make_trainer(rt.nn.Sequential(mlp(), rt.nn.Dropout(0.2)), accumulate=2)


class AfterStep(rt.Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_batch_end(self, run, loss):
        if run.trainer.steps == self.step:
            self.action()


def terminate():
    signal.raise_signal(signal.SIGTERM)


class Validation(list):
    """Batches, with a SIGTERM after the first."""

    armed = False

    def __iter__(self):
        for batch in super().__iter__():
            yield batch
            if self.armed:
                self.armed = False
                terminate()
                pytest.fail("the signal waited for the whole validation")


@pytest.mark.parametrize("step", [3, 4, 12, None], ids=["mid-epoch", "end", "last", "validation"])
def test_sigterm_saves_and_fit_resumes_to_the_same_bits(step, tmp_path):
    path, validation = tmp_path / "run", Validation([rows(5, 1), rows(5, 2), rows(5, 3)])

    def fit(*callbacks):
        trainer = seeded()
        history = trainer.fit(*rows(100), epochs=3, validation_data=validation, callbacks=callbacks)
        return history, everything(trainer)

    expected, handler = fit(), signal.getsignal(signal.SIGTERM)
    validation.armed = step is None
    twice = AfterStep(step, lambda: (terminate(), terminate()))
    with pytest.raises(SystemExit, match="143"):
        fit(twice, rt.Checkpoint(path, every_epochs=99))
    assert checkpoint_format.saved_steps(path) == (step or 4)
    assert signal.getsignal(signal.SIGTERM) is handler
    np.testing.assert_equal(fit(rt.Checkpoint(path, resume=True)), expected)


def test_a_users_handler_runs_after_the_save_or_at_once_without_checkpoints(tmp_path):
    path, seen = tmp_path / "run", []
    before = signal.signal(
        signal.SIGTERM, lambda *_: seen.append(checkpoint_format.saved_steps(path))
    )
    try:
        seeded().fit(*rows(100), callbacks=[AfterStep(2, terminate)])
        with pytest.raises(SystemExit):
            seeded().fit(*rows(100), callbacks=[AfterStep(2, terminate), rt.Checkpoint(path)])
    finally:
        signal.signal(signal.SIGTERM, before)
    assert seen == [None, 2]


def test_a_worker_forked_during_fit_can_be_terminated(tmp_path):
    started = FORK.Event()
    worker = FORK.Process(target=lambda: (started.set(), time.sleep(30)), daemon=True)
    callbacks = [AfterStep(1, worker.start), rt.Checkpoint(tmp_path / "run")]
    seeded().fit(*rows(8), callbacks=callbacks)
    assert started.wait(20)
    worker.terminate()
    worker.join(20)
    assert worker.exitcode == -signal.SIGTERM


def test_a_save_clears_what_killed_ones_left_and_spares_running_ones(tmp_path):
    trainer = seeded()
    trainer.save(tmp_path / "run")

    def die_while_saving():
        os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
        trainer.save(tmp_path / "run")

    for _ in range(3):
        victim = FORK.Process(target=die_while_saving)
        victim.start()
        victim.join()
        assert len(list(tmp_path.iterdir())) == 2
        trainer.load(tmp_path / "run")
    with files.replacing(tmp_path / "third") as running:
        trainer.save(tmp_path / "other")
        assert {path.name for path in tmp_path.iterdir()} == {"run", "other", running.name}
    assert {path.name for path in tmp_path.iterdir()} == {"run", "other", "third"}


def test_ctrl_c_waits_for_a_load_to_finish(tmp_path, monkeypatch):
    trainer = seeded()
    trainer.fit(*rows(70))
    trainer.save(tmp_path / "run")
    expected, resumed, write = everything(trainer), seeded(), Storage.write

    def interrupted_write(*arguments):
        monkeypatch.undo()
        write(*arguments)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Storage, "write", interrupted_write)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            resumed.load(tmp_path / "run")
    finally:
        signal.signal(signal.SIGINT, before)
    np.testing.assert_equal(everything(resumed), expected)


@pytest.mark.parametrize("signal_count", [1, 2])
def test_only_a_second_ctrl_c_interrupts_a_scheduler_update(signal_count):
    def compute_factor(step_index):
        for _ in range(signal_count if step_index == 2 else 0):
            signal.raise_signal(signal.SIGINT)
        return 0.5**step_index

    model = mlp()
    optimizer = rt.optim.SGD(model.parameters(), lr=1.0)
    scheduler = rt.optim.lr_scheduler.LambdaLR(optimizer, compute_factor)
    trainer = rt.Trainer(model, rt.nn.functional.cross_entropy, optimizer, scheduler=scheduler)
    trainer.step(*rows(8))
    with pytest.raises(KeyboardInterrupt):
        trainer.step(*rows(8))
    assert trainer.steps == 2
    assert scheduler.get_last_lr() == [0.25 if signal_count == 1 else 0.5]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
