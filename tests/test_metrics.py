"""The loss and the metrics that `evaluate` and `fit` report are those of all rows as one batch."""

import numpy as np
import pytest
import torch

import trainrt as rt
from oracle import TORCH, TRAINRT, to_torch
from trainrt import nn, optim
from trainrt.nn import functional as F
from trainrt.training.totals import Totals

ROW_COUNT = 23
BATCH_SIZES = [1, 4, 11, 23]  # 11 leaves a last batch of one row
CLASS_WEIGHTS = np.array([1, 5, 0.2], np.float32)


class Identity(nn.Module):
    """Returns its input, through a parameter so that `fit` has something to train."""

    def __init__(self, activation=lambda x: x):
        super().__init__()
        self.scale, self.activation = nn.Parameter(np.ones(())), activation

    def forward(self, x):
        return self.activation(x * self.scale)


def create_trainer(loss_fn, *activation):
    model = Identity(*activation)
    return rt.Trainer(model, loss_fn, optim.SGD(model.parameters(), 0.0))


def evaluate_metric(loss_fn, x, y, *activation, metric="accuracy"):
    trainer = create_trainer(loss_fn, *activation)
    results = [trainer.evaluate(x, y, batch_size=n, metrics={"m": metric}) for n in BATCH_SIZES]
    assert [result["m"] for result in results] == [pytest.approx(results[0]["m"])] * len(results)
    return results[0]["m"]


def get_class_weights(lib):
    return CLASS_WEIGHTS if lib is TRAINRT else torch.tensor(CLASS_WEIGHTS).double()


def compute_row_losses(lib, out, y):
    return lib.F.cross_entropy(out, y, reduction="none")


LOSSES = {
    "ignored labels": lambda lib, out, y: lib.F.cross_entropy(out, y),
    "class weights": lambda lib, out, y: lib.F.cross_entropy(out, y, get_class_weights(lib)),
    "smoothed": lambda lib, out, y: lib.F.cross_entropy(out, y, label_smoothing=0.1),
    "sum": lambda lib, out, y: lib.F.cross_entropy(out, y, reduction="sum"),
    "scaled sum": lambda lib, out, y: 0.5 * compute_row_losses(lib, out, y).sum(),
    "sum over len": lambda lib, out, y: compute_row_losses(lib, out, y).sum() / len(y),
    "sum over shape": lambda lib, out, y: out.square().sum() / out.shape[0],
    "sum over twice the rows": lambda lib, out, y: out.square().sum() / (2 * y.shape[0]),
    "sum over the output's len": lambda lib, out, y: out.square().sum() / len(out),
    "sum over a constant": lambda lib, out, y: out.square().sum() / 2,
    "rows over len": lambda lib, out, y: (out.square() / len(y)).sum(),
    "mean times len": lambda lib, out, y: out.square().mean() * len(y),
    "sum times one over len": lambda lib, out, y: (1 / len(y) * out.square().sum()).sqrt(),
    "scaled sum after len": lambda lib, out, y: 0.5 * out.reshape(len(y), -1).square().sum(),
    "sum over a multiple of len": lambda lib, out, y: out.reshape(len(y), -1).square().sum() / 9240,
    "mean times a constant after len": lambda lib, out, y: out[range(len(y)), 0].mean() * 4,
    "sum over a sum of ones": lambda lib, out, y: out.square().sum() / out.new_ones(len(y)).sum(),
    "column sums over len": lambda lib, out, y: (out.square().sum(0) / len(y)).sum(),
    "stacked terms": lambda lib, out, y: (
        (rt if lib is TRAINRT else torch)
        .stack([lib.F.cross_entropy(out, y), out.square().mean()])
        .mean()
    ),
    "masked mean": lambda lib, out, y: (out[:, 0] * (y > 0)).sum() / (y > 0).sum(),
    "sum of means": lambda lib, out, y: out.square().mean(1).sum(),
    "sum of column means": lambda lib, out, y: out.square().mean(0).sum(),
    "two terms": lambda lib, out, y: lib.F.cross_entropy(out, y) + 0.1 * out.square().mean(),
    "root of a mean": lambda lib, out, y: out.square().mean().sqrt(),
}


