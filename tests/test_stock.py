"""oneDNN's own primitives: that they are the ones that run, and the traps in wrapping them."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import trainrt as rt
from oracle import check_function, normal
from recurrent_oracle import check_layer
from trainrt import nn, optim
from trainrt.nn import functional as F

ELTWISE = ["relu", "sigmoid", "tanh", "exp", "sqrt", "abs"]
UNUSUAL = [np.nan, np.inf, -np.inf, 0, 100, -100, 88.5, 1e-20, -1e-20, 1]


def check(function, *arrays):
    check_function(function, *arrays, kernels="onednn")


def implementations(function, x):
    """The kernels, forward and backward, of a function that follows something that trains."""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.x = nn.Parameter(x)

        def forward(self, _):
            return function(self.x)

    model = Model()
    optimizer = optim.SGD(model.parameters(), 0.1)
    trainer = rt.Trainer(model, lambda y, _: y.sum(), optimizer, kernels="onednn")
    found = trainer.explain(x).ops[0].implementation
    assert "ref" not in found
    return found


@pytest.mark.parametrize("name", ELTWISE)
def test_eltwise(name, threads, rng):
    x = normal(rng, 7, 37)
    check(lambda lib, x: getattr(lib.rt, name)(x), np.abs(x) if name == "sqrt" else x)
    found = implementations(getattr(rt, name), x)
    assert "onednn_eltwise:jit" in found
    assert "onednn_eltwise_backward:jit" in found


@pytest.mark.parametrize("name", ELTWISE)
def test_eltwise_outside_the_primitives_contract(name):
    for value in UNUSUAL:  # one at a time, so that a large result does not hide a small one's error
        check(lambda lib, x: getattr(lib.rt, name)(x), np.full(3, value, np.float32))


def test_nan_is_found_in_any_block_of_a_large_tensor(threads):
    x = np.ones(100_003, np.float32)
    relu = rt.compile(rt.relu, kernels="onednn")
    for position in 0, 50_000, 100_002:
        spoilt = x.copy()
        spoilt[position] = np.nan
        np.testing.assert_array_equal(relu(spoilt), spoilt)


def test_logarithms_avoid_the_primitives_bias(rng):
    check(lambda lib, x: lib.rt.log(x), rng.uniform(0.6, 1.6, 100).astype(np.float32))
    check(lambda lib, x: lib.F.log_softmax(x, 1), 0.1 * normal(rng, 100, 2))


def test_an_rnn_without_an_initial_state_has_the_right_hidden_weight_gradient(rng):
    check_layer("tanh", (4, 3, 5), 7, "onednn", rng, state=False)


def test_relu_stops_an_infinite_gradient(rng):
    check(lambda lib, x: lib.rt.sqrt(lib.rt.relu(x)), normal(rng, 40))


@pytest.mark.parametrize(
    "other", [(3, 5, 7), (7,), (5, 1), (3, 1, 1), (3, 5, 1), (5, 7), ()], ids=str
)
def test_binary(other, threads, rng):
    def arithmetic(lib, a, b):
        return a + b, a - b, a * b, a / b, b + a, b - a, b * a

    a, b = normal(rng, 3, 5, 7), np.asarray(2 + np.abs(normal(rng, *other)), np.float32)
    check(arithmetic, a, b)
    assert "onednn_binary:jit" in implementations(lambda x: x * b, a)


def test_broadcasting_without_jit_code_stays_on_our_kernel(rng):
    a, b = normal(rng, 3, 5, 7), normal(rng, 3, 1, 7)
    check(lambda lib, a, b: a * b, a, b)
    assert "onednn_binary" not in implementations(lambda x: x * b, a)


@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax(name, axis, threads, rng):
    x = 5 * normal(rng, 6, 3, 37)
    check(lambda lib, x: getattr(lib.F, name)(x, axis), x)
    found = implementations(lambda x: getattr(F, name)(x, axis), x)
    assert "onednn_softmax:jit" in found
    assert "softmax_backward:" in found


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_of_unusual_rows(name, rng):
    x = normal(rng, 5, 19)
    x[0, 3], x[1, 18], x[2, :9], x[3] = np.nan, np.inf, -np.inf, -np.inf
    check(lambda lib, x: getattr(lib.F, name)(x, 1), x)


def test_cross_entropy_goes_through_log_softmax(threads, rng):
    x, labels = 3 * normal(rng, 6, 11), np.array([0, 10, -100, 3, 3, 7])
    check(lambda lib, x, y: lib.F.cross_entropy(x, y), x, labels)
    assert "softmax_backward:" in implementations(lambda x: F.cross_entropy(x, labels), x)


@pytest.mark.parametrize("label", [-1, 4])
def test_cross_entropy_refuses_a_label_out_of_range(label):
    loss = rt.compile(F.cross_entropy, kernels="onednn")
    with pytest.raises(IndexError, match=f"label {label} is out of range: expected 0 to 3"):
        loss(np.zeros((2, 4)), np.array([0, label]))


@pytest.mark.parametrize("axes", [(2,), (1, 2), (0, 1, 2), (0,), (1,)], ids=str)
@pytest.mark.parametrize("name", ["sum", "amax", "amin"])
def test_reduction(name, axes, rng):
    x = normal(rng, 4, 3, 37)
    check(lambda lib, x: getattr(x, name)(axes), x)
    found = implementations(lambda x: getattr(x, name)(axes), x)
    assert ("onednn_reduction:jit" in found) == (2 in axes)


@pytest.mark.parametrize("name", ["sum", "amax", "amin"])
def test_reduction_of_unusual_rows(name, threads, rng):
    x = normal(rng, 6, 19)
    x[0, 0], x[1, 18], x[2], x[3], x[4, 5] = np.nan, np.nan, -np.inf, np.inf, np.inf
    reduce = rt.compile(lambda x: getattr(x, name)(1), kernels="onednn")
    np.testing.assert_allclose(reduce(x), getattr(np, name)(x, 1), rtol=1e-5)


def test_a_long_sum_is_accurate(rng):
    check(lambda lib, x: x.sum(), 1 + np.abs(normal(rng, 1_000_000)))


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (3, 1), (1, 1)], ids=str)
def test_empty_and_single_elements(shape, rng):
    def chain(lib, x):
        return lib.F.softmax(lib.rt.tanh(x) * x, 1), x.sum(1), x.sum()

    check(chain, normal(rng, *shape))


def test_softmax_on_avx2_where_backward_has_no_jit_code():
    environment = {**os.environ, "ONEDNN_MAX_CPU_ISA": "AVX2"}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "softmax and not avx2"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout


VERBOSE_SCRIPT = """
import numpy as np
import trainrt as rt
from trainrt import nn, optim
from trainrt.nn import functional as F

