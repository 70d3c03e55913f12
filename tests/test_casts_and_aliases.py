"""Which results alias their input, the ranges of narrow types, and gradients at bounds."""

import itertools
import math

import numpy as np
import pandas as pd
import pytest
import torch

import trainrt as rt
from oracle import check_function, normal
from trainrt.frontend.arrays import as_array

DTYPES = ["int8", "uint8", "int16", "int32", "int64", "float16", "float32", "float64"]


def evaluate(expression, module, **names):
    """Names such as `int8` are the module's dtypes."""
    dtypes = {name: getattr(torch if module is torch else np, name) for name in DTYPES}
    return eval(expression, {"rt": module, "F": module.nn.functional, **dtypes, **names})


@pytest.mark.parametrize("base", ["x + 0", "x.mT + 0", "x.mT.clone()", "F.gelu(x.mT)", "x.long()"])
@pytest.mark.parametrize(
    "derived",
    [
        "h.int()",
        "h.int().long()",
        "h.double()",
        "h.double().to(h)",
        "h.to(h.dtype)",
        "h.to(copy=True)",
        "h.type_as(h.double())",
        "h.contiguous()",
        "h.flatten()",
        "h.reshape(-1, 2)",
        "h.clone()",
        "+h",
        "h[rt.tensor(1)]",
        "h[:, rt.tensor(-1)][0]",
        "h[[1]]",
        "h.sort(0).values",
    ],
)
def test_write_reaches_the_base_only_through_an_alias(base, derived, rng):
    def write_to_derived(module, x):
        h = evaluate(base, module, x=x)
        result = evaluate(derived, module, h=h)
        result += 1
        h *= 2
        return h, result

    x = normal(rng, 2, 3, 4) * 9
    actual = rt.compile(lambda x: write_to_derived(rt, x))(x)
    for trainrt_version, torch_version in zip(
        actual, write_to_derived(torch, torch.tensor(x)), strict=True
    ):
        np.testing.assert_allclose(trainrt_version, torch_version, atol=1e-5)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize(
    "expression",
    [
        "rt.nn.GRU(4, 4, batch_first=batch_first)",
        "rt.nn.LSTM(4, 4, bidirectional=True, batch_first=batch_first)",
        "rt.nn.MultiheadAttention(4, 2, batch_first=batch_first)",
    ],
)
def test_layer_output_is_contiguous_where_pytorchs_is(expression, batch_first, rng):
    def is_contiguous(layer, x):
        output = layer(*[x] * (3 if "Attention" in expression else 1))[0]
        return output.contiguous() is output

    trainrt_version, torch_version = (
        evaluate(expression, each, batch_first=batch_first) for each in (rt, torch)
    )
    x = normal(rng, 2, 3, 4)
    assert rt.compile(lambda x: is_contiguous(trainrt_version, x))(x) == is_contiguous(
        torch_version, torch.tensor(x)
    )


def test_detached_tensor_keeps_the_gradient_of_a_write(rng):
    def write_both(lib, x, y):
        base = x * 1
        detached = base.detach()
        detached.copy_(y)
        base += 1
        return base, detached

    check_function(write_both, normal(rng, 3), normal(rng, 3))


def test_view_at_a_traced_index_has_gradients(rng):
    def write_row(lib, x, y, index):
        h = x * 1
        row = h[index]
        h += 1
        row += y
        return h, row

    check_function(write_row, normal(rng, 3, 4), normal(rng, 4), np.array(1))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32"])
@pytest.mark.parametrize(
    "expression",
    [
        "n",
        "n * 101 + 100",
        "-n.abs()",
        "n.square() // 3",
        "n**3 % 7",
        "n + x",
        "n + x[0]",
        "n + x.to(int16)",
        "n.long() * 101",
        "n.sum(0, keepdim=True) * 101",
        "n.cumsum(0) * 101",
        "n.amax(0, keepdim=True) * 101",
        "n.argsort(stable=True) * 101",
        "rt.cat([n[[1, 0]], n.flip(0)]) * 101",
        "x.gather(0, (n % 2).long()) * 101",
        "rt.where(x > 0, n, 1) * 101",
        "n * n.shape[0]",
        "n.add_(x)",
        "(x + 0).copy_(n) * 101",
        "(rt.ones_like(n) * 101).square()",
        "x.to(n.dtype)",
        "n / 2",
    ],
)
def test_narrow_integers_wrap(dtype, expression):
    def compute(module, x):
        return evaluate(expression, module, x=x, n=x.to(evaluate(dtype, module)))

    x = np.array([5, -3, 127, 128, 300, -40000, 2**31 - 1, 2**31, 2**40 + 9])
    expected = compute(torch, torch.tensor(x))
    np.testing.assert_array_equal(rt.compile(lambda x: compute(rt, x))(x), expected)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_cast_to_a_narrow_float_rounds(dtype, rng):
    pytest.importorskip("ml_dtypes")
    ties = (np.arange(2048, 2080) + 0.0) / 2048
    extremes = [0, 2**-25, 3 * 2**-25, 65519, 65520, -1e30, math.inf, math.nan]
    x = np.float32([*ties, *extremes, *normal(rng, 500) * 10 ** rng.uniform(-9, 5, 500)])
    output, pullback = rt.vjp(lambda x: x.to(dtype), x)
    assert output.dtype == np.float32
    np.testing.assert_array_equal(output, torch.tensor(x).to(getattr(torch, dtype)).float())
    np.testing.assert_array_equal(pullback(np.ones_like(x))[0], 1)


