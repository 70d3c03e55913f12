import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import trainrt as rt
from cases import as_function, check, check_values, run
from oracle import PRECISIONS, TORCH, TRAINRT, assert_close, leaves, normal, to_torch

pytestmark = pytest.mark.filterwarnings("ignore:var.*degrees of freedom")  # from PyTorch

_rng = np.random.default_rng(0)
ARRAYS = {
    "x": normal(_rng, 5, 7),
    "y": normal(_rng, 5, 7),
    "v": normal(_rng, 7),
    "c": normal(_rng, 3, 5, 7),
    "s": np.array(0.7, np.float32),
    "p": _rng.uniform(0.1, 0.9, (5, 7)).astype(np.float32),
    "ties": _rng.integers(-2, 3, (5, 7)).astype(np.float32),
    "i": _rng.integers(-9, 10, (5, 7)),
    "j": _rng.choice([-4, -3, -1, 2, 5], (5, 7)),
    "k": _rng.integers(0, 5, (4, 3)),
    "order": np.argsort(normal(_rng, 5, 7))[:, :3],
    "m": _rng.random((5, 7)) < 0.5,
    "n": _rng.random(7) < 0.5,
    "e": np.zeros((0, 3), np.float32),
}
UNARY = [
    *("abs", "atan", "ceil", "cos", "erf", "exp", "expm1", "floor", "isfinite", "isinf", "isnan"),
    *("logical_not", "nan_to_num", "neg", "reciprocal", "relu", "round", "sigmoid", "sign", "sin"),
    *("square", "tan", "tanh", "trunc", "atanh", "log", "log10", "log1p", "log2", "rsqrt", "sqrt"),
]
BINARY = [
    *("add", "sub", "mul", "div", "maximum", "minimum", "eq", "ne", "lt", "le", "gt", "ge", "pow"),
    *("fmod", "remainder", "floor_divide", "logaddexp", "logical_and", "logical_or", "logical_xor"),
]
REDUCTIONS = ["sum", "mean", "amax", "amin", "any", "all", "argmax", "argmin", "max", "min"]
REDUCTIONS += ["var", "std", "logsumexp"]
SPECIAL = np.array([0, -0.0, 1, -1, 0.5, -2.5, 3, 1e-20, -1e6, 200, np.inf, -np.inf, np.nan], "f4")

