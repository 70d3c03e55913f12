"""Translates stored state for the submodules whose `state_dict` keys changed between releases."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, cast

from numpy.typing import NDArray

if TYPE_CHECKING:
    from trainrt.nn.module import Module

# With "unknown" and "partial", the keys decide. "partial" state may omit whole submodules.
type StateVersion = Literal["0.1.0", "current", "unknown", "partial"]


class StateSource(NamedTuple):
    """A stored tensor that corresponds to a current one."""

    key: str
    convert: Callable[[NDArray[Any]], NDArray[Any]]  # its value or optimizer state


@dataclass
class StateMigration:
    """A module takes part by defining `_migrate_state(migration, prefix, version)`."""

    arrays: dict[str, Any]  # by current key
    sources: dict[str, list[StateSource]] = field(default_factory=dict)  # by current key
    stored_keys: set[str] = field(default_factory=set)  # those that were translated
    constants: dict[str, Any] = field(default_factory=dict)  # stored values that are not state
    actions: list[Callable[[], None]] = field(default_factory=list)

    def commit(self) -> None:
        """Applies the stored values that are not in `arrays`. Call it after `arrays` has loaded."""
        for action in self.actions:
            action()


def migrate_state(root: Module, arrays: Mapping[str, Any], version: StateVersion) -> StateMigration:
    """Modifies neither `root` nor `arrays`."""
    modules: list[tuple[str, Any]] = [
        (path, module)
        for path, module in root.named_modules(remove_duplicate=False)
        if hasattr(type(module), "_migrate_state")
    ]
    # A copy would read every array of a lazy mapping, such as an .npz file.
    migration = StateMigration(dict(arrays) if modules else cast(dict[str, Any], arrays))
    for path, module in modules:
        module._migrate_state(migration, f"{path}." if path else "", version)
    return migration
