"""Normalisation over a batch, over features, or to unit length."""

import math
import numbers
from typing import Any

from trainrt.frontend import Tensor
from trainrt.frontend.functions.dispatch import tensor_function
from trainrt.frontend.functions.shapes import broadcast_tensors
from trainrt.frontend.grad_mode import no_grad
from trainrt.frontend.inference import traceable
from trainrt.frontend.state import Buffer
from trainrt.frontend.trace import as_one_op
from trainrt.frontend.values import as_float_tensor, as_tensor, float_value, wrap
from trainrt.nn.functional.image_norms import normalize_images
from trainrt.ops import views
from trainrt.ops.row_norm import row_norm


@traceable
def layer_norm(
    input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    """Zero mean and unit variance over the last axes, which have `normalized_shape`."""
    return _row_norm("layer_norm", input, normalized_shape, weight, bias, eps)


@traceable
def rms_norm(
    input: Any, normalized_shape: Any, weight: Any = None, eps: float | None = None
) -> Tensor:
    """Unit mean square over the last axes. `eps` defaults to float32's machine epsilon."""
    eps = 2.0**-23 if eps is None else eps
    return _row_norm("rms_norm", input, normalized_shape, weight, None, eps)


@traceable
def batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises each channel of [N, C, ...]: in training by the batch's statistics, towards
    which the running ones then move, and otherwise by the running ones."""
    x = wrap(float_value(input, "batch_norm"))
    graph = x.value.graph
    if x.ndim < 2:
        raise graph.error("batch_norm", f"expected an input [N, C, ...], got shape {x.shape}")
    running = {"running_mean": running_mean, "running_var": running_var}
    mean, variance, weight, bias = _operands(
        "batch_norm", x, x.shape[1:2], **running, weight=weight, bias=bias
    )
    with as_one_op("batch_norm"):
        if training:
            count = math.prod((x.shape[0], *x.shape[2:]))
            if count == 0:  # as in PyTorch, an empty batch leaves the statistics alone
                return _affine(x.movedim(1, -1), weight, bias).movedim(-1, 1)
            if count == 1:
                raise graph.error(
                    "batch_norm",
                    f"expected more than one value for each channel in training, got shape "
                    f"{x.shape}; use a larger batch, drop a last batch of one row, or call eval()",
                )
            given = None
        elif mean is None or variance is None:
            message = "expected running_mean and running_var unless training=True, got None"
            raise graph.error("batch_norm", message)
        else:
            given = (mean, variance)
        normalize = normalize_images if x.ndim > 2 else _normalize_rows
        mean, variance, y = normalize(x, given, weight, bias, eps)
        if training:
            update_running_statistics(running_mean, running_var, mean, variance, count, momentum)
        return y


def _normalize_rows(
    x: Tensor,
    given: tuple[Tensor, Tensor] | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    mean, deviations, variance = (given[0], x - given[0], given[1]) if given else _moments(x)
    return (
        mean,
        variance,
        _affine(deviations, _affine((variance + eps).rsqrt(), weight, None), bias),
    )


def update_running_statistics(
    running_mean: Any, running_var: Any, mean: Tensor, variance: Tensor, count: Any, momentum: Any
) -> None:
    """`variance` is the biased one, over `count` values. The running one is unbiased."""
    with no_grad():
        unbiased = variance * (as_tensor(count) / (count - 1))
        for running, observed in (running_mean, mean), (running_var, unbiased):
            if running is None:
                continue
            if not isinstance(running, Buffer):
                message = "training updates the running statistics, so they must be buffers"
                fix = "wrap them in nn.Buffer, or pass None"
                raise mean.value.graph.error("batch_norm", f"{message}; {fix}", TypeError)
            running.copy_((1 - momentum) * running + momentum * observed.reshape(running.shape))


@tensor_function
def normalize(input: Any, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> Tensor:
    x = as_float_tensor(input, "normalize")
    with as_one_op("normalize"):
        return x / x.norm(p, dim, keepdim=True).clamp(min=eps)


@tensor_function
def cosine_similarity(x1: Any, x2: Any, dim: int = 1, eps: float = 1e-8) -> Tensor:
    with as_one_op("cosine_similarity"):
        a, b = (x / _clamp_norm(x.norm(2, dim, True), eps) for x in broadcast_tensors(x1, x2))
        return (a * b).sum(dim)


def _clamp_norm(norm: Tensor, eps: float) -> Tensor:
    """As in PyTorch's cosine_similarity, the gradient ignores the bound."""
    with no_grad():
        norm.clamp_(min=eps)
    return norm


def _row_norm(what: str, input: Any, sizes: Any, weight: Any, bias: Any, eps: float) -> Tensor:
    x = wrap(float_value(input, what))
    shape = _trailing_shape(what, x, sizes)
    operands = _operands(what, x, shape, weight=weight, bias=bias)
    with as_one_op(what):
        weight, bias = (o if o is None else o.flatten().float().value for o in operands)
        rows = x.flatten(-len(shape)).value
        result = row_norm(rows, weight, bias, float(eps), centred=what == "layer_norm")
        return wrap(views.reshape(result, x.value.shape))


def _moments(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each column's mean, the deviations from it, and the biased variance."""
    # Subtracting the first row makes a constant column exactly zero, and keeps the rounding error
    # of a large mean out of the deviations.
    origin = x.detach()[:1]
    shifted = x - origin
    offset = shifted.mean(0, keepdim=True)
    deviations = shifted - offset
    return origin + offset, deviations, deviations.square().mean(0, keepdim=True)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _trailing_shape(what: str, x: Tensor, sizes: Any) -> tuple[Any, ...]:
    shape = (sizes,) if isinstance(sizes, numbers.Integral) else tuple(sizes)
    if not shape or x.shape[-len(shape) :] != shape:
        raise x.value.graph.error(
            what,
            f"expected an input whose last axes are {shape}, got shape {x.shape}; change "
            "normalized_shape, or move the features to the end",
        )
    return shape


def _operands(what: str, x: Tensor, shape: tuple[Any, ...], **operands: Any) -> list[Tensor | None]:
    tensors = {name: o if o is None else as_tensor(o) for name, o in operands.items()}
    for name, tensor in tensors.items():
        if tensor is not None and tensor.shape != shape:
            raise x.value.graph.error(
                what,
                f"expected a {name} of shape {shape} for an input of shape {x.shape}, got "
                f"{tensor.shape}; change the layer's size, or transpose the input",
            )
    return list(tensors.values())
