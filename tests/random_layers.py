"""Rules for random graphs that add layers: images, attention, row norms, tables and losses."""

import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from oracle import TORCH
from random_rules import CLASSES, KINK, rule, with_dense_gradient

ACTIVATIONS = ["relu", "relu6", "silu", "gelu", "hardswish", "leaky_relu", "tanh"]


def jittered(s, x):
    """No two elements are equal, so a maximum has one winner."""
    ramp = s.lib.rt.arange(x.numel()).reshape(x.shape)
    return x + (ramp * 389 % 1009).to(x.dtype) / 1009


def as_images(g, shape):
    """The number of spatial axes and of channels, and a function that makes such images."""
    if len(shape) == 4:
        if g.random() < 0.5:
            return 2, shape[1], lambda x: x
        return 2, shape[3], lambda x: x.permute(0, 3, 1, 2)
    _, _, width = shape
    return g.choice(
        [
            (1, width, lambda x: x.transpose(1, 2)),
            (2, 1, lambda x: x.unsqueeze(1)),
            (2, width, lambda x: x.mT.unsqueeze(2) * x.mT.unsqueeze(3).cos()),
        ]
    )


def dense(s, x):
    """PyTorch 2.13 has wrong gradients for some strided images, and skips checks on empty ones."""
    if s.lib is not TORCH:
        return x
    if 0 in x.shape[1:]:
        raise ValueError("an image has no pixels")
    return x.clone(memory_format=torch.contiguous_format)


def layer(g, kind, *arguments, **options):
    name = g.module(lambda lib: getattr(lib.nn, kind)(*arguments, **options))
    return lambda s, *inputs, **keywords: getattr(s.model, name)(*inputs, **keywords)


def convolution_layer(g, axes, channels, outputs):
    groups = g.choice([n for n in (1, 1, 2, channels) if channels % n == outputs % n == 0])
    kernel = tuple(g.choice([1, 2, 3, 3, 5]) for _ in range(axes))
    options = {
        "stride": g.choice([1, 1, 2]),
        "padding": g.randint(0, 2),
        "dilation": g.choice([1, 1, 2]),
        "groups": groups,
        "bias": g.random() < 0.5,
    }
    kind = g.choice(["Conv", "Conv", "Conv", "ConvTranspose"])
    if kind == "Conv":
        options["padding_mode"] = g.choice(["zeros"] * 6 + ["reflect", "replicate", "circular"])
    else:
        options["output_padding"] = g.randrange(options["stride"])
    return layer(g, f"{kind}{axes}d", channels, outputs, kernel, **options)


