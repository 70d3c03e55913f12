"""A cached prefix is found by its key, so prefixes that compute differently must not share one."""

from trainrt.compiler.prefix import Prefix
from trainrt.graph import DType, Graph, Role
from trainrt.ops import effects, pointwise
from trainrt.ops.row_norm import row_norm


def key_when_reading(position):
    graph = Graph()
    x = graph.placeholder(Role.INPUT, 0, "x", (graph.env.new_symbol(8), 4), DType.FLOAT32)
    _, means, variances = row_norm(x, None, None, 1e-5, centred=True).node.outputs
    values = [variances, means]
    for _ in range(4):
        values.append(pointwise.apply("tanh", values[-1]))
    effects.output(pointwise.mul(values[-1], values[position]))
    return Prefix(graph, [x]).key()


def test_each_value_after_an_op_with_several_results_is_told_apart():
    assert len({key_when_reading(position) for position in range(6)}) == 6


def test_prefixes_that_are_traced_apart_agree():
    assert key_when_reading(0) == key_when_reading(0)
