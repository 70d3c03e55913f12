"""Finds how a traced scalar reduces the rows of its batch, as a formula that `Totals` evaluates."""

import math
from enum import Enum, auto
from typing import Any, NamedTuple

from trainrt.frontend import Tensor, trees
from trainrt.frontend.trace import Trace
from trainrt.graph import Dim, DType, Extent, Node, Role, Rows, Shape, Value, exact_quotient
from trainrt.ops import views
from trainrt.ops.assemble import Assemble
from trainrt.training.row_scaling import find_row_scalings
from trainrt.training.totals import INVERSE, MEAN, OPERATORS, SUM

_MAX_TOKEN_COUNT = 20_000  # a value that is used twice is spelled twice, which can be exponential
_CONVERSIONS = ("reshape", "copy", "to_float")
_CONTRACTIONS = ("sum", "matmul", "linear")
# Along the batch axis, these make one row's result depend on other rows.
_ALONG_AXIS = ("softmax", "log_softmax", "cumsum", "flip", "argsort", "max", "min")


class Reduction(NamedTuple):
    formula: str
    statistics: list[Value]
    is_exact: bool  # otherwise the formula is the mean of the batches' values, weighted by rows


class _Kind(Enum):
    """How a value of the whole batch follows from those of its parts."""

    CONSTANT = auto()  # it is the same for each part; it may depend on parameters
    ROWS = auto()  # each part has its own rows of it
    SIZE = auto()  # a multiple of the row count
    INVERSE_SIZE = auto()  # a multiple of its reciprocal
    SUM = auto()
    MEAN = auto()  # weighted by rows
    FORMULA = auto()  # a scalar function of those
    UNKNOWN = auto()


_KINDS_BY_EXPONENT = {0: _Kind.CONSTANT, 1: _Kind.SIZE, -1: _Kind.INVERSE_SIZE, None: _Kind.UNKNOWN}
_TOKENS = {_Kind.SUM: SUM, _Kind.SIZE: SUM, _Kind.INVERSE_SIZE: INVERSE}


