"""Release 0.1.0 reported a summed loss as its mean over batches. Its runs keep that scale."""

from pathlib import Path

import numpy as np
import pytest

import trainrt as rt
from resume_helpers import InterruptAt
from trainrt import nn, optim

# Saved after step 8 of the `fit` below. The histories are those of the uninterrupted run in 0.1.0.
CHECKPOINT = Path(__file__).parent / "data" / "checkpoint-v1-summed-loss.safetensors"
LOSSES = [3.7295411, 1.8429848, 0.9233932, 0.4888843]
VALIDATION_LOSSES = [1.7976390, 0.9356268, 0.4926915, 0.2544349]
X = np.sin(np.arange(66.0)).reshape(22, 3)
Y = X[:, :1] * 2


def load_trainer(path):
    model = nn.Linear(3, 1)
    trainer = rt.Trainer(model, nn.MSELoss(reduction="sum"), optim.SGD(model.parameters(), 0.01))
    trainer.load(path)
    return trainer


def run_fit(trainer, *callbacks):
    callbacks = [rt.EarlyStopping(patience=1), *callbacks]
    validation_data = X[:10], Y[:10]
    return trainer.fit(
        X, Y, epochs=4, batch_size=4, validation_data=validation_data, callbacks=callbacks
    )


@pytest.mark.parametrize("is_saved_again", [False, True])
def test_early_stopping_compares_values_of_one_scale(tmp_path, is_saved_again):
    trainer = load_trainer(CHECKPOINT)
    if is_saved_again:
        with pytest.raises(KeyboardInterrupt):
            run_fit(trainer, InterruptAt(10))
        trainer.save(tmp_path / "run.safetensors")
        trainer = load_trainer(tmp_path / "run.safetensors")
    history = run_fit(trainer)
    assert history["loss"] == pytest.approx(LOSSES, rel=1e-5)
    assert history["val_loss"] == pytest.approx(VALIDATION_LOSSES, rel=1e-5)


def test_next_run_reports_the_total():
    trainer = load_trainer(CHECKPOINT)
    run_fit(trainer)
    history = trainer.fit(X, Y, batch_size=4, validation_data=(X, Y))
    assert history["val_loss"] == pytest.approx([np.square(trainer.predict(X) - Y).sum()], rel=1e-5)
