"""Answers questions about symbolic extents, and records what each answer assumed."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence

from trainrt.graph.dims import Dim, Extent, Shape, Sizes, exact_quotient, symbol

type _Relation = Callable[[int, int], bool]


class ShapeEnv:
    """A question is answered by the sizes of the call being traced, its *hints*.

    The answer becomes a *guard*. What is compiled under these guards serves every call whose sizes
    pass them.
    """

    def __init__(self) -> None:
        self.symbols: list[Dim] = []
        self.hints = Sizes()
        self.guards: set[tuple[Dim, _Relation]] = set()  # relation(extent, 0) holds
        self._known: dict[Dim, Extent] = {}  # symbols that an equality has eliminated
        self._resolved: dict[Dim, Extent] = {}

    def new_symbol(self, hint: int) -> Dim:
        name = symbol(f"s{len(self.symbols)}")
        self.symbols.append(name)
        self.hints[name] = hint
        return name

    def sizes(self, values: Sequence[int]) -> Sizes:
        return Sizes(zip(self.symbols, values, strict=True))

    def with_hints(self, values: Sequence[int]) -> ShapeEnv:
        """A copy that answers further questions by these sizes, which pass the guards."""
        twin = ShapeEnv()
        twin.symbols, twin.hints = list(self.symbols), self.sizes(values)
        twin.guards, twin._known = set(self.guards), dict(self._known)
        return twin

    def admits(self, values: Sequence[int]) -> bool:
        sizes = self.sizes(values)
        try:
            return all(relation(sizes[extent], 0) for extent, relation in self.guards)
        except ZeroDivisionError:
            return False

    def resolve(self, extent: Extent) -> Extent:
        """The extent without the symbols that have been found equal to something else."""
        if isinstance(extent, int) or not self._known:
            return extent
        if extent not in self._resolved:
            self._resolved[extent] = extent.substitute(
                lambda name: self.resolve(self._known[name]) if name in self._known else name
            )
        return self._resolved[extent]

    def resolve_shape(self, shape: Iterable[Extent]) -> Shape:
        return tuple(map(self.resolve, shape))

    def equal(self, left: Extent, right: Extent) -> bool:
        if left == right:
            return True
        difference = self.resolve(left - right)
        if isinstance(difference, int):
            return difference == 0
        if self.hints[difference] != 0:
            self.guards.add((difference, operator.ne))
            return False
        self.guards.add((difference, operator.eq))
        self._eliminate_symbol(difference)
        return True

    def equal_shapes(self, left: Shape, right: Shape) -> bool:
        return len(left) == len(right) and all(map(self.equal, left, right, strict=True))

    def at_least(self, left: Extent, right: Extent) -> bool:
        difference = self.resolve(left - right)
        answer = self.hints[difference] >= 0
        if isinstance(difference, Dim):
            self.guards.add((difference, operator.ge if answer else operator.lt))
        return answer

    def specialize(self, extent: Extent) -> int:
        """The extent's value in this call. Calls with another value are compiled anew."""
        value = self.hints[extent]
        self.equal(extent, value)
        return value

    def _eliminate_symbol(self, zero: Dim) -> None:
        # The newest symbol goes, so that an input's extents keep their names.
        for name in sorted(set(zero.symbols()), key=self.symbols.index, reverse=True):
            factor = zero.terms.get(next(iter(name.terms)), 0)
            solution = exact_quotient(name * factor - zero, factor)
            if isinstance(solution, int) or (solution and name not in solution.symbols()):
                self._known[name] = solution
                self._resolved.clear()
                return
        if not self._equate_symbols(zero):
            self._specialize_until_zero(zero)

    def _specialize_until_zero(self, zero: Dim) -> None:
        """Leaves free the symbols that the equality does not depend on, such as a batch size that
        is a factor of both sides."""
        names = sorted(set(zero.symbols()), key=self.symbols.index, reverse=True)
        unchanged = {name: name for name in names}
        for name in names:
            with contextlib.suppress(ZeroDivisionError):
                if zero.substitute((unchanged | {name: self.hints[name]}).__getitem__) == 0:
                    self.specialize(name)
                    return
        for name in names:
            if isinstance(self.resolve(zero), Dim):
                self.specialize(name)

    def _equate_symbols(self, zero: Dim) -> bool:
        """Where an equality follows from two inputs' extents being equal, as in
        `mask.view(tokens.shape[0], -1)`, assuming that serves more shapes than fixing them does."""
        names = sorted(set(zero.symbols()), key=self.symbols.index)
        pairs = [
            (b, a) for a, b in itertools.combinations(names, 2) if self.hints[a] == self.hints[b]
        ]
        for chosen in itertools.chain(zip(pairs), itertools.combinations(pairs, 2)):
            older = {name: name for name in names} | dict(chosen)
            with contextlib.suppress(ZeroDivisionError):
                if zero.substitute(older.__getitem__) == 0:
                    return all(self.equal(*pair) for pair in chosen)
        return False
