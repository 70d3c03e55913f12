"""Undoes common subexpression elimination between layers whose equal weights were merged.

Once two layers read one initializer, PyTorch's default exporter also merges the nodes that split or
transpose it, and those that apply it to the same data, such as a decoder's memory.
"""

import dataclasses
import re
from collections import defaultdict

from trainrt.interop.from_onnx.folding import MEASURES
from trainrt.interop.from_onnx.network import Network, Step
from trainrt.interop.from_onnx.torch_metadata import FxCall, TorchMetadata, get_op_name

_DEEPEST_SUBGRAPH = 16


def duplicate_weight_subgraphs(network: Network, metadata: TorchMetadata) -> None:
    duplicator = _Duplicator(network, metadata)
    steps, network.steps = network.steps, []
    for step in steps:
        if step.op not in MEASURES and not duplicator.data.isdisjoint(step.inputs):
            duplicator.data.update(filter(None, step.outputs))
            if call := metadata.calls.get(step):
                step.inputs = [duplicator.duplicate_value(name, call) for name in step.inputs]
        duplicator.producers.update((name, step) for name in step.outputs if name)
        network.steps.append(step)
    network.drop_unused()


def find_merged_layers(network: Network, metadata: TorchMetadata) -> set[str]:
    """The parameters of layers that also stand for an equal layer, such as a second head.

    The consumer's FX operand then names a node that the file lacks, and the other layer has neither
    nodes nor tensors.
    """
    calls = {step: metadata.calls[step] for step in network.steps if step in metadata.calls}
    names, modules = {c.name for c in calls.values()}, {c.module_path for c in calls.values()}
    absent = [
        path.split(".")
        for module, paths in _find_unmentioned(network, metadata).items()
        for path in paths
        if module not in modules
    ]
    producers = {name: step for step in calls for name in step.outputs if name}
    pending = [
        producers[name]
        for step, call in calls.items()
        for name in step.inputs
        if absent and name in producers
        for operand in call.get_operands()
        if operand not in names and get_op_name(operand) == get_op_name(calls[producers[name]].name)
    ]
    merged, visited = set(), set(pending)
    while pending:
        step = pending.pop()
        paths = {
            path
            for path in metadata.get_paths(calls[step])
            for other in absent
            if len(parts := path.split(".")) == len(other) and parts[-1] == other[-1]
            if sum(map(str.__ne__, parts, other, strict=True)) == 1
        }
        merged |= paths
        if paths or not metadata.get_paths(calls[step]):
            sources = {producers[name] for name in step.inputs if name in producers} - visited
            visited |= sources
            pending += sources
    return merged


def _find_unmentioned(network: Network, metadata: TorchMetadata) -> defaultdict[str, list[str]]:
    """By module, the parameters that only the graph's signature lists."""
    mentioned = set(network.initializers).union(
        *metadata.folded_from.values(), *map(metadata.get_paths, metadata.calls.values())
    )
    unmentioned = defaultdict(list)
    for path, kind in metadata.kinds.items():
        if kind == "parameter" and path not in mentioned:
            unmentioned[path.rpartition(".")[0]].append(path)
    return unmentioned


class _Duplicator:
    def __init__(self, network: Network, metadata: TorchMetadata) -> None:
        self._network, self._metadata = network, metadata
        self.producers: dict[str, Step] = {}
        self.data = {port.name for port in network.inputs}  # and the values that depend on it
        self._copies: dict[tuple[Step, str], Step] = {}  # by original and module path
        self._placeholders = {path: name for name, path in metadata.paths.items()}
        self._unmentioned = _find_unmentioned(network, metadata)

    def duplicate_value(self, name: str, consumer: FxCall, depth: int = 0) -> str:
        """The value as the consumer's module computed it from its own parameters."""
        step = self.producers.get(name)
        if step is None or step.op in MEASURES or depth > _DEEPEST_SUBGRAPH:
            return name
        if name in self.data and not self._is_from_twin(step, consumer):
            return name
        key = step, consumer.module_path
        if key not in self._copies:
            self._copies[key] = self._duplicate_step(step, consumer, depth)
        return self._copies[key].outputs[step.outputs.index(name)]

    def _is_from_twin(self, step: Step, consumer: FxCall) -> bool:
        """Whether the step belongs to the consumer's module in another layer, and was not its
        operand in the original program."""
        call = self._metadata.calls.get(step)
        if call is None or not self._unmentioned[consumer.module_path]:
            return False
        first, second = (re.sub(r"\d+", "", each.module_path) for each in (call, consumer))
        is_twin = first == second and call.module_path != consumer.module_path
        return is_twin and call.name not in consumer.get_operands()

    def _duplicate_step(self, step: Step, consumer: FxCall, depth: int) -> Step:
        metadata, call = self._metadata, self._metadata.calls.get(step)
        inputs = [self.duplicate_value(name, consumer, depth + 1) for name in step.inputs]
        reads_data = not self.data.isdisjoint(step.inputs)
        if reads_data and call:
            call = self._move_call(call, consumer.module_path)
        elif path := self._find_parameter(step, consumer):
            call = FxCall("", "alias", (f"%{self._placeholders[path]}",), consumer.module_path)
        if inputs == step.inputs and call == metadata.calls.get(step):
            return step
        suffix = f"/{consumer.module_path}"
        outputs = [name and name + suffix for name in step.outputs]
        copy = dataclasses.replace(step, name=step.name + suffix, inputs=inputs, outputs=outputs)
        self._network.steps.append(copy)
        self.producers.update((name, copy) for name in outputs if name)
        self.data.update(filter(None, outputs) if reads_data else ())
        if call:
            metadata.calls[copy] = call._replace(name=call.name + suffix)
        return copy

    def _move_call(self, call: FxCall, module_path: str) -> FxCall:
        """The call with that module's parameters in place of its own module's."""
        arguments = []
        for argument in call.arguments:
            attribute = self._metadata.paths.get(argument[1:], "").rpartition(".")[2]
            is_known = (path := f"{module_path}.{attribute}") in self._unmentioned[module_path]
            arguments.append(f"%{self._placeholders[path]}" if is_known else argument)
        return call._replace(arguments=tuple(arguments))

    def _find_parameter(self, step: Step, consumer: FxCall) -> str | None:
        """The consumer's parameter that was merged into the step's first input, if any."""
        metadata, name = self._metadata, step.input(0)
        call, consumed = metadata.calls.get(step), metadata.get_paths(consumer)
        if metadata.kinds.get(name) != "parameter":
            return None
        paths = metadata.get_paths(call) if call else {name}
        module_path = call.module_path if call else name.rpartition(".")[0]
        if module_path == consumer.module_path or not consumed.isdisjoint(paths):
            return None
        candidates = [*sorted(consumed), *self._unmentioned[consumer.module_path]]
        attribute = name.rpartition(".")[2]
        if matches := [path for path in candidates if path.rpartition(".")[2] == attribute]:
            return matches[0]
        # A bias of zeros may have been merged into one with another name.
        biases = [path for path in self._unmentioned[consumer.module_path] if "bias" in path]
        is_zero = not self._network.initializers[name].any()
        return biases[0] if len(biases) == 1 and is_zero else None
