"""Layers after the last that mixes positions compute only the position that is read."""

import numpy as np
import pytest

import trainrt as rt
from oracle import check_function, normal, to_torch, twin_models
from trainrt import nn
from trainrt.nn import functional as F


def block(lib, x, weight, offsets):
    mixed = x.cumsum(1)
    return lib.F.layer_norm(mixed + lib.F.linear(mixed + offsets, weight).tanh(), (6,))


@pytest.mark.parametrize(
    "read",
    [
        lambda y: y[:, 0],
        lambda y: y[:, -1:, 1:3],
        lambda y: y[2, 3],
        lambda y: y[..., 4],
        lambda y: y[:, 1, :2] * y[:, 1, 2:4],
        lambda y: y[:, 0] * y[:, 1],
        lambda y: (y[:, 2], y),
        lambda y: y.detach()[:, 1] * (y * 2)[:, 1],
    ],
)
def test_results_are_unchanged(rng, threads, read):
    arrays = normal(rng, 5, 4, 6), normal(rng, 6, 6), normal(rng, 4, 6)
    check_function(lambda lib, *operands: read(block(lib, *operands)), *arrays)


def test_dropout_keeps_its_positions(rng, threads):
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, 0.5, batch_first=True), normal(rng, 5, 7, 8)
    rt.manual_seed(1)
    whole = layer(x)
    rt.manual_seed(1)
    np.testing.assert_allclose(rt.compile(lambda x: layer(x)[:, -2])(x), whole[:, -2], atol=1e-5)


def test_other_positions_take_no_memory(rng):
    head, x = nn.Linear(8, 4096), normal(rng, 4, 100, 8)
    optimizer = rt.optim.SGD(head.parameters())
    trainer = rt.Trainer(head, lambda logits, y: F.cross_entropy(logits[:, -1], y), optimizer)
    assert trainer.explain(x, np.arange(4)).arena_bytes < 4 * 100 * 4096


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("mask_shape", [(5, 5), (3, 1, 1, 5), (2, 5, 5)], ids=str)
@pytest.mark.parametrize("position", [1, -1])
def test_attention_for_one_query(position, mask_shape, causal, threads, rng):
    def attend(lib, x, weight, mask):
        q, k, v = (each.unflatten(-1, (2, 3)).transpose(1, 2) for each in (x @ weight, x, x.sin()))
        mixed = lib.F.scaled_dot_product_attention(q, k, v, None if causal else mask, 0.0, causal)
        return (mixed.transpose(1, 2).flatten(2) + x)[:, position]

    check_function(attend, normal(rng, 3, 5, 6), normal(rng, 6, 6), normal(rng, *mask_shape))


def test_other_queries_are_not_computed(rng, compilations):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    rt.compile(lambda x: layer(x)[:, 0])(normal(rng, 3, 32, 8))
    (node,) = [node for node in compilations[-1].nodes if node.op.kind == "attention"]
    assert node.output.shape[1] == 1


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    "before",
    [
        lambda x: x,
        lambda x: x.tanh(),
        lambda x: x.masked_fill(~x.isfinite(), 0.0),
        lambda x: x.unflatten(2, (2, 3)).transpose(2, 3).flatten(2),
    ],
)
def test_a_skipped_row_stops_the_step_if_it_spoils_pytorchs_gradient(
    before, frozen, bad, threads, rng
):
    ours, twin, _ = twin_models(
        lambda lib: lib.nn.Sequential(lib.nn.Linear(6, 4), lib.nn.Linear(4, 2))
    )
    x = normal(rng, 5, 3, 6)
    x[4, 0, 1] = bad

    def loss(model, x):
        return model[1](model[0](before(x))[:, -1]).sum()

    for model in ours, twin:
        model[0].requires_grad_(not frozen)
    loss(twin, to_torch(x)).backward()
    trainer = rt.Trainer(nn.Identity(), lambda x, _: loss(ours, x), rt.optim.SGD(ours.parameters()))
    if all(p.grad.isfinite().all() for p in twin.parameters() if p.requires_grad):
        assert np.isfinite(trainer.step(x))
    else:
        with pytest.raises(FloatingPointError, match=r"input array 0.* at index \(4, 0, 1\)"):
            trainer.step(x)
