"""Outside traced code, the results of constructors act as PyTorch's tensors do."""

import copy
import pickle

import numpy as np
import pytest
import torch

import trainrt as rt


def make_matrix(library):
    return (library.arange(12) * 5 % 7 + library.arange(12) / 16).view(3, 4)


EXPRESSIONS = {
    "repeat": lambda lib: lib.arange(3).repeat(2),
    "repeat_2d": lambda lib: lib.eye(2).repeat(2, 1),
    "transpose": lambda lib: make_matrix(lib).transpose(0, 1),
    "std": lambda lib: make_matrix(lib).std(),
    "var": lambda lib: make_matrix(lib).var(1),
    "max": lambda lib: make_matrix(lib).max(0)[0],
    "min": lambda lib: make_matrix(lib).min(dim=1).indices,
    "sort": lambda lib: make_matrix(lib).sort()[0],
    "argsort": lambda lib: make_matrix(lib).argsort(0, True),
    "sum": lambda lib: make_matrix(lib).sum(1, True),
    "squeeze": lambda lib: make_matrix(lib)[None].squeeze(1),
    "causal_mask": lambda lib: lib.tril(lib.ones(3, 3)).view(1, 1, 3, 3).bool(),
    "frequencies": lambda lib: 1 / 100 ** (lib.arange(0, 8, 2)[:3].float() / 8),
    "concatenation": lambda lib: lib.cat([lib.ones(2), lib.zeros(1)]).long().repeat(2),
    "from_array": lambda lib: lib.tensor(np.arange(3)).repeat(2),
    "type_as": lambda lib: lib.arange(3).type_as(lib.ones(1)).to("cpu").clone().exp(),
    "in_place": lambda lib: lib.ones(2, 2).masked_fill_(lib.eye(2) == 1, 3).mul_(2).triu_(),
    "parameter": lambda lib: lib.nn.Parameter(make_matrix(lib)).data.clone().transpose(0, 1),
    "buffer_row": lambda lib: lib.nn.Buffer(make_matrix(lib))[0].repeat(2),
    "buffer_transposed": lambda lib: lib.nn.Buffer(make_matrix(lib)).T.std(0),
    "functional": lambda lib: lib.nn.functional.normalize(make_matrix(lib)).transpose(0, 1),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_expression_matches_pytorch(name):
    actual, expected = EXPRESSIONS[name](rt), EXPRESSIONS[name](torch).numpy()
    assert isinstance(actual, np.ndarray)
    np.testing.assert_allclose(actual, expected, rtol=1e-6, strict=True)


def test_writes_through_views_reach_the_base():
    def write_through_views(library):
        matrix = make_matrix(library)
        matrix.view(-1)[::5] = -1
        matrix.t()[1].zero_()
        matrix[1:].narrow(1, 1, 2).add_(10)
        matrix.unsqueeze(0).chunk(2, -1)[1].mul_(2)
        matrix.flatten()[3] = 9
        matrix[:, 0] = library.arange(3).sin()
        return matrix

    np.testing.assert_allclose(write_through_views(rt), write_through_views(torch), rtol=1e-6)


def test_numpy_functions_and_keywords_keep_their_meaning():
    matrix = make_matrix(rt)
    plain = np.array(matrix)
    assert np.std(matrix) == plain.std()
    np.testing.assert_array_equal(matrix.max(axis=0), plain.max(axis=0))
    np.testing.assert_array_equal(matrix.repeat(2, axis=0), plain.repeat(2, axis=0))
    assert (matrix * np.ones(4)).dtype == np.float64
    assert type(rt.exp(plain)) is np.ndarray


def test_copies_keep_tensor_methods():
    for copied in copy.deepcopy(rt.arange(2)), pickle.loads(pickle.dumps(rt.arange(2))):
        assert copied.repeat(2).tolist() == [0, 1, 0, 1]


def test_traced_code_sees_writes_between_calls():
    scale = rt.ones(2)
    apply_scale = rt.compile(lambda x: x * scale.to(x.device).unsqueeze(0).repeat(1, 2) + scale[0])
    for step in range(5):
        scale.fill_(step)
        for _ in range(3):
            assert apply_scale(np.ones((1, 4))).tolist() == [[2 * step] * 4]


def test_traced_code_cannot_draw_into_an_array():
    noise = rt.zeros(2)
    with pytest.raises(RuntimeError, match="make the array a buffer"):
        rt.compile(lambda x: x + noise.normal_())(np.ones(2))


@pytest.mark.parametrize("is_copied", [False, True])
def test_traced_code_sees_writes_to_a_buffer_row(is_copied):
    row = rt.nn.Buffer(np.zeros((2, 3)))[0]
    row = row.copy() if is_copied else row
    add_row = rt.compile(lambda x: x + row)
    for step in range(4):
        row.fill_(step)
        for _ in range(3):
            assert add_row(np.zeros(3)).tolist() == [step] * 3


def test_expanded_array_rejects_writes():
    with pytest.raises(ValueError, match="read-only"):
        rt.arange(2).expand(2, 2).mul_(2)
