"""Registration order, state dicts and mode switches."""

import contextlib
import inspect
import itertools
import subprocess
import sys

import numpy as np
import pytest
import torch

from oracle import TORCH, TRAINRT
from trainrt import nn
from trainrt.nn.eval_mode import call_in_eval_mode


@pytest.mark.parametrize(
    "source",
    [
        "m.a = None; m.b = layer(); m.a = layer()",
        "m.a = 1; m.b = parameter(); m.a = parameter()",
        "m.a = layer(); m.b = layer(); m.a = None; m.a = layer()",
        "m.a = parameter(); m.b = parameter(); m.a = None; m.a = parameter()",
        "m.register_parameter('a', None); m.b = parameter(); m.a = parameter()",
        "m.add_module('a', None); m.b = layer(); m.a = layer()",
        "m.register_buffer('a', None); m.register_buffer('b', ones * 2); m.a = ones",
        "m.register_buffer('a', ones, False); m.b = parameter(); m.a = parameter()",
        "m.register_buffer('a', ones, False); m.a = None; m.a = ones",
        "m.register_buffer('a', ones, False); del m.a; m.a = nn.Buffer(ones)",
        "m.register_buffer('a', None); del m.a; m.a = ones",
        "m.a = nn.Buffer(ones, persistent=False); m.b = nn.Buffer(ones)",
        "m.a = nn.Linear(1, 1, bias=False); m.a.scale = parameter(); m.a.bias = parameter()",
        "m.a = nn.BatchNorm1d(1, track_running_stats=False); m.a.running_mean = ones",
    ],
)
def test_member_order_matches_pytorch(source):
    def get_names(lib):
        module, ones = lib.nn.Module(), lib.rt.ones(1)
        names = {"m": module, "nn": lib.nn, "ones": ones, "layer": lambda: lib.nn.Linear(1, 1)}
        exec(source, names | {"parameter": lambda: lib.nn.Parameter(ones)})
        members = module.named_parameters(), module.named_buffers(), module.state_dict().items()
        return [[name for name, _ in each] for each in members]

    assert get_names(TRAINRT) == get_names(TORCH)


def test_array_cannot_replace_an_absent_bias():
    with pytest.raises(TypeError, match="'bias' is a parameter"):
        nn.Linear(1, 1, bias=False).bias = np.ones(1)


def test_batch_count_is_optional_only_in_old_state_dicts():
    model = nn.Sequential(nn.BatchNorm1d(2))
    model[0].num_batches_tracked.fill_(7)
    state = torch.nn.Sequential(torch.nn.BatchNorm1d(2)).state_dict()
    del state["0.num_batches_tracked"]
    with pytest.raises(RuntimeError, match="num_batches_tracked"):
        model.load_state_dict(state)
    assert model.load_state_dict(dict(state)) == ([], [])
    assert model[0].num_batches_tracked.item() == 7
    model.load_state_dict({**state, "0.num_batches_tracked": np.array([3])})
    assert model[0].num_batches_tracked.item() == 3


def test_state_dict_overrides_are_rejected():
    with pytest.raises(TypeError, match="get_extra_state"):
        type("Extra", (nn.Module,), {"get_extra_state": lambda self: 1})
    child = type("Filtered", (nn.Module,), {"state_dict": lambda self: {}})()
    with pytest.raises(TypeError, match="'0' overrides state_dict"):
        nn.Sequential(child).state_dict()


@contextlib.contextmanager
def interrupt_at_call(call_index):
    """Raises KeyboardInterrupt on entry to a Python function, as a signal handler can."""
    counter = itertools.count()

    def count_call(frame, event, argument):
        if frame.f_code.co_flags & inspect.CO_GENERATOR:  # closing one would discard the error
            return
        if "trainrt" in frame.f_globals["__name__"] and next(counter) == call_index:
            raise KeyboardInterrupt

    outer = sys.gettrace()
    sys.settrace(count_call)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield
    finally:
        sys.settrace(outer)


class CustomMode(nn.Dropout):
    def train(self, mode=True):
        return super().train(mode)


@pytest.mark.parametrize("layer_type", [nn.Dropout, CustomMode])
def test_interrupt_leaves_no_mixture_of_modes(layer_type):
    model = nn.Sequential(nn.Dropout(), nn.Sequential(layer_type()), nn.Dropout().eval())

    def get_modes():
        return [module.training for module in modules]

    modules = list(model.modules())
    initial_modes = get_modes()
    for call_index in range(600):
        with interrupt_at_call(call_index):
            assert not any(call_in_eval_mode([model], get_modes))
        assert get_modes() == initial_modes
    for call_index in range(300):
        model.train()
        with interrupt_at_call(call_index):
            model.eval()
        assert len(set(get_modes())) == 1
    assert not model.training


@pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports are new in Python 3.15")
def test_compile_under_lazy_imports():
    source = "import trainrt as rt; assert rt.compile(lambda x: x * 2)([1.0]).item() == 2"
    command = [sys.executable, "-X", "lazy_imports=all", "-c", source]
    assert subprocess.run(command, check=False, timeout=120).returncode == 0
