"""A run resumes only if it is the same run, and then ends as an uninterrupted one does."""

import copy
import random
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import trainrt as rt
from resume_helpers import InterruptAt, make_seeded_trainer
from training_helpers import everything, make_trainer, rows
from trainrt import optim
from trainrt.nn import functional as F
from trainrt.training import fingerprints

X, Y = rows(40)
BATCHES = list(zip(np.split(X, 5), np.split(Y, 5), strict=True))
OPTIONS = {"x": X, "y": Y, "epochs": 3, "batch_size": 8}
VERSION_1_ITERABLE = Path(__file__).parent / "data" / "checkpoint-v1-iterable.safetensors"

pytestmark = pytest.mark.filterwarnings("error:fit", "ignore:.*fork")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def seed_globals(seed):
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    torch.manual_seed(seed)


def interrupt_fit(trainer, step, *callbacks, **options):
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(**options, callbacks=[*callbacks, InterruptAt(step)])
    return trainer


def terminate_fit(trainer, step, path, *callbacks, **options):
    callbacks = [*callbacks, InterruptAt(step, signal.SIGTERM), rt.Checkpoint(path, resume=True)]
    with pytest.raises(SystemExit):
        trainer.fit(**options, callbacks=callbacks)


def edit_last_element(array):
    edited = array.copy()
    edited.flat[-1] = (edited.flat[-1] + 1) % 3
    return edited


OTHER_ARGUMENTS = [
    ({"x": edit_last_element(X)}, "other training data"),
    ({"y": edit_last_element(Y)}, "other training data"),
    ({"x": X[::-1], "y": Y[::-1]}, "other training data"),
    ({"batch_size": 10}, "batch_size=8"),
    ({"shuffle": False}, "shuffle=True"),
    ({"validation_data": rows(8, 2)}, "other validation data"),
    ({"metrics": ["accuracy"]}, "measured"),
    ({"epochs": 1}, "past epochs=1"),
]


@pytest.mark.parametrize(("changes", "reason"), OTHER_ARGUMENTS)
def test_other_data_or_arguments_start_a_new_run(changes, reason):
    options = OPTIONS | {"validation_data": rows(8, 1)}
    trainer = interrupt_fit(make_seeded_trainer(), 7, **options)
    options |= changes
    with pytest.warns(UserWarning, match=reason):
        trainer.fit(**options)
    assert trainer.steps == 7 + options["epochs"] * 40 // options["batch_size"]


@pytest.mark.parametrize(("changes", "reason"), OTHER_ARGUMENTS)
def test_a_checkpoint_of_another_run_is_neither_loaded_nor_replaced(path, changes, reason):
    options = OPTIONS | {"validation_data": rows(8, 1)}
    terminate_fit(make_seeded_trainer(), 7, path, **options)
    trainer, contents = make_seeded_trainer(), path.read_bytes()
    before, saver = everything(trainer), rt.Checkpoint(path, resume=True)
    with pytest.raises(ValueError, match=reason):
        trainer.fit(**options | changes, callbacks=[saver])
    np.testing.assert_equal(everything(trainer), before)
    trainer.load(path)
    with pytest.raises(FileExistsError, match="another run"):
        trainer.fit(**options | changes, callbacks=[saver])
    assert path.read_bytes() == contents


@pytest.mark.parametrize("is_copied", [False, True])
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda t: setattr(t, "optimizer", optim.SGD(t.model.parameters())), "another optimizer"),
        (lambda t: setattr(t, "loss_fn", F.nll_loss), "another loss_fn"),
        (lambda t: t.model.load_state_dict(make_seeded_trainer().model.state_dict()), "weights"),
        (lambda t: t.step(X, Y), "weights"),
    ],
)
def test_a_changed_trainer_starts_a_new_run(path, change, reason, is_copied):
    trainer = interrupt_fit(make_seeded_trainer(), 7, **OPTIONS)
    change(trainer)
    trainer, steps = copy.deepcopy(trainer) if is_copied else trainer, trainer.steps
    trainer.save(path)
    with pytest.warns(UserWarning, match=reason):
        trainer.fit(**OPTIONS)
    assert trainer.steps == steps + 15
    trainer.load(path)
    assert trainer.state.position is None


