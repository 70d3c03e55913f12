"""A run whose callback calls `add_param_group` resumes from the script's initial optimizer."""

import numpy as np
import pytest

import trainrt as rt
from resume_helpers import InterruptAt
from training_helpers import everything, mlp, rows
from trainrt import optim
from trainrt.nn import functional as F

X, Y = rows(40)


class GradualUnfreezing(rt.Callback):
    def on_epoch_end(self, run, logs):
        if run.epoch <= 2:
            layer = run.trainer.model[0]
            parameter = (layer.bias, layer.weight)[run.epoch - 1].requires_grad_(True)
            run.trainer.optimizer.add_param_group({"params": [parameter], "lr": run.epoch / 500})


def make_head_trainer(optimizer_class=optim.Adam):
    rt.manual_seed(0)
    model = mlp()
    model[0].requires_grad_(False)
    optimizer = optimizer_class(model[2].parameters(), 0.01)
    scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
    return rt.Trainer(model, F.cross_entropy, optimizer, scheduler=scheduler, accumulate=2)


def run_fit(trainer, *callbacks):
    return trainer.fit(X, Y, epochs=4, batch_size=8, callbacks=[GradualUnfreezing(), *callbacks])


def write_checkpoint(path, step):
    saver = rt.Checkpoint(path, every_steps=1, resume=True)
    with pytest.raises(KeyboardInterrupt):
        run_fit(make_head_trainer(), InterruptAt(step), saver)
    return saver


@pytest.mark.parametrize("step", [3, 5, 7, 13])
def test_resumed_run_equals_uninterrupted_run(tmp_path, step):
    reference = make_head_trainer()
    expected = run_fit(reference), everything(reference)
    saver = write_checkpoint(tmp_path / "run.safetensors", step)
    for _ in range(2):  # the second call finds a finished run
        trainer = make_head_trainer()
        np.testing.assert_equal((run_fit(trainer, saver), everything(trainer)), expected)


def test_rejected_load_adds_no_group(tmp_path):
    saver = write_checkpoint(tmp_path / "run.safetensors", 13)
    trainer = make_head_trainer(optim.SGD)
    with pytest.raises(ValueError, match="its optimizer is adam"):
        trainer.load(saver.path)
    assert len(trainer.optimizer.param_groups) == 1


def test_group_that_existed_before_the_run_is_not_added(tmp_path):
    trainer, path = make_head_trainer(), tmp_path / "run.safetensors"
    trainer.optimizer.add_param_group({"params": trainer.model[0].parameters()})
    trainer.fit(X, Y, callbacks=[rt.Checkpoint(path)])
    with pytest.raises(ValueError, match=r"its groups hold \[2\] parameters"):
        make_head_trainer().load(path)