def pooling_layer(g, axes):
    kind, kernel = g.choice(["Max", "Avg"]), g.randint(1, 3)
    if g.random() < 0.3:
        return layer(g, f"Adaptive{kind}Pool{axes}d", g.choice([1, 1, 2, 3]))
    options = {"ceil_mode": g.random() < 0.3}
    if kind == "Avg":
        options["count_include_pad"] = g.random() < 0.5
    stride, padding = g.randint(1, 3), g.randint(0, kernel // 2)
    return layer(g, f"{kind}Pool{axes}d", kernel, stride, padding, **options)


def norm_layer(g, axes, channels):
    kind, affine = g.choice(["batch", "batch", "running", "group", "local"]), g.random() < 0.8
    if kind == "local":
        return layer(g, "LocalResponseNorm", g.randint(1, 5), alpha=0.5)
    if kind == "group":
        groups = g.choice([n for n in (1, 2, 4, channels) if channels % n == 0])
        name = g.module(lambda lib: lib.nn.GroupNorm(groups, channels, 0.1, affine))
    else:
        options = {"eps": 0.1, "affine": affine, "track_running_stats": kind == "running"}
        name = g.module(
            lambda lib: getattr(lib.nn, f"BatchNorm{axes}d")(channels, **options).eval()
        )

    def step(s, x):
        if x.shape[1] != channels:
            raise ValueError("the weights do not fit")
        return with_dense_gradient(s, getattr(s.model, name)(x))

    return step


@rule(4)
def convolution(g, shape):
    axes, channels, images = as_images(g, shape)
    convolve = convolution_layer(g, axes, channels, g.choice([1, 4, 16, 19, 35, channels]))
    is_rectified = g.random() < 0.3

    def step(s, x):
        y = convolve(s, dense(s, images(x)))
        if s.lib is TORCH and min(y.shape[2:]) < 1:
            raise ValueError("PyTorch checks this only if the batch has rows")
        return y.relu() if is_rectified else y

    return step


@rule(3)
def pooling(g, shape):
    axes, _, images = as_images(g, shape)
    pool = pooling_layer(g, axes)
    return lambda s, x: pool(s, dense(s, jittered(s, images(x))))


@rule(3)
def image_norm(g, shape):
    axes, channels, images = as_images(g, shape)
    norm = norm_layer(g, axes, channels)
    return lambda s, x: norm(s, dense(s, images(x)))


@rule(6)
def image_block(g, shape):
    """The chains that the compiler fuses, at the widths that its own convolutions take."""
    axes, channels, images = as_images(g, shape)
    width, activation = g.choice([5, 16, 32, 32]), g.choice(ACTIVATIONS)
    kernel, groups = g.choice([(3, 1), (3, 1), (5, 1), (3, width), (1, 1)])
    stem = layer(g, f"Conv{axes}d", channels, width, 1)
    convolve = layer(g, f"Conv{axes}d", width, width, kernel, padding="same", groups=groups)
    norm, pool = g.choice([None, norm_layer(g, axes, width)]), pooling_layer(g, axes)
    is_residual, is_pooled = g.random() < 0.5, g.random() < 0.5

    def step(s, x):
        x = dense(s, stem(s, dense(s, jittered(s, images(x)))))
        y = norm(s, convolve(s, x)) if norm else convolve(s, x)
        y = getattr(s.lib.F, activation)(y + x if is_residual else y)
        return pool(s, y) if is_pooled else y

    return step


@rule(2)
def interpolate(g, shape):
    axes, _, images = as_images(g, shape)
    mode = g.choice(["nearest", "linear" if axes == 1 else "bilinear"])
    options = g.choice([{"scale_factor": 2}, {"size": g.choice([1, 4, 8])}])
    if mode != "nearest":
        options["align_corners"] = g.random() < 0.5
    return lambda s, x: s.lib.F.interpolate(dense(s, images(x)), mode=mode, **options)


@rule(4)
def attention(g, shape):
    other = g.partner(lambda o: len(o) > 1 and o[:-2] == shape[:-2] and o[-1] == shape[-1])
    masking, scale = g.choice([None, "causal", "bool", "float"]), g.choice([None, 0.3])

    def step(s, x):
        key, mask = s.values[other], None
        if 0 in (*x.shape[-2:], *key.shape[-2:]) or x.shape[-1] != key.shape[-1]:
            raise ValueError("PyTorch skips its checks when there is nothing to attend to")
        if masking in ("bool", "float"):
            mask = x[..., :1] + key[..., :1].mT
            mask = mask > KINK if masking == "bool" else mask.tanh()
        return s.lib.F.scaled_dot_product_attention(
            x.tanh(), key, key.sin(), mask, is_causal=masking == "causal", scale=scale
        )

    return step


@rule(3)
def transformer(g, shape):
    _, _, width = shape
    heads = g.choice([n for n in (1, 2, width) if width % n == 0])
    options = {name: g.random() < 0.5 for name in ("batch_first", "bias")}
    is_padded, first = g.random() < 0.5, g.random() < 0.5

    def padding(s, x):
        rows, length = x.shape[:2] if options["batch_first"] else x.shape[1::-1]
        if rows == 0 or length == 0:
            raise ValueError("PyTorch cannot split the heads of nothing")
        positions = s.lib.rt.arange(length)
        return positions > s.lib.rt.arange(rows).unsqueeze(1) if is_padded else None

    if g.random() < 0.5:
        attend = layer(g, "MultiheadAttention", width, heads, **options)
        return lambda s, x: attend(s, x, x, x, padding(s, x), need_weights=first)[0]
    options |= {"layer_norm_eps": 0.1, "norm_first": first}
    encode = layer(g, "TransformerEncoderLayer", width, heads, 7, 0.0, "gelu", **options)
    return lambda s, x: encode(s, x, src_key_padding_mask=padding(s, x))


@rule(2)
def row_norm(g, shape):
    weight, axis = g.weight(shape[-1]), g.axis(shape)
    return g.choice(
        [
            lambda s, x: s.lib.F.rms_norm(x, shape[-1:], s.weight(weight), 0.1),
            lambda s, x: s.lib.F.rms_norm(x, shape[-2:], eps=0.1),
            lambda s, x: s.lib.F.normalize(x.sin() + 2, dim=axis),
            lambda s, x: s.lib.F.cosine_similarity(x.sin() + 2, x.cos() + 2, axis),
        ]
    )


@rule(3)
def recurrent_with_lengths(g, shape):
    _, _, width = shape
    kind, hidden, wants_state = g.choice(["RNN", "GRU", "LSTM"]), g.choice([3, 8]), g.random() < 0.5
    options = {"batch_first": True, "bidirectional": g.random() < 0.5}
    run = layer(g, kind, width, hidden, g.choice([1, 1, 2]), **options)

    def step(s, x):
        lengths = (s.lib.rt.arange(x.shape[0]) * 3 + s.labels.sum()) % x.shape[1] + 1
        if s.lib is TORCH:
            if x.shape[2] != width:
                raise ValueError("the weights do not fit")
            packed, state = run(s, pack_padded_sequence(x, lengths, True, enforce_sorted=False))
            output = pad_packed_sequence(packed, True, total_length=x.shape[1])[0]
        else:
            output, state = run(s, x, lengths=lengths)
        return state[-1] if wants_state else output

    return step


@rule()
def cell(g, shape):
    _, width = shape
    kind = g.choice(["RNNCell", "GRUCell", "LSTMCell"])
    run = layer(g, kind, width, 4)

    def step(s, x):
        state = run(s, x, run(s, x))
        return state[1] if kind == "LSTMCell" else state

    return step


@rule(2)
def large_table(g, shape):
    """So few of its rows are read that its gradient can stay sparse."""
    weight, padding = g.weight(40 * CLASSES, g.choice([3, 17])), g.choice([None, 0, 37])
    return lambda s, x: s.lib.F.embedding(s.tokens * 37, s.weight(weight), padding)


@rule(2)
def loss(g, shape):
    name = g.choice(["l1_loss", "huber_loss", "smooth_l1_loss", "binary_cross_entropy", "kl_div"])
    reduction = g.choice(["none", "sum"])

    def step(s, x):
        a, b = 0.5 + 0.4 * x.sin(), 0.5 + 0.4 * (x + KINK).cos()
        return getattr(s.lib.F, name)(a, b, reduction=reduction)

    return step