def test_equal_data_resumes_a_copy_and_a_failed_call_keeps_the_run():
    expected = make_seeded_trainer().fit(**OPTIONS)
    trainer = copy.deepcopy(interrupt_fit(make_seeded_trainer(), 7, **OPTIONS))
    with pytest.raises(IndexError), pytest.warns(UserWarning, match="other training data"):
        trainer.fit(X, Y + 3, epochs=3, batch_size=8, shuffle=True)
    rt.runtime.random.state.array[0] -= 1  # the failed call drew its order
    equal = {"x": np.asfortranarray(X, np.float64), "y": Y.tolist()}
    assert trainer.fit(**OPTIONS | equal) == expected


def test_an_array_above_the_limit_is_sampled_throughout(monkeypatch):
    monkeypatch.setattr(fingerprints, "MAX_ARRAY_BYTES", 1 << 20)
    array = np.zeros((64, 1 << 16), np.float32)
    original, changed_rows = fingerprints.fingerprint_data(array), []
    for row in range(64):
        array[row, -1] = 1
        changed_rows += [row] * (fingerprints.fingerprint_data(array) != original)
        array[row, -1] = 0
    assert changed_rows == [0, 16, 32, 48]


def test_an_earlier_fit_does_not_resume_a_later_one_with_its_path(path):
    trainer, saver = make_seeded_trainer(), rt.Checkpoint(path, resume=True)
    trainer.fit(**OPTIONS, callbacks=[saver])
    terminate_fit(trainer, 22, path, **OPTIONS)
    with pytest.raises(ValueError, match="give each fit its own path"):
        make_seeded_trainer().fit(**OPTIONS, callbacks=[saver])


class ShuffledBatches:
    def __init__(self, permute, x=X, y=Y):
        self.permute, self.x, self.y = permute, x, y

    def __iter__(self):
        return ((self.x[part], self.y[part]) for part in np.split(np.array(self.permute()), 5))


class PrivatelyShuffledBatches(ShuffledBatches):
    def __init__(self):
        self.generator = np.random.default_rng(torch.initial_seed())
        super().__init__(lambda: self.generator.permutation(40))


class SetEpoch(rt.Callback):
    def __init__(self, data):
        self.sampler = getattr(data, "sampler", None)

    def on_epoch_end(self, run, logs):
        if isinstance(self.sampler, DistributedSampler):
            self.sampler.set_epoch(run.epoch)


def make_loader(y=Y, **options):
    return DataLoader(TensorDataset(torch.tensor(X), torch.tensor(y)), 8, **options)


ITERABLES = {
    "list": lambda: list(BATCHES),
    "loader": lambda: make_loader(shuffle=True),
    "loader's generator": lambda: make_loader(
        shuffle=True, generator=torch.Generator().manual_seed(torch.initial_seed())
    ),
    "workers": lambda: make_loader(shuffle=True, num_workers=1, multiprocessing_context="fork"),
    "sampler's epoch": lambda: make_loader(sampler=DistributedSampler(range(40), 1, 0)),
    "numpy": lambda: ShuffledBatches(lambda: np.random.permutation(40)),  # noqa: NPY002
    "python": lambda: ShuffledBatches(lambda: random.sample(range(40), 40)),
    "trainrt": lambda: ShuffledBatches(lambda: rt.rand(40).argsort()),
    "attribute": PrivatelyShuffledBatches,
}


@pytest.mark.parametrize("step", [2, 5, 8, 10])
@pytest.mark.parametrize("name", ITERABLES)
def test_an_iterable_resumes_to_the_same_bits(path, name, step):
    def start(seed):
        seed_globals(seed)
        data = ITERABLES[name]()
        options = {"x": data, "epochs": 3, "validation_data": make_loader()}
        return make_seeded_trainer(seed, accumulate=2), SetEpoch(data), options

    trainer, callback, options = start(1)
    expected = trainer.fit(**options, callbacks=[callback]), everything(trainer)

    trainer, callback, options = start(1)
    interrupt_fit(trainer, step, callback, **options)
    history = trainer.fit(**options, callbacks=[callback])
    np.testing.assert_equal((history, everything(trainer)), expected)

    trainer, callback, options = start(1)
    terminate_fit(trainer, step, path, callback, **options)
    trainer, callback, options = start(2)
    history = trainer.fit(**options, callbacks=[callback, rt.Checkpoint(path, resume=True)])
    np.testing.assert_equal((history, everything(trainer)), expected)


def test_a_checkpoint_between_epochs_has_the_next_epochs_order(path):
    histories = []
    for plan in [3], [1, 2, 3]:
        path.unlink(missing_ok=True)
        for seed, epochs in enumerate(plan):
            seed_globals(seed)
            options = {"epochs": epochs, "callbacks": [rt.Checkpoint(path, resume=True)]}
            history = make_seeded_trainer().fit(make_loader(shuffle=True), **options)
        histories.append(history)
    assert histories[0] == histories[1]


