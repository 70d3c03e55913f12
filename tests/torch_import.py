"""Compares an imported module with the PyTorch module that it came from."""

import copy
from collections.abc import Mapping

import numpy as np
import torch

import trainrt as rt
from oracle import PRECISIONS, assert_close, to_torch


def tensors_in(output):
    if isinstance(output, Mapping | tuple | list):
        items = output.values() if isinstance(output, Mapping) else output
        return [leaf for item in items for leaf in tensors_in(item)]
    return [output] if hasattr(output, "shape") else []  # not None, or a decoder's cache


def call(model, inputs):
    return model(**inputs) if isinstance(inputs, dict) else model(*inputs)


def twins_of(module):
    return [copy.deepcopy(module).to(dtype) for dtype in PRECISIONS]


def check_outputs(model, module, inputs):
    expected = [
        tensors_in(call(twin, to_torch(inputs, dtype)))
        for twin, dtype in zip(twins_of(module), PRECISIONS, strict=True)
    ]
    for results in zip(tensors_in(call(model, inputs)), *expected, strict=True):
        assert_close(*results, "output")


def any_loss(output, _):
    return sum((x * x + x).mean() for x in tensors_in(output) if x.is_floating_point())


def check_steps(model, module, batches, *, loss=any_loss, lr=0.02, kernels="auto"):
    """SGD on (inputs, target) batches gives PyTorch's losses and state."""
    trainer = rt.Trainer(model, loss, rt.optim.SGD(model.parameters(), lr=lr), kernels=kernels)
    losses = np.array([trainer.step(x, y) for x, y in batches])
    twins = twins_of(module)
    expected = [
        torch_losses(twin, to_torch(tuple(batches), dtype), loss, lr)
        for twin, dtype in zip(twins, PRECISIONS, strict=True)
    ]
    assert_close(losses, *expected, "losses")
    states = [twin.state_dict() for twin in twins]
    assert list(model.state_dict()) == list(states[0])
    # All together: a gradient that is zero but for rounding has no scale of its own.
    assert_close(
        *(
            np.concatenate([np.asarray(x, np.float64).ravel() for x in state.values()]).astype(kind)
            for state, kind in zip([model.state_dict(), *states], "fdf", strict=True)
        ),
        "state",
    )
    return trainer


def torch_losses(module, batches, loss, lr):
    optimizer, losses = torch.optim.SGD(module.parameters(), lr=lr), []
    for x, y in batches:
        optimizer.zero_grad()
        value = loss(call(module, x), y)
        value.backward()
        optimizer.step()
        losses.append(value.item())
    return np.array(losses)


def check_import(module, example, *others, kernels="auto"):
    """Imports on one set of inputs, then runs and trains on the others."""
    model = rt.from_torch(module, to_torch(example, torch.float32))
    check_outputs(model.eval(), module.eval(), others[0])
    batches = [(inputs, None) for inputs in others]
    return check_steps(model.train(), module.train(), batches, kernels=kernels)
