"""Random functions, distributions and initialisers."""

import numpy as np
import pytest
import torch

import trainrt as rt
from cases import as_function, check, run
from oracle import TORCH, normal
from trainrt import nn
from trainrt.distributions import Categorical, Normal, kl_divergence

COUNT = 20_000
_rng = np.random.default_rng(0)
ARRAYS = {
    "x": normal(_rng, 7, 4),
    "y": normal(_rng, 7, 4),
    "p": _rng.uniform(0.2, 2, 4).astype(np.float32),
    "k": _rng.integers(0, 4, (2, 7)),
}
D = "D = rt.distributions; "


def assert_same_distribution(ours, theirs):
    """Kolmogorov and Smirnov's test, at a level of one in a million."""
    ours, theirs = np.sort(ours, None), np.sort(np.asarray(theirs), None)
    points = np.concatenate([ours, theirs])
    first, second = (np.searchsorted(x, points, "right") / len(x) for x in (ours, theirs))
    assert np.abs(first - second).max() < 2.7 * np.sqrt(1 / len(ours) + 1 / len(theirs))


DRAWS = [
    "rt.rand(N)",
    "rt.randn(size=(N,))",
    "rt.randn(N) * rt.randn(N)",
    "z = rt.rand(N); z[1:] - z[:-1]",
    "rt.randint(-3, 4, (N,))",
    "rt.randint(5, size=(N,))",
    "rt.randint(2**61, (N,))",
    "rt.normal(2.0, 3.0, (N,))",
    "rt.bernoulli(rt.full((N,), 0.3))",
    "rt.empty(N).uniform_(-1, 2) + rt.empty(N).normal_(1, 2) + rt.empty(N).bernoulli_(0.2)",
    "z = rt.randperm(N); z - rt.arange(N)",
    "rt.multinomial(rt.tensor([1.0, 0, 3, 2, 0]), N, True)",
    "z = rt.tensor([1.0, 0, 3, 6]).expand(N, 4).multinomial(2); z[:, 0] * 4 + z[:, 1]",
    D + "D.Normal(1.0, 2.0).sample((N,))",
    D + "D.Categorical(logits=rt.tensor([[0, -inf, 1], [2, 0, 0]])).sample((N,))[:, 0]",
]


@pytest.mark.parametrize("source", DRAWS)
def test_draws_as_pytorch_does(source):
    source = source.replace("N,", f"{COUNT},").replace("N)", f"{COUNT})")
    ours, theirs = run(source, {}), as_function(source, [])(TORCH).numpy()
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert_same_distribution(ours, theirs)


def test_a_seed_gives_the_same_numbers_at_any_thread_count(threads):
    def draw(x):
        noise = rt.randn_like(x) + nn.functional.dropout(x) + rt.randint(9, x.shape)
        return (
            noise,
            Categorical(logits=x).sample(),
            rt.randperm(x.shape[0]),
            x.exp().multinomial(2),
        )

    compiled = rt.compile(draw)
    first, second = compiled(ARRAYS["x"]), compiled(ARRAYS["x"])
    rt.set_num_threads(1)
    rt.manual_seed(0)
    np.testing.assert_equal([compiled(ARRAYS["x"]), compiled(ARRAYS["x"])], [first, second])
    assert (first[0] != second[0]).all()


@pytest.mark.parametrize(
    "source",
    [
        "d = D.Normal(x, p); d.log_prob(y), d.entropy(), d.mean, d.stddev, d.variance",
        "D.kl_divergence(D.Normal(x, p), D.Normal(y, 2.0))",
        "d = D.Categorical(logits=x); d.log_prob(k), d.log_prob(k[0]), d.entropy()",
        "d = D.Categorical(logits=x); d.probs, d.mode",
        "d = D.Categorical(p); d.log_prob(k.float()), d.entropy(), d.logits",
        "D.kl_divergence(D.Categorical(logits=x), D.Categorical(p))",
    ],
)
def test_distribution(source, threads):
    check(D + source, ARRAYS)


def test_a_class_that_is_ruled_out_adds_nothing_to_the_entropy_or_its_gradient():
    entropy = rt.value_and_grad(lambda logits: Categorical(logits=logits).entropy())
    (value, gradient), (masked_value, masked_gradient) = (
        entropy(np.array(logits)) for logits in ([0.5, 2], [0.5, 2, -np.inf])
    )
    assert masked_value == pytest.approx(value)
    np.testing.assert_allclose(masked_gradient, [*gradient, 0], rtol=1e-6)


def test_only_rsample_passes_gradients():
    ones = np.ones(5, np.float32)
    draw, pullback = rt.vjp(lambda loc, scale: Normal(loc, scale).rsample(), ones, 2 * ones)
    np.testing.assert_allclose(pullback(ones), [ones, (draw - 1) / 2], atol=1e-6)
    _, pullback = rt.vjp(lambda loc: Normal(loc, 1.0).sample() + loc, ones)
    np.testing.assert_array_equal(pullback(ones)[0], ones)