@pytest.mark.parametrize("is_same_object", [False, True])
def test_a_generator_resumes_at_the_next_batch(is_same_object):
    expected, generator = make_seeded_trainer().fit(BATCHES), (batch for batch in BATCHES)
    trainer = interrupt_fit(make_seeded_trainer(), 2, x=generator)
    assert trainer.fit(generator if is_same_object else iter(BATCHES)) == expected
    assert trainer.steps == 5


def test_another_generator_is_trained_on_whole_or_rejected():
    trainer = interrupt_fit(make_seeded_trainer(), 2, x=iter(BATCHES))
    with pytest.raises(ValueError, match="has consumed some"):
        trainer.fit(iter([BATCHES[0], *BATCHES[2:]]))
    with pytest.warns(UserWarning, match="other batches"):
        trainer.fit(iter(BATCHES[::-1]))
    assert trainer.steps == 2 + 5


def test_a_generator_that_raised_does_not_end_the_epoch():
    def generate_batches():
        yield BATCHES[0]
        raise OSError

    trainer, generator = make_seeded_trainer(), generate_batches()
    with pytest.raises(OSError):  # noqa: PT011
        trainer.fit(generator)
    with pytest.raises(ValueError, match="used up"):
        trainer.fit(generator)


@pytest.mark.parametrize("step", [2, 7])
@pytest.mark.parametrize(
    "make_data",
    [
        lambda y: list(zip(np.split(X, 5), np.split(y, 5), strict=True)),
        lambda y: make_loader(y, shuffle=True),
        lambda y: ShuffledBatches(lambda: range(39, -1, -1), y=y),
    ],
)
def test_an_iterable_of_other_data_is_rejected(path, make_data, step):
    terminate_fit(make_seeded_trainer(), step, path, x=make_data(Y), epochs=3)
    data, saver = make_data(edit_last_element(Y)), rt.Checkpoint(path, resume=True)
    generator_state = torch.get_rng_state()
    with pytest.raises(ValueError, match="had other"):
        make_seeded_trainer().fit(data, epochs=3, callbacks=[saver])
    assert torch.equal(torch.get_rng_state(), generator_state)


def test_an_order_that_cannot_be_reproduced_resumes_only_between_epochs(path):
    hidden = np.random.default_rng(0)
    data, saver = ShuffledBatches(lambda: hidden.permutation(40)), rt.Checkpoint(path, resume=True)
    make_seeded_trainer().fit(data, callbacks=[saver])
    terminate_fit(make_seeded_trainer(), 7, path, x=data, epochs=3)
    with pytest.raises(ValueError, match="does not reproduce"):
        make_seeded_trainer().fit(data, epochs=3, callbacks=[saver])


@pytest.mark.parametrize("is_global", [False, True])
def test_augmentation_that_cannot_be_reproduced_resumes(path, is_global):
    hidden = np.random.default_rng(0)
    draw = np.random.random if is_global else hidden.random

    class Augmented:
        def __iter__(self):
            return ((x + draw(), y) for x, y in BATCHES)

    class Drawing(rt.Callback):
        def on_batch_end(self, run, loss):
            draw()

    terminate_fit(make_seeded_trainer(), 8, path, Drawing(), x=Augmented(), epochs=3)
    trainer = make_seeded_trainer()
    trainer.fit(Augmented(), epochs=3, callbacks=[rt.Checkpoint(path, resume=True)])
    assert trainer.steps == 15


def test_version_1_resumes_an_iterable_at_the_next_batch():
    """Release 0.1.0 saved the file after `interrupt_fit(make_seeded_trainer(), 7, x=BATCHES,
    epochs=3)`. Never regenerate it."""
    expected, trainer = make_seeded_trainer().fit(BATCHES, epochs=3), make_seeded_trainer(2)
    trainer.load(VERSION_1_ITERABLE)
    assert trainer.fit(BATCHES, epochs=3)["loss"] == pytest.approx(expected["loss"], 1e-5)
    assert trainer.steps == 15


class Curriculum(rt.Callback):
    def on_fit_start(self, run):
        run.trainer.model[0].requires_grad_(False)

    def on_epoch_end(self, run, logs):
        trainer = run.trainer
        if run.epoch == 1:
            trainer.model[0].requires_grad_(True)
            trainer.model[2].bias.requires_grad_(False)
            trainer.model[3].p = 0.5
            trainer.clip_grad_norm, trainer.accumulate = 0.1, 2
        elif run.epoch == 2:
            trainer.model[3].eval()


