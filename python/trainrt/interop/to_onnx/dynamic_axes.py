"""Finds the axes along which a traced graph does not compute what the model does.

A trace is right for the sizes that pass its guards. The model is traced again just outside each
guard, and outside each guard of those traces in turn, and the graphs are compared at those sizes.
"""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from trainrt.graph import Dim, ShapeEnv, Sizes
from trainrt.interop.to_onnx.equivalence import ValueNumbering
from trainrt.interop.to_onnx.tracing import Axis, Shapes, Traced, Tracer

_MOST_TRACES = 512  # after which an axis is fixed without a counterexample
_MOST_FAILURES_FOLLOWED = 16
_MOST_UNIT_AXES = 2  # that are tried together, apart from all at once
_SMALLEST_REGULAR_SIZE = 4  # below it, slices such as x[:, 1:-1] become empty
_NEIGHBORHOOD = 8
_LARGEST_SIZE = 2**31 - 1

type _Point = tuple[int, ...]  # a size for each free symbol
type _Guard = tuple[Dim, Callable[[int, int], bool]]


class Difference(NamedTuple):
    axis: Axis
    size: int  # at which the model takes another path
    is_lower_bound: bool = False  # the axis stays dynamic, and the file rejects sizes up to this


class _Region(NamedTuple):
    """The sizes at which the model's code runs as it did at `shapes`, or fails as it did."""

    shapes: Shapes
    env: ShapeEnv

    def contains(self, shapes: Shapes) -> bool:
        pairs = list(zip(itertools.chain(*self.shapes), itertools.chain(*shapes), strict=True))
        if any(min(own, other) < 2 and own != other for own, other in pairs):
            return False
        return self.env.admits([other for own, other in pairs if own > 1])


def trace_with_valid_axes(tracer: Tracer) -> tuple[Traced, list[Difference]]:
    """Restricts axes until the graph is right at all the sizes that are left."""
    differences: dict[Axis, Difference] = {}
    while True:
        traced = tracer.trace({d.axis for d in differences.values() if not d.is_lower_bound})
        minimums = get_minimum_sizes(differences.values())
        found = _Search(tracer, traced, minimums).find_difference() if traced.outputs else None
        if found is None:
            return traced, list(differences.values())
        index, axis = found.axis
        is_degenerate = found.size < min(_SMALLEST_REGULAR_SIZE, tracer.example_shapes[index][axis])
        is_lower_bound = is_degenerate and found.axis != traced.batch_position
        differences[found.axis] = found._replace(is_lower_bound=is_lower_bound)


def find_pinned_axes(
    tracer: Tracer, traced: Traced, differences: Iterable[Difference]
) -> Iterator[Axis]:
    """The axes that tracing fixed, although the model also accepts twice their size."""
    reported = {traced.batch_position, *(difference.axis for difference in differences)}
    for index, value in enumerate(traced.inputs):
        for axis, extent in enumerate(value.shape):
            if isinstance(extent, int) and extent > 1 and (index, axis) not in reported:
                shapes = list(traced.shapes)
                shapes[index] = _replace_size(shapes[index], axis, 2 * extent)
                if tracer.try_trace(shapes)[0]:
                    yield index, axis


def get_minimum_sizes(differences: Iterable[Difference]) -> dict[Axis, int]:
    return {each.axis: each.size + 1 for each in differences if each.is_lower_bound}


