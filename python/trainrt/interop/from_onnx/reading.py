"""Reads and checks an ONNX file. Only this module and `tensors` need the onnx package."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import inliner

from trainrt.interop.from_onnx.network import COMPUTED_AS, Network, Port, Step
from trainrt.interop.from_onnx.operators import NEWEST_OPSET, OLDEST_OPSET, OPERATORS
from trainrt.interop.from_onnx.opsets import convert_opset
from trainrt.interop.from_onnx.tensors import (
    READ_AS,
    WIDENED_TO,
    list_data_files,
    read_tensor,
    type_name,
)
from trainrt.interop.from_onnx.torch_metadata import parse_torch_metadata
from trainrt.interop.unsupported import Unsupported

_STANDARD = ("", "ai.onnx")
_CONVERTED_OPS = ("Constant", "Scatter", "Upsample")  # which have no converter of their own
_MOST_NODES = 1_000_000  # once functions are inlined
_CONSTANT_FORMS = {"float": np.float32, "floats": np.float32, "int": np.int64, "ints": np.int64}


def read_network(path: str | os.PathLike[str], unsupported: Unsupported) -> Network:
    """Raises ValueError for a damaged file. What is valid but not supported is only noted."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"from_onnx: expected the path of a file, got {type(path).__name__}")
    try:
        model = _parse(Path(path))
        _Reader(model, Path(path), unsupported).upgrade_opset()
        return _Reader(model, Path(path), unsupported).network()
    except (ValueError, onnx.checker.ValidationError) as error:
        raise ValueError(f"from_onnx('{path}'): {' '.join(str(error).split())}") from None


def _parse(path: Path) -> Any:
    damaged = "the file is truncated, or is not an ONNX model; export or download it again"
    if path.stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
        raise ValueError("an ONNX file holds at most 2 GB; is this the model's external data?")
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        raise ValueError(damaged) from None
    if not model.graph.output or not model.opset_import:
        raise ValueError(damaged)
    return _inlined(model) if model.functions else model


def _inlined(model: Any) -> Any:
    def calls(nodes: Iterable[Any]) -> list[str]:
        return [f"{node.domain}.{node.op_type}:{node.overload}" for node in nodes]

    bodies = {f"{f.domain}.{f.name}:{f.overload}": calls(f.node) for f in model.functions}
    sizes: dict[str, int] = {}
    for name in _in_order(bodies, "functions"):
        sizes[name] = sum(sizes.get(callee, 1) for callee in bodies[name])
    if sum(sizes.get(callee, 1) for callee in calls(model.graph.node)) > _MOST_NODES:
        raise ValueError(f"its functions expand to more than {_MOST_NODES} nodes")
    return inliner.inline_local_functions(model)


def _in_order(sources: Mapping[str, list[str]], noun: str) -> list[str]:
    """Each key after its sources, and otherwise where it was, which graphlib would not keep."""
    done: dict[str, None] = {}
    for first in sources:
        path = {first: iter(sources[first])}
        while path:
            name = next(reversed(path))
            source = next((s for s in path[name] if s in sources and s not in done), None)
            if source is None:
                done[path.popitem()[0]] = None
            elif source in path:
                cycle = list(path)[list(path).index(source) :]
                raise ValueError(f"its {noun} form a cycle: {' <- '.join([*cycle[:8], source])}")
            else:
                path[source] = iter(sources[source])
    return list(done)