def test_distributions_take_arrays_outside_a_trace():
    policy = Categorical([[0.0, 1.0], [3.0, 0.0]])
    assert policy.sample().tolist() == policy.mode.tolist() == [1, 0]
    assert policy.sample((3, 4)).shape == (3, 4, 2)
    assert kl_divergence(policy, Categorical([0.0, 1.0])).tolist() == [0, np.inf]
    assert Normal(0, 1).log_prob(0.0) == pytest.approx(-0.9189385)
    assert Normal(np.zeros(3), 1).entropy() == pytest.approx([1.4189385] * 3)


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("D.Normal(x, y).mean", ValueError, "positive scale"),
        ("D.Categorical(x).probs", ValueError, "non-negative probs"),
        ("D.Categorical(logits=x - inf).probs", ValueError, "a finite one"),
        ("D.Categorical(p).log_prob(k + 1)", IndexError, "4 is out of range"),
        ("D.Categorical(p).log_prob(k / 2)", ValueError, "whole numbers"),
        ("D.kl_divergence(D.Normal(x, p), D.Categorical(p))", TypeError, "two Normal"),
        ("rt.multinomial(x, 1)", ValueError, "softmax"),
        ("rt.multinomial(p, 5)", ValueError, "cannot draw 5"),
        ("rt.bernoulli(x)", ValueError, "between 0 and 1"),
        ("rt.normal(x, y)", ValueError, "non-negative std"),
        ("rt.rand_like(k)", TypeError, "randint"),
    ],
)
def test_refuses(source, error, message):
    with pytest.raises(error, match=message):
        run(D + source, ARRAYS)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("uniform_", (-2, 3)),
        ("normal_", (1, 2)),
        ("trunc_normal_", (0, 0.02)),
        ("trunc_normal_", (1, 2, -1, 1.5)),
        ("trunc_normal_", (0, 1, -5, -2)),
        ("trunc_normal_", (0, 1, 2, 2.1)),
        ("xavier_uniform_", (2,)),
        ("xavier_normal_", ()),
        ("kaiming_uniform_", (0.5,)),
        ("kaiming_normal_", (0, "fan_out", "tanh")),
        ("orthogonal_", (3,)),
        ("sparse_", (0.3, 2)),
    ],
)
def test_random_initialiser(name, arguments):
    shape = (200, 90) if name == "sparse_" else (200, 30, 3)
    weight = nn.Parameter(np.zeros(shape))
    assert getattr(nn.init, name)(weight.data, *arguments) is weight
    theirs = getattr(torch.nn.init, name)(torch.empty(shape), *arguments)
    assert_same_distribution(weight.numpy(), theirs)


@pytest.mark.parametrize(
    ("name", "shape", "arguments"),
    [
        ("constant_", (2,), (0.5,)),
        ("zeros_", (), ()),
        ("ones_", (2, 1), ()),
        ("eye_", (2, 3), ()),
        ("dirac_", (6, 2, 3, 4), (2,)),
    ],
)
def test_fixed_initialiser(name, shape, arguments):
    ours = getattr(nn.init, name)(nn.Buffer(np.full(shape, 7.0)), *arguments)
    theirs = getattr(torch.nn.init, name)(torch.empty(shape), *arguments)
    np.testing.assert_array_equal(ours.numpy(), theirs)


@pytest.mark.parametrize("shape", [(3, 8), (8, 3)])
def test_orthogonal(shape):
    weight = nn.init.orthogonal_(nn.Parameter(np.zeros(shape)), gain=2).numpy()
    np.testing.assert_allclose(np.linalg.svd(weight, compute_uv=False), 2, rtol=1e-6)


@pytest.mark.parametrize("name", ["conv2d", "sigmoid", "tanh", "relu", "leaky_relu", "selu"])
def test_gain(name):
    assert nn.init.calculate_gain(name) == pytest.approx(torch.nn.init.calculate_gain(name))


def test_initialisers_refuse_what_they_could_not_change():
    layer = nn.Linear(4, 4)
    with pytest.raises(TypeError, match=r"weight\[rows\] = values"):
        nn.init.ones_(layer.bias[[0, 2]])
    with pytest.raises(ValueError, match="at least 2 axes"):
        nn.init.xavier_uniform_(layer.bias)
    with pytest.raises(RuntimeError, match="__init__"):
        rt.compile(lambda: nn.init.normal_(layer.weight))()


@pytest.mark.parametrize("class_count", [1, 2, 5, 8, 9])
def test_multinomial_binary_search(class_count, rng, threads):
    weights = rng.random((3, class_count)) + 0.1
    weights[1, 1::2] = weights[2, :-1] = 0
    draws = rt.multinomial(weights, 20_000, replacement=True)
    frequencies = np.array([np.bincount(row, minlength=class_count) for row in draws]) / 20_000
    np.testing.assert_allclose(frequencies, weights / weights.sum(1, keepdims=True), atol=0.015)
    assert not frequencies[weights == 0].any()
