import itertools
import os
import signal
import tracemalloc
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import trainrt as rt
from oracle import PRECISIONS, assert_close, to_torch, twin_models
from training_helpers import everything, make_trainer, mlp, rows
from trainrt import nn, optim
from trainrt.nn import functional as F
from trainrt.training import batches


def seeded(**options):
    rt.manual_seed(1)
    return make_trainer(**options)


def test_fit_is_a_loop_of_steps_with_the_last_batch_weighted():
    (x, y), by_hand, fitted = rows(70), seeded(), seeded()
    parts = [slice(0, 32), slice(32, 64), slice(64, 70)]
    expected = [
        np.average([by_hand.step(x[part], y[part]) for part in parts], weights=[32, 32, 6])
        for _ in range(3)
    ]
    assert fitted.fit(x, y, epochs=3, shuffle=False) == {"loss": pytest.approx(expected, 1e-12)}
    np.testing.assert_equal(everything(fitted), everything(by_hand))


def test_what_a_callback_changes_applies_to_the_next_batch():
    def change(trainer):
        trainer.model[0].requires_grad_(trainer.steps % 3 != 2)
        trainer.optimizer.param_groups[0]["lr"] *= 0.9
        trainer.clip_grad_norm = 0.1 if trainer.steps > 3 else None

    class Changing(rt.Callback):
        def on_batch_end(self, run, loss):
            change(run.trainer)
            with pytest.raises(RuntimeError, match="while fit runs"):
                run.trainer.loss_fn = F.nll_loss

    (x, y), by_hand, fitted = rows(64), seeded(), seeded()
    for batch in zip(np.split(x, 8), np.split(y, 8), strict=True):
        by_hand.step(*batch)
        change(by_hand)
    fitted.fit(x, y, batch_size=8, shuffle=False, callbacks=[Changing()])
    np.testing.assert_equal(everything(fitted), everything(by_hand))


@settings(max_examples=60)
@given(st.integers(1, 90), st.integers(1, 40), st.integers(0, 90), st.booleans(), st.booleans())
def test_batches_hold_each_row_once(count, size, start, shuffled, strided):
    y, start = np.arange(count), min(start, count)
    x = np.repeat(y[:, None], 1500, 1)[:, :: 1 + strided]
    order = np.random.default_rng(count).permutation(count) if shuffled else None
    source = batches.source_of("fit", x, y, size)
    made = list(source.batches(order, start))
    assert len(made) == source.count(start)
    assert all(n == size for *_, n in made[:-1])
    assert all((by == bx.T).all() and len(by) == n for bx, by, n in made)
    assert [i for _, by, _ in made for i in by] == list((y if order is None else order)[start:])


def test_the_order_is_the_one_that_the_checkpoint_format_specifies():
    for key in [0, 0], [3, 2**64 - 1], [0, 0]:
        generator = np.random.Generator(np.random.Philox(key=np.array(key, np.uint64)))
        np.testing.assert_array_equal(batches.shuffled_order(key, 101), generator.permutation(101))


def test_shuffling_follows_the_seed_and_differs_by_epoch():
    class Losses(rt.Callback):
        def on_batch_end(self, run, loss):
            seen.append(loss)

    runs = []
    for calls in [2], [1, 1]:
        seen, trainer = [], seeded(lr=0.0)
        for epochs in calls:
            trainer.fit(*rows(12), epochs=epochs, batch_size=1, callbacks=[Losses()])
        runs.append(seen)
    assert runs[0] == runs[1]
    assert seen[:12] != seen[12:]
    assert sorted(seen[:12]) == sorted(seen[12:])


@pytest.mark.parametrize(
    "convert",
    [
        lambda x, y: (x.astype(np.float64), y.astype(np.uint8)),
        lambda x, y: (x.tolist(), y.tolist()),
        lambda x, y: (list(x), list(y)),
        lambda x, y: (np.asfortranarray(x), np.repeat(y, 2)[::2]),
        lambda x, y: (pd.DataFrame(x, index=range(50, 0, -1)), pd.Series(y, index=y)),
        lambda x, y: (torch.tensor(x), torch.tensor(y)),
        lambda x, y: ((x,), y),
    ],
)
def test_data_as_users_have_it(convert):
    x, y = rows(50)
    assert seeded().fit(*convert(x, y), epochs=2) == seeded().fit(x, y, epochs=2)


