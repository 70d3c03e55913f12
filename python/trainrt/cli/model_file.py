"""An ONNX file as the commands see it: a module, its inputs and outputs, and its layers."""

from argparse import Namespace
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from trainrt.cli.arguments import TENSOR_OPTIONS
from trainrt.cli.heads import find_head
from trainrt.frontend.state import Parameter
from trainrt.interop.from_onnx import from_onnx
from trainrt.interop.from_onnx.network import Network, Port, Step
from trainrt.nn.fine_tuning import freeze


class Input(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]  # a dynamic axis has its name


class ModelFile:
    def __init__(self, options: Namespace) -> None:
        patterns = {name: getattr(options, name) for name in TENSOR_OPTIONS}
        self.module, output = from_onnx(options.model, **patterns), options.model_output
        network = self.module.onnx_network
        self.inputs = [_input(port, network) for port in network.inputs]
        self.outputs = self.module.output_names
        self.output = self.outputs[0] if output is None else output
        if self.output not in self.outputs:
            raise ValueError(f"--model-output: expected one of {self.outputs}, got '{output}'")
        steps = _leading_to(self.output, network)
        self.head = find_head(network, self.output)
        parameters = dict(self.module.named_parameters(remove_duplicate=False))
        self.layers = _layers(steps, parameters, self.module.input_names)

    def chosen_output(self, outputs: Any) -> Any:
        return outputs if len(self.outputs) == 1 else outputs[self.outputs.index(self.output)]

    def freeze(self, options: Namespace) -> None:
        if not self.layers:
            raise ValueError(f"the output '{self.output}' depends on no weights, so nothing trains")
        if (options.train_last or 0) > len(self.layers):
            raise ValueError(
                f"--train-last: expected at most the model's {len(self.layers)} layers with "
                f"weights, got {options.train_last}"
            )
        chosen = set().union(*self.layers[-(options.train_last or 0) :])
        for parameter in self.module.parameters():
            parameter.requires_grad = parameter in chosen
        if options.freeze:
            freeze(self.module, options.freeze)
        if not any(parameter.requires_grad for parameter in self.module.parameters()):
            raise ValueError("every parameter is frozen, so nothing trains; narrow --freeze")

    @contextmanager
    def blaming_fixed_batch(self, rows: int) -> Iterator[None]:
        """A file's fixed batch size is often only declared, so others are tried."""
        try:
            yield
        except ValueError as error:
            fixed = [n for value in self.inputs for n in value.shape[:1] if isinstance(n, int)]
            if not fixed or fixed[0] == rows:
                raise
            raise ValueError(
                f"the model was exported for batches of {fixed[0]}, and fails on {rows}; export it "
                f"with a dynamic batch axis, or pass --batch-size {fixed[0]} ({error})"
            ) from error

    def summary(self) -> str:
        parameters = list(self.module.parameters())
        trained = {parameter for parameter in parameters if parameter.requires_grad}
        some, total = (sum(p.shape.numel() for p in group) for group in (trained, parameters))
        layers = sum(not trained.isdisjoint(layer) for layer in self.layers)
        return f"training {some:,} of {total:,} weights, in {layers} of {len(self.layers)} layers"


def _input(port: Port, network: Network) -> Input:
    shape = tuple(
        f"{port.name}_axis_{axis}" if extent == "?" else extent
        for axis, extent in enumerate(port.shape or ())
    )
    return Input(port.name, np.dtype(network.input_dtypes.get(port.name, port.dtype)), shape)


def _leading_to(output: str, network: Network) -> list[Step]:
    needed, steps = {output}, []
    for step in reversed(network.steps):
        if needed.intersection(step.outputs):
            needed.update(filter(None, step.inputs))
            steps.append(step)
    return steps[::-1]


def _layers(
    steps: list[Step], parameters: Mapping[str, Parameter], inputs: Collection[str]
) -> list[set[Parameter]]:
    """A layer is a node where parameters meet data, with the bias that is added to its result.

    Names can't say this: exporters call a Linear's weight 'onnx::MatMul_12' and its bias 'fc.bias'.
    """
    data = set(inputs)
    made_from = {name: {parameter} for name, parameter in parameters.items()}
    layer_of: dict[str, set[Parameter]] = {}
    layers = []
    for step in steps:
        if step.op in ("Shape", "Size"):
            continue
        weights = {weight for name in step.inputs for weight in made_from.get(name, ())}
        outputs = [name for name in step.outputs if name]
        if data.isdisjoint(step.inputs):
            made_from.update(dict.fromkeys(outputs, weights))
            continue
        data.update(outputs)
        before = [layer_of[name] for name in step.inputs if name in layer_of]
        if weights and before and step.op == "Add":
            before[0].update(weights)
        elif weights:
            layers.append(weights)
            layer_of[outputs[0]] = weights
    return layers