class _Reader:
    def __init__(self, model: Any, path: Path, unsupported: Unsupported) -> None:
        self.model, self.graph, self.path, self.unsupported = model, model.graph, path, unsupported
        versions = [entry.version for entry in model.opset_import if entry.domain in _STANDARD]
        self.opset = max(versions, default=NEWEST_OPSET)
        self.context = onnx.checker.C.CheckerContext()
        self.context.ir_version = onnx.IR_VERSION
        self.context.opset_imports = {"": min(max(self.opset, 0), NEWEST_OPSET)}
        self.types: dict[str, int] = {}  # of the inputs and the stored tensors
        self.nodes: dict[Step, Any] = {}

    def upgrade_opset(self) -> None:
        """The converter gets only the nodes that are in use, sorted and checked."""
        if self.opset >= OLDEST_OPSET:
            return
        graph = self.graph
        given = {value.name for value in (*graph.input, *graph.initializer)}
        steps = self._sorted_steps([*given, *(s.values.name for s in graph.sparse_initializer)])
        network = Network(self.opset, [], list(map(self._port, graph.output)), steps, {}, {})
        network.drop_unused()
        for step in network.steps:
            # Until opset 7 its slope was per channel, which the converter overlooks.
            if step.op == "PRelu" and self.opset < 7:
                self.unsupported.add(f"PRelu as it was in opset {self.opset}", step.name)
            elif step.op not in (*OPERATORS, *_CONVERTED_OPS):
                self.unsupported.add(step.op, step.name)
            else:
                self._check(self.nodes[step])
        self.unsupported.raise_if_any()
        try:
            convert_opset(self.model, [self.nodes[step] for step in network.steps])
        except RuntimeError as error:
            reason = " ".join(str(error).rpartition("failed: ")[2].split())
            what = f"opset {self.opset}, which onnx.version_converter can't convert ({reason})"
            self.unsupported.add(what, "")
            self.unsupported.raise_if_any()

    def network(self) -> Network:
        graph = self.graph
        if self.opset > NEWEST_OPSET:
            self.unsupported.add(f"opset {self.opset} (the newest known is {NEWEST_OPSET})", "")
        stored = [tensor.name for tensor in graph.initializer]
        for sparse in graph.sparse_initializer:
            self.unsupported.add("a sparse initializer", sparse.values.name)
            stored.append(sparse.values.name)
        defaults = set(stored)  # old exporters list the initializers as inputs too
        inputs = [value for value in graph.input if value.name not in defaults]
        steps = self._sorted_steps([*stored, *(value.name for value in inputs)])
        outputs = list(map(self._port, graph.output))
        network = Network(self.opset, list(map(self._port, inputs)), outputs, steps, {}, {})
        for value in inputs:
            if (code := value.type.tensor_type.elem_type) in READ_AS:
                network.input_dtypes[value.name] = onnx.helper.tensor_dtype_to_np_dtype(code)
        network.drop_unused()
        for tensor in graph.initializer:
            network.initializers[tensor.name] = self._tensor(tensor, tensor.name)
            if tensor.doc_string in ("parameter", "buffer"):  # as to_onnx writes them
                network.kinds[tensor.name] = tensor.doc_string
        for step in network.steps:
            if step.op == "Constant":
                network.constants[step.outputs[0]] = self._constant(step)
            elif step.op in OPERATORS:
                self._read_attributes(step)
        network.steps = [step for step in network.steps if step.op != "Constant"]
        network.drop_unused()
        self._check_types(network)
        self._read_provenance(network)
        return network

    def _read_provenance(self, network: Network) -> None:
        network.producer = str(self.model.producer_name).lower()
        network.data_files = list_data_files(self.model, self.path)
        steps = {step: self.nodes[step] for step in network.steps}
        network.torch_metadata = parse_torch_metadata(self.graph, steps)
        # The default exporter names its nodes node_linear, node_MatMul_1 and so on.
        is_default = any(step.name.startswith("node_") for step in network.steps)
        network.is_from_torchscript = network.producer == "pytorch" and not is_default

    def _sorted_steps(self, given: list[str]) -> list[Step]:
        makers: dict[str, Step] = {}
        for node in self.graph.node:
            op = node.op_type if node.domain in _STANDARD else f"{node.domain}.{node.op_type}"
            outputs = list(node.output)
            step = Step(node.name or next(filter(None, outputs), op), op, [*node.input], outputs)
            self.nodes[step] = node
            makers.update((name, step) for name in outputs if name)
        defined: set[str] = set()
        for name in [*given, *(name for step in self.nodes for name in step.outputs if name)]:
            if not isinstance(name, str) or name in defined:
                raise ValueError(f"the value {name!r} is defined twice, or its name is not text")
            defined.add(name)
        reads = [(step.name, name) for step in self.nodes for name in step.inputs if name]
        for reader, name in [*reads, *(("the graph", value.name) for value in self.graph.output)]:
            if name not in defined:
                raise ValueError(f"{reader} reads the value '{name}', which nothing defines")
        order = _in_order({name: step.inputs for name, step in makers.items()}, "values")
        return list(dict.fromkeys(makers[name] for name in order))

    def _port(self, value: Any) -> Port:
        if (kind := value.type.WhichOneof("value")) not in ("tensor_type", None):
            self.unsupported.add(f"a value of {kind.replace('_', ' ')}", value.name)
        tensor = value.type.tensor_type
        if tensor.elem_type:
            self.types[value.name] = tensor.elem_type
        shape = tuple(
            d.dim_value if d.dim_value > 0 else d.dim_param or "?" for d in tensor.shape.dim
        )
        dtype = READ_AS.get(tensor.elem_type, "float32")
        return Port(value.name, dtype, shape if tensor.HasField("shape") else None)

    def _tensor(self, tensor: Any, name: str) -> Any:
        self.types[name] = tensor.data_type
        return read_tensor(tensor, name, self.path) if tensor.data_type in READ_AS else np.zeros(1)

    def _constant(self, step: Step) -> Any:
        attributes = self.nodes[step].attribute
        if len(attributes) != 1:
            raise ValueError(f"Constant {step.name} has {len(attributes)} values; expected one")
        self._check(self.nodes[step])
        form = str(attributes[0].name)  # protobuf gives bytes for a damaged name
        if form == "value":
            return self._tensor(attributes[0].t, step.outputs[0])
        if dtype := _CONSTANT_FORMS.get(form.removeprefix("value_")):
            return np.array(onnx.helper.get_attribute_value(attributes[0]), dtype)
        self.unsupported.add(f"Constant with {form}", step.name)
        return np.zeros(1)

    def _read_attributes(self, step: Step) -> None:
        node = self.nodes[step]
        for attribute in node.attribute:
            value = onnx.helper.get_attribute_value(attribute)
            if attribute.type == attribute.TENSOR:
                if value.data_type not in COMPUTED_AS:
                    self.unsupported.add(f"{step.op} of {type_name(value.data_type)}", step.name)
                value = self._tensor(value, f"{step.name}.{attribute.name}")
            elif attribute.type == attribute.STRING:
                value = value.decode()
            elif attribute.type == attribute.STRINGS:
                value = [item.decode() for item in value]
            step.attributes[attribute.name] = value
        if step.op == "BatchNormalization" and len(node.output) > 1:  # all that opset 13 has
            step.attributes.setdefault("training_mode", 1)
        if step.op == "Cast" and (to := step.attributes.get("to", 1)) not in COMPUTED_AS:
            self.unsupported.add(f"Cast to {type_name(to)}", step.name)
        self._check(node)

    def _check(self, node: Any) -> None:
        """Against the op's schema. Tensors are checked when they are read."""
        node.domain = ""
        if not any(attribute.HasField("t") for attribute in node.attribute):
            onnx.checker.check_node(node, self.context)

    def _check_types(self, network: Network) -> None:
        computed = {port.name for port in network.outputs}
        cast = set()
        for step in network.steps:
            widens = step.op in ("Cast", "CastLike")
            cast.update(step.inputs[:widens])
            computed.update(step.inputs[widens:])
        for name, code in self.types.items():
            accepted = code in COMPUTED_AS or (code in WIDENED_TO and name not in computed)
            if not accepted and (name in computed or name in cast):
                self.unsupported.add(f"the element type {type_name(code)}", name)
