"""Makes each call of a standard layer one node of the exported graph.

Left to itself, torch.export would take attention apart and unroll a recurrent layer to the
example's length.
"""

import functools
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree as pytree

from trainrt.interop.unsupported import UnsupportedModelError

_USE_LENGTHS = "Port the model by changing its imports, and call rnn(x, lengths=lengths)."
_calls: list[LayerCall] = []  # of the export that is running
_library = torch.library.Library("trainrt", "FRAGMENT")
_library.define("layer(int call, Tensor[] tensors) -> Tensor[]")
LAYER_OP = torch.fx.node.has_side_effect(torch.ops.trainrt.layer.default)


class LayerCall:
    def __init__(self, path: str, layer: torch.nn.Module, args: Any, kwargs: Any) -> None:
        self.path, self.layer = path, layer
        self._leaves, self._structure = pytree.tree_flatten((args, kwargs))
        self.result: Any = None  # as the layer returns it

    def operands(self) -> list[Any]:
        return [leaf for leaf in self._leaves if torch.is_tensor(leaf)]

    def arguments(self, operands: Any) -> Any:
        """The positional and keyword arguments, with these in place of the tensors."""
        return _with_tensors(self._leaves, self._structure, operands)

    def result_with(self, tensors: Any) -> Any:
        leaves, structure = pytree.tree_flatten(self.result)
        return _with_tensors(leaves, structure, tensors)


@contextmanager
def opaque_layers(layers: Mapping[str, torch.nn.Module]) -> Iterator[list[LayerCall]]:
    calls: list[LayerCall] = []
    with ExitStack() as stack:
        stack.enter_context(mock.patch(f"{__name__}._calls", calls))
        for path, layer in layers.items():
            vars(layer)["forward"] = functools.partial(_record, path, layer)
            stack.callback(vars(layer).pop, "forward")
        yield calls


def _with_tensors(leaves: list[Any], structure: Any, tensors: Any) -> Any:
    remaining = iter(tensors)
    return pytree.tree_unflatten(
        [next(remaining) if torch.is_tensor(leaf) else leaf for leaf in leaves], structure
    )


def _record(path: str, layer: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(item, PackedSequence) for item in (*args, *kwargs.values())):
        raise UnsupportedModelError("from_torch", [("a packed sequence", path)], _USE_LENGTHS)
    call = LayerCall(path, layer, args, kwargs)
    _calls.append(call)
    return call.result_with(LAYER_OP(len(_calls) - 1, call.operands()))


@torch.library.register_fake("trainrt::layer", lib=_library)  # type: ignore[untyped-decorator]
def _result_shapes(index: int, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    call = _calls[index]
    args, kwargs = call.arguments(tensors)
    if isinstance(call.layer, torch.nn.RNNBase):
        call.result = _recurrent_result(call.layer, *args, **kwargs)
    elif isinstance(call.layer, torch.nn.modules.batchnorm._BatchNorm):
        call.result = tensors[0]  # its own forward would refuse an example of one row
    else:
        call.result = type(call.layer).forward(call.layer, *args, **kwargs)
    return [x.new_empty(x.shape) for x in pytree.tree_leaves(call.result) if torch.is_tensor(x)]


def _recurrent_result(layer: torch.nn.RNNBase, input: torch.Tensor, hx: Any = None) -> Any:
    directions = 1 + layer.bidirectional
    batch = [input.shape[0 if layer.batch_first else 1]] if input.ndim == 3 else []
    state = input.new_empty(layer.num_layers * directions, *batch, layer.hidden_size)
    output = input.new_empty(*input.shape[:-1], directions * layer.hidden_size)
    return output, (state, state) if layer.mode == "LSTM" else state
