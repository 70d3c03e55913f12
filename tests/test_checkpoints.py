import contextlib
import os
import resource
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import trainrt as rt
from oracle import TORCH, TRAINRT
from training_helpers import everything, make_trainer, mlp, rows
from trainrt import nn, optim
from trainrt.nn import functional as F
from trainrt.optim import lr_scheduler
from trainrt.training import checkpoint_format, checksums, tensor_files

VERSION_1 = Path(__file__).parent / "data" / "checkpoint-v1.safetensors"


class CrashError(Exception):
    pass


class CrashAt(rt.Callback):
    def __init__(self, step):
        self.step = step

    def on_batch_end(self, run, loss):
        if run.trainer.steps == self.step:
            raise CrashError


def full_trainer(seed=1, plateau=False):
    """It has every kind of state."""
    rt.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 3))
    temperature = nn.Parameter(1.0 + seed)
    optimizer = optim.AdamW([{"params": model.parameters()}, {"params": [temperature]}], 0.05)
    if plateau:
        scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
    else:
        parts = [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 9)]
        scheduler = lr_scheduler.SequentialLR(optimizer, parts, [2])

    def loss_fn(output, y):
        return F.cross_entropy(output / temperature, y)

    options = {"scheduler": scheduler, "accumulate": 3, "clip_grad_norm": 0.5}
    return rt.Trainer(model, loss_fn, optimizer, **options)


def job(trainer, *callbacks, epochs=4):
    """Five steps an epoch."""
    callbacks = [*callbacks, rt.EarlyStopping(patience=2, min_delta=1.0)]
    options = {"batch_size": 8, "validation_split": 0.25, "metrics": ["accuracy"]}
    return trainer.fit(*rows(48), epochs=epochs, callbacks=callbacks, **options)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@pytest.mark.parametrize(
    ("crash", "every_steps", "plateau"),
    [
        (2, 1, False),
        (6, 1, False),
        (8, 7, True),
        (11, 2, False),
        (13, None, True),
        (99, None, False),
    ],
)
def test_a_rerun_resumes_to_the_same_bits(path, crash, every_steps, plateau):
    straight = full_trainer(plateau=plateau)
    expected = job(straight), everything(straight)
    assert len(expected[0]["loss"]) == 3
    saver = rt.Checkpoint(path, every_steps=every_steps, resume=True)
    with contextlib.suppress(CrashError):
        job(full_trainer(plateau=plateau), saver, CrashAt(crash))
    resumed = full_trainer(seed=2, plateau=plateau)
    np.testing.assert_equal((job(resumed, saver), everything(resumed)), expected)


def test_saving_after_an_interruption_and_loading_into_a_used_trainer(path, threads):
    trainer = full_trainer()
    with pytest.raises(CrashError):
        job(trainer, CrashAt(7))
    trainer.save(path)
    expected = job(trainer), everything(trainer)
    trainer.step(*rows(8))
    trainer.load(path)
    np.testing.assert_equal((job(trainer), everything(trainer)), expected)


def test_a_loss_modules_state_and_transient_buffers_are_saved(path):
    class Centred(nn.Linear):
        def __init__(self):
            super().__init__(5, 3)
            self.register_buffer("centre", np.zeros(5), persistent=False)

        def forward(self, x):
            self.centre = 0.5 * self.centre + 0.5 * x.mean(0)
            return super().forward(x - self.centre)

    trainers = []
    for weight in [1.0, 2.0, 3.0], [1.0, 1.0, 1.0]:
        model, loss = Centred(), nn.CrossEntropyLoss(np.array(weight))
        trainers.append(rt.Trainer(model, loss, optim.SGD(model.parameters(), momentum=0.9)))
    original, resumed = trainers
    original.step(*rows(8))
    original.save(path)
    resumed.load(path)
    for seed in range(3):
        assert resumed.step(*rows(8, seed)) == original.step(*rows(8, seed))


def test_a_finished_run_can_be_extended(path):
    histories = []
    for plan in [4], [2, 2, 4]:
        path.unlink(missing_ok=True)
        for epochs in plan:
            rt.manual_seed(1)
            saver = rt.Checkpoint(path, every_epochs=3, resume=True)
            history = make_trainer().fit(*rows(40), epochs=epochs, callbacks=[saver])
        histories.append(history)
    assert histories[0] == histories[1]


def test_an_iterable_resumes_at_the_next_batch(path):
    data, trainer = [rows(4, seed) for seed in range(5)], make_trainer()
    with pytest.raises(CrashError):
        trainer.fit(data, epochs=3, callbacks=[CrashAt(7)])
    trainer.save(path)
    resumed = make_trainer()
    resumed.load(path)
    assert len(resumed.fit(data, epochs=3)["loss"]) == 3
    assert resumed.steps == 15


