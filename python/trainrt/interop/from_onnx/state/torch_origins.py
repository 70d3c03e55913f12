"""Traces each use of a stored tensor back to the PyTorch state that it was exported from.

The name of a merged tensor identifies only one of its originals. The FX node of the op that reads
it still lists the right one among its arguments.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from trainrt.interop.from_onnx.network import Step
from trainrt.interop.from_onnx.state.uses import Use
from trainrt.interop.from_onnx.state.values import is_uniform
from trainrt.interop.from_onnx.torch_metadata import FxCall, TorchMetadata, get_op_name

# By FX op and ONNX op: the FX argument that each ONNX input comes from, or None for no argument.
_WEIGHT_AND_BIAS = {1: 1, 2: 2}
_ARGUMENT_POSITIONS: dict[tuple[str, str], Mapping[int, int | None]] = {
    ("linear", "MatMul"): {1: 1},
    ("linear", "Add"): {0: 2, 1: 2},
    ("linear", "Gemm"): _WEIGHT_AND_BIAS,
    ("addmm", "Gemm"): {0: 1, 1: 2, 2: 0},
    ("conv", "Conv"): _WEIGHT_AND_BIAS,
    ("conv", "ConvTranspose"): _WEIGHT_AND_BIAS,
    ("embedding", "Gather"): {0: 0},
    ("layer_norm", "LayerNormalization"): {1: 2, 2: 3},
    ("rms_norm", "RMSNormalization"): {1: 2},
    ("group_norm", "GroupNormalization"): {1: 2, 2: 3},
    ("group_norm", "InstanceNormalization"): {1: None, 2: None},
    ("group_norm", "Mul"): {1: 2},
    ("group_norm", "Add"): {1: 3},
    ("instance_norm", "InstanceNormalization"): _WEIGHT_AND_BIAS,
    ("batch_norm", "BatchNormalization"): {1: 1, 2: 2, 3: 3, 4: 4},
}
RECURRENT_OPS = ("RNN", "GRU", "LSTM")
_FAMILY = re.compile(r"conv|batch_norm|layer_norm|group_norm")
_CREATION_OP = re.compile(r"(new_)?(ones|zeros|full|eye|tri[lu]|arange|lift_fresh_copy|detach)")


class Origin(NamedTuple):
    paths: frozenset[str]  # of the parameters and buffers that the tensor was computed from
    ops: tuple[str, ...] = ()  # the model's ops that were folded into it, with the last one last
    is_fused: bool = False  # a layer's weight or bias, with a batch norm folded into it


def get_family(call: FxCall) -> str:
    """One name for the variants of an op, such as conv2d and convolution."""
    return match[0] if (match := _FAMILY.search(call.op)) else call.op


def are_operands_aligned(call: FxCall, step: Step) -> bool:
    """Whether each FX operand is the node's input at the same index."""
    is_reordered = call.op in ("addmm", "rsub") or step.op in RECURRENT_OPS
    return len(call.get_operands()) == len(step.inputs) and not is_reordered


class OriginFinder:
    def __init__(
        self, metadata: TorchMetadata, arrays: Mapping[str, NDArray[Any]], uses: Sequence[Use]
    ) -> None:
        self._metadata, self._arrays = metadata, arrays
        self._direct = {
            path for call in metadata.calls.values() for path in self._metadata.get_paths(call)
        }
        known = self._direct.union(*(self.get_own_paths(use.name) for use in uses))
        # By module: parameters that the file never mentions. Unless they were unused, they were
        # folded and then merged into an equal tensor.
        self._missing = defaultdict[str, set[str]](set)
        for path, kind in metadata.kinds.items():
            if kind == "parameter" and path not in known:
                self._missing[path.rpartition(".")[0]].add(path)

    def get_own_paths(self, name: str) -> frozenset[str]:
        """The state behind the one original whose name the tensor kept."""
        sources = self._metadata.folded_from.get(name, {name})
        return frozenset(source for source in sources if source in self._metadata.kinds)

    def find_origin(self, use: Use) -> Origin:
        own, call = self.get_own_paths(use.name), self._metadata.calls.get(use.step)
        if call is None:
            return Origin(own)
        family, operands = get_family(call), call.get_operands()
        positions = _ARGUMENT_POSITIONS.get((family, use.step.op), {})
        if use.position in positions:
            position = positions[use.position]
            chosen = [] if position is None else call.get_operands(position)
            return self._trace_operand(use, call, chosen[0]) if chosen else Origin(frozenset())
        if family == "batch_norm" and use.step.op in ("Conv", "ConvTranspose", "Gemm"):
            return Origin(self._metadata.get_paths(call), is_fused=True)
        paths = self._metadata.get_paths(call)
        if use.step.op in RECURRENT_OPS and use.position > 3:  # an initial state
            operands = call.get_operands(1)[use.position - 5 :]
            return self._trace_operand(use, call, operands[0]) if operands else Origin(own)
        is_translated_whole = use.step.op.lower() in call.op or call.op in ("cat", "mm", "bmm")
        if is_translated_whole and are_operands_aligned(call, use.step):
            return self._trace_operand(use, call, operands[use.position])
        if own and own <= paths:
            return Origin(own)
        history = {use.name, *self._metadata.folded_from.get(use.name, ())}
        if operand := next((name for name in operands if name in history), None):
            return self._trace_operand(use, call, operand)
        if not own or self._arrays[use.name].ndim == 0:  # a constant of the translation
            return Origin(frozenset())
        return Origin(paths) if paths else self._trace_operand(use, call, "alias")

    def _trace_operand(self, use: Use, call: FxCall, operand: str) -> Origin:
        metadata, own = self._metadata, self.get_own_paths(use.name)
        if operand in metadata.paths:
            return Origin(frozenset([metadata.paths[operand]]))
        last_op = get_op_name(operand)
        history = {use.name, *metadata.folded_from.get(use.name, ())} - own
        ops = (*sorted({get_op_name(name) for name in history} - {"val"}), last_op)
        if _CREATION_OP.match(last_op) and not (own and operand in history and "tri" in last_op):
            return Origin(frozenset())
        if operand in history or any(path.rpartition(".")[0] == call.module_path for path in own):
            return Origin(own, ops)
        # The tensor was merged with the operand, or an op between the two was a no-op.
        array = self._arrays[use.name]
        has_parameters = any(metadata.kinds[path] == "parameter" for path in own)
        missing = self._missing.get(call.module_path)
        if missing and (has_parameters or (array.ndim and is_uniform(array))):
            return Origin(frozenset(missing), ops if has_parameters else (last_op,))
        if is_uniform(array) and own <= self._direct:
            return Origin(frozenset())
        return Origin(own, ops)
