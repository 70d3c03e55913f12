import numpy as np
import pytest
import torch

import trainrt as rt
from cases import check, run
from oracle import assert_close, check_training, normal, to_torch, twin_models
from trainrt import nn
from trainrt.nn import functional as F

_rng = np.random.default_rng(0)
ARRAYS = {
    "x": 3 * normal(_rng, 7, 6),
    "c": normal(_rng, 4, 6, 5),
    "w": normal(_rng, 6),
    "b": normal(_rng, 6),
    "corners": np.array([-90, -25, -6, -3, -1, -1e-6, 0, 1e-6, 1, 3, 6, 25, 90], np.float32),
}
ACTIVATIONS = [
    *("ReLU()", "ReLU6()", "LeakyReLU(0.2)", "ELU(0.7)", "SELU()", "CELU(2.0)", "GELU()"),
    *("GELU('tanh')", "SiLU()", "Mish()", "Softplus()", "Softplus(2.0, 1.0)", "Softsign()"),
    *("LogSigmoid()", "Hardtanh(-1.0, 3.0)", "Hardsigmoid()", "Hardswish()", "Tanh()", "Sigmoid()"),
]


@pytest.mark.parametrize("layer", ACTIVATIONS)
def test_activation(layer, kernels):
    for name in "x", "corners":
        check(f"nn.{layer}({name})", ARRAYS, kernels)
    check(f"nn.{layer}(x * 1e-6)", ARRAYS, kernels)
    assert np.isnan(eval(f"nn.{layer}")(np.array([np.nan]))).all()


@pytest.mark.parametrize(
    "source",
    [
        "nn.GLU()(x), F.glu(c, 0), nn.Softmax(1)(c), nn.LogSoftmax(0)(x)",
        "z = x * 1; nn.SiLU(inplace=True)(z); F.relu6(z[0], inplace=True); z",
        "F.layer_norm(x, (6,), w, b), F.layer_norm(c, (6, 5)), F.layer_norm(x + 100, [6], w)",
        "F.batch_norm(x, None, None, w, b, True)",
        "F.batch_norm(c[..., None], None, None, training=True)",
        "F.batch_norm(c, b.detach(), w.detach().abs(), w, b)",
        "F.normalize(x), F.normalize(c, 1, -1), F.cosine_similarity(x, w[None])",
        "F.cosine_similarity(c, w[:, None], dim=-1), F.normalize(x.detach() * 0)",
        "F.pad(c, (1, 2)), F.pad(c, (0, 1, 2, -1, -1, 0), value=3), F.pad(x > 0, (1, 1))",
        "F.pad(c, (2, 4), 'reflect'), F.pad(c, (1, 0, 3, 2), 'replicate')",
        "F.pad(c, (5, 2), 'circular'), F.pad(c, (-1, 2), 'circular')",
        "F.pad(c, (-1, 2), 'reflect'), F.pad(c, (2, -2), 'replicate')",
        "F.one_hot(x.argmax(1), 6), F.dropout(x, 0.5, training=False), F.dropout(x, 1.0)",
    ],
)
def test_function(source, threads):
    check(source, ARRAYS)


NORMS = [
    ("LayerNorm(6)", (9, 6)),
    ("LayerNorm((3, 6), bias=False)", (9, 3, 6)),
    ("BatchNorm1d(6)", (9, 6)),
    ("BatchNorm1d(3, momentum=None)", (9, 3, 6)),
    ("BatchNorm1d(6, affine=False, track_running_stats=False)", (9, 6)),
]


@pytest.mark.parametrize(("layer", "shape"), NORMS)
def test_normalisation_trains(layer, shape, threads, rng):
    check_training(
        lambda lib: lib.nn.Sequential(lib.nn.Linear(6, 6), lib.nn.Tanh(), eval(f"lib.nn.{layer}")),
        lambda lib, output, y: lib.F.mse_loss(output, y),
        lambda lib, parameters: lib.optim.SGD(parameters, lr=0.1),
        [(normal(rng, rows, *shape[1:]), normal(rng, rows, *shape[1:])) for rows in (9, 9, 4)],
        frozen=["0.bias"] if threads == 2 else [],
    )


