"""Scaled dot-product attention, computed in blocks so that the scores are never stored."""

from collections.abc import Hashable, Sequence
from enum import IntEnum

from trainrt.graph import Extent, Gradients, Labels, Lowering, Node, Op, Value, View, numel
from trainrt.graph.op import ELEMENT_WORK
from trainrt.ops import reduction, views


class Slot(IntEnum):  # as in fused/attention/heads.hpp
    QUERY = 0
    KEY = 1
    VALUE = 2
    SCALE = 3
    FIRST_MASK = 4
    SECOND_MASK = 5
    UNIFORM = 6
    PROBABILITY = 7
    OUTPUT = 8  # this and the rest are for backward only
    NORMALISERS = 9
    OUTPUT_GRADIENT = 10


_MASKS = (Slot.FIRST_MASK, Slot.SECOND_MASK)
_SEQUENCES = (Slot.QUERY, Slot.KEY, Slot.VALUE, Slot.OUTPUT, Slot.OUTPUT_GRADIENT)


class _AttentionOp(Op):
    """Queries, keys, values, the output and their gradients are *sequences*: [heads..., width]
    with the length inserted at `length_axis`, so that results lie in memory as the next layer
    reads them. Everything else is a scalar or [heads..., queries, columns], and may broadcast."""

    sequence_outputs: int  # they come first
    products: int  # for each score

    def __init__(self, length_axis: int, causal: bool) -> None:
        self.length_axis = length_axis
        self.causal = causal

    def labels(self, node: Node) -> Labels:
        def of(value: Value | None, is_sequence: bool) -> list[Hashable]:
            if value is None:
                return []
            if is_sequence:
                axes: list[Hashable] = list(range(value.rank - 2))
                axes.insert(self.length_axis, None)
                return axes
            return [None if n == 1 else axis for axis, n in enumerate(value.shape[:-2])]

        return (
            [of(value, slot in _SEQUENCES) for slot, value in enumerate(node.inputs)],
            [of(value, slot < self.sequence_outputs) for slot, value in enumerate(node.outputs)],
        )

    def work(self, node: Node) -> Extent:
        return self.flops(node) + 2 * ELEMENT_WORK * self._scores(node)

    def flops(self, node: Node) -> Extent:
        """As if every gradient were needed."""
        return 2 * self.products * node.input.shape[-1] * self._scores(node)

    def lower(self, node: Node, kernels: Lowering) -> None:
        reads = [
            self._read(kernels, slot, value) if value else None
            for slot, value in enumerate(node.inputs)
        ]
        query, key = reads[:2]
        assert query
        assert key
        for position in _MASKS:
            if mask := reads[position]:
                reads[position] = mask.expanded((*query.shape[:-1], key.shape[-2]))
        writes: list[View | None] = []
        copies = []
        for slot, value in enumerate(node.outputs):
            if not kernels.is_read(value) and not (slot == 0 and isinstance(self, Attention)):
                writes.append(None)
            elif slot >= self.sequence_outputs:
                writes.append(kernels.write(value))
            else:
                view = final = kernels.write(value, strided=True)
                if not final.has_dense_rows:
                    view = kernels.temporary(value.shape)
                    copies.append((view, final))
                writes.append(self._by_heads(view))
        kernels.emit(self.kind, reads, writes, causal=self.causal)
        for view, final in copies:
            kernels.copy(view, final)

    def _scores(self, node: Node) -> Extent:
        query, key = node.operands[:2]
        scores = numel(query.shape[:-1]) * key.shape[self.length_axis]
        return scores // 2 if self.causal else scores

    def _read(self, kernels: Lowering, slot: int, value: Value) -> View:
        view = kernels.read(value)
        if slot in _SEQUENCES:
            return self._by_heads(view if view.has_dense_rows else kernels.dense(value))
        return view if slot in (*_MASKS, Slot.UNIFORM) else kernels.dense(value)

    def _by_heads(self, sequence: View) -> View:
        *heads, width = (axis for axis in range(len(sequence.shape)) if axis != self.length_axis)
        return sequence.permuted([*heads, self.length_axis, width])


class Attention(_AttentionOp):
    """Outputs: the result, and for each query the two numbers that normalise its softmax."""

    kind = "attention"
    sequence_outputs = 1
    products = 2

    def query_labels(self, node: Node) -> Labels | None:
        """Queries are independent too, unless their positions say which keys they see."""
        if self.causal:
            return None
        sequence = [*[None] * self.length_axis, "query"]
        scores = [*[None] * (node.input.rank - 2), "query"]
        inputs: list[Sequence[Hashable]] = [()] * len(node.inputs)
        inputs[Slot.QUERY] = sequence
        for slot in *_MASKS, Slot.UNIFORM:
            if (value := node.inputs[slot]) and value.shape[-2] != 1:
                inputs[slot] = scores
        return inputs, [sequence, scores]

    def gradient(
        self, node: Node, cotangents: Sequence[Value | None], needs: Sequence[bool]
    ) -> Gradients:
        output, normalisers = node.outputs
        sequences = node.operands[:3]
        masks = {slot: mask for slot in _MASKS if needs[slot] and (mask := node.inputs[slot])}
        *heads, queries, _ = normalisers.shape
        rows = queries if any(mask.shape[-2] != 1 for mask in masks.values()) else 1
        scores_shape = (*heads, rows, sequences[Slot.KEY].shape[self.length_axis])
        through_softmax = needs[Slot.QUERY] or needs[Slot.KEY] or masks
        *of_sequences, of_scores = node.graph.add_node(
            AttentionBackward(self.length_axis, self.causal),
            [*node.inputs, output if through_softmax else None, normalisers, cotangents[0]],
            [*(value.shape for value in sequences), scores_shape],
        )
        gradients: list[Value | None] = [*of_sequences, *[None] * (len(needs) - len(sequences))]
        for slot, mask in masks.items():
            gradients[slot] = reduction.sum_to(of_scores, mask.shape)
        return gradients


class AttentionBackward(_AttentionOp):
    """Outputs: the gradients of the queries, keys, values and scores."""

    kind = "attention_backward"
    sequence_outputs = 3
    products = 5


def attention(
    sequences: Sequence[Value],
    scale: Value,
    masks: Sequence[Value],
    dropout: tuple[Value, Value] | None,
    *,
    causal: bool,
    length_axis: int,
) -> Value:
    """Queries, keys and values [heads..., length, width] give [heads..., queries, width].

    Up to two masks broadcast to the scores. `dropout` is a uniform number for each score, and the
    probability. `length_axis` is where the length will lie among the result's axes in memory.
    """
    query, rank = sequences[0], sequences[0].rank
    inputs = [views.move_axis(value, rank - 2, length_axis) for value in sequences]
    padded = [views.reshape(mask, (1,) * (rank - mask.rank) + mask.shape) for mask in masks]
    output, _ = query.graph.add_node(
        Attention(length_axis, causal),
        [*inputs, scale, *padded, *[None] * (len(_MASKS) - len(masks)), *(dropout or (None, None))],
        [(*inputs[0].shape[:-1], sequences[Slot.VALUE].shape[-1]), (*query.shape[:-1], 2)],
    )
    return views.move_axis(output, length_axis, rank - 2)