def test_a_further_trained_file_is_not_overwritten_silently(path):
    make_trainer().fit(*rows(40), epochs=2, callbacks=[rt.Checkpoint(path)])
    contents, rerun = path.read_bytes(), make_trainer()
    with pytest.raises(FileExistsError, match=r"4 steps, against 0.*resume=True"):
        rerun.fit(*rows(40), epochs=9, callbacks=[rt.Checkpoint(path)])
    with pytest.raises(FileExistsError):
        rerun.save(path)
    with pytest.raises(FileExistsError):
        rt.save_weights(rerun.model, path)
    assert (rerun.steps, path.read_bytes()) == (0, contents)
    rerun.save(path, overwrite=True)
    assert tensor_files.peek_metadata(path)["steps"] == "0"


def test_a_failed_write_leaves_the_old_file(path):
    trainer = make_trainer()
    trainer.save(path)
    contents, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    trainer.step(*rows(4))
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="as it was"):
            trainer.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], contents)


def test_saving_keeps_links_and_permissions(path):
    path.touch(0o640)
    link = path.with_name("latest")
    link.symlink_to(path)
    make_trainer().save(link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o640
    make_trainer().load(path)


def test_the_contents_reach_the_disk_before_the_name_does(path, monkeypatch):
    synced = []

    def record(descriptor):
        synced.append((os.fstat(descriptor), path.exists()))

    monkeypatch.setattr(os, "fsync", record)
    make_trainer().save(path)
    assert [(status.st_ino, status.st_size, is_named) for status, is_named in synced] == [
        (each.stat().st_ino, each.stat().st_size, each != path) for each in (path, path.parent)
    ]


def test_a_path_that_cannot_be_written_is_refused_before_training(path):
    os.mkfifo(path)
    trainer = make_trainer()
    with pytest.raises(OSError, match="not a regular file"):
        trainer.fit(*rows(8), callbacks=[rt.Checkpoint(path)])
    assert trainer.steps == 0


def test_nothing_that_was_loaded_depends_on_the_file(path):
    trainer = full_trainer()
    trainer.optimizer.param_groups[0]["note"] = np.arange(3)
    trainer.scheduler.note = np.arange(4)
    with pytest.raises(CrashError):
        job(trainer, CrashAt(7))
    trainer.save(path)
    expected, resumed = (everything(trainer), trainer.state.position.callbacks), full_trainer(2)
    resumed.load(path)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    np.testing.assert_equal((everything(resumed), resumed.state.position.callbacks), expected)


def test_momentum_that_is_switched_off_is_saved_and_cleared(path):
    def sgd():
        model = mlp()
        return rt.Trainer(model, F.cross_entropy, optim.SGD(model.parameters()))

    plain, trainer, resumed = sgd(), sgd(), sgd()
    for momentum in 0.9, 0:
        trainer.optimizer.param_groups[0]["momentum"] = momentum
        trainer.step(*rows(8))
    for source, count in (trainer, 4), (plain, 0):
        source.save(path, overwrite=True)
        resumed.load(path)
        assert len(resumed.optimizer.state) == count
        for each in source, resumed:
            each.optimizer.param_groups[0]["momentum"] = 0.9
        for seed in range(3):
            assert resumed.step(*rows(8, seed)) == source.step(*rows(8, seed))


def test_tensor_files_agree_with_the_library(path, rng):
    tensors = {code: rng.integers(0, 99, (3, 5)).astype(code) for code in "?bBhHiIlLefd"}
    tensors |= {"é": np.array(1.5), "none": np.ones((0, 2)), "long": rng.random(700_001)}
    tensor_files.write(path, tensors, {"a": "é"})
    by_library = safetensors.numpy.load_file(path)
    safetensors.numpy.save_file(tensors, path.with_name("theirs"), {"a": "é"})
    ours, theirs = tensor_files.read(path), tensor_files.read(path.with_name("theirs"))
    assert ours[1] == theirs[1] == {"a": "é"}
    assert all(array.flags.aligned for array in ours[0].values())
    for read in by_library, ours[0], theirs[0]:
        np.testing.assert_equal(read, tensors)
        assert all(read[name].dtype == array.dtype for name, array in tensors.items())
    safetensors.torch.save_file({"w": torch.zeros(2, dtype=torch.float8_e4m3fn)}, path)
    with pytest.raises(ValueError, match=r"'w'.*got F8_E4M3"):
        rt.load_weights(mlp(), path)


@pytest.mark.parametrize("count", [1, 2, 3, 5])
def test_the_checksum_is_zlibs_on_any_number_of_threads(count, rng, monkeypatch):
    monkeypatch.setattr(checksums, "BYTES_PER_THREAD", 16)
    pieces = [rng.bytes(size) for size in (0, 1, 7, 10_001, 2)]
    assert checksums.crc32_of(pieces, count) == zlib.crc32(b"".join(pieces))


def with_metadata(path, **changes):
    tensors, metadata = safetensors.numpy.load_file(path), tensor_files.peek_metadata(path)
    safetensors.numpy.save_file(tensors, path, metadata | changes)


def saved_by(path, optimizer=optim.Adam, order=1, model=None, scheduled=False):
    model = mlp() if model is None else model
    trainer = rt.Trainer(model, F.cross_entropy, optimizer(list(model.parameters())[::order]))
    trainer.scheduler = lr_scheduler.StepLR(trainer.optimizer, 1) if scheduled else None
    trainer.save(path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda p: p.write_bytes(p.read_bytes()[:-1]), "truncated"),
        (lambda p: p.write_bytes(p.read_bytes()[:100]), "truncated"),
        (lambda p: p.write_bytes(b""), "truncated"),
        (lambda p: p.write_bytes(p.read_bytes()[:-3] + b"abc"), "checksum"),
        (lambda p: with_metadata(p, document="{}"), "checksum"),
        (lambda p: with_metadata(p, version="2"), "version 2, newer"),
        (lambda p: torch.save({}, p), "not a safetensors file"),
        (lambda p: (p.unlink(), rt.save_weights(mlp(), p)), "load_weights"),
        (lambda p: saved_by(p, model=nn.Sequential(nn.Linear(5, 7))), r"lacks.*shape \(7, 5\)"),
        (lambda p: saved_by(p, optim.SGD), "its optimizer is sgd"),
        (lambda p: saved_by(p, order=-1), "same order"),
        (lambda p: saved_by(p, order=2), "groups hold"),
        (lambda p: saved_by(p, scheduled=True), "its scheduler is StepLR"),
    ],
)
def test_refusals_name_the_cause_and_change_nothing(path, spoil, message):
    make_trainer().save(path)
    spoil(path)
    trainer = make_trainer(accumulate=2)
    trainer.fit(*rows(70))
    before = everything(trainer)
    with pytest.raises(ValueError, match=message):
        trainer.load(path)
    np.testing.assert_equal(everything(trainer), before)


