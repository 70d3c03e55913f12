"""Accuracy uses the labels that the loss computes from y."""

import numpy as np
import pytest

import trainrt as rt
from oracle import normal
from trainrt import nn, optim
from trainrt.nn import functional as F

X = normal(np.random.default_rng(0), 23, 6, 5)
Y = np.random.default_rng(1).integers(1, 4, (23, 6))


def mask_by_assignment(y):
    labels = y.clone()
    labels[labels == 1] = -100
    return labels


def evaluate_metric(loss_fn, metric):
    model = nn.Linear(5, 4)
    trainer = rt.Trainer(model, loss_fn, optim.SGD(model.parameters(), 0.1))
    return trainer.evaluate(X, Y, batch_size=7, metrics=[metric])[metric], model(X).argmax(-1)


@pytest.mark.parametrize("metric", ["accuracy", "categorical_accuracy"])
@pytest.mark.parametrize(
    "compute_loss",
    [
        lambda output, labels: F.cross_entropy(output.view(-1, 4), labels.view(-1)),
        lambda output, labels: F.cross_entropy(output.transpose(1, 2) / 2, labels),
        lambda output, labels: F.cross_entropy(
            output.transpose(0, 1).reshape(-1, 4) / 2, labels.t().reshape(-1)
        ),
    ],
)
@pytest.mark.parametrize(
    ("derive_labels", "labels"),
    [
        (lambda y: y - 1, Y - 1),
        (lambda y: rt.where(y > 1, y, -100), np.where(Y > 1, Y, -100)),
        (mask_by_assignment, np.where(Y > 1, Y, -100)),
        (lambda y: rt.tensor([0, 2, 0, 3])[y], np.array([0, 2, 0, 3])[Y]),
    ],
)
def test_accuracy_uses_derived_labels(derive_labels, labels, compute_loss, metric):
    actual, predicted = evaluate_metric(lambda o, y: compute_loss(o, derive_labels(y)), metric)
    assert actual == pytest.approx((predicted == labels)[labels >= 0].mean())


def test_labels_that_depend_on_the_output_do_not_replace_y():
    def compute_hard_example_loss(output, y):
        labels = rt.where(output.argmax(-1) == y, -100, y)
        return F.cross_entropy(output.view(-1, 4), labels.view(-1))

    actual, predicted = evaluate_metric(compute_hard_example_loss, "accuracy")
    assert actual == pytest.approx((predicted == Y).mean())


def test_labels_in_another_order_are_rejected():
    def compute_time_major_loss(output, y):
        return F.cross_entropy(output.permute(1, 2, 0) / 2, y.t() - 1)

    with pytest.raises(ValueError, match="a slice or a permutation of y"):
        evaluate_metric(compute_time_major_loss, "accuracy")
