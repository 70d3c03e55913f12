"""Compares a recurrent layer's results and gradients with PyTorch's."""

import numpy as np
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import trainrt as rt
from oracle import PRECISIONS, assert_close, leaves, mixes, normal, to_torch, twin_models

CELLS = {
    "tanh": lambda nn, *sizes, **options: nn.RNN(*sizes, **options),
    "relu": lambda nn, *sizes, **options: nn.RNN(*sizes, nonlinearity="relu", **options),
    "lstm": lambda nn, *sizes, **options: nn.LSTM(*sizes, **options),
    "gru": lambda nn, *sizes, **options: nn.GRU(*sizes, **options),
}


def random_states(rng, cell, *shape):
    return [normal(rng, *shape) for _ in range(2 if cell == "lstm" else 1)]


def as_hx(states):
    return tuple(states) if len(states) == 2 else next(iter(states), None)


class _WithInputs(rt.nn.Module):
    """Holds a layer's inputs as parameters, so that one call gives every gradient."""

    def __init__(self, layer, inputs):
        super().__init__()
        self.layer, self.names = layer, tuple(inputs)
        for name, array in inputs.items():
            setattr(self, name, rt.nn.Parameter(array))

    def forward(self, lengths):
        x, *states = (getattr(self, name) for name in self.names)
        return leaves(self.layer(x, as_hx(states), lengths))


def _run_torch(layer, inputs, lengths):
    x, *states = inputs
    if lengths is None:
        return leaves(layer(x, as_hx(states)))
    packed = pack_padded_sequence(x, lengths.tolist(), layer.batch_first, enforce_sorted=False)
    output, state = layer(packed, as_hx(states))
    time = x.shape[layer.batch_first]
    return leaves([pad_packed_sequence(output, layer.batch_first, total_length=time)[0], state])


def _weighted_sum(results, weights):
    return sum((result * weight).sum() for result, weight in zip(results, weights, strict=True))


def check_layer(
    cell,
    shape,
    hidden,
    kernels,
    rng,
    *,
    state=False,
    lengths=None,
    scale=1.0,
    every_mix=False,
    **options,
):
    """Checks inference and training on an input of this shape. With `lengths`, its padding is NaN.
    With `every_mix`, inputs and parameters are also frozen in turn."""
    ours, *twins = twin_models(lambda lib: CELLS[cell](lib.nn, shape[-1], hidden, **options))
    inputs = {"x": scale * normal(rng, *shape)}
    if lengths is not None:
        samples = inputs["x"] if ours.batch_first else inputs["x"].swapaxes(0, 1)
        samples[np.arange(samples.shape[1]) >= lengths[:, None]] = np.nan
    if state:
        batch = [shape[not ours.batch_first]] if len(shape) == 3 else []
        count = ours.num_layers * (1 + ours.bidirectional)
        inputs.update(zip("hc", random_states(rng, cell, count, *batch, hidden), strict=False))
    model = _WithInputs(ours, inputs)
    results = rt.compile(model, kernels=kernels)(lengths)
    cotangents = tuple(normal(rng, *result.shape) for result in results)

    values, gradients = [], []
    for twin, dtype in zip(twins, PRECISIONS, strict=True):
        tensors = {name: x.requires_grad_() for name, x in to_torch(inputs, dtype).items()}
        values.append(_run_torch(twin, tensors.values(), lengths))
        tensors.update(twin.named_parameters("layer"))
        loss = _weighted_sum(values[-1], to_torch(cotangents, dtype))
        found = torch.autograd.grad(loss, list(tensors.values()))
        gradients.append(dict(zip(tensors, found, strict=True)))

    for each in zip(results, *values, strict=True):
        assert_close(*each, "inference result")
    trainer = rt.Trainer(
        model,
        lambda results, weights: (_weighted_sum(results, weights), results),
        rt.optim.SGD(model.parameters(), 0.0),
        kernels=kernels,
    )
    names = list(gradients[0])
    for mix in mixes(names) if every_mix else [names]:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name in mix)
        found = trainer.gradients((lengths,), cotangents)[1]
        assert found.keys() == set(mix)
        for name in mix:
            assert_close(found[name], *(each[name] for each in gradients), f"{name} among {mix}")
    for each in zip(trainer.step((lengths,), cotangents)[1], *values, strict=True):
        assert_close(*each, "training result")
