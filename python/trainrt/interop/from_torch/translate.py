"""Turns an exported graph into steps, and reports what has no translation."""

import inspect
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.export.graph_signature import InputKind
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils import _pytree as pytree

from trainrt.frontend.arrays import as_array
from trainrt.interop.from_torch import ops
from trainrt.interop.from_torch.capture import PREFIX, Capture
from trainrt.interop.from_torch.conditions import size_conditions, squeeze_decisions
from trainrt.interop.from_torch.layers import tensor_problem
from trainrt.interop.from_torch.modes import Forward
from trainrt.interop.from_torch.opaque import LAYER_OP
from trainrt.interop.from_torch.outputs import PLAIN
from trainrt.interop.from_torch.program import (
    LAYER,
    Call,
    Constant,
    Input,
    Ref,
    State,
    Step,
    input_ref,
)
from trainrt.interop.from_torch.watching import CARRIED_STATE
from trainrt.interop.unsupported import Unsupported

_SIZES = (torch.SymInt, torch.SymFloat, torch.SymBool)
# They say where and how a tensor is stored. Its device and layout are checked on the result.
_STORAGE_ARGUMENTS = {
    *("device", "layout", "pin_memory", "memory_format", "non_blocking", "implicit"),
    *("cudnn_enable", "cudnn_enabled"),
}
_BITWISE = ("bitwise_", "__and__", "__or__", "__xor__", "__iand__", "__ior__", "__ixor__")
_EXPORT_CHECKS = ("_assert_tensor_metadata", "_assert_scalar", "sym_constrain_range")


def dtype_name(dtype: torch.dtype) -> str:
    return "float32" if dtype.is_floating_point else "bool" if dtype == torch.bool else "int64"