class ReductionAnalysis:
    """`first_loss_node` is the number of nodes that the model added. Those may mix rows, as a
    batch norm does: that is part of the model's output, not of the reduction."""

    def __init__(self, trace: Trace, batch: Any, first_loss_node: int) -> None:
        self._trace, self._env = trace, trace.graph.env
        self.batch_size, self._symbols = _find_batch_extent(trace, batch)
        is_specialized = not self._symbols and self.batch_size > 1
        self._scalings = find_row_scalings(trace, self.batch_size) if is_specialized else {}
        # Otherwise the code has one row, or accepts no other row count, so extents and constants
        # that equal the row count are taken for it.
        self._tracks_rows = bool(self._symbols or self._scalings)
        self._kinds: dict[Value, _Kind] = {}
        for value in trace.graph.placeholders:
            is_input = value.placeholder and value.placeholder.role is Role.INPUT
            # A vector of another length, such as class weights, is the same in every batch.
            has_rows = value.rank > 1 or self.batch_size == 1 or self._find_batch_axes(value)
            is_rows = is_input and (has_rows or value is trace.graph.placeholders[0])
            self._kinds[value] = _Kind.ROWS if is_rows and value.rank else _Kind.CONSTANT
            if not is_input and value in self._scalings:
                self._kinds[value] = self._classify_constant(value)
        for index, node in enumerate(trace.graph.nodes):
            kind = self._classify_node(node, is_in_model=index < first_loss_node)
            self._kinds.update(dict.fromkeys(node.outputs, kind))

    def find_reduction(self, result: Value) -> Reduction:
        inexact = Reduction(MEAN, [result], is_exact=False)
        tokens: list[str] = []
        statistics: list[Value] = []
        degrees: list[int] = []  # for each operand on the stack, its power of the row count
        token_indices: dict[Value, int] = {}  # of each statistic's latest use
        has_unexplained_factor = False
        pending: list[tuple[Value, bool]] = [(result, False)]
        while pending:
            value, has_operands = pending.pop()
            node, kind = value.node, self._kinds[value]
            if kind is _Kind.UNKNOWN or len(tokens) > _MAX_TOKEN_COUNT:
                return inexact
            if kind is not _Kind.FORMULA:
                is_sum = kind in (_Kind.SUM, _Kind.SIZE)
                token_indices[value] = len(tokens)
                tokens.append(_TOKENS.get(kind, MEAN))
                statistics.append(value)
                degrees.append(is_sum)
            elif not has_operands:
                operands = _list_stacked_scalars(node) or node.operands
                pending += [(value, True), *[(operand, False) for operand in operands[::-1]]]
            elif terms := _list_stacked_scalars(node):
                tokens += ["add"] * (len(terms) - 1) + ["detach"] * node.detached
                degrees[-len(terms) :] = [max(degrees[-len(terms) :])]
            elif node.op.kind not in _CONVERSIONS:
                operator, count = node.op.kind, len(node.operands)
                if operator == "div" and degrees[-2] == 1 and self._is_row_count_divisor(node):
                    tokens[-1], degrees[-1] = SUM, 1
                elif operator in ("mul", "div") and not self._tracks_rows and self.batch_size > 1:
                    factors = [self._get_constant(operand) for operand in node.operands]
                    if operator == "mul" and self.batch_size in factors and degrees[-2:] == [0, 0]:
                        factor = node.operands[factors.index(self.batch_size)]  # a mean's len(y)
                        tokens[token_indices[factor]] = SUM
                        degrees[-1] = 1
                    elif any(degrees[-2:]):
                        has_unexplained_factor |= factors != [None, None]
                tokens.append(operator)
                if node.detached:
                    tokens.append("detach")
                operand_degrees = degrees[-count:]
                degree = sum(operand_degrees) if operator == "mul" else max(operand_degrees)
                degrees[-count:] = [degrees[-2] - degrees[-1] if operator == "div" else degree]
        # Such a factor may have been computed from len(y), as 1 / len(y) is.
        if has_unexplained_factor and degrees[0]:
            return inexact
        return Reduction(" ".join(tokens), statistics, is_exact=True)

    def _classify_constant(self, value: Value) -> _Kind:
        batch_axes, _, exponent = self._scalings[value]
        return _Kind.ROWS if batch_axes else _KINDS_BY_EXPONENT[exponent]

    def _classify_node(self, node: Node, *, is_in_model: bool) -> _Kind:
        op, kinds = node.op, [self._kinds[value] for value in node.operands]
        if not node.outputs or op.has_effect:
            return _Kind.CONSTANT
        if self._scalings and all(kind is _Kind.CONSTANT for kind in kinds):
            return self._classify_constant(node.output)
        if isinstance(op, views.Iota) and self._depends_on_batch(op.start):
            return _Kind.SIZE if self._is_batch_multiple(op.start) else _Kind.UNKNOWN
        varying = set(kinds) - {_Kind.CONSTANT}
        if not varying:
            has_rows = any(map(self._depends_on_batch, node.output.shape))
            return _Kind.ROWS if has_rows else _Kind.CONSTANT
        if "batch_norm" in node.origin.kind and _Kind.ROWS in varying:
            return _Kind.ROWS
        if _Kind.ROWS not in varying:
            return self._classify_reduced(node, kinds)
        if len(varying) > 1:
            is_scaling = op.kind in ("mul", "div") and not varying.isdisjoint(
                (_Kind.SIZE, _Kind.INVERSE_SIZE, _Kind.SUM, _Kind.FORMULA)
            )
            return _Kind.ROWS if is_in_model and not is_scaling else _Kind.UNKNOWN
        return self._classify_rows(node, is_in_model=is_in_model)

    def _classify_rows(self, node: Node, *, is_in_model: bool) -> _Kind:
        """For a node whose operands are rows and constants."""
        op, output = node.op, node.output
        axes = [
            (slot, axis)
            for slot, value in enumerate(node.inputs)
            if value and self._kinds[value] is _Kind.ROWS
            for axis in self._find_batch_axes(value)
        ]
        if not self._find_batch_axes(output) and (axes or not output.rank):
            source = node.input.node if op.is_view else node  # a dot product ends with a reshape
            if source.op.kind in _CONTRACTIONS and source.origin is node.origin:
                return _Kind.SUM
            return _Kind.ROWS if self.batch_size == 1 else _Kind.UNKNOWN
        if is_in_model:
            return _Kind.ROWS
        if not self._tracks_rows:  # an axis is only known by its extent, which others may share
            is_division = op.kind == "div" and self.batch_size > 1
            is_mean = is_division and self._get_constant(node.operands[1]) == self.batch_size
            is_own_mean = node.input.node.op.kind == "sum"
            return _Kind.UNKNOWN if is_mean and not is_own_mean else _Kind.ROWS
        size = math.prod(output.shape, start=1)
        if self._depends_on_batch(size) and not self._is_batch_multiple(size):
            return _Kind.UNKNOWN
        if self._scalings and self._scalings[output].size_ratio not in (1, 2):
            return _Kind.UNKNOWN
        if op.kind in _ALONG_AXIS and not all(op.split(node, s, Rows(a)) for s, a in axes):
            return _Kind.UNKNOWN
        return _Kind.ROWS

    def _classify_reduced(self, node: Node, kinds: list[_Kind]) -> _Kind:
        """For a node that has no rows among its operands."""
        operator, first = node.op.kind, kinds[0]
        if operator in _CONVERSIONS:
            return first
        if terms := _list_stacked_scalars(node):
            is_known = all(self._kinds[term] is not _Kind.UNKNOWN for term in terms)
            return _Kind.FORMULA if is_known else _Kind.UNKNOWN
        if _Kind.UNKNOWN in kinds:
            return _Kind.UNKNOWN
        is_scalar = all(value.rank == 0 or set(value.shape) == {1} for value in node.operands)
        if is_scalar and operator in OPERATORS:
            return _Kind.FORMULA
        is_divided_sum = operator == "div" and first is _Kind.SUM
        if is_divided_sum and (kinds[1] is _Kind.SIZE or self._is_row_count_divisor(node)):
            return _Kind.MEAN
        varying = [kind for kind in kinds if kind is not _Kind.CONSTANT]
        if set(varying) not in ({_Kind.SUM}, {_Kind.MEAN}):
            return _Kind.UNKNOWN
        is_linear = (
            node.op.is_view
            or operator in ("sum", "neg")
            or (operator in ("add", "sub") and (len(varying) == 2 or _Kind.MEAN in varying))
            or (operator in ("mul", "matmul") and len(varying) == 1)
            or (operator == "div" and kinds[1] is _Kind.CONSTANT)
        )
        return varying[0] if is_linear else _Kind.UNKNOWN

    def _is_row_count_divisor(self, node: Node) -> bool:
        divisor = None if self._tracks_rows else self._get_constant(node.operands[1])
        if not divisor:
            return False
        source = node.input.node
        input_size = divisor * math.prod(source.output.sizes)
        if source.op.kind == "sum" and math.prod(source.input.sizes) == input_size:  # a mean
            return self._kinds[source.input] is _Kind.ROWS
        return divisor == 1 if self.batch_size == 1 else divisor % self.batch_size == 0

    def _get_constant(self, value: Value) -> float | None:
        while value.node.op.kind in _CONVERSIONS:
            value = value.node.input
        placeholder, op = value.placeholder, value.node.op
        if isinstance(op, views.Iota) and value.shape == (1,):
            return self._env.hints[op.start]
        if not placeholder or placeholder.role is not Role.CONSTANT or value.rank:
            return None
        self._trace.inspected_constants.add(placeholder.source)
        return float(value.graph.constants[placeholder.source])

    def _find_batch_axes(self, value: Value) -> list[int]:
        if self._symbols:
            return [axis for axis, n in enumerate(value.shape) if self._depends_on_batch(n)]
        if self._scalings:
            return self._scalings[value].batch_axes if value in self._scalings else []
        size = self.batch_size
        return [a for a, n in enumerate(value.sizes) if (n % size == 0 if size > 1 else n == 1)]

    def _depends_on_batch(self, extent: Extent) -> bool:
        extent = self._env.resolve(extent)
        return isinstance(extent, Dim) and not self._symbols.isdisjoint(extent.symbols())

    def _is_batch_multiple(self, extent: Extent) -> bool:
        quotients = [(s, exact_quotient(self._env.resolve(extent), s)) for s in self._symbols]
        return any(
            isinstance(quotient, int) or (quotient is not None and s not in quotient.symbols())
            for s, quotient in quotients
        )


