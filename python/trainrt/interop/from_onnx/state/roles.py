"""Infers from the graph whether a node reads a parameter, a buffer or a constant."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from trainrt.interop.from_onnx.folding import MEASURES
from trainrt.interop.from_onnx.network import Network, Step
from trainrt.interop.from_onnx.operators import operator_for
from trainrt.interop.from_onnx.state import values
from trainrt.interop.from_onnx.state.choices import (
    CONSTANT_NODE,
    MASKED_WEIGHT,
    PARAMETER_OR_BUFFER,
    Choices,
)
from trainrt.interop.from_onnx.state.uses import Use

_VIEWS = ("Cast", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_COPIES = ("Expand", "Slice", "Tile")
# These store buffers and folded constants in the same way as weights.
_FOLDING_EXPORTERS = ("pytorch", "tf2onnx", "keras2onnx", "paddlepaddle", "paddle2onnx")
# These suffixes identify a variable of TensorFlow or PaddlePaddle, whatever its size.
_VARIABLE_NAME = re.compile(r"ReadVariableOp|\.[wb]_\d+")
_PARAMETER_NAME = re.compile(
    r"(weight|bias|kernel|gamma|beta|embed|token|lambda|layer_scale)[^./]*$"
    rf"|{_VARIABLE_NAME.pattern}"
)
_BUFFER_NAME = re.compile(r"(running|moving)_(mean|var)|[._]buffer$")
# Graph optimizers turn the TorchScript exporter's Constant nodes into initializers.
_CONSTANT_OUTPUT_NAME = re.compile(r"/Constant(_\d+)?_output_0$")


def is_paddle_style(network: Network, uses: Sequence[Use]) -> bool:
    """Whether the weights are in Constant nodes, as no initializer could be one."""
    return network.producer not in ("pytorch", "trainrt") and not any(
        use.name in network.initializers
        and network.initializers[use.name].size > 1
        and not use.is_setting
        for use in uses
    )


def classify_uses(network: Network, uses: Sequence[Use], choices: Choices) -> dict[Use, str]:
    """Each use's kind: "parameter", "buffer", "statistic" (a buffer that changes) or "constant"."""
    classifier = _Classifier(network, uses, choices)
    return {use: classifier.classify_use(use) for use in uses}


class _Classifier:
    def __init__(self, network: Network, uses: Sequence[Use], choices: Choices) -> None:
        self._network, self._choices = network, choices
        self._roles = _find_roles(network)
        self._constants_are_weights = is_paddle_style(network, uses)
        self._has_initializers = any(use.name in network.initializers for use in uses)

    def classify_use(self, use: Use) -> str:
        network, roles = self._network, self._roles[use.step, use.position]
        array = network.array(use.name)
        assert array is not None
        if use.is_setting:
            return "constant"
        chosen = self._choices.get_kind(use.alias, is_scalar=array.ndim == 0)
        if "statistic" in roles and (use.name not in network.kinds or chosen):
            return "statistic"
        if kind := chosen or network.kinds.get(use.name):
            return kind
        is_constant_node = use.name in network.constants or (
            network.is_from_torchscript and _CONSTANT_OUTPUT_NAME.search(use.name)
        )
        if is_constant_node and not self._constants_are_weights:
            return self._classify_constant_node(use, array, roles)
        return self._classify_by_values(use, array, roles) or self._classify_by_role(
            use, array, roles
        )

    def _classify_constant_node(self, use: Use, array: NDArray[Any], roles: set[str]) -> str:
        """In a file that has other ways to store weights."""
        producer = self._network.producer
        if producer == "trainrt" or (producer == "pytorch" and self._has_initializers):
            return "constant"
        if "weight" not in roles or values.is_uniform(array) or values.is_handwritten(array):
            return "constant"
        return self._choices.decide_kind(use.alias, CONSTANT_NODE)

    def _classify_by_values(self, use: Use, array: NDArray[Any], roles: set[str]) -> str | None:
        if values.is_additive_mask(array) or ("initial state" in roles and not array.any()):
            return "constant" if not _PARAMETER_NAME.search(use.alias) or array.any() else None
        if roles.isdisjoint(("weight", "bias")) and values.is_binary_mask(array):
            return "constant"
        if "frequency" in roles and array.size in array.shape:
            return "buffer"
        if values.is_sinusoidal(array) or _BUFFER_NAME.search(use.alias):
            return "buffer"
        return None

    def _classify_by_role(self, use: Use, array: NDArray[Any], roles: set[str]) -> str:
        producer, name = self._network.producer, use.alias
        is_name_reliable = array.size > 1 or producer in _FOLDING_EXPORTERS
        if (_PARAMETER_NAME if is_name_reliable else _VARIABLE_NAME).search(name):
            return "parameter"
        if "placeholder" in roles and values.is_uniform(array):
            return "constant"
        is_vector = array.size in array.shape
        is_layer = "weight" in roles or ("table" in roles and array.ndim == 2)
        is_broadcast = array.size == 1 and "several features" in roles
        is_layer = is_layer or (is_vector and "bias" in roles and not is_broadcast)
        if array.size <= 1 and not (is_layer and array.ndim):
            # PyTorch's TorchScript exporter has Constant nodes for the numbers in a formula.
            is_state = self._network.is_from_torchscript
            return self._choices.decide_kind(name, PARAMETER_OR_BUFFER) if is_state else "constant"
        is_constant_node = use.name in self._network.constants
        if producer not in _FOLDING_EXPORTERS and not is_constant_node:
            return "parameter"
        if is_layer and not values.is_handwritten(array) and values.is_masked(array):
            return self._choices.decide_kind(name, MASKED_WEIGHT)
        if (is_layer or (is_vector and "scale" in roles)) and not values.is_handwritten(array):
            return "parameter"
        if use.step.op in ("RNN", "GRU", "LSTM") and is_layer:  # a bias with a forget gate of 1
            return "parameter"
        if is_constant_node and values.is_uniform(array):
            return "constant"
        question = CONSTANT_NODE if is_constant_node else PARAMETER_OR_BUFFER
        return self._choices.decide_kind(name, question)


