"""A group of elementwise ops and reductions that runs as one pass over memory."""

from typing import NamedTuple

from trainrt.graph import Extent, Lowering, Node, Op, Shape, Value, View, numel
from trainrt.graph.op import ELEMENT_WORK
from trainrt.ops.pointwise import Pointwise
from trainrt.ops.reduction import Reduce

_AFTER_ALL = 1 << 30  # reductions read their operands when all instructions have run


class _Result(NamedTuple):
    number: int
    reduction: str
    shape: Shape


class FusedLoop(Op):
    kind = "loop"

    def __init__(self, members: list[Node], inputs: list[Value], outputs: list[Value]) -> None:
        self.members = members
        self.shape = iteration_shape(members[0])
        # Values are numbered as in the kernel: the inputs, then each instruction's result.
        numbers: dict[Value | None, int] = {value: i for i, value in enumerate(inputs)}
        self.instructions: list[str] = []
        self.arguments: list[int] = []
        self.last_reads = [0] * len(inputs)  # of each input, the value that last reads it
        for member in members:
            if isinstance(member.op, Pointwise):
                self.instructions.append(member.op.instruction(member))
                self.arguments += [*map(numbers.__getitem__, member.inputs), -1, -1][:3]
                numbers[member.output] = len(numbers)
            for number in map(numbers.__getitem__, member.inputs):
                if number < len(inputs):
                    read_at = numbers.get(member.output, _AFTER_ALL)
                    self.last_reads[number] = max(self.last_reads[number], read_at)
        self.results = [
            _Result(numbers[node.input], node.op.kind, node.op.kept_shape(node))
            if isinstance(node.op, Reduce)
            else _Result(numbers[node.output], "", self.shape)
            for node in [value.node for value in outputs]
        ]

    def work(self, node: Node) -> Extent:
        return ELEMENT_WORK * numel(self.shape)

    def flops(self, node: Node) -> Extent:
        return len(self.members) * numel(self.shape)

    def lower(self, node: Node, kernels: Lowering) -> None:
        reads = [kernels.read(value).padded(len(self.shape)) for value in node.operands]
        writes = []
        for value, result in zip(node.outputs, self.results, strict=True):
            view = kernels.write(value, strided=True)
            writes.append(view.regrouped(result.shape) if result.reduction else view)
        kernels.emit(
            "loop",
            reads,
            writes,
            shape=self.shape,
            instructions=self.instructions,
            arguments=tuple(self.arguments),
            results=tuple([result.number for result in self.results]),
            reductions=[result.reduction for result in self.results],
        )
        for view, (number, reduction, _) in zip(writes, self.results, strict=True):
            for source, last_read in zip(reads, self.last_reads, strict=True):
                if not reduction and last_read <= number:
                    kernels.may_overwrite(source, view)

    def __repr__(self) -> str:
        return f"loop[{' '.join(member.op.kind for member in self.members)}]"


def iteration_shape(node: Node) -> Shape:
    return node.input.shape if isinstance(node.op, Reduce) else node.output.shape


def emit_elementwise(
    kernels: Lowering, instruction: str | None, sources: list[View], destination: View
) -> None:
    """One instruction, or with None a copy, on views that all have the same shape."""
    kernels.emit(
        "loop",
        sources,
        [destination],
        shape=destination.shape,
        instructions=[instruction] if instruction else [],
        arguments=(*range(len(sources)), -1, -1)[:3] if instruction else (),
        results=(len(sources) if instruction else 0,),
        reductions=[""],
    )
