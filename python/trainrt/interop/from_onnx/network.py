"""An ONNX graph as plain data, which can be copied and pickled without the onnx package."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy.typing import NDArray

if TYPE_CHECKING:
    from trainrt.interop.from_onnx.torch_metadata import TorchMetadata

# ONNX's numbers for the element types that can be computed in, and what each is computed as.
COMPUTED_AS = {1: "float32", 6: "int64", 7: "int64", 9: "bool"}
CAST_TO = COMPUTED_AS | {6: "int32"}  # a cast wraps to the range of its own type


class Port(NamedTuple):
    """An input or an output of the graph."""

    name: str
    dtype: str
    shape: tuple[int | str, ...] | None  # a dynamic axis has a name


@dataclass(eq=False)
class Step:
    """A node. An input that is left out, and an output that nothing reads, is named ""."""

    name: str
    op: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)

    def input(self, position: int) -> str:
        return self.inputs[position] if position < len(self.inputs) else ""


@dataclass
class Network:
    opset: int
    inputs: list[Port]
    outputs: list[Port]
    steps: list[Step]  # each after those that it reads
    initializers: dict[str, NDArray[Any]]
    constants: dict[str, NDArray[Any]]  # of Constant nodes
    kinds: dict[str, str] = field(default_factory=dict)  # "parameter" or "buffer"
    input_dtypes: dict[str, Any] = field(default_factory=dict)  # NumPy's, before any widening
    owners: dict[str, str] = field(default_factory=dict)  # a parameter's module, where stated
    data_files: list[str] = field(default_factory=list)  # the paths of its external data
    producer: str = ""  # in lower case
    is_from_torchscript: bool = False  # written by torch.onnx.export(dynamo=False)
    torch_metadata: TorchMetadata | None = None  # until the state has been recovered

    def array(self, name: str) -> NDArray[Any] | None:
        return self.constants.get(name, self.initializers.get(name))

    def rank(self, name: str) -> int | None:
        """Of a stored tensor, or of an input that declares it."""
        if (array := self.array(name)) is not None:
            return array.ndim
        return next((len(p.shape) for p in self.inputs if p.name == name and p.shape), None)

    def drop_unused(self) -> None:
        read, kept = {port.name for port in self.outputs}, []
        for step in reversed(self.steps):
            step.outputs = [name if name in read else "" for name in step.outputs]
            if any(step.outputs):
                read.update(filter(None, step.inputs))
                kept.append(step)
        self.steps = kept[::-1]
        for arrays in self.initializers, self.constants:
            for name in arrays.keys() - read:
                del arrays[name]

    def collect_names(self) -> set[str]:
        names = {name for step in self.steps for name in step.outputs}
        return names.union(self.initializers, self.constants, (port.name for port in self.inputs))

    def bypass_identities(self) -> dict[tuple[Step, int], str]:
        """Returns the name that each rewired node input had, which may be a merged weight's."""
        results, sources, remaining = {port.name for port in self.outputs}, dict[str, str](), []
        aliases: dict[tuple[Step, int], str] = {}
        casts: dict[str, str] = {}
        for step in self.steps:
            aliases |= {(step, i): name for i, name in enumerate(step.inputs) if name in sources}
            step.inputs = [sources.get(name, name) for name in step.inputs]
            array = self.array(step.input(0))
            # Stored floats of any width have been read as float32.
            is_widening = step.op == "Cast" and step.attributes["to"] == 1
            is_copy = is_widening and array is not None and array.dtype.kind == "f"
            if (step.op == "Identity" or is_copy) and step.outputs[0] not in results:
                sources[step.outputs[0]] = step.inputs[0]
                if is_copy:
                    casts[step.outputs[0]] = aliases.get((step, 0), step.inputs[0])
            else:
                remaining.append(step)
        self.steps = remaining
        return {key: casts.get(name, name) for key, name in aliases.items()}
