"""Symbolic extents and views, and one trace that serves many shapes."""

import math
import operator

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import trainrt as rt
from guard_helpers import TraceCounter
from oracle import normal
from trainrt import nn, optim
from trainrt.frontend import compiled
from trainrt.graph import Cut, ShapeEnv, View, exact_quotient
from trainrt.graph.view import dense_strides
from trainrt.nn import functional as F

OPERATORS = [operator.add, operator.sub, operator.mul, operator.floordiv]
expressions = st.recursive(
    st.sampled_from("abc") | st.integers(-3, 4),
    lambda inner: st.tuples(st.sampled_from(OPERATORS), inner, inner),
    max_leaves=6,
)
points = st.tuples(*[st.integers(2, 6)] * 3)


def evaluate(expression, values):
    if isinstance(expression, tuple):
        function, left, right = expression
        left, right = evaluate(left, values), evaluate(right, values)
        assume(function is not operator.floordiv or right != 0)
        return function(left, right)
    return values["abc".index(expression)] if isinstance(expression, str) else expression


def environment(hints):
    env = ShapeEnv()
    return env, [env.new_symbol(hint) for hint in hints]


@given(expressions, points)
def test_an_extent_has_the_value_of_its_formula(expression, point):
    env, symbols = environment(point)
    expected = evaluate(expression, point)
    assert env.hints[evaluate(expression, symbols)] == expected


@given(expressions, expressions, expressions)
def test_equal_polynomials_are_equal_objects(first, second, third):
    symbols = environment((2, 3, 5))[1]
    a, b, c = (evaluate(expression, symbols) for expression in (first, second, third))
    assert a * (b + c) == c * a + b * a
    assert a - a == 0
    assert b == 0 or exact_quotient(a * b, b) == a


@given(
    st.lists(st.tuples(st.booleans(), expressions, expressions), min_size=1, max_size=3),
    points,
    st.lists(points, min_size=8, max_size=8),
)
def test_answers_hold_for_all_sizes_that_the_guards_admit(questions, hints, others):
    def answers(point):
        return [
            (operator.eq if equality else operator.ge)(evaluate(a, point), evaluate(b, point))
            for equality, a, b in questions
        ]

    expected = answers(hints)
    env, symbols = environment(hints)
    assert expected == [
        (env.equal if equality else env.at_least)(evaluate(a, symbols), evaluate(b, symbols))
        for equality, a, b in questions
    ]
    assert env.admits(hints)
    for point in filter(env.admits, others):
        assert answers(point) == expected
        assert env.sizes(point).of(env.resolve_shape(symbols)) == point


