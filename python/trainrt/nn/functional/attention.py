"""Scaled dot-product attention."""

import math
from collections.abc import Sequence
from typing import Any

from trainrt.frontend import Tensor
from trainrt.frontend.inference import traceable
from trainrt.frontend.trace import active_trace, as_one_op
from trainrt.frontend.values import as_tensor, float_value, is_number, value_of, wrap
from trainrt.graph import DType, Extent, Shape, Value
from trainrt.nn.checks import check_probability
from trainrt.ops import attention, views
from trainrt.ops.broadcasting import broadcast_shapes

_WHAT = "scaled_dot_product_attention"


@traceable
def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """softmax(scale * query @ key.mT + mask) @ value, in memory linear in the lengths.

    query [..., L, E], key [..., S, E] and value [..., S, V] give [..., L, V]. `attn_mask`
    broadcasts to [..., L, S]: True lets a query see a key, and a float is added to the score. A
    query that sees no key gives zeros. With `enable_gqa`, groups of query heads (axis -3) share
    one head of keys and values.
    """
    check_probability(_WHAT, "dropout_p", dropout_p)
    if scale is not None and not is_number(scale):
        raise TypeError(f"{_WHAT}: expected a number as scale, got {type(scale).__name__}")
    named = {"query": query, "key": key, "value": value}
    q, k, v = (float_value(operand, _WHAT, name) for name, operand in named.items())
    _check_sequences(q, k, v, 3 if enable_gqa else 2)
    graph = q.graph
    with as_one_op(_WHAT):
        matrix_axes = 3 if enable_gqa else 2
        outer = broadcast_shapes(graph, _WHAT, [x.shape[:-matrix_axes] for x in (q, k, v)])
        q, k, v = (views.expand(x, outer + x.shape[-matrix_axes:]) for x in (q, k, v))
        rows = q.shape[:-1]
        masks = [] if attn_mask is None else [_fitted_mask(attn_mask, (*rows, k.shape[-2]))]
        if enable_gqa:
            q, k, v, *masks = _in_groups(q, k, v, masks)
        # Most often the heads are joined again next, which this layout makes free.
        length_axis = max(len(rows) - 1 - (len(rows) > 2), 0)
        result = attend(q, k, v, masks, dropout_p, is_causal, scale, length_axis)
        return wrap(views.reshape(result, (*rows, v.shape[-1])))


def attend(
    q: Value,
    k: Value,
    v: Value,
    masks: Sequence[Value],
    probability: float,
    causal: bool,
    scale: float | None,
    length_axis: int,
) -> Value:
    """Attention on operands whose shapes have been checked."""
    if scale is None:
        scale = 1 / math.sqrt(q.graph.env.specialize(q.shape[-1]) or 1)
    dropout = None
    if probability:
        dropout = active_trace().uniform((*q.shape[:-1], k.shape[-2])), _scalar(probability)
    return attention.attention(
        [q, k, v],
        _scalar(scale),
        masks,
        dropout,
        causal=bool(causal),
        length_axis=length_axis,
    )


def mask_value(mask: Any, what: str, name: str) -> Value:
    value = value_of(mask)
    if value.dtype not in (DType.BOOL, DType.FLOAT32):
        raise value.graph.error(
            what,
            f"expected a boolean or floating-point {name}, got {value.dtype}; compare it, as in "
            "mask == 0 or mask != 0",
            TypeError,
        )
    return value


def _scalar(number: float) -> Value:
    """Unlike float(number), it leaves a number that changes at every step free to."""
    return as_tensor(number).float().value


def _check_sequences(q: Value, k: Value, v: Value, least_rank: int) -> None:
    env = q.graph.env
    if min(q.rank, k.rank, v.rank) < least_rank:
        problem = f"each needs at least {least_rank} axes"
    elif not env.equal(q.shape[-1], k.shape[-1]):
        problem = "query and key must have the same last axis"
    elif not env.equal(k.shape[-2], v.shape[-2]):
        problem = "key and value must have the same length"
    else:
        return
    raise q.graph.error(
        _WHAT,
        f"expected query [..., L, E], key [..., S, E] and value [..., S, V], got {q.sizes}, "
        f"{k.sizes} and {v.sizes}: {problem}",
    )


def _fitted_mask(attn_mask: Any, scores: Shape) -> Value:
    """With the rank of the scores, and along each axis their extent or 1."""
    mask = mask_value(attn_mask, _WHAT, "attn_mask")
    env = mask.graph.env
    shape = (1,) * (len(scores) - mask.rank) + mask.shape
    if len(shape) > len(scores) or not all(
        env.equal(extent, 1 if env.hints[extent] == 1 else whole)
        for extent, whole in zip(shape, scores, strict=True)
    ):
        raise mask.graph.error(
            _WHAT,
            f"expected an attn_mask that broadcasts to {env.hints.of(scores)}, got {mask.sizes}; "
            "a mask [N, S] for padding needs two more axes: mask[:, None, None]",
        )
    return views.reshape(mask, shape)


def _in_groups(q: Value, k: Value, v: Value, masks: list[Value]) -> list[Value]:
    """Splits the axis of heads into the heads of keys and the queries that share each."""
    env = q.graph.env
    heads, groups = (env.specialize(x.shape[-3]) for x in (q, k))
    if not groups or heads % groups or not env.equal(v.shape[-3], groups):
        raise q.graph.error(
            _WHAT,
            f"enable_gqa needs key and value with one number of heads that divides the query's "
            f"{heads}, got {groups} and {v.sizes[-3]}",
        )

    def split(x: Value, *extents: Extent) -> Value:
        return views.reshape(x, (*x.shape[:-3], *extents, *x.shape[-2:]))

    both = (groups, heads // groups)
    return [
        split(q, *both),
        *(views.expand(split(x, groups, 1), (*x.shape[:-3], *both, *x.shape[-2:])) for x in (k, v)),
        *(split(mask, *((1, 1) if mask.sizes[-3] == 1 else both)) for mask in masks),
    ]