@pytest.mark.parametrize("batch_size", BATCH_SIZES)
@pytest.mark.parametrize("name", LOSSES)
def test_the_loss_is_that_of_all_rows(name, batch_size, rng):
    x, y = rng.standard_normal((ROW_COUNT, 3), np.float32), rng.integers(3, size=ROW_COUNT)
    y[[0, 1, 2, 3, 9, 22]] = -100
    expected = LOSSES[name](TORCH, to_torch(x, torch.float64), to_torch(y)).item()
    trainer = create_trainer(lambda out, y: LOSSES[name](TRAINRT, out, y))
    assert trainer.evaluate(x, y, batch_size=batch_size)["loss"] == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("name", ["class weights", "scaled sum", "two terms"])
def test_the_history_is_that_of_all_rows(name, rng, threads):
    x, y = rng.standard_normal((ROW_COUNT, 3), np.float32), rng.integers(3, size=ROW_COUNT)
    y[[0, 1, 2, 12]] = -100
    expected = LOSSES[name](TORCH, to_torch(x, torch.float64), to_torch(y)).item()
    history = create_trainer(lambda out, y: LOSSES[name](TRAINRT, out, y)).fit(
        x, y, batch_size=11, shuffle=False, validation_data=(x, y), metrics=["accuracy"]
    )
    accuracy = (x.argmax(1) == y)[y >= 0].mean()
    assert history == {
        **{key: [pytest.approx(expected, 1e-5)] for key in ("loss", "val_loss")},
        **{key: [pytest.approx(accuracy)] for key in ("accuracy", "val_accuracy")},
    }


def test_an_input_without_rows_is_not_added_up(rng):
    x = rng.standard_normal((9, 3))
    batches = [(part, (part, CLASS_WEIGHTS)) for part in (x[:4], x[4:])]
    trainer = create_trainer(lambda out, y: (out * y[0] * y[1]).mean() / y[1].sum())
    expected = (x * x * CLASS_WEIGHTS).mean() / CLASS_WEIGHTS.sum()
    assert trainer.evaluate(batches)["loss"] == pytest.approx(expected, 1e-5)


def test_sequences_of_different_lengths_count_by_their_elements(rng):
    batches = [(rng.standard_normal((n, t)),) * 2 for n, t in [(3, 2), (2, 9), (1, 5)]]
    expected = np.square(np.concatenate([x.ravel() for x, _ in batches])).mean()
    result = create_trainer(lambda out, y: (out * y).mean()).evaluate(batches)
    assert result["loss"] == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("shape", [(), (1,), (4,), (1, 2, 3)])
@pytest.mark.parametrize(
    ("loss_fn", "activation"),
    [
        (F.binary_cross_entropy, rt.sigmoid),
        (F.mse_loss, rt.sigmoid),
        (F.binary_cross_entropy, lambda x: (x.tanh() + 1) / 2),
        (F.binary_cross_entropy_with_logits, lambda x: x),
        (lambda out, y: F.binary_cross_entropy(out.sigmoid(), y), lambda x: x),
        (lambda out, y: F.softplus((1 - 2 * y) * out).mean(), lambda x: x),
    ],
)
def test_binary_accuracy_reads_the_output_as_the_loss_does(loss_fn, activation, shape, rng):
    x = rng.standard_normal((ROW_COUNT, *shape))
    y = 1.0 * (x + rng.standard_normal(x.shape) > 0)
    assert evaluate_metric(loss_fn, x, y, activation) == pytest.approx(((x > 0) == y).mean())


