"""A NaN or an infinity is never swallowed, and the error says where it arose."""

import copy
import math

import numpy as np
import pytest
import torch

import trainrt as rt
from guard_helpers import TraceCounter
from oracle import normal, to_torch, twin_models
from trainrt import nn, optim
from trainrt.nn import functional as F

X = normal(np.random.default_rng(0), 7, 4)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def trainer_around(function, kernels="auto", **options):
    model = nn.Sequential(nn.Linear(4, 4), Apply(function), nn.Linear(4, 4))
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    return rt.Trainer(model, F.mse_loss, optimizer, kernels=kernels, **options)


def holding(array, index, value):
    array = array.copy()
    array[index] = value
    return array


def masked(x):
    return x.masked_fill(rt.arange(4) > 1, -math.inf)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.log(), "the loss .* forward pass of log in layer '1' first gave NaN"),
        (
            lambda x: (x * 1e4).exp().sin(),
            "forward pass of exp in layer '1' first gave an infinity, which .* sin .* into NaN",
        ),
        (
            lambda x: (x - x.detach()).sqrt(),
            "gradient of '0.*backward pass of sqrt in layer '1' first gave an infinity",
        ),
        (lambda x: (masked(x).softmax(1) - 2).sqrt(), "forward pass of sqrt .* first gave NaN"),
        (lambda x: masked(x.sqrt()).softmax(1), "forward pass of sqrt .* first gave NaN"),
        (lambda x: masked((x * 1e4).exp()).softmax(1), "exp in layer '1' first gave an infinity"),
        (lambda x: x.detach().log().nan_to_num() * 0 + x / 0, "div in layer '1' first gave an inf"),
        (
            lambda x: masked(masked(x).flip([1])).softmax(1),
            "holds an infinity, which the forward pass of softmax .* no mask covers a whole row",
        ),
    ],
)
def test_the_op_is_named(function, message, kernels):
    with pytest.raises(FloatingPointError, match=message):
        trainer_around(function, kernels).step(X, X)


def test_the_input_or_weight_is_named(threads, kernels):
    trainer = trainer_around(lambda x: masked(x).softmax(1), kernels, clip_grad_norm=1.0)
    for x, y, message in [
        (holding(X, (5, 2), np.nan), X, r"input array 0, of shape \(7, 4\), holds NaN .* \(5, 2\)"),
        (X[:3], holding(X[:3], (1, 0), np.inf), r"input array 1, .* an infinity at index \(1, 0\)"),
        (holding(X.astype(float), (6, 3), 1e300), X, r"input array 0, .* an infinity .* \(6, 3\)"),
    ]:
        with pytest.raises(FloatingPointError, match=message), np.errstate(over="ignore"):
            trainer.step(x, y)
    trainer.step(X, X)
    trainer.model[2].bias[3] = np.nan
    with pytest.raises(FloatingPointError, match=r"'2\.bias', .* holds NaN at index \(3,\)"):
        trainer.step(X, X)


@pytest.mark.counts_traces
def test_the_search_runs_no_user_code_and_compiles_once(compilations):
    calls = TraceCounter()
    trainer = trainer_around(F.dropout)
    trainer.step(X, X)
    trainer.loss_fn = lambda output, y: calls() or F.mse_loss(output, y)
    compilations.clear()
    for _ in range(3):
        with pytest.raises(FloatingPointError, match="input array 0"):
            trainer.step(X * np.nan, X)
    assert (len(calls), len(compilations)) == (2, 2)  # a trace, and the one that checks it


def test_statistics_and_accumulated_gradients_stay(threads, kernels, rng):
    def run(with_failures):
        rt.manual_seed(0)
        model = nn.Sequential(
            nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.BatchNorm1d(36)
        )
        optimizer = optim.Adam(model.parameters())
        trainer = rt.Trainer(model, F.mse_loss, optimizer, accumulate=3, kernels=kernels)
        for x in batches:
            if with_failures:
                with pytest.raises(FloatingPointError, match="input array 0"):
                    trainer.step(holding(x, (4, 1, 2, 2), np.inf), y)
            trainer.step(x, y)
        return {name: array.tobytes() for name, array in model.state_dict().items()}

    batches, y = normal(rng, 6, 5, 2, 5, 5), normal(rng, 5, 36)
    assert run(with_failures=True) == run(with_failures=False)


def layer(kind, *arguments, **options):
    return lambda lib: getattr(lib.nn, kind)(*arguments, **options)


def chain(*layers):
    return lambda lib: lib.nn.Sequential(*(make(lib) for make in layers))


def function(compute):
    return lambda lib: lambda x: compute(lib, x)


def labels(lib, x):
    return lib.rt.arange(x.shape[0])


