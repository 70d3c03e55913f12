"""Chooses by name which parts of a model train, and adds and merges low-rank adapters.

A pattern is a shell-style one (`*`, `?`, `[0-3]`) over the dotted names of `state_dict`. One that
matches a module matches everything inside it.
"""

import difflib
import fnmatch
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import accumulate

from trainrt.nn.module import Module
from trainrt.nn.modules.linear import Linear
from trainrt.nn.modules.lora import LoRALinear

Patterns = str | Sequence[str]


def freeze(model: Module, patterns: Patterns = "*") -> list[str]:
    """Stop training the parameters that match. Returns their names."""
    return _set_trainable("freeze", model, patterns, False)


def unfreeze(model: Module, patterns: Patterns = "*") -> list[str]:
    """Train the parameters that match. Returns their names."""
    return _set_trainable("unfreeze", model, patterns, True)


def add_lora(
    model: Module,
    patterns: Patterns,
    *,
    rank: int = 8,
    alpha: float | None = None,
    dropout: float = 0.0,
) -> list[str]:
    """Replace the Linear layers that match by LoRALinear ones, and freeze all but the adapters.

    Returns the layers' names. Make the optimizer afterwards, so that it holds the adapters.
    """
    # A subclass's forward may compute something else, which an adapter would lose.
    layers = {
        name: layer
        for name, layer in _submodules("add_lora", model)
        if isinstance(layer, Linear) and type(layer).forward is Linear.forward
    }
    names = _matching("add_lora", "Linear layer without an adapter", layers, patterns)
    chosen = dict.fromkeys(layers[name] for name in names)
    adapters = {layer: LoRALinear(layer, rank, alpha, dropout) for layer in chosen}
    earlier = {
        parameter
        for layer in model.modules()
        if isinstance(layer, LoRALinear)
        for parameter in (layer.lora_A, layer.lora_B)
    }
    for parameter in model.parameters():
        if parameter not in earlier:
            parameter.requires_grad = False
    return _replace(model, adapters)


def merge_lora(model: Module) -> list[str]:
    """Replace each LoRALinear by a Linear that has its adapter folded in. Returns their names."""
    adapted = {m: None for _, m in _submodules("merge_lora", model) if isinstance(m, LoRALinear)}
    if not adapted:
        raise ValueError("merge_lora: the model holds no LoRALinear layer; call add_lora first")
    return _replace(model, {layer: layer.merged() for layer in adapted})


def _set_trainable(what: str, model: Module, patterns: Patterns, trainable: bool) -> list[str]:
    _require_module(what, model)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    names = _matching(what, "parameter", parameters, patterns)
    for name in names:
        parameters[name].requires_grad = trainable
    return names


def _matching(what: str, noun: str, names: Collection[str], patterns: Patterns) -> list[str]:
    listed = list(patterns) if isinstance(patterns, list | tuple | set) else [patterns]
    paths = {name: list(accumulate(name.split("."), "{}.{}".format)) for name in names}
    if not listed:
        raise ValueError(f"{what}: expected at least one pattern, got none")
    matched: set[str] = set()
    for pattern in listed:
        if not isinstance(pattern, str):
            raise TypeError(
                f"{what}: expected a name pattern such as 'encoder.*', got {type(pattern).__name__}"
            )
        found = [name for name in names if fnmatch.filter(paths[name], pattern)]
        if not found:
            nearest = difflib.get_close_matches(pattern, names, cutoff=0)
            hint = f"the nearest names are {nearest}" if nearest else "the model has none"
            raise ValueError(
                f"{what}: the pattern '{pattern}' matches no {noun}; {hint}. A pattern starts at "
                "the model's root, so begin it with '*.' to match at any depth"
            )
        matched.update(found)
    return [name for name in names if name in matched]


def _submodules(what: str, model: Module) -> Iterator[tuple[str, Module]]:
    _require_module(what, model)
    return (pair for pair in model.named_modules(remove_duplicate=False) if pair[0])


def _replace(
    model: Module, replacements: Mapping[Linear, Module] | Mapping[LoRALinear, Module]
) -> list[str]:
    """A layer that the model holds under several names is replaced under all of them."""
    modules = dict(model.named_modules(remove_duplicate=False))
    new = {id(old): replacement for old, replacement in replacements.items()}
    names = [name for name, module in modules.items() if id(module) in new]
    for name in names:
        parent, _, attribute = name.rpartition(".")
        setattr(modules[parent], attribute, new[id(modules[name])])
    return names


def _require_module(what: str, model: Module) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"{what}: expected trainrt's nn.Module, got {type(model).__name__}")
