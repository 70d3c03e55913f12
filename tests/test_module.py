"""Module and the containers behave as PyTorch's do."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from oracle import TORCH, TRAINRT, normal
from trainrt import nn


def assorted(lib):
    model = lib.nn.Module()
    model.body = lib.nn.Sequential(lib.nn.Linear(2, 3), lib.nn.ReLU(), lib.nn.Linear(3, 2))
    model.gain = lib.nn.Parameter(lib.rt.ones(2))
    model.register_buffer("mean", lib.rt.zeros(2))
    model.register_buffer("cache", lib.rt.zeros(2), persistent=False)
    model.register_buffer("later", None)
    model.register_parameter("absent", None)
    model.blocks = lib.nn.ModuleList([model.body[0], lib.nn.PReLU(), lib.nn.Linear(3, 2)])
    model.blocks[2].weight = model.body[2].weight
    model.heads = lib.nn.ModuleDict({"b": lib.nn.Linear(1, 1), "a": lib.nn.PReLU()})
    model.extras = lib.nn.ParameterList([lib.rt.ones(1), lib.nn.Parameter(lib.rt.ones(2))])
    return model


def outline(model):
    return {
        "modules": [(name, type(m).__name__, m.training) for name, m in model.named_modules()],
        "children": [name for name, _ in model.named_children()],
        "parameters": [(n, tuple(p.shape), p.requires_grad) for n, p in model.named_parameters()],
        "all": [name for name, _ in model.named_parameters("m", remove_duplicate=False)],
        "own": [name for name, _ in model.named_parameters(recurse=False)],
        "buffers": [name for name, _ in model.named_buffers()],
        "state": list(model.state_dict()),
        "lengths": [len(model.body), len(model.blocks), len(model.heads), len(model.extras)],
    }


CHANGES = {
    "nothing": lambda lib, m: None,
    "freeze a slice": lambda lib, m: m.body[:2].requires_grad_(False),
    "eval a child": lambda lib, m: m.blocks.eval(),
    "apply": lambda lib, m: m.heads.apply(lambda child: child.train(False)),
    "slice": lambda lib, m: setattr(m, "body", m.body[1:]),
    "slice a list": lambda lib, m: setattr(m, "blocks", m.blocks[1:]),
    "add": lambda lib, m: setattr(m, "body", m.body + m.body[:1]),
    "replace": lambda lib, m: m.body.__setitem__(-1, lib.nn.PReLU()),
    "delete": lambda lib, m: m.body.__delitem__(0),
    "pop": lambda lib, m: (m.blocks.pop(1), m.heads.pop("b")),
    "insert": lambda lib, m: m.blocks.insert(1, lib.nn.Tanh()),
    "extend": lambda lib, m: m.body.append(lib.nn.Tanh()).extend([lib.nn.PReLU()]),
    "a gap": lambda lib, m: m.blocks.extend([None, lib.nn.PReLU()]),
    "update": lambda lib, m: m.heads.update([("c", lib.nn.Tanh()), ("b", lib.nn.PReLU())]),
    "clear": lambda lib, m: m.heads.clear(),
    "append a parameter": lambda lib, m: m.extras.append(lib.rt.ones(3)),
    "drop a parameter": lambda lib, m: setattr(m, "gain", None),
    "delete a buffer": lambda lib, m: delattr(m, "mean"),
    "fill a buffer": lambda lib, m: setattr(m, "later", lib.rt.ones(1)),
    "refill a buffer": lambda lib, m: [setattr(m, "mean", v) for v in (None, lib.rt.ones(1))],
    "look up": lambda lib, m: m.get_parameter("blocks.0.bias").requires_grad_(False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_structure(change):
    outlines = []
    for lib in TRAINRT, TORCH:
        model = assorted(lib)
        CHANGES[change](lib, model)
        outlines.append(outline(model))
    assert outlines[0] == outlines[1]


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (lambda lib, m: setattr(m, "gain", lib.rt.ones(2)), TypeError),
        (lambda lib, m: setattr(m, "body", lib.F.relu), TypeError),
        (lambda lib, m: m.body.append(lib.F.relu), TypeError),
        (lambda lib, m: m.body[3], IndexError),
        (lambda lib, m: m.heads["c"], KeyError),
        (lambda lib, m: m.heads.__delitem__("c"), KeyError),
        (lambda lib, m: m.heads.update({"train": lib.nn.Tanh()}), KeyError),
        (lambda lib, m: m.add_module("a.b", lib.nn.Tanh()), KeyError),
        (lambda lib, m: m.register_buffer("body", lib.rt.ones(1)), KeyError),
        (lambda lib, m: m.register_buffer("gain", lib.rt.ones(1)), KeyError),
        (lambda lib, m: m.get_submodule("body.7"), AttributeError),
        (lambda lib, m: m(lib.rt.ones(1)), NotImplementedError),
    ],
)
def test_errors(change, error):
    for lib in TRAINRT, TORCH:
        model = assorted(lib)
        with pytest.raises(error):
            change(lib, model)
        assert outline(model) == outline(assorted(lib))


def test_repr():
    def nested(nn):
        return nn.Sequential(nn.Linear(2, 3), nn.Sequential(nn.Identity(), nn.Linear(3, 1)))

    assert repr(nested(nn)) == repr(nested(TORCH.nn))


def test_state_dict_holds_read_only_copies():
    model = nn.Linear(2, 2)
    state = model.state_dict()
    model.weight.copy_(7)
    assert (state["weight"] != 7).all()
    for array in state["weight"], model.weight.numpy():
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0


def test_a_refused_state_dict_changes_nothing():
    model = nn.Linear(2, 2)
    before, weight = model.state_dict(), np.ones((2, 2))
    for state, message in [
        ({"weight": weight, "bias": np.ones(3)}, r"'bias' has shape \(3,\)"),
        ({"weight": weight}, r"missing keys \['bias'\]"),
        ({**before, "weight": weight, "other": weight}, r"unexpected keys \['other'\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.load_state_dict(state)
        assert_array_equal(model.weight.numpy(), before["weight"])
    assert model.load_state_dict({"weight": weight, "x": 1}, strict=False) == (["bias"], ["x"])
    assert_array_equal(model.weight.numpy(), weight)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_independent_and_keeps_its_ties(clone, rng):
    model, x = assorted(TRAINRT), normal(rng, 3, 2)
    expected = model.body(x)
    twin = clone(model)
    assert outline(twin) == outline(model)
    assert twin.blocks[2].weight is twin.body[2].weight
    model.body[2].bias.copy_(9)
    assert_array_equal(twin.body(x), expected)


def test_to_accepts_only_what_is_so():
    model = nn.Linear(1, 1)
    assert model.to("cpu") is model.to(np.float32) is model.to(TORCH.rt.device("cpu")) is model
    for target in "cuda", np.float64:
        with pytest.raises(ValueError, match=r"CPU|float32"):
            model.to(target)
