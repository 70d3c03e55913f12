"""F.scaled_dot_product_attention."""

import numpy as np
import pytest
import torch

import trainrt as rt
from oracle import TRAINRT, assert_close, check_function, normal
from trainrt.nn import functional as F


def attend(**options):
    return lambda lib, *operands: lib.F.scaled_dot_product_attention(*operands, **options)


def sequences(rng, heads, queries, keys, width=8, value_width=5):
    sizes = (queries, width), (keys, width), (keys, value_width)
    return [normal(rng, *heads, *size) for size in sizes]


def broadcasting_shape(rng, shape):
    outer = [extent if rng.random() < 0.6 else 1 for extent in shape[:-1]]
    return [*outer[rng.integers(2) :], shape[-1]]


@pytest.mark.parametrize("case", range(6))
def test_random_shapes(case, threads):
    rng = np.random.default_rng([case, threads])
    heads = tuple(rng.integers(1, 5, rng.integers(1, 4)).tolist())
    queries, keys, width, value_width = rng.integers(2, [90, 90, 40, 40]).tolist()
    operands = sequences(rng, heads, queries, keys, width, value_width)
    shape = broadcasting_shape(rng, (*heads, queries, keys))
    masks = [[], [rng.random(shape) < 0.7], [normal(rng, *shape)]][case % 3]
    scale = None if case % 2 else 0.3
    check_function(attend(is_causal=case == 0, scale=scale), *operands, *masks)


@pytest.mark.parametrize(("queries", "keys"), [(330, 530), (530, 270)])
@pytest.mark.parametrize("causal", [False, True])
def test_one_head_of_many_blocks(rng, threads, queries, keys, causal):
    q, k, v = sequences(rng, (1, 1), queries, keys)
    bias = [] if causal else [normal(rng, queries if queries > keys else 1, keys)]
    check_function(attend(is_causal=causal), 3 * q, k, v, *bias)


def test_causal_with_a_mask(rng, kernels):
    mask = rng.random((2, 1, 70, 70)) < 0.8
    check_function(
        attend(is_causal=True),
        *sequences(rng, (2, 3), 70, 70),
        mask,
        kernels=kernels,
        reference=lambda lib, q, k, v, mask: attend()(lib, q, k, v, mask.tril()),
    )


def test_operands_broadcast(rng, threads):
    q, k, v = normal(rng, 5, 1, 6, 4), normal(rng, 3, 7, 4), normal(rng, 7, 2)
    check_function(attend(), q, k, v)
    check_function(attend(), q[0, 0], k[0], v)


@pytest.mark.parametrize("mask_heads", [1, 6])
def test_grouped_queries(rng, threads, mask_heads):
    q, k, v = normal(rng, 3, 6, 5, 4), normal(rng, 3, 2, 7, 4), normal(rng, 3, 2, 7, 4)
    check_function(attend(enable_gqa=True), q, k, v, rng.random((mask_heads, 5, 7)) < 0.8)


def joined_heads(lib, qkv):
    q, k, v = (x.unflatten(-1, (3, 4)).transpose(1, 2) for x in qkv.chunk(3, -1))
    return lib.F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def test_views(rng, threads):
    check_function(joined_heads, normal(rng, 5, 9, 36))
    columns = normal(rng, 5, 4, 9)
    check_function(
        lambda lib, x, mask: attend()(lib, x.mT, x.mT, x.mT, mask.T).mT, columns, normal(rng, 9, 9)
    )


def test_heads_are_split_and_joined_without_copies(rng):
    rt.set_num_threads(1)
    model = rt.nn.Sequential(rt.nn.Linear(12, 36, False), rt.nn.Linear(12, 12, False))
    trainer = rt.Trainer(
        model[0],
        lambda qkv, y: F.mse_loss(model[1](joined_heads(TRAINRT, qkv)), y),
        rt.optim.SGD(model.parameters()),
    )
    x = normal(rng, 2, 9, 12)
    ops = trainer.explain(x, x).ops[:3]
    assert [op.kind for op in ops] == ["linear", "scaled_dot_product_attention", "linear"]
    assert not any("loop" in op.implementation for op in ops)


@pytest.mark.parametrize("boolean", [True, False])
def test_queries_that_see_nothing_give_zeros(rng, boolean):
    seen = rng.random((4, 300)) < 0.5
    seen[1], seen[2, :260], seen[3, 10:] = False, False, False
    mask = seen if boolean else np.where(seen, 0, -np.inf).astype(np.float32)
    operands = sequences(rng, (2, 2), 4, 300)
    check_function(attend(), *operands, mask)
    assert not F.scaled_dot_product_attention(*operands, mask)[:, :, 1].any()


