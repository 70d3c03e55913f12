"""Normalisation and dropout that work on the channels of [N, C, ...]."""

from functools import reduce
from typing import Any

from trainrt.frontend import Tensor
from trainrt.frontend.inference import traceable
from trainrt.frontend.trace import as_one_op
from trainrt.frontend.values import as_tensor, float_value, wrap
from trainrt.graph import Cut, Value
from trainrt.nn.checks import check_probability
from trainrt.nn.functional.dropout import dropout
from trainrt.nn.functional.images import per_axis, prefers_stock
from trainrt.ops import assemble, pointwise, views
from trainrt.ops.image.block import Settings, block, moments
from trainrt.ops.image.layout import channels_first, channels_last
from trainrt.ops.stock import images as stock


def normalize_images(
    input: Tensor,
    given: tuple[Tensor, Tensor] | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Batch normalisation's mean and variance, which are the batch's unless `given`, and result."""
    x = channels_last(input.value)
    statistics = [float_value(tensor, "batch_norm", "running statistic") for tensor in given or ()]
    scale, shift = (
        t if t is None else float_value(t, "batch_norm", "weight") for t in (weight, bias)
    )
    if prefers_stock(x):
        mean, variance, y = stock.batch_norm(x, statistics, scale, shift, float(eps))
    else:
        mean, variance = statistics or moments(x)
        y = block([x, mean, variance, scale, shift], Settings(float(eps), not given), x.shape[1:-1])
    return wrap(mean), wrap(variance), wrap(channels_first(y))


@traceable
def group_norm(
    input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    """Zero mean and unit variance over each sample's groups of channels."""
    x = wrap(_with_channels("group_norm", input, 2))
    graph = x.value.graph
    (groups,) = per_axis("group_norm", "num_groups", num_groups, 1)
    channels = graph.env.specialize(x.value.shape[1])
    if channels % groups:
        message = f"expected channels (axis 1) that {groups} groups divide, got shape {x.shape}"
        raise graph.error("group_norm", message)
    per_channel = (channels, *[1] * (x.ndim - 2))

    def coefficient(name: str, operand: Any) -> Tensor:
        if (tensor := as_tensor(operand)).shape != (channels,):
            message = f"expected a {name} of shape ({channels},) for an input of shape {x.shape}"
            raise graph.error("group_norm", f"{message}, got {tensor.shape}; change num_channels")
        return tensor.reshape(per_channel)

    def group_mean(full: Tensor) -> Tensor:
        """By way of each channel's mean, so that the large passes work in either layout."""
        means = full.mean(list(range(2, x.ndim))) if x.ndim > 2 else full
        grouped = means.reshape(x.shape[0], groups, channels // groups)
        return grouped.mean(2, keepdim=True).expand(grouped.shape).reshape(x.shape[0], *per_channel)

    def get_group_origins() -> Tensor:
        """Each group's first element. Subtracting it makes a constant group exactly zero, and
        keeps the rounding error of a large mean out of the deviations."""
        first_pixel = x.detach()[(..., *[slice(1)] * (x.ndim - 2))]
        grouped = first_pixel.reshape(x.shape[0], groups, channels // groups)
        return grouped[..., :1].expand(grouped.shape).reshape(x.shape[0], *per_channel)

    with as_one_op("group_norm"):
        shifted = x if 0 in x.shape[2:] else x - get_group_origins()
        deviations = shifted - group_mean(shifted)
        scale = (group_mean(deviations.square()) + eps).rsqrt()
        y = deviations * (scale if weight is None else scale * coefficient("weight", weight))
        return y if bias is None else y + coefficient("bias", bias)


@traceable
def local_response_norm(
    input: Any, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    """x / (k + alpha × the mean of x² over `size` neighbouring channels) ** beta."""
    x = channels_last(_with_channels("local_response_norm", input, 3))
    (size,) = per_axis("local_response_norm", "size", size, 1)
    with as_one_op("local_response_norm"):
        # oneDNN centres a window of even size differently, and crashes on a window of one.
        if size % 2 and size > 1 and prefers_stock(x):
            settings = {"alpha": float(alpha), "beta": float(beta), "k": float(k)}
            return wrap(channels_first(stock.local_response_norm(x, size=size, **settings)))
        axis, channels = x.rank - 1, x.shape[-1]
        zeros = views.full(x.graph, (*x.shape[:-1], channels + size - 1), 0.0)
        squares = assemble.overwrite(zeros, (Cut(axis, size // 2, channels),), pointwise.mul(x, x))
        shifted = [views.cut(squares, Cut(axis, start, channels)) for start in range(size)]
        base = wrap(reduce(pointwise.add, shifted)) * (alpha / size) + k
        return wrap(channels_first((wrap(x) * base**-beta).value))


@traceable
def dropout1d(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zeroes whole channels of [N, C, L] or [C, L]."""
    return _drop_channels("dropout1d", (2, 3), 1, input, p, training, inplace)


@traceable
def dropout2d(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zeroes whole channels of [N, C, H, W], or as in PyTorch of [N, C, L]."""
    return _drop_channels(
        "dropout2d", (3, 4), as_tensor(input).ndim - 2, input, p, training, inplace
    )


def _drop_channels(
    what: str,
    ranks: tuple[int, int],
    axes: int,
    input: Any,
    p: float,
    training: bool,
    inplace: bool,
) -> Tensor:
    check_probability(what, "p", p)
    x = as_tensor(input)
    if x.ndim not in ranks:
        message = f"expected an input with {ranks[0]} or {ranks[1]} axes, got shape {x.shape}"
        raise x.value.graph.error(what, f"{message}; use dropout for single elements")
    if not training or p == 0:
        return x
    with as_one_op(what):
        y = x * dropout(x.new_full((*x.shape[:-axes], *[1] * axes), 1.0), p)
    return x.copy_(y) if inplace else y


def _with_channels(what: str, input: Any, rank: int) -> Value:
    x = float_value(input, what)
    if x.rank < rank:
        message = f"expected an input [N, C, ...] with at least {rank} axes, got shape {x.sizes}"
        raise x.graph.error(what, message)
    return x
