"""Turns a traced graph into an ONNX model."""

import itertools
from collections.abc import Mapping, Sequence
from importlib import metadata
from typing import Any, NamedTuple

from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from trainrt.graph import Dim, DType, Extent, Node, Role, Value
from trainrt.interop.to_onnx.builder import Builder, element_type
from trainrt.interop.to_onnx.rules import COMPOSITES, RULES
from trainrt.interop.to_onnx.tracing import Axis, Traced
from trainrt.interop.unsupported import Unsupported

OPSET = 20

# The tensors of a model, which are still empty, each with the data that belongs in it.
type Contents = list[tuple[TensorProto, NDArray[Any]]]


class Interface(NamedTuple):
    inputs: Sequence[str]
    input_types: Sequence[str]
    outputs: Sequence[str]
    minimum_sizes: Mapping[Axis, int]  # of dynamic axes; the file fails on smaller ones


def convert(traced: Traced, interface: Interface, title: str) -> tuple[ModelProto, Contents]:
    graph = traced.graph
    b = Builder(graph, [*interface.inputs, *interface.outputs, *state_names(traced)])
    state = _bind_placeholders(b, traced, interface)
    _write_nodes(b, _needed(traced))
    b.scope = ""
    nodes = _finished(b, [b.read(value) for value in traced.outputs], interface.outputs)

    labels = axis_labels(traced, interface.inputs)
    inputs = zip(interface.inputs, interface.input_types, traced.inputs, strict=True)
    outputs = zip(interface.outputs, traced.outputs, strict=True)
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(
        helper.make_graph(
            [],
            title,
            [_declared(name, dtype, value, labels) for name, dtype, value in inputs],
            [_declared(name, value.dtype, value, labels) for name, value in outputs],
        ),
        opset_imports=opsets,
        ir_version=helper.find_min_ir_version_for(opsets),
        producer_name="trainrt",
        producer_version=metadata.version("trainrt"),
    )
    read = {name for node in nodes for name in node.input}
    contents = []
    for name, (array, kind) in state.items():
        if name in read:
            contents.append((model.graph.initializer.add(name=name, doc_string=kind), array))
    # As nodes, so that nothing takes them for weights.
    for name, array in b.arrays.items():
        if name in read:
            model.graph.node.append(helper.make_node("Constant", [], [name], value=TensorProto()))
            contents.append((model.graph.node[-1].attribute[0].t, array))
    model.graph.node.extend(nodes)
    for tensor, array in contents:
        tensor.data_type = element_type(array.dtype.name)
        tensor.dims.extend(array.shape)
    return model, contents


def state_names(traced: Traced) -> list[str]:
    sources = (value.placeholder for value in traced.graph.placeholders)
    return [source.name for source in sources if source and source.role is Role.STATE]


def axis_labels(traced: Traced, inputs: Sequence[str]) -> dict[Extent, str]:
    labels: dict[Extent, str] = {traced.batch: "batch"} if isinstance(traced.batch, Dim) else {}
    for name, value in zip(inputs, traced.inputs, strict=True):
        for axis, extent in enumerate(value.shape):
            if isinstance(extent, Dim):
                labels.setdefault(extent, f"{name}_axis_{axis}")
    return labels


def _bind_placeholders(
    b: Builder, traced: Traced, interface: Interface
) -> dict[str, tuple[NDArray[Any], str]]:
    """Returns the data of each parameter and buffer, and which of the two it is."""
    state: dict[str, tuple[NDArray[Any], str]] = {}
    for value in traced.graph.placeholders:
        source = value.placeholder
        assert source
        if source.role is Role.INPUT:
            name, dtype = interface.inputs[source.source], interface.input_types[source.source]
            for axis, extent in enumerate(value.shape):
                b.symbols.setdefault(extent, (name, axis))
            for (index, axis), minimum in interface.minimum_sizes.items():
                if index == source.source:
                    name = _require_size(b, name, axis, minimum, interface.inputs[index])
            b.bind(value, name if dtype == value.dtype else b.cast(name, value.dtype))
        elif source.role is Role.CONSTANT:
            b.bind(value, b.constant(traced.graph.constants[source.source]))
        elif source.role is Role.STATE:
            name = source.name
            while name in state:  # modules outside the model go by the names of their classes
                name += "_"
            state[name] = source.source.array, "parameter" if source.is_parameter else "buffer"
            b.bind(value, name)
    return state


def _require_size(b: Builder, name: str, axis: int, minimum: int, input_name: str) -> str:
    """ONNX can't declare a minimum and has no assertion, so an index goes out of range instead."""
    b.scope = f"{input_name}_axis_{axis}_must_be_at_least_{minimum}"
    shape = b.op("Shape", name)
    index = b.cast(b.op("Less", b.op("Gather", shape, axis), minimum), DType.INT64)
    checked = b.op("Gather", b.op("Unsqueeze", shape, [0]), index)
    return b.op("Reshape", name, checked, allowzero=1)


def _needed(traced: Traced) -> list[Node]:
    """The nodes that the outputs depend on. Checks on the data are not among them."""
    needed = {value.node for value in traced.outputs}
    for node in reversed(traced.graph.nodes):
        if node in needed:
            needed.update(value.node for value in node.operands)
    return [node for node in traced.graph.nodes if node in needed]


def _write_nodes(b: Builder, nodes: Sequence[Node]) -> None:
    unsupported = Unsupported("to_onnx")
    for node in nodes:
        if type(node.op) not in RULES:
            unsupported.add(f"{node.op.kind} has no ONNX form", node.origin.name)
    unsupported.raise_if_any()
    for origin, group in itertools.groupby(nodes, lambda node: node.origin):
        b.scope, members = origin.name, list(group)
        for node in members:
            RULES[type(node.op)](b, node)
        if origin.kind in COMPOSITES:
            COMPOSITES[origin.kind](b, members)


def _finished(b: Builder, results: Sequence[str], names: Sequence[str]) -> list[NodeProto]:
    """The nodes that lead to the results, which get these names."""
    computed = {name for node in b.nodes for name in node.output}
    renamed: dict[str, str] = {}
    for result, name in zip(results, names, strict=True):
        if result in computed and result not in renamed:
            renamed[result] = name
        else:
            b.nodes.append(helper.make_node("Identity", [result], [name]))
    needed, nodes = set(names), []
    for node in reversed(b.nodes):
        for tensors in node.input, node.output:
            tensors[:] = [renamed.get(name, name) for name in tensors]
        if needed.intersection(node.output):
            needed.update(node.input)
            nodes.append(node)
    return nodes[::-1]


def _declared(
    name: str, dtype: str | DType, value: Value, labels: Mapping[Extent, str]
) -> ValueInfoProto:
    shape = [extent if isinstance(extent, int) else labels.get(extent) for extent in value.shape]
    return helper.make_tensor_value_info(name, element_type(dtype), shape)