@pytest.mark.parametrize("columns", [slice(None), slice(1, 400)])
def test_a_memory_map_is_not_loaded_whole(tmp_path, columns):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float64, (8192, 512)).flush()
    x, y = np.load(tmp_path / "x.npy", mmap_mode="r")[:, columns], np.zeros(8192, int)
    trainer = make_trainer(nn.Linear(x.shape[1], 2))
    tracemalloc.start()
    try:
        trainer.fit(x, y, validation_split=0.25)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 10


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(5, 3)

    def forward(self, x, shift, scale=1.0, mask=None):
        scores = self.layer(x + shift) * scale
        return {"scores": scores, "best": scores.argmax(1)}


def test_nested_inputs_outputs_and_aux():
    def loss_fn(output, y):
        return F.cross_entropy(output["scores"], y["labels"]), output["best"]

    model, (x, y) = TwoInputs(), rows(40)
    trainer = rt.Trainer(model, loss_fn, optim.SGD(model.parameters(), 0.0))
    inputs = {"x": x, "shift": x[::-1], "scale": 2.0, "mask": None}
    whole, _ = trainer.step(inputs, {"labels": y})
    assert trainer.fit(inputs, {"labels": y})["loss"] == pytest.approx([whole])
    predicted, expected = trainer.predict(inputs), model(**inputs)
    np.testing.assert_allclose(predicted["scores"], expected["scores"], atol=1e-5)
    np.testing.assert_array_equal(predicted["best"], expected["best"])
    loader = torch.utils.data.DataLoader(
        [((a, a), {"labels": b}) for a, b in zip(x, y, strict=True)], 7
    )
    assert trainer.evaluate(loader) == pytest.approx(trainer.evaluate((x, x), {"labels": y}))


def test_iterables_give_what_arrays_give():
    x, y = rows(50)
    dataset = torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y))
    loader = torch.utils.data.DataLoader(dataset, 16)
    options = {"epochs": 2, "metrics": ["accuracy"]}
    expected = seeded().fit(x, y, batch_size=16, shuffle=False, validation_data=(x, y), **options)
    for data in loader, [(a.numpy(), b.numpy()) for a, b in loader]:
        assert seeded().fit(data, validation_data=data, **options) == expected
    assert seeded().fit(iter(loader))["loss"] == expected["loss"][:1]
    np.testing.assert_array_equal(seeded().predict(loader), seeded().predict(x, batch_size=16))


def test_validation_and_metrics_match_numpy(threads):
    def confidence(output, y):
        return output.softmax(1).amax(1)

    (x, y), trainer = rows(100), seeded(lr=0.0)
    history = trainer.fit(x, y, validation_split=0.37, metrics=["accuracy", confidence])
    chances = torch.tensor(trainer.model(x)).softmax(1).numpy()
    expected = {
        "loss": -np.log(chances[range(100), y]),
        "accuracy": chances.argmax(1) == y,
        "confidence": chances.max(1),
    }
    assert len(history) == 6
    for name, values in expected.items():
        assert history[name] == pytest.approx([values[:63].mean()], 1e-5)
        assert history[f"val_{name}"] == pytest.approx([values[63:].mean()], 1e-5)


def test_metrics_of_one_output_do_not_broadcast():
    model, (x, y) = nn.Linear(5, 1), rows(40)
    trainer = rt.Trainer(model, lambda out, y: out.mean(), optim.SGD(model.parameters()))
    output, y = model(x)[:, 0], y == 1
    figures = trainer.evaluate(x, y, metrics={"a": "mae", "s": "mse", "right": "accuracy"})
    expected = [output, abs(output - y), (output - y) ** 2, (output > 0) == y]
    assert list(figures.values()) == pytest.approx([each.mean() for each in expected], 1e-5)


