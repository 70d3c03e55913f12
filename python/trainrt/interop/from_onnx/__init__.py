"""Makes a trainable module of an ONNX model."""

import os

from trainrt.interop.from_onnx.module import OnnxModule
from trainrt.interop.from_onnx.patterns import mark_computed_statistics, recognise_patterns
from trainrt.interop.from_onnx.state import recover_state
from trainrt.interop.from_onnx.state.choices import AmbiguousWeightsError, Choices, Patterns
from trainrt.interop.from_onnx.support import find_unsupported
from trainrt.interop.unsupported import Unsupported

__all__ = ["AmbiguousWeightsError", "OnnxModule", "from_onnx"]


def from_onnx(
    path: str | os.PathLike[str],
    *,
    parameters: Patterns = (),
    buffers: Patterns = (),
    tied: Patterns = (),
    untied: Patterns = (),
) -> OnnxModule:
    """The model in an ONNX file, with its weights as parameters under their own names.

    It comes in eval mode, and so computes what the file does, unless it was exported for training.

    The other arguments are names or shell-style patterns of the file's tensors. `parameters` are
    trained and `buffers` are not. The layers that read a `tied` tensor share it, and those that
    read an `untied` one get a copy each. AmbiguousWeightsError lists the tensors that need one.
    """
    try:
        from trainrt.interop.from_onnx.reading import read_network
    except ModuleNotFoundError as error:
        message = "from_onnx needs the onnx package; install it with: pip install 'trainrt[onnx]'"
        raise ImportError(message) from error
    action = f"from_onnx('{path}')"
    choices = Choices(action, parameters=parameters, buffers=buffers, tied=tied, untied=untied)
    unsupported = Unsupported(action, "docs/onnx.md lists what can be imported.")
    network = read_network(path, unsupported)
    find_unsupported(network, unsupported)
    unsupported.raise_if_any()
    mark_computed_statistics(network)
    legacy_layout = recover_state(network, choices)
    recognise_patterns(network)
    return OnnxModule(network, legacy_layout)