def test_batch_norm_follows_its_mode_outside_a_trainer(rng, kernels):
    ours, *twins = models = twin_models(lambda lib: lib.nn.BatchNorm1d(3))
    compiled = rt.compile(ours, kernels=kernels)
    for training in True, True, False, True, False:
        x = 2 + normal(rng, 5, 3, 2)
        for model in models:
            model.train(training)
        assert_close(compiled(x), *(twin(to_torch(x, twin.weight.dtype)) for twin in twins))
    assert ours.num_batches_tracked.item() == 3
    ours.reset_parameters()
    np.testing.assert_equal(ours.state_dict(), nn.BatchNorm1d(3).state_dict())


def test_dropout_uses_one_mask_forward_and_backward(threads):
    x = np.ones((200, 101), np.float32)
    y, pullback = rt.vjp(nn.Dropout(0.25), x)
    assert set(np.unique(y)) == {0, np.float32(1 / 0.75)}
    assert abs((y == 0).mean() - 0.25) < 0.01
    np.testing.assert_array_equal(pullback(x)[0], y)
    assert (F.dropout(x, 0.25) != y).any()
    np.testing.assert_array_equal(nn.Dropout(0.25).eval()(x), x)


def test_parameter_list_trains(rng):
    def build(lib):
        class Chain(lib.nn.Module):
            def __init__(self):
                super().__init__()
                self.factors = lib.nn.ParameterList([lib.nn.Parameter(lib.rt.randn(6, 6))])
                self.factors.append(lib.rt.randn(6, 6))

            def forward(self, x):
                for factor in self.factors:
                    x = (x @ factor).tanh()
                return x + self.factors[-1][0] + self.factors[:1][0][1]

        return Chain()

    check_training(
        build,
        lambda lib, output, y: lib.F.l1_loss(output, y),
        lambda lib, parameters: lib.optim.SGD(parameters, lr=0.1),
        [(normal(rng, 5, 6), normal(rng, 5, 6))] * 2,
    )


@pytest.mark.parametrize("layer", ["LeakyReLU(0.2)", "Dropout(0.1)", "GELU('tanh')"])
def test_layers_print_their_settings(layer):
    assert repr(eval(f"nn.{layer}")).startswith(repr(eval(f"nn.{layer}", {"nn": torch.nn}))[:-1])


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("F.layer_norm(c, 6)", ValueError, r"last axes are \(6,\)"),
        ("F.layer_norm(c, 5, w)", ValueError, r"weight of shape \(5,\)"),
        ("F.batch_norm(x[:1], None, None, training=True)", ValueError, "more than one value"),
        ("F.batch_norm(x, w, b, training=True)", TypeError, "must be buffers"),
        ("F.batch_norm(x, None, None)", ValueError, "running_mean"),
        ("F.pad(c, (5, 0), 'reflect')", ValueError, "needs 6 elements"),
        ("F.pad(c, (1, 2, 3))", ValueError, "two amounts"),
        ("F.pad(c, (-3, -3))", ValueError, "cannot crop"),
        ("F.gelu(x, 'fast')", ValueError, "'none' or 'tanh'"),
        ("F.glu(c)", ValueError, "even length"),
        ("F.silu(x.long())", TypeError, "floating-point"),
        ("nn.Dropout(1.5)", ValueError, "between 0 and 1"),
    ],
)
def test_refuses(source, error, message):
    with pytest.raises(error, match=message):
        run(source, ARRAYS)


def test_batch_norm_names_the_layer_and_the_ranks_that_it_takes():
    with pytest.raises(ValueError, match=r"layer '0'.*\[N, C\] or \[N, C, L\]"):
        nn.Sequential(nn.BatchNorm1d(2))(np.ones((2, 2, 2, 2)))