def test_what_a_modules_own_train_method_does_is_undone_too():
    class Gated(nn.Module):
        gain = 2.0

        def train(self, mode=True):
            self.gain = 2.0 if mode else 1.0
            return super().train(mode)

        def forward(self, x):
            return x * self.gain

    model = nn.Sequential(mlp(), Gated(), Gated().eval())
    trainer, (x, y) = make_trainer(model), rows(8)
    np.testing.assert_allclose(trainer.predict(x), model[0](x), atol=1e-6)
    trainer.fit(x, y, validation_data=(x, y))
    assert [(gate.training, gate.gain) for gate in model[1:]] == [(True, 2.0), (False, 1.0)]


def test_modes_are_kept():
    model = nn.Sequential(nn.Dropout(0.5), nn.BatchNorm1d(5), nn.Dropout(0.5).eval(), mlp())
    trainer, (x, y) = make_trainer(model), rows(40)
    modes = [module.training for module in model.modules()]
    trainer.fit(x, y, validation_data=(x, y))
    before = everything(trainer)
    predicted, figures = trainer.predict(x), trainer.evaluate(x, y)
    with pytest.raises(IndexError):
        trainer.evaluate(x, y + 3)
    np.testing.assert_equal(everything(trainer), before)
    assert [module.training for module in model.modules()] == modes
    np.testing.assert_allclose(predicted, model.eval()(x), atol=1e-6)
    assert figures == {"loss": pytest.approx(F.cross_entropy(predicted, y), 1e-5)}


@pytest.mark.parametrize(("interval", "steps"), [("batch", 6), ("epoch", 3)])
def test_scheduler_intervals(interval, steps):
    trainer = make_trainer(lr=1 / 64, accumulate=2)
    trainer.scheduler = optim.lr_scheduler.ExponentialLR(trainer.optimizer, 0.5, interval=interval)
    trainer.fit(*rows(32), epochs=3, batch_size=8)
    assert trainer.scheduler.get_last_lr() == [0.5**steps / 64]


def overfitting():
    x, y = rows(64)
    return {"x": x, "y": y, "validation_data": (x, (y + 1) % 3)}


def test_plateau_follows_the_validation_loss():
    for monitor, expected in (None, 0.01 / 8), ("loss", 0.01):
        trainer = seeded()
        trainer.scheduler = optim.lr_scheduler.ReduceLROnPlateau(
            trainer.optimizer, factor=0.5, patience=0, monitor=monitor
        )
        trainer.fit(**overfitting(), epochs=4)
        assert trainer.scheduler.get_last_lr() == [expected]


@pytest.mark.parametrize(("epochs", "restore"), [(20, True), (20, False), (2, True)])
def test_early_stopping(epochs, restore):
    trainer, data = seeded(), overfitting()
    stopper = rt.EarlyStopping(patience=2, restore_best_weights=restore)
    losses = trainer.fit(**data, epochs=epochs, callbacks=[stopper])["val_loss"]
    assert len(losses) == min(epochs, 3)
    assert (stopper.best_epoch, stopper.best) == (1, min(losses))
    assert trainer.evaluate(*data["validation_data"])["loss"] == losses[0 if restore else -1]


def test_ctrl_c_waits_for_the_step_and_fit_goes_on_from_there():
    class Interrupting(optim.lr_scheduler.ExponentialLR):
        def step(self):
            if self.last_epoch == 5 and armed:
                os.kill(os.getpid(), signal.SIGINT)
            super().step()

    results, handler = [], signal.getsignal(signal.SIGINT)
    for armed in False, True:
        trainer = seeded()
        trainer.scheduler = Interrupting(trainer.optimizer, 0.9, interval="batch")
        if armed:
            with pytest.raises(KeyboardInterrupt):
                trainer.fit(*rows(100), epochs=3)
            assert trainer.steps == trainer.scheduler.last_epoch == 6
        results.append((trainer.fit(*rows(100), epochs=3), everything(trainer)))
    np.testing.assert_equal(*results)
    assert signal.getsignal(signal.SIGINT) is handler