def _find_roles(network: Network) -> dict[tuple[Step, int], set[str]]:
    """What each node input is used as, directly or after it has been rearranged."""
    roles: dict[tuple[Step, int], set[str]] = {}
    value_roles: defaultdict[str, set[str]] = defaultdict(set)
    positions, layer_outputs = _find_counted_values(network), _find_layer_outputs(network)
    producers = {name: step.op for step in network.steps for name in step.outputs}
    for step in reversed(network.steps):
        operator, later = operator_for(step.op), value_roles[step.outputs[0]]
        is_angle = step.op in ("Sin", "Cos") or "angle" in later
        for position, (slot, name) in enumerate(operator.bind(step.inputs)):
            found = {role for role, slots in operator.roles.items() if slot in slots}
            if position == 0 and step.op in _VIEWS:
                found |= later
            elif position == 0 and step.op in _COPIES:
                found |= later - {"weight", "bias", "scale"}
            elif step.op in ("Add", "Mul") and step.inputs[1 - position] in layer_outputs:
                found.add("bias" if step.op == "Add" else "scale")
                if layer_outputs[step.inputs[1 - position]] > 1:
                    found.add("several features")
            elif position and _requires_affine_inputs(step, producers):
                found.add("placeholder")
            # Sines of a vector times the positions: a rotary or sinusoidal embedding.
            if is_angle and step.op in ("Sin", "Cos", "Concat"):
                found.add("angle")
            elif is_angle and step.op in ("MatMul", "Mul") and positions.intersection(step.inputs):
                found.add("frequency")
            roles[step, position] = found
            value_roles[name] |= found
    return roles


def _requires_affine_inputs(step: Step, producers: dict[str, str]) -> bool:
    """Whether the node may stand for a norm without weights, for which ONNX requires a scale."""
    if step.op == "InstanceNormalization":  # on a reshaped input, it is a group norm
        return producers.get(step.inputs[0]) == "Reshape"
    if step.op == "LayerNormalization":
        return step.inputs[1].startswith("val_")
    return step.op == "ComputedBatchNormalization"


def _find_layer_outputs(network: Network) -> dict[str, int]:
    """The values that a bias or a scale can follow: results of weighted layers and of norms.

    Each maps to a lower bound of its feature count.
    """
    stored = {*network.constants, *network.initializers}
    outputs: dict[str, int] = {}
    deviations: set[str] = set()
    for step in network.steps:
        inputs = [name for name in step.inputs if name]
        if stored.issuperset(inputs):
            stored.update(step.outputs)
        elif step.op == "Sqrt" or (step.op == "Reciprocal" and inputs[0] in deviations):
            deviations.update(step.outputs)
        elif step.op in ("Div", "Mul") and deviations.intersection(inputs):
            outputs[step.outputs[0]] = 1
        elif step.op in _VIEWS:
            if inputs[0] in outputs:
                outputs[step.outputs[0]] = outputs[inputs[0]]
        elif stored.intersection(inputs):
            has_weights = "weight" in operator_for(step.op).roles or step.op == "Einsum"
            if has_weights:
                outputs.update(dict.fromkeys(step.outputs, _count_features(step, network)))
            elif step.op in ("Add", "Mul") and outputs.keys() & inputs:
                outputs[step.outputs[0]] = max(outputs.get(name, 1) for name in inputs)
    return outputs


def _count_features(step: Step, network: Network) -> int:
    """Of a weighted layer's output, or 1 if its weight does not determine that."""
    weight = network.array(step.input(1))
    if weight is None or not weight.ndim or step.op == "Einsum":
        return 1
    if step.op in ("Gemm", "MatMul"):
        axis = 0 if step.attributes.get("transB") else -1
        return int(weight.shape[axis]) if weight.ndim > 1 else 1
    return int(weight.shape[1 if step.op == "ConvTranspose" and weight.ndim > 1 else 0])


def _find_counted_values(network: Network) -> set[str]:
    """Those that come from shapes, integers and scalars alone."""
    arrays = network.constants | network.initializers
    counted = {"", *(port.name for port in network.inputs if port.dtype != "float32")}
    counted.update(name for name, a in arrays.items() if a.dtype.kind != "f" or a.ndim == 0)
    for step in network.steps:
        if step.op in MEASURES or counted.issuperset(step.inputs):
            counted.update(step.outputs)
    return counted - {name for name in arrays if arrays[name].ndim == 0}
