"""Symbolic extents: polynomials with integer coefficients over symbols and floor quotients.

Equal polynomials are one object, so `==` and `hash` are structural and cost nothing. An expression
that reduces to a constant is a plain int.
"""

import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import cache, lru_cache

type Extent = int | Dim
type Shape = tuple[Extent, ...]
type _Monomial = tuple[Atom, ...]
type _Terms = dict[_Monomial, int]

_serials = itertools.count()
_polynomials: weakref.WeakValueDictionary[object, Dim] = weakref.WeakValueDictionary()
_quotients: weakref.WeakValueDictionary[object, Atom] = weakref.WeakValueDictionary()


class Atom:
    """A named symbol, or the floor of a quotient that does not divide exactly."""

    __slots__ = ("__weakref__", "name", "quotient", "serial")

    def __init__(self, name: str, quotient: tuple[Extent, Extent] | None = None) -> None:
        self.name = name
        self.quotient = quotient
        self.serial = next(_serials)


class Dim:
    __slots__ = ("__weakref__", "terms")

    def __init__(self, terms: _Terms) -> None:
        self.terms = terms

    def __add__(self, other: Extent) -> Extent:
        return self if other == 0 else _add(self, other)

    def __mul__(self, other: Extent) -> Extent:
        return self if other == 1 else _multiply(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Extent:
        return _multiply(self, -1)

    def __sub__(self, other: Extent) -> Extent:
        return self + -other

    def __rsub__(self, other: Extent) -> Extent:
        return -self + other

    def __floordiv__(self, other: Extent) -> Extent:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Extent) -> Extent:
        return _floor_divide(other, self)

    @property
    def degree(self) -> int:
        return max(map(len, self.terms))

    def symbols(self) -> Iterator[Dim]:
        for atom in itertools.chain.from_iterable(self.terms):
            if atom.quotient is None:
                yield symbol(atom.name)
            else:
                for part in atom.quotient:
                    if isinstance(part, Dim):
                        yield from part.symbols()

    def substitute(self, value_of: Callable[[Dim], Extent]) -> Extent:
        """The expression with each symbol replaced."""
        total: Extent = 0
        for monomial, coefficient in self.terms.items():
            term: Extent = coefficient
            for atom in monomial:
                if atom.quotient is None:
                    term *= value_of(symbol(atom.name))
                else:
                    top, bottom = (
                        part.substitute(value_of) if isinstance(part, Dim) else part
                        for part in atom.quotient
                    )
                    term *= top // bottom
            total += term
        return total

    def __repr__(self) -> str:
        return "+".join(
            "*".join([str(factor)] * (factor != 1 or not atoms) + [atom.name for atom in atoms])
            for atoms, factor in self.terms.items()
        ).replace("+-", "-")


class Sizes(dict[Extent, int]):
    """Gives the value of any extent, once it holds the values of the symbols."""

    def __missing__(self, extent: Extent) -> int:
        if isinstance(extent, int):
            return extent
        value = extent.substitute(self._symbol_value)
        assert isinstance(value, int)
        self[extent] = value
        return value

    def _symbol_value(self, name: Dim) -> int:
        if name not in self:
            raise KeyError(name)
        return self[name]

    def of(self, shape: Iterable[Extent]) -> tuple[int, ...]:
        return tuple([self[extent] for extent in shape])


@cache
def symbol(name: str) -> Dim:
    result = _intern({(Atom(name),): 1})
    assert isinstance(result, Dim)
    return result


@lru_cache(maxsize=4096)
def numel(shape: Shape) -> Extent:
    return math.prod(shape)


@lru_cache(maxsize=4096)
def exact_quotient(dividend: Extent, divisor: Extent) -> Extent | None:
    """The quotient, if the division leaves no remainder whatever the symbols' values are."""
    if divisor == 0:
        return None
    divisor_atoms, divisor_factor = max(_terms(divisor).items(), key=_term_order)
    quotient: Extent = 0
    while dividend != 0:
        atoms, factor = max(_terms(dividend).items(), key=_term_order)
        remaining = list(atoms)
        for atom in divisor_atoms:
            if atom not in remaining:
                return None
            remaining.remove(atom)
        if factor % divisor_factor:
            return None
        term = _intern({tuple(remaining): factor // divisor_factor})
        quotient += term
        dividend -= term * divisor
    return quotient


def _terms(extent: Extent) -> _Terms:
    return extent.terms if isinstance(extent, Dim) else {(): extent}


def _term_order(term: tuple[_Monomial, int]) -> tuple[int, list[int]]:
    return len(term[0]), [atom.serial for atom in term[0]]


def _intern(terms: _Terms) -> Extent:
    terms = {monomial: factor for monomial, factor in terms.items() if factor}
    if not any(terms):
        return terms.get((), 0)
    return _polynomials.setdefault(frozenset(terms.items()), Dim(terms))


@lru_cache(maxsize=4096)
def _add(left: Dim, right: Extent) -> Extent:
    terms = dict(left.terms)
    for monomial, factor in _terms(right).items():
        terms[monomial] = terms.get(monomial, 0) + factor
    return _intern(terms)


@lru_cache(maxsize=4096)
def _multiply(left: Dim, right: Extent) -> Extent:
    terms: _Terms = {}
    for (first, a), (second, b) in itertools.product(left.terms.items(), _terms(right).items()):
        monomial = tuple(sorted(first + second, key=lambda atom: -atom.serial))
        terms[monomial] = terms.get(monomial, 0) + a * b
    return _intern(terms)


def _floor_divide(dividend: Extent, divisor: Extent) -> Extent:
    if divisor == 0:
        raise ZeroDivisionError("a size was divided by zero")
    if (exact := exact_quotient(dividend, divisor)) is not None:
        return exact
    parts = (dividend, divisor)
    atom = _quotients.setdefault(parts, Atom(f"(({dividend})//({divisor}))", parts))
    return _intern({(atom,): 1})
