"""MultiheadAttention, the encoder layers, and the norms over rows."""

import numpy as np
import pytest
import torch

import trainrt as rt
from oracle import (
    PRECISIONS,
    assert_close,
    check_function,
    check_training,
    normal,
    to_torch,
    twin_models,
)
from trainrt import nn
from trainrt.nn import functional as F


def sgd(lib, parameters):
    return lib.optim.SGD(parameters, lr=0.1, momentum=0.5)


def mse(lib, output, y):
    return lib.F.mse_loss(output, y)


def padding_mask(rng, batch, keys):
    return np.arange(keys) >= rng.integers(1, keys + 1, (batch, 1))


def causal_mask(queries, keys):
    return np.triu(np.ones((queries, keys), bool), 1)


def frozen_at_random(rng, build):
    names = [name for name, _ in build(rt).named_parameters()]
    return rng.choice(names, rng.integers(len(names)), replace=False)


@pytest.mark.filterwarnings("ignore:Support for mismatched")
@pytest.mark.parametrize("case", range(12))
def test_random_multihead_attention(case, threads):
    rng = np.random.default_rng([case, threads])
    flags = ("bias", "add_bias_kv", "add_zero_attn", "batch_first")
    options = {flag: bool(rng.random() < (0.3 if "add" in flag else 0.7)) for flag in flags}
    heads, head_size, batch, queries, keys = rng.integers([1, 2, 1, 2, 3], [4, 7, 7, 9, 9]).tolist()
    size, sharing = heads * head_size, case % 3
    keys = queries if sharing == 0 else keys
    if sharing == 2 and case % 2:
        options |= {"kdim": 5, "vdim": 7}
    calls = {"need_weights": case % 4 == 0, "average_attn_weights": case % 8 == 0}

    def sequence(length, width):
        if case >= 10:
            return normal(rng, length, width)
        return normal(rng, *((batch, length) if options["batch_first"] else (length, batch)), width)

    batch = 1 if case >= 10 else batch
    padding = padding_mask(rng, batch, keys)[0 if case >= 10 else ...]
    masks = [None, causal_mask(queries, keys), normal(rng, batch * heads, queries, keys)]
    x = (
        sequence(queries, size),
        sequence(keys, options.get("kdim", size)),
        sequence(keys, options.get("vdim", size)),
        [None, padding, normal(rng, *padding.shape)][rng.integers(3)],
        masks[rng.integers(3)],
    )

    def build(lib):
        class Model(lib.nn.Module):
            def __init__(self):
                super().__init__()
                self.attention = lib.nn.MultiheadAttention(size, heads, **options)

            def forward(self, q, k, v, padding, mask):
                k, v = [(q, q), (k, k), (k, v)][sharing]
                return self.attention(q, k, v, padding, attn_mask=mask, **calls)

        return Model()

    def loss(lib, outputs, y):
        output, weights = outputs
        assert (weights is not None) == calls["need_weights"]
        return mse(lib, output, y) + (0 if weights is None else (weights * weights).sum(-1).mean())

    batches = [(x, normal(rng, *x[0].shape))] * 2
    check_training(build, loss, sgd, batches, frozen=frozen_at_random(rng, build))


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("add_zero_attn", [False, True])
def test_is_causal_with_or_without_the_mask(rng, need_weights, add_zero_attn):
    ours, *twins = twin_models(
        lambda lib: lib.nn.MultiheadAttention(8, 2, add_zero_attn=add_zero_attn)
    )
    x, mask = normal(rng, 6, 3, 8), causal_mask(6, 6)
    expected = [
        twin(*to_torch((x, x, x), dtype), attn_mask=torch.tensor(mask))[0]
        for twin, dtype in zip(twins, PRECISIONS, strict=True)
    ]
    for given in mask, None:
        actual, _ = ours(x, x, x, attn_mask=given, is_causal=True, need_weights=need_weights)
        assert_close(actual, *expected)


def test_beside_padding_the_mask_outranks_is_causal(rng):
    ours, *twins = twin_models(lambda lib: lib.nn.MultiheadAttention(8, 2))
    x, biased = normal(rng, 6, 3, 8), np.where(causal_mask(6, 6), -np.inf, normal(rng, 6, 6))
    arguments = (x, x, x, normal(rng, 3, 6), False, biased, True, True)
    expected = [t(*to_torch(arguments, d))[0] for t, d in zip(twins, PRECISIONS, strict=True)]
    assert_close(ours(*arguments)[0], *expected)


