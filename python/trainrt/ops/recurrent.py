"""One direction of one recurrent layer, on the tuned kernel."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, ClassVar, NamedTuple

from trainrt.graph import Extent, Gradients, Labels, Lowering, Node, Op, Shape, Value, View, numel
from trainrt.ops import pointwise
from trainrt.ops.indexing import require_indices


class Cell(NamedTuple):
    kind: str
    gates: int
    saved: int  # vectors of the hidden size that a step keeps for backward, besides its output


CELLS = {
    "tanh": Cell("rnn", 1, 0),
    "relu": Cell("rnn", 1, 0),
    "lstm": Cell("lstm", 4, 5),
    "gru": Cell("gru", 3, 4),
}


class Slot(IntEnum):
    X = 0
    HIDDEN = 1
    MEMORY = 2  # an LSTM's cell state
    INPUT_WEIGHTS = 3
    HIDDEN_WEIGHTS = 4
    LENGTHS = 5
    INPUT_BIAS = 6
    HIDDEN_BIAS = 7


# The inputs that have gradients, in the order of RecurrentBackward's outputs.
GRADIENT_SLOTS = [slot for slot in Slot if slot is not Slot.LENGTHS]


class RecurrentOp(Op):
    transposes_weights: ClassVar[bool]

    def __init__(self, cell: str, hidden_size: int, batch_first: bool, reverse: bool) -> None:
        self.kind = CELLS[cell].kind
        self.cell = cell
        self.hidden_size = hidden_size
        self.batch_first = batch_first
        self.reverse = reverse

    @property
    def settings(self) -> tuple[str, int, bool, bool]:
        return self.cell, self.hidden_size, self.batch_first, self.reverse

    @property
    def sequence_labels(self) -> Sequence[str | None]:
        return ["batch"] if self.batch_first else [None, "batch"]

    def batch_axis(self, node: Node) -> int:
        return 0 if self.batch_first else 1

    @property
    def gate_size(self) -> int:
        return CELLS[self.cell].gates * self.hidden_size

    def work(self, node: Node) -> Extent:
        # The gates take as long as this many more inputs would.
        return self.product_flops(node, node.input.shape[2] + self.hidden_size + 32)

    def flops(self, node: Node) -> Extent:
        return self.product_flops(node, node.input.shape[2] + self.hidden_size)

    def product_flops(self, node: Node, width: Extent) -> Extent:
        return 2 * numel(node.input.shape[:2]) * self.gate_size * width

    def time_major(self, view: View) -> View:
        return view.permuted([1, 0, 2]) if self.batch_first and len(view.shape) == 3 else view

    def read_rows(self, kernels: Lowering, value: Value | None) -> View | None:
        if value is None:
            return None
        view = kernels.read(value)
        return self.time_major(view if view.has_dense_rows else kernels.dense(value))

    def write_rows(self, kernels: Lowering, value: Value) -> View | None:
        if not kernels.is_read(value):
            return None
        return self.time_major(kernels.write(value, rows=value.rank == 3))

    def common_reads(self, node: Node, kernels: Lowering) -> list[View | None]:
        states = [self.read_rows(kernels, value) for value in node.inputs[: Slot.INPUT_WEIGHTS]]
        *weights, lengths = (
            value and kernels.dense(value)
            for value in node.inputs[Slot.INPUT_WEIGHTS : Slot.LENGTHS + 1]
        )
        if self.transposes_weights:  # packed ones, which have three axes, are already transposed
            weights = [w.transposed() if w and len(w.shape) == 2 else w for w in weights]
        return [*states, *weights, lengths]

    def kernel_attributes(self, sequence: Shape) -> dict[str, Any]:
        return {
            "cell": self.cell,
            "time": sequence[1 if self.batch_first else 0],
            "batch": sequence[0 if self.batch_first else 1],
            "input_size": sequence[2],
            "hidden_size": self.hidden_size,
            "reverse": self.reverse,
        }


class Recurrent(RecurrentOp):
    """Inputs: see Slot. Outputs: the sequence, the final hidden state and memory, and what
    backward needs. The kernel writes only those that are read."""

    transposes_weights = True
    weight_slots = (Slot.INPUT_WEIGHTS, Slot.HIDDEN_WEIGHTS, Slot.INPUT_BIAS, Slot.HIDDEN_BIAS)

    def gradient(
        self, node: Node, cotangents: Sequence[Value | None], needs: Sequence[bool]
    ) -> Gradients:
        inputs = list(node.inputs[: Slot.LENGTHS + 1])
        if not needs[Slot.X]:
            inputs[Slot.INPUT_WEIGHTS] = None
        output, _, _, saved = node.outputs
        reads_output = self.cell != "lstm" or needs[Slot.HIDDEN_WEIGHTS]
        inputs += [output if reads_output else None, saved if CELLS[self.cell].saved else None]
        operands = [node.inputs[slot] for slot in GRADIENT_SLOTS]
        shapes = [value.shape if value else (0,) for value in operands]
        op = RecurrentBackward(*self.settings)
        gradients = node.graph.add_node(op, [*inputs, *cotangents[:3]], shapes)
        return [*gradients[: Slot.LENGTHS], None, *gradients[Slot.LENGTHS :]]

    def labels(self, node: Node) -> Labels:
        sequence, state = self.sequence_labels, ["batch"]
        inputs = [sequence, state, state, (), (), state, (), ()]
        return inputs, [sequence, state, state, [None, "batch"]]

    def lower(self, node: Node, kernels: Lowering) -> None:
        *results, saved = node.outputs
        biases = [value and kernels.dense(value) for value in node.inputs[Slot.INPUT_BIAS :]]
        kernels.emit(
            "recurrent",
            self.common_reads(node, kernels) + biases,
            [self.write_rows(kernels, value) for value in results] + [kernels.write_if_read(saved)],
            **self.kernel_attributes(node.input.shape),
        )


class RecurrentBackward(RecurrentOp):
    """Inputs: the forward ones up to the lengths, its output and what it saved, then the gradients
    of its three results. The kernel computes only the gradients that are read."""

    transposes_weights = False

    def work(self, node: Node) -> Extent:
        return 2 * super().work(node)

    def flops(self, node: Node) -> Extent:
        read = {value for reader in node.graph.nodes for value in reader.inputs}
        products = [
            node.outputs[slot] for slot in (Slot.X, Slot.INPUT_WEIGHTS, Slot.HIDDEN_WEIGHTS)
        ]
        widths = [value.shape[-1] for value in products if value in read]
        return self.product_flops(node, sum(widths) + self.hidden_size)

    def labels(self, node: Node) -> Labels:
        sequence, state = self.sequence_labels, ["batch"]
        forward = [sequence, state, state, (), (), state]
        inputs = [*forward, sequence, [None, "batch"], sequence, state, state]
        states = [state if value else () for value in node.inputs[Slot.HIDDEN : Slot.MEMORY + 1]]
        return inputs, [sequence, *states, (), (), (), ()]

    def lower(self, node: Node, kernels: Lowering) -> None:
        output, saved, *cotangents = node.inputs[Slot.LENGTHS + 1 :]
        reads = self.common_reads(node, kernels)
        reads += [self.read_rows(kernels, output), saved and kernels.dense(saved)]
        reads += [self.read_rows(kernels, value) for value in cotangents]
        writes = [self.write_rows(kernels, value) for value in node.outputs]
        kernels.emit(
            "recurrent_backward", reads, writes, **self.kernel_attributes(node.input.shape)
        )


def recurrent(
    cell: str,
    x: Value,
    state: Sequence[Value | None],
    weights: tuple[Value, Value],
    biases: Sequence[Value | None],
    lengths: Value | None = None,
    *,
    batch_first: bool = False,
    reverse: bool = False,
) -> tuple[Value, ...]:
    """The output sequence, the final hidden state and the final memory.

    `state` is (hidden, memory), each [batch, hidden] or None. Weights and biases are (input,
    hidden), shaped as in PyTorch.
    """
    graph, env, what = x.graph, x.graph.env, CELLS[cell].kind

    def expect(name: str, value: Value | None, shape: Shape, fix: str) -> None:
        if value and not env.equal_shapes(value.shape, shape):
            message = f"expected {name} of shape {env.hints.of(shape)}, got {value.sizes}; {fix}"
            raise graph.error(what, message)

    for value in filter(None, (x, *state, *weights, *biases)):
        pointwise.require_float(what, "input" if value is x else "state or weight", value)
    if x.rank != 3 or any(matrix.rank != 2 for matrix in weights):
        raise graph.error(
            what,
            f"expected an input with 3 axes and weights with 2, got {x.sizes}, "
            f"{weights[0].sizes} and {weights[1].sizes}",
        )
    size = env.specialize(weights[1].shape[1])
    gates = CELLS[cell].gates * size
    batch, time = x.shape[:2] if batch_first else x.shape[1::-1]
    if size < 1 or not env.at_least(time, 1):
        raise graph.error(what, f"needs at least one time step and one hidden unit, got {x.sizes}")
    expect("an input", x, (*x.shape[:2], weights[0].shape[1]), "reshape it or change input_size")
    for matrix in weights:
        expect("a weight", matrix, (gates, matrix.shape[1]), "it has one row for each gate unit")
    for bias in biases:
        expect("a bias", bias, (gates,), "it has one element for each gate unit")
    for part in state:
        expect("each layer's state", part, (batch, size), "its batch must be the input's")
    expect("lengths", lengths, (batch,), "give one length for each sample")
    if lengths:
        require_indices(what, "lengths", lengths)
    final = (batch, size)
    shapes = [(*x.shape[:2], size), final, final, (time, batch, CELLS[cell].saved * size)]
    op = Recurrent(cell, size, batch_first, reverse)
    return graph.add_node(op, [x, *state, *weights, lengths, *biases], shapes)[:3]
