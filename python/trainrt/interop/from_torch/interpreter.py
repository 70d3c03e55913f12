"""Runs an imported program on traced tensors."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from trainrt.frontend import Tensor
from trainrt.frontend.grad_mode import no_grad
from trainrt.frontend.trace import active_trace
from trainrt.frontend.values import as_tensor
from trainrt.interop.from_torch.inputs import spelled
from trainrt.interop.from_torch.ops import FUNCTIONS
from trainrt.interop.from_torch.program import (
    LAYER,
    ByMode,
    Call,
    Constant,
    Program,
    Ref,
    State,
    Step,
    input_ref,
    place,
)
from trainrt.interop.module_tree import ModuleTree

_IMPORT_AGAIN = "call from_torch with an example of these sizes"


class Interpreter:
    def __init__(self, program: Program, root: ModuleTree, inputs: Sequence[Tensor]) -> None:
        self._program = program
        self._inputs = inputs
        self._modules = dict(root.named_modules(remove_duplicate=False))
        self._state = root.tensors()
        self._values: dict[Any, Any] = {input_ref(i).name: x for i, x in enumerate(inputs)}

    def unmet_conditions(self) -> list[str]:
        return [
            text
            for test, text, only_if in self._program.conditions
            if self._applies(only_if) and not self._evaluate(test)
        ]

    def run(self) -> Any:
        if unmet := self.unmet_conditions():
            raise ValueError(
                f"the imported model needs {' and '.join(unmet)}, but got {self._shapes()}; "
                f"{_IMPORT_AGAIN}"
            )
        for step in self._program.steps:
            if self._applies(step.only_if):
                self._values[step.name] = self._run_step(step)
        return self._evaluate(self._program.output)

    def _applies(self, only_if: tuple[str, bool] | None) -> bool:
        return only_if is None or self._modules[only_if[0]].training == only_if[1]

    def _run_step(self, step: Step) -> Any:
        scope = self._modules[step.scope]
        if step.only_if and scope.training != step.only_if[1]:
            mode = "train" if step.only_if[1] else "eval"
            raise RuntimeError(
                f"{place(step.scope)} was imported as part of what {place(step.only_if[0])} does "
                f"in {mode} mode, so it cannot have a mode of its own; give both the same mode"
            )
        with active_trace().inside(scope), no_grad() if step.no_grad else nullcontext():
            result = self._evaluate(step.call)
        if step.pieces is not None and len(result) != step.pieces:
            raise ValueError(
                f"the imported model needs {step.call.op} at {place(step.scope)} to give "
                f"{step.pieces} pieces, but it gives {len(result)} for {self._shapes()}; "
                f"{_IMPORT_AGAIN}"
            )
        return result

    def _evaluate(self, expression: Any) -> Any:
        match expression:
            case Ref(name):
                return self._values[name]
            case tuple():
                return tuple(map(self._evaluate, expression))
            case State(path):
                return _still_there(self._state, path)
            case Constant(index):
                if index not in self._values:
                    self._values[index] = as_tensor(self._program.constants[index])
                return self._values[index]
            case ByMode(path, train, otherwise):
                return self._evaluate(train if self._modules[path].training else otherwise)
            case Call(op, args, kwargs):
                values, options = self._evaluate(args), dict(self._evaluate(kwargs))
                if op == LAYER:
                    return _still_there(self._modules, values[0])(*values[1:], **options)
                return FUNCTIONS[op](*values, **options)
        return expression

    def _shapes(self) -> str:
        pairs = zip(self._program.signature.tensors, self._inputs, strict=True)
        return ", ".join(f"{spelled(given.path)} of shape {tuple(x.shape)}" for given, x in pairs)


def _still_there(members: dict[str, Any], path: str) -> Any:
    if path not in members:
        raise AttributeError(f"the imported forward uses '{path}', which is gone; put it back")
    return members[path]
