"""PyTorch and trainrt behind one interface, for the scenarios."""

import contextlib
import importlib
import time
from collections.abc import Callable, Sequence
from typing import Any

from suite.allocator import keep_freed_memory

LEARNING_RATE = 1e-3


class Library:
    is_torch = False

    def __init__(self, package: str) -> None:
        start = time.perf_counter()
        self.rt: Any = importlib.import_module(package)
        self.import_seconds = time.perf_counter() - start
        self.nn, self.F = self.rt.nn, self.rt.nn.functional

    def array(self, array: Any) -> Any:
        return array

    def inference_mode(self) -> Any:
        return contextlib.nullcontext()

    def run_ragged(self, layer: Any, x: Any, lengths: Any) -> Any:
        return layer(x, lengths=lengths)

    def stepper(self, model: Any, rule: str = "Adam") -> Callable[[Any, Any], float]:
        optimizer = getattr(self.rt.optim, rule)(model.parameters(), lr=LEARNING_RATE)
        return self.rt.Trainer(model, self.F.cross_entropy, optimizer).step

    def gradient_job(self, function: Any, arrays: Sequence[Any], dy: Any) -> Callable[[], Any]:
        return lambda: self.rt.vjp(function, *arrays)[1](dy)


class Torch(Library):
    is_torch = True

    def __init__(self, package: str) -> None:
        super().__init__(package)
        self.rt.set_flush_denormal(True)
        keep_freed_memory()

    def array(self, array: Any) -> Any:
        return self.rt.from_numpy(array)

    def inference_mode(self) -> Any:
        return self.rt.inference_mode()

    def run_ragged(self, layer: Any, x: Any, lengths: Any) -> Any:
        pack = self.nn.utils.rnn.pack_padded_sequence
        return layer(pack(x, lengths, batch_first=True, enforce_sorted=False))

    def stepper(self, model: Any, rule: str = "Adam") -> Callable[[Any, Any], float]:
        optimizer = getattr(self.rt.optim, rule)(model.parameters(), lr=LEARNING_RATE, fused=True)

        def step(x: Any, y: Any) -> float:
            optimizer.zero_grad()
            output = model(*map(self.array, x if isinstance(x, tuple) else (x,)))
            loss = self.F.cross_entropy(output, self.array(y))
            loss.backward()
            optimizer.step()
            return loss.item()

        return step

    def gradient_job(self, function: Any, arrays: Sequence[Any], dy: Any) -> Callable[[], Any]:
        tensors, dy = [self.array(array).requires_grad_() for array in arrays], self.array(dy)
        return lambda: self.rt.autograd.grad(function(*tensors), tensors, dy)
