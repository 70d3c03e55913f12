"""The time of a step whose loss reads a number that changes at every step."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import trainrt as rt
from trainrt import nn, optim
from trainrt.nn import functional as F

STEPS = 200


class WeightedLoss:
    def __init__(self, weight: Any) -> None:
        self.weight = weight

    def __call__(self, output: rt.Tensor, y: Any) -> Any:
        target, weight = y if isinstance(y, tuple) else (y, self.weight)
        return F.mse_loss(output, target) + weight / STEPS * output.square().mean()


# The loss's first weight, and what changes it before a step. A result is passed as an argument.
WAYS: dict[str, tuple[Any, Callable[[WeightedLoss, int], Any]]] = {
    "constant": (0.5, lambda loss, step: None),
    "buffer": (nn.Buffer(0.5), lambda loss, step: loss.weight.__setitem__(..., step)),
    "attribute": (0.5, lambda loss, step: setattr(loss, "weight", step / 2)),
    "counter": (0, lambda loss, step: setattr(loss, "weight", step)),
    "argument": (None, lambda loss, step: step / 2),
}


def microseconds(model: nn.Module, x: Any) -> list[float]:
    """The ways take turns, so that the machine's drift falls on all alike."""
    losses = [WeightedLoss(weight) for weight, _ in WAYS.values()]
    optimizer = optim.Adam(model.parameters())
    trainers = [rt.Trainer(model, loss, optimizer) for loss in losses]
    times = np.zeros((STEPS, len(WAYS)))
    for step in range(STEPS):
        for way, (_, change) in enumerate(WAYS.values()):
            start = time.perf_counter()
            passed = change(losses[way], step)
            trainers[way].step(x, x if passed is None else (x, passed))
            times[step, way] = time.perf_counter() - start
    return list(np.median(times, axis=0) * 1e6)


def time_pytorch(model: torch.nn.Module, x: Any) -> float:
    """Microseconds for the same step in eager PyTorch, on the better of one thread or all."""
    optimizer, inputs = torch.optim.Adam(model.parameters(), fused=True), torch.from_numpy(x)
    medians = []
    for thread_count in 1, rt.get_num_threads():
        torch.set_num_threads(thread_count)
        times = []
        for step in range(STEPS):
            start = time.perf_counter()
            optimizer.zero_grad()
            output = model(inputs)
            penalty = step / 2 / STEPS * output.square().mean()
            loss = torch.nn.functional.mse_loss(output, inputs) + penalty
            loss.backward()
            optimizer.step()
            loss.item()
            times.append(time.perf_counter() - start)
        medians.append(np.median(times) * 1e6)
    return min(medians)


def build_models(layers: Any) -> dict[str, Any]:
    block = layers.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    return {
        "mlp": layers.Sequential(layers.Linear(64, 64), layers.ReLU(), layers.Linear(64, 64)),
        "transformer": layers.TransformerEncoder(block, 2),
    }


def main() -> None:
    x = np.random.default_rng(0).standard_normal((16, 16, 64), np.float32)
    peers = build_models(torch.nn)
    print(f"{'µs a step':12}" + "".join(f"{way:>10}" for way in [*WAYS, "PyTorch"]))
    for name, model in build_models(nn).items():
        times = [*microseconds(model, x), time_pytorch(peers[name], x)]
        print(f"{name:12}" + "".join(f"{t:10.1f}" for t in times))


if __name__ == "__main__":
    main()
