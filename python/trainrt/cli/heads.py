"""Finds out whether a model's output holds logits or probabilities."""

from enum import Enum, auto

from trainrt.interop.from_onnx.network import Network, Step

# Each element of the result is an element of the first input, or lies between some of them.
_PRESERVING_OPS = {
    *("Identity", "Cast", "CastLike", "Dropout", "Clip", "Expand", "Tile", "Resize"),
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "DepthToSpace", "SpaceToDepth"),
    *("Slice", "Split", "Gather", "GatherElements", "GatherND"),
    *("ReduceMean", "ReduceMax", "ReduceMin"),
    *("AveragePool", "GlobalAveragePool", "MaxPool", "GlobalMaxPool"),
}


class Head(Enum):
    LOGITS = auto()
    PROBABILITIES = auto()
    LOG_PROBABILITIES = auto()


def find_head(network: Network, output: str) -> Head:
    heads: dict[str, Head] = {}
    ones = {name for name, array in network.constants.items() if (array == 1).all()}
    for step in network.steps:
        if step.op in ("Cast", "CastLike") and step.inputs[0] in ones:
            ones.update(step.outputs)
        inputs = [heads.get(name, Head.LOGITS) for name in step.inputs]
        heads.update(dict.fromkeys(step.outputs, _infer_head(step, inputs, ones)))
    return heads.get(output, Head.LOGITS)


def _infer_head(step: Step, inputs: list[Head], ones: set[str]) -> Head:
    if step.op in _PRESERVING_OPS:
        return inputs[0]
    match step.op, inputs:
        case (("Sigmoid" | "HardSigmoid" | "Softmax"), _) | ("Exp", [Head.LOG_PROBABILITIES]):
            return Head.PROBABILITIES
        case ("LogSoftmax", _) | ("Log", [Head.PROBABILITIES]):
            return Head.LOG_PROBABILITIES
        case "Sub", [_, Head.PROBABILITIES] if step.inputs[0] in ones:
            return Head.PROBABILITIES
        case (("Concat" | "Mean" | "Max" | "Min"), _) if len(set(inputs)) == 1:
            return inputs[0]
    return Head.LOGITS