CASES = """
x + v, 2 - x, x * s, 1 / p, -x, +x, abs(ties), x.add(y, alpha=2), rt.sub(x, y, alpha=0.5)
p ** 2, p ** 3, p ** 4, p ** 0.5, p ** -0.5, p ** -1, p ** -2, p ** 1, p ** 0, p ** 2.5, 2 ** x
i + j, i * 2.5, i / j, i // j, i % j, rt.fmod(i, j), i ** 2, i ** 17, j ** i.abs(), i ** 2.0, -i
rt.div(i, j, rounding_mode='trunc'), rt.div(i, j, rounding_mode='floor'), i.sign(), i.abs()
i.clamp(-2, 3), i.clamp(min=0.5), i.relu(), i.floor(), i.ceil(), i.round(), i.exp(), i.square()
m + n, m * n, m + 1, m * 2.0, m * i, m & n, m | n, m ^ n, ~m, m == n, m.sum(), m.cumsum(1), m.max()
x.long(), x.bool(), i.float(), m.long(), i.to(rt.bool), x.to(i), i.type_as(x), x.to('cpu')
ties.clamp(-1, 1), ties.clamp(min=0), ties.clamp_max(1), ties.clamp(2, 1), rt.clip(x, max=0.1)
x.clamp(-p, p), x.clamp(min=v), ties.clamp_min(0)
rt.maximum(ties, ties.flip(0)), rt.min(ties, ties.flip(1)), rt.max(x, other=y)
rt.where(m, x, v), rt.where(m, 1.0, x), rt.where(n, i, 0), x.where(m, y), x.masked_fill(n, -inf)
rt.lerp(x, y, p), x.lerp(y, 0.3), x.round(decimals=1), (x * 90).round(decimals=-1)
ties.amax(1), ties.amin((0, 1)), ties.max(), ties.max(1), ties.min(0, keepdim=True), ties.argmax()
c.sum((0, 2)), c.mean(axis=1, keepdims=True), c.sum(dim=[]), m.sum(0, dtype=rt.float32), i.max(1)
c.var((0, 1), unbiased=False), c.std(-1, correction=2), c.var(False), (x + 1000).var(1)
x.norm(), x.norm(1, 0), x.norm(p=3, dim=1, keepdim=True), x.norm(inf, 1), (x * 0).norm(dim=1)
c.cumsum(1), i.cumsum(0), c.softmax(0), c.log_softmax(dim=1), (x * 100).logsumexp(1)
s.sum(0), s.max(0), s.softmax(0), s.cumsum(-1), s.argmax(), s.flatten(), s.transpose(0, -1), s.t()
s[None], s[...], s.squeeze(), s.logsumexp(0), s.sort(), rt.stack([s, s]), s.expand(2, 3), s.flip(0)
e.sum(0), e.sum(), e.mean(0), e.amax(1), e.any(0), e.all(), e.logsumexp(0), e.cumsum(0), e.exp()
e.softmax(1), e.softmax(0), e.t() @ e, e.reshape(3, 0), e.argmax(1), e.sort(0), e.flip(0), e.var(1)
rt.cat([e, x[:, :3]]), e.chunk(2), e.split(2), x[:0], x[[]], e.roll(1, 0), e.repeat(2, 2)
c.reshape(-1, 7), rt.reshape(c, shape=(7, 15)), c.view(3, -1), c.flatten(1), c.unflatten(2, (-1, 1))
c.permute(2, 0, 1).reshape(-1), c.permute(dims=(1, 0, 2)), c.mT, x.T, c.movedim((0, 1), (2, 0))
c.unsqueeze(-1).squeeze(), c[:1].squeeze((0, 1)), v.expand(2, -1), v.expand_as(c), x.repeat(2, 1, 3)
x.tile((2,)), x.repeat_interleave(2, dim=0), x.repeat_interleave(3)
x.roll(9), x.roll((1, -2), (0, 1))
x.split(3, 1), x.split([1, 0, 4]), x.chunk(4, dim=-1), c.unbind(1), x.narrow(1, -3, 2), list(x)
rt.cat([x, y, x], axis=1), rt.stack((x, y), -1), rt.concat([i, x, m]), rt.broadcast_tensors(c, v)
x.flip(0, 1), i.flip(1), m.flip(1), m.flip(0)
rt.flip(c, dims=[-1]), c.triu(), x.tril(-1), m.triu(2), i.tril()
x.diagonal(), c.diagonal(1, 2, 0), x.diagonal(-2), x.diagonal(9), x.diag(1), v.diag(), v.diag(-2)
x.gather(1, k), x.gather(0, k), i.gather(1, k), m.gather(0, k), c.index_select(1, k[0])
x.scatter(1, order, y[:, :3]), x.scatter(1, k, 2.0), i.scatter(0, k, value=7)
x.scatter_add(0, k, y[:4, :3])
x.sort(), x.topk(3), c.topk(1, dim=1, largest=False), ties.sort(dim=0, descending=True, stable=True)
i.argsort(stable=True), m.argsort(dim=0, stable=True), x.topk(0), c.flatten().topk(4)
x @ v, v @ c.mT, c @ x.T, x.mm(y.T), c.bmm(c.mT), v.dot(v), rt.outer(v, x[:, 0])
rt.einsum('bij,kj->bik', c, x), rt.einsum('bij,bkj->bki', c, c), rt.einsum('ij,ij', x, y)
rt.einsum('...j,j,ij->...', c, v, x), rt.einsum('ii', x[:, :5]), rt.einsum('ji', x)
rt.einsum('i,j->ij', [v, v]), rt.einsum('...ij,...ij->...i', c, x[None]), rt.einsum('bij->j', c)
rt.zeros(2, 3), rt.ones(size=(2,), dtype=rt.long), rt.full((2,), 3), rt.full([2], True)
rt.eye(2, 3), rt.arange(5), rt.arange(end=3.5)
rt.arange(7, 1, -2), rt.arange(0, 1, 0.3), rt.arange(x.shape[1])
rt.linspace(-1, 2, 7), rt.linspace(3, 4, 1), rt.tensor([[1, 2]]), rt.as_tensor(x), rt.zeros(())
rt.zeros_like(i), rt.ones_like(m), rt.full_like(x, fill_value=2), x.new_ones(2), i.new_full((2,), 4)
z = x * 1; z[1:3, ::2] = v[:4]; z[0] += y[1]; z[..., -1] = 0; z
z = x * 1; row = z[1]; z += y; row *= 2; z, row
z = x * 1; t = z.t(); t[0] = y[:, 0]; z.view(-1)[3:9] = v[:6]; z, t
z = x * 1; t = z.t().reshape(-1); t += 1; u = z.t().contiguous(); u *= 2; z.mul_(3); z, t, u
z = x * 1; a, b = z[:, :4], z.narrow(1, 4, 3); a.clamp_(min=0); b.zero_(); z, a, b
z = x * 1; z[m] = 0.5; z[:, n] = s; z[[0, 2], [1, 3]] = v[:2]; z[order[0] % 5, 6] = -1; z
z = x * 1; z[[3, 1]] += y[:2]; z[0] = y[None, :1]; z.masked_fill_(m, 2); z
z = x * 1; d = z.detach(); d += y; z * 2, d
z = x * 1; d = z.detach(); row = d[0]; d += y; row, z
z = x * 1; a = z[1:]; b = a[1:]; a[1] = v; t = b.t(); z *= 2; t[0] += 1; z, a, b, t
x.masked_fill(m, rt.finfo(x.dtype).min).softmax(1), x * rt.pi
c[k[0, 0] % 3, :, k[0]], c[:, k[0, 0], k[1]], c[0, :, k[0]], rt.cat([rt.tensor([]), x])
z = x * 1; z[:, :5].diagonal().zero_(); z.T.diagonal(-1).mul_(2); z
z = x * 1; z.data.clamp_(-0.5, 0.5); z * y
z = x * 1; t = z ** 1; t += 1; u = z.clone(); u -= 1; z, t, u
z = rt.zeros(5, 7); z[:, 1:] = x[:, :-1]; z.scatter_(1, k, 1.0); z.triu_(); z
z = m.clone(); t = z[0]; z &= n; z |= ~m[1]; z, t
z = i.clone(); z[1] = x[0].detach() * 3; z //= 2; z %= 3; z
z = x.new_zeros(7).expand(5, 7).clone(); z.view(-1)[8] = s; z
""".strip().splitlines()


