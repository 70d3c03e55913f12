"""Training steps in PyTorch, eager or compiled."""

import numpy as np
import torch
from torch import nn, optim
from torch.nn import functional as F

from suite.allocator import keep_freed_memory
from suite.models import Model
from suite.workloads import LEARNING_RATE


class Runner:
    def __init__(
        self,
        model: Model,
        weights: dict[str, np.ndarray],
        threads: int,
        *,
        compiled: bool = False,
        single_thread: bool = False,
        channels_last: bool = False,
    ) -> None:
        # Before any worker thread starts, so that they all inherit the flag.
        torch.set_flush_denormal(True)
        torch.set_num_threads(1 if single_thread else threads)
        keep_freed_memory()

        module = model.build(nn)
        module.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
        self.channels_last = channels_last
        if channels_last:
            module.to(memory_format=torch.channels_last)
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        # Compiling the optimizer too is no faster than the fused one.
        rule = getattr(optim, getattr(model, "optimizer", "Adam"))
        self.optimizer = rule(trained, lr=LEARNING_RATE, fused=True)
        self.loss = lambda x, y: F.cross_entropy(module(x), y)
        self.compiled = compiled
        if compiled:
            self.loss = torch.compile(self.loss, dynamic=False, options={"cpp_wrapper": True})

    def convert(self, array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        is_image = self.channels_last and tensor.ndim == 4
        return tensor.contiguous(memory_format=torch.channels_last) if is_image else tensor

    def step(self, x: torch.Tensor, y: torch.Tensor) -> float:
        self.optimizer.zero_grad(set_to_none=True)
        loss = self.loss(x, y)
        loss.backward()
        self.optimizer.step()
        return loss.item()

    def caveat(self) -> str:
        if not self.compiled:
            return ""
        counters = torch._dynamo.utils.counters
        if any(
            "RNN" in reason for reason in [*counters["graph_break"], *counters["unimplemented"]]
        ):
            return "recurrent layers not captured: they run eagerly"
        return ""
