"""No save destroys another file or records an inconsistent state, whatever runs beside it."""

import copy
import multiprocessing
import os
import signal
import sys
import threading
from concurrent import futures
from pathlib import Path

import numpy as np
import pytest

import trainrt as rt
from resume_helpers import make_seeded_trainer
from training_helpers import everything, rows
from trainrt import optim
from trainrt.training import checkpoint_format, checksums

X, Y = rows(24)
FORK = multiprocessing.get_context("fork")

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def train_steps(trainer, count):
    for _ in range(count):
        trainer.step(X, Y)
    return trainer


@pytest.mark.parametrize(
    "write",
    [
        lambda path: rt.save_weights(make_seeded_trainer(2).model, path),
        lambda path: path.write_text("a,b\n1,2\n"),
        lambda path: train_steps(make_seeded_trainer(2), 1).save(path),
        lambda path: train_steps(make_seeded_trainer(2), 2).save(path),
    ],
    ids=["weights", "text", "shorter run", "equally long run"],
)
def test_a_file_that_is_not_this_runs_is_replaced_only_with_overwrite(path, write):
    write(path)
    contents, trainer = path.read_bytes(), train_steps(make_seeded_trainer(), 2)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        trainer.save(path)
    for resume in False, True:
        with pytest.raises((FileExistsError, ValueError)):
            trainer.fit(X, Y, callbacks=[rt.Checkpoint(path, resume=resume)])
    assert (trainer.steps, path.read_bytes()) == (2, contents)
    trainer.save(path, overwrite=True)
    train_steps(trainer, 1).save(path)
    assert list(path.parent.iterdir()) == [path]


def test_a_run_replaces_its_ancestors_files_but_not_its_siblings(tmp_path):
    base, best, branch = (tmp_path / name for name in ("base", "best", "branch"))
    original = train_steps(make_seeded_trainer(), 1)
    original.save(base)
    train_steps(original, 1).save(best)
    first, second = make_seeded_trainer(), make_seeded_trainer()
    first.load(base)
    second.load(base)
    train_steps(first, 2).save(best)
    first.save(branch)
    for sibling in second, copy.deepcopy(original):
        with pytest.raises(FileExistsError, match="another run"):
            train_steps(sibling, 5).save(branch)
    first.load(base)
    train_steps(first, 3).save(branch)


def test_a_repeated_script_may_write_the_same_checkpoint_again(path):
    for _ in range(2):
        train_steps(make_seeded_trainer(), 2).save(path)
    assert checkpoint_format.saved_steps(path) == 2


@pytest.mark.parametrize("is_same_run", [False, True])
def test_a_writer_that_is_overtaken_does_not_rename(path, monkeypatch, is_same_run):
    slow, fast = train_steps(make_seeded_trainer(), 2), make_seeded_trainer(2)
    if is_same_run:
        slow.save(path)
        fast.load(path)

    def save_first(descriptor):
        monkeypatch.undo()
        train_steps(fast, 1).save(path)

    monkeypatch.setattr(os, "fsync", save_first)
    with pytest.raises(FileExistsError):
        slow.save(path)
    assert checkpoint_format.saved_steps(path) == fast.steps
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("exists", [False, True])
def test_one_of_several_racing_runs_gets_the_path(path, exists):
    trainers = [train_steps(make_seeded_trainer(), count) for count in range(1, 5)]
    barrier = threading.Barrier(len(trainers))

    def save(trainer):
        barrier.wait(20)
        trainer.save(path)

    with futures.ThreadPoolExecutor(len(trainers)) as pool:
        for _ in range(10):
            path.unlink(missing_ok=True)
            if exists:
                path.touch()
            errors = [job.exception() for job in [pool.submit(save, each) for each in trainers]]
            assert sum(isinstance(error, FileExistsError) for error in errors) == 3
            assert checkpoint_format.saved_steps(path) == errors.index(None) + 1


class Unsaveable(rt.Callback):
    def state_dict(self):
        return {"seen": {1, 2}}


@pytest.mark.parametrize("holder", ["scheduler", "optimizer", "Unsaveable"])
def test_unsaveable_state_is_rejected_before_training(path, holder):
    trainer, callbacks = make_seeded_trainer(), [rt.Checkpoint(path, every_epochs=9)]
    trainer.scheduler = optim.lr_scheduler.LinearLR(trainer.optimizer)
    if holder == "scheduler":
        trainer.scheduler.shape = abs
    elif holder == "optimizer":
        trainer.optimizer.param_groups[0]["source"] = Path()
    else:
        callbacks.append(Unsaveable())
    with pytest.raises(TypeError, match=f"cannot save.*{holder}"):
        trainer.fit(X, Y, epochs=9, callbacks=callbacks)
    assert trainer.steps == 0


