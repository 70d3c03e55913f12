"""Attention, whether it comes as one op or as its parts, and rotary embeddings."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainrt.frontend import Tensor
from trainrt.frontend.functions import creation, shapes
from trainrt.frontend.functions.elementwise import isnan, where
from trainrt.frontend.values import as_tensor
from trainrt.interop.from_onnx.operators.reductions import softmax
from trainrt.interop.from_onnx.operators.registry import operator
from trainrt.nn import functional as F


@operator("SplitAttention", recognised=True, static=["scales"])
def split_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    hidden: Tensor | None = None,
    visible: Tensor | None = None,
    *scales: Any,
    axis: int,
    fill: float,
    guarded: bool,
    is_flattened: bool,
) -> Tensor:
    """softmax(where(visible, query @ key, fill) + bias) @ value. `guarded` turns NaN into 0.

    `scales` are the factors of the query, the key and the scores, and then their divisors.
    """
    given = [np.asarray(1.0 if scale is None else scale) for scale in (*scales, *[None] * 6)[:6]]
    factors = [factor / divisor for factor, divisor in zip(given[:3], given[3:], strict=True)]
    visible = visible if hidden is None else ~hidden
    masks = [mask for mask in (bias, visible) if mask is not None]
    if (
        query.ndim == key.ndim == value.ndim >= 2
        and axis in (-1, query.ndim - 1)
        and all(factor.size == 1 and factor.ndim <= query.ndim for factor in factors)
        and all(_fits(mask.shape, (*query.shape[:-1], key.shape[-1])) for mask in masks)
    ):
        if visible is not None:
            penalty = where(visible, 0.0, fill)
            bias = penalty if bias is None else bias + penalty
            if fill > -math.inf:  # a row that is all filled in does not depend on the scores
                query = where(visible.any(-1, keepdim=True), query, 0.0)
        scale = math.prod(factor.item() for factor in factors)
        return F.scaled_dot_product_attention(
            query, key.transpose(-1, -2), value, bias, scale=scale
        )
    scores = (query * as_tensor(factors[0])) @ (key * as_tensor(factors[1])) * as_tensor(factors[2])
    scores = scores if visible is None else where(visible, scores, fill)
    weights = softmax(
        scores if bias is None else scores + bias, axis=axis, is_flattened=is_flattened
    )
    return (where(isnan(weights), 0.0, weights) if guarded else weights) @ value


def _fits(shape: Sequence[Any], whole: Sequence[Any]) -> bool:
    pairs = zip(shape[::-1], whole[::-1], strict=False)
    return len(shape) <= len(whole) and all(size == 1 or size == full for size, full in pairs)


def _heads(x: Tensor, count: int) -> Tensor:
    return x.unflatten(-1, (count, -1)).transpose(1, 2) if x.ndim == 3 else x


@operator(
    "Attention",
    without=["nonpad_kv_seqlen"],
    only={"softcap": [0], "left_window_size": [-1], "right_window_size": [-1]},
    outputs=3,
    limits="no `qk_matmul_output`",
)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    nonpad_kv_seqlen: None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    softmax_precision: int = 1,
    qk_matmul_output_mode: int = 0,
) -> list[Tensor]:
    """The last two attributes concern narrower floats, and the output that is refused."""
    q, k, v = _heads(query, q_num_heads), _heads(key, kv_num_heads), _heads(value, kv_num_heads)
    past = 0
    if past_key is not None:
        past, k, v = past_key.shape[2], shapes.cat([past_key, k], 2), shapes.cat([past_value, v], 2)
    if mask is not None:
        mask = where(mask, 0.0, -math.inf) if mask.dtype.kind == "b" else mask.float()
        if mask.shape[-1] != k.shape[2] and mask.shape[-1] != 1:
            mask = F.pad(mask, (0, k.shape[2] - mask.shape[-1]), value=-math.inf)
    if is_causal and past_key is not None:
        later = creation.full((q.shape[2], k.shape[2]), -math.inf).triu(past + 1)
        mask, is_causal = later if mask is None else mask + later, 0
    y = F.scaled_dot_product_attention(
        q, k, v, mask, is_causal=bool(is_causal), scale=scale, enable_gqa=q.shape[1] != k.shape[1]
    )
    return [y.transpose(1, 2).flatten(2) if query.ndim == 3 else y, k, v]


@operator("RotaryEmbedding", roles={"statistic": ["cos", "sin"]})
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = _heads(x, num_heads)
    width = rotary_embedding_dim or heads.shape[-1]
    cos, sin = (
        (table if positions is None else table[positions])[:, None, :, : width // 2]
        for table in (cos, sin)
    )
    pair_axis, pairs = (-1, (-1, 2)) if interleaved else (-2, (2, -1))
    a, b = heads[..., :width].unflatten(-1, pairs).unbind(pair_axis)
    turned = shapes.stack([a * cos - b * sin, a * sin + b * cos], pair_axis).flatten(-2)
    y = shapes.cat([turned, heads[..., width:]], -1)
    return y.transpose(1, 2).flatten(2) if x.ndim == 3 else y
