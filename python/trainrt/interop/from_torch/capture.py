"""Runs torch.export on a module in one mode, and leaves the module as it was."""

import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.fx.experimental._config

from trainrt.interop.from_torch.conditions import Decision, squeezed_sizes, watching_sizes
from trainrt.interop.from_torch.opaque import LayerCall, opaque_layers
from trainrt.interop.from_torch.outputs import flatten_output
from trainrt.interop.from_torch.watching import Watcher
from trainrt.interop.unsupported import Unsupported

PREFIX = "model"  # of every path in the exported program
_one_at_a_time = threading.Lock()  # an export changes settings of the whole process


class Capture(NamedTuple):
    exported: torch.export.ExportedProgram
    output: Any  # an expression, in which Ref(str(i)) is the graph's output i
    calls: list[LayerCall]
    decisions: list[Decision]
    watcher: Watcher


class _Flat(torch.nn.Module):  # type: ignore[misc]
    """Takes and returns flat tensors, so that export need not know the user's containers."""

    def __init__(self, model: torch.nn.Module, run: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.run = model, run

    def forward(self, tensors: list[torch.Tensor]) -> Any:
        return self.run(self.model, tensors)


def capture(
    module: torch.nn.Module,
    layers: Mapping[str, torch.nn.Module],
    tensors: list[torch.Tensor],
    arguments: Callable[[list[torch.Tensor]], Any],
    training: bool,
    unsupported: Unsupported,
) -> Capture:
    """`arguments` puts tensors in their places among the example's args and kwargs."""
    outputs = []

    def run(model: torch.nn.Module, tensors: list[torch.Tensor]) -> Any:
        args, kwargs = arguments(tensors)
        expression, leaves = flatten_output(model(*args, **kwargs), unsupported)
        outputs.append(expression)
        return leaves

    def export(free_ones: bool) -> Capture:
        watcher = Watcher(unsupported)
        free = [dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO) for x in tensors]
        with (
            _one_at_a_time,
            _in_mode(module, training),
            _export_settings(module),
            torch.fx.experimental._config.patch(backed_size_oblivious=free_ones),
            watcher.watching(module),
            opaque_layers(layers) as calls,
            watching_sizes() as decisions,
        ):
            exported = torch.export.export(
                _Flat(module, run), (tensors,), dynamic_shapes=(free,), strict=False
            )
        return Capture(exported, outputs[-1], calls, decisions, watcher)

    # An axis of length 1 can have other lengths later only if the export takes it for any length.
    # Code that relies on its being 1 then fails, or is traced with an axis too many.
    with suppress(Exception):
        captured = export(free_ones=True)
        if not _misses_a_squeeze(captured.exported):
            return captured
    return export(free_ones=False)


def _misses_a_squeeze(exported: torch.export.ExportedProgram) -> bool:
    return any(
        isinstance(size, torch.SymInt) and size.node.hint == 1
        for graph in exported.graph_module.modules()
        if isinstance(graph, torch.fx.GraphModule)
        for node in graph.graph.nodes
        if str(node.target).startswith("aten.squeeze")
        for size in squeezed_sizes(node)
    )


@contextmanager
def _in_mode(module: torch.nn.Module, training: bool) -> Iterator[None]:
    """Each flag is set directly: an overridden `train` could leave a mode unexplored."""
    with ExitStack() as stack:
        for child in module.modules():
            stack.callback(setattr, child, "training", child.training)
            child.training = training
        yield


@contextmanager
def _export_settings(module: torch.nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        fast_path = torch.backends.mha
        stack.callback(fast_path.set_fastpath_enabled, fast_path.get_fastpath_enabled())
        fast_path.set_fastpath_enabled(False)
        # It reads the mask's data, only to choose a kernel.
        stack.enter_context(
            mock.patch(
                "torch.nn.modules.transformer._detect_is_causal_mask",
                lambda mask, is_causal=None, size=None: bool(is_causal),
            )
        )
        for child in module.modules():
            # Hugging Face's decoders would also return a cache, which only generation reads.
            if getattr(config := vars(child).get("config"), "use_cache", False):
                stack.callback(setattr, config, "use_cache", True)
                config.use_cache = False
        yield
