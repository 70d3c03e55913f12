"""ATen ops whose arguments, or whose whole, trainrt spells differently."""

import functools
import operator
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import trainrt as rt
from trainrt.frontend import Tensor
from trainrt.frontend.values import as_tensor
from trainrt.nn import functional as F
from trainrt.nn.functional.recurrent import run_layers

_REDUCTIONS = ("none", "mean", "sum")  # by ATen's numbers


def _along(x: Tensor, dim: int, index: Any) -> Tensor:
    return x[(*[slice(None)] * (dim % x.ndim), index)]


def _slice(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Tensor:
    to_the_end = type(end) is int and end >= 2**63 - 1
    return _along(x, dim, slice(start, None if to_the_end else end, step))


def _key(indices: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _index_put(x: Tensor, indices: Sequence[Any], values: Any) -> Tensor:
    result = x.clone()
    result[_key(indices)] = values
    return result


def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any = 1) -> Tensor:
    shape = [-1 if axis == dim % x.ndim else 1 for axis in range(x.ndim)]
    spread = index.reshape(shape).expand(source.shape)
    return x.scatter_add(dim, spread, _scaled(source, alpha))


def _to(x: Tensor, dtype: Any = None, copy: bool = False) -> Tensor:
    return x.to(dtype).clone() if copy else x.to(dtype)


def _scaled(x: Any, factor: Any) -> Any:
    return x if factor == 1 else x * factor


def _add_product(x: Any, first: Tensor, second: Tensor, beta: Any = 1, alpha: Any = 1) -> Any:
    if beta == alpha == 1 and second.ndim == 2 and tuple(x.shape) == (second.shape[1],):
        return F.linear(first, second.t(), x)
    product = _scaled(first @ second, alpha)
    return product + _scaled(x, beta) if beta else product


def _diff(x: Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    if n:
        x = rt.cat([part for part in (prepend, x, append) if part is not None], dim)
    for _ in range(n):
        later, earlier = _slice(x, dim, 1), _slice(x, dim, None, -1)
        x = later != earlier if x.dtype == bool else later - earlier
    return x


def _unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    starts = rt.arange((x.shape[dim] - size) // step + 1) * step
    return _along(x, dim, starts.unsqueeze(1) + rt.arange(size)).movedim(dim % x.ndim + 1, -1)


def _meshgrid(tensors: Sequence[Tensor], indexing: str = "ij") -> tuple[Tensor, ...]:
    axes = list(range(len(tensors)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    shapes = [[-1 if other == axis else 1 for other in range(len(axes))] for axis in axes]
    return rt.broadcast_tensors(*map(rt.reshape, tensors, shapes, strict=True))


def _pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    *outer, _, height, width = x.shape
    blocks = x.reshape(*outer, -1, factor, factor, height, width).movedim((-4, -3), (-3, -1))
    return blocks.reshape(*outer, -1, height * factor, width * factor)


def _weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Tensor:
    others = [axis for axis in range(direction.ndim) if axis != dim]  # -1 stands for no axis
    norm = rt.norm(direction, 2, others, True) if others else direction.abs()
    return direction * (length / norm)


def _instance_norm(
    x: Tensor,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    own: bool,
    momentum: Any,
    eps: float,
) -> Tensor:
    return F.group_norm(x, x.shape[1], weight, bias, eps)


def _feature_dropout(x: Tensor, p: float, train: bool) -> Tensor:
    if not train:
        return x
    return x * F.dropout(rt.ones(*x.shape[:2], *[1] * (x.ndim - 2)), p)


def _upsample(mode: str, has_corners: bool) -> Callable[..., Tensor]:
    def function(x: Tensor, size: Any, *rest: Any) -> Tensor:
        corners, scales = rest if has_corners else (None, *rest)
        return F.interpolate(x, size, scales, mode, corners)

    return function


def _recurrent(cell: str) -> Callable[..., tuple[Tensor, ...]]:
    def function(
        x: Tensor,
        hx: Any,
        weights: Sequence[Tensor],
        has_biases: bool,
        layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> tuple[Tensor, ...]:
        remaining, count = iter(weights), 4 if has_biases else 2
        by_layer = [
            [[*islice(remaining, count), None, None][:4] for _ in range(1 + bidirectional)]
            for _ in range(layers)
        ]
        states = hx if cell == "lstm" else [hx]
        return tuple(run_layers(cell, x, states, by_layer, dropout if train else 0.0, batch_first))

    return function


def _loss(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(function)
    def loss(x: Tensor, target: Tensor, reduction: int = 1, **options: Any) -> Tensor:
        return function(x, target, reduction=_REDUCTIONS[reduction], **options)

    return loss


def _bitwise(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, other: function(as_tensor(x), other)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "__and__": _bitwise(operator.and_),
    "__or__": _bitwise(operator.or_),
    "__xor__": _bitwise(operator.xor),
    "_to_copy": lambda x, dtype=None: _to(x, dtype, copy=True),
    "_upsample_nearest_exact1d": _upsample("nearest-exact", False),
    "_upsample_nearest_exact2d": _upsample("nearest-exact", False),
    "_weight_norm": _weight_norm,
    "adaptive_max_pool1d": lambda x, size: (F.adaptive_max_pool1d(x, size), None),
    "adaptive_max_pool2d": lambda x, size: (F.adaptive_max_pool2d(x, size), None),
    "addcdiv": lambda x, first, second, value=1: x + _scaled(first / second, value),
    "addcmul": lambda x, first, second, value=1: x + _scaled(first * second, value),
    "addmm": _add_product,
    "alias": lambda x: x,
    "baddbmm": _add_product,
    "batch_norm": lambda x, weight, bias, mean, variance, training, momentum, eps: F.batch_norm(
        x, mean, variance, weight, bias, training, momentum, eps
    ),
    "binary_cross_entropy": _loss(F.binary_cross_entropy),
    "binary_cross_entropy_with_logits": _loss(F.binary_cross_entropy_with_logits),
    "bitwise_and": _bitwise(operator.and_),
    "bitwise_not": operator.invert,
    "bitwise_or": _bitwise(operator.or_),
    "bitwise_xor": _bitwise(operator.xor),
    "broadcast_tensors": lambda tensors: rt.broadcast_tensors(*tensors),
    "constant_pad_nd": lambda x, pad, value=0: F.pad(x, pad, value=value),
    "cross_entropy_loss": _loss(F.cross_entropy),
    "diff": _diff,
    "dropout": F.dropout,
    "embedding": lambda weight, indices, padding_idx=None: F.embedding(
        indices, weight, padding_idx
    ),
    "feature_dropout": _feature_dropout,
    "fill": lambda x, value: as_tensor(value).to(x.dtype).expand(x.shape),
    "gru": _recurrent("gru"),
    "huber_loss": _loss(F.huber_loss),
    "index": lambda x, indices: x[_key(indices)],
    "index_add": _index_add,
    "index_put": _index_put,
    "instance_norm": _instance_norm,
    "kl_div": _loss(F.kl_div),
    "l1_loss": _loss(F.l1_loss),
    "linalg_vector_norm": lambda x, ord=2, dim=None, keepdim=False: rt.norm(x, ord, dim, keepdim),
    "log_sigmoid": F.logsigmoid,
    "lstm": _recurrent("lstm"),
    "mT": lambda x: x.mT,
    "meshgrid": _meshgrid,
    "mse_loss": _loss(F.mse_loss),
    "mv": rt.matmul,
    "nll_loss_nd": _loss(F.nll_loss),
    "pixel_shuffle": _pixel_shuffle,
    "rnn_relu": _recurrent("relu"),
    "rnn_tanh": _recurrent("tanh"),
    "roll": lambda x, shifts, dims=None: rt.roll(x, shifts, dims),
    "rsub": lambda x, other, alpha=1: rt.sub(other, x, alpha=alpha),
    "scalar_tensor": lambda value, dtype="float32": rt.tensor(value, dtype=dtype),
    "select": _along,
    "slice": _slice,
    "smooth_l1_loss": _loss(F.smooth_l1_loss),
    "sym_numel": lambda x: x.numel(),
    "sym_size": lambda x, dim: x.shape[dim],
    "to": _to,
    "unfold": _unfold,
    "upsample_bilinear2d": _upsample("bilinear", True),
    "upsample_linear1d": _upsample("linear", True),
    "upsample_nearest1d": _upsample("nearest", False),
    "upsample_nearest2d": _upsample("nearest", False),
}


def _projection(
    x: Any, hx: Any, weights: Any, biases: bool, layers: int, p: Any, train: Any, both: bool, _: Any
) -> str | None:
    return "proj_size" if len(weights) != (4 if biases else 2) * layers * (1 + both) else None


# For an op's arguments, what is wrong with their values, if anything.
LIMITS: dict[str, Callable[..., str | None]] = {
    "instance_norm": lambda x, weight, bias, mean, *_: mean and "running statistics",
    "lstm": _projection,
    "repeat_interleave": lambda *args, **_: "a tensor of repeats" if len(args) < 2 else None,
    "view": lambda x, shape: "a dtype" if isinstance(shape, str) else None,
}
