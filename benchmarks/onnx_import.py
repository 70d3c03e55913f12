"""Times a step of all-MiniLM-L6-v2 imported from ONNX, beside the same model in trainrt.nn.

Each runs in a process of its own, without PyTorch. They take turns, so that noise hits both.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download

import trainrt as rt
from suite.transformers import Bert
from trainrt import nn, optim

SHAPE = (16, 64)
SIZES = Bert(dropout=0.0, trained_layers=6)  # the exporter has removed dropout


class Imported(nn.Module):
    """With the head of the hand-written model."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self.bert = rt.from_onnx(path)
        self.pooler = nn.Linear(SIZES.width, SIZES.width)
        self.classifier = nn.Linear(SIZES.width, SIZES.classes)

    def forward(self, ids: Any) -> Any:
        hidden = self.bert(ids, ids != 0, rt.zeros_like(ids))
        return self.classifier(self.pooler(hidden[:, 0]).tanh())


def serve(path: str | None, whole: bool, pipe: Connection) -> None:
    model = (Imported(path) if path else SIZES.build(nn)).requires_grad_(True)
    if not whole:
        rt.freeze(model, ["*embeddings", "*encoder.layer.[0-3]"])
    rng = np.random.default_rng(0)
    ids, labels = SIZES.tokens(SHAPE, rng), rng.integers(0, SIZES.classes, SHAPE[0])
    optimizer = optim.AdamW(model.parameters(), lr=2e-5)
    trainer = rt.Trainer(model, nn.functional.cross_entropy, optimizer)
    while pipe.recv():
        start = time.perf_counter()
        trainer.step(ids, labels)
        pipe.send(time.perf_counter() - start)
    assert "torch" not in sys.modules
    pipe.send(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


def compare(path: str, whole: bool, steps: int) -> None:
    context, pipes = multiprocessing.get_context("spawn"), {}
    for name, source in ("imported", path), ("trainrt.nn", None):
        pipes[name], other_end = context.Pipe()
        context.Process(target=serve, args=(source, whole, other_end), daemon=True).start()
        other_end.close()
    seconds: dict[str, list[float]] = {name: [] for name in pipes}
    for _ in range(steps + 1):
        for name, pipe in pipes.items():
            pipe.send(True)
            seconds[name].append(pipe.recv())
    for name, pipe in pipes.items():
        pipe.send(False)
        first, *later = seconds[name]
        print(
            f"{'whole' if whole else 'last two layers':16}{name:12}"
            f"median {statistics.median(later) * 1e3:6.1f} ms  best {min(later) * 1e3:6.1f} ms  "
            f"first step {first:.2f} s  peak {pipe.recv():.0f} MiB"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=15)
    steps = parser.parse_args().steps
    file = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    for trains_all in True, False:
        compare(file, trains_all, steps)