def test_ctrl_c_reaches_a_loader_that_is_waiting():
    def loader():
        yield rows(4)
        os.kill(os.getpid(), signal.SIGINT)
        pytest.fail("the interrupt was held back")

    trainer = make_trainer()
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(loader())
    with pytest.warns(UserWarning, match="a new one starts"):
        assert len(trainer.fit(*rows(8), epochs=2)["loss"]) == 2


def test_the_bar_is_quiet_in_logs(capsys):
    make_trainer().fit(*rows(70), epochs=2)
    assert capsys.readouterr() == ("", "")
    make_trainer().fit(*rows(70), epochs=2, progress=True)
    last = capsys.readouterr().err.split("\r")[-1]
    assert all(part in last for part in ("epoch 2/2", "6/6", "loss="))


def test_history_plots_itself(tmp_path):
    history = make_trainer().fit(**overfitting(), epochs=3, metrics=["accuracy"])
    figure = history.plot(tmp_path / "history.png")
    drawn = [list(line.get_ydata()) for axes in figure.axes for line in axes.lines]
    assert drawn == [history[key] for key in ("loss", "val_loss", "accuracy", "val_accuracy")]
    assert (tmp_path / "history.png").read_bytes().startswith(b"\x89PNG")


X, Y = rows(10)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": Y[:9]}, r"same number of rows, got \[10, 9\]"),
        ({"x": X[:0], "y": Y[:0]}, "at least one row"),
        ({"x": "data.csv", "y": None}, "expected arrays"),
        ({"epochs": -1}, "epochs"),
        ({"batch_size": 0}, "batch_size"),
        ({"validation_split": 1}, "validation_split"),
        ({"validation_split": 0.5, "validation_data": (X, Y)}, "both"),
        ({"validation_data": (X, Y, Y)}, "validation_data"),
        ({"metrics": ["auc"]}, "one of"),
        ({"metrics": [lambda a, b: a, lambda a, b: b]}, "taken"),
        ({"metrics": [lambda a, b: 1.0]}, "return a tensor"),
        ({"callbacks": [print]}, "Callback"),
        ({"callbacks": [rt.EarlyStopping("val_loss")]}, "validation data"),
        ({"x": iter([(X, Y)]), "y": None, "epochs": 2}, "used up"),
        ({"x": iter([]), "y": None}, "no batches"),
        ({"x": [(X, Y)], "y": None, "batch_size": 2}, "batch_size applies to arrays"),
        ({"x": [(X, X, Y)], "y": None}, "3 items"),
    ],
)
def test_bad_arguments(arguments, message):
    trainer = make_trainer()
    with pytest.raises((TypeError, ValueError), match=message):
        trainer.fit(**{"x": X, "y": Y} | arguments)
    assert trainer.steps == 0
    assert len(trainer.fit(X, Y)["loss"]) == 1


def test_accuracy_reads_the_logits_of_a_named_output():
    class Scores(NamedTuple):
        logits: object

    class Model(nn.Linear):
        def forward(self, x):
            return Scores(x + 0 * super().forward(x))

    model = Model(3, 3)
    trainer = rt.Trainer(model, lambda out, y: out.logits.sum(), optim.SGD(model.parameters()))
    result = trainer.evaluate(np.eye(3), np.array([0, 1, 0]), metrics=["accuracy"])
    assert result["accuracy"] == pytest.approx(2 / 3)


@pytest.mark.parametrize("accumulate", [4, 16])
def test_leftover_gradients_are_averaged_clipped_and_applied(accumulate, threads):
    (x, y), models = rows(40), twin_models(mlp)
    optimizer = optim.SGD(models[0].parameters(), 0.5, momentum=0.9)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5, interval="batch")
    options = {"scheduler": scheduler, "accumulate": accumulate, "clip_grad_norm": 0.3}
    trainer = rt.Trainer(models[0], F.cross_entropy, optimizer, **options)
    history = trainer.fit(x, y, epochs=2, batch_size=8, shuffle=False, validation_data=(x, y))
    assert history["val_loss"][-1] == trainer.evaluate(x, y, batch_size=8)["loss"]
    assert (trainer.steps, trainer.state.accumulator.batches) == (10, 0)

    for model, dtype in zip(models[1:], PRECISIONS, strict=True):
        twin_optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
        twin_scheduler = torch.optim.lr_scheduler.ExponentialLR(twin_optimizer, 0.5)
        all_batches = to_torch(tuple(zip(np.split(x, 5), np.split(y, 5), strict=True)), dtype) * 2
        for window in itertools.batched(all_batches, accumulate, strict=False):
            losses = [torch.nn.functional.cross_entropy(model(a), b) for a, b in window]
            torch.stack(losses).mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
            twin_optimizer.step()
            twin_optimizer.zero_grad()
            twin_scheduler.step()
    assert scheduler.get_last_lr() == twin_scheduler.get_last_lr()
    for name, array in models[0].state_dict().items():
        assert_close(array, *(model.state_dict()[name] for model in models[1:]), name)