@pytest.mark.parametrize("steps", [[3], [7], [12], [6, 11]])
def test_what_callbacks_changed_is_restored(path, steps):
    trainer, options = make_seeded_trainer(), OPTIONS | {"validation_split": 0.1}
    expected = trainer.fit(**options, callbacks=[Curriculum()]), everything(trainer)

    trainer = make_seeded_trainer()
    for step in steps:
        interrupt_fit(trainer, step, Curriculum(), **options)
    history = trainer.fit(**options, callbacks=[Curriculum()])
    np.testing.assert_equal((history, everything(trainer)), expected)

    for step in steps:
        terminate_fit(make_seeded_trainer(), step, path, Curriculum(), **options)
    trainer = make_seeded_trainer()
    history = trainer.fit(**options, callbacks=[Curriculum(), rt.Checkpoint(path, resume=True)])
    np.testing.assert_equal((history, everything(trainer)), expected)


def test_callbacks_after_one_that_saved_are_called_on_resuming(path):
    class Saving(rt.Callback):
        def on_epoch_end(self, run, logs):
            if run.epoch == 1:
                run.trainer.save(path)

    expected = make_seeded_trainer().fit(**OPTIONS, callbacks=[Saving(), Curriculum()])
    trainer = make_seeded_trainer()
    trainer.load(path)
    assert trainer.fit(**OPTIONS, callbacks=[Saving(), Curriculum()]) == expected


def test_a_run_that_was_stopped_in_mid_epoch_ends_that_epoch_on_resuming(path):
    class Stopping(rt.Callback):
        def on_batch_end(self, run, loss):
            if run.trainer.steps == 7:
                run.stop()
                run.trainer.save(path)

    expected = make_seeded_trainer().fit(**OPTIONS, callbacks=[Stopping()])
    trainer = make_seeded_trainer()
    trainer.load(path)
    assert (trainer.fit(**OPTIONS), trainer.steps) == (expected, 7)


def test_early_stopping_does_not_compare_with_another_quantitys_best():
    options = OPTIONS | {"metrics": ["accuracy"]}
    trainer = interrupt_fit(make_seeded_trainer(), 7, rt.EarlyStopping(), **options)
    stopper = rt.EarlyStopping("accuracy")
    assert max(trainer.fit(**options, callbacks=[stopper])["accuracy"][1:]) == stopper.best


def test_a_batch_is_not_repeated_after_an_exception_that_follows_its_commit():
    class Interrupted(optim.lr_scheduler.ConstantLR):
        def step(self):
            super().step()
            if self.last_epoch == 7:
                raise KeyboardInterrupt

    trainer = make_seeded_trainer()
    trainer.scheduler = Interrupted(trainer.optimizer)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(**OPTIONS)
    assert np.isfinite(trainer.fit(**OPTIONS)["loss"]).all()
    assert trainer.steps == 15


def test_a_failing_state_dict_neither_hides_the_error_nor_locks_the_trainer():
    class Failing(rt.Callback):
        def state_dict(self):
            raise AttributeError

    trainer = make_seeded_trainer()
    with pytest.raises(KeyboardInterrupt, match=r"Failing\.state_dict raised"):
        trainer.fit(**OPTIONS, callbacks=[Failing(), InterruptAt(7)])
    trainer.fit(**OPTIONS)
    assert trainer.steps == 15


def test_an_attribute_that_forward_changes_is_restored(path):
    class WarmingUp(rt.nn.Linear):
        call_count = 0

        def forward(self, x):
            self.call_count += 1
            return super().forward(x) * min(1.0, self.call_count / 8)

    histories = []
    for plan in [2], [1, 2]:
        path.unlink(missing_ok=True)
        for epochs in plan:
            rt.manual_seed(0)
            options = OPTIONS | {"epochs": epochs, "callbacks": [rt.Checkpoint(path, resume=True)]}
            history = make_trainer(WarmingUp(5, 3)).fit(**options)
        histories.append(history)
    assert histories[0] == histories[1]


def test_a_run_that_was_saved_before_its_first_step_resumes(path):
    def terminate():
        signal.raise_signal(signal.SIGTERM)
        yield

    first, second = make_seeded_trainer(1), make_seeded_trainer(2)
    first.step(X, Y)
    with pytest.raises(SystemExit):
        first.fit(terminate(), callbacks=[rt.Checkpoint(path, resume=True)])
    second.step(X, Y)
    second.fit(iter(BATCHES), callbacks=[rt.Checkpoint(path, resume=True)])
    assert second.steps == 6
