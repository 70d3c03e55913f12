"""Multi-head attention."""

import math
from typing import Any

from trainrt.frontend import Tensor
from trainrt.frontend.functions import creation, shapes
from trainrt.frontend.trace import as_one_op
from trainrt.frontend.values import as_float_tensor, as_tensor, wrap, wrap_time_major
from trainrt.graph import DType
from trainrt.nn import functional as F
from trainrt.nn import init
from trainrt.nn.checks import check_factory_arguments, check_probability, check_sizes
from trainrt.nn.functional.attention import attend, mask_value
from trainrt.nn.module import Module, new_parameter
from trainrt.nn.modules.linear import Linear
from trainrt.ops import pointwise

_WHAT = "MultiheadAttention"


class MultiheadAttention(Module):
    """Sequences are [L, N, E], or [N, L, E] with `batch_first`, or [L, E] alone."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        check_factory_arguments(_WHAT, device, dtype)
        check_probability(_WHAT, "dropout", dropout)
        self.embed_dim = embed_dim
        self.kdim = embed_dim if kdim is None else kdim
        self.vdim = embed_dim if vdim is None else vdim
        check_sizes(
            _WHAT, 1, embed_dim=embed_dim, num_heads=num_heads, kdim=self.kdim, vdim=self.vdim
        )
        if embed_dim % num_heads:
            raise ValueError(
                f"{_WHAT}: expected an embed_dim that num_heads divides, got {embed_dim} and "
                f"{num_heads}"
            )
        self.num_heads = num_heads
        self.head_dim = embed_dim // num_heads
        self.dropout = dropout
        self.add_zero_attn = add_zero_attn
        self.batch_first = batch_first

        packed = self.kdim == self.vdim == embed_dim
        self.in_proj_weight = new_parameter(3 * embed_dim, embed_dim) if packed else None
        self.q_proj_weight = None if packed else new_parameter(embed_dim, embed_dim)
        self.k_proj_weight = None if packed else new_parameter(embed_dim, self.kdim)
        self.v_proj_weight = None if packed else new_parameter(embed_dim, self.vdim)
        self.in_proj_bias = new_parameter(3 * embed_dim) if bias else None
        self.bias_k = new_parameter(1, 1, embed_dim) if add_bias_kv else None
        self.bias_v = new_parameter(1, 1, embed_dim) if add_bias_kv else None
        self.out_proj = Linear(embed_dim, embed_dim, bias=bias)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        for parameters, initialise in (
            ((self.in_proj_weight, *self._separate_weights()), init.xavier_uniform_),
            ((self.in_proj_bias, self.out_proj.bias), init.zeros_),
            ((self.bias_k, self.bias_v), init.xavier_normal_),
        ):
            for parameter in parameters:
                if parameter is not None:
                    initialise(parameter)

    def forward(
        self,
        query: Any,
        key: Any,
        value: Any,
        key_padding_mask: Any = None,
        need_weights: bool = True,
        attn_mask: Any = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the output and, with `need_weights`, the weights [N, L, S] or [N, heads, L, S].

        In `key_padding_mask` [N, S] and `attn_mask` ([L, S] or [N * heads, L, S]), True hides a
        key and a float is added to its score. `is_causal` promises that `attn_mask` is the causal
        mask, which may then be left out.
        """
        named = {"query": query, "key": key, "value": value}
        inputs = [as_float_tensor(operand, _WHAT, name) for name, operand in named.items()]
        batched = inputs[0].ndim == 3
        length_axis = int(batched and self.batch_first)
        self._check_inputs(inputs, length_axis)
        q, k, v = self._project(inputs)
        keys = k.shape[length_axis]
        k, v = (
            self._extended(k, self.bias_k, length_axis),
            self._extended(v, self.bias_v, length_axis),
        )
        heads = (self.num_heads, self.head_dim)
        q, k, v = (x.unflatten(-1, heads).movedim(length_axis, -2) for x in (q, k, v))

        extra_keys = k.shape[-2] - keys
        # Every query sees the extra keys, which the kernel's causal rule would hide.
        causal = is_causal and not extra_keys and not need_weights
        # As in PyTorch, beside a padding mask the given attn_mask counts, and not the promise.
        causal = causal and (attn_mask is None or key_padding_mask is None)
        if is_causal and attn_mask is None and not causal:
            attn_mask = creation.arange(q.shape[-2]).unsqueeze(1) < creation.arange(keys)
        masks = _masks((*q.shape[:-1], keys), attn_mask, key_padding_mask, causal)
        if extra_keys:
            masks = [F.pad(_additive(mask), (0, extra_keys)) for mask in masks]
        probability = self.dropout if self.training else 0.0

        weights = None
        with as_one_op("attention"):
            if need_weights:
                scores = (q / math.sqrt(self.head_dim)) @ k.mT
                for mask in masks:
                    scores = scores + _additive(mask)
                weights = F.dropout(F.softmax(scores, -1), probability)
                mixed = weights @ v
                weights = weights.mean(-3) if average_attn_weights else weights
            else:
                operands = (q.value, k.value, v.value, [mask.value for mask in masks])
                mixed = wrap(attend(*operands, probability, causal, None, length_axis))
        output = self.out_proj(mixed.movedim(-2, length_axis).flatten(-2))
        return wrap_time_major(output.value) if length_axis else output, weights

    def extra_repr(self) -> str:
        return f"embed_dim={self.embed_dim}, num_heads={self.num_heads}"

    def _separate_weights(self) -> tuple[Any, Any, Any]:
        return self.q_proj_weight, self.k_proj_weight, self.v_proj_weight

    def _check_inputs(self, inputs: list[Tensor], length_axis: int) -> None:
        q, k, v = inputs
        if not (
            q.ndim == k.ndim == v.ndim
            and q.ndim in (2, 3)
            and (q.shape[-1], k.shape[-1], v.shape[-1]) == (self.embed_dim, self.kdim, self.vdim)
            and k.shape[:-1] == v.shape[:-1]
            and (q.ndim == 2 or q.shape[1 - length_axis] == k.shape[1 - length_axis])
        ):
            queries, keys = ("N, L", "N, S") if self.batch_first else ("L, N", "S, N")
            raise q.value.graph.error(
                _WHAT,
                f"expected query [{queries}, {self.embed_dim}], key [{keys}, {self.kdim}] and "
                f"value [{keys}, {self.vdim}], or all three without N, got {q.shape}, "
                f"{k.shape} and {v.shape}; check batch_first and the layer's sizes",
            )

    def _project(self, inputs: list[Tensor]) -> list[Tensor]:
        """Neighbours that are the same tensor take one product between them."""
        size, projected = self.embed_dim, list[Tensor]()
        while (first := len(projected)) < 3:
            x, end = inputs[first], first + 1
            weight = self._separate_weights()[first]
            while weight is None and end < 3 and inputs[end].value is x.value:
                end += 1
            rows = slice(first * size, end * size)
            weight = as_tensor(self.in_proj_weight)[rows] if weight is None else weight
            bias = None if self.in_proj_bias is None else self.in_proj_bias[rows]
            projected += F.linear(x, weight, bias).split(size, -1)
        return projected

    def _extended(self, x: Tensor, learnt: Tensor | None, length_axis: int) -> Tensor:
        """With the learnt key or value and the zero one, where the layer has them."""
        shape = (*x.shape[:length_axis], 1, *x.shape[length_axis + 1 :])
        extras = [] if learnt is None else [learnt.flatten().expand(shape)]
        if self.add_zero_attn:
            extras.append(creation.zeros(shape))
        return shapes.cat([x, *extras], length_axis)


