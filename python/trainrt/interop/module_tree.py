"""A tree of modules that holds an imported model's state under the names that it came with."""

from collections.abc import Iterator
from typing import Any

from trainrt.frontend.state import Buffer
from trainrt.nn import Module, ModuleList

# Ends the attribute of a member whose own name is taken, such as `train`, or a parameter `a`
# beside a submodule `a`. Listings and state_dict show the name without it.
_TAKEN = "\0"


class ModuleTree(Module):
    """Holds state by dotted name. Numbered children can be indexed, as in a ModuleList."""

    def place(self, path: str, member: Buffer | Module) -> None:
        """Put a parameter, buffer or module at `path`. Placing one at two paths ties them."""
        *parents, name = _split(path)
        holder = self
        for parent in parents:
            holder = holder._child(parent)
        holder._hold(name, member)

    def tensors(self) -> dict[str, Buffer]:
        """Every parameter and buffer as it is now, under each of its names."""
        return {
            **dict(self.named_buffers(remove_duplicate=False)),
            **dict(self.named_parameters(remove_duplicate=False)),
        }

    def __getitem__(self, key: int | slice | str) -> Any:
        if isinstance(key, str):
            return dict(self._members(Module))[key]
        chosen = self._numbered()[key]
        return ModuleList(chosen) if isinstance(chosen, list) else chosen

    def __iter__(self) -> Iterator[Module]:
        return iter(self._numbered())

    def __len__(self) -> int:
        return len(self._numbered())

    def __bool__(self) -> bool:
        return True

    def _numbered(self) -> list[Module]:
        children = {int(name): child for name, child in self._members(Module) if name.isdecimal()}
        return [children[number] for number in sorted(children)]

    def _child(self, name: str) -> ModuleTree:
        for key in name, name + _TAKEN:
            if isinstance(child := vars(self).get(key), ModuleTree):
                return child
        child = ModuleTree()
        child.training = self.training
        self._hold(name, child)
        return child

    def _hold(self, name: str, member: Buffer | Module) -> None:
        while name in vars(self) or hasattr(type(self), name):
            name += _TAKEN
        vars(self)[name] = member

    def _members[Member](self, kind: type[Member]) -> Iterator[tuple[str, Member]]:
        return ((name.rstrip(_TAKEN), member) for name, member in super()._members(kind))


def _split(path: str) -> list[str]:
    """A path with an empty part would not be spelled the same again, so it stays in one piece."""
    parts = path.split(".")
    return parts if all(parts) else [path]
