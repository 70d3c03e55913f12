"""Per-sample lengths against PyTorch's packed sequences. `check_layer` pads with NaN."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trainrt as rt
from oracle import leaves, normal
from recurrent_oracle import CELLS, check_layer
from trainrt import nn


@pytest.mark.parametrize("cell", CELLS)
def test_layers_in_both_directions_on_threads(cell, threads, kernels, rng):
    options = {"num_layers": 2, "bidirectional": True, "batch_first": True, "state": True}
    lengths = np.array([3, 6, 1, 4, 4, 2, 6])
    check_layer(cell, (7, 6, 5), 9, kernels, rng, lengths=lengths, **options)


@pytest.mark.parametrize("cell", CELLS)
def test_every_frozen_mix(cell, rng):
    lengths = np.array([2, 4, 1])
    check_layer(cell, (5, 3, 4), 7, "auto", rng, lengths=lengths, state=True, every_mix=True)


@pytest.mark.parametrize("cell", CELLS)
def test_samples_that_end_in_different_time_blocks(cell, kernels, rng):
    lengths = np.array([150, 1, 97, 149, 30, 64, 150, 7, 121])
    check_layer(cell, (153, 9, 3), 17, kernels, rng, lengths=lengths, bidirectional=True)


@settings(max_examples=25)
@given(
    cell=st.sampled_from(list(CELLS)),
    lengths=st.lists(st.integers(1, 8), min_size=1, max_size=40).map(np.array),
    state=st.booleans(),
)
def test_any_lengths(cell, lengths, state):
    rng, shape = np.random.default_rng(0), (8, len(lengths), 3)
    check_layer(cell, shape, 5, "auto", rng, lengths=lengths, state=state, bidirectional=True)


@pytest.mark.parametrize("cell", CELLS)
def test_nothing_is_left_over_from_the_last_call(cell, rng):
    layer, x = CELLS[cell](nn, 3, 5, bidirectional=True), normal(rng, 6, 4, 3)
    before = leaves(layer(x, lengths=np.array([2, 6, 1, 3])))
    layer(np.full_like(x, np.nan), lengths=np.array([6, 6, 6, 6]))
    after = leaves(layer(x, lengths=[2, 6, 1, 3]))
    for first, second in zip(before, after, strict=True):
        np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize(
    ("lengths", "error", "message"),
    [
        ([4, 0, 2], ValueError, "expected lengths from 1 to 4, the padded length, got 0"),
        ([4, 2, 5], ValueError, "expected lengths from 1 to 4, the padded length, got 5"),
        ([-1, 2, 2], ValueError, "got -1"),
        ([4, 2], ValueError, r"expected lengths of shape \(3,\), got \(2,\)"),
        ([4.0, 2.0, 1.0], TypeError, "expected integer lengths"),
    ],
)
def test_bad_lengths_are_refused_and_change_nothing(lengths, error, message, kernels, rng):
    layer = nn.LSTM(3, 5)
    optimizer = rt.optim.SGD(layer.parameters(), 0.1)
    trainer = rt.Trainer(layer, lambda results, _: results[0].sum(), optimizer, kernels=kernels)
    before = layer.state_dict()
    with pytest.raises(error, match=message):
        trainer.step((normal(rng, 4, 3, 3), None, np.array(lengths)))
    np.testing.assert_equal(dict(layer.state_dict()), dict(before))


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize(("batch", "hidden"), [(64, 5), (101, 5), (260, 260)])
@pytest.mark.parametrize("ragged", [False, True])
def test_batches_as_large_as_a_block(cell, batch, hidden, ragged, rng):
    rt.set_num_threads(1)
    lengths = rng.integers(1, 6, batch) if ragged else None
    check_layer(cell, (5, batch, 3), hidden, "auto", rng, lengths=lengths, bidirectional=True)


@pytest.mark.parametrize("cell", CELLS)
def test_one_sample_with_its_weights_divided(cell, threads, rng):
    check_layer(cell, (70, 1, 3), 150, "auto", rng, lengths=np.array([67]))