def test_the_lowest_float_as_a_mask_gives_even_weights(rng):
    operands = sequences(rng, (2,), 3, 5)
    mask = np.full((3, 5), np.finfo(np.float32).min)
    output, pullback = rt.vjp(F.scaled_dot_product_attention, *operands, mask, wrt=[2])
    np.testing.assert_allclose(output[:, 0], operands[2].mean(1), atol=1e-6)
    np.testing.assert_allclose(pullback(np.ones_like(output))[0], 3 / 5, atol=1e-6)


@pytest.mark.parametrize("shape", [(0, 3, 4, 2), (2, 0, 4, 2), (2, 3, 0, 2), (2, 3, 4, 0)])
def test_empty(rng, shape):
    batch, *sizes = shape
    check_function(attend(), *sequences(rng, (batch,), *sizes))


@pytest.mark.parametrize("operand", range(3))
def test_nan_is_carried(rng, operand):
    operands = sequences(rng, (2,), 20, 300)
    operands[operand][0, 17, 1] = np.nan
    expected = torch.nn.functional.scaled_dot_product_attention(*map(torch.tensor, operands))
    actual = F.scaled_dot_product_attention(*operands)
    np.testing.assert_array_equal(np.isnan(actual), expected.isnan())


@pytest.mark.parametrize(("heads", "queries", "keys"), [((5, 2), 9, 11), ((1, 1), 140, 270)])
def test_dropout_is_that_of_the_stored_weights(rng, threads, heads, queries, keys):
    """F.dropout keys its numbers by position too, so after one seed both drop the same weights."""
    operands = sequences(rng, heads, queries, keys)
    rt.manual_seed(3)
    kept = F.dropout(np.ones((*heads, queries, keys), np.float32), 0.3)
    assert 0.25 < np.mean(kept == 0) < 0.35
    rt.manual_seed(3)
    output, pullback = rt.vjp(lambda *x: attend(dropout_p=0.3)(TRAINRT, *x), *operands)
    cotangent = normal(rng, *output.shape)

    expected = []
    for dtype in torch.float64, torch.float32:
        q, k, v = (torch.tensor(x, dtype=dtype, requires_grad=True) for x in operands)
        y = ((q @ k.mT / 8**0.5).softmax(-1) * torch.tensor(kept)) @ v
        expected.append(
            [y, *torch.autograd.grad(y, (q, k, v), torch.tensor(cotangent, dtype=dtype))]
        )
    for results in zip([output, *pullback(cotangent)], *expected, strict=True):
        assert_close(*results)


def test_dropping_everything(rng):
    check_function(attend(dropout_p=1.0), *sequences(rng, (2,), 3, 4))


def test_the_arena_grows_with_the_length_not_its_square(rng):
    layer = rt.nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
    trainer = rt.Trainer(layer, F.mse_loss, rt.optim.SGD(layer.parameters()))

    def arena_bytes(length):
        x, padding = normal(rng, 2, length, 16), np.zeros((2, length), bool)
        return trainer.explain((x, None, padding, True), x).arena_bytes

    assert arena_bytes(4096) <= 4 * arena_bytes(1024)


@pytest.mark.parametrize(
    ("shapes", "options", "error", "message"),
    [
        ([(4,), (3, 4), (3, 4)], {}, ValueError, "at least 2 axes"),
        ([(2, 4), (3, 5), (3, 4)], {}, ValueError, "same last axis"),
        ([(2, 4), (3, 4), (5, 4)], {}, ValueError, "same length"),
        ([(2, 2, 4), (3, 3, 4), (3, 3, 4)], {}, ValueError, "do not broadcast"),
        ([(3, 2, 4), (2, 3, 4), (2, 3, 4)], {"enable_gqa": True}, ValueError, "divides"),
        ([(2, 4), (3, 4), (3, 4), (3, 2)], {}, ValueError, r"broadcasts to \(2, 3\)"),
        ([(2, 4), (3, 4), (3, 4), (5, 2, 3)], {}, ValueError, r"broadcasts to \(2, 3\)"),
        ([(2, 4)] * 3, {"attn_mask": np.ones((2, 2), int)}, TypeError, "boolean or floating"),
        ([(2, 4)] * 3, {"dropout_p": 1.5}, ValueError, "dropout_p"),
        ([(2, 4)] * 3, {"scale": "big"}, TypeError, "scale"),
    ],
)
def test_refusals(rng, shapes, options, error, message):
    with pytest.raises(error, match=message):
        F.scaled_dot_product_attention(*(normal(rng, *shape) for shape in shapes), **options)
