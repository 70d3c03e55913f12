"""Matrix products at the sizes where their kernels change course."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trainrt as rt
from oracle import TRAINRT, check_function, check_training, normal

# Around the vector widths, the tiles' heights, a panel's width and the depth of one pass.
EXTENTS = st.sampled_from([0, 1, 2, 3, 5, 7, 8, 13, 16, 17, 33, 48, 63, 64, 65, 130, 257, 300])


def laid_out(matrix, layout):
    """The matrix as a transposed or a gapped view of a larger argument."""
    return matrix.T if layout == "transposed" else matrix[:, :-3] if layout == "gapped" else matrix


def argument(rng, rows, columns, layout):
    shape = {"dense": (rows, columns), "transposed": (columns, rows), "gapped": (rows, columns + 3)}
    return normal(rng, *shape[layout])


@settings(max_examples=60)
@given(EXTENTS, EXTENTS, EXTENTS, *[st.sampled_from(["dense", "transposed", "gapped"])] * 2)
def test_any_size_and_layout(m, k, n, left, right):
    rng = np.random.default_rng(0)
    arrays = argument(rng, m, k, left), argument(rng, k, n, right)
    check_function(lambda lib, a, b: laid_out(a, left) @ laid_out(b, right), *arrays)


@pytest.mark.parametrize("few", [1, 2, 3, 4])
@pytest.mark.parametrize(("many", "k"), [(1, 32), (7, 77), (130, 64), (5, 9001)])
def test_few_rows_or_few_columns(few, many, k, rng):
    for m, n in (few, many), (many, few):
        arrays = normal(rng, m, k), normal(rng, n, k), normal(rng, n)
        check_function(lambda lib, *operands: lib.F.linear(*operands), *arrays)


@pytest.mark.parametrize(
    ("m", "k", "n"), [(7, 300, 97), (16, 130, 200), (31, 257, 193), (64, 300, 301)]
)
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_small_batch_on_a_large_weight(m, k, n, has_bias, rng):
    arrays = normal(rng, m, k), normal(rng, n, k), normal(rng, n)
    check_function(lambda lib, *operands: lib.F.linear(*operands), *arrays[: 2 + has_bias])


@pytest.mark.parametrize(("m", "k", "n"), [(301, 257, 515), (9, 2051, 1999), (3001, 70, 171)])
def test_large_products_run_on_onednn(m, k, n, threads, kernels, rng):
    trainer = check_training(
        lambda lib: lib.nn.Sequential(lib.nn.Linear(k, n), lib.nn.Tanh(), lib.nn.Linear(n, k)),
        lambda lib, output, y: lib.F.mse_loss(output, y),
        lambda lib, parameters: lib.optim.SGD(parameters, lr=0.1),
        batches := [(normal(rng, m, k), normal(rng, m, k))],
        frozen=["2.weight"],
        kernels=kernels,
    )
    if threads == 1:
        assert "small_gemm" not in str(trainer.explain(*batches[0]))


def test_rows_that_are_batch_times_length(threads, kernels, rng):
    arrays = normal(rng, 11, 67, 9), normal(rng, 70, 9), normal(rng, 70)
    check_function(lambda lib, *operands: lib.F.linear(*operands), *arrays, kernels=kernels)


def unrolled(lib, x, weight):
    h = x[:, 0]
    for step in range(1, 6):
        h = lib.F.linear(h + x[:, step], weight).tanh()
    return h


def test_an_unrolled_cell(threads, rng):
    check_function(unrolled, normal(rng, 7, 6, 40), normal(rng, 40, 40) / 6)


def test_an_unrolled_cells_weight_gradient_is_one_product(rng):
    class Model(rt.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = rt.nn.Parameter(normal(rng, 40, 40))

        def forward(self, x):
            return unrolled(TRAINRT, x, self.weight)

    model = Model()
    trainer = rt.Trainer(model, lambda h, _: h.sum(), rt.optim.SGD(model.parameters()))
    kernels = [kernel.kernel for kernel in trainer.profile(normal(rng, 7, 6, 40), runs=1).kernels]
    assert kernels.count("matmul") == 5 + 4 + 1  # forward, data gradients, the weight's


@pytest.mark.parametrize("shape", [(2, 3, 50), (5, 17, 33), (1, 70, 1100), (3, 2, 5)])
def test_transposing_copies(shape, threads, rng):
    check_function(lambda lib, x: (x.mT * 2, x.permute(2, 0, 1).flatten()), normal(rng, *shape))
