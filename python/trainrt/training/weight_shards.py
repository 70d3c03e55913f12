"""Reads a sharded safetensors checkpoint: an index that maps each tensor's name to a file."""

import json
from pathlib import Path, PurePath

from trainrt.training import tensor_files

_INDEX_SUFFIX = ".safetensors.index.json"


def find_weights_file(directory: Path) -> Path:
    """The directory's one index, or else its one safetensors file."""
    paths = sorted(directory.glob(f"*{_INDEX_SUFFIX}")) or sorted(directory.glob("*.safetensors"))
    # Hugging Face's loaders prefer this file to an index, so an index beside it is a stale one.
    if (single := directory / "model.safetensors").exists() and single not in paths:
        paths.append(single)
    if not paths:
        raise FileNotFoundError(
            f"load_weights: expected a *{_INDEX_SUFFIX} or *.safetensors file in '{directory}', "
            "got none; pass the path of the weights"
        )
    if len(paths) > 1:
        raise ValueError(
            f"load_weights: expected one shard index or safetensors file in '{directory}', got "
            f"{[path.name for path in paths]}; pass the path of the one to load"
        )
    return paths[0]


def is_index(path: Path) -> bool:
    """A safetensors file starts with its header's length, whose upper bytes are zero."""
    with path.open("rb") as file:
        start = file.read(8)
    return start.lstrip().startswith(b"{") and b"\0" not in start


def read_shards(index_path: Path) -> tensor_files.Tensors:
    """The tensors are views of the mapped files, as those of `tensor_files.read` are."""
    weight_map = _read_weight_map(index_path)
    shards = {name: _read_shard(index_path, name) for name in dict.fromkeys(weight_map.values())}
    for key, name in weight_map.items():
        if key not in shards[name]:
            raise ValueError(
                f"load_weights: '{index_path}' lists {key!r} in the shard {name!r}, which lacks "
                "it; use the index and the shards of one checkpoint"
            )
    for name, tensors in shards.items():
        if unlisted := sorted(tensors.keys() - weight_map.keys()):
            raise ValueError(
                f"load_weights: the shard {name!r} holds {unlisted[0]!r}, which '{index_path}' "
                "does not list; use the index and the shards of one checkpoint"
            )
    return {key: shards[name][key] for key, name in weight_map.items()}


def _read_weight_map(index_path: Path) -> dict[str, str]:
    try:
        weight_map = json.loads(index_path.read_bytes()).get("weight_map")
    except ValueError, RecursionError:
        weight_map = None
    if not isinstance(weight_map, dict) or not all(type(v) is str for v in weight_map.values()):
        raise ValueError(
            f"load_weights: expected '{index_path}' to be a safetensors file, or a JSON shard "
            "index whose 'weight_map' maps tensor names to file names; pass one of those"
        )
    return weight_map


def _read_shard(index_path: Path, name: str) -> tensor_files.Tensors:
    # Symbolic links are followed: Hugging Face's cache stores every shard as one.
    relative = PurePath(name)
    if relative.is_absolute() or ".." in relative.parts or "\0" in name:
        raise ValueError(
            f"load_weights: expected the shards of '{index_path}' to be inside its directory, got "
            f"{name!r}; correct the index's weight_map"
        )
    path = index_path.parent / relative
    if not path.is_file():
        raise FileNotFoundError(
            f"load_weights: '{index_path}' lists the shard {name!r}, which is not a file in its "
            "directory; download all the shards"
        )
    return tensor_files.read(path)[0]