class Model(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.before, self.rnn, self.after = nn.Linear(3, 4), cell(4, 5), nn.Linear(5, 3)

    def forward(self, x):
        return self.after(self.rnn(self.before(x))[0])

x = np.ones((6, 2, 3))
for cell in nn.RNN, nn.LSTM, nn.GRU:
    model = Model(cell)
    trainer = rt.Trainer(model, F.mse_loss, optim.SGD(model.parameters(), 0.1), kernels="onednn")
    for before, rnn in (False, False), (False, True), (True, False), (True, True):
        model.before.requires_grad_(before)
        model.rnn.requires_grad_(rnn)
        print("step", cell.__name__, before or rnn, flush=True)
        trainer.step(x, x)
"""


def test_onednn_verbose_shows_each_configuration():
    environment = {**os.environ, "ONEDNN_VERBOSE": "profile_exec"}
    log = subprocess.check_output(
        [sys.executable, "-c", VERBOSE_SCRIPT], env=environment, text=True
    )
    algorithms = {"RNN": "vanilla_rnn", "LSTM": "vanilla_lstm", "GRU": "lbr_gru"}
    steps = log.split("step ")[1:]
    assert len(steps) == 12
    for step in steps:
        cell, trains = step.split()[:2]
        calls = [line for line in step.splitlines() if ",exec,cpu,rnn," in line]
        kinds = [call.split(",rnn,")[1].split(",")[1] for call in calls]
        assert kinds == (
            ["forward_training", "backward"] if trains == "True" else ["forward_inference"]
        )
        assert all(f"alg:{algorithms[cell]}" in call for call in calls)


def test_the_forward_and_backward_example(capsys):
    example = Path(__file__).parents[1] / "examples" / "vanilla_rnn_fwd_bwd.py"
    runpy.run_path(str(example), run_name="__main__")
    printed = capsys.readouterr().out
    assert printed.count("relative error") == 6
    assert "All gradients match" in printed