@pytest.mark.parametrize("source", CASES)
def test_matches_pytorch(source):
    check(source, ARRAYS)


def test_everything_matches_with_threads_and_stock_kernels(threads):
    # Each thread count takes its share of the cases.
    for source in CASES[[1, 2, 3, 5].index(threads) :: 4]:
        check(source, ARRAYS, "onednn" if threads == 1 else "auto")


@pytest.mark.parametrize("name", UNARY)
def test_unary(name):
    check(f"rt.{name}(p), s.{name}()", ARRAYS)
    with np.errstate(all="ignore"):
        ours = getattr(rt, name)(SPECIAL)
    np.testing.assert_allclose(ours, getattr(torch, name)(torch.tensor(SPECIAL)), 2e-6, 1e-38)


@pytest.mark.parametrize("name", BINARY)
def test_binary(name):
    (check_values if name == "floor_divide" else check)(f"rt.{name}(p, v)", ARRAYS)
    theirs = getattr(torch, name)(torch.tensor(SPECIAL[:, None]), torch.tensor(SPECIAL))
    np.testing.assert_allclose(getattr(rt, name)(SPECIAL[:, None], SPECIAL), theirs, 2e-6, 1e-38)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reduction(name):
    check(f"rt.{name}(c, 1), c.{name}(dim=-1, keepdim=True)", ARRAYS)
    rows = np.array([[1, np.nan, 3], [np.inf, 1, np.inf], [-np.inf] * 3, [-np.inf, 0, 0]], "f4")
    check_values(f"x.{name}(1), x.{name}(0)", {"x": rows})


def test_nan_sorts_last_and_passes_through_clamp():
    check_values(
        "x.sort(stable=True), x.topk(2), x.clamp(0, 1), x.clamp(x.flip(0))", {"x": SPECIAL}
    )


