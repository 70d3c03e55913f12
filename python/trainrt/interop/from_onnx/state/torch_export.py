"""Restores the parameters and buffers of a model from PyTorch's default exporter."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainrt.interop.from_onnx.network import Network, Step
from trainrt.interop.from_onnx.state import values
from trainrt.interop.from_onnx.state.choices import (
    FOLDED_PARAMETER,
    MERGED_LAYERS,
    PARAMETER_OR_BUFFER,
    REMOVED_PARAMETER,
    Choices,
)
from trainrt.interop.from_onnx.state.torch_origins import Origin, OriginFinder, get_family
from trainrt.interop.from_onnx.state.torch_removed_ops import (
    find_removed_scalars,
    restore_gradient_stops,
)
from trainrt.interop.from_onnx.state.torch_subgraphs import find_merged_layers
from trainrt.interop.from_onnx.state.uses import TensorStore, Use, redirect_uses
from trainrt.interop.from_onnx.torch_metadata import FxCall, TorchMetadata

# Training the result of these ops is the same as training the elements that they select.
_REARRANGING_OPS = {
    *("view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("t", "numpy_t", "transpose", "permute", "slice", "select", "narrow", "cat", "stack"),
    *("split", "split_with_sizes", "chunk", "unbind", "getitem"),
    *("clone", "contiguous", "alias", "to", "_to_copy", "type_as", "dropout"),
}
_REPEATING_OPS = {"expand", "expand_as", "repeat", "embedding"}


class _Tensor(NamedTuple):
    """One tensor of the original model, as the file holds it."""

    name: str  # in the file, where it may stand for several
    origin: Origin
    uses: list[Use]


def restore_torch_state(
    network: Network, metadata: TorchMetadata, uses: Sequence[Use], choices: Choices
) -> None:
    restorer = _Restorer(network, metadata, uses, choices)
    tensors = restorer.split_tensors(uses)
    for tensor in tensors:
        restorer.restore_tensor(tensor)
    for step in list(network.steps):
        if call := metadata.calls.get(step):
            restorer.restore_bias(step, call)
    restore_gradient_stops(network, metadata)
    for path in find_removed_scalars(metadata, {p for each in tensors for p in each.origin.paths}):
        if choices.get_kind(path) != "buffer":
            choices.add_question(path, REMOVED_PARAMETER)


class _Restorer:
    def __init__(
        self, network: Network, metadata: TorchMetadata, uses: Sequence[Use], choices: Choices
    ) -> None:
        self._network, self._metadata, self._choices = network, metadata, choices
        self._store = TensorStore(network, uses)
        self._finder = OriginFinder(metadata, self._store.arrays, uses)
        self._restored = defaultdict[frozenset[str], list[str]](list)  # parameters, by origin
        self._last_steps = {call.name: step for step, call in metadata.calls.items()}
        self._merged = find_merged_layers(network, metadata)
        self._biases: dict[str, str] = {}  # the restored ones' names, by path

    def split_tensors(self, uses: Sequence[Use]) -> list[_Tensor]:
        """In the order in which they get to keep their names."""
        calls, layer_tensors = self._metadata.calls, defaultdict(list)
        for use in uses:
            layer_tensors[calls.get(use.step)].append(use.name)
        tensors: dict[Any, _Tensor] = {}
        for use in uses:
            origin = Origin(frozenset()) if use.is_setting else self._finder.find_origin(use)
            key: tuple[Any, ...] = use.name, origin.paths, use.is_setting
            if origin.is_fused:
                key += (use.position,)
            elif origin.ops and origin.paths and values.is_uniform(self._store.arrays[use.name]):
                # Equal slices of one parameter differ only in the layers that read them.
                key += (use.position, *layer_tensors[calls.get(use.step)])
            if (is_tied := self._choices.is_tied(use.name)) is not None and origin.paths:
                key = (use.name, self._get_kind(origin)) if is_tied else (use,)
            tensors.setdefault(key, _Tensor(use.name, origin, [])).uses.append(use)
        return sorted(
            tensors.values(),
            key=lambda t: (not t.origin.paths, not self._is_named_after(t), bool(t.origin.ops)),
        )

    def restore_tensor(self, tensor: _Tensor) -> None:
        name, origin, uses = tensor
        array, kind = self._store.arrays[name], self._get_kind(origin)
        is_statistic = uses[0].step.op == "BatchNormalization" and uses[0].position > 2
        if len(origin.paths) == 1 and not origin.ops and name in self._metadata.kinds:
            (name,) = origin.paths
        elif kind == "buffer" and not is_statistic:
            kind = "constant"
        # A constant that was merged into a parameter does not follow the choice for that name.
        is_merged_constant = not origin.paths and self._finder.get_own_paths(name)
        if not (uses[0].is_setting or is_statistic or is_merged_constant):
            is_scalar = array.ndim == 0 and kind != "parameter"
            if chosen := self._choices.get_kind(name, is_scalar=is_scalar):
                self._store.add_tensor(name, array, chosen, uses)
                return
        if kind == "parameter":
            self._restore_parameter(name, array, origin, uses)
        else:
            self._store.add_tensor(name, array, kind, uses)

    def restore_bias(self, step: Step, call: FxCall) -> None:
        """The exporter removes a bias that is all zeros, as most are before training."""
        family, operands = get_family(call), call.get_operands(0 if call.op == "addmm" else 2)
        path = self._metadata.paths.get("".join(operands), "")
        weight = self._network.array(step.input(1))
        if (
            family not in ("linear", "addmm", "conv", "batch_norm")
            or step.op not in ("Gemm", "MatMul", "Conv", "ConvTranspose")
            or self._last_steps[call.name] is not step
            or self._metadata.kinds.get(path) != "parameter"
            or step.input(2)
            or weight is None
        ):
            return
        if step.op == "ConvTranspose":
            size = weight.shape[1] * step.attributes.get("group", 1)
        else:
            size = weight.shape[0 if step.op == "Conv" or step.attributes.get("transB") else -1]
        if path not in self._biases:
            kind = self._choices.get_kind(path) or "parameter"
            self._biases[path] = self._store.add_tensor(path, np.zeros(size, np.float32), kind, ())
        step.inputs[2:] = [self._biases[path]]
        step.op = "Linear" if step.op == "MatMul" else step.op

    def _get_kind(self, origin: Origin) -> str:
        kinds = {self._metadata.kinds[path] for path in origin.paths}
        if origin.is_fused:
            return "parameter"
        return next((kind for kind in ("parameter", "buffer") if kind in kinds), "constant")

    def _is_named_after(self, tensor: _Tensor) -> bool:
        own = self._finder.get_own_paths(tensor.name)
        return tensor.origin.is_fused or own == tensor.origin.paths

    def _restore_parameter(
        self, name: str, array: NDArray[Any], origin: Origin, uses: list[Use]
    ) -> None:
        store = self._store
        if values.is_sinusoidal(array):  # the file does not record requires_grad
            kind = self._choices.decide_kind(name, PARAMETER_OR_BUFFER)
            store.add_tensor(name, array, kind, uses)
            return
        if not self._merged.isdisjoint(origin.paths) and not self._choices.is_tied(name):
            self._choices.add_question(name, MERGED_LAYERS)
        may_be_tied = not origin.is_fused and self._choices.is_tied(uses[0].name) is not False
        earlier = self._restored[origin.paths] if may_be_tied else []
        if origin.ops and values.is_uniform(array):
            earlier = []
        distinct = _remove_repeats(array, origin.ops)
        for other in earlier if distinct is not None else ():
            original = self._network.initializers[other]
            if self._tie_view(other, original, array, uses):
                return
            if _overlaps(original, array):
                distinct = None
        if distinct is None:
            store.add_tensor(name, array, self._choices.decide_kind(name, FOLDED_PARAMETER), uses)
            return
        name = store.add_tensor(name, distinct, "parameter", uses)
        if distinct.shape != array.shape:
            store.add_view(name, "Expand", [name, self._add_shape(name, array)], uses)
        earlier.append(name)
        if not origin.is_fused:
            self._network.owners[name] = min(origin.paths).rpartition(".")[0]

    def _tie_view(
        self, name: str, original: NDArray[Any], array: NDArray[Any], uses: list[Use]
    ) -> bool:
        if np.array_equal(original, array):
            redirect_uses(uses, name)
        elif np.array_equal(original.T, array):
            self._store.add_view(name, "Transpose", [name], uses)
        elif np.array_equal(original.ravel(), array.ravel()):
            self._store.add_view(name, "Reshape", [name, self._add_shape(name, array)], uses)
        else:
            return False
        return True

    def _add_shape(self, name: str, array: NDArray[Any]) -> str:
        shape = np.array(array.shape, np.int64)
        return self._store.add_tensor(f"{name}/shape", shape, "constant", ())


def _remove_repeats(array: NDArray[Any], ops: Sequence[str]) -> NDArray[Any] | None:
    """The elements of a parameter that `ops` broadcast to `array`. None if they did more."""
    # The other ops before a lookup computed its indices.
    ops = ops[-1:] if ops[-1:] == ("embedding",) else ops
    if not _REARRANGING_OPS.union(_REPEATING_OPS).issuperset(ops):
        return None
    if _REPEATING_OPS.isdisjoint(ops):
        return array
    if values.is_uniform(array):  # a token that is repeated for each row of the batch
        is_token = array.size == array.shape[0] * array.shape[-1] and array.ndim > 1
        return array[:1] if is_token else None
    for axis in range(array.ndim):
        if (array == (first := array.take([0], axis))).all():
            array = first
    rows = array.reshape(-1, array.shape[-1])
    is_tiled = "repeat" in ops and np.unique(array).size * 2 <= array.size
    return array if len(np.unique(rows, axis=0)) == len(rows) and not is_tiled else None


def _overlaps(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """Whether two parts of one parameter have a run of elements in common, in either layout."""

    def get_pairs(array: NDArray[Any]) -> NDArray[Any]:
        flat = np.ascontiguousarray(array, np.float32).ravel()
        pairs = np.stack([flat[:-1], flat[1:]], 1)
        return pairs[pairs[:, 0] != pairs[:, 1]].view(np.int64)

    smaller, larger = sorted((first, second), key=np.size)
    known = get_pairs(larger)
    return any(
        np.isin(pairs, known).sum() > len(pairs) / 16
        for pairs in map(get_pairs, (smaller, smaller.T))
    )