def test_the_checksum_needs_no_thread(monkeypatch):
    def fail_to_start(thread):
        raise RuntimeError

    expected = checksums.crc32_of([bytes(range(256))])
    monkeypatch.setattr(checksums, "BYTES_PER_THREAD", 16)
    monkeypatch.setattr(threading.Thread, "start", fail_to_start)
    assert checksums.crc32_of([bytes(range(256))], 2) == expected


class Unfreeze(rt.Callback):
    def on_epoch_end(self, run, logs):
        run.trainer.model.requires_grad_(True)


@pytest.mark.parametrize("loop", ["step", "arrays", "iterable"])
def test_a_signal_handler_saves_a_consistent_state_at_any_line(tmp_path, loop):
    def start():
        trainer = make_seeded_trainer(accumulate=2)
        trainer.model[0].requires_grad_(False)
        trainer.scheduler = optim.lr_scheduler.LinearLR(trainer.optimizer)
        return trainer

    def finish(trainer):
        if loop == "step":
            return everything(train_steps(trainer, 6 - trainer.steps))
        data = {"x": X, "y": Y, "batch_size": 8}
        if loop == "iterable":
            data = {"x": list(zip(np.split(X, 3), np.split(Y, 3), strict=True))}
        if trainer.steps < 6 or trainer.state.position:
            callbacks = [Unfreeze(), rt.EarlyStopping()]
            trainer.fit(**data, epochs=2, validation_data=(X, Y), callbacks=callbacks)
        return everything(trainer)

    def save(number, frame):
        nonlocal is_saving
        is_saving = True
        trainer.save(tmp_path / "latest")
        is_saving = False
        checkpoints.add((tmp_path / "latest").read_bytes())

    def raise_at_each_line(frame, event, argument):
        if Path(frame.f_code.co_filename).name not in ("trainer.py", "fit.py", "evaluation.py"):
            return None
        if not is_saving:
            signal.raise_signal(signal.SIGUSR1)
        return raise_at_each_line

    expected, checkpoints, trainer, is_saving = finish(start()), set(), start(), False
    previous_handler, previous_tracer = signal.signal(signal.SIGUSR1, save), sys.gettrace()
    sys.settrace(raise_at_each_line)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "fsync", lambda descriptor: None)
            finish(trainer)
    finally:
        sys.settrace(previous_tracer)
        assert signal.signal(signal.SIGUSR1, previous_handler) is save
    assert len(checkpoints) >= 7
    for contents in checkpoints:
        (tmp_path / "copy").write_bytes(contents)
        resumed = start()
        resumed.load(tmp_path / "copy")
        np.testing.assert_equal(finish(resumed), expected)


def test_a_save_inside_a_step_of_fit_is_rejected(path):
    def save_in_loss(output, y):
        trainer.save(path)

    trainer = make_seeded_trainer()
    trainer.loss_fn = save_in_loss
    with pytest.raises(RuntimeError, match="a step is in progress"):
        trainer.fit(X, Y)


@pytest.mark.parametrize("activity", ["step", "fit", "evaluate"])
def test_a_child_forked_beside_a_busy_thread_has_a_usable_trainer(path, activity):
    trainer, started, finished = make_seeded_trainer(), threading.Event(), threading.Event()

    def generate_batches():
        while not finished.is_set():
            yield X, Y
            started.set()
            if activity == "evaluate":
                finished.wait(60)

    def work():
        if activity == "step":
            for batch in generate_batches():
                trainer.step(*batch)
        else:
            getattr(trainer, activity)(generate_batches())

    def use_trainer():
        assert all(module.training for module in trainer.model.modules())
        assert trainer.optimizer.state_dict()["state"][0]["step"] == trainer.steps
        trainer.save(path, overwrite=True)
        trainer.load(path)
        trainer.predict(X)
        trainer.step(X, Y)
        trainer.fit(X, Y)

    trainer.step(X, Y)
    with futures.ThreadPoolExecutor(1) as pool:
        job = pool.submit(work)
        try:
            assert started.wait(20)
            for _ in range(3):
                child = FORK.Process(target=use_trainer, daemon=True)
                child.start()
                child.join(30)
                child.kill()
                assert child.exitcode == 0
        finally:
            finished.set()
        job.result()