def test_pow_is_within_an_ulp_over_the_whole_range(rng):
    x = np.concatenate([2 ** rng.uniform(-125, 127, 50_000), 1 + normal(rng, 50_000) / 20])
    x = x.astype("f4")[x.astype("f4") != 1]
    y = (rng.uniform(-125, 135, x.size) / np.log2(x)).astype("f4")
    exact = (torch.tensor(x).double() ** torch.tensor(y).double()).float().numpy()
    ours = rt.pow(x, y)
    np.testing.assert_array_max_ulp(ours, exact, 1)
    assert np.mean(ours == exact) > 0.99


def test_log1p_is_accurate_over_the_whole_range(rng):
    sizes = 2 ** rng.uniform(-100, 127, 50_000)
    x = np.concatenate([sizes, -sizes[sizes < 1], rng.uniform(-1, 4, 50_000)]).astype("f4")
    np.testing.assert_array_max_ulp(
        rt.log1p(x), torch.tensor(x).double().log1p().float().numpy(), 2
    )


def test_remainders_are_exact():
    x, y = np.array([1, 1e6, 3e30, -7.5, 16777215], "f4"), np.array([0.1, 0.3, 7, 2, 1.7], "f4")
    for a, b in [(x, y), *zip(x[:, None], y[:, None], strict=True)]:
        np.testing.assert_array_equal(rt.remainder(a, b), np.remainder(a, b))
    assert rt.floor_divide(x, y)[0] == 9


def test_a_write_under_no_grad_leaves_the_gradient_alone():
    def clipped(x):
        y = x * 2
        with rt.no_grad():
            y[0].clamp_(max=0)
        return y.sum()

    value, gradient = rt.value_and_grad(clipped)(np.ones((2, 3), "f4"))
    assert value == 6
    np.testing.assert_array_equal(gradient, np.full((2, 3), 2))


def test_a_long_chain_of_views_follows_its_base():
    def last(x):
        rest = x
        for _ in range(2000):
            rest = rest[1:]
        x += 1
        return rest

    assert rt.compile(last)(np.arange(2001)).tolist() == [2001]


def test_a_tensor_can_grow_by_cat_for_many_steps():
    def grow(x):
        grown = x
        for step in range(1, 1000):
            grown = rt.cat([grown, x + step])
        return grown

    assert rt.compile(grow)(np.zeros(1)).tolist() == list(range(1000))


@settings(max_examples=40)
@given(hnp.mutually_broadcastable_shapes(num_shapes=3, min_side=0, max_side=4, max_dims=4))
def test_broadcasting(shapes):
    rng = np.random.default_rng(0)
    x, y, z = (np.asarray(rng.standard_normal(shape), "f4") for shape in shapes.input_shapes)
    check("rt.where(z, x * y, x - 1)", {"x": x, "y": y, "z": np.asarray(z > 0)})


@st.composite
def keys(draw, shape):
    """Integers, slices, new axes and index lists. The lists name no place twice."""
    bounds, count = st.none() | st.integers(-6, 6), draw(st.integers(1, min(shape)))
    key = []
    for length in shape[: draw(st.integers(0, len(shape)))]:
        key += [None] * draw(st.integers(0, 1))
        picks = st.permutations(range(-length, 0)).map(lambda order: order[:count])
        slices = st.builds(slice, bounds, bounds, st.integers(1, 3))
        key.append(draw(st.integers(-length, length - 1) | slices | picks))
    return (*key, ...)


@settings(max_examples=80)
@given(st.data(), hnp.array_shapes(max_dims=4, max_side=4))
def test_indexing_and_assignment(data, shape):
    key, rng = data.draw(keys(shape)), np.random.default_rng(0)
    new = np.asarray(rng.standard_normal(tuple(torch.zeros(shape)[key].shape[-1:])), "f4")
    check(f"z = x * 2; z[{key}] = y; x[{key}], z", {"x": normal(rng, *shape), "y": new})