def test_any_plain_state_survives_the_format(path):
    array = np.arange(6).reshape(2, 3).T
    document = {
        "steps": 0,
        "a/b": np.ones(0),
        "a": {"b": array, "again": array, "scalar": np.array(True)},
        "big-endian": np.arange(3, dtype=">i4"),
        "odd": [{"$tensor": 1}, {1: (2, None), (3, 4): "é"}, -np.inf, np.nan, 0.1, 2**70],
    }
    checkpoint_format.write(path, document)
    np.testing.assert_equal(checkpoint_format.read(path), document)
    with pytest.raises(TypeError, match="the object at 'a/0'"):
        checkpoint_format.write(path, {"steps": 0, "a": [object()]})


def test_version_1_still_opens():
    """The file is `full_trainer()`, saved after `job(trainer, CrashAt(7))`. Never regenerate it."""
    trainer = full_trainer(seed=2)
    trainer.load(VERSION_1)
    stored = safetensors.numpy.load_file(VERSION_1)
    state = everything(trainer)
    for key, array in state["model"].items():
        np.testing.assert_array_equal(array, stored[f"model/{key}"])
    np.testing.assert_equal(state["sums"][0], stored["accumulated/sums/0"])
    np.testing.assert_equal(
        state["optimizer"]["state"][6]["exp_avg"], stored["optimizer/state/6/exp_avg"]
    )
    assert (state["counts"], trainer.scheduler.last_epoch) == ((7, 1), 2)
    assert trainer.state.position.row == 16
    losses = job(trainer)["loss"]
    assert (losses[0], len(losses), trainer.steps) == (1.1811985704633925, 3, 15)


def tied(lib):
    model = lib.nn.Sequential(lib.nn.Embedding(7, 4), lib.nn.LayerNorm(4), lib.nn.Linear(4, 7))
    model[2].weight = model[0].weight
    model.register_buffer("seen", lib.rt.tensor([2**40]))
    return model


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_weights_go_to_and_from_pytorch(path, dtype):
    ours, theirs, narrow = tied(TRAINRT), tied(TORCH), getattr(torch, dtype)
    rt.save_weights(ours, path, dtype=dtype)
    loaded = safetensors.torch.load_file(path)
    assert (loaded["0.weight"].dtype, loaded["seen"].item()) == (narrow, 2**40)
    theirs.load_state_dict(loaded)
    assert torch.equal(theirs[2].weight, torch.tensor(ours[0].weight.numpy()).to(narrow).float())

    theirs = tied(TORCH).to(narrow)
    safetensors.torch.save_model(theirs, path)  # it keeps one name of a tied weight
    assert rt.load_weights(ours, path) == ([], [])
    for key, tensor in theirs.float().state_dict().items():
        np.testing.assert_array_equal(ours.state_dict()[key], tensor)


def test_weights_out_of_a_checkpoint_and_refused_ones(path):
    source, model = tied(TRAINRT), tied(TRAINRT)
    make_trainer(source).save(path)
    assert "model/2.weight" not in safetensors.numpy.load_file(path)
    rt.load_weights(model, path)
    np.testing.assert_equal(model.state_dict(), source.state_dict())

    path.unlink()
    source[2].weight = nn.Parameter(np.full((7, 4), 1e6))
    with pytest.raises(ValueError, match="overflows float16"):
        rt.save_weights(source, path, dtype=np.float16)
    rt.save_weights(source, path)
    with pytest.raises(ValueError, match="tied in the model"):
        rt.load_weights(model, path)
    assert rt.load_weights(nn.Linear(1, 1), path, strict=False).missing_keys == ["weight", "bias"]