ROWS, SEQUENCES, IMAGES = (3, 19), (3, 5, 8), (2, 32, 8, 8)
ACTIVATIONS = [
    *("ReLU", "ReLU6", "LeakyReLU", "PReLU", "ELU", "CELU", "SELU", "GELU", "SiLU", "Mish"),
    *("Sigmoid", "Tanh", "Softplus", "Softsign", "LogSigmoid"),
    *("Hardtanh", "Hardsigmoid", "Hardswish"),
]
BLOCK = layer("Conv2d", 32, 32, 3, padding=1), layer("BatchNorm2d", 32), layer("ReLU")
FAMILIES = {
    **{kind: (layer(kind), ROWS) for kind in ACTIVATIONS},
    **{kind: (layer(kind, 1), ROWS) for kind in ("Softmax", "LogSoftmax")},
    **{kind: (layer(kind, 19), ROWS) for kind in ("LayerNorm", "RMSNorm", "BatchNorm1d")},
    **{kind: (layer(kind, 8, 6), SEQUENCES) for kind in ("RNN", "GRU", "LSTM")},
    **{kind: (layer(kind, 2), IMAGES) for kind in ("MaxPool2d", "AvgPool2d", "LocalResponseNorm")},
    **{kind: (layer(kind, 1), IMAGES) for kind in ("AdaptiveMaxPool2d", "AdaptiveAvgPool2d")},
    **{
        name: (function(lambda lib, x, name=name: getattr(x, name)(1)), ROWS)
        for name in ("amax", "amin", "logsumexp", "cumsum", "var")
    },
    **{
        name: (function(lambda lib, x, n=name: getattr(lib.F, n)(x, lib.rt.ones_like(x))), ROWS)
        for name in ("mse_loss", "l1_loss", "huber_loss", "binary_cross_entropy_with_logits")
    },
    "cross_entropy": (function(lambda lib, x: lib.F.cross_entropy(x, labels(lib, x))), ROWS),
    "nll_loss": (function(lambda lib, x: lib.F.nll_loss(x, labels(lib, x))), ROWS),
    "clamp": (function(lambda lib, x: x.clamp(-1, 1)), ROWS),
    "maximum": (function(lambda lib, x: lib.rt.maximum(x, lib.rt.zeros_like(x))), ROWS),
    "max": (function(lambda lib, x: x.max(1)[0]), ROWS),
    "topk": (function(lambda lib, x: x.topk(2)[0]), ROWS),
    "Linear": (chain(layer("Linear", 19, 40), layer("ReLU")), ROWS),
    "relu RNN": (layer("RNN", 8, 6, nonlinearity="relu"), SEQUENCES),
    "attention": (function(lambda lib, x: lib.F.scaled_dot_product_attention(x, x, x)), SEQUENCES),
    "transformer": (layer("TransformerEncoderLayer", 8, 2, 16, 0.0), SEQUENCES),
    "winograd": (chain(BLOCK[0], layer("ReLU")), IMAGES),
    "strided": (chain(layer("Conv2d", 32, 5, 3, 2, 1), layer("ReLU")), IMAGES),
    "pointwise": (chain(layer("Conv2d", 32, 16, 1), layer("ReLU6")), IMAGES),
    "depthwise": (chain(layer("Conv2d", 32, 32, 3, groups=32), layer("ReLU")), IMAGES),
    "transposed": (layer("ConvTranspose2d", 32, 4, 2, 2), IMAGES),
    "block": (chain(*BLOCK, layer("MaxPool2d", 2)), IMAGES),
    "frozen block": (lambda lib: chain(*BLOCK)(lib).eval().requires_grad_(False), IMAGES),
    "norm and pool": (lambda lib: chain(*BLOCK[1:], layer("MaxPool2d", 2))(lib).eval(), IMAGES),
    "GroupNorm": (layer("GroupNorm", 4, 32), IMAGES),
    "Upsample": (layer("Upsample", scale_factor=2, mode="bilinear"), IMAGES),
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("place", ["input", "frozen input", "cotangent"])
def test_nothing_is_swallowed(family, place, kernels, rng):
    """With a frozen input, only the op's forward pass or weight gradient can carry the value on."""
    make, shape = FAMILIES[family]

    def build(lib):
        class Model(lib.nn.Module):
            def forward(self, x, scale):
                y = self.op(x if place == "frozen input" else x + self.before)
                y = y[0] if isinstance(y, tuple) else y
                # The root's slope is infinite at zero, while its value is finite.
                spike = (y - y.detach() + scale).sqrt() if place == "cotangent" else y
                return spike.sum() + self.after.sum()

        model = Model()
        model.op = make(lib)
        model.before, model.after = (lib.nn.Parameter(lib.rt.zeros(1)) for _ in range(2))
        return model

    ours, _, twin = twin_models(build)
    trainer = rt.Trainer(ours, lambda y, _: y, optim.SGD(ours.parameters(), 0), kernels=kernels)
    clean, scale = normal(rng, *shape), np.float32([place != "cotangent"]).reshape(())
    cases = [
        holding(clean, np.unravel_index(position, shape), value)
        for value in (np.nan, np.inf, -np.inf)
        for position in (0, clean.size // 2 + 1, clean.size - 1)
    ]
    carried = 0
    for x in [clean] if place == "cotangent" else cases:
        reference = copy.deepcopy(twin)
        loss = reference(*to_torch((x, scale), torch.float32))
        loss.backward()
        results = [loss, *(p.grad for p in reference.parameters() if p.grad is not None)]
        if not all(result.isfinite().all() for result in results):
            carried += 1
            cause = "backward pass of sqrt" if place == "cotangent" else "input array 0"
            with pytest.raises(FloatingPointError, match=cause):
                trainer.step((x, scale))
    assert carried
