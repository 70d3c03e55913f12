"""RNN, LSTM and GRU layers against PyTorch."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import trainrt as rt
from oracle import (
    PRECISIONS,
    TORCH,
    TRAINRT,
    assert_close,
    check_function,
    check_training,
    leaves,
    normal,
    to_torch,
    twin_models,
)
from recurrent_oracle import CELLS, as_hx, check_layer, random_states
from trainrt import nn
from trainrt.compiler import rules
from trainrt.graph import Mode
from trainrt.ops.recurrent import RecurrentOp


def mean_square(lib, output, _):
    return (output * output).mean()


def sgd(lib, parameters):
    return lib.optim.SGD(parameters, lr=0.5)


@pytest.mark.parametrize("cell", ["RNN", "LSTM", "GRU"])
def test_twenty_steps_match(cell, threads, kernels, rng):
    def build(lib):
        class Classifier(lib.nn.Module):
            def __init__(self):
                super().__init__()
                self.rnn = getattr(lib.nn, cell)(5, 19, batch_first=True)
                self.act = lib.nn.PReLU(19)
                self.head = lib.nn.Linear(19, 4)

            def forward(self, x):
                return self.head(self.act(self.rnn(x)[0][:, -1]))

        return Classifier()

    check_training(
        build,
        lambda lib, logits, y: lib.F.cross_entropy(logits, y),
        lambda lib, parameters: lib.optim.Adam(parameters, lr=1e-2),
        [(normal(rng, 7, 6, 5), rng.integers(0, 4, 7)) for _ in range(20)],
        kernels=kernels,
    )


@pytest.mark.parametrize("cell", CELLS)
def test_every_frozen_mix(cell, kernels, rng):
    check_layer(cell, (4, 3, 5), 7, kernels, rng, state=True, every_mix=True)


@pytest.mark.parametrize("cell", CELLS)
def test_layers_in_both_directions_on_threads(cell, threads, kernels, rng):
    options = {"num_layers": 2, "bidirectional": True, "batch_first": True}
    check_layer(cell, (7, 4, 5), 9, kernels, rng, state=True, **options)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize(
    ("shape", "hidden", "options"),
    [
        pytest.param((4, 3, 5), 7, {"bias": False, "num_layers": 3}, id="no-bias"),
        pytest.param((4, 5), 7, {"state": True, "bidirectional": True}, id="unbatched"),
        pytest.param((4, 5), 7, {"batch_first": True}, id="unbatched-batch-first"),
        pytest.param((1, 1, 1), 1, {"state": True}, id="ones"),
        pytest.param((1, 3, 8), 8, {"bidirectional": True}, id="one-step"),
        pytest.param((3, 5, 67), 131, {}, id="odd-sizes"),
        pytest.param((131, 5, 3), 17, {"bidirectional": True, "state": True}, id="time-blocks"),
        pytest.param((600, 1, 3), 5, {}, id="one-long-sample"),
        pytest.param((1027, 2, 3), 5, {"bidirectional": True, "state": True}, id="long-odd"),
        pytest.param((3, 301, 3), 5, {}, id="step-larger-than-a-block"),
        pytest.param((5, 3, 4), 17, {"scale": 200.0}, id="saturated"),
        pytest.param((5, 3, 4), 17, {"scale": 1e-6, "bias": False}, id="tiny"),
    ],
)
def test_values_and_gradients(cell, shape, hidden, options, kernels, rng):
    check_layer(cell, shape, hidden, kernels, rng, **options)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize(
    ("count", "shape", "hidden", "options"),
    [
        pytest.param(2, (3, 2, 67), 70, {"state": True, "every_mix": True}, id="one-block"),
        pytest.param(3, (90, 3, 5), 131, {"bidirectional": True}, id="time-blocks"),
        pytest.param(5, (1, 4, 130), 259, {"state": True}, id="one-step"),
        pytest.param(5, (4, 1, 3), 9, {"num_layers": 2}, id="idle-members"),
        pytest.param(2, (70, 4, 5), 67, {"lengths": np.array([9, 70, 1, 66])}, id="lengths"),
    ],
)
def test_threads_divide_the_weights(
    cell, count, shape, hidden, options, rng, monkeypatch, compilations, poisoned_arena
):
    for rule in "WORK_PER_THREAD", "WIDE_RECURRENCE", "COSTLY_TO_PACK":
        monkeypatch.setattr(rules, rule, 0)
    rt.set_num_threads(count)
    check_layer(cell, shape, hidden, "auto", rng, **options)
    layers = [n for graph in compilations for n in graph.nodes if isinstance(n.op, RecurrentOp)]
    assert {(node.mode, node.graph.threads) for node in layers} == {(Mode.LIBRARY, count)}


@pytest.mark.parametrize(("hidden", "batch", "length"), [(1024, 512, 4), (256, 256, 20)])
def test_gradient_memory_is_bounded_at_64_threads(hidden, batch, length, rng):
    def arena_bytes(count):
        rt.set_num_threads(count)
        trainer = rt.Trainer(layer, lambda out, _: out[0].sum(), sgd(TRAINRT, layer.parameters()))
        return trainer.explain(x).arena_bytes

    layer, x = nn.LSTM(hidden, hidden), normal(rng, length, batch, hidden)
    assert arena_bytes(64) < 2 * arena_bytes(1)


@settings(max_examples=20)
@given(
    cell=st.sampled_from(list(CELLS)),
    shape=st.tuples(st.integers(1, 9), st.integers(1, 9), st.integers(1, 35)),
    hidden=st.integers(1, 70),
    options=st.fixed_dictionaries(
        dict.fromkeys(["state", "bias", "batch_first", "bidirectional"], st.booleans())
    ),
)
def test_any_size(cell, shape, hidden, options, kernels):
    check_layer(cell, shape, hidden, kernels, np.random.default_rng(0), **options)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("result", ["output", "hidden", "last-step"])
def test_a_loss_on_one_result(cell, result, kernels, rng):
    def build(lib):
        class Model(lib.nn.Module):
            def __init__(self):
                super().__init__()
                self.rnn = CELLS[cell](lib.nn, 3, 5, bidirectional=result != "last-step")

            def forward(self, x):
                output, state = self.rnn(x)
                return {"output": output, "hidden": leaves(state)[0], "last-step": output[-1]}[
                    result
                ]

        return Model()

    batches = [(normal(rng, time, batch, 3), None) for time, batch in [(4, 3), (2, 6), (4, 3)]]
    check_training(build, mean_square, sgd, batches, kernels=kernels)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("frozen", ["weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"])
def test_training_with_one_parameter_frozen(cell, frozen, kernels, rng):
    check_training(
        lambda lib: CELLS[cell](lib.nn, 3, 5),
        lambda lib, results, _: mean_square(lib, results[0], None),
        sgd,
        [(normal(rng, 4, 3, 3), None) for _ in range(3)],
        frozen=[frozen],
        kernels=kernels,
    )


@pytest.mark.parametrize("cell", CELLS)
def test_a_pullback_may_be_called_again(cell, kernels, rng):
    layer, x = CELLS[cell](nn, 5, 17, num_layers=2), normal(rng, 6, 3, 5)
    output, pullback = rt.vjp(lambda x: layer(x)[0], x, kernels=kernels)
    cotangent = normal(rng, *output.shape)
    (first,) = pullback(cotangent)
    x[:], output[:] = np.nan, np.nan  # it owns what it saved
    pullback(normal(rng, *output.shape))
    assert np.abs(first).min() > 0
    np.testing.assert_array_equal(pullback(cotangent)[0], first)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("where", ["input", "state"])
def test_nan_spoils_its_own_sample_from_then_on(cell, where, kernels, rng):
    ours, *twins = twin_models(lambda lib: CELLS[cell](lib.nn, 3, 5, bidirectional=True))
    x, states = normal(rng, 4, 3, 3), random_states(rng, cell, 2, 3, 5)
    (x if where == "input" else states[0])[1, 2, 0] = np.nan
    results = rt.compile(ours, kernels=kernels)(x, as_hx(states))
    expected = [
        leaves(twin(*to_torch((x, as_hx(states)), dtype)))
        for twin, dtype in zip(twins, PRECISIONS, strict=True)
    ]
    for each in zip(leaves(results), *expected, strict=True):
        assert_close(*each)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("name", ["weight_ih_l0", "weight_hh_l0", "bias_hh_l0"])
def test_nan_in_a_weight_is_not_swallowed(cell, name, kernels, rng):
    layer = CELLS[cell](nn, 3, 5)
    weight = getattr(layer, name).numpy().copy()
    weight.flat[0] = np.nan
    getattr(layer, name).copy_(weight)
    assert np.isnan(rt.compile(layer, kernels=kernels)(normal(rng, 4, 2, 3))[0][-1]).all()


@pytest.mark.parametrize("cell", CELLS)
def test_an_empty_batch(cell, kernels):
    layer, x = CELLS[cell](nn, 3, 5), np.zeros((4, 0, 3), np.float32)
    optimizer = rt.optim.SGD(layer.parameters(), 0.1)
    trainer = rt.Trainer(layer, lambda results, _: results[0].sum(), optimizer, kernels=kernels)
    assert rt.compile(layer, kernels=kernels)(x)[0].shape == (4, 0, 5)
    loss, gradients = trainer.gradients(x, None)
    assert (loss, len(gradients)) == (0, 4)
    assert not any(gradient.any() for gradient in gradients.values())


@pytest.mark.parametrize("cell", CELLS)
def test_state_is_carried_between_steps(cell, kernels, rng):
    ours, *twins = twin_models(lambda lib: CELLS[cell](lib.nn, 3, 5, num_layers=2))
    chunks = [normal(rng, 4, 2, 3) for _ in range(4)]
    trainer = rt.Trainer(
        ours,
        lambda results, _: (mean_square(TRAINRT, results[0], None), results[1]),
        sgd(TRAINRT, ours.parameters()),
        kernels=kernels,
    )
    state = None
    for x in chunks:
        _, state = trainer.step((x, state))

    expected = []
    for twin, dtype in zip(twins, PRECISIONS, strict=True):
        optimizer, carried = sgd(TORCH, twin.parameters()), None
        for x in chunks:
            optimizer.zero_grad()
            output, carried = twin(to_torch(x, dtype), carried)
            mean_square(TORCH, output, None).backward()
            optimizer.step()
            carried = as_hx([part.detach() for part in leaves(carried)])
        expected.append([*leaves(carried), *twin.parameters()])
    for each in zip([*leaves(state), *ours.state_dict().values()], *expected, strict=True):
        assert_close(*each)


@pytest.mark.parametrize("cell", CELLS)
def test_dropout_acts_between_layers_in_training_only(cell, kernels, rng):
    # Dropping everything is the one case in which PyTorch draws the same mask.
    check_layer(cell, (4, 3, 5), 7, kernels, rng, num_layers=2, dropout=1.0)
    layer, x = CELLS[cell](nn, 5, 7, num_layers=2, dropout=0.5), normal(rng, 4, 3, 5)
    plain = CELLS[cell](nn, 5, 7, num_layers=2)
    plain.load_state_dict(layer.state_dict())
    run, run_plain = (rt.compile(each, kernels=kernels) for each in (layer, plain))
    (first, state), (second, _), (undropped, undropped_state) = run(x), run(x), run_plain(x)
    assert not np.array_equal(first, second)
    np.testing.assert_array_equal(leaves(state)[0][0], leaves(undropped_state)[0][0])
    np.testing.assert_array_equal(leaves(state)[0][1], first[-1])
    layer.eval()
    np.testing.assert_array_equal(run(x)[0], undropped)


def test_dropout_between_layers_keeps_the_mean_and_backward_uses_its_mask(kernels):
    layer = nn.RNN(8, 8, num_layers=2, nonlinearity="relu", bias=False, dropout=0.25)
    layer.load_state_dict({name: np.eye(8) * ("_ih" in name) for name in layer.state_dict()})
    x = np.ones((20, 25, 8), np.float32)
    output, pullback = rt.vjp(lambda x: layer(x)[0], x, kernels=kernels)
    np.testing.assert_allclose(np.unique(output), [0, 4 / 3], rtol=1e-6)
    assert abs(output.mean() - 1) < 0.04  # over four standard deviations
    np.testing.assert_array_equal(pullback(x)[0], output)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RNNCell", {}),
        ("RNNCell", {"nonlinearity": "relu", "bias": False}),
        ("LSTMCell", {}),
        ("GRUCell", {}),
    ],
)
@pytest.mark.parametrize("batch", [(3,), ()], ids=["batched", "unbatched"])
def test_single_step_cells(name, options, batch, kernels, rng):
    def build(lib):
        class Unrolled(lib.nn.Module):
            def __init__(self):
                super().__init__()
                self.cell = getattr(lib.nn, name)(5, 7, **options)

            def forward(self, x):
                state = None
                for time in range(3):
                    state = self.cell(x[time], state)
                return sum(leaves(state))

        return Unrolled()

    batches = [(normal(rng, 3, *batch, 5), None) for _ in range(3)]
    check_training(build, mean_square, sgd, batches, kernels=kernels)


@pytest.mark.parametrize("nonlinearity", ["tanh", "relu"])
@pytest.mark.parametrize("reverse", [False, True])
def test_functional_form(nonlinearity, reverse, kernels, rng):
    def by_hand(lib, x, hidden, weight_ih, weight_hh, bias):
        outputs = {}
        for time in sorted(range(x.shape[1]), reverse=reverse):
            total = x[:, time] @ weight_ih.T + hidden @ weight_hh.T + bias
            hidden = outputs[time] = getattr(torch, nonlinearity)(total)
        return torch.stack([outputs[time] for time in sorted(outputs)], 1), hidden

    def ours(lib, x, hidden, weight_ih, weight_hh, bias):
        options = {"nonlinearity": nonlinearity, "batch_first": True, "reverse": reverse}
        return lib.F.rnn(x, hidden, weight_ih, weight_hh, None, bias, **options)

    arrays = [0.5 * normal(rng, *shape) for shape in [(3, 4, 5), (3, 7), (7, 5), (7, 7), (7,)]]
    check_function(ours, *arrays, kernels=kernels, reference=by_hand)


def test_functional_form_keeps_a_states_layer_axis(rng):
    x, state, weight = normal(rng, 4, 3, 5), normal(rng, 2, 3, 5), normal(rng, 5, 5)
    layered, flat = (nn.functional.rnn(x, hx, weight, weight)[1] for hx in (state[:1], state[0]))
    np.testing.assert_array_equal(layered, flat[None], strict=True)
    with pytest.raises(ValueError, match=r"state of shape .* got \(2, 3, 5\)"):
        nn.functional.rnn(x, state, weight, weight)


@pytest.mark.parametrize(
    ("cell", "arguments", "error", "message"),
    [
        ("tanh", [(4, 2, 6)], ValueError, r"expected an input of shape \(4, 2, 3\)"),
        ("tanh", [(3,)], ValueError, r"expected an input \[time, batch, features\]"),
        ("gru", [(0, 2, 3)], ValueError, "at least one time step"),
        ("gru", [(4, 2, 3), (1, 3, 5)], ValueError, r"expected a state of shape \(1, 2, 5\)"),
        ("lstm", [(4, 2, 3), (1, 2, 5)], TypeError, r"a pair \(h, c\)"),
    ],
)
def test_bad_input_is_refused(cell, arguments, error, message):
    with pytest.raises(error, match=message):
        CELLS[cell](nn, 3, 5)(*map(np.zeros, arguments))
