"""Modules that hold other modules."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from trainrt.nn.module import Module


class _ModuleSequence(Module):
    def __len__(self) -> int:
        return len(self._items())

    def __iter__(self) -> Iterator[Module]:
        return (module for _, module in self._items())

    def __getitem__(self, index: Any) -> Any:
        items = self._items()[index]
        return self._sliced(items) if isinstance(index, slice) else items[1]

    def __setitem__(self, index: int, module: Module) -> None:
        self.add_module(self._items()[index][0], module)

    def __delitem__(self, index: int | slice) -> None:
        modules = list(self)
        del modules[index]
        self._renumber(modules)

    def __iadd__(self, modules: Iterable[Module]) -> Self:
        return self.extend(modules)

    def __add__(self, other: Iterable[Module]) -> Module:
        return self._sliced([(str(i), module) for i, module in enumerate([*self, *other])])

    def pop(self, key: int | slice) -> Any:
        removed = self[key]
        del self[key]
        return removed

    def append(self, module: Module) -> Self:
        return self.extend([module])

    def extend(self, modules: Iterable[Module]) -> Self:
        position = len(self)
        for module in list(modules):
            while str(position) in vars(self):
                position += 1
            self.add_module(str(position), module)
        return self

    def insert(self, index: int, module: Module) -> Self:
        modules = list(self)
        modules.insert(index, module)
        ModuleList([module])  # refuses anything else, before this one has changed
        self._renumber(modules)
        return self

    def _items(self) -> list[tuple[str, Any]]:
        # None keeps its place, or later modules would answer to the wrong index.
        return [
            (name, item)
            for name, item in vars(self).items()
            if isinstance(item, Module) or (item is None and name.isdecimal())
        ]

    def _sliced(self, items: list[tuple[str, Module]]) -> Module:
        raise NotImplementedError

    def _renumber(self, modules: list[Module]) -> None:
        for name, _ in self._items():
            delattr(self, name)
        self.extend(modules)


class Sequential(_ModuleSequence):
    """Applies its modules in order. They may be given by name, in one dict."""

    def __init__(self, *modules: Any) -> None:
        super().__init__()
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self.add_module(name, module)
        else:
            self.extend(modules)

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input

    def _sliced(self, items: list[tuple[str, Module]]) -> Module:
        return Sequential(dict(items))


class ModuleList(_ModuleSequence):
    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        self.extend(() if modules is None else modules)

    def _sliced(self, items: list[tuple[str, Module]]) -> Module:
        return ModuleList(module for _, module in items)


class ModuleDict(Module):
    def __init__(self, modules: Any = None) -> None:
        super().__init__()
        self.update(modules or {})

    def __getitem__(self, key: str) -> Module:
        return dict(self.items())[key]

    def __setitem__(self, key: str, module: Module) -> None:
        self.add_module(key, module)

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def __len__(self) -> int:
        return len(self.keys())

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def items(self) -> list[tuple[str, Module]]:
        return list(self._members(Module))

    def keys(self) -> list[str]:
        return [key for key, _ in self.items()]

    def values(self) -> list[Module]:
        return [module for _, module in self.items()]

    def pop(self, key: str) -> Module:
        module = self[key]
        delattr(self, key)
        return module

    def clear(self) -> None:
        for key in self.keys():
            delattr(self, key)

    def update(self, modules: Any) -> None:
        for key, module in dict(modules).items():
            self[key] = module
