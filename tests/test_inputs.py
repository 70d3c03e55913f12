"""rt.compile, on arguments as users have them."""

import collections

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import trainrt as rt
from trainrt import nn

CLEAN = np.arange(12, dtype=np.float32).reshape(4, 3)


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


def data_frame(array):
    frame = pytest.importorskip("pandas").DataFrame(array)
    return frame.astype({0: "Int64", 1: "float64"})


FORMS = {
    "float64": lambda a: a.astype(np.float64),
    "float16": lambda a: a.astype(np.float16),
    "big-endian": lambda a: a.astype(">f4"),
    "objects": lambda a: a.astype(object),
    "column-major": np.asfortranarray,
    "strided": lambda a: np.repeat(a, 2, axis=1)[:, ::2],
    "reversed": lambda a: a[::-1].copy()[::-1],
    "unaligned and read-only": unaligned,
    "masked with no gaps": np.ma.array,
    "lists": lambda a: a.tolist(),
    "rows as tuples": lambda a: list(map(tuple, a.tolist())),
    "rows as arrays": list,
    "torch": lambda a: torch.tensor(a, requires_grad=True),
    "torch bfloat16": lambda a: torch.tensor(a, dtype=torch.bfloat16),
    "data frame": data_frame,
    "parameter": nn.Parameter,
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_an_array(form):
    model = nn.Linear(3, 2)
    for _ in range(2):
        result = model(FORMS[form](CLEAN))
        assert result.dtype == np.float32
        assert_array_equal(result, model(CLEAN))


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int32, np.uint64, object])
def test_forms_of_an_index(dtype):
    table = nn.Embedding(5, 2)
    assert_array_equal(table(np.array([4, 0], dtype)), table.weight.numpy()[[4, 0]])


def test_a_memory_mapped_file(tmp_path):
    np.save(tmp_path / "x.npy", CLEAN)
    assert_array_equal(rt.neg(np.load(tmp_path / "x.npy", mmap_mode="r")), -CLEAN)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: CLEAN.astype(complex), "real numbers"),
        (lambda: CLEAN.astype(str), "encode text"),
        (lambda: np.array([[1.0, None, 2.0]]), "fill missing values"),
        (lambda: np.zeros((1, 3), "datetime64[D]"), "datetime64"),
        (lambda: np.ma.masked_equal(CLEAN, 1), "filled"),
        (lambda: [[1, 2, 3], [4]], "rows differ in length"),
        (lambda: pytest.importorskip("scipy.sparse").csr_matrix(CLEAN), "toarray"),
        (lambda: None, "got None"),
    ],
)
def test_what_is_not_numbers_is_refused_by_cause(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nn.Linear(3, 2)(make())


def test_nested_arguments_and_results():
    Pair = collections.namedtuple("Pair", "left right")

    @rt.compile
    def function(pair, batch, *, negate=False, bias=None):
        """Adds things."""
        total = pair.left + batch["x"] + (0 if bias is None else bias)
        return {"pair": Pair(-total if negate else total, pair.right), "rows": [total.shape[0]]}

    assert function.__doc__ == "Adds things."
    result = function(Pair(CLEAN, "tag"), collections.UserDict(x=CLEAN))
    assert (result["pair"].right, result["rows"]) == ("tag", [4])
    assert_array_equal(result["pair"].left, 2 * CLEAN)
    result = function(Pair(CLEAN, None), {"x": 1}, negate=True, bias=np.float32(2))
    assert_array_equal(result["pair"].left, -CLEAN - 3)


def test_compiled_methods_and_nesting():
    class Model(nn.Module):
        def __init__(self, gain):
            super().__init__()
            self.gain = nn.Parameter(gain)

        @rt.compile
        def scaled(self, x):
            return x * self.gain

        def twice(self, x):
            return self.scaled(self.scaled(x))

    assert_array_equal(Model(2.0).scaled(CLEAN), 2 * CLEAN)
    assert_array_equal(Model(3.0).scaled(CLEAN), 3 * CLEAN)
    assert_array_equal(rt.compile(Model(3.0).twice)(CLEAN), 9 * CLEAN)


def test_writing_to_an_input_leaves_the_callers_array_alone():
    x = CLEAN.copy()
    assert_array_equal(rt.compile(lambda x: x.mul_(2))(x), 2 * CLEAN)
    assert_array_equal(x, CLEAN)
