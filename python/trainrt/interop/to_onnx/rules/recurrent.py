"""Recurrent layers. The weights stay as PyTorch shapes them, and nodes reorder their gates."""

from typing import Any, NamedTuple

from trainrt.graph import Node, Value
from trainrt.interop.to_onnx.builder import Builder, Rule
from trainrt.ops.recurrent import Recurrent, Slot


class _Cell(NamedTuple):
    op_type: str
    gates: tuple[int, ...]  # ours, in the order that ONNX has them
    attributes: dict[str, Any]


_CELLS = {
    "tanh": _Cell("RNN", (0,), {}),
    "relu": _Cell("RNN", (0,), {"activations": ["Relu"]}),
    "lstm": _Cell("LSTM", (0, 3, 1, 2), {}),
    "gru": _Cell("GRU", (1, 0, 2), {"linear_before_reset": 1}),
}


def _recurrent(b: Builder, node: Node) -> None:
    op, inputs = node.op, node.inputs
    assert isinstance(op, Recurrent)
    cell, size = _CELLS[op.cell], op.hidden_size

    def gates(value: Value | None) -> list[str]:
        if value is None:
            return [b.filled((len(cell.gates) * size,), 0.0)]
        if len(cell.gates) == 1:
            return [b.read(value)]
        return [b.slice(b.read(value), 0, gate * size, (gate + 1) * size) for gate in cell.gates]

    def one_direction(*slots: Slot) -> str | None:
        parts = [part for slot in slots for part in gates(inputs[slot])]
        if not any(inputs[slot] for slot in slots):
            return None
        return b.op("Unsqueeze", b.op("Concat", *parts, axis=0) if parts[1:] else parts[0], [0])

    # onnxruntime takes only time-major sequences.
    order = (1, 0, 2) if op.batch_first else None
    lengths = inputs[Slot.LENGTHS]
    states = [b.optional(inputs[slot]) for slot in (Slot.HIDDEN, Slot.MEMORY)]
    sequence, *finals = b.outputs_of(
        cell.op_type,
        3 if op.cell == "lstm" else 2,
        b.read(node.input, order),
        one_direction(Slot.INPUT_WEIGHTS),
        one_direction(Slot.HIDDEN_WEIGHTS),
        one_direction(Slot.INPUT_BIAS, Slot.HIDDEN_BIAS),
        b.cast(b.read(lengths), "int32") if lengths else None,
        *[state and b.op("Unsqueeze", state, [0]) for state in states],
        hidden_size=size,
        direction="reverse" if op.reverse else "forward",
        **cell.attributes,
    )
    b.bind(node.output, b.op("Squeeze", sequence, [1]), order)
    for value, final in zip(node.outputs[1:], finals, strict=False):
        b.bind(value, b.op("Squeeze", final, [0]))


RULES: dict[type, Rule] = {Recurrent: _recurrent}
