import numpy as np
import pytest

import trainrt as rt
from cases import as_function, check, run
from oracle import check_training, normal
from trainrt import nn

_rng = np.random.default_rng(0)
_labels = _rng.integers(0, 5, 11)
ARRAYS = {
    "x": 3 * normal(_rng, 11, 5),
    "y": normal(_rng, 11, 5),
    "p": _rng.uniform(0.05, 0.95, (11, 5)).astype(np.float32),
    "q": _rng.dirichlet(np.ones(5), 11).astype(np.float32),
    "flags": _rng.random((11, 5)) < 0.5,
    "labels": _labels,
    "padded": np.where(np.arange(11) < 4, -100, _labels),
    "grid": normal(_rng, 4, 5, 3, 2),
    "grid_labels": _rng.integers(0, 5, (4, 3, 2)),
    "counts": _rng.integers(1, 5, 5),
}
# PyTorch differentiates no weights, so they are made from integers.
WEIGHTS = "w = counts.to(x.dtype) / 2; "
LOSSES = """
F.mse_loss(x, y, R), F.l1_loss(x, y, R)
F.mse_loss(x, y, weight=p.detach(), R), F.l1_loss(x, y, weight=p.detach(), R)
F.huber_loss(x, y, R), F.huber_loss(x, y, delta=0.3, weight=p.detach(), R)
F.smooth_l1_loss(x, y, beta=2.0, R), F.smooth_l1_loss(x, y, beta=0.0, R)
F.binary_cross_entropy(p, q, R), F.binary_cross_entropy(p, q, w, R)
F.binary_cross_entropy_with_logits(x, q, R), F.binary_cross_entropy_with_logits(x * 50, q, w, R)
F.binary_cross_entropy_with_logits(x, q, pos_weight=w, R)
F.kl_div(x, q, R), F.kl_div(x, y, log_target=True, R), F.kl_div(x, (q * flags).detach(), R)
F.cross_entropy(x, labels, R), F.cross_entropy(x * 50, padded, R), F.cross_entropy(x, padded, w, R)
F.cross_entropy(x, labels, ignore_index=2, label_smoothing=0.1, R)
F.cross_entropy(x, padded, w, label_smoothing=0.2, R), F.cross_entropy(x[0], labels[0], w, R)
F.cross_entropy(x, q, R), F.cross_entropy(x, q, w, label_smoothing=0.1, R)
F.cross_entropy(grid, grid_labels, R), F.cross_entropy(grid, (grid * 2).softmax(1), w, R)
F.cross_entropy(grid, grid_labels, w, ignore_index=0, label_smoothing=0.1, R)
F.nll_loss(x, padded, R), F.nll_loss(x, labels, w, R), F.nll_loss(grid, grid_labels, w, R)
""".strip().splitlines()


@pytest.mark.filterwarnings("ignore:reduction")
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("source", LOSSES)
def test_loss(source, reduction):
    check(WEIGHTS + source.replace("R)", f"reduction={reduction!r})"), ARRAYS)


@pytest.mark.parametrize(
    "source",
    [
        "F.kl_div(x, q, reduction='batchmean')",
        "F.binary_cross_entropy(flags.to(p.dtype) + p * 0, q.detach(), reduction='none')",
        "F.binary_cross_entropy_with_logits(x * 0, q), F.l1_loss(x, x.detach())",
        "F.cross_entropy(x, labels * 0, ignore_index=0, reduction='sum')",
        "F.cross_entropy(x.masked_fill(F.one_hot((labels + 1) % 5, 5) > 0, -inf), labels)",
        "F.mse_loss(x[:0], y[:0], reduction='sum'), F.cross_entropy(x[:0], labels[:0])",
        "nn.MSELoss(reduction='sum')(x, y), nn.L1Loss()(x, y), nn.HuberLoss(delta=2.0)(x, y)",
        "nn.SmoothL1Loss(beta=0.5)(x, y), nn.KLDivLoss(reduction='batchmean')(x, q)",
        "nn.BCELoss(w)(p, q), nn.BCEWithLogitsLoss(w, pos_weight=w)(x, q)",
        "nn.CrossEntropyLoss(w, label_smoothing=0.1)(x, padded), nn.NLLLoss(w)(x, padded)",
    ],
)
def test_edges_and_classes(source, kernels):
    check(WEIGHTS + source, ARRAYS, kernels)


