"""Collects ONNX nodes, and knows which tensor holds each of a traced graph's values."""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

from trainrt.graph import Dim, DType, Extent, Graph, Node, Role, Shape, Value
from trainrt.graph.dims import Atom, symbol

type Order = tuple[int, ...]
# A tensor's name, a constant, or None for an optional input that is absent.
type Operand = str | float | Sequence[int] | NDArray[Any] | None
type Rule = Callable[[Builder, Node], None]


class Held(NamedTuple):
    """A tensor that holds a value with its axes in this order.

    A transpose is written only when an op needs another order, so those between two channels-last
    ops cancel.
    """

    name: str
    order: Order


class Builder:
    def __init__(self, graph: Graph, reserved: Iterable[str]) -> None:
        self.graph = graph
        self.scope = ""
        self.nodes: list[NodeProto] = []
        self.arrays: dict[str, NDArray[Any]] = {}  # constants, which become nodes if they are read
        self.held: dict[Value, Held] = {}
        self.symbols: dict[Extent, tuple[str, int]] = {}  # the input and axis that give each
        self._taken = set(reserved)
        self._made: dict[Hashable, list[str]] = {}

    def op(self, op_type: str, *operands: Operand, **attributes: Any) -> str:
        return self.outputs_of(op_type, 1, *operands, **attributes)[0]

    def outputs_of(
        self, op_type: str, count: int, *operands: Operand, **attributes: Any
    ) -> list[str]:
        inputs = [self._operand(operand) for operand in operands]
        while inputs and not inputs[-1]:
            inputs.pop()
        key = (op_type, count, *inputs, repr(attributes))
        if key not in self._made or op_type.startswith("Random"):
            outputs = self._made[key] = [self._new_name(op_type) for _ in range(count)]
            self.nodes.append(helper.make_node(op_type, inputs, outputs, outputs[0], **attributes))
        return self._made[key]

    def constant(self, data: Any) -> str:
        array = np.asarray(data)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._made:
            self._made[key] = [self._new_name("Constant")]
            self.arrays[self._made[key][0]] = array
        return self._made[key][0]

    def cast(self, name: str, dtype: str) -> str:
        return self.op("Cast", name, to=element_type(dtype))

    def bind(self, value: Value, name: str, order: Order | None = None) -> None:
        self.held[value] = Held(name, order or tuple(range(value.rank)))

    def read(self, value: Value, order: Order | None = None) -> str:
        """The value with its axes in this order, by default their own."""
        name, held = self.held[value]
        steps = [held.index(axis) for axis in order or range(value.rank)]
        return name if steps == sorted(steps) else self.op("Transpose", name, perm=steps)

    def optional(self, value: Value | None) -> str | None:
        return None if value is None else self.read(value)

    def number(self, value: Value) -> Any:
        """The number, if the value is a scalar that traced code captured, perhaps expanded."""
        source = value.root.placeholder
        if source and source.role is Role.CONSTANT and value.root.rank == 0:
            return self.graph.constants[source.source].item()
        return None

    def filled(self, shape: Shape, number: float, dtype: DType = DType.FLOAT32) -> str:
        if _is_fixed(shape) and len(shape) < 2:
            return self.constant(np.full(self.graph.env.hints.of(shape), number, dtype.value))
        fill = numpy_helper.from_array(np.array([number], dtype.value))
        return self.op("ConstantOfShape", self.sizes(shape), value=fill)

    def sizes(self, extents: Iterable[Extent]) -> str:
        """The extents as a vector, computed from the inputs' shapes."""
        extents = list(extents)
        if _is_fixed(extents):
            return self.constant(np.array(extents, np.int64))
        parts = [self._size(extent) for extent in extents]
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=0)

    def scalar(self, extent: Extent) -> str:
        if isinstance(extent, int):
            return self.constant(extent)
        return self.op("Squeeze", self._size(extent), [0])

    def positions(self, count: Extent, start: Extent = 0) -> str:
        return self.op("Range", self.scalar(start), self.scalar(start + count), 1)

    def reshape(self, name: str, old: Shape, new: Shape) -> str:
        if new == old:
            return name
        if [n for n in old if n != 1] == [n for n in new if n != 1] and not _is_fixed(new[1:]):
            for op_type, shape in ("Squeeze", old), ("Unsqueeze", new):
                ones = [axis for axis, extent in enumerate(shape) if extent == 1]
                name = self.op(op_type, name, ones) if ones else name
            return name
        # Most shapes can be constants: 0 keeps the input's extent, and -1 takes what is left.
        varying = [axis for axis, extent in enumerate(new) if isinstance(extent, Dim)]
        are_kept = all(old[axis : axis + 1] == (new[axis],) for axis in varying)
        if 0 not in new and (are_kept or len(varying) == 1):
            stand_in = 0 if are_kept else -1
            constants = [stand_in if axis in varying else n for axis, n in enumerate(new)]
            return self.op("Reshape", name, self.sizes(constants))
        return self.op("Reshape", name, self.sizes(new), allowzero=1)

    def with_axes_after(self, name: str, count: int) -> str:
        return self.op("Unsqueeze", name, list(range(-count, 0))) if count else name

    def slice(self, name: str, axis: int, start: Extent, stop: Extent, step: int = 1) -> str:
        bounds = self.sizes([start]), self.sizes([stop])
        return self.op("Slice", name, *bounds, [axis], None if step == 1 else [step])

    def floor_divide(self, dividend: str, divisor: str) -> str:
        """Div rounds integers towards zero."""
        return self.op("Div", self.op("Sub", dividend, self.op("Mod", dividend, divisor)), divisor)

    def _size(self, extent: Extent) -> str:
        if isinstance(extent, int):
            return self.sizes([extent])
        terms = []
        for atoms, factor in extent.terms.items():
            factors = [self._atom(atom) for atom in atoms]
            factors += [self._size(factor)] if factor != 1 or not atoms else []
            terms.append(functools.reduce(functools.partial(self.op, "Mul"), factors))
        return functools.reduce(functools.partial(self.op, "Add"), terms)

    def _atom(self, atom: Atom) -> str:
        if atom.quotient:
            return self.floor_divide(*map(self._size, atom.quotient))
        name, axis = self.symbols[symbol(atom.name)]
        return self.op("Shape", name, start=axis, end=axis + 1)

    def _operand(self, operand: Operand) -> str:
        if operand is None:
            return ""
        return operand if isinstance(operand, str) else self.constant(operand)

    def _new_name(self, op_type: str) -> str:
        name = f"{self.scope}/{op_type}_{len(self._taken)}"
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name


def element_type(dtype: str) -> int:
    if dtype == "bfloat16":  # which NumPy does not define
        return int(TensorProto.BFLOAT16)
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(str(dtype))))


def _is_fixed(extents: Iterable[Extent]) -> bool:
    return all(isinstance(extent, int) for extent in extents)
