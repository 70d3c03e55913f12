"""Compares trainrt with PyTorch in float64.

Code under test is written once, against a namespace `lib`: `lib.rt` (trainrt or torch), `lib.nn`,
`lib.F` and `lib.optim`. trainrt's error may be ten times PyTorch's own in float32.
"""

import itertools
from types import SimpleNamespace

import numpy as np
import torch

import trainrt as rt

TRAINRT = SimpleNamespace(rt=rt, nn=rt.nn, F=rt.nn.functional, optim=rt.optim)
TORCH = SimpleNamespace(rt=torch, nn=torch.nn, F=torch.nn.functional, optim=torch.optim)
PRECISIONS = (torch.float64, torch.float32)
EPSILON = np.finfo(np.float32).eps


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def to_torch(tree, dtype=torch.float64):
    if isinstance(tree, tuple):
        return tuple(to_torch(item, dtype) for item in tree)
    if isinstance(tree, dict):
        return {key: to_torch(item, dtype) for key, item in tree.items()}
    if not isinstance(tree, np.ndarray):
        return tree
    tensor = torch.tensor(tree)
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def leaves(tree):
    if isinstance(tree, tuple | list):
        return [leaf for item in tree for leaf in leaves(item)]
    return [tree]


def assert_close(actual, exact, single, what="result"):
    """`exact` and `single` are PyTorch's results in float64 and float32."""
    exact, single = (np.asarray(t.detach() if torch.is_tensor(t) else t) for t in (exact, single))
    actual = np.asarray(actual)
    assert actual.shape == exact.shape, what
    assert actual.dtype.kind == exact.dtype.kind, what
    if exact.dtype.kind != "f":
        np.testing.assert_array_equal(actual, exact, err_msg=what)
        return
    finite = np.isfinite(single) & np.isfinite(exact)
    own_error = np.abs(single[finite] - exact[finite]).max(initial=0)
    rounding = EPSILON * np.abs(exact[finite]).max(initial=0)
    tolerance = 10 * max(own_error, rounding, np.finfo(np.float32).tiny)
    expected = np.where(finite, exact, single)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, err_msg=what)


def mixes(items):
    """Every non-empty subset of a few items. Of many: each alone, all but each, and all."""
    sizes = range(1, len(items) + 1) if len(items) <= 4 else (1, len(items) - 1, len(items))
    return [mix for size in sizes for mix in itertools.combinations(items, size)]


def check_function(function, *arrays, kernels="auto", reference=None):
    """`function(lib, *tensors)` has PyTorch's values, and its gradients under every mix of frozen
    and differentiated arguments. `reference` stands in for it where PyTorch spells it otherwise."""

    def ours(*tensors):
        return tuple(leaves(function(TRAINRT, *tensors)))

    floats = [i for i, a in enumerate(arrays) if isinstance(a, np.ndarray) and a.dtype.kind == "f"]
    outputs = rt.compile(ours, kernels=kernels)(*arrays)
    rng = np.random.default_rng(1)
    cotangents = tuple(normal(rng, *output.shape) for output in outputs)

    values, gradients = [], []
    for dtype in PRECISIONS:
        tensors = to_torch(arrays, dtype)
        inputs = [tensors[i].requires_grad_() for i in floats]
        values.append(leaves((reference or function)(TORCH, *tensors)))
        pairs = zip(values[-1], to_torch(cotangents, dtype), strict=True)
        torch.autograd.backward(
            [(y * g).sum() for y, g in pairs if y.requires_grad]
            or torch.zeros((), requires_grad=True)
        )
        gradients.append([torch.zeros_like(x) if x.grad is None else x.grad for x in inputs])

    for results in zip(outputs, *values, strict=True):
        assert_close(*results, "inference output")
    for mix in mixes(floats):
        outputs, pullback = rt.vjp(ours, *arrays, wrt=mix, kernels=kernels)
        for results in zip(outputs, *values, strict=True):
            assert_close(*results, f"output with wrt={mix}")
        for position, gradient in zip(mix, pullback(cotangents), strict=True):
            expected = [each[floats.index(position)] for each in gradients]
            assert_close(gradient, *expected, f"gradient {position} with wrt={mix}")


def twin_models(build):
    """`build(lib)` in trainrt, PyTorch float64 and PyTorch float32, with the same weights."""
    single, exact, ours = build(TORCH), build(TORCH).double(), build(TRAINRT)
    for model in exact, ours:
        model.load_state_dict(single.state_dict())
    return ours, exact, single


def check_training(build, loss, optimizer, batches, *, frozen=(), kernels="auto"):
    """Trains `build(lib)` with `loss(lib, output, y)` and `optimizer(lib, parameters)` on (x, y)
    batches. The first gradients, every loss and the final state must be PyTorch's. `frozen` names
    parameters. Returns the trainer."""
    ours, *twins = models = twin_models(build)
    for model in models:
        for name in frozen:
            dict(model.named_parameters())[name].requires_grad_(False)
    trainer = rt.Trainer(
        ours,
        lambda out, y: loss(TRAINRT, out, y),
        optimizer(TRAINRT, ours.parameters()),
        kernels=kernels,
    )
    gradients = trainer.gradients(*batches[0])[1]
    losses = np.array([trainer.step(x, y) for x, y in batches])

    twin_losses, twin_gradients = [], []
    for model, dtype in zip(twins, PRECISIONS, strict=True):
        stepper, history = optimizer(TORCH, model.parameters()), []
        for x, y in to_torch(tuple(batches), dtype):
            stepper.zero_grad()
            value = loss(TORCH, model(*x) if isinstance(x, tuple) else model(x), y)
            value.backward()
            if not history:
                named = model.named_parameters()
                twin_gradients.append({n: p.grad.clone() for n, p in named if p.grad is not None})
            stepper.step()
            history.append(value.item())
        twin_losses.append(np.array(history))

    assert gradients.keys() == twin_gradients[0].keys()
    for name, gradient in gradients.items():
        assert_close(gradient, *(each[name] for each in twin_gradients), f"gradient of {name}")
    assert_close(losses, *twin_losses, "losses")
    states = [model.state_dict() for model in twins]
    assert list(ours.state_dict()) == list(states[0])
    for name, array in ours.state_dict().items():
        assert_close(array, *(state[name] for state in states), name)
    return trainer
