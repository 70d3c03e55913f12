"""Ops that read or write the places that an index tensor names."""

from typing import Any

from trainrt.frontend import Tensor
from trainrt.frontend.functions import creation, elementwise
from trainrt.frontend.functions import indexing as fn
from trainrt.frontend.values import as_tensor, axis_of
from trainrt.interop.from_onnx.operators.registry import operator
from trainrt.interop.from_onnx.operators.shapes import listed
from trainrt.nn import functional as F

_REDUCTIONS = {"reduction": ["none", "add"]}


def _from_front(indices: Tensor, length: Any) -> Tensor:
    return elementwise.where(indices < 0, indices + length, indices)


@operator("Embedding", recognised=True)
def embedding(table: Tensor, indices: Tensor, *, padding_index: int) -> Tensor:
    return F.embedding(indices, table, padding_index)


@operator("Gather", numbers=["indices"], roles={"table": ["x"]})
def gather(x: Tensor, indices: Any, *, axis: int = 0) -> Tensor:
    return x[(slice(None),) * axis_of(x.value, axis, "Gather") + (indices,)]


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return fn.gather(x, axis, _from_front(indices, x.shape[axis]))


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    if indices.shape[-1] > x.ndim - batch_dims:
        message = f"indices of shape {indices.shape} name more axes than {x.shape} has"
        raise x.value.graph.error("index", message)
    if indices.shape[-1] == 0:  # each empty tuple selects all the remaining axes
        leading, trailing = x.shape[:batch_dims], x.shape[batch_dims:]
        x = x.reshape([*leading, *[1] * (indices.ndim - 1 - batch_dims), *trailing])
        return x.expand([*indices.shape[:-1], *trailing])
    batch = [
        creation.arange(size).reshape(size, *[1] * (indices.ndim - 2 - axis))
        for axis, size in enumerate(x.shape[:batch_dims])
    ]
    return x[(*batch, *indices.unbind(-1))]


@operator("ScatterElements", only=_REDUCTIONS)
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    scatter = fn.scatter_add if reduction == "add" else fn.scatter
    return scatter(x, axis, _from_front(indices, x.shape[axis]), updates)


@operator("ScatterND", only=_REDUCTIONS)
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    positions = gather_nd(creation.arange(x.numel()).reshape(x.shape), indices)
    flat = (tensor.flatten() for tensor in (x, positions, updates))
    return scatter_elements(*flat, reduction=reduction).reshape(x.shape)


@operator("OneHot", static=["depth"], roles={"setting": ["values"]})
def one_hot(indices: Tensor, depth: Any, values: Tensor, *, axis: int = -1) -> Tensor:
    count = int(listed(depth)[0])
    hot = _from_front(indices.long(), count).unsqueeze(-1) == creation.arange(count)
    return elementwise.where(hot, values[1], values[0]).movedim(-1, axis)


@operator("Trilu", numbers=["k"])
def trilu(x: Tensor, k: Any = 0, *, upper: int = 1) -> Tensor:
    return (fn.triu if upper else fn.tril)(x, as_tensor(k).reshape([]))
