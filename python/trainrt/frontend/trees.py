"""Takes nested arguments apart into arrays and a hashable structure, and puts them together."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from trainrt.frontend.arrays import UINT64_TYPE_NUMBERS, DeferredRows, as_array, check_int64_range
from trainrt.frontend.tensor_arrays import TensorArray
from trainrt.frontend.values import Traceable

# A structure is LEAF, a Static, (type, value) for a plain value, or (type, keys, children). For a
# number that was taken out, it is `int` or `float`.
LEAF = "leaf"
Structure = Any

_NONE: Iterator[Any] = iter(())
_PLAIN = frozenset({type(None), bool, int, float, str, bytes, type(...), range})


class Static:
    """An object that is passed as it is, and told apart from others by identity."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and other.value is self.value


def flatten(
    tree: Any, leaves: list[Any], as_leaf: Callable[[Any], Any], numbers: list[Any] | None = None
) -> Hashable:
    """`as_leaf` gives the leaf for an object, or None if it is none. If there is a list for
    `numbers`, they go there and not into the structure."""
    kind: Any = type(tree)
    if kind is np.ndarray or kind is DeferredRows:
        if tree.dtype.num in UINT64_TYPE_NUMBERS:
            check_int64_range(tree, "an input")
        leaves.append(tree)
        return LEAF
    if kind in _PLAIN:
        if numbers is None or (kind is not float and kind is not int):
            return kind, tree
        numbers.append(tree)
        return kind
    if kind is tuple:
        keys, items = None, tree
    elif kind is TensorArray:
        leaves.append(np.asarray(tree))
        return LEAF
    elif kind is not dict and (leaf := as_leaf(tree)) is not None:
        leaves.append(leaf)
        return LEAF
    elif isinstance(tree, dict | Mapping):
        keys, items = tuple(tree), tree.values()
    elif isinstance(tree, tuple | list):
        keys, items = None, tree
    elif kind is slice:
        keys, items = None, (tree.start, tree.stop, tree.step)
    elif isinstance(tree, np.generic):
        return flatten(tree.item(), leaves, as_leaf, numbers)
    else:
        return Static(tree)
    children = []
    for item in items:  # a comprehension would slow every call, by making closure cells
        children.append(flatten(item, leaves, as_leaf, numbers))
    return kind, keys, tuple(children)


def unflatten(structure: Structure, leaves: Iterator[Any], numbers: Iterator[Any] = _NONE) -> Any:
    if structure is LEAF:
        return next(leaves)
    if structure is float or structure is int:
        return next(numbers)
    if isinstance(structure, Static):
        return structure.value
    if len(structure) == 2:
        return structure[1]
    kind, keys, children = structure
    items = []
    for child in children:
        items.append(unflatten(child, leaves, numbers))
    if kind is tuple:
        return tuple(items)
    if keys is not None:
        return dict(zip(keys, items, strict=True))
    return kind(*items) if kind is slice or hasattr(kind, "_fields") else kind(items)


def statics(structure: Structure) -> Iterator[Any]:
    if isinstance(structure, Static):
        yield structure.value
    elif isinstance(structure, tuple) and len(structure) == 3:
        for child in structure[2]:
            yield from statics(child)


def data_leaf(item: Any) -> Any:
    """Arrays, whatever converts to one, and lists of numbers."""
    if isinstance(item, list):
        is_data = isinstance(_first_element(item), int | float | np.number | np.bool_)
    else:
        converts = hasattr(item, "__array__") or hasattr(item, "toarray")
        is_data = converts and not isinstance(item, Traceable | np.generic | type)
    return as_array(item, "an input") if is_data else None


def operand_leaf(item: Any) -> Any:
    """As `data_leaf`, but a list of integers may be a shape or axes, so it stays a list."""
    if isinstance(item, list) and isinstance(_first_element(item), int):
        return None
    return data_leaf(item)


def _first_element(item: Any) -> Any:
    """Of lists of lists or of tuples, as a table's rows are."""
    while isinstance(item, list | tuple) and item:
        item = item[0]
    return item