def test_the_last_checkpoint_of_a_stopped_run_has_the_leftover_update(tmp_path):
    class Stopping(rt.Callback):
        def on_epoch_end(self, run, logs):
            run.stop()

    trainer, loaded = seeded(accumulate=4), seeded()
    trainer.fit(*rows(70), epochs=9, callbacks=[Stopping(), rt.Checkpoint(tmp_path / "run")])
    loaded.load(tmp_path / "run")
    assert loaded.optimizer.state_dict()["state"][0]["step"] == 1
    np.testing.assert_equal(everything(loaded), everything(trainer))


def test_a_schedule_of_the_whole_windows_does_not_reject_the_leftover_update():
    trainer = seeded(accumulate=2)
    trainer.scheduler = optim.lr_scheduler.OneCycleLR(trainer.optimizer, 0.1, total_steps=4)
    trainer.fit(*rows(70), epochs=3)
    assert trainer.optimizer.state_dict()["state"][0]["step"] == 5


def test_a_schedule_that_pytorch_defines_in_epochs_needs_an_interval():
    trainer = seeded()
    trainer.scheduler = optim.lr_scheduler.StepLR(trainer.optimizer, 1, 0.5)
    with pytest.raises(ValueError, match="explicit interval"):
        trainer.fit(X, Y, batch_size=5)
    trainer.step(X, Y)
    assert (trainer.steps, trainer.scheduler.get_last_lr()) == (1, [0.005])


def test_a_schedule_needs_no_interval_if_an_epoch_is_one_update():
    trainer = seeded()
    trainer.scheduler = optim.lr_scheduler.StepLR(trainer.optimizer, 1, 0.5)
    trainer.fit(X, Y, batch_size=len(X), epochs=2)
    assert trainer.scheduler.get_last_lr() == [0.0025]


def test_a_nan_validation_loss_is_an_error_and_the_run_resumes_with_corrected_data():
    invalid, trainer = X.copy(), seeded()
    invalid[3, 2] = np.nan
    with pytest.raises(FloatingPointError, match="validation loss is nan in epoch 1"):
        trainer.fit(X, Y, epochs=3, validation_data=(invalid, Y))
    history = trainer.fit(X, Y, epochs=3, validation_data=(X, Y))
    assert history == seeded().fit(X, Y, epochs=3, validation_data=(X, Y))


def test_a_monitored_metric_that_is_nan_is_an_error():
    metrics = {"root": lambda output, y: (-1 - output.abs()).sqrt()}
    with pytest.raises(FloatingPointError, match="EarlyStopping: 'root' is NaN"):
        seeded().fit(X, Y, metrics=metrics, callbacks=[rt.EarlyStopping("root", mode="min")])


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_shuffled_batch_has_what_a_callback_has_just_written(order):
    class Relabelling(rt.Callback):
        def on_batch_end(self, run, loss):
            losses.append(loss)
            targets[:] = run.trainer.steps

    losses, targets, model = [], np.zeros((10, 2), order=order), nn.Linear(5, 1)
    optimizer = optim.SGD(model.parameters())
    trainer = rt.Trainer(model, lambda output, y: 0 * output.sum() + y.mean(), optimizer)
    trainer.fit(X, targets, batch_size=2, callbacks=[Relabelling()])
    assert losses == [0, 1, 2, 3, 4]
