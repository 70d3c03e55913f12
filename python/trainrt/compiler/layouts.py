"""Gives weights the layout that their products read fastest."""

from collections import Counter

from trainrt.compiler import rules
from trainrt.compiler.target import Target
from trainrt.graph import Graph, Node, Phase, Role, Value, numel
from trainrt.ops.effects import written_state
from trainrt.ops.matmul import Linear, pack
from trainrt.ops.recurrent import RecurrentOp, Slot


def pack_weights(graph: Graph, target: Target) -> None:
    """Weights that this graph does not write are packed once, and again only if they change."""
    written = set(written_state(graph))
    uses = Counter((n.inputs[1], n.op.transposed) for n in graph.nodes if isinstance(n.op, Linear))
    layers = Counter(
        (matrix, n.op.transposes_weights)
        for n in graph.nodes
        if isinstance(n.op, RecurrentOp)
        for matrix in n.inputs[Slot.INPUT_WEIGHTS : Slot.HIDDEN_WEIGHTS + 1]
    )
    packed: dict[tuple[Value, bool], Value] = {}

    def is_constant(matrix: Value) -> bool:
        placeholder = matrix.placeholder
        return bool(placeholder and placeholder.role is Role.STATE and matrix not in written)

    def pack_input(node: Node, slot: int, transposed: bool) -> None:
        matrix = node.inputs[slot]
        assert matrix
        if (matrix, transposed) not in packed:
            panels = packed[matrix, transposed] = pack(matrix, transposed)
            if is_constant(matrix):
                panels.node.phase = Phase.PREPARE
        node.inputs = (*node.inputs[:slot], packed[matrix, transposed], *node.inputs[slot + 1 :])

    def choose(node: Node) -> None:
        op = node.op
        if isinstance(op, RecurrentOp):
            for slot in Slot.INPUT_WEIGHTS, Slot.HIDDEN_WEIGHTS:
                matrix = node.inputs[slot]
                if matrix and (
                    is_constant(matrix)
                    or layers[matrix, op.transposes_weights] > 1
                    or not _is_read_once(node, op, slot)
                ):
                    pack_input(node, slot, op.transposes_weights)
        elif isinstance(op, Linear):
            matrix = node.operands[1]
            reused = is_constant(matrix) or uses[matrix, op.transposed] >= rules.USES_TO_PACK
            if reused and graph.env.at_least(node.output.shape[-1], rules.COLUMNS_TO_PACK):
                pack_input(node, 1, op.transposed)
                op.packed = True

    graph.rewrite(choose)


def _is_read_once(node: Node, op: RecurrentOp, slot: Slot) -> bool:
    shape, env = node.input.shape, node.graph.env
    if shape[1 - op.batch_axis(node)] == 1:
        return True
    # Size is asked first, so that a small layer is not compiled again for another length.
    return (
        slot is Slot.INPUT_WEIGHTS
        and env.at_least(op.gate_size * shape[2], rules.COSTLY_TO_PACK)
        and env.at_least(rules.ROWS_READ_AT_ONCE, numel(shape[:2]))
    )
