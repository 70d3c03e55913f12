"""Combines the loss and the metrics of several batches, or ranks, into those of all their rows.

Each quantity is a *formula* over *statistics*. A formula is a string of tokens in postfix order.
The tokens "sum" and "mean" take the next statistic, added up over the batches or averaged by their
rows; "inverse" takes one that is inversely proportional to the row count. The others are operators.
Cross-entropy is "sum sum div": the losses over the label weights.
"""

import operator
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

SUM, MEAN, INVERSE = "sum", "mean", "inverse"
RATIO = "sum sum div"

type Formulas = tuple[str, ...]  # the loss's, then each metric's

# The operand count and the function of each. They take complex numbers, whose imaginary part is a
# derivative, so every comparison is of real parts.
OPERATORS: dict[str, tuple[int, Callable[..., Any]]] = {
    "add": (2, np.add),
    "sub": (2, np.subtract),
    "mul": (2, np.multiply),
    "div": (2, np.divide),
    "pow": (2, np.power),
    "neg": (1, np.negative),
    "square": (1, np.square),
    "sqrt": (1, np.sqrt),
    "rsqrt": (1, lambda x: 1 / np.sqrt(x)),
    "exp": (1, np.exp),
    "log": (1, np.log),
    "log1p": (1, lambda x: np.log(1 + x)),
    "detach": (1, np.real),
    "abs": (1, lambda x: x * np.sign(x.real)),
    "relu": (1, lambda x: np.where(x.real <= 0, 0, x)),
    "maximum": (2, lambda a, b: np.where(a.real < b.real, b, a)),
    "minimum": (2, lambda a, b: np.where(a.real > b.real, b, a)),
    "clamp": (3, lambda x, a, b: np.where(x.real > b.real, b, np.where(x.real < a.real, a, x))),
    "where": (3, lambda condition, a, b: np.where(condition.real != 0, a, b)),
    "eq": (2, lambda a, b: 1.0 * (a.real == b.real)),
    "ne": (2, lambda a, b: 1.0 * (a.real != b.real)),
    "lt": (2, lambda a, b: 1.0 * (a.real < b.real)),
    "le": (2, lambda a, b: 1.0 * (a.real <= b.real)),
    "gt": (2, lambda a, b: 1.0 * (a.real > b.real)),
    "ge": (2, lambda a, b: 1.0 * (a.real >= b.real)),
}

_MAX_PENDING_COUNT = 4096
_COMPLEX_STEP = 1e-60


class _Group(NamedTuple):
    """One quantity's statistics, added up over batches of one size."""

    formula: str
    batch_size: int
    batch_count: int
    statistics: NDArray[Any]


class Totals:
    def __init__(self) -> None:
        # By formulas and batch size: the batch count and the sums of the statistics.
        self._sums: dict[tuple[Formulas, int], tuple[int, list[float]]] = {}
        self._pending: list[bytes] = []  # not yet in `_sums`, and all of the next two
        self._formulas: Formulas = ()
        self._batch_size = 0

    @classmethod
    def from_document(cls, document: Sequence[Any], row_count: int) -> Self:
        """A version 1 checkpoint has one float a quantity: its sum over `row_count` rows."""
        totals = cls()
        if document and not isinstance(document[0], list | tuple):
            means = np.array(document, np.float64) / max(row_count, 1)
            document = [([MEAN] * len(means), row_count, 1, means)] if row_count else []
        for formulas, batch_size, batch_count, sums in document:
            totals._sums[tuple(formulas), batch_size] = batch_count, list(map(float, sums))
        return totals

    def to_document(self) -> list[Any]:
        self._flush_pending()
        return [
            [list(formulas), batch_size, batch_count, list(sums)]
            for (formulas, batch_size), (batch_count, sums) in self._sums.items()
        ]

    def add_batch(
        self, formulas: Formulas, statistics: NDArray[np.float32], batch_size: int
    ) -> None:
        if (
            formulas is not self._formulas
            or batch_size != self._batch_size
            or len(self._pending) == _MAX_PENDING_COUNT
        ):
            self._flush_pending()
            self._formulas, self._batch_size = formulas, batch_size
        self._pending.append(statistics.tobytes())  # so that NumPy can reuse the array's memory

    def add_totals(self, other: Totals) -> None:
        self._flush_pending()
        other._flush_pending()
        for key, (batch_count, sums) in other._sums.items():
            own_count, own_sums = self._sums.get(key, (0, [0.0] * len(sums)))
            self._sums[key] = (
                own_count + batch_count,
                list(map(operator.add, own_sums, sums, strict=True)),
            )

    def declare_formulas(self, formulas: Formulas) -> None:
        """Gives the formulas of a larger batch, for the batches of one row to use."""
        if (formulas, 2) not in self._sums:
            self._sums[formulas, 2] = 0, [0.0] * sum(map(count_statistics, formulas))

    def compute_values(self, names: Sequence[str]) -> dict[str, float]:
        """The first quantities, under these names."""
        self._flush_pending()
        return {name: self._compute_value(index) for index, name in enumerate(names)}

    def differentiate_loss(self, formula: str, batch_size: int) -> NDArray[np.float64]:
        """The loss's derivative by each statistic of a batch that has been added."""
        self._flush_pending()
        size = count_statistics(formula)
        groups = [
            group._replace(statistics=np.repeat(group.statistics[:, None] + 0j, size, 1))
            for group in self._list_groups(0)
        ]
        own = next(g for g in groups if g[:2] == (formula, batch_size) and g.batch_count)
        own.statistics[...] += 1j * _COMPLEX_STEP * np.eye(size)
        return np.asarray(np.imag(_combine(groups)) / _COMPLEX_STEP, np.float64)

    def _compute_value(self, index: int) -> float:
        """Plain means take a path without NumPy, whose overhead would exceed a small step."""
        dividend = divisor = 0.0
        for (formulas, _), (_, sums) in self._sums.items():
            if not is_plain_mean(formulas[index]):
                break
            start = sum(map(count_statistics, formulas[:index]))
            dividend, divisor = dividend + sums[start], divisor + sums[start + 1]
        else:
            if divisor:
                return dividend / divisor
        return float(_combine(list(self._list_groups(index))))

    def _list_groups(self, index: int) -> Iterator[_Group]:
        for (formulas, batch_size), (batch_count, sums) in self._sums.items():
            start = sum(map(count_statistics, formulas[:index]))
            statistics = np.array(sums[start : start + count_statistics(formulas[index])])
            yield _Group(formulas[index], batch_size, batch_count, statistics)

    def _flush_pending(self) -> None:
        if self._pending:
            key, pending, self._pending = (self._formulas, self._batch_size), self._pending, []
            values = array("f", b"".join(pending)).tolist()
            width = len(values) // len(pending)
            columns = [values[index::width] for index in range(width)]
            if key[0][0] == RATIO:  # so that the loss is the mean of those that steps return
                divisors = [divisor or 1.0 for divisor in columns[1]]
                losses = array("f", map(operator.truediv, columns[0], divisors, strict=True))
                columns[0] = list(map(operator.mul, losses, divisors, strict=True))
            batch_count, sums = self._sums.get(key, (0, [0.0] * width))
            # In sequence, unlike `sum`, so that a save, which flushes, keeps the rounding.
            sums = [reduce(operator.add, *pair) for pair in zip(columns, sums, strict=True)]
            self._sums[key] = batch_count + len(pending), sums