@pytest.mark.parametrize(
    ("shape", "metric", "compute_expected"),
    [
        ((1,), "binary_accuracy", lambda x, y: (x > 0.5) == (y > 0.5)),
        ((3,), "binary_accuracy_with_logits", lambda x, y: (x > 0) == (y > 0.5)),
        ((2, 3), "categorical_accuracy", lambda x, y: x.argmax(-1) == y.argmax(-1)),
    ],
)
def test_an_unknown_meaning_needs_an_explicit_metric(shape, metric, compute_expected, rng):
    x, y = rng.standard_normal((ROW_COUNT, *shape)), rng.random((ROW_COUNT, *shape))
    with pytest.raises(ValueError, match=f"'{metric}'"):
        evaluate_metric(F.mse_loss, x, y)
    result = evaluate_metric(F.mse_loss, x, y, metric=metric)
    assert result == pytest.approx(compute_expected(x, y).mean())


def test_a_linear_layers_score_is_a_logit_unless_it_is_regressed(rng):
    model, x = nn.Linear(3, 1), rng.standard_normal((ROW_COUNT, 3))
    y = np.sign(x[:, :1])
    trainer = rt.Trainer(
        model, lambda out, y: F.relu(1 - y * out).mean(), optim.SGD(model.parameters())
    )
    result = trainer.evaluate(x, y, metrics=["accuracy"])
    assert result["accuracy"] == pytest.approx((np.sign(model(x)) == y).mean())
    trainer.loss_fn = F.mse_loss
    with pytest.raises(ValueError, match="'binary_accuracy'"):
        trainer.evaluate(x, y, metrics=["accuracy"])


@pytest.mark.parametrize("ignore_index", [-100, 0])
@pytest.mark.parametrize("length", [1, 3, 5])
@pytest.mark.parametrize(
    ("class_axis", "compute_loss"),
    [
        (1, F.cross_entropy),
        (1, lambda out, y, **options: F.nll_loss(out.log_softmax(1), y, **options)),
        (2, lambda out, y, **options: F.cross_entropy(out.transpose(1, 2), y, **options)),
        (2, lambda out, y, **options: F.cross_entropy(out.flatten(0, 1), y.flatten(), **options)),
        (
            2,
            lambda out, y, **options: F.cross_entropy(
                out.reshape(-1, 3), y.reshape(-1), label_smoothing=0.1, **options
            ),
        ),
    ],
)
def test_accuracy_of_sequences_skips_ignored_labels(
    class_axis, compute_loss, length, ignore_index, rng
):
    scores = rng.standard_normal((ROW_COUNT, length, 3))
    y = np.where(rng.random((ROW_COUNT, length)) < 0.3, ignore_index, scores[..., ::-1].argmin(2))
    result = evaluate_metric(
        lambda out, y: compute_loss(out, y, ignore_index=ignore_index),
        np.moveaxis(scores, 2, class_axis),
        y,
    )
    assert result == pytest.approx((scores.argmax(2) == y)[y != ignore_index].mean())


@pytest.mark.parametrize("class_axis", [1, 2])
def test_accuracy_finds_the_class_axis_from_the_shapes(class_axis, rng):
    scores, y = rng.standard_normal((ROW_COUNT, 5, 3)), rng.integers(-1, 3, size=(ROW_COUNT, 5))
    result = evaluate_metric(lambda out, y: out.mean(), np.moveaxis(scores, 2, class_axis), y)
    assert result == pytest.approx((scores.argmax(2) == y)[y >= 0].mean())
    with pytest.raises(ValueError, match="'categorical_accuracy'"):
        evaluate_metric(lambda out, y: out.mean(), scores[:, :3], y[:, :3])


def test_accuracy_follows_a_loss_that_shifts_the_labels(rng):
    x, y = rng.standard_normal((ROW_COUNT, 6, 4)), rng.integers(4, size=(ROW_COUNT, 6))
    result = evaluate_metric(
        lambda out, y: F.cross_entropy(out[:, :-1].flatten(0, 1), y[:, 1:].flatten()), x, y
    )
    assert result == pytest.approx((x[:, :-1].argmax(2) == y[:, 1:]).mean())


