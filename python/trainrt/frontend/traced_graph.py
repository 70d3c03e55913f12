"""A graph whose gradient mode is shared with PyTorch's while user code runs."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from trainrt.frontend.torch_objects import get_torch
from trainrt.graph import Graph


class TracedGraph(Graph):
    """New nodes are detached under `torch.no_grad` and its relatives, as under `rt.no_grad`."""

    follows_torch = False
    _shares_mode = False  # False if user code imports torch only after the trace has started
    _detached = False

    @property
    def detached(self) -> bool:
        if not self.follows_torch or (torch := get_torch()) is None:
            return self._detached
        if torch.is_inference_mode_enabled() or not torch.is_grad_enabled():
            return True
        return self._detached and not self._shares_mode

    @detached.setter
    def detached(self, detached: bool) -> None:
        self._detached = detached
        if self.follows_torch and self._shares_mode:
            get_torch().set_grad_enabled(not detached)

    @contextmanager
    def follow_torch_grad_mode(self) -> Iterator[None]:
        """Gradients start enabled, so that a cached program never depends on the caller's mode."""
        torch = get_torch()
        with torch.inference_mode(False) if torch else nullcontext():  # enables gradients too
            self.follows_torch, self._shares_mode = True, torch is not None
            try:
                yield
            finally:
                self.follows_torch = False
