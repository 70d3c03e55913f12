"""The modules that stand for PyTorch modules with a forward of their own."""

from typing import Any

from trainrt.interop.from_torch.inputs import matched
from trainrt.interop.from_torch.interpreter import Interpreter
from trainrt.interop.from_torch.program import Program, place
from trainrt.interop.module_tree import ModuleTree
from trainrt.nn import Module


class Inlined(ModuleTree):
    """Holds a PyTorch module's state, children and mode. Its code is in the root's program."""

    def __init__(self, kind: str, paths: tuple[str, ...]) -> None:
        super().__init__()
        self._kind = kind
        self._paths = paths  # where the PyTorch model holds it

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(
            f"{place(self._paths[0])} ({self._kind}) runs only as part of the model that it was "
            "imported with; to call it alone, pass that PyTorch submodule to from_torch"
        )

    def __setitem__(self, key: int | str, module: Module) -> None:
        self.add_module(key if isinstance(key, str) else str(range(len(self))[key]), module)

    def child_names(self) -> tuple[str, ...]:
        return tuple(sorted(name for name, _ in self._members(Module)))

    def __repr__(self) -> str:
        return self._kind + super().__repr__().removeprefix(type(self).__name__)


class ImportedModule(Inlined):
    """What `from_torch` returns."""

    _programs: tuple[Program, ...]  # for different sizes of the same arguments

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._check_structure()
        inputs = matched(self._programs[0].signature, args, kwargs)
        choices = [Interpreter(program, self, inputs) for program in self._programs]
        return min(choices, key=lambda choice: len(choice.unmet_conditions())).run()

    def _check_structure(self) -> None:
        """A change that the program would not follow must not pass in silence."""
        modules = dict(self.named_modules(remove_duplicate=False))
        for path, children in self._programs[0].inlined.items():
            module = modules.get(path)
            if not isinstance(module, Inlined) or path not in module._paths:
                change = f"{place(path)} was replaced"
            elif (now := module.child_names()) != children:
                change = f"{place(path)} gained or lost {sorted({*now} ^ {*children})}"
            else:
                continue
            raise RuntimeError(
                f"{change} after the import, but its forward is part of the imported program; "
                "make the change in PyTorch and import again, or wrap the model in a module of "
                "your own. Layers such as Linear can be replaced"
            )
