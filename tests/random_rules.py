"""The steps that random graphs are made of, each written once for both trainrt and PyTorch.

A rule looks at a tensor's shape and returns a step that works for other sizes too, so one model
serves several shapes. To cover a new op, add a rule here or in random_layers.py.
"""

import numpy as np
import torch

from oracle import TORCH

CLASSES = 6
# Kinks lie here, where no cancellation lands, so rounding never picks another branch.
KINK = 0.2371

RULES = []


def rule(weight=1):
    return lambda function: RULES.extend([function] * weight) or function


def with_dense_gradient(s, y):
    """PyTorch 2.13's batch norm disagrees with finite differences for some strided cotangents."""
    if s.lib is TORCH and y.requires_grad:
        y.register_hook(lambda g: g.clone(memory_format=torch.contiguous_format))
    return y


def along(axis, index):
    return (slice(None),) * axis + (index,)


def without_ties(s, x, axis):
    ramp = s.lib.rt.arange(x.shape[axis]).to(x.dtype) * KINK
    return x + ramp.reshape(x.shape[axis], *[1] * (x.ndim - axis - 1))


UNARY = [
    lambda lib, x: x.tanh(),
    lambda lib, x: x.sigmoid(),
    lambda lib, x: (x - KINK).relu(),
    lambda lib, x: (x + KINK).abs(),
    lambda lib, x: x.clamp(-3 * KINK, KINK),
    lambda lib, x: x.sin().exp(),
    lambda lib, x: (x * x + 1).log(),
    lambda lib, x: (x.square() + 1).rsqrt(),
    lambda lib, x: 0.5 - x.erf(),
    lambda lib, x: lib.F.gelu(x),
    lambda lib, x: lib.F.silu(x) + lib.F.softplus(x),
    lambda lib, x: lib.F.elu(lib.F.leaky_relu(x - KINK)),
    lambda lib, x: lib.F.mish(x) + lib.F.logsigmoid(x) + lib.F.softsign(x),
    lambda lib, x: lib.F.selu(x - KINK) + lib.F.celu(x) + lib.F.hardsigmoid(x + KINK),
    lambda lib, x: lib.F.gelu(x, approximate="tanh") + lib.F.hardtanh(x + KINK),
    lambda lib, x: x.atan().expm1() + x.square().log1p(),
    lambda lib, x: (x.cos() + 2) ** 1.5 + (x + KINK).floor(),
    lambda lib, x: x.tanh().tan() + (x.sin() / 2).atanh(),
    lambda lib, x: (x * x + 1).log2() + (x.cos() + 2).log10() + (x * x + 1).reciprocal(),
    lambda lib, x: (
        x * (x + KINK).sign() + (x + KINK).ceil() + (x + KINK).round() - (x + KINK).trunc()
    ),
    lambda lib, x: (x + KINK).fmod(2) + (x + KINK).remainder(2) + x.nan_to_num(),
    lambda lib, x: x * lib.rt.logical_xor(x >= KINK, x.isnan() | ~(x <= 3 * KINK)),
    lambda lib, x: -x,
    lambda lib, x: x.clone(),
    lambda lib, x: x.detach(),
    lambda lib, x: x * x.detach().cos(),
    lambda lib, x: x.masked_fill(x > KINK, 0.5),
    lambda lib, x: x + lib.rt.ones_like(x),
    lambda lib, x: x / (x.numel() + 1),
]
BINARY = [
    lambda lib, x, y: x + y,
    lambda lib, x, y: x - y,
    lambda lib, x, y: x * y.tanh(),
    lambda lib, x, y: x / (y * y + 1),
    lambda lib, x, y: lib.rt.maximum(x, y + KINK),
    lambda lib, x, y: lib.F.mse_loss(x + 0 * y, y + 0 * x, reduction="sum").tanh(),
    lambda lib, x, y: lib.F.binary_cross_entropy_with_logits(x + y, (x - y).sigmoid()),
    lambda lib, x, y: lib.rt.minimum(x, y + KINK) + lib.rt.logaddexp(x, y),
    lambda lib, x, y: lib.rt.lerp(x, y, 0.3) + (x.cos() + 2).pow(y.sin()),
    lambda lib, x, y: lib.rt.where(x > KINK, x, y),
]


@rule(3)
def unary(g, shape):
    function = g.choice(UNARY)
    return lambda s, x: function(s.lib, x)


@rule(5)
def binary(g, shape):
    function, other = g.choice(BINARY), g.partner(lambda o: np.broadcast_shapes(o, shape) or True)
    return lambda s, x: function(s.lib, x, s.values[other])


@rule(2)
def scale(g, shape):
    weight = g.weight(*g.choice([(), shape[-1:], (1,) * len(shape)]))
    return lambda s, x: x * s.weight(weight)


