"""Parses what PyTorch's default exporter records about the program that a file came from."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from trainrt.interop.from_onnx.network import Step

_SIGNATURE_KEY = "pkg.torch.export.ExportedProgram.graph_signature"
_FOLDED_FROM_KEY = "pkg.onnxscript.optimizer.folded_from"
_STATE_INPUT = re.compile(r"^(\w+): (PARAMETER|BUFFER|CONSTANT_TENSOR) target='(.*?)'", re.M)
_FX_NODE = re.compile(r"%(\w+) .*?target=([\w.]+)\]\(args = \((.*)\), kwargs", re.S)
_QUOTED = re.compile(r"'([^']*)'")
_KINDS = {"PARAMETER": "parameter", "BUFFER": "buffer", "CONSTANT_TENSOR": "constant"}


class FxCall(NamedTuple):
    """The FX node that one or more ONNX nodes were translated from."""

    name: str
    op: str  # such as "linear"
    arguments: tuple[str, ...]  # as source text, in which a value is written %name
    module_path: str

    def get_operands(self, position: int | None = None) -> list[str]:
        """The names of the values in one argument, or in all."""
        chosen = self.arguments if position is None else self.arguments[position : position + 1]
        return re.findall(r"%(\w+)", ",".join(chosen))


@dataclass
class TorchMetadata:
    paths: dict[str, str]  # from the name of an FX placeholder to its state_dict key
    kinds: dict[str, str]  # by state_dict key
    folded_from: dict[str, set[str]]  # the values that each folded initializer was computed from
    calls: dict[Step, FxCall]
    outputs: list[str]  # the FX names of the results

    def get_paths(self, call: FxCall) -> frozenset[str]:
        """The state_dict keys of the tensors that are the call's arguments."""
        return frozenset(self.paths[name] for name in call.get_operands() if name in self.paths)


def parse_torch_metadata(graph: Any, nodes: Mapping[Step, Any]) -> TorchMetadata | None:
    """None if another exporter wrote the graph, or its metadata has been removed."""
    signature = _read_properties(graph).get(_SIGNATURE_KEY)
    calls = {step: call for step, node in nodes.items() if (call := _parse_call(node))}
    if signature is None or not calls:
        return None
    state = _STATE_INPUT.findall(signature)
    folded_from = {
        value.name: set(_QUOTED.findall(text))
        for value in graph.value_info
        if (text := _read_properties(value).get(_FOLDED_FROM_KEY))
    }
    paths = {placeholder: path for placeholder, _, path in state}
    kinds = {path: _KINDS[kind] for _, kind, path in state}
    outputs = re.findall(r"^(\w+): USER_OUTPUT", signature, re.M)
    return TorchMetadata(paths, kinds, folded_from, calls, outputs)


def get_op_name(value: str) -> str:
    """FX names a value after its op: view, view_1."""
    return re.sub(r"_\d+$", "", value)


def _read_properties(message: Any) -> dict[str, str]:
    return {entry.key: str(entry.value) for entry in message.metadata_props}


def _parse_call(node: Any) -> FxCall | None:
    properties = _read_properties(node)
    match = _FX_NODE.match(properties.get("pkg.torch.onnx.fx_node", ""))
    if not match:
        return None
    name, target, text = match.groups()
    arguments, depth = [""], 0
    for token in re.split(r"([][(),])", text):
        depth += (token in ("[", "(")) - (token in ("]", ")"))
        if token == "," and depth == 0:
            arguments.append("")
        else:
            arguments[-1] += token.strip()
    # The module paths from the root inwards, and then the node's own name.
    scopes = _QUOTED.findall(properties.get("pkg.torch.onnx.name_scopes", ""))
    op = target.removeprefix("torch.ops.aten.").partition(".")[0]
    return FxCall(name, op, tuple(arguments), scopes[-2] if len(scopes) > 1 else "")
