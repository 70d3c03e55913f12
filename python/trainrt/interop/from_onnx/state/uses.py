"""The node inputs that read stored floating-point tensors."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from numpy.typing import NDArray

from trainrt.interop.from_onnx.network import Network, Step
from trainrt.interop.from_onnx.operators import operator_for
from trainrt.interop.from_onnx.support import needed_values


class Use(NamedTuple):
    step: Step
    position: int  # among the step's inputs
    name: str  # of the stored tensor
    alias: str  # of the Identity node that it was read through, or else its own name
    is_setting: bool  # it decides a shape or an attribute, so it must be a constant


def find_uses(network: Network, aliases: Mapping[tuple[Step, int], str]) -> list[Use]:
    needed, uses = needed_values(network), []
    for step in network.steps:
        operator, is_folded = operator_for(step.op), not needed.isdisjoint(step.outputs)
        settings = [*operator.static, *operator.roles.get("setting", ())]
        for position, (slot, name) in enumerate(operator.bind(step.inputs)):
            if (array := network.array(name)) is None or array.dtype.kind != "f":
                continue
            reads_data = step.op not in ("Shape", "Size") and slot != "like"
            is_setting = slot in settings or is_folded or not reads_data
            uses.append(Use(step, position, name, aliases.get((step, position), name), is_setting))
    return uses


class TensorStore:
    """Replaces the stored tensors that `uses` read with classified ones."""

    def __init__(self, network: Network, uses: Iterable[Use]) -> None:
        self._network = network
        self.arrays: dict[str, NDArray[Any]] = {}  # as the file has them
        for name in {use.name: None for use in uses}:
            holder = network.constants if name in network.constants else network.initializers
            self.arrays[name] = holder[name]
        self._taken = network.collect_names() - self.arrays.keys()

    def add_tensor(self, name: str, array: NDArray[Any], kind: str, uses: Iterable[Use]) -> str:
        """Returns the name that it gets, which has a numeric suffix if `name` is taken."""
        network, name = self._network, self.reserve_name(name)
        if kind == "constant":
            network.initializers.pop(name, None)
            network.kinds.pop(name, None)
            network.constants[name] = array
        else:
            network.constants.pop(name, None)
            network.initializers[name], network.kinds[name] = array, kind
        redirect_uses(uses, name)
        return name

    def reserve_name(self, name: str) -> str:
        unique, suffix = name, 0
        while unique in self._taken or (suffix and unique in self.arrays):
            suffix += 1
            unique = f"{name}_{suffix}"
        self._taken.add(unique)
        return unique

    def add_view(self, name: str, op: str, inputs: list[str], uses: Iterable[Use]) -> None:
        """Makes `uses` read the result of a new node on stored tensors."""
        name = self.reserve_name(f"{name}/{op}")
        self._network.steps.insert(0, Step(name, op, inputs, [name]))
        redirect_uses(uses, name)


def redirect_uses(uses: Iterable[Use], name: str) -> None:
    for use in uses:
        use.step.inputs[use.position] = name