def _masks(scores: tuple[Any, ...], attn_mask: Any, padding: Any, causal: bool) -> list[Tensor]:
    """The masks as the kernel takes them: they broadcast to `scores`, and True shows a key."""
    *batch, heads, queries, keys = scores
    masks = []
    if attn_mask is not None:
        each_head = (math.prod(batch) * heads, queries, keys)
        mask = _checked_mask("attn_mask", attn_mask, (queries, keys), each_head)
        if not causal:
            masks.append(mask if mask.ndim == 2 else mask.reshape(scores))
    if padding is not None:
        mask = _checked_mask("key_padding_mask", padding, (*batch, keys))
        masks.append(mask.reshape(*batch, 1, 1, keys))
    return [~mask if mask.value.dtype is DType.BOOL else mask for mask in masks]


def _checked_mask(name: str, operand: Any, *allowed: tuple[Any, ...]) -> Tensor:
    mask = wrap(mask_value(operand, _WHAT, name))
    if not any(len(shape) == mask.ndim and shape == mask.shape for shape in allowed):
        expected = " or ".join(map(str, allowed))
        message = f"expected {name} of shape {expected}, got {mask.shape}; reshape it"
        raise mask.value.graph.error(_WHAT, message)
    return mask


def _additive(mask: Tensor) -> Tensor:
    is_boolean = mask.value.dtype is DType.BOOL
    return wrap(pointwise.where(mask.value, 0.0, -math.inf)) if is_boolean else mask
