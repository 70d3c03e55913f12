"""Recovers the original model's parameters and buffers from the tensors that a file stores.

Exporters merge equal tensors, fold constant subgraphs and store constants like weights, so a stored
tensor is classified once for each node that reads it. `torch_export` does that from the metadata of
PyTorch's default exporter. For other files, `roles` and `sharing` infer it from the graph.
"""

from trainrt.interop.from_onnx.network import Network
from trainrt.interop.from_onnx.state.choices import Choices
from trainrt.interop.from_onnx.state.legacy_keys import LegacyLayout, LegacyLayoutBuilder
from trainrt.interop.from_onnx.state.roles import classify_uses, is_paddle_style
from trainrt.interop.from_onnx.state.sharing import assign_tensors, tie_copied_matrices
from trainrt.interop.from_onnx.state.torch_export import restore_torch_state
from trainrt.interop.from_onnx.state.torch_subgraphs import duplicate_weight_subgraphs
from trainrt.interop.from_onnx.state.uses import find_uses


def recover_state(network: Network, choices: Choices) -> LegacyLayout:
    """Afterwards each initializer is a parameter or a buffer, as `network.kinds` says."""
    aliases = network.bypass_identities()
    if network.torch_metadata:
        duplicate_weight_subgraphs(network, network.torch_metadata)
    uses = find_uses(network, {} if network.torch_metadata else aliases)
    layout_builder = LegacyLayoutBuilder(network, uses, aliases)
    if network.torch_metadata:
        restore_torch_state(network, network.torch_metadata, uses, choices)
        network.torch_metadata = None
    else:
        stated = set(network.kinds)
        kinds = classify_uses(network, uses, choices)
        assign_tensors(network, kinds, choices, is_paddle_style(network, uses))
        tie_copied_matrices(network, stated, choices)
    for name in network.initializers.keys() - network.kinds.keys():
        network.constants[name] = network.initializers.pop(name)
    network.drop_unused()
    choices.raise_if_undecided()
    return layout_builder.build_layout()
