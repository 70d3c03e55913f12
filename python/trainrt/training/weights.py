"""Weights alone, as the plain safetensors files that PyTorch users exchange."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from trainrt.nn import Module
from trainrt.nn.module import IncompatibleKeys
from trainrt.nn.state_migration import StateVersion, migrate_state
from trainrt.optim.checks import one_of
from trainrt.training import checkpoint_format, tensor_files, weight_shards
from trainrt.training.checkpoint_migration import get_state_version
from trainrt.training.named_tensors import check_ties


def save_weights(model: Module, path: str | os.PathLike[str], *, dtype: Any = "float32") -> None:
    """Write the state dict, with floats as "float32", "float16" or "bfloat16".

    A tied weight is written under each of its names, as PyTorch's `load_state_dict` expects.
    """
    import ml_dtypes  # noqa: F401  # teaches NumPy bfloat16

    _require_module("save_weights", model)
    path, name = Path(path), getattr(dtype, "__name__", str(dtype))
    name = one_of("save_weights", "dtype", name, "float32", "float16", "bfloat16")
    _reject_checkpoint(path)
    tensors = {}
    for key, tensor in model.named_state().items():
        array = tensors[key] = tensor.storage.array
        if tensor.is_floating_point() and name != "float32":
            with np.errstate(over="ignore"):
                tensors[key] = array.astype(name)
            if (np.isinf(tensors[key]) & np.isfinite(array)).any():
                raise ValueError(f"save_weights: '{key}' overflows {name}; use a wider dtype")
    tensor_files.write(path, tensors, {"format": "pt"}, check=lambda: _reject_checkpoint(path))


def load_weights(
    model: Module, path: str | os.PathLike[str], *, strict: bool = True
) -> IncompatibleKeys:
    """Load a safetensors file with PyTorch's names, or the model out of a checkpoint.

    `path` may also be the index of a sharded checkpoint, or a directory that holds either. One
    name of a tied weight is enough. If a file is rejected, nothing changes.
    """
    _require_module("load_weights", model)
    stored, version = _read_arrays(Path(path))
    migration = migrate_state(model, stored, version or ("unknown" if strict else "partial"))
    arrays, own = migration.arrays, model.named_state()
    check_ties(own, arrays)
    found = {own[key]: array for key, array in arrays.items() if key in own}
    tied = {key: found[tensor] for key, tensor in own.items() if tensor in found}
    keys = model.load_state_dict(arrays | tied, strict)
    migration.commit()
    return keys


def _read_arrays(path: Path) -> tuple[tensor_files.Tensors, StateVersion | None]:
    """Only a checkpoint identifies the version of its keys."""
    if path.is_dir():
        path = weight_shards.find_weights_file(path)
    if weight_shards.is_index(path):
        return weight_shards.read_shards(path), None
    arrays, metadata = tensor_files.read(path)
    if metadata.get("format") == checkpoint_format.FORMAT:
        document = checkpoint_format.decode(path, arrays, metadata)
        return document["model"], get_state_version(document)
    return arrays, None


def _reject_checkpoint(path: Path) -> None:
    if checkpoint_format.saved_steps(path) is not None:
        raise FileExistsError(
            f"save_weights: '{path}' is a checkpoint, whose training state would be lost; choose "
            "another path"
        )


def _require_module(what: str, model: Any) -> None:
    if not isinstance(model, Module):
        kind = type(model)
        raise TypeError(
            f"{what}: expected trainrt's nn.Module, then a path, got "
            f"{kind.__module__}.{kind.__name__}"
        )
