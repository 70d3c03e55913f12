"""Finds what a network uses that can't be imported, and which values must be known in advance."""

from collections.abc import Iterable, Iterator

from trainrt.interop.from_onnx.folding import FOLDS, MEASURES
from trainrt.interop.from_onnx.network import Network, Step
from trainrt.interop.from_onnx.operators import OPERATORS, operator_for
from trainrt.interop.unsupported import Unsupported


def find_unsupported(network: Network, unsupported: Unsupported) -> None:
    # What follows an unknown op gets the benefit of the doubt, so that only causes are listed.
    unknown = [name for step in network.steps if step.op not in OPERATORS for name in step.outputs]
    known = known_values(network, [*network.initializers, *unknown])
    for step in network.steps:
        for problem in _problems(step, network, known) if step.op in OPERATORS else [""]:
            unsupported.add(f"{step.op} {problem}".rstrip(), step.name)


def known_values(network: Network, given: Iterable[str]) -> set[str]:
    """The values that follow from constants, shapes and those given."""
    known = {"", *network.constants, *given}
    for step in network.steps:
        if step.op in MEASURES or (step.op in FOLDS and known.issuperset(_folded_inputs(step))):
            known.update(step.outputs)
    return known


def needed_values(network: Network) -> set[str]:
    """The values that decide a shape or a setting, and those that they are computed from."""
    needed: set[str] = set()
    for step in reversed(network.steps):
        operator = operator_for(step.op)
        needed.update(name for slot, name in operator.bind(step.inputs) if slot in operator.static)
        if step.op not in MEASURES and needed.intersection(filter(None, step.outputs)):
            needed.update(_folded_inputs(step))
    return needed - {""}


def _folded_inputs(step: Step) -> list[str]:
    return step.inputs[:1] if step.op == "CastLike" else step.inputs


def _problems(step: Step, network: Network, known: set[str]) -> Iterator[str]:
    operator = OPERATORS[step.op]
    for name in step.attributes:
        if name not in operator.defaults and name not in operator.slots:
            yield f"with the attribute {name}"
    for name, allowed in operator.only.items():
        if (value := step.attributes.get(name, operator.defaults[name])) not in allowed:
            yield f"with {name}={value}"
    for slot, name in operator.bind(step.inputs):
        if name and (slot is None or slot in operator.without):
            yield f"with the input {slot or name}"
        elif slot in operator.static and name not in known:
            yield f"whose {slot} depends on the data"
    if operator.outputs and any(step.outputs[operator.outputs :]):
        yield f"with more than {operator.outputs} output{'s' * (operator.outputs > 1)} in use"
    if operator.check:
        yield from operator.check(step, network)
