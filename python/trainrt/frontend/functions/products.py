"""Matrix products, and the contractions that reduce to them."""

import collections
import math
import re
from typing import TYPE_CHECKING, Any

from trainrt.frontend.functions import shapes
from trainrt.frontend.functions.dispatch import tensor_function
from trainrt.frontend.trace import as_one_op
from trainrt.frontend.values import as_tensor, unpacked, value_of, wrap
from trainrt.ops import matmul as matmul_ops

if TYPE_CHECKING:
    from trainrt.frontend.tensor import Tensor

_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"
_EQUATION = re.compile(rf"({_TERM}(?:,{_TERM})*)(?:->({_TERM}))?")


@tensor_function
def matmul(input: Any, other: Any) -> Tensor:
    with as_one_op("matmul"):
        return wrap(matmul_ops.matmul(value_of(input), value_of(other)))


@tensor_function
def mm(input: Any, mat2: Any) -> Tensor:
    return matmul(*_of_rank("mm", 2, input, mat2))


@tensor_function
def bmm(input: Any, mat2: Any) -> Tensor:
    return matmul(*_of_rank("bmm", 3, input, mat2))


@tensor_function
def dot(input: Any, tensor: Any) -> Tensor:
    return matmul(*_of_rank("dot", 1, input, tensor))


@tensor_function
def outer(input: Any, vec2: Any) -> Tensor:
    column, row = _of_rank("outer", 1, input, vec2)
    return column.unsqueeze(1) * row


@tensor_function
def einsum(equation: str, *operands: Any) -> Tensor:
    """Contracts the operands from left to right, each pair by one matrix product."""
    tensors = [as_tensor(operand) for operand in unpacked(operands)]
    terms, output = _parse(equation, tensors)
    with as_one_op("einsum"):
        x, labels = _without_repeats(tensors[0], terms[0])
        for position in range(1, len(tensors)):
            needed = set(output).union(*terms[position + 1 :])
            other = _without_repeats(tensors[position], terms[position])
            x, labels = _contract(x, labels, *other, needed)
        return _arranged(x, labels, output)


def _of_rank(what: str, rank: int, *operands: Any) -> list[Tensor]:
    left, right = tensors = [as_tensor(operand) for operand in operands]
    if left.ndim != rank or right.ndim != rank:
        message = f"expected {rank} axes each, got {left.shape} and {right.shape}; use rt.matmul"
        raise left.value.graph.error(what, message)
    return tensors


def _parse(equation: str, tensors: list[Tensor]) -> tuple[list[list[str]], list[str]]:
    """A label for each axis. The axes under an ellipsis are numbered from the right."""
    match = _EQUATION.fullmatch(equation.replace(" ", ""))
    problem = f"einsum: {equation!r} does not fit operands of shapes {[x.shape for x in tensors]}"
    if not match or match[1].count(",") + 1 != len(tensors):
        raise ValueError(f"{problem}; expected a term of letters for each, as in 'ij,jk->ik'")

    def labels(term: str, unnamed: int) -> list[str]:
        before, ellipsis, after = term.partition("...")
        return [*before, *map(str, range(-unnamed, 0) if ellipsis else ()), *after]

    pairs = list(zip(match[1].split(","), tensors, strict=True))
    unnamed = [x.ndim - len(term.replace("...", "")) for term, x in pairs]
    terms = [labels(term, count) for (term, _), count in zip(pairs, unnamed, strict=True)]
    if any(len(term) != x.ndim for term, x in zip(terms, tensors, strict=True)):
        raise ValueError(f"{problem}; expected a letter for each axis")
    counts = collections.Counter(label for term in terms for label in term)
    single = "".join(sorted(label for label in counts if label.isalpha() and counts[label] == 1))
    output = labels(f"...{single}" if match[2] is None else match[2], max(unnamed))
    if len(set(output)) != len(output) or not counts.keys() >= set(output):
        raise ValueError(f"{problem}; expected distinct output letters, each from an operand")
    return terms, output


def _without_repeats(x: Tensor, labels: list[str]) -> tuple[Tensor, list[str]]:
    for first, label in enumerate(labels):
        if label in labels[first + 1 :]:
            second = labels.index(label, first + 1)
            if x.shape[first] != x.shape[second]:
                message = f"expected equal lengths for '{label}', got shape {x.shape}"
                raise x.value.graph.error("einsum", message)
            rest = [other for axis, other in enumerate(labels) if axis not in (first, second)]
            return _without_repeats(x.diagonal(0, first, second), [*rest, label])
    return x, labels


def _arranged(x: Tensor, labels: list[str], order: list[str]) -> Tensor:
    """With its axes in that order, and summed over the others."""
    summed = [axis for axis, label in enumerate(labels) if label not in order]
    kept = [label for label in labels if label in order]
    return (x.sum(summed) if summed else x).permute([kept.index(label) for label in order])


def _contract(
    a: Tensor, left: list[str], b: Tensor, right: list[str], needed: set[str]
) -> tuple[Tensor, list[str]]:
    sizes = dict(zip(right, b.shape, strict=True))
    for label, size in zip(left, a.shape, strict=True):
        other = sizes.get(label, size)
        if size != other and size != 1 and other != 1:
            raise a.value.graph.error("einsum", f"'{label}' is both {size} and {other} long")
        sizes[label] = other if size == 1 else size
    batch = [label for label in left if label in right and label in needed]
    inner = [label for label in left if label in right and label not in needed]
    rows = [label for label in left if label not in right and label in needed]
    columns = [label for label in right if label not in left and label in needed]

    def matrices(x: Tensor, labels: list[str], first: list[str], second: list[str]) -> Tensor:
        order = batch + first + second
        x = shapes.expand(_arranged(x, labels, order), [sizes[label] for label in order])
        groups = [*([label] for label in batch), first, second]
        return x.reshape([math.prod(sizes[label] for label in group) for group in groups])

    a, b = matrices(a, left, rows, inner), matrices(b, right, inner, columns)
    labels = batch + rows + columns
    return (a @ b if inner else a * b).reshape([sizes[label] for label in labels]), labels
