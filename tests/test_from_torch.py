"""What an imported module keeps, what may change after the import, and what is refused."""

import collections
import copy
import dataclasses
import math
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import trainrt as rt
from oracle import normal
from torch_import import check_import, check_outputs, check_steps
from trainrt.interop.unsupported import UnsupportedModelError


class Net(nn.Module):
    """A module whose forward is `function(self, ...)`."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(4))
        self.first = nn.Linear(4, 4)
        self.second = nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.again = self.first
        self.second.bias.requires_grad_(False)
        self.register_buffer("average", torch.zeros(4))
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("shift", torch.rand(4), persistent=False)
        self.table = torch.arange(4)

    def forward(self, x, gain=1.0):
        y = self.again(self.second(self.first(x).tanh())) * self.scale * gain
        if self.training:
            self.calls += 1
            with torch.no_grad():
                self.average = 0.9 * self.average + 0.1 * y.mean(0)
        return y - self.average + self.shift * self.table


def test_names_ties_buffers_and_flags_are_kept(rng):
    module, x = Stateful().eval(), normal(rng, 3, 4)
    module.first.train()
    before = copy.deepcopy(module.state_dict())
    model = rt.from_torch(module, (x,))
    for listing, detail in (
        ("parameters", "requires_grad"),
        ("buffers", "ndim"),
        ("modules", "training"),
    ):
        ours, theirs = (
            [(name, getattr(item, detail)) for name, item in getattr(m, f"named_{listing}")()]
            for m in (model, module)
        )
        assert ours == theirs
    assert model.second.weight is model.first.weight
    assert model.again is model.first
    assert (module.training, module.first.training) == (False, True)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    check_steps(model.train(), module.train(), [((x,), None)] * 3)


def test_weights_go_back(rng):
    module, x = Stateful(), normal(rng, 3, 4)
    model = rt.from_torch(module, (x,))
    check_steps(model, module, [((x,), None)] * 2)
    rt.copy_to_torch(model, module)
    assert module.calls == 2
    check_outputs(model.eval(), module.eval(), (x,))


def test_weights_that_do_not_fit_change_nothing(rng):
    module = Stateful()
    before = copy.deepcopy(module.state_dict())
    model = rt.from_torch(module, (normal(rng, 3, 4),))
    model.first.bias.fill_(7)
    model.second.weight = rt.nn.Parameter(np.ones((4, 4)))
    model.scale = rt.nn.Parameter(np.ones(5))
    with pytest.raises(ValueError, match=r"'scale' has shape \(5,\).*one tensor in PyTorch"):
        rt.copy_to_torch(model, module)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    with pytest.raises(TypeError, match=r"copy_to_torch\(model, torch_module\)"):
        rt.copy_to_torch(module, model)


def test_each_module_has_its_own_mode(rng):
    def block():
        def forward(self, x):
            x = self.shake(self.norm(x))
            return F.leaky_relu(x, 0.5 if self.training else 0.1) + x

        shake = Net(lambda self, x: x.sin() * x.shape[0] if self.training else x)
        return Net(forward, norm=nn.BatchNorm1d(3), shake=shake)

    def forward(self, x):
        y = self.b(self.a(x))
        return (y, self.extra(y)) if self.training else y.cos()

    module = Net(forward, a=block(), b=block(), extra=nn.BatchNorm1d(3))
    x = normal(rng, 5, 3)
    model = rt.from_torch(module, (x,))
    for _ in range(12):
        for ours, theirs in zip(model.modules(), module.modules(), strict=True):
            ours.training = theirs.training = bool(rng.integers(2))
        model.load_state_dict(module.state_dict())
        check_outputs(model, module, (x,))


def test_a_mode_that_was_never_exported_is_refused(rng):
    inner = Net(lambda self, x: x * (2 if self.training else 3))
    x = normal(rng, 2, 3)
    model = rt.from_torch(Net(lambda s, x: s.inner(x) if s.training else x, inner=inner), (x,))
    np.testing.assert_array_equal(model(x), 2 * x)
    model.inner.eval()
    with pytest.raises(RuntimeError, match=r"'inner' .* cannot have a mode of its own"):
        model(x)


def test_functional_dropout_follows_the_mode():
    x = np.ones((50, 40), np.float32)
    model = rt.from_torch(Net(lambda self, x: F.dropout(x, 0.25, self.training)).eval(), (x,))
    np.testing.assert_array_equal(model(x), x)
    assert (model.train()(x) == 0).mean() == pytest.approx(0.25, abs=0.04)


def test_copies_are_independent_and_need_no_pytorch(rng, tmp_path):
    x = normal(rng, 3, 4)
    model = rt.from_torch(Stateful().eval(), (x,))
    expected, twin = model(x), copy.deepcopy(model)
    (tmp_path / "model").write_bytes(pickle.dumps((model, x, expected)))
    model.scale.fill_(0)
    np.testing.assert_array_equal(twin(x), expected)
    script = (
        "import pickle, sys; sys.modules['torch'] = None\n"
        "model, x, expected = pickle.load(open('model', 'rb'))\n"
        "assert abs(model(x) - expected).max() < 1e-5"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_results_keep_their_containers(rng):
    @dataclasses.dataclass
    class Output(collections.OrderedDict):
        loss: object = None
        logits: object = None

    def forward(self, x):
        output = Output(logits=x + 1)
        output["logits"] = output.logits
        return {"scores": output, "parts": [x.max(1), None, x.shape[0]]}

    x = normal(rng, 4, 3)
    result = pickle.loads(pickle.dumps(rt.from_torch(Net(forward), (x[:2],))(x)))
    scores, (largest, nothing, rows) = result["scores"], result["parts"]
    assert scores.logits is scores["logits"] is scores[0]
    assert (scores.loss, nothing, rows, list(scores.keys())) == (None, None, 4, ["logits"])
    np.testing.assert_array_equal(scores.logits, x + 1)
    np.testing.assert_array_equal(largest.indices, x.argmax(1))


def test_arguments_must_be_the_examples(rng):
    x = normal(rng, 3, 4)
    model = rt.from_torch(Stateful().eval(), {"gain": 2.0, "x": torch.tensor(x)})
    np.testing.assert_array_equal(model(x, 2.0), model(gain=2.0, x=x.astype(float).tolist()))
    for args, kwargs, error, message in [
        ((x,), {}, TypeError, "imported with gain=2.0, but got 1.0"),
        ((), {"gain": 2.0}, TypeError, "with x as a tensor, but got none"),
        ((x, 2.0), {"mask": x}, TypeError, "imported with mask=None"),
        ((x[0], 2.0), {}, ValueError, r"2 axes, but got shape \(4,\)"),
    ]:
        with pytest.raises(error, match=message):
            model(*args, **kwargs)


def test_one_tensor_given_twice_makes_two_inputs(rng):
    x = torch.ones(2, 3)
    module = Net(lambda self, pair: pair[0] - pair[1]["b"])
    model = rt.from_torch(module, ((x, {"b": x}),))
    check_outputs(model, module, ((normal(rng, 4, 3), {"b": normal(rng, 4, 3)}),))


@pytest.mark.parametrize(
    ("function", "alike", "different"),
    [
        (lambda x: x + 1 if x.shape[1] > 5 else x, (3, 5), (2, 6)),
        (lambda x: -x if x.shape[1] == 1 else x, (1, 7), (4, 1)),
        (lambda x: sum(x[:, t] for t in range(x.shape[1])), (1, 4), (2, 5)),
        (lambda x: x / math.sqrt(x.shape[1]), (5, 4), (2, 9)),
        (lambda x: x / len(x), (2, 7), (3, 4)),
        (lambda x: sum(part.sum(1) for part in x.split(3, 1)), (5, 4), (2, 7)),
        (lambda x: sum(x.unbind(1)), (5, 4), (2, 7)),
    ],
)
def test_sizes_for_which_the_code_would_differ_are_refused(function, alike, different, rng):
    module = Net(lambda self, x: function(x))
    model = rt.from_torch(module, (normal(rng, 2, 4),))
    check_outputs(model, module, (normal(rng, *alike),))
    with pytest.raises(ValueError, match="the imported model needs"):
        model(normal(rng, *different))


@pytest.mark.parametrize("example_rows", [1, 3])
def test_both_sides_of_a_branch_for_one_row_are_imported(example_rows, rng):
    module = Net(lambda self, x, y: x - y if x.shape[0] == 1 else x * y)
    model = rt.from_torch(module, (normal(rng, example_rows, 4),) * 2)
    for rows in 1, 5, 2:
        check_outputs(model, module, (normal(rng, rows, 4), normal(rng, rows, 4)))


def test_code_after_squeeze_sees_the_rank_that_pytorch_would(rng):
    module = Net(lambda self, x: x.squeeze()[..., 0])
    model = rt.from_torch(module, (normal(rng, 1, 4, 3),))
    for rows in 1, 5:
        check_outputs(model, module, (normal(rng, rows, 2, 3),))


def test_sizes_that_an_op_clips_stay_right(rng):
    def forward(self, x):
        head = x[:, :5]
        return head / head.shape[1], x[:, 1::2].mean(1) * min(x.shape[1], 6)

    module = Net(forward)
    model = rt.from_torch(module, (normal(rng, 2, 8),))
    for length in 3, 5, 11:
        check_outputs(model, module, (normal(rng, 3, length),))


def test_layers_can_be_replaced_but_inlined_code_cannot(rng):
    x = normal(rng, 3, 4)
    body = nn.Sequential(Net(lambda self, x: x.exp()), nn.Linear(4, 2))
    model = rt.from_torch(Net(lambda self, x: self.body(x), body=body), (x,))
    model.body[-1] = rt.nn.Linear(4, 5)
    np.testing.assert_allclose(model(x), model.body[1](np.exp(x)), atol=1e-5)
    with pytest.raises(NotImplementedError, match="pass that PyTorch submodule to from_torch"):
        model.body(x)
    model.body[0] = rt.nn.Identity()
    with pytest.raises(RuntimeError, match=r"'body\.0' was replaced"):
        model(x)


def test_hooks_and_parametrizations_are_part_of_the_program(rng):
    module = nn.Sequential(nn.Linear(3, 4), nn.utils.parametrizations.weight_norm(nn.Linear(4, 2)))
    module[0].register_forward_hook(lambda layer, args, out: out.tanh())
    check_import(module, (normal(rng, 2, 3),), (normal(rng, 5, 3),))


def test_a_standard_layer_becomes_trainrts_own(rng):
    module, x = nn.GRU(3, 4, 2).double(), normal(rng, 5, 2, 3)
    model = rt.from_torch(module, (x,))
    assert type(model) is rt.nn.GRU
    check_outputs(model, module, (x,))


def test_one_error_lists_every_problem():
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, gradient: -gradient)

    module = nn.Sequential(
        Net(lambda self, x: x.digamma().cumprod(1) + (x.long() & 1)),
        Net(lambda self, x: Reverse.apply(x).digamma() if self.training else x.lgamma()),
        Net(lambda self, x: self.table(x.long()), table=nn.Embedding(5, 2, sparse=True)),
        nn.LSTM(2, 4, proj_size=3),
        Net(lambda self, out: out[0][out[0] > 0]),
    )
    with pytest.raises(UnsupportedModelError) as caught:
        rt.from_torch(module, (torch.ones(2, 3),))
    assert set(caught.value.problems) == {
        ("aten.digamma", "0"),
        ("aten.cumprod", "0"),
        ("aten.__and__ on integers", "0"),
        ("aten.digamma", "1"),
        ("aten.lgamma", "1"),
        ("the custom autograd.Function Reverse", "1"),
        ("aten.embedding with the argument sparse", "2.table"),
        ("aten.lstm with proj_size", "3"),
        ("aten.index with a result whose shape depends on the data", "4"),
    }


def test_state_outside_buffers_is_refused():
    def forward(self, x):
        self.steps += 1
        self.hidden = self.last_input = x + self.hidden
        return self.hidden * self.steps

    module = Net(forward, steps=0, hidden=torch.zeros(2, 3), last_input=torch.zeros(2, 3))
    with pytest.raises(UnsupportedModelError, match=r"outside a buffer: at steps, hidden\n"):
        rt.from_torch(module, (torch.ones(2, 3),))
    assert module.steps == 0


def test_packed_sequences_and_pythons_random_numbers_are_refused():
    def forward(self, x, lengths):
        return self.rnn(nn.utils.rnn.pack_padded_sequence(self.jitter(x), lengths, True))[1]

    module = Net(forward, jitter=Net(lambda self, x: x * random.random()), rnn=nn.GRU(3, 3))
    with pytest.raises(
        UnsupportedModelError, match=r"(?s)once: at jitter.*packed sequence: at rnn"
    ):
        rt.from_torch(module, (torch.ones(2, 4, 3), torch.tensor([4, 2])))


def test_an_examples_axes_of_length_one_may_broadcast(rng):
    module = Net(lambda self, x, scale: torch.cat([x * scale, scale.expand_as(x)], 1))
    model = rt.from_torch(module, (normal(rng, 2, 3), normal(rng, 2, 1)))
    check_outputs(model, module, (normal(rng, 5, 4), normal(rng, 5, 1)))


def test_a_reassigned_buffer_is_read_before_it_is_written():
    class Delay(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("last", torch.zeros(3))

        def forward(self, x):
            previous, self.last = self.last, x.sum(0)
            return previous

    x = np.ones((2, 3), np.float32)
    model = rt.from_torch(Delay(), (x,))
    assert [model(n * x)[0] for n in (1, 2, 3)] == [0, 2, 4]


def test_a_branch_on_data_is_located_and_the_module_is_left_alone():
    module = Net(lambda self, x: x if self.layer(x).sum() > 0 else -x, layer=nn.Linear(3, 2)).eval()
    with pytest.raises(UnsupportedModelError, match=r"tensor's data: at test_from_torch.py:\d+"):
        rt.from_torch(module, (torch.ones(2, 3),))
    assert not module.training
    assert module.layer(torch.ones(3)).shape == (2,)


@pytest.mark.parametrize(
    ("module", "example", "error", "message"),
    [
        (rt.nn.ReLU(), (), TypeError, "expected a torch.nn.Module, got trainrt"),
        (Stateful(), [torch.ones(2, 4)], TypeError, "expected a tuple of arguments"),
        (Stateful(), {"y": torch.ones(2, 4)}, TypeError, "does not fit forward"),
        (Stateful(), (torch.ones(2, 4), object()), TypeError, "gain is a object"),
        (Stateful(), (torch.ones(2, 5),), RuntimeError, "runs on the example"),
    ],
)
def test_bad_arguments(module, example, error, message):
    with pytest.raises(error, match=message):
        rt.from_torch(module, example)


def test_annotations_are_not_evaluated():
    class Doubling(nn.Module):
        def forward(self, x: Undefined) -> Undefined:  # noqa: F821
            return x * 2

    assert rt.from_torch(Doubling(), (torch.ones(2),))(np.ones(2)).tolist() == [2, 2]
