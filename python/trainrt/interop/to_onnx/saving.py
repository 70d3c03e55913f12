"""Writes a model to disk, with its large tensors in a second file if one can't hold them."""

import secrets
from pathlib import Path

from onnx import ModelProto, TensorProto

from trainrt.interop.to_onnx.conversion import Contents
from trainrt.interop.to_onnx.destination import list_exported_data_files, remove_if_unreferenced
from trainrt.training.files import replacing

# Protobuf's limit is 2 GiB. The rest is room for the tensors' headers.
LARGEST_FILE = 2**31 - 2**24
# Shape inference reads small constants, and does not look for them in another file.
_LARGEST_INLINE_TENSOR = 1024
_PAGE = 4096  # lets a runtime map each tensor


def save(model: ModelProto, contents: Contents, path: Path) -> None:
    """Each data file has a name of its own, so that replacing the model switches both at once."""
    is_large = model.ByteSize() + sum(array.nbytes for _, array in contents) > LARGEST_FILE
    data_file = path.with_name(f"{path.name}.{secrets.token_hex(4)}.data")
    external = []
    for tensor, array in contents:
        if is_large and array.nbytes > _LARGEST_INLINE_TENSOR:
            external.append((tensor, array))
        else:
            tensor.raw_data = array.tobytes()
    earlier_files = list_exported_data_files(path)
    try:
        with replacing(path) as partial:
            if external:
                _save_external(external, data_file)
            partial.write_bytes(model.SerializeToString())
    except OSError as error:
        data_file.unlink(missing_ok=True)
        raise OSError(f"cannot write '{path}': {error.strerror or error}") from error
    for file in earlier_files:
        remove_if_unreferenced(file)


def _save_external(contents: Contents, path: Path) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        for tensor, array in contents:
            file.write(bytes(-file.tell() % _PAGE))
            place = {"location": path.name, "offset": file.tell(), "length": array.nbytes}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            tensor.data_location = TensorProto.EXTERNAL
            file.write(array.ravel().data)
