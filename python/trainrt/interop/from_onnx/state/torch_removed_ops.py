"""Ops that PyTorch's default exporter removed as no-ops, although they matter in training.

The FX node of the consumer still has the removed op's result among its arguments.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from trainrt.interop.from_onnx.network import Network, Step
from trainrt.interop.from_onnx.state.torch_origins import RECURRENT_OPS, are_operands_aligned
from trainrt.interop.from_onnx.support import known_values
from trainrt.interop.from_onnx.torch_metadata import FxCall, TorchMetadata, get_op_name

_ARITHMETIC_OPS = ("add", "sub", "mul", "div")


def restore_gradient_stops(network: Network, metadata: TorchMetadata) -> None:
    """`detach()`, and the row of an embedding that `padding_idx` leaves without a gradient."""
    known = known_values(
        network, (n for n, a in network.initializers.items() if a.dtype.kind != "f")
    )
    translations = defaultdict[FxCall, list[Step]](list)
    static = known_values(network, network.initializers)
    for step in network.steps:
        if call := metadata.calls.get(step):
            translations[call].append(step)
    detached = defaultdict[Step, list[int]](list)
    for call, translation in translations.items():
        for step, position in _find_detached_inputs(call, translation, static):
            detached[step].append(position)
    steps, network.steps = network.steps, []
    for step in steps:
        call = metadata.calls.get(step)
        for position in detached[step]:
            if step.input(position) and step.inputs[position] not in known:
                name = f"{step.name}/detach_{position}"
                network.steps.append(Step(name, "Detach", [step.inputs[position]], [name]))
                step.inputs[position] = name
        is_lookup = call is not None and (call.op, step.op) == ("embedding", "Gather")
        if call and is_lookup and "".join(call.arguments[2:3]).isdecimal():
            step.op, step.attributes = "Embedding", {"padding_index": int(call.arguments[2])}
        network.steps.append(step)


def _find_detached_inputs(
    call: FxCall, translation: Sequence[Step], static: Collection[str]
) -> list[tuple[Step, int]]:
    """`translation` has the nodes of `call`. Returns nodes, each with the index of an input.

    `static` has the values that follow from stored tensors and shapes.
    """
    operands = call.get_operands()
    indices = [index for index, name in enumerate(operands) if get_op_name(name) == "detach"]
    if not indices:
        return []
    if layers := [step for step in translation if step.op in RECURRENT_OPS]:
        state_count = len(call.get_operands(1))  # they follow the sequence among the operands
        states = [(step, 4 + i) for step in layers for i in indices if 0 < i <= state_count]
        return [(layers[0], 0), *states] if 0 in indices else states
    if are_operands_aligned(call, translation[0]):
        return [(translation[0], index) for index in indices]
    # A value keeps its FX name, so an input that no operand names comes from a removed op.
    internal = {name for step in translation for name in step.outputs}
    inputs = [
        (step, position)
        for step in translation
        for position, name in enumerate(step.inputs)
        if name and name not in internal and name not in static
    ]
    names = {step.inputs[position] for step, position in inputs}
    removed_ops = {get_op_name(name) for name in operands if name not in names}
    unnamed = [(step, i) for step, i in inputs if step.inputs[i] not in operands]
    if unnamed and removed_ops == {"detach"}:
        return unnamed
    return [(translation[0], 0)] if 0 in indices else []


def find_removed_scalars(metadata: TorchMetadata, restored: Collection[str]) -> Iterator[str]:
    """Parameters that are not among the `restored` ones, and were probably a factor 1 or a term 0.

    A parameter that the model did not use is absent too, so there must be a removed op nearby.
    """
    calls = metadata.calls.values()
    present = {call.name for call in calls}.union(
        metadata.folded_from, *metadata.folded_from.values()
    )
    operands = [(call.module_path, name) for call in calls for name in call.get_operands()]
    sites = {
        module
        for module, name in [*operands, *(("", name) for name in metadata.outputs)]
        if get_op_name(name) in _ARITHMETIC_OPS and name not in present
    }
    modules = {call.module_path for call in calls}
    for path, kind in metadata.kinds.items() if sites else ():
        module, _, attribute = path.rpartition(".")
        is_layer_weight = "weight" in attribute or "bias" in attribute
        is_nearby = module in sites or module not in modules or "" in sites
        if kind == "parameter" and path not in restored and is_nearby and not is_layer_weight:
            yield path