@given(points, st.permutations(range(3)), st.integers(0, 2), st.integers(1, 2), st.integers(0, 1))
def test_views_address_the_elements_that_numpy_does(sizes, order, axis, step, merged):
    env, shape = environment(sizes)
    memory = np.arange(math.prod(sizes))

    def elements(view):
        strides = [stride * memory.itemsize for stride in env.hints.of(view.strides)]
        start = memory[env.hints[view.offset] :]
        return np.lib.stride_tricks.as_strided(start, env.hints.of(view.shape), strides)

    view = View(0, "int64", 0, tuple(shape), dense_strides(tuple(shape))).permuted(order)
    view = view.cut((Cut(axis, 1, (view.shape[axis] + step - 2) // step, step),))
    expected = memory.reshape(sizes).transpose(order)[(slice(None),) * axis + np.s_[1::step,]]
    np.testing.assert_array_equal(elements(view), expected)
    a, b, c = view.shape
    if reshaped := view.reshaped((a * b, c) if merged else (a, 1, b * c)):
        np.testing.assert_array_equal(elements(reshaped).ravel(), expected.ravel())


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.traces = nn.RNN(3, 4, batch_first=True), TraceCounter()

    def forward(self, x):
        self.traces()
        rows, length, _ = x.shape
        return self.rnn(x)[0].reshape(rows * length, -1).sum(0) / (rows * length)


@pytest.mark.counts_traces
def test_one_trace_serves_many_shapes(rng, compilations):
    rt.set_num_threads(1)
    model = Pooled()
    trainer = rt.Trainer(model, lambda out, _: out.sum(), optim.SGD(model.parameters(), lr=0.0))
    batches = [normal(rng, *shape, 3) for shape in [(3, 3), (2, 9), (7, 4), (5, 5), (11, 2)]]
    losses = [trainer.step(x) for x in batches]
    assert len(model.traces) == 2  # the second checks the first
    assert len(compilations) == 1
    expected = [model.rnn(x)[0].mean((0, 1)).sum() for x in batches]
    np.testing.assert_allclose(losses, expected, atol=1e-5)


@pytest.mark.parametrize("sizes", [lambda x: x.shape, lambda x: (x.shape[0], -1)])
def test_reshaping_one_input_like_another_stays_symbolic(sizes, rng, compilations):
    masked = rt.compile(lambda x, mask: (x * mask.reshape(sizes(x))).flatten())
    for shape in (2, 8), (3, 5), (4, 4):
        x = rng.standard_normal(shape, np.float32)
        np.testing.assert_array_equal(masked(x, x), (x * x).ravel())
    assert len(compilations) == 1
    np.testing.assert_array_equal(masked(x, x.reshape(2, 8)), (x * x).ravel())


def test_range_specialises_on_its_axis_alone(rng, compilations):
    rt.set_num_threads(1)
    run = rt.compile(lambda x: sum(x[:, t] * t for t in range(x.shape[1])))
    for shape, count in [((4, 3), 1), ((6, 3), 1), ((4, 5), 2), ((9, 3), 2), ((2, 5), 2)]:
        x = normal(rng, *shape)
        np.testing.assert_allclose(run(x), x @ np.arange(shape[1]), atol=1e-5)
        assert len(compilations) == count


@pytest.mark.parametrize(
    "formula",
    [
        lambda n: 1 if n > 4 else -1,
        lambda n: n % 3,
        lambda n: (n + 1) // 2 - n * n,
        lambda n: 1 / math.sqrt(n),
        lambda n: n**-0.5 + 2 / n,
        lambda n: abs(4 - n) + divmod(n, 4)[1],
        lambda n: min(n, 5) + max(n, 3),
        lambda n: math.ceil(n / 2),
        lambda n: {2: 7}.get(n, 0),
        lambda n: len([0] * n) + len(f"{n}"),
        lambda n: np.arange(n).sum(),
    ],
)
def test_python_on_a_size(formula):
    run = rt.compile(lambda x: x.sum() * formula(x.shape[0]))
    for n in 2, 7, 1, 4, 12, 5, 2:
        assert run(np.ones(n)) == pytest.approx(n * formula(n))


def test_caches_are_bounded(monkeypatch):
    monkeypatch.setattr(compiled, "NODES_KEPT", 0)
    function = compiled.Compiled(
        lambda trace, x: trace.add_output((x * len(x[0])).value) or trace.end_forward(), []
    )
    for shape in [(rows, 2) for rows in range(2, 100)] + [(2, n) for n in range(2, 50)]:
        _, program, inputs = function.prepare(np.ones(shape, np.float32))
        assert program.run(inputs)[0][0, 0] == shape[1]
        assert len(function._ready) <= compiled.PROGRAMS_KEPT
        assert len(function._variants) <= compiled.VARIANTS_KEPT
        assert all(
            len(v.executable._programs) <= compiled.PROGRAMS_KEPT for v in function._variants
        )


@pytest.mark.parametrize(
    "call",
    [
        lambda: rt.zeros(2**62),
        lambda: rt.ones(2**40, 2**40),
        lambda: rt.ones(10**30),
        lambda: rt.zeros(0, 2**62, 2**62),
        lambda: rt.arange(2**61),
        lambda: rt.eye(2**31),
        lambda: rt.randn(-1),
        lambda: rt.compile(lambda x: x.expand(2**50, 3).sum())(np.ones(3)),
        lambda: rt.compile(lambda x: x.repeat(2**35, 2**35))(np.ones(3)),
        lambda: rt.compile(lambda x: x.reshape([1] * 100))(np.ones(1)),
        lambda: rt.compile(lambda x: x[2**70])(np.ones(3)),
        lambda: F.relu(np.ones([1] * 20)),
        lambda: F.relu(np.broadcast_to(np.float32(1), (2**30, 2**30))),
        lambda: nn.Linear(2**31, 2**31),
        lambda: nn.Embedding(2**45, 2**10),
        lambda: rt.set_num_threads(10**6),
        lambda: rt.set_num_threads(0),
    ],
)
def test_absurd_sizes_are_refused(call):
    with pytest.raises((MemoryError, ValueError, IndexError)):
        call()


def test_a_slice_with_a_huge_step(rng):
    x = normal(rng, 3, 4)
    for step in 2**62, 2**70:
        np.testing.assert_array_equal(rt.compile(lambda x, n: x[::n] + 0)(x, step), x[:1])
