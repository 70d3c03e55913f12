"""Translates a checkpoint's document for modules whose `state_dict` keys changed since 0.1.0."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from trainrt.frontend.state import Parameter
from trainrt.nn.state_migration import StateSource, StateVersion, migrate_state
from trainrt.training.named_tensors import distinct, modules_of, tensors_of

if TYPE_CHECKING:
    from trainrt.training.state import Position
    from trainrt.training.trainer import Trainer

type _Sources = Mapping[str, Sequence[StateSource]]  # by current name, such as "model/0.weight"


def get_state_version(document: Mapping[str, Any]) -> StateVersion:
    """Every release after 0.1.0 writes the key "columns"."""
    return "current" if "columns" in document else "0.1.0"


def migrate_document(
    trainer: Trainer, document: dict[str, Any], position: Position | None
) -> list[Callable[[], None]]:
    """Modifies `document` and `position`. Returns the functions that complete a successful load."""
    version = get_state_version(document)
    document.setdefault("columns", {})
    sources: dict[str, list[StateSource]] = {}
    stored_names: set[str] = set()
    commits = []
    for section, module in modules_of(trainer).items():
        migration = migrate_state(module, document[section], version)
        document[section] = migration.arrays
        commits.append(migration.commit)
        stored_names.update(f"{section}/{key}" for key in migration.stored_keys)
        for key, items in migration.sources.items():
            sources[f"{section}/{key}"] = [s._replace(key=f"{section}/{s.key}") for s in items]
    if sources or stored_names:
        _migrate_optimizer(trainer, document, sources, stored_names)
        for _, state in position.callbacks if position else ():
            if state.get("best_weights"):  # of an EarlyStopping
                state["best_weights"] = _migrate_best_weights(trainer, state["best_weights"])
        for rank in document.get("ranks", ()):
            buffers = rank["buffers"]
            rank["buffers"] = {n: a for n, a in buffers.items() if n not in stored_names} | {
                name: source.convert(buffers[source.key])
                for name, items in sources.items()
                for source in items
                if source.key in buffers
            }
    return commits


def _migrate_best_weights(trainer: Trainer, weights: Mapping[str, Any]) -> dict[str, Any]:
    migrated = dict(weights)
    for section, module in modules_of(trainer).items():
        prefix = f"{section}/"
        stored = {n.removeprefix(prefix): migrated.pop(n) for n in weights if n.startswith(prefix)}
        migration = migrate_state(module, stored, "0.1.0")
        for key, array in (migration.arrays | migration.constants).items():
            migrated[prefix + key] = np.array(array)  # it may be a view of the model's storage
    return migrated


def _migrate_optimizer(
    trainer: Trainer, document: dict[str, Any], sources: _Sources, stored_names: set[str]
) -> None:
    """Renumbers the optimizer's state and the accumulated gradients."""
    saved, tensors = document["optimizer"], tensors_of(trainer)
    names = {tensor: name for name, tensor in distinct(tensors).items()}
    groups = [[names[p] for p in group["params"]] for group in trainer.optimizer.param_groups]
    if len(groups) != len(saved["param_groups"]):
        raise ValueError(
            f"its optimizer has {len(saved['param_groups'])} parameter groups, but this one has "
            f"{len(groups)}; build the optimizer as it was built then"
        )
    indices = {name: index for index, name in enumerate(n for group in groups for n in group)}
    saved_indices = {name: index for index, name in enumerate(saved["parameters"])}
    saved_sums, sums = document["accumulated"]["sums"], {}
    states: dict[int, dict[str, Any]] = {}
    copy_counts = Counter(source.key for items in sources.values() for source in items)
    used_names: set[str] = set()
    for group, saved_group in zip(groups, saved["param_groups"], strict=True):
        saved_members = set(saved_group["params"])
        for name in group:
            candidates = sources.get(name, [StateSource(name, np.asarray)])
            is_unchanged = [s.key for s in candidates] == [name] and copy_counts[name] <= 1
            if is_unchanged and saved_indices.get(name) not in saved_members:
                raise ValueError(
                    f"this optimizer holds '{name}' in a group where the saved one does not; pass "
                    "the same parameters in the same groups"
                )
            found = [(saved_indices[s.key], s) for s in candidates if s.key in saved_indices]
            used_names.update(source.key for _, source in found)
            for index, source in found:
                if state := saved["state"].get(index):
                    states.setdefault(indices[name], _convert_state(state, source))
            if gradients := [s.convert(saved_sums[i]) for i, s in found if i in saved_sums]:
                sums[indices[name]] = np.sum(gradients, axis=0)
    # A stored parameter that is now a buffer or a constant has no optimizer state.
    untrained_names = stored_names - {
        source.key
        for name, items in sources.items()
        if isinstance(tensors.get(name), Parameter)
        for source in items
    }
    if missing_names := sorted(saved_indices.keys() - used_names - untrained_names):
        raise ValueError(
            f"its optimizer holds '{missing_names[0]}', but this one does not; pass the same "
            "parameters in the same groups"
        )
    for group, saved_group in zip(groups, saved["param_groups"], strict=True):
        saved_group["params"] = [indices[name] for name in group]
    saved["parameters"], saved["state"] = list(indices), states
    document["accumulated"]["sums"] = sums


def _convert_state(state: Mapping[str, Any], source: StateSource) -> dict[str, Any]:
    return {key: value if key == "step" else source.convert(value) for key, value in state.items()}