@rule()
def without_gradient(g, shape):
    def step(s, x):
        with s.lib.rt.no_grad():
            gate = x.sigmoid()
        return x * gate

    return step


@rule(3)
def permute(g, shape):
    order = g.sample(range(len(shape)), len(shape))
    return lambda s, x: x.permute(order)


@rule(2)
def flatten(g, shape):
    start, end = sorted((g.axis(shape), g.axis(shape)))
    return lambda s, x: x.flatten(start, end)


@rule(2)
def reshape_like(g, shape):
    other = g.partner(lambda o: o != shape and np.prod(o) == np.prod(shape))
    return lambda s, x: x.reshape(s.values[other].shape)


@rule()
def expand(g, shape):
    axis, count = g.randrange(len(shape) + 1), g.choice([1, 2, None])

    def step(s, x):
        sizes = (*x.shape[:axis], count or s.labels.shape[0], *x.shape[axis:])
        return x.unsqueeze(axis).expand(sizes)

    return step


@rule(3)
def cut(g, shape):
    parts = [0, -1, None, *np.s_[1:, :-1, ::2, 1::3, :2, -2:, :1, :0]]
    key = along(g.axis(shape), g.choice(parts))
    return lambda s, x: x[key]


@rule(2)
def noise(g, shape):
    """PyTorch draws other numbers. So they cancel, but only if every kernel that reads them, on
    any thread, forward, backward or recomputed, sees the same ones."""
    draw = g.choice(
        [
            lambda lib, x: lib.F.dropout(lib.rt.ones_like(x)),
            lambda lib, x: lib.F.dropout1d(lib.rt.ones_like(x).reshape(1, -1, 1)).reshape(x.shape),
            lambda lib, x: lib.rt.rand_like(x) - 0.5,
            lambda lib, x: lib.rt.randn_like(x),
            lambda lib, x: lib.rt.bernoulli(x.detach().sigmoid()),
        ]
    )

    def step(s, x):
        if x.numel() == 0:
            raise ValueError("there is nothing to draw")
        drawn = draw(s.lib, x)
        return x * (drawn > 0) + x * (drawn.flatten().flip(0) <= 0).flip(0).reshape(x.shape)

    return step


@rule(2)
def one_position(g, shape):
    """Of an earlier layer's output, which nothing else may read."""
    weight, key = g.weight(5, shape[-1]), along(g.axis(shape[:-1]), g.choice([0, -1]))
    return lambda s, x: s.lib.F.linear(x, s.weight(weight)).unsqueeze(-1).tanh().squeeze(-1)[key]


