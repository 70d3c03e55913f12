"""Linear maps and table look-ups."""

from typing import Any

from trainrt.frontend import Tensor
from trainrt.frontend.inference import traceable
from trainrt.frontend.values import float_value, optional_value, value_of, wrap
from trainrt.ops import indexing, matmul


@traceable
def linear(input: Any, weight: Any, bias: Any = None) -> Tensor:
    """input [..., I] times the transpose of weight [O, I], plus bias [O]."""
    return wrap(matmul.linear(value_of(input), value_of(weight), optional_value(bias)))


@traceable
def embedding(input: Any, weight: Any, padding_idx: int | None = None) -> Tensor:
    """The rows of `weight` that `input` names. Row `padding_idx` gets no gradient."""
    table = float_value(weight, "embedding", "weight")
    if table.rank != 2:
        raise table.graph.error("embedding", f"expected a weight with 2 axes, got {table.sizes}")
    frozen = -1
    if padding_idx is not None:
        frozen = padding_row(padding_idx, table.graph.env.specialize(table.shape[0])) or 0
    return wrap(indexing.gather(table, [value_of(input)], what="embedding", frozen_row=frozen))


def padding_row(padding_idx: int | None, rows: int) -> int | None:
    if padding_idx is None:
        return None
    if not -rows <= padding_idx < rows:
        raise ValueError(f"Embedding: expected padding_idx within {rows} rows, got {padding_idx}")
    return padding_idx % rows