@pytest.mark.parametrize(
    "source",
    [
        "F.cross_entropy(x, padded)",
        "F.cross_entropy(x, padded, x.new_tensor([1, 2, 3, 4, 5]), label_smoothing=0.1)",
        "F.cross_entropy(x, q) + F.nll_loss(x.log_softmax(1), padded)",
        "F.binary_cross_entropy_with_logits(x, p) + F.huber_loss(x, y, reduction='sum')",
        "F.kl_div(x.log_softmax(1), q, reduction='batchmean')",
        "(F.cross_entropy(x, labels, reduction='none') * p[:, 0]).sum() / p[:, 0].sum()",
        "e = y - x; t = rt.linspace(0.25, 0.75, 5); rt.maximum(t * e, (t - 1) * e).mean()",
        (
            "a = (y[:, 0] - y[:, 0].mean()) / y[:, 0].std(); "
            "r = (x.log_softmax(1).gather(1, labels[:, None])[:, 0] - q[:, 0].log()).exp(); "
            "-rt.min(r * a, r.clamp(0.8, 1.2) * a).mean()"
        ),
        "z = F.normalize(x); F.cross_entropy(z @ (z + y).T, rt.arange(x.shape[0]))",
        "F.mse_loss(x, y, reduction='none').mean(1).topk(3).values.mean() + x.max()",
        "(x[1:] - x[:-1]).square().mean().sqrt() + x.logsumexp(0).sum()",
    ],
)
def test_splitting_the_batch_changes_no_loss(source, threads):
    targets = {name: ARRAYS[name] for name in ("y", "p", "q", "labels", "padded")}
    loss = as_function(source, ["x", *targets])
    check_training(
        lambda lib: lib.nn.Linear(5, 5),
        lambda lib, output, y: loss(lib, output, *y),
        lambda lib, parameters: lib.optim.SGD(parameters, lr=0.01),
        [(ARRAYS["x"], tuple(targets.values()))] * 2,
    )


def test_a_loss_class_keeps_its_weights_as_a_buffer():
    loss = nn.CrossEntropyLoss(weight=[1, 2, 3, 4, 5])
    assert list(loss.state_dict()) == ["weight"]
    expected = nn.functional.cross_entropy(ARRAYS["x"], _labels, np.arange(1.0, 6))
    assert loss(ARRAYS["x"], _labels) == expected


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        *[
            (f"F.{name}(p[:, :1], q[:, 0])", ValueError, r"shape \(11, 1\), got \(11,\); reshape")
            for name in ("mse_loss", "l1_loss", "huber_loss", "binary_cross_entropy")
        ],
        ("F.binary_cross_entropy(x, p)", ValueError, "with_logits"),
        ("F.binary_cross_entropy_with_logits(x, y)", ValueError, "between 0 and 1 as the target"),
        ("F.binary_cross_entropy(p[:, 0], q[:, 0], p[:, :1])", ValueError, "weight that"),
        ("F.kl_div(x, y)", ValueError, "log_target"),
        ("F.cross_entropy(x, y)", ValueError, "between 0 and 1"),
        ("F.cross_entropy(x, labels + 1)", IndexError, "label 5 is out of range"),
        ("F.cross_entropy(x, labels - 1, label_smoothing=0.1)", IndexError, "label -1"),
        ("F.nll_loss(x, labels + 1)", IndexError, "5 is out of range"),
        ("F.cross_entropy(x, labels.float())", TypeError, "integer labels"),
        ("F.cross_entropy(x, labels[:, None])", ValueError, "squeeze"),
        ("F.cross_entropy(grid, grid[..., 0].long())", ValueError, "axis 1"),
        ("F.cross_entropy(x, labels, counts[:4])", ValueError, "each of 5 classes"),
        ("F.cross_entropy(x, q, ignore_index=0)", ValueError, "ignore_index"),
        ("F.mse_loss(x, y, reduction='avg')", ValueError, "'mean', 'sum' or 'none'"),
        ("F.one_hot(labels)", ValueError, "num_classes"),
        ("F.one_hot(labels, 4)", IndexError, "num_classes"),
    ],
)
def test_refuses(source, error, message):
    with pytest.raises(error, match=message):
        run(source, ARRAYS)


def test_a_bad_target_leaves_the_model_as_it_was(threads):
    model = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5))
    before = model.state_dict()
    trainer = rt.Trainer(model, nn.BCEWithLogitsLoss(), rt.optim.SGD(model.parameters(), lr=1))
    target = ARRAYS["p"].copy()
    target[-1, -1] = 2
    with pytest.raises(ValueError, match="between 0 and 1"):
        trainer.step(ARRAYS["x"], target)
    np.testing.assert_equal(model.state_dict(), before)