def is_plain_mean(formula: str) -> bool:
    return formula.removesuffix(" detach") == RATIO


def count_statistics(formula: str) -> int:
    return formula.count(SUM) + formula.count(MEAN) + formula.count(INVERSE)


def _combine(groups: Sequence[_Group]) -> Any:
    # In a batch of one row, a row count looks like a constant and a mean like a sum. So the
    # formulas of larger batches decide, or else the declared ones.
    larger = [group for group in groups if group.batch_size > 1]
    reliable = [group for group in larger if group.batch_count] or larger or groups
    by_operators = {_erase_statistic_kinds(group.formula): group.formula for group in reliable}
    by_formula: dict[str, list[_Group]] = {}
    for group in groups:
        formula = group.formula
        if group.batch_size == 1:
            formula = by_operators.get(_erase_statistic_kinds(formula), formula)
        if group.batch_count:
            by_formula.setdefault(formula, []).append(group)
    with np.errstate(all="ignore"):
        values = [_evaluate_formula(*item) for item in by_formula.items()]
        if not values:
            return np.nan
        if len(values) == 1 and by_formula.keys() <= set(by_operators.values()):
            return values[0]
        # The code took several paths, so only the values can be combined.
        row_counts = [_count_rows(members) for members in by_formula.values()]
        total = sum(
            value if _is_additive(formula) else value * row_count
            for formula, value, row_count in zip(by_formula, values, row_counts, strict=True)
        )
        is_sum = all(_is_additive(group.formula) for group in reliable)
        return total if is_sum else total / sum(row_counts)


def _erase_statistic_kinds(formula: str) -> str:
    return formula.replace(MEAN, SUM).replace(INVERSE, SUM)


def _is_additive(formula: str) -> bool:
    """Whether the value doubles when the data is repeated, on arbitrary statistics."""
    group = _Group(formula, 2, 1, np.linspace(0.3, 0.7, count_statistics(formula)))
    once, twice = (_evaluate_formula(formula, [group] * count) for count in (1, 2))
    return bool(once and np.isclose(twice, 2 * once, atol=0))


def _count_rows(groups: Sequence[_Group]) -> int:
    return sum(group.batch_size * group.batch_count for group in groups)


def _evaluate_formula(formula: str, groups: Sequence[_Group]) -> Any:
    row_count = _count_rows(groups)
    # Each batch's statistic is weighted by a power of its share of the rows.
    powers = {SUM: 0, MEAN: 1, INVERSE: 2}
    stack: list[Any] = []
    index = 0
    for token in formula.split():
        if (power := powers.get(token)) is not None:
            terms = [group.statistics[index] * group.batch_size**power for group in groups]
            stack.append(reduce(operator.add, terms) / row_count**power)
            index += 1
        else:
            operand_count, function = OPERATORS[token]
            stack[-operand_count:] = [function(*stack[-operand_count:])]
    return stack[0]
