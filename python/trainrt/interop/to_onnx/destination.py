"""Keeps an export from replacing or deleting a file that holds other weights."""

import mmap
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from trainrt.interop.from_onnx import OnnxModule
from trainrt.interop.from_onnx.tensors import list_data_files
from trainrt.nn import Module
from trainrt.training.files import require_writable

_IR_VERSION_TAG = b"\x08"  # the first byte of an ONNX file
_WEIGHT_FORMATS = {
    "a checkpoint or weights in safetensors format": rb'.{4}\0{4}\{\s*["}]',
    "a zip archive, such as a PyTorch checkpoint or an .npz file": rb"PK\x03\x04",
    "a NumPy array": rb"\x93NUMPY",
    "an HDF5 file": rb"\x89HDF",
    "a pickle, such as a PyTorch checkpoint": rb"\x80[\x02-\x05]",
}


def require_replaceable(path: Path, modules: Iterable[Module] = ()) -> Path:
    """The file that exporting to `path` would replace, unless that would destroy weights.

    Any of `modules` that was imported protects the external data of its own file.
    """
    destination = require_writable(path)
    if not destination.exists():
        return destination
    imported = [module.onnx_network for module in modules if isinstance(module, OnnxModule)]
    sources = {Path(file).resolve() for network in imported for file in network.data_files}
    if destination.resolve() in sources:
        content = "the external data of the imported model"
    elif destination.suffix != ".onnx" and (reader := _find_reader(destination)):
        content = f"the external data of {reader.name!r}"
    else:
        with destination.open("rb") as file:
            header = file.read(32)
        formats = _WEIGHT_FORMATS.items()
        content = next((name for name, magic in formats if re.match(magic, header, re.DOTALL)), "")
    if content:
        raise FileExistsError(f"cannot write '{path}', which is {content}; choose another path")
    return destination


def list_exported_data_files(path: Path) -> list[Path]:
    """The data files that an earlier export wrote for the model that is now at `path`."""
    pattern = re.compile(re.escape(path.name) + r"\.[0-9a-f]{8}\.data")
    files = [file for file in path.parent.iterdir() if pattern.fullmatch(file.name)]
    return [file for file in files if _reads_data_file(path, file)]


def remove_if_unreferenced(data_file: Path) -> None:
    """A copy of the replaced model in the same directory may still read it."""
    if not _find_reader(data_file):
        data_file.unlink(missing_ok=True)


def _find_reader(data_file: Path) -> Path | None:
    files = (file for file in data_file.parent.iterdir() if file != data_file)
    return next((file for file in files if _reads_data_file(file, data_file)), None)


def _reads_data_file(path: Path, data_file: Path) -> bool:
    """A file that may be a model but can't be read is assumed to."""
    try:
        if not path.is_file() or not 0 < path.stat().st_size <= onnx.checker.MAXIMUM_PROTOBUF:
            return False
        with path.open("rb") as file:
            if file.read(1) != _IR_VERSION_TAG:
                return False
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                if content.find(os.fsencode(data_file.name)) < 0:
                    return False
        with suppress(DecodeError):
            locations = list_data_files(onnx.load_model_from_string(path.read_bytes()), path)
            return data_file.resolve() in {Path(location).resolve() for location in locations}
    except OSError:
        return path.suffix == ".onnx" and path.exists()
    return False
