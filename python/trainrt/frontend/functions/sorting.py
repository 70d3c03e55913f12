"""Sorting along an axis. Ties keep their order, and NaN counts as the largest."""

from typing import TYPE_CHECKING, Any

from trainrt.frontend.aliasing import inherit_layout
from trainrt.frontend.functions.dispatch import along_dims
from trainrt.frontend.functions.reductions import Extremes
from trainrt.frontend.trace import as_one_op
from trainrt.frontend.values import as_tensor, axis_of, extent_of, wrap
from trainrt.ops import sorting

if TYPE_CHECKING:
    from trainrt.frontend.tensor import Tensor


@along_dims
def topk(input: Any, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> Extremes:
    """The result is always sorted, which `sorted=False` allows too."""
    return _first("topk", as_tensor(input), k, dim, largest)


@along_dims
def sort(input: Any, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Extremes:
    """The order is always stable, which `stable=False` allows too."""
    return _first("sort", as_tensor(input), None, dim, descending)


@along_dims
def argsort(input: Any, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Tensor:
    return _first("argsort", as_tensor(input), None, dim, descending).indices


def _first(what: str, x: Tensor, count: Any, dim: int, descending: bool) -> Extremes:
    if x.ndim == 0:
        return Extremes(*[part.squeeze() for part in _first(what, x[None], count, dim, descending)])
    axis = axis_of(x.value, dim, what)
    count = x.shape[axis] if count is None else count
    if not 0 <= count <= x.shape[axis]:
        message = f"expected k from 0 to {x.shape[axis]} for dim {dim} of {x.shape}, got {count}"
        raise x.value.graph.error(what, message)
    with as_one_op(what):
        rows = x.movedim(axis, -1)
        order = wrap(sorting.argsort(rows.value, extent_of(count), descending=bool(descending)))
        results = [wrap(part.movedim(-1, axis).value) for part in (rows.gather(-1, order), order)]
    return Extremes(*[part if what == "topk" else inherit_layout(part, [x]) for part in results])