@pytest.mark.parametrize(
    "source",
    [
        "x[1:, -2:], x[:4, ::2], x[-1], x.flip(1), x.roll(1, 1), x.roll(-1, 0), x.triu(1)",
        "x.chunk(2, 1), x.split(2), x.reshape(-1, 1), x.repeat(2, 1), x.diagonal()",
        "x.var(0), x.mean(), x.max(1), x / x.shape[0], x * x.shape[1] ** -0.5, x.topk(2)",
        "rt.arange(x.shape[0]), rt.eye(x.size(1)), rt.linspace(0, 1, x.shape[1]), x.squeeze()",
        "z = rt.zeros_like(x); z[1:] = x[:-1]; z[:, 0] = 1; z, rt.einsum('ij,kj', x, z)",
    ],
)
def test_one_compiled_function_serves_changing_shapes(source, rng):
    function = as_function(source, ["x"])
    compiled = rt.compile(lambda x: function(TRAINRT, x))
    for shape in (5, 5), (3, 8), (9, 2), (1, 4), (2, 2), (6, 7), (5, 5):
        x = normal(rng, *shape)
        with torch.no_grad():
            theirs = [leaves(function(TORCH, to_torch(x, dtype))) for dtype in PRECISIONS]
        for results in zip(leaves(compiled(x)), *theirs, strict=True):
            assert_close(*results, str(shape))


def test_functions_take_and_return_arrays_outside_a_trace():
    x = np.arange(6.0).reshape(2, 3)
    values, indices = rt.max(x.T, dim=1)
    assert (type(values), values.dtype, indices.dtype) == (np.ndarray, np.float32, np.int64)
    assert values.tolist() == [3, 4, 5]
    assert rt.cat([x, x[::-1]], 1).tolist() == np.hstack([x, x[::-1]]).tolist()
    assert rt.sum([[1, 2], [3, 4]], [0]).tolist() == [4, 6]
    assert rt.add([0.5, 1], np.int8(2)).tolist() == [2.5, 3]
    assert rt.einsum("ij->j", x).tolist() == [3, 5, 7]
    assert rt.zeros([2, 1]).shape == (2, 1)
    weight = rt.nn.Parameter(x)
    weight.data.mul_(2)
    assert weight.reshape(-1).tolist() == [0, 2, 4, 6, 8, 10]


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("x + c[..., :2]", ValueError, "do not broadcast"),
        ("x[5]", IndexError, "index 5 is out of range"),
        ("x[k + 5]", IndexError, "out of range"),
        ("x.index_select(0, -1 - k[0])", IndexError, "out of range"),
        ("x.scatter(0, k + 5, 1.0)", IndexError, "out of range"),
        ("x.gather(0, k[0])", ValueError, "rank"),
        ("x[m]", TypeError, "rt.where"),
        ("x[::-1]", ValueError, "rt.flip"),
        ("x[p]", TypeError, "integer indices"),
        ("x[m[:1]] = 0; x", IndexError, "mask of shape"),
        ("i += 0.5; i", TypeError, "in place"),
        ("v += x; v", ValueError, "cannot expand"),
        ("v.expand(2, 7).add_(1)", RuntimeError, "clone"),
        ("i // (i * 0)", ZeroDivisionError, "division by zero"),
        ("i ** -1", ValueError, "float"),
        ("i & j", TypeError, "boolean"),
        ("i.mean()", TypeError, "floating-point"),
        ("x.sum(2)", IndexError, "dim from -2 to 1"),
        ("e.max(0)", ValueError, "at least one element"),
        ("rt.max(x, 0.0)", TypeError, "clamp"),
        ("x.topk(8)", ValueError, "k from 0 to 7"),
        ("x.reshape(4, -1)", ValueError, "-1"),
        ("x.mm(c)", ValueError, "matmul"),
        ("rt.einsum('ij,jk', x, y)", ValueError, "'j' is both 7 and 5"),
        ("rt.einsum('i->i', x)", ValueError, "a letter for each axis"),
        ("rt.arange(i.max())", TypeError, "depend on the data"),
        ("x.repeat_interleave(k[0], 0)", TypeError, "depend on the data"),
        ("x if x.sum() > 0 else y", TypeError, "rt.where"),
        ("x.to('cuda')", ValueError, "CPU"),
    ],
)
def test_refuses(source, error, message):
    with pytest.raises(error, match=message):
        run(source, ARRAYS)
