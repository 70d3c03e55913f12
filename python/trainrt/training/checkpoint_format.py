"""A checkpoint as a file: a JSON document and its arrays, with a version and a checksum.

docs/checkpoints.md specifies it. Every later release must read what any earlier one wrote.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trainrt.runtime import get_num_threads
from trainrt.training import tensor_files
from trainrt.training.checksums import crc32_of
from trainrt.training.lineage import Lineage
from trainrt.training.tensor_files import Tensors

FORMAT = "trainrt-checkpoint"
VERSION = 1

_PLAIN = (str, int, bool, type(None))


def write(
    path: Path,
    document: Mapping[str, Any],
    lineage: Lineage | None = None,
    *,
    overwrite: bool = True,
) -> None:
    """It starts no thread, so it also works while the interpreter exits."""
    tensors: Tensors = {}
    text = tensor_files.to_json(_encode(document, "", tensors, {}))
    lineage, checksum = lineage or Lineage(), _checksum(text, tensors)
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "steps": str(document["steps"]),
        "document": text,
        "crc32": checksum,
        **lineage.to_metadata(),
    }

    def check() -> None:
        if not overwrite:
            require_replaceable(path, document["steps"], lineage, checksum)

    check()  # before the write too, which may take long
    tensor_files.write(path, tensors, metadata, check)


def require_encodable(document: Mapping[str, Any]) -> None:
    _encode(document, "", {}, {})


def require_replaceable(
    path: Path, steps: int, lineage: Lineage, checksum: str | None = None
) -> None:
    """Raises if a checkpoint with these properties would destroy data at `path`."""
    if not path.is_file() or not path.stat().st_size:
        return
    metadata = tensor_files.peek_metadata(path)
    saved = _parse_steps(metadata)
    if saved is None:
        raise FileExistsError(
            f"'{path}' exists and is not a trainrt checkpoint, so its contents would be lost; "
            "choose another path, or pass overwrite=True"
        )
    if saved > steps:
        problem = f"has trained further ({saved} steps, against {steps})"
    elif not saved or (saved, metadata.get("crc32")) == (steps, checksum):
        return  # it holds no training, or the same contents
    elif Lineage.from_metadata(metadata).run_id not in lineage.all_ids:
        problem = f"is the checkpoint of another run ({saved} steps)"
    else:
        return
    raise FileExistsError(
        f"'{path}' {problem}; continue from it with trainer.load(path) or Checkpoint(path, "
        "resume=True), choose another path, or pass overwrite=True"
    )


def read(path: Path) -> dict[str, Any]:
    """The document. Its arrays are views of the file."""
    return read_with_lineage(path)[0]


def read_with_lineage(path: Path) -> tuple[dict[str, Any], Lineage]:
    tensors, metadata = tensor_files.read(path)
    return decode(path, tensors, metadata), Lineage.from_metadata(metadata)


def saved_steps(path: Path) -> int | None:
    """How far the checkpoint at `path` has trained. None if there is no such thing there."""
    return _parse_steps(tensor_files.peek_metadata(path)) if path.is_file() else None


def _parse_steps(metadata: Any) -> int | None:
    try:
        return int(metadata["steps"]) if metadata["format"] == FORMAT else None
    except ValueError, KeyError, TypeError:
        return None


def decode(path: Path, tensors: Tensors, metadata: Mapping[str, str]) -> dict[str, Any]:
    if metadata.get("format") != FORMAT:
        raise ValueError(
            f"'{path}' holds tensors but is not a trainrt checkpoint; for weights alone, use "
            "rt.load_weights(model, path)"
        )
    version = metadata.get("version", "")
    if version.isdecimal() and int(version) > VERSION:
        raise ValueError(
            f"'{path}' has checkpoint format version {version}, newer than this trainrt's "
            f"{VERSION}; upgrade trainrt"
        )
    text = metadata.get("document", "")
    threads = get_num_threads()
    if version != str(VERSION) or metadata.get("crc32") != _checksum(text, tensors, threads):
        raise ValueError(f"'{path}' is damaged: it fails its checksum; use another copy")
    document: dict[str, Any] = json.loads(text, object_hook=lambda item: _decode(item, tensors))
    return document


def _encode(item: Any, path: str, tensors: Tensors, names: dict[int, str]) -> Any:
    """Arrays go into `tensors`, named by their first path in the document."""
    if isinstance(item, np.generic):
        item = item.item()
    if isinstance(item, _PLAIN):
        return item
    if isinstance(item, float):
        return item if math.isfinite(item) else {"$float": str(item)}
    if isinstance(item, np.ndarray) and tensor_files.can_hold(item.dtype.newbyteorder("=")):
        if id(item) not in names:
            while path in tensors:  # a key with a slash in it can spell another array's path
                path += "'"
            names[id(item)] = path
            tensors[path] = np.asarray(item, item.dtype.newbyteorder("="), order="C")
        return {"$tensor": names[id(item)]}

    def child(key: Any, value: Any) -> Any:
        if type(value) in _PLAIN:
            return value
        return _encode(value, f"{path}/{key}" if path else str(key), tensors, names)

    if isinstance(item, list | tuple):
        children = [child(*pair) for pair in enumerate(item)]
        return {"$tuple": children} if isinstance(item, tuple) else children
    if isinstance(item, dict | Mapping):
        if all(isinstance(key, str) and not key.startswith("$") for key in item):
            return {key: child(key, value) for key, value in item.items()}
        return {"$dict": [[child(key, key), child(key, value)] for key, value in item.items()]}
    raise TypeError(
        f"cannot save the {type(item).__name__} at '{path}'; a checkpoint holds only numbers, "
        "strings and arrays, in lists, tuples and dicts"
    )


def _decode(item: dict[str, Any], tensors: Tensors) -> Any:
    match item:
        case {"$tensor": name}:
            return tensors[name]
        case {"$float": text}:
            return float(text)
        case {"$tuple": children}:
            return tuple(children)
        case {"$dict": pairs}:
            return dict(pairs)
    return item


def _checksum(text: str, tensors: Tensors, threads: int = 1) -> str:
    pieces: list[Any] = [text.encode()]
    for name in sorted(tensors):
        pieces += [name.encode(), tensor_files.bytes_of(tensors[name])]
    return f"{crc32_of(pieces, threads):08x}"
