"""Infers which uses of a stored tensor shared one weight, and which only had equal values."""

import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping

import numpy as np

from trainrt.interop.from_onnx.network import Network, Step
from trainrt.interop.from_onnx.state import values
from trainrt.interop.from_onnx.state.choices import TIED_OR_EQUAL, Choices
from trainrt.interop.from_onnx.state.uses import TensorStore, Use

_FOLDED_NAME = re.compile(r"onnx::|_v_\d+$|\d+$")  # of PyTorch's TorchScript exporter
_CALL_SUFFIX = re.compile(r"_\d+(?=/|$)")  # its scope for a module's second call ends in _1


def assign_tensors(
    network: Network, kinds: Mapping[Use, str], choices: Choices, is_paddle_style: bool
) -> None:
    """Gives each parameter, buffer and constant a tensor of its own."""
    store = TensorStore(network, kinds)
    partitioner = _Partitioner(network, store, kinds, choices, is_paddle_style)
    groups = [
        (kind, group)
        for (_, kind), uses in _group_uses(kinds, {u: (u.name, kinds[u]) for u in kinds}).items()
        for group in partitioner.partition_uses(uses, kind)
    ]
    # State comes first, so that it keeps the name in the file.
    for kind, group in sorted(groups, key=lambda pair: pair[0] == "constant"):
        name = group[0].name if any(use.alias == use.name for use in group) else group[0].alias
        array = store.arrays[group[0].name]
        store.add_tensor(name, array, "buffer" if kind == "statistic" else kind, group)


def _group_uses[Key: Hashable](
    uses: Iterable[Use], keys: Mapping[Use, Key]
) -> dict[Key, list[Use]]:
    groups = defaultdict(list)
    for use in uses:
        groups[keys[use]].append(use)
    return groups


class _Partitioner:
    def __init__(
        self,
        network: Network,
        store: TensorStore,
        uses: Collection[Use],
        choices: Choices,
        is_paddle_style: bool,
    ) -> None:
        self._network, self._arrays, self._choices = network, store.arrays, choices
        self._producers = {name: step for step in network.steps for name in step.outputs}
        self._is_paddle_style = is_paddle_style
        # Two named weights with the same random values: the model has deep copies of a layer.
        self._has_copies = any(
            use.alias != use.name
            and not _FOLDED_NAME.match(use.alias)
            and not values.is_uniform(self._arrays[use.name])
            for use in uses
        )

    def partition_uses(self, uses: list[Use], kind: str) -> list[list[Use]]:
        """`uses` read one stored tensor. Those in each group share their state."""
        name = uses[0].name
        is_tied = self._choices.is_tied(name)
        if is_tied or len(uses) == 1 or kind in ("constant", "buffer"):
            return [uses]
        if is_tied is not None:
            return [[use] for use in uses]
        if name in self._network.kinds:
            return [uses]
        by_name = _group_uses(uses, {use: self._get_original_name(use) for use in uses})
        return [part for group in by_name.values() for part in self._partition_by_layer(group)]

    def _get_original_name(self, use: Use) -> str:
        """An exporter that merges initializers may keep their names as Identity nodes."""
        if self._network.is_from_torchscript:
            return use.name if _FOLDED_NAME.match(use.alias) else use.alias
        return use.alias if self._arrays[use.name].ndim == 1 else use.name

    def _partition_by_layer(self, uses: list[Use]) -> list[list[Use]]:
        network, name = self._network, uses[0].name
        is_uniform = values.is_uniform(self._arrays[name])
        keeps_names = network.is_from_torchscript or self._is_paddle_style or uses[0].alias != name
        if keeps_names and len({use.alias for use in uses}) == 1:
            return [uses]
        if network.is_from_torchscript:
            scopes = {use: use.step.name.rpartition("/")[0] for use in uses}
            modules = {use: _CALL_SUFFIX.sub("", scope) for use, scope in scopes.items()}
            is_called_again = set(modules.values()) <= set(scopes.values())
            groups = list(_group_uses(uses, modules if is_called_again else scopes).values())
            is_certain = len(groups) == 1 or is_uniform or self._has_copies
        elif is_uniform:
            layers = {use: self._identify_layer(use) for use in uses}
            groups = list(_group_uses(uses, layers).values())
            is_certain = all(len(group) == 1 or layers[group[0]][-1] for group in groups)
        else:
            # PyTorch's default exporter merges deep copies too. Other frameworks reinitialize them.
            groups = [uses]
            op_count = len({use.step.op for use in uses})
            is_certain = network.producer != "pytorch" or op_count == len(uses)
        if not is_certain:
            self._choices.add_question(name, TIED_OR_EQUAL)
        return groups

    def _identify_layer(self, use: Use) -> tuple[str, int, tuple[str, ...]]:
        """The op, the input, and the layer's other tensors that can't be equal by chance."""
        steps = [use.step]
        if use.step.op == "Add":
            steps += [self._producers[n] for n in use.step.inputs if n in self._producers]
        names = [name for step in steps for name in step.inputs if name in self._arrays]
        siblings = [name for name in names if not values.is_uniform(self._arrays[name])]
        return use.step.op, use.position, tuple(siblings)


def tie_copied_matrices(network: Network, stated: Collection[str], choices: Choices) -> None:
    """An exporter stores a tied matrix twice if one layer reads it transposed."""
    tables = {step.inputs[0] for step in network.steps if step.op == "Gather"}
    candidates = [
        name
        for name, array in network.initializers.items()
        if network.kinds.get(name) == "parameter" and name not in stated and array.ndim == 2
        if min(array.shape) > 1 and not values.is_uniform(array)
        if not values.is_handwritten(array)
    ]
    originals: dict[tuple[tuple[int, ...], bytes], str] = {}
    for name in sorted(candidates, key=lambda name: name not in tables):
        array = network.initializers[name]
        for op, view in ("Transpose", array.T), ("Identity", array):
            original = originals.get((view.shape, view[-1].tobytes()))
            if (
                original
                and (op == "Transpose" or (original in tables and name not in tables))
                and np.array_equal(network.initializers[original], view)
                and False not in (choices.is_tied(name), choices.is_tied(original))
            ):
                del network.initializers[name], network.kinds[name]
                network.steps.insert(0, Step(name, op, [original], [name]))
                break
        else:
            originals.setdefault((array.shape, array[-1].tobytes()), name)
