"""A resumed run has the attributes that `forward` set, and the batches that it started with."""

import numpy as np
import pytest

import trainrt as rt
from resume_helpers import InterruptAt, make_seeded_trainer
from training_helpers import rows
from trainrt import nn, optim
from trainrt.nn import functional as F

X, Y = rows(12)


class CountingModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(X.shape[1], int(Y.max()) + 1)
        self.call_count = 0

    def forward(self, x):
        self.call_count += 1
        return self.linear(x) / self.call_count


class FailingLoader:
    """Calls `on_failure` and raises OSError when it is asked for batch number `failing_index`."""

    def __init__(self, failing_index=None, on_failure=lambda: None):
        self.failing_index, self.on_failure = failing_index, on_failure

    def __iter__(self):
        for index, batch in enumerate(zip(np.split(X, 3), np.split(Y, 3), strict=True)):
            if index == self.failing_index:
                self.on_failure()
                raise OSError("cannot read the batch")
            yield batch


def make_counting_trainer():
    rt.manual_seed(0)
    model = CountingModel()
    return rt.Trainer(model, F.cross_entropy, optim.SGD(model.parameters(), lr=0.1))


def test_a_run_without_callbacks_restores_the_attributes_that_forward_set(tmp_path):
    expected = make_counting_trainer().fit(FailingLoader(), epochs=2)
    interrupted, resumed = make_counting_trainer(), make_counting_trainer()
    with pytest.raises(OSError, match="cannot read"):
        interrupted.fit(FailingLoader(2), epochs=2)
    interrupted.save(tmp_path / "run.safetensors")
    resumed.load(tmp_path / "run.safetensors")
    assert resumed.fit(FailingLoader(), epochs=2) == expected


@pytest.mark.parametrize("is_loaded", [False, True])
def test_an_unfinished_validation_does_not_advance_a_counter(is_loaded, tmp_path):
    expected = make_counting_trainer().fit(X, Y, epochs=2, validation_data=FailingLoader())
    trainer, path = make_counting_trainer(), tmp_path / "run.safetensors"
    with pytest.raises(OSError, match="cannot read"):
        trainer.fit(X, Y, epochs=2, validation_data=FailingLoader(2, lambda: trainer.save(path)))
    if is_loaded:
        trainer = make_counting_trainer()
        trainer.load(path)
    assert trainer.fit(X, Y, epochs=2, validation_data=FailingLoader()) == expected


def test_the_same_rows_in_batches_of_other_sizes_are_other_data():
    class Loader:
        def __init__(self, boundary):
            self.boundary = boundary

        def __iter__(self):
            return zip(np.split(X, [self.boundary]), np.split(Y, [self.boundary]), strict=True)

    trainer = make_seeded_trainer()
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(Loader(6), epochs=2, callbacks=[InterruptAt(2)])
    with pytest.warns(UserWarning, match="had other batches"):
        trainer.fit(Loader(8), epochs=2)
    assert trainer.steps == 6


def test_a_shuffling_loader_does_not_resume_a_run_on_other_rows():
    """The first run recorded no state for the loader's generator."""

    class InterruptAfterEpoch(rt.Callback):
        def on_epoch_end(self, run, logs):
            raise KeyboardInterrupt

    class ShufflingLoader:
        def __init__(self):
            self.rng = np.random.default_rng(0)

        def __iter__(self):
            return ((X[each] + 1, Y[each]) for each in np.split(self.rng.permutation(len(X)), 3))

    trainer = make_seeded_trainer()
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(FailingLoader(), callbacks=[InterruptAfterEpoch()])
    with pytest.warns(UserWarning, match="had other batches"):
        trainer.fit(ShufflingLoader(), epochs=2)
    assert trainer.steps == 9