@pytest.mark.parametrize("case", range(4))
def test_encoder_trains(case, threads, kernels):
    rng = np.random.default_rng([case, threads])
    batch_first, norm_first = case != 1, case % 2 == 1

    def build(lib):
        layer = lib.nn.TransformerEncoderLayer(
            12, 3, 20, 0.0, ["relu", "gelu"][case // 2], 1e-4, batch_first, norm_first, case != 3
        )
        norm = lib.nn.RMSNorm(12, 1e-6) if norm_first else None
        return lib.nn.TransformerEncoder(layer, 2, norm, enable_nested_tensor=False)

    batches = []
    for batch, length in rng.integers([5, 2], [8, 12], (3, 2)).tolist():
        x = normal(rng, *((batch, length) if batch_first else (length, batch)), 12)
        mask = causal_mask(length, length) if case >= 2 else None
        batches.append(
            ((x, mask, padding_mask(rng, batch, length), case == 3), normal(rng, *x.shape))
        )
    frozen = frozen_at_random(rng, build) if case else ()
    check_training(build, mse, sgd, batches, frozen=frozen, kernels=kernels)


def test_dropout_follows_the_mode_and_not_the_threads(rng, threads):
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, 0.5, batch_first=True), normal(rng, 5, 7, 8)
    outputs = []
    for count in threads, 1:
        rt.set_num_threads(count)
        rt.manual_seed(1)
        outputs.append(layer(x))
    np.testing.assert_allclose(*outputs, atol=1e-5)
    assert not np.allclose(layer(x), outputs[0], atol=0.1)
    np.testing.assert_array_equal(layer.eval()(x), layer(x))


def test_initial_weights_are_distributed_as_pytorchs():
    ours, theirs = (lib.MultiheadAttention(256, 4, add_bias_kv=True) for lib in (nn, torch.nn))
    for name, expected in theirs.state_dict().items():
        assert ours.state_dict()[name].std() == pytest.approx(expected.std().item(), rel=0.2)


def test_refusals(rng):
    layer, x = nn.MultiheadAttention(8, 2), normal(rng, 5, 3, 8)
    with pytest.raises(ValueError, match="num_heads divides"):
        nn.MultiheadAttention(8, 3)
    with pytest.raises(ValueError, match="'relu', 'gelu' or a function"):
        nn.TransformerEncoderLayer(8, 2, activation="swish")
    with pytest.raises(ValueError, match="check batch_first"):
        layer(x, x[:, :2], x[:, :2])
    with pytest.raises(ValueError, match=r"key_padding_mask of shape \(3, 5\)"):
        layer(x, x, x, np.zeros((5, 3), bool))
    with pytest.raises(ValueError, match=r"attn_mask of shape \(5, 5\) or \(6, 5, 5\)"):
        layer(x, x, x, attn_mask=np.zeros((3, 5, 5), bool))
    with pytest.raises(TypeError, match="boolean or floating-point key_padding_mask"):
        layer(x, x, x, np.zeros((3, 5), int))


@pytest.mark.parametrize(
    ("rows", "features"), [((7, 3), (37,)), ((1, 19), (3, 5)), ((), (2500,)), ((0,), (4,))]
)
def test_row_norms(rng, threads, kernels, rows, features):
    x, weight, bias = normal(rng, *rows, *features), normal(rng, *features), normal(rng, *features)

    def both(lib, x, weight, bias):
        return (
            lib.F.layer_norm(x + 3, features, weight, bias),
            lib.F.rms_norm(x, features, weight, 1e-3),
        )

    check_function(both, x, weight, bias, kernels=kernels)


def test_row_norms_without_a_weight(rng, kernels):
    def variants(lib, x, bias):
        return (
            lib.F.layer_norm(x.T, (9,)),
            lib.F.layer_norm(x, (21,), None, bias),
            lib.F.rms_norm(x, (21,), eps=1e-6),
        )

    check_function(variants, normal(rng, 9, 21), normal(rng, 21), kernels=kernels)


def test_rms_norm_default_epsilon(rng):
    x = 1e-4 * normal(rng, 3, 6)
    expected = torch.nn.RMSNorm(6)(torch.tensor(x)).detach()
    for actual in nn.RMSNorm(6)(x), F.rms_norm(x, 6):
        np.testing.assert_allclose(actual, expected, rtol=1e-5)