@pytest.mark.parametrize(
    "expression",
    [
        "rt.tensor([2.0**40 + 1, -2.5], dtype=int64)",
        "rt.as_tensor([2.0**40 + 1], dtype=int64)",
        "rt.full((2,), 2.0**40 + 1, dtype=int64)",
        "rt.full_like(x, 2.0**40 + 1)",
        "rt.masked_fill(x, x > 0, 2.0**40 + 1)",
        "rt.scatter(x, 0, x[:1], 2.0**30 + 1)",
        "rt.index_fill(x, 0, x[:1], 2.0**30 + 1)",
        "F.pad(x, (1, 0), value=2.0**40 + 1)",
        "rt.arange(2.0**40, 2.0**40 + 7, 3, dtype=int64)",
        "rt.arange(0.5, 7.2, 1.5, dtype=int64)",
        "rt.arange(3.7, dtype=int64)",
        "rt.linspace(2**40 + 1, 2**40 + 9, 4, dtype=int64)",
        "rt.linspace(-2.5, 7.9, 5, dtype=int64)",
        "rt.linspace(3, 9, 1, dtype=int64)",
    ],
)
def test_python_floats_reach_int64_exactly(expression):
    x = np.array([0, 1])
    expected = evaluate(expression, torch, x=torch.tensor(x)).tolist()
    assert evaluate(expression, rt, x=x).tolist() == expected
    assert rt.compile(lambda x: evaluate(expression, rt, x=x))(x).tolist() == expected


def test_float64_that_float32_would_round_is_not_cast_to_an_integer():
    halve = rt.compile(lambda x: (x.double() / 2).long())
    assert halve(np.array([2**24 - 1])) == 2**23 - 1
    with pytest.raises(OverflowError, match="float64"):
        halve(np.array([2**30 + 2]))


def test_integer_outside_int64_is_rejected():
    increment = rt.compile(lambda x: x + 1)
    assert increment(np.array([2**63 - 2], np.uint64)) == 2**63 - 1
    for call in (
        lambda: increment(np.array([2**63], np.uint64)),  # after the program is cached
        lambda: increment([1, 2**70]),
        lambda: increment(pd.DataFrame({"id": np.uint64([2**63]), "count": [1]})),
        lambda: rt.add(np.array([1]), 2**63),
        lambda: rt.tensor([1e30], dtype=rt.int64),
        lambda: rt.nn.Buffer([1]).fill_(math.nan),
    ):
        with pytest.raises(OverflowError, match="range of int64"):
            call()


def test_masked_array_with_gaps_is_rejected():
    class MaskedColumn(np.ma.MaskedArray):
        pass

    gaps = MaskedColumn([1.0, 2.0], mask=[False, True])
    for data in gaps, [gaps, gaps], [[[1.0, 2.0], gaps]], [1.0, np.ma.masked]:
        with pytest.raises(ValueError, match="masked array"):
            rt.tensor(data, dtype=rt.int64)
    assert rt.clone(np.ma.array([1.0, 2.0])).tolist() == [1, 2]


def test_data_frame_of_mixed_dtypes():
    frame = pd.DataFrame({"id": np.uint64([2**60 + 1]), "flag": [True], "count": pd.array([-1])})
    assert as_array(frame, "x").tolist() == [[2**60 + 1, 1, -1]]
    assert as_array(frame.assign(weight=0.5), "x").dtype == np.float64
    with pytest.raises(TypeError, match=r"'count'.*missing"):
        as_array(frame.assign(count=pd.array([None], "Int64")), "x")


@pytest.mark.parametrize(
    "expression",
    [
        "x.clamp(0, 1)",
        "x.clamp(1, 1)",
        "x.clamp(min=0)",
        "x.clamp_max(1)",
        "x.clamp(min=low)",
        "x.clamp(max=high)",
        "x.clamp(low, high)",
        "rt.stack([x, low]).norm(0.5, 0)",
        "F.cosine_similarity(rt.stack([x, low]), rt.stack([low, high]), 0, eps=1.0)",
        "(x + 1).div(low + 0.5, rounding_mode='trunc')",
        "(x > 0).any(())",
        "(x > 0).all(())",
    ],
)
def test_gradients_at_ties(expression):
    operands = np.float32(list(itertools.product([0, 0.5, 1, 2], repeat=3))).T
    check_function(
        lambda lib, x, low, high: evaluate(expression, lib.rt, x=x, low=low, high=high), *operands
    )


def test_one_sided_clamp_passes_the_gradient_of_an_infinity():
    x = np.float32([math.inf, -math.inf])
    check_function(lambda lib, x: (x.clamp(min=0), x.clamp(max=0), x.nan_to_num(0, 1, 2)), x)


@pytest.mark.parametrize("dim", [0, -1])
def test_index_writes(dim, rng, threads):
    def write_rows(lib, x, source, index):
        return (
            x.index_add(dim, index % 2, source, alpha=2),
            x.clone().index_copy_(dim, index, source),
            x.index_fill(dim, -index[:2], 0.5),
        )

    check_function(write_rows, normal(rng, 3, 3), normal(rng, 3, 3), np.array([2, 0, 1]))
