"""The module that runs an imported graph."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainrt.frontend import Tensor
from trainrt.frontend.arrays import as_array
from trainrt.frontend.boundary import narrow_source
from trainrt.frontend.state import Buffer, Parameter
from trainrt.frontend.trace import active_trace
from trainrt.frontend.values import as_tensor
from trainrt.interop.from_onnx.folding import MEASURES, as_traced, fold, folds_freely, known
from trainrt.interop.from_onnx.network import Network, Port, Step
from trainrt.interop.from_onnx.operators import operator_for
from trainrt.interop.from_onnx.state.legacy_keys import LegacyLayout
from trainrt.interop.from_onnx.support import needed_values
from trainrt.interop.module_tree import ModuleTree
from trainrt.nn.state_migration import StateMigration, StateSource, StateVersion

_MODAL_OPS = ("BatchNormalization", "Dropout")


class OnnxModule(ModuleTree):
    """Takes the graph's inputs by position or by name. Returns its output, or a tuple of them."""

    def __init__(self, network: Network, legacy_layout: LegacyLayout) -> None:
        super().__init__()
        self._network, self._legacy_layout = network, legacy_layout
        self._needed = frozenset(needed_values(network))
        self._aliases: frozenset[str] = frozenset()
        for name in list(network.initializers):  # one at a time, to hold no second copy of all
            kind = Parameter if network.kinds[name] == "parameter" else Buffer
            self.place(name, kind(network.initializers.pop(name)))
        self._adopt_unnamed_weights()
        modal_steps = [step for step in network.steps if step.op in _MODAL_OPS]
        inference_steps = [step for step in modal_steps if not _is_for_training(step, network)]
        is_for_training = len(inference_steps) < len(modal_steps)
        # The original model had put these layers in eval mode while it trained.
        self._always_in_eval = frozenset(s.outputs[0] for s in inference_steps if is_for_training)
        self.train(is_for_training)

    @property
    def input_names(self) -> list[str]:
        return [port.name for port in self._network.inputs]

    @property
    def output_names(self) -> list[str]:
        return [port.name for port in self._network.outputs]

    @property
    def input_ports(self) -> list[Port]:
        """Each input's name, dtype and declared shape, in which a dynamic axis is a string."""
        return list(self._network.inputs)

    @property
    def onnx_network(self) -> Network:
        """The graph that it runs, for reading only."""
        return self._network

    def weighted_layers(self) -> list[tuple[str, dict[str, Parameter]]]:
        """The nodes that read parameters, in the order that they run, each with those by name."""
        state, layers = self.tensors(), []
        for step in self._network.steps:
            read = {name: state.get(name) for name in step.inputs}
            if parameters := {name: p for name, p in read.items() if isinstance(p, Parameter)}:
                layers.append((step.name, parameters))
        return layers

    def named_state(self) -> dict[str, Buffer]:
        state = super().named_state()
        return {name: tensor for name, tensor in state.items() if name not in self._aliases}

    def extra_repr(self) -> str:
        return f"{', '.join(self.input_names)} -> {', '.join(self.output_names)}"

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        network, graph = self._network, active_trace().graph
        inputs = self._bound(args, kwargs)
        values = {"": None, **network.constants, **self.tensors(), **inputs}
        modules, outer = dict(self.named_modules()), graph.scope
        for step in network.steps:
            graph.scope = f"{outer}.{step.name}" if outer else step.name
            # A BatchNorm follows the mode of the submodule that holds its statistics.
            owner = step.input(3).rpartition(".")[0] if step.op == "BatchNormalization" else ""
            try:
                operands = [values[name] for name in step.inputs]
                is_training = modules.get(owner, self).training
                is_training = is_training and step.outputs[0] not in self._always_in_eval
                results = self._run(step, operands, is_training)
            except Exception as error:
                error.add_note(f"in the ONNX node {step.name!r} ({step.op})")
                raise
            finally:
                graph.scope = outer
            values.update(pair for pair in zip(step.outputs, results, strict=False) if pair[0])
        outputs = [as_traced(values[port.name]) for port in network.outputs]
        self._check_batch(list(inputs.values()), outputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _migrate_state(self, migration: StateMigration, prefix: str, version: StateVersion) -> None:
        """Translates the keys of release 0.1.0, which also trained some of today's constants."""
        layout, constants, arrays = self._legacy_layout, self._network.constants, migration.arrays
        tensors = self.tensors()
        state_names = (layout.sources.keys() | layout.initial_values.keys()) - constants.keys()
        state = {name: tensors[name].storage.array for name in state_names & tensors.keys()}
        stored = {
            key: as_array(arrays[prefix + key], f"'{prefix}{key}'")
            for key in layout.known_keys.union(layout.sources, state)
            if prefix + key in arrays
        }
        if layout.matches(stored, state, version):
            migration.stored_keys.update(prefix + key for key in stored)
            for key in stored:
                del arrays[prefix + key]
            for name, current in state.items():
                value = layout.merge_sources(name, stored)
                value = layout.get_initial_value(name, current) if value is None else value
                arrays[prefix + name] = value
                migration.sources[prefix + name] = [
                    StateSource(prefix + source.key, source.convert_array)
                    for source in layout.sources.get(name, ())
                    if source.key in stored
                ]
            for name in constants:
                if (value := layout.merge_sources(name, stored)) is not None:
                    arrays[prefix + name] = value
        self._migrate_constants(migration, prefix, is_partial=version == "partial")

    def _migrate_constants(self, migration: StateMigration, prefix: str, is_partial: bool) -> None:
        """Constants with other stored values become buffers, so that later saves include them."""
        constants, arrays, tensors = self._network.constants, migration.arrays, self.tensors()
        overrides = {}
        for name, constant in constants.items():
            key = prefix + name
            if name in tensors and not is_partial:
                arrays.setdefault(key, constant)
            elif name not in tensors and name in self._legacy_layout.sources and key in arrays:
                value = as_array(arrays[key], f"'{key}'")
                if value.shape == constant.shape:  # otherwise it is reported as unexpected
                    overrides[name] = migration.constants[key] = value
                    del arrays[key]
        if not all(np.array_equal(constants[name], value) for name, value in overrides.items()):
            migration.actions.append(partial(self._override_constants, overrides))

    def _override_constants(self, overrides: Mapping[str, NDArray[Any]]) -> None:
        tensors = self.tensors()
        for name, value in overrides.items():
            if name not in tensors:  # the module may be registered under several paths
                self.place(name, Buffer(value.astype(np.float32)))

    def _run(self, step: Step, inputs: list[Any], training: bool) -> Sequence[Any]:
        operator, attributes = operator_for(step.op), dict(step.attributes)
        context = {"opset": self._network.opset, "outputs": len(step.outputs), "training": training}
        if step.op in MEASURES:
            return [known(operator.convert(*inputs, **attributes))]
        if self._needed.intersection(step.outputs) or folds_freely(step.op, inputs, attributes):
            if step.op == "Split":
                attributes["outputs"] = len(step.outputs)
            return fold(step.op, inputs, attributes)
        attributes.update(item for item in context.items() if item[0] in operator.defaults)
        operands: list[Any] = []
        for slot, value in operator.bind(inputs):
            is_number = isinstance(value, np.ndarray) and value.ndim == 0 and value.dtype != object
            if value is None or slot is None:
                operands.append(None)
            elif slot in operator.static or (is_number and slot in operator.numbers):
                operands.append(value.tolist())
            else:
                operands.append(as_traced(value))
        while operands and operands[-1] is None:
            operands.pop()
        results = operator.convert(*operands, **attributes)
        return results if isinstance(results, list | tuple) else [results]

    def _bound(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Tensor]:
        names = self.input_names
        if len(args) > len(names) or kwargs.keys() != set(names[len(args) :]):
            got = f"{len(args)} by position" + (f" and {list(kwargs)} by name" if kwargs else "")
            raise TypeError(f"the ONNX model takes the inputs {names}, but got {got}")
        given = dict(zip(names, args, strict=False)) | kwargs
        return {port.name: _fitted(port, given[port.name]) for port in self._network.inputs}

    def _check_batch(self, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """A fixed batch size is often only declared. Where it is built in, the results show it."""
        for port, x in zip(self._network.inputs, inputs, strict=True):
            if not port.shape or isinstance(port.shape[0], str) or x.shape[0] == port.shape[0]:
                continue
            for result, y in zip(self._network.outputs, outputs, strict=True):
                if result.shape and result.shape[0] == port.shape[0] and y.shape[0] != x.shape[0]:
                    raise ValueError(
                        f"input '{port.name}': the model works only on the shape {port.shape}, "
                        f"got {x.shape}; export it with a dynamic batch axis"
                    )

    def _adopt_unnamed_weights(self) -> None:
        """PyTorch's exporter calls a Linear's weight `onnx::MatMul_7`, but keeps its bias's path.

        The bias's submodule holds such a weight too, so that freezing it freezes the whole layer.
        """
        owners = dict(self._network.owners)
        for _, parameters in self.weighted_layers():
            paths = {name.rpartition(".")[0] for name in parameters} - {""}
            if len(paths) == 1:
                for name in parameters:
                    owners.setdefault(name, min(paths))
        state = self.tensors()
        for name, owner in owners.items():
            if owner and name in state and "." not in name and f"{owner}.{name}" not in state:
                self.place(f"{owner}.{name}", state[name])
                self._aliases |= {f"{owner}.{name}"}


def _fitted(port: Port, value: Any) -> Tensor:
    x = as_tensor(value)
    if x.is_floating_point() and port.dtype != "float32":
        raise TypeError(
            f"input '{port.name}': expected {port.dtype}, got floats; convert it with .astype()"
        )
    if port.shape is not None:
        pairs = zip(port.shape[1:], x.shape[1:], strict=False)
        if x.ndim != len(port.shape) or any(isinstance(n, int) and n != m for n, m in pairs):
            raise ValueError(f"input '{port.name}': expected the shape {port.shape}, got {x.shape}")
    # A bfloat16 array that came through unchanged would leave as one.
    return x * 1.0 if narrow_source(x.value) else x.to(port.dtype)


def _is_for_training(step: Step, network: Network) -> bool:
    if step.op == "Dropout":
        return bool(np.any(network.constants.get(step.input(2), False)))
    return bool(step.attributes.get("training_mode"))