class _Search:
    def __init__(self, tracer: Tracer, traced: Traced, minimums: dict[Axis, int]) -> None:
        self._minimums = minimums
        self._tracer, self._traced, env = tracer, traced, traced.graph.env
        self._symbols = [name for name in env.symbols if env.resolve(name) is name]
        self._start = tuple(env.hints[name] for name in self._symbols)
        self._extents = {
            (index, axis): extent
            for index, value in enumerate(traced.inputs)
            for axis, extent in enumerate(value.shape)
        }
        self._regions = [_Region(traced.shapes, env)]
        self._probes: set[_Point] = set()  # traced even if they pass the guards of a failure
        self._probe_count = 0
        self._boundaries: dict[Any, list[int]] = {}

    def find_difference(self) -> Difference | None:
        start, indices = self._start, range(len(self._start))
        queue = collections.deque(_replace_size(start, index, 1) for index in indices)
        queue += [*self._cross_guards(self._regions[0], start), (1,) * len(start)]
        trace_count = failure_count = 0
        while queue:
            point = queue.popleft()
            shapes = self._get_shapes(point)
            if shapes is None:
                continue
            if point in self._probes:
                self._probes.remove(point)
            elif any(region.contains(shapes) for region in self._regions):
                continue
            other, env = self._tracer.try_trace(shapes)
            self._regions.append(region := _Region(shapes, env))
            if other is None:  # a size that the model rejects has no right result
                failure_count += 1
                queue += self._probe_larger_sizes(point)
            else:
                trace_count += 1
                for sample in self._sample_region(region, point):
                    if trace_count > _MOST_TRACES or not self._is_equivalent(other, sample):
                        return self._blame_axis(sample)
            if other or failure_count <= _MOST_FAILURES_FOLLOWED:
                crossed = self._cross_guards(region, point)
                queue += (each for each in crossed if each.count(1) <= _MOST_UNIT_AXES)
        return self._check_derived_axes()

    def _probe_larger_sizes(self, failed: _Point) -> list[_Point]:
        """An op that raises sets no guard for the reason, such as a size that it can't divide."""
        grown = [index for index, size in enumerate(failed) if size > self._start[index]]
        if len(grown) != 1 or 1 in failed or self._probe_count >= _MOST_FAILURES_FOLLOWED:
            return []
        self._probe_count += 1
        self._probes.add(probe := _replace_size(failed, grown[0], failed[grown[0]] + 1))
        return [probe]

    def _check_derived_axes(self) -> Difference | None:
        """The file can't declare that one axis is a function of another."""
        shapes = self._traced.shapes
        for (index, axis), extent in self._extents.items():
            if isinstance(extent, Dim) and extent not in self._symbols:
                size = shapes[index][axis] + 1
                changed = [
                    tuple(size if n is extent else old for n, old in zip(x.shape, s, strict=True))
                    for x, s in zip(self._traced.inputs, shapes, strict=True)
                ]
                if self._tracer.try_trace(changed)[0]:
                    return Difference((index, axis), size)
        return None

    def _get_sizes(self, point: _Point) -> Sizes:
        return Sizes(zip(self._symbols, point, strict=True))

    def _get_shapes(self, point: _Point) -> Shapes | None:
        sizes = self._get_sizes(point)
        shapes = [sizes.of(value.shape) for value in self._traced.inputs]
        is_accepted = all(
            sizes[extent] >= self._minimums.get(axis, 1)
            for axis, extent in self._extents.items()
            if isinstance(extent, Dim)
        )
        return shapes if is_accepted else None

    def _sample_region(self, region: _Region, point: _Point) -> Iterator[_Point]:
        """Two graphs may agree at a boundary alone, as x and x[:128] do."""
        yield point
        for index, size in enumerate(point):
            for other in (size + 1, size - 1) if size != self._start[index] else ():
                shapes = self._get_shapes(sample := _replace_size(point, index, other))
                if shapes and other <= _LARGEST_SIZE and region.contains(shapes):
                    yield sample

    def _is_equivalent(self, other: Traced, point: _Point) -> bool:
        extents = itertools.chain(*self._get_shapes(point) or ())
        sizes = other.graph.env.sizes([size for size in extents if size > 1])
        numbering = ValueNumbering()
        expected = other.outputs and numbering.number_outputs(other.outputs, sizes)
        try:
            actual = numbering.number_outputs(self._traced.outputs, self._get_sizes(point))
        except ZeroDivisionError:
            return False
        return actual == expected

    def _blame_axis(self, point: _Point) -> Difference:
        index = next(i for i, size in enumerate(point) if size != self._start[i])
        axis = next(key for key, extent in self._extents.items() if extent is self._symbols[index])
        return Difference(axis, point[index])

    def _cross_guards(self, region: _Region, point: _Point) -> Iterator[_Point]:
        """The nearest points that fail a guard of the region, along each free symbol."""
        pairs = zip(self._extents.values(), itertools.chain(*region.shapes), strict=True)
        extents = [extent for extent, size in pairs if size > 1]
        own_symbols = dict(zip(region.env.symbols, extents, strict=False))
        crossings: set[tuple[int, int, int]] = set()
        for expression, relation in region.env.guards:
            extent = expression.substitute(own_symbols.__getitem__)
            for symbol in set(extent.symbols()) if isinstance(extent, Dim) else ():
                assert isinstance(extent, Dim)
                index = self._symbols.index(symbol)
                sizes = self._find_boundaries((extent, relation), point, index)
                crossings.update((index, abs(size - point[index]), size) for size in sizes)
        return (_replace_size(point, index, size) for index, _, size in sorted(crossings))

    def _find_boundaries(self, guard: _Guard, point: _Point, index: int) -> list[int]:
        extent, relation = guard
        key = guard, index, tuple(point[self._symbols.index(s)] for s in extent.symbols())
        if key in self._boundaries:
            return self._boundaries[key]

        def get_sign(size: int) -> int | None:
            try:
                value = self._get_sizes(_replace_size(point, index, size))[extent]
            except ZeroDivisionError:
                return None
            return (value > 0) - (value < 0)

        def is_violated(size: int) -> bool:
            return (sign := get_sign(size)) is None or not relation(sign, 0)

        start = point[index]
        candidates = {1, *range(max(start - _NEIGHBORHOOD, 1), start + _NEIGHBORHOOD + 1)}
        candidates.update(4**power for power in range(16))
        candidates.update(map(abs, extent.terms.values()), [_LARGEST_SIZE])  # such as a modulus
        below = sorted((size for size in candidates if size <= start), reverse=True)
        above = sorted(size for size in candidates if start <= size <= _LARGEST_SIZE)
        sides = (filter(is_violated, _find_sign_changes(get_sign, side)) for side in (below, above))
        self._boundaries[key] = [size for side in sides for size in itertools.islice(side, 1)]
        return self._boundaries[key]


def _find_sign_changes(get_sign: Callable[[int], int | None], sizes: list[int]) -> Iterator[int]:
    """Bisects between successive sizes, for the first size that has another sign."""
    for near, end in itertools.pairwise(sizes):
        while (sign := get_sign(near)) != get_sign(end):
            far = end
            while abs(far - near) > 1:
                middle = (near + far) // 2
                near, far = (middle, far) if get_sign(middle) == sign else (near, middle)
            yield (near := far)


def _replace_size(point: _Point, index: int, size: int) -> _Point:
    return (*point[:index], size, *point[index + 1 :])
