"""Kernels choose their path by the lengths of rows, so each is checked around those lengths."""

import numpy as np
import pytest
import torch

import trainrt as rt
from cases import check, check_values
from oracle import normal

pytestmark = pytest.mark.usefixtures("poisoned_arena")

WIDTHS = [1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 70]


def test_short_rows_are_copied(rng, threads):
    for width in WIDTHS[threads % 2 :: 2]:
        arrays = {"x": normal(rng, 601, width + 1), "i": rng.integers(-9, 9, (601, width + 1))}
        check("x.roll(1, 1), x[:, ::2] * x[:, :1], F.pad(x, (2, 1)), x * x[0], x[:, 0] + 1", arrays)
        check_values("i.roll(1, 1), i[:, ::2] * i[:, :1], rt.stack([i, -i], -1)", arrays)


def test_two_short_axes_under_a_long_one(rng, threads):
    for shape in [(1100, 2, 2), (77, 3, 5), (2, 523, 2, 3), (45, 10, 10)]:
        arrays = {"x": normal(rng, *shape)}
        check("x.sum(-2), x.amax(-1), x.sum((0, -1)), x * x[..., :1, :], x.mT * 2", arrays)
        check("x.repeat_interleave(2, -2), x.max(-2), x.transpose(0, -2).sum(-1)", arrays)


@pytest.mark.parametrize("width", WIDTHS)
def test_reductions_reach_every_element(rng, width):
    x = normal(rng, 3, 413, width)
    check("x.sum(1), x.sum((0, 1)), x.amin(1), x.max(1), x.amax((1, 2)), x.cumsum(1)", {"x": x})
    # Each sample has its NaN in another row.
    spoiled = np.where(np.eye(70, dtype=bool)[..., None], np.nan, x[0, :70])
    check_values("x.amax(1), x.amin((1, 2)), x.argmin(1), x.sum(1)", {"x": spoiled})
    spoiled = np.where(rng.random(x.shape) < 0.05, np.nan, x)
    check_values("x.sum(2), x.amax(2), x.amin(2), x.argmax(2)", {"x": spoiled})
    check_values("i.sum(1), i.amax(1), i.amin(2), (i > 0).sum(1)", {"i": (x * 1e6).astype(int)})


def test_rows_are_flipped_and_picked(rng, threads):
    for width in WIDTHS:
        arrays = {"x": normal(rng, 37, width), "k": rng.integers(-37, 37, 600)}
        check("x.flip(0), x.flip(1), x[k], x[k, k % x.shape[1]], x.cumsum(0)", arrays)
        check_values("(x > 0).flip(0), (x > 0)[k], x.long().flip(0), x.long()[k]", arrays)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_elements_are_gathered_and_scattered(rng, threads, axis):
    x = normal(rng, 7, 4, 50)
    arrays = {"x": x, "y": normal(rng, *x.shape), "k": rng.integers(0, x.shape[axis], x.shape)}
    arrays["order"] = np.argsort(x, axis)
    check(f"x.gather({axis}, k), x.scatter_add({axis}, k, y), x.scatter({axis}, order, y)", arrays)
    check(
        f"x.scatter_add({axis}, k[:3, :2, :9], y[:3, :2, :9]), (x > 0).scatter({axis}, k, True)",
        arrays,
    )


def test_one_index_picks_along_an_inner_axis(rng, threads):
    arrays = {"x": normal(rng, 6, 5, 37), "k": rng.integers(-5, 5, (3, 4))}
    check("x[:, k], x[..., k], x[:, k[0, 0]], x.mT[:, k[1]], x.index_select(1, k[2] % 5)", arrays)
    check("x.gather(1, (k[:, :, None] % 5).expand(3, 4, 37))", arrays)
    check("x.index_select(1, rt.arange(3)), x[0, 0].scatter(0, rt.arange(4), x[1, 1, :4])", arrays)
    with pytest.raises(IndexError, match="-6"):
        rt.compile(lambda x, k: x[:, k])(arrays["x"], np.array([0, -6]))


def test_the_last_write_wins_and_gets_the_gradient(threads):
    index, new = np.array([[1, 0], [1, 2], [0, 0]]), np.arange(1.0, 7).reshape(3, 2)
    y, pullback = rt.vjp(lambda x, new: x.scatter(0, index, new), np.zeros((3, 2)), new)
    assert y.tolist() == [[5, 6], [3, 0], [0, 4]]
    kept, written = pullback(np.ones((3, 2)))
    assert kept.tolist() == [[0, 0], [0, 1], [1, 0]]
    assert written.tolist() == [[0, 0], [1, 1], [1, 1]]


@pytest.mark.parametrize("bad", [-1, 40])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_bad_index_is_reported_wherever_it_is(threads, axis, bad):
    x, index = np.zeros((40, 40)), np.zeros((40, 40), int)
    index[-1, -1] = bad
    for function, rest in [(rt.gather, ()), (rt.scatter, (x,)), (rt.scatter_add, (x,))]:
        with pytest.raises(IndexError, match=str(bad)):
            function(x, axis, index, *rest)


@pytest.mark.parametrize("width", [1, 2, 3, 10, 129, 3000])
@pytest.mark.parametrize("descending", [False, True])
def test_sorting_is_stable(rng, width, descending):
    special = [0, -0.0, 1e-45, -1e-45, 1, -1, np.inf, -np.inf, np.nan, -np.nan]
    limits = np.iinfo(np.int64)
    for x in [
        normal(rng, 5, width),
        rng.choice(np.array(special, "f4"), (5, width)),
        rng.integers(-5, 5, (5, width)),
        rng.choice([limits.min, limits.max, -(1 << 55), 1 << 55, 0], (5, width)),
    ]:
        order = torch.from_numpy(x).argsort(dim=1, descending=descending, stable=True).numpy()
        np.testing.assert_array_equal(rt.argsort(x, 1, descending), order)
        for count in {1, width // 3, width - 1}:
            np.testing.assert_array_equal(rt.topk(x, count, 1, descending)[1], order[:, :count])


def test_argmax_is_exact_past_the_integers_that_a_float_holds():
    x = np.zeros((1 << 24) + 2, "f4")
    x[-1] = 1
    assert rt.argmax(x) == x.size - 1
