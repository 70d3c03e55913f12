"""The steps of an import, in order."""

import copy
import traceback
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _pytree as pytree

from trainrt.interop.from_torch.capture import capture
from trainrt.interop.from_torch.inputs import bind, spelled
from trainrt.interop.from_torch.interpreter import Interpreter
from trainrt.interop.from_torch.layers import Tree
from trainrt.interop.from_torch.modes import merge_conditions, merge_modes
from trainrt.interop.from_torch.module import ImportedModule, Inlined
from trainrt.interop.from_torch.outputs import PLAIN
from trainrt.interop.from_torch.program import Input, Program, Signature
from trainrt.interop.from_torch.translate import Translator, dtype_name
from trainrt.interop.signatures import get_signature
from trainrt.interop.unsupported import Unsupported, UnsupportedModelError
from trainrt.nn import Module

_ADVICE = "Rewrite those parts with the ops that docs/from-pytorch.md lists, and import again."


def import_module(module: torch.nn.Module, example_inputs: Any) -> Module:
    if any(isinstance(child, torch.jit.ScriptModule) for child in module.modules()):
        raise TypeError("from_torch: cannot import TorchScript; pass the module before scripting")
    example = _Example(module, example_inputs)
    unsupported = Unsupported("from_torch", _ADVICE)
    tree = Tree(module, unsupported)
    root = tree.root
    if not isinstance(root, ImportedModule):  # a standard layer on its own
        unsupported.raise_if_any()
        return root

    root._programs = (_program(module, tree, example, unsupported),)
    # Much code has a branch for a batch of one row, and training meets both sides of it.
    other = example.with_other_batch_size()
    if Interpreter(root._programs[0], root, other.tensors).unmet_conditions():
        # If that side cannot be imported, the condition stands, and says so when it is broken.
        with suppress(RuntimeError):
            root._programs += (_program(module, tree, other, Unsupported("from_torch")),)
    return root


def _program(
    module: torch.nn.Module, tree: Tree, example: _Example, unsupported: Unsupported
) -> Program:
    inlined = {
        path: child.child_names()
        for path, child in tree.root.named_modules(remove_duplicate=False)
        if isinstance(child, Inlined)
    }
    translator = Translator(example.signature.tensors, set(inlined), unsupported)
    forwards = []
    for training in True, False:
        try:
            captured = capture(
                module, tree.layers, example.tensors, example.arguments, training, unsupported
            )
        except GuardOnDataDependentSymNode as error:
            unsupported.add("Python code that depends on a tensor's data", _users_line(error))
        except UnsupportedModelError as error:
            unsupported.problems += error.problems
            unsupported.advice = error.advice
        except Exception as error:
            unsupported.raise_if_any()  # the likelier cause
            mode, reason = "train" if training else "eval", str(error).strip().partition("\n")[0]
            raise RuntimeError(
                f"from_torch: torch.export failed in {mode} mode at {_users_line(error)}: "
                f"{type(error).__name__}: {reason}. Check that the module runs on the example"
            ) from error
        else:
            forwards.append(translator.forward(captured))
    unsupported.raise_if_any()

    steps, output = merge_modes(*forwards)
    conditions, constants = merge_conditions(*forwards), tuple(translator.constants)
    return Program(example.signature, conditions, constants, steps, output, inlined)


class _Example:
    def __init__(self, module: torch.nn.Module, inputs: Any) -> None:
        if isinstance(inputs, torch.Tensor | np.ndarray):
            inputs = (inputs,)
        if not isinstance(inputs, tuple | Mapping):
            raise TypeError(
                "from_torch: expected a tuple of arguments or a dict of keyword arguments as "
                f"example_inputs, got {type(inputs).__name__}"
            )
        floats = (p.dtype for p in module.parameters() if p.is_floating_point())
        self._float = next(floats, torch.float32)
        given = ((), inputs) if isinstance(inputs, Mapping) else (inputs, {})
        self._arguments = self._normalised(given)

        formal = get_signature(module.forward)
        try:
            formal.bind(*given[0], **given[1])
        except TypeError as error:
            raise TypeError(f"from_torch: the example does not fit forward: {error}") from None
        parameters = formal.parameters.values()
        positional = tuple(p.name for p in parameters if p.kind < p.VAR_POSITIONAL)
        defaults = {p.name: p.default for p in parameters if isinstance(p.default, PLAIN)}
        leaves = bind(positional, defaults, *self._arguments)
        for path, leaf in leaves.items():
            if not isinstance(leaf, (torch.Tensor, *PLAIN)):
                raise TypeError(
                    f"from_torch: expected tensors, numbers, strings or None in the example, but "
                    f"{spelled(path)} is a {type(leaf).__name__}"
                )
        tensors = {path: leaf for path, leaf in leaves.items() if torch.is_tensor(leaf)}
        self.tensors = list(tensors.values())
        self.signature = Signature(
            positional,
            defaults,
            tuple(Input(path, dtype_name(x.dtype), x.ndim) for path, x in tensors.items()),
            {path: leaf for path, leaf in leaves.items() if path not in tensors},
        )

    def arguments(self, tensors: list[torch.Tensor]) -> Any:
        standing_in = dict(zip(map(id, self.tensors), tensors, strict=True))
        return pytree.tree_map_only(torch.Tensor, lambda x: standing_in[id(x)], self._arguments)

    def with_other_batch_size(self) -> _Example:
        """Two rows in place of one, or one in place of several."""
        rows = next((x.shape[:1] for x in self.tensors if x.ndim), ())
        other = copy.copy(self)
        other.tensors = [
            torch.cat([x[:1]] * (2 if rows == (1,) else 1)) if x.shape[:1] == rows != () else x
            for x in self.tensors
        ]
        other._arguments = self.arguments(other.tensors)
        return other

    def _normalised(self, item: Any) -> Any:
        """Each tensor gets storage of its own, or export would take two arguments for one."""
        if isinstance(item, np.ndarray):
            item = torch.from_numpy(item.copy())
            return item.to(self._float) if item.is_floating_point() else item
        if torch.is_tensor(item):
            return item.detach().clone(memory_format=torch.contiguous_format)
        if isinstance(item, Mapping):
            return {key: self._normalised(child) for key, child in item.items()}
        if isinstance(item, tuple | list):
            return getattr(item, "_make", type(item))(map(self._normalised, item))
        return item.item() if isinstance(item, np.generic) else item


def _users_line(error: Exception) -> str:
    libraries = [Path(torch.__file__).parent, Path(__file__).parent]
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not any(map(Path(frame.filename).is_relative_to, libraries)):
            return f"{Path(frame.filename).name}:{frame.lineno} in {frame.name}"
    return "the top level"
