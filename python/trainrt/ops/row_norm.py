"""Layer and RMS normalisation over the last axis."""

from collections.abc import Sequence

from trainrt.graph import Extent, Gradients, Labels, Lowering, Node, Op, Value, View, numel
from trainrt.graph.op import ELEMENT_WORK
from trainrt.ops import reduction


class RowNormOp(Op):
    def __init__(self, centred: bool, epsilon: float) -> None:
        self.centred = centred  # False for RMS normalisation
        self.epsilon = epsilon

    def work(self, node: Node) -> Extent:
        return 2 * ELEMENT_WORK * numel(node.input.shape)

    def emit(self, node: Node, kernels: Lowering, writes: list[View | None]) -> None:
        matrix = (numel(node.input.shape[:-1]), node.input.shape[-1])
        kernels.emit(
            f"onednn_{self.kind}" if self.library_threads else self.kind,
            [
                kernels.dense(node.input).regrouped(matrix),
                *(kernels.dense(value) if value else None for value in node.inputs[1:]),
            ],
            writes,
            centred=self.centred,
            epsilon=self.epsilon,
        )


class RowNorm(RowNormOp):
    """Inputs: x, weight, bias. Outputs: the result, and for training the means and variances."""

    kind = "row_norm"

    def gradient(
        self, node: Node, cotangents: Sequence[Value | None], needs: Sequence[bool]
    ) -> Gradients:
        x, weight, g = node.input, node.inputs[1], cotangents[0]
        _, means, variances = node.outputs
        assert g
        row = x.shape[-1:]
        if not needs[0] and not needs[1]:
            return [None, None, reduction.sum_to(g, row)]
        return node.graph.add_node(
            RowNormBackward(self.centred, self.epsilon),
            [x, weight, means if self.centred else None, variances, g],
            [x.shape, row, row],
        )

    def labels(self, node: Node) -> Labels:
        rows = range(node.input.rank - 1)
        return [rows, (), ()], [rows, rows, rows]

    def lower(self, node: Node, kernels: Lowering) -> None:
        result, *statistics = node.outputs
        saved = [kernels.write_if_read(value) for value in statistics]
        self.emit(node, kernels, [kernels.write(result), *saved])
        if not self.library_threads:
            kernels.may_overwrite(kernels.dense(node.input), kernels.write(result))


class RowNormBackward(RowNormOp):
    """Inputs: x, weight, means, variances, the result's gradient. Outputs: RowNorm's gradients."""

    kind = "row_norm_backward"

    def labels(self, node: Node) -> Labels:
        rows = range(node.input.rank - 1)
        return [rows, (), rows, rows, rows], [rows, (), ()]

    def lower(self, node: Node, kernels: Lowering) -> None:
        self.emit(node, kernels, [kernels.write_if_read(value) for value in node.outputs])


def row_norm(
    x: Value, weight: Value | None, bias: Value | None, epsilon: float, *, centred: bool
) -> Value:
    shapes = [x.shape, x.shape[:-1], x.shape[:-1]]
    return x.graph.add_node(RowNorm(centred, epsilon), [x, weight, bias], shapes)[0]
