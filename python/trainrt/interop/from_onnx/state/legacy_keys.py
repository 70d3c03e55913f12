"""Maps the `state_dict` of release 0.1.0 to the recovered state.

Release 0.1.0 had one key for each initializer of the file. Both layouts describe the same node
inputs, so a key corresponds to the tensors that its consumers read after recovery.
"""

import zlib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainrt.interop.from_onnx.network import Network, Step
from trainrt.interop.from_onnx.state import values
from trainrt.interop.from_onnx.state.uses import Use
from trainrt.nn.state_migration import StateVersion


class LegacySource(NamedTuple):
    key: str
    initializer: str  # its name in the file, which the arguments of `from_onnx` match
    stored_shape: tuple[int, ...]
    shape: tuple[int, ...]  # of the recovered tensor
    op: str  # which computes the initializer from the recovered tensor

    def convert_array(self, array: NDArray[Any]) -> NDArray[Any]:
        if self.op == "Expand":
            return array[tuple(map(slice, self.shape))]
        return array.T if self.op == "Transpose" else array.reshape(self.shape)


class LegacyLayout(NamedTuple):
    sources: dict[str, list[LegacySource]]  # by the name of a parameter, buffer or constant
    known_keys: frozenset[str]  # that 0.1.0 may have stored
    required_keys: frozenset[str]  # that it always stored
    # For state that it may not have stored: the file's value if uniform, and otherwise its CRC-32.
    initial_values: dict[str, float | int]

    def matches(
        self,
        arrays: Mapping[str, Any],
        state: Mapping[str, NDArray[Any]],
        version: StateVersion,
    ) -> bool:
        """Whether `arrays` has this layout. `state` has the recovered parameters and buffers."""
        if version == "current" or (version == "partial" and not self.required_keys):
            return False
        current_keys = (self.sources.keys() | state.keys()) - self.known_keys
        if not self.required_keys <= arrays.keys() or not current_keys.isdisjoint(arrays):
            return False
        shapes = {key: tuple(np.shape(arrays[key])) for key in self.known_keys & arrays.keys()}
        return version == "0.1.0" or shapes != {name: a.shape for name, a in state.items()}

    def merge_sources(self, name: str, arrays: Mapping[str, NDArray[Any]]) -> NDArray[Any] | None:
        """The stored value of the tensor `name`, or None if `arrays` has none."""
        sources = [source for source in self.sources.get(name, ()) if source.key in arrays]
        for source in sources:
            _check_source(source, arrays[source.key])
        if not sources:
            return None
        merged, *copies = (source.convert_array(arrays[source.key]) for source in sources)
        diverged = [
            source
            for source, copy in zip(sources[1:], copies, strict=True)
            if not np.array_equal(merged, copy, equal_nan=True)
        ]
        if diverged:
            untied = sorted({source.initializer for source in diverged})
            raise ValueError(
                f"the stored tensors {[source.key for source in (sources[0], *diverged)]} differ, "
                f"but from_onnx ties them as '{name}' (release 0.1.0 trained them separately); "
                f"import the model with untied={untied} to load them"
            )
        return merged

    def get_initial_value(self, name: str, current: NDArray[Any]) -> NDArray[Any]:
        initial = self.initial_values[name]
        if isinstance(initial, float):
            return np.full(current.shape, initial, current.dtype)
        if _compute_checksum(current) != initial:
            raise ValueError(
                f"the stored state lacks '{name}', which was a constant in release 0.1.0 and has "
                "been modified in this model; load it into a model that from_onnx has just returned"
            )
        return current


class LegacyLayoutBuilder:
    """Records the file's initializers and nodes before `recover_state` modifies them."""

    def __init__(
        self, network: Network, uses: Sequence[Use], aliases: Mapping[tuple[Step, int], str]
    ) -> None:
        self._network, self._steps = network, set(network.steps)
        self._arrays = {n: a for n, a in network.initializers.items() if a.dtype.kind == "f"}
        self._keys: dict[Use, str] = {}
        for use in uses:
            if use.name in self._arrays:
                # Release 0.1.0 copied a vector for each Identity node that read it.
                is_copied = self._arrays[use.name].ndim == 1 and use.name not in network.kinds
                alias = aliases.get((use.step, use.position), use.name)
                self._keys[use] = alias if is_copied else use.name

    def build_layout(self) -> LegacyLayout:
        network = self._network
        views = {step.outputs[0]: step for step in network.steps if step not in self._steps}
        setting_keys = {key for use, key in self._keys.items() if use.is_setting}
        sources = defaultdict[str, list[LegacySource]](list)
        required_keys: set[str] = set()
        for use, key in self._keys.items():
            name, op = _resolve_views(use.step.inputs[use.position], views)
            stored, recovered = self._arrays[use.name], network.array(name)
            if use.is_setting or recovered is None:
                continue
            source = LegacySource(key, use.name, stored.shape, recovered.shape, op)
            if source not in sources[name]:
                sources[name].append(source)
            is_initial_state = name in network.constants and not stored.any()
            if stored.size > 1 and not (is_initial_state or values.is_additive_mask(stored)):
                required_keys.add(key)
        required_keys -= setting_keys
        for name, candidates in sources.items():
            candidates.sort(key=lambda source: (source.op != "Identity", source.key != name))
        return LegacyLayout(
            dict(sources),
            frozenset([*self._arrays, *self._keys.values()]),
            frozenset(required_keys),
            self._summarize_initial_values(sources, required_keys),
        )

    def _summarize_initial_values(
        self, sources: Mapping[str, list[LegacySource]], required_keys: Collection[str]
    ) -> dict[str, float | int]:
        return {
            name: float(array.max()) if values.is_uniform(array) else _compute_checksum(array)
            for name, array in self._network.initializers.items()
            if array.dtype.kind == "f" and array.size
            if not any(source.key in required_keys for source in sources.get(name, ()))
        }


def _resolve_views(name: str, views: Mapping[str, Step]) -> tuple[str, str]:
    """The tensor behind the nodes that recovery inserted, and the op that changes its layout."""
    op = "Identity"
    while step := views.get(name):
        name = step.inputs[0]
        op = step.op if step.op in ("Expand", "Reshape", "Transpose") else op
    return name, op


def _check_source(source: LegacySource, array: NDArray[Any]) -> None:
    if array.shape != source.stored_shape:
        raise ValueError(
            f"the stored tensor '{source.key}' has shape {array.shape}, but the ONNX file's has "
            f"{source.stored_shape}; import the file that it was trained from"
        )
    if source.op == "Expand":
        expanded = np.broadcast_to(source.convert_array(array), array.shape)
        if not np.array_equal(expanded, array, equal_nan=True):
            raise ValueError(
                f"the stored tensor '{source.key}' has rows that differ, but from_onnx ties them "
                f"as one parameter of shape {source.shape} (release 0.1.0 trained them "
                f"separately); import the model with parameters={[source.initializer]} to load it"
            )


def _compute_checksum(array: NDArray[Any]) -> int:
    return zlib.crc32(np.ascontiguousarray(array).data)