@rule()
def by_index(g, shape):
    axis, scatters = g.axis(shape), g.random() < 0.5

    def step(s, x):
        order = s.lib.rt.arange(x.shape[axis]).flip(0)
        if not scatters:
            return x.index_select(axis, order // 2)
        places = order.reshape(-1, *[1] * (x.ndim - axis - 1)).expand(x.shape)
        return s.lib.rt.zeros_like(x).scatter(axis, places, x)

    return step


@rule()
def chunk(g, shape):
    axis = g.axis(shape)
    return lambda s, x: s.lib.rt.cat(x.chunk(2, axis)[::-1], axis)


@rule()
def overwrite(g, shape):
    key = along(g.axis(shape), g.choice([0, *np.s_[1:, ::2]]))
    other = g.partner(lambda o: o == shape)

    def step(s, x):
        result = x.clone()
        result[key] = s.values[other][key].tanh()
        return result

    return step


@rule(2)
def cat(g, shape):
    axis = g.axis(shape)

    def fits(other):
        return len(other) == len(shape) and all(np.delete(np.equal(other, shape), axis))

    others = [g.partner(fits) for _ in range(g.randint(0, 2))]
    return lambda s, x: s.lib.rt.cat([x, *(s.values[i] for i in others)], axis)


@rule()
def stack(g, shape):
    axis, other = g.randrange(len(shape) + 1), g.partner(lambda o: o == shape)
    return lambda s, x: s.lib.rt.stack([x, s.values[other]], axis)


@rule(3)
def reduce(g, shape):
    name, keepdim = g.choice(["sum", "mean"]), g.random() < 0.5
    axes = tuple({g.axis(shape), g.axis(shape)})
    return lambda s, x: getattr(x, name)(axes, keepdim=keepdim)


@rule(2)
def normalise(g, shape):
    axis = g.axis(shape)
    return lambda s, x: (
        (x - x.mean(axis, keepdim=True)) / (x.var(axis, correction=0, keepdim=True) + 1).sqrt()
    )


@rule(2)
def layer_norm(g, shape):
    inner = shape[-g.randint(1, 2) :]
    weight, bias = (g.choice([None, g.weight(*inner)]) for _ in range(2))
    return lambda s, x: s.lib.F.layer_norm(
        x, inner, weight and s.weight(weight), bias and s.weight(bias), eps=0.1
    )


@rule(2)
def batch_norm(g, shape):
    weight, bias = g.weight(shape[1]), g.weight(shape[1])

    def step(s, x):
        if x.shape[1] != shape[1]:  # PyTorch does not check this when the input is empty
            raise ValueError("the weights do not fit")
        affine = s.weight(weight), s.weight(bias)
        x = x.contiguous()  # PyTorch 2.13 has a wrong gradient for some permuted inputs
        y = s.lib.F.batch_norm(x, None, None, *affine, training=True, eps=0.1)
        return with_dense_gradient(s, y)

    return step


@rule()
def pad(g, shape):
    widths = [g.randint(0, 2) for _ in range(g.choice([2, 2 * len(shape)]))]
    return lambda s, x: s.lib.F.pad(x, widths, value=0.5)


@rule(3)
def scan(g, shape):
    axis, name = g.axis(shape), g.choice(["softmax", "log_softmax", "cumsum", "logsumexp"])
    return lambda s, x: getattr(x, name)(axis)


@rule()
def largest(g, shape):
    axis, with_indices = g.axis(shape), g.random() < 0.5

    def step(s, x):
        x = without_ties(s, x, axis)
        return x.max(axis)[0] if with_indices else x.amax(axis)

    return step


@rule()
def flip(g, shape):
    axis = g.axis(shape)
    return lambda s, x: x.flip([axis])


@rule()
def rearrange(g, shape):
    axis = g.axis(shape)
    return g.choice(
        [
            lambda s, x: x.roll(2, axis),
            lambda s, x: x.repeat_interleave(2, axis),
            lambda s, x: x.tile((2,)),
            lambda s, x: x.diagonal(0, -2, -1),
            lambda s, x: x.scatter_add(axis, (x > KINK).long() % x.shape[axis], x.sin()),
            lambda s, x: s.lib.F.glu(s.lib.rt.cat([x, x.cos()], axis), axis),
            lambda s, x: s.lib.rt.einsum("...i,...j->...ji", x, x.tanh()),
        ]
    )


@rule()
def sort(g, shape):
    axis, largest_only = g.axis(shape), g.random() < 0.5

    def step(s, x):
        x = without_ties(s, x, axis)
        return (x.topk(2, axis) if largest_only else x.sort(axis))[0]

    return step


@rule()
def triangle(g, shape):
    return lambda s, x: x.tril()


@rule(2)
def pick(g, shape):
    axis, how = g.axis(shape), g.choice(["index", "gather"])

    def step(s, x):
        if how == "index":
            return x[along(axis, s.labels % x.shape[axis])]
        return x.gather(axis, (x > KINK).long() % x.shape[axis])

    return step


@rule(4)
def linear(g, shape):
    width = g.choice([1, 3, 8, 33, shape[-1]])
    weight, bias = g.weight(width, shape[-1]), g.choice([None, g.weight(width)])
    return lambda s, x: s.lib.F.linear(x, s.weight(weight), bias and s.weight(bias))


@rule(2)
def matmul(g, shape):
    other = g.partner(lambda o: o and o[-min(2, len(o))] == shape[-1])
    return lambda s, x: x.tanh() @ s.values[other]


@rule()
def similarity(g, shape):
    return g.choice([lambda s, x: x.tanh() @ x.mT, lambda s, x: x.mT @ x.tanh()])


@rule(2)
def prelu(g, shape):
    weight = g.weight(g.choice([1, *shape[1:2]]))
    return lambda s, x: s.lib.F.prelu(x - KINK, s.weight(weight))


@rule()
def embedding(g, shape):
    weight = g.weight(CLASSES, g.choice([1, 4, *shape[-1:]]))
    return lambda s, x: s.lib.F.embedding(s.tokens, s.weight(weight))


@rule(6)
def recurrent(g, shape):
    _, _, width = shape
    kind, hidden, result = g.choice(["RNN", "GRU", "LSTM"]), g.choice([3, 8, 8, 67]), g.randrange(3)
    options = {name: g.random() < 0.5 for name in ("batch_first", "bidirectional", "bias")}
    layers = g.choice([1, 1, 2])
    name = g.module(lambda lib: getattr(lib.nn, kind)(width, hidden, layers, **options))
    carry = g.random() < 0.3

    def step(s, x):
        layer = getattr(s.model, name)
        output, state = layer(x)
        if carry:
            output, state = layer(x, state)
        return [output, state[-1], output[:, -1]][result]

    return step


@rule()
def cross_entropy(g, shape):
    reduction = g.choice(["none", "sum", "mean"])

    def step(s, x):
        logits = x.flatten(0, -2)
        labels = s.lib.rt.arange(logits.shape[0]) % logits.shape[1]
        return s.lib.F.cross_entropy(logits, labels, reduction=reduction)

    return step
