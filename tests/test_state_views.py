"""Reads and writes of parameters outside a trace, against PyTorch."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest
import torch

import trainrt as rt
from oracle import TORCH, TRAINRT, normal
from trainrt import nn
from trainrt.frontend.trace import Trace


@pytest.mark.parametrize(
    "source",
    [
        "p.view(-1)[[0, 7]] = 0",
        "p.data[0][1] = 5",
        "p.data.T[0] = 1",
        "p.T.transpose(0, 1)[0] = 1",
        "for row in p.data: row /= 2",
        "for element in p.data[1]: element *= 3",
        "p[1:, ::2].zero_()",
        "p[1].data.mul_(2).add_(p[0], alpha=0.5)",
        "p[0].data -= p.data[1]",
        "p.data[:2] += p.data[2:]",
        "p.diagonal().fill_(7)",
        "p.chunk(2)[1].t()[0].clamp_(min=0)",
        "p.unbind(dim=1)[2].copy_(p[:, 0])",
        "p[1:3].flatten()[4:8].neg_()",
        "p[0].view(2, 3).unsqueeze(0).permute(2, 0, 1)[1] = 4",
        "p.T.reshape(-1)[0] = 9",
        "p[0].clone()[0] = 9",
        "p[[0, 1]][0] = 9",
        "rt.narrow(p, 1, 2, 2).zero_()",
        "rt.as_tensor(p)[0] = 3",
        "rt.detach(p).abs_()",
        "p[:0].zero_()",
        "nn.init.constant_(p[2:], 0.5); nn.init.eye_(p[:2])",
        "row = p[0]; p.data += 1; p[1] = row",
        "backup = p.data; p.data = p.data * 0; p.data = backup",
        "backup = p.detach(); p.data = p.data + 1; p.data -= backup",
        "p.data.index_fill_(1, rt.tensor([0, -1]), 2.0)",
    ],
)
def test_write_matches_pytorch(source, rng):
    trainrt_version, torch_version, x = nn.Linear(6, 4), torch.nn.Linear(6, 4), normal(rng, 3, 6)
    trainrt_version.load_state_dict(torch_version.state_dict())
    trainrt_version(x)  # packs the weight, which the write must invalidate
    for lib, layer in (TRAINRT, trainrt_version), (TORCH, torch_version):
        with lib.rt.no_grad():
            exec(source, {"p": layer.weight, "rt": lib.rt, "nn": lib.nn})
    np.testing.assert_allclose(
        trainrt_version.weight.numpy(), torch_version.weight.detach(), rtol=1e-6
    )
    np.testing.assert_allclose(
        trainrt_version(x), torch_version(torch.tensor(x)).detach(), atol=1e-5
    )


@pytest.mark.parametrize(
    "source",
    [
        "np.copyto(p[0], 1)",
        "p[0].fill(1)",
        "np.asarray(p[0])[0] = 1",
        "np.add(p[0], 1, out=p[0])",
        "p[0].expand(2, 3).zero_()",
        "p.T.view(-1)[0] = 1",
        "p[0].data = np.ones(3)",
        "p.data = np.ones(3)",
        "row = p[0]; p.data = np.zeros((2, 3)); row += 1",
        "view = p.data[0]; rt.compile(lambda: view.zero_())()",
    ],
)
def test_write_that_cannot_be_honoured_raises(source):
    parameter = nn.Parameter(np.zeros((2, 3)))
    with pytest.raises((ValueError, RuntimeError)):
        exec(source, {"p": parameter, "np": np, "rt": rt})
    assert not parameter.numpy().any()


def test_view_acts_as_an_array():
    array = np.arange(6, dtype=np.float32).reshape(2, 3)
    parameter = nn.Parameter(array)
    view = parameter.T
    assert type(view @ array) is np.ndarray
    assert (view.size, np.std(view), repr(view)) == (6, array.std(), repr(array.T))
    np.testing.assert_allclose(view.std(), array.std(ddof=1), rtol=1e-6)  # as in PyTorch
    np.testing.assert_array_equal(np.unique(parameter[0]), array[0])
    np.testing.assert_array_equal(torch.tensor(parameter), array)
    for duplicate in view.copy(), copy.deepcopy(view), pickle.loads(pickle.dumps(view)):
        duplicate += 1
        np.testing.assert_array_equal(duplicate, array.T + 1)
    np.testing.assert_array_equal(parameter.numpy(), array)


def test_detached_parameter_is_live_and_passes_no_gradient():
    model, x = nn.Linear(1, 1, bias=False), np.ones((1, 1))
    model.anchor = model.weight.detach()
    model.weight.fill_(3)
    assert list(model.state_dict()) == ["weight"]
    optimizer = rt.optim.SGD(model.parameters(), lr=0.5)
    trainer = rt.Trainer(model, lambda output, y: (output * model.anchor).sum(), optimizer)
    assert [trainer.step(x, None), trainer.step(x, None)] == [9, 1.5**2]
    duplicate = copy.deepcopy(model)
    duplicate.weight.fill_(4)
    assert (duplicate.anchor.item(), model.anchor.item()) == (4, 0.75)


def test_view_taken_before_the_trace_is_rejected():
    parameter = nn.Parameter(np.ones((2, 2)))
    transposed = parameter.T
    with pytest.raises(TypeError, match="take the view inside forward"):
        rt.compile(lambda x: x @ transposed)(np.ones(2))


@pytest.mark.counts_traces
def test_methods_on_many_parameters_share_a_trace(monkeypatch):
    parameters = [nn.Parameter(np.ones((2 + index % 5, 3))) for index in range(100)]
    parameters[0].data.mul_(2).add_(parameters[0], alpha=0.5)
    traces, initialize = [], Trace.__init__
    monkeypatch.setattr(Trace, "__init__", lambda *args: traces.append(initialize(*args)))
    for parameter in parameters[1:]:
        parameter.data.mul_(2).add_(parameter, alpha=0.5)
    assert all((parameter.numpy() == 3).all() for parameter in parameters)
    assert not traces


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Embedding(2000, 2000),
        lambda: nn.Linear(2000, 2000),
        lambda: nn.init.trunc_normal_(nn.Linear(2000, 2000).weight),
        lambda: nn.init.eye_(nn.Linear(2000, 2000).weight),
        lambda: nn.init.sparse_(nn.Linear(2000, 2000).weight, 0.5),
    ],
)
def test_initialization_allocates_the_weight_once(build):
    tracemalloc.start()
    try:
        build()
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 1 <= peak_bytes / (2000 * 2000 * 4) < 1.3
