"""Matrix products, normalisation and dropout."""

from collections.abc import Sequence
from typing import Any

from trainrt.frontend import Tensor
from trainrt.frontend.functions import elementwise, products
from trainrt.frontend.trace import as_one_op
from trainrt.frontend.values import axes_of, axis_of, wrap
from trainrt.interop.from_onnx.operators.registry import operator
from trainrt.interop.from_onnx.operators.shapes import listed
from trainrt.nn import functional as F
from trainrt.ops import matmul as matmul_ops

_AFFINE = {"weight": ["scale", "bias"]}


@operator("MatMul", roles={"weight": ["a", "b"]})
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return products.matmul(a, b)


@operator("Linear", recognised=True, roles={"weight": ["weight", "bias"]})
def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if weight.ndim != 2 or bias.shape != weight.shape[1:]:
        return x @ weight + bias
    with as_one_op("linear"):
        return wrap(matmul_ops.linear(x.value, weight.value, bias.value, transposed=False))


@operator("Gemm", roles={"weight": ["a", "b", "c"]})
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a = a.transpose(-1, -2) if transA and a.ndim > 1 else a
    c = None if c is None or beta == 0 else c if beta == 1 else c * beta
    if alpha == 1 and b.ndim == 2 and c is not None and c.shape == (b.shape[0 if transB else 1],):
        return F.linear(a, b, c) if transB else linear(a, b, c)
    y = a @ (b.transpose(-1, -2) if transB else b)
    return _affine(y if alpha == 1 else y * alpha, None, c)


@operator("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return products.einsum(equation, *operands)


def _affine(x: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if scale is None else x * scale
    return x if bias is None else x + bias


@operator("Norm", recognised=True, roles=_AFFINE)
def norm(
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    axes: Sequence[int],
    epsilon: float,
    centred: bool,
) -> Tensor:
    """Over any axes, with any scale and bias that broadcast."""
    chosen = sorted(axes_of(x.value, list(axes), "normalization"))
    last = list(range(x.ndim - len(chosen), x.ndim))
    rows = x if chosen == last else x.movedim(chosen, last)
    shape = rows.shape[last[0] :]
    if chosen == last and all(p is None or p.shape == shape for p in (scale, bias)):
        if centred:
            return F.layer_norm(x, shape, scale, bias, epsilon)
        return _affine(F.rms_norm(x, shape, scale, epsilon), None, bias)
    rows = (F.layer_norm if centred else F.rms_norm)(rows, shape, eps=epsilon)
    return _affine(rows.movedim(last, chosen), scale, bias)


def _axes_from(x: Tensor, axis: int) -> range:
    return range(axis_of(x.value, axis, "normalization"), x.ndim)


# `stash_type` is the precision of the statistics, which is always float32 here.
@operator("LayerNormalization", roles=_AFFINE, outputs=3)
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int,
) -> list[Tensor]:
    axes = list(_axes_from(x, axis))
    y = norm(x, scale, bias, axes=axes, epsilon=epsilon, centred=True)
    if outputs == 1:
        return [y]
    variance = x.var(axes, keepdim=True, correction=0)
    return [y, x.mean(axes, keepdim=True), (variance + epsilon).rsqrt()]


@operator("RMSNormalization", roles=_AFFINE)
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return norm(x, scale, axes=_axes_from(x, axis), epsilon=epsilon, centred=False)


@operator(
    "BatchNormalization",
    roles={**_AFFINE, "statistic": ["mean", "variance"]},
    limits="only the output `Y`",
)
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    training: bool,
) -> Tensor:
    """`training_mode` has set the mode that the module starts in."""
    return F.batch_norm(x, mean, variance, scale, bias, training, 1 - momentum, epsilon)


@operator("ComputedBatchNormalization", recognised=True, roles=_AFFINE)
def computed_batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Tensor:
    """The statistics depend on the inputs, so they have gradients and the mode has no effect."""
    if training_mode:
        return F.batch_norm(x, None, None, scale, bias, True, eps=epsilon)
    centred = x.movedim(1, -1) - mean
    return _affine(centred, scale * (variance + epsilon).rsqrt(), bias).movedim(-1, 1)


@operator("InstanceNormalization", roles=_AFFINE)
def instance_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    return F.group_norm(x, int(x.shape[1]), scale, bias, epsilon)


@operator("GroupNormalization", roles=_AFFINE)
def group_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    opset: int,
) -> Tensor:
    if opset < 21:  # one scale and bias for each group, which onnx.version_converter overlooks
        scale, bias = (p.repeat_interleave(x.shape[1] // num_groups) for p in (scale, bias))
    return F.group_norm(x, num_groups, scale, bias, epsilon)


@operator("LpNormalization", only={"p": [1, 2]})
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    length = x.norm(p, axis, keepdim=True)
    return x / elementwise.where(length == 0, 1.0, length)


@operator("Dropout", static=["ratio", "training_mode"], limits="no `seed` or `mask`")
def dropout(x: Tensor, ratio: Any = None, training_mode: Any = None, *, training: bool) -> Tensor:
    """`training_mode` has set the mode that the module starts in."""
    return F.dropout(x, 0.5 if ratio is None else listed(ratio)[0], training)