def _list_stacked_scalars(node: Node) -> list[Value]:
    """The terms of `stack(terms).sum()`, if the node is such a sum."""
    if node.op.kind != "sum" or node.output.rank:
        return []
    source = node.input.node
    is_stack = isinstance(source.op, Assemble) and source.op.how == "tile"
    if is_stack and all(set(term.shape) <= {1} for term in source.operands):
        return source.operands
    return []


def _find_batch_extent(trace: Trace, batch: Any) -> tuple[int, set[Dim]]:
    """The row count, and the symbols that stand for it: none if the trace has specialized it."""
    graph, env = trace.graph, trace.graph.env
    input_shapes, target_shapes = map(_list_shapes, batch[:2])
    declared = [
        node.input.shape[axis]
        for node in graph.nodes
        if (axis := node.op.batch_axis(node)) is not None
    ]
    # A time-major input has its rows on the axis that a recurrent layer declares. A target whose
    # extent is a product has been flattened.
    second_extents = [n for shape in input_shapes for n in shape[1:2]]
    declared = [n for n in declared if isinstance(env.resolve(n), Dim) or n in second_extents]
    inputs, targets = ([shape[0] for shape in shapes] for shapes in (input_shapes, target_shapes))
    candidates = env.resolve_shape(declared + targets + inputs)
    plain = [n for n in candidates if isinstance(n, int) or n in env.symbols]
    size = env.hints[plain[0]] if plain else 1
    if size in [*plain[:1], *env.resolve_shape(inputs[:1])] or not plain:
        return max(size, 1), set()
    return size, {n for n in plain if isinstance(n, Dim) and env.hints[n] == size}


def _list_shapes(tree: Any) -> list[Shape]:
    tensors: list[Any] = []
    trees.flatten(tree, tensors, lambda item: item if type(item) is Tensor else None)
    return [tensor.value.shape for tensor in tensors if tensor.value.rank]


def find_differentiable_values(trace: Trace) -> set[Value]:
    """The values that a gradient can flow through to a parameter that trains."""
    found = {v for _, v in trace.parameters if v.placeholder and v.placeholder.trainable}
    for node in trace.graph.nodes:
        if not node.detached and any(
            value in found and node.op.differentiable(slot)
            for slot, value in enumerate(node.inputs)
        ):
            found.update(value for value in node.outputs if value.dtype is DType.FLOAT32)
    return found