class Translator:
    """One serves both modes, which share their constants."""

    def __init__(
        self, inputs: Sequence[Input], inlined: set[str], unsupported: Unsupported
    ) -> None:
        self.constants: list[NDArray[Any]] = []
        self._constant_of: dict[Any, Constant] = {}
        self._inputs, self._inlined, self._unsupported = inputs, inlined, unsupported
        self._count = 0

    def forward(self, capture: Capture) -> Forward:
        self._capture = capture
        self._steps: list[Step] = []
        self._values: dict[Node, Any] = {}
        self._scope = ""
        exported, operands, traced = capture.exported, list[Any](), list[torch.Tensor]()
        placeholders = exported.graph.find_nodes(op="placeholder")
        for node, spec in zip(placeholders, exported.graph_signature.input_specs, strict=True):
            if spec.kind == InputKind.USER_INPUT:
                operands.append(input_ref(len(traced)))
                traced.append(node.meta["val"])
            elif spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
                operands.append(State(_unprefixed(spec.target)))
            else:
                if node.users and (path := _unprefixed(spec.target)) in capture.watcher.reassigned:
                    self._unsupported.add(CARRIED_STATE, path)
                operands.append(self._constant(exported.constants[spec.target], spec.target))
        results = self._graph(exported.graph_module, operands, no_grad=False)
        conditions = size_conditions(self._inputs, traced, capture.decisions)
        called = frozenset(capture.watcher.called)
        return Forward(self._steps, _filled(capture.output, results), conditions, called)

    def _graph(self, module: torch.fx.GraphModule, operands: Any, no_grad: bool) -> Any:
        self._values |= zip(module.graph.find_nodes(op="placeholder"), operands, strict=True)
        for node in module.graph.nodes:
            if node.op == "get_attr":
                self._values[node] = operator.attrgetter(node.target)(module)
            elif node.op == "call_function":
                stack = [_unprefixed(p) for p, _ in node.meta.get("nn_module_stack", {}).values()]
                self._scope = next((p for p in reversed(stack) if p in self._inlined), "")
                self._values[node] = self._node(node, no_grad)
        return self._argument(module.graph.output_node().args[0])

    def _node(self, node: Node, no_grad: bool) -> Any:
        target, result = node.target, node.meta.get("val")
        name = getattr(target, "overloadpacket", target).__name__
        if name.startswith(_EXPORT_CHECKS):
            return None
        if target is operator.getitem:
            source, index = self._argument(node.args)
            return source[index] if isinstance(source, tuple) else Call("getitem", (source, index))
        if name == "wrap_with_set_grad_enabled":
            enabled, body, *operands = node.args
            return self._graph(self._values[body], self._argument(operands), not enabled)
        if name == "wrap_with_autocast":  # everything is computed in float32 anyway
            body, *operands = node.args[4:]
            return self._graph(self._values[body], self._argument(operands), no_grad)
        if target is LAYER_OP:
            return self._layer(node, no_grad)
        if getattr(target, "namespace", None) == "aten" and name in ops.FUNCTIONS:
            call = self._aten(node, name)
        elif inspect.isroutine(target) and f"size.{name}" in ops.FUNCTIONS:
            call = Call(f"size.{name}", self._argument(node.args))
        else:
            self._report(f"{getattr(target, 'namespace', target.__module__)}.{name}")
            return Ref("unsupported")
        if isinstance(result, (*_SIZES, int, float)):
            return call  # not a step, since export moves arithmetic on sizes out of its module
        if name.startswith("squeeze"):
            self._capture.decisions.extend(squeeze_decisions(node))
        self._check_result(node, name)
        return self._step(call, no_grad, len(result) if name in ops.CUT_INTO_PIECES else None)

    def _check_result(self, node: Node, name: str) -> None:
        result = node.meta.get("val")
        if name.startswith(_BITWISE) and result.dtype != torch.bool:
            self._report(f"aten.{name} on integers")
        if name.startswith("adaptive_max_pool") and any(
            user.args[1] == 1 and user.users for user in node.users
        ):
            self._report(f"aten.{name} with its indices")
        if free_unbacked_symbols(result) and not any(
            free_unbacked_symbols(operand.meta.get("val")) for operand in node.all_input_nodes
        ):
            self._report(f"aten.{name} with a result whose shape depends on the data")
        for tensor in filter(torch.is_tensor, pytree.tree_leaves(result)):
            if problem := tensor_problem(tensor):
                self._report(problem)

    def _step(self, call: Call, no_grad: bool, pieces: int | None = None) -> Ref:
        self._count += 1
        self._steps.append(Step(str(self._count), call, self._scope, no_grad, pieces))
        return Ref(str(self._count))

    def _layer(self, node: Node, no_grad: bool) -> tuple[Any, ...]:
        index, operands = self._argument(node.args)
        recorded = self._capture.calls[index]
        args, kwargs = recorded.arguments(operands)
        options = tuple((name, self._argument(value)) for name, value in kwargs.items())
        whole = self._step(Call(LAYER, (recorded.path, *self._argument(args)), options), no_grad)
        parts = []
        for keys, leaf in pytree.tree_flatten_with_path(recorded.result)[0]:
            part: Any = whole
            for key in keys:
                part = Call("getitem", (part, key.idx))
            parts += [part] * torch.is_tensor(leaf)
        return tuple(parts)

    def _aten(self, node: Node, name: str) -> Call:
        """Required arguments go by position; optional ones by name, unless at their default."""
        args, kwargs = [], {}
        for position, formal in enumerate(node.target._schema.arguments):
            if formal.name in _STORAGE_ARGUMENTS:
                continue
            if position < len(node.args):
                value = node.args[position]
            else:
                value = node.kwargs.get(formal.name, formal.default_value)
            if not formal.has_default_value() and not formal.kwarg_only:
                args.append(self._argument(value))
            elif not formal.has_default_value() or value != formal.default_value:
                kwargs[formal.name] = self._argument(value)
        for problem in ops.refusals(name, args, kwargs):
            self._report(f"aten.{name} with {problem}")
        return Call(name, tuple(args), tuple(kwargs.items()))

    def _argument(self, value: Any) -> Any:
        if isinstance(value, Node):
            return self._values[value]
        if isinstance(value, list | tuple):
            return tuple(map(self._argument, value))
        if isinstance(value, torch.dtype):
            return dtype_name(value)
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, (*PLAIN, Ref, State, Constant, Call)):
            self._report(f"an argument of type {type(value).__name__}")
        return value

    def _constant(self, tensor: Any, name: str) -> Constant | None:
        is_tensor = torch.is_tensor(tensor)
        if problem := tensor_problem(tensor) if is_tensor else f"a {type(tensor).__name__}":
            self._unsupported.add(problem, _unprefixed(name))
            return None
        array = np.array(as_array(tensor, name))
        key = (array.shape, array.dtype, array.tobytes())
        if key not in self._constant_of:
            self._constant_of[key] = Constant(len(self.constants))
            self.constants.append(array)
        return self._constant_of[key]

    def _report(self, what: str) -> None:
        self._unsupported.add(what, self._scope)


def _unprefixed(path: str) -> str:
    return path.removeprefix(PREFIX).removeprefix(".")


def _filled(output: Any, results: Sequence[Any]) -> Any:
    match output:
        case Ref(position):
            return results[int(position)]
        case Call(op, args):
            return Call(op, _filled(args, results))
        case tuple():
            return tuple(_filled(item, results) for item in output)
    return output
