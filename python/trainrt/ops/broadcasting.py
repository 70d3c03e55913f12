"""NumPy's broadcasting rule, on symbolic shapes."""

from collections.abc import Sequence
from functools import lru_cache

from trainrt.graph import Extent, Graph, Labels, Shape


def broadcast_shapes(graph: Graph, what: str, shapes: Sequence[Shape]) -> Shape:
    result = max(shapes, key=len)
    env = graph.env
    for shape in shapes:
        if shape == result[len(result) - len(shape) :]:
            continue
        merged: list[Extent] = list(result)
        for axis, extent in enumerate(shape, len(result) - len(shape)):
            if extent == 1 or extent == merged[axis]:
                continue
            if env.hints[merged[axis]] == 1 and env.equal(merged[axis], 1):
                merged[axis] = extent
            elif not env.equal(extent, 1 if env.hints[extent] == 1 else merged[axis]):
                listed = " and ".join(str(env.hints.of(shape)) for shape in shapes)
                raise graph.error(
                    what,
                    f"shapes {listed} do not broadcast: counted from the right, axes must be "
                    "equal or 1; reshape or unsqueeze one operand",
                )
        result = tuple(merged)
    return result


@lru_cache(maxsize=1024)
def broadcast_labels(shapes: tuple[Shape, ...], result: Shape) -> Labels:
    rank = len(result)
    inputs = [
        [None if extent == 1 else axis for axis, extent in enumerate(shape, rank - len(shape))]
        for shape in shapes
    ]
    return inputs, [range(rank)]
