"""What the compiler asks of an op."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

from trainrt.graph.dims import Extent, Shape, numel
from trainrt.graph.dtypes import DType
from trainrt.graph.shape_env import ShapeEnv
from trainrt.graph.view import View, Window

if TYPE_CHECKING:
    from trainrt.graph.ir import Node, Value

# Moving an element through a vector kernel takes about as long as this many matmul operations.
ELEMENT_WORK = 16


class Patch(NamedTuple):
    """A gradient that is zero outside a window. Many of them sum without being padded first."""

    value: Value
    window: Window


class Rows(NamedTuple):
    """Where the batch lies in a value: along `axis`, whose extent is outer × batch × inner."""

    axis: int
    outer: Extent = 1
    inner: Extent = 1


type Gradients = Sequence[Value | Patch | None]

# For each input, then each output: a label for each axis, as in an einsum. Cutting all the axes
# of one label cuts the op into independent parts; an output without the label is then the sum of
# the parts' results. None marks an axis that cannot be cut, and axes past the end of a sequence.
type Labels = tuple[Sequence[Sequence[Hashable]], Sequence[Sequence[Hashable]]]


class Lowering(Protocol):
    """The kernel generator, as an op's `lower` sees it."""

    def read(self, value: Value) -> View: ...

    def dense(self, value: Value) -> View:
        """The value in row-major order, copied if it is not."""

    def write(self, value: Value, *, strided: bool = False, rows: bool = False) -> View:
        """Where to put a result. It is dense, unless the kernel takes any strides (`strided`) or
        any but along the last axis (`rows`)."""

    def write_update(self, node: Node, *, strided: bool = False) -> View:
        """Memory for the result of an op that `updates_input`, which holds the first input. It is
        that input's own memory if nothing reads the input afterwards."""

    def write_if_read(self, value: Value) -> View | None: ...

    def alias(self, value: Value, view: View) -> None: ...

    def temporary(self, shape: Shape, dtype: DType = DType.FLOAT32) -> View: ...

    def workspace(self, value: Value) -> View:
        """Memory for the next kernel to write, as large as that kernel says."""

    def is_read(self, value: Value) -> bool: ...

    def copy(self, source: View, destination: View) -> None: ...

    def may_overwrite(self, source: View, result: View) -> None:
        """The kernel just emitted would also be right if these two were the same memory."""

    def emit(
        self,
        kind: str,
        reads: Sequence[View | None],
        writes: Sequence[View | None],
        **attributes: Any,
    ) -> None:
        """Run a native kernel. An attribute is a number, a str, a tuple of extents or a list of
        str."""


class Op:
    """An operation and its attributes. Shapes belong to the node's values."""

    kind: str
    is_view: ClassVar[bool] = False  # it has no kernel: its output is a view of its input
    has_effect: ClassVar[bool] = False  # it runs although nothing reads its outputs
    is_linear: ClassVar[bool] = False  # applied to a sum, it gives the sum of its results
    takes_partial_sums: ClassVar[bool] = False  # as its first input, stacked along a new axis
    weight_slots: ClassVar[Sequence[int] | None] = None  # None: whichever inputs are parameters
    library_threads: bool = False  # the kernel, not the program, starts the threads that run it

    @property
    def updates_input(self) -> bool:
        """True if the result is the first input with a part changed, so it can run in place."""
        return False

    def differentiable(self, slot: int) -> bool:
        return True

    def gradient(
        self, node: Node, cotangents: Sequence[Value | None], needs: Sequence[bool]
    ) -> Gradients:
        """For each input that `needs` one, its gradient, given those of the outputs."""
        raise node.graph.error(self.kind, "has no gradient; detach() its input", TypeError)

    def labels(self, node: Node) -> Labels | None:
        return None

    def split(self, node: Node, slot: int, rows: Rows) -> tuple[list[Rows | None], ...] | None:
        """Where the batch lies in each input and each output, given where it lies in one input.

        None if the op's rows are not independent along that axis.
        """
        labels = self.labels(node)
        if labels is None or rows.axis >= len(labels[0][slot]):
            return None
        label = labels[0][slot][rows.axis]
        if label is None:
            return None
        _, outer, inner = rows
        return tuple(
            [Rows(axes.index(label), outer, inner) if label in axes else None for axes in group]
            for group in labels
        )

    def batch_axis(self, node: Node) -> int | None:
        """The axis of the first input that is known to be the batch."""
        return None

    def work(self, node: Node) -> Extent:
        """Roughly how long the op takes, counted in matmul operations."""
        if self.is_view:
            return 0
        return ELEMENT_WORK * numel(next(filter(None, node.outputs + node.inputs)).shape)

    def flops(self, node: Node) -> Extent:
        """Its arithmetic operations, for profiles."""
        return 0

    def destination(self, node: Node, slot: int, output: View) -> View | None:
        """Where an input would have to be written for this op to have nothing left to copy."""
        return None

    def resolved(self, env: ShapeEnv) -> Op:
        """This op with the extents among its attributes resolved."""
        return self

    def lower(self, node: Node, kernels: Lowering) -> None:
        """Emit the kernels that compute the node."""
        raise NotImplementedError(self.kind)

    def __repr__(self) -> str:
        attributes = [f"{key}={value}" for key, value in vars(self).items() if key != "kind"]
        return f"{self.kind}[{', '.join(attributes)}]" if attributes else self.kind