@pytest.mark.parametrize("shape", [(3,), (3, 3)])
@pytest.mark.parametrize("sharpness", [1, 1000])
def test_accuracy_of_soft_and_one_hot_labels(sharpness, shape, rng):
    x = rng.standard_normal((ROW_COUNT, *shape))
    y = torch.tensor(sharpness * (x + rng.standard_normal(x.shape))).softmax(1).numpy()
    expected = (x.argmax(1) == y.argmax(1)).mean()
    assert evaluate_metric(F.cross_entropy, x, y) == pytest.approx(expected)


def test_a_metric_may_be_a_function_of_sums_over_rows(rng):
    x, y = rng.standard_normal((2, ROW_COUNT))
    rmse = evaluate_metric(F.mse_loss, x, y, metric=lambda out, y: F.mse_loss(out, y).sqrt())
    assert rmse == pytest.approx(np.sqrt(np.square(x - y).mean()))
    precision = evaluate_metric(
        F.mse_loss, x, y, metric=lambda out, y: ((out > 0) & (y > 0)).sum() / (out > 0).sum()
    )
    assert precision == pytest.approx((y > 0)[x > 0].mean())


@pytest.mark.parametrize(
    "metric", [lambda out, y: (out - y).amax(), lambda out, y: (y - y.mean()).square()]
)
def test_a_metric_that_compares_rows_is_rejected(metric, rng):
    with pytest.raises(ValueError, match=r"metric 'm'.*trainer\.predict"):
        evaluate_metric(F.mse_loss, *rng.standard_normal((2, ROW_COUNT)), metric=metric)


def test_mae_rejects_a_transposed_target():
    trainer = create_trainer(lambda out, y: out.mean())
    with pytest.raises(ValueError, match=r"mae: expected y of shape \(4, 2, 3\)"):
        trainer.evaluate(np.ones((4, 2, 3)), np.ones((4, 3, 2)), metrics=["mae"])


def test_totals_continue_from_a_version_1_checkpoint():
    totals = Totals.from_document([30.0], row_count=10)
    totals.add_batch(("sum sum div",), np.float32([12, 2]), 2)
    restored = Totals.from_document(totals.to_document(), row_count=12)
    assert restored.compute_values(["loss"]) == {"loss": pytest.approx(42 / 12)}


def test_len_is_followed_in_a_history_with_a_cached_prefix_and_a_changing_factor(rng):
    class ChangeFactor(rt.Callback):
        def on_epoch_end(self, run, logs):
            settings["factor"] += 0.25

    def compute_loss(out, y):
        return settings["factor"] * (out - y).reshape(len(y), -1).square().sum()

    def count_positive(out, y):
        return (out[:, 0] > 0).sum() / len(y)

    settings = {"factor": 0.0}
    model = nn.Sequential(nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 1))
    model[0].requires_grad_(False)
    x, y = rng.standard_normal((ROW_COUNT, 3)), rng.standard_normal((ROW_COUNT, 1))
    trainer = rt.Trainer(model, compute_loss, optim.SGD(model.parameters(), lr=0))
    history = trainer.fit(
        x, y, epochs=6, batch_size=4, metrics=[count_positive], callbacks=[ChangeFactor()]
    )
    total = np.square(model(x) - y).sum()
    assert history["loss"] == pytest.approx([0.25 * epoch * total for epoch in range(6)], 1e-5)
    assert history["count_positive"] == pytest.approx([(model(x) > 0).mean()] * 6)


def test_code_that_accepts_one_row_count_keeps_its_mean(rng):
    x = rng.standard_normal((12, 3))
    trainer = create_trainer(lambda out, y: out.reshape(4, 3).square().sum() / 4)
    result = trainer.evaluate(x, x, batch_size=4)
    assert result["loss"] == pytest.approx(np.square(x).sum() / 12, 1e-5)
