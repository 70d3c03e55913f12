"""Scenarios for the parts of a transformer. Each prepares a job, which the caller times."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from suite.library import Library
from suite.transformers import Encoder

Job = Callable[[], object]

rng = np.random.default_rng(0)
normal = partial(rng.standard_normal, dtype=np.float32)


def attention(lib: Library, shape: tuple[int, ...], **options: Any) -> Job:
    """Forward and the three gradients, on [batch, heads, length, width]."""
    q, k, v, dy = normal((4, *shape))
    return lib.gradient_job(partial(lib.F.scaled_dot_product_attention, **options), (q, k, v), dy)


def encoder_step(lib: Library, batch: int, length: int) -> Job:
    """The encoder workload at another shape."""
    step = lib.stepper(Encoder(128, 4, 512, 2).build(lib.nn))
    return partial(step, normal((batch, length, 128)), rng.integers(10, size=batch))


def encoder_prediction(lib: Library, length: int) -> Job:
    model, x = Encoder(128, 4, 512, 2).build(lib.nn).eval(), lib.array(normal((1, length, 128)))

    def predict() -> object:
        with lib.inference_mode():
            return model(x)

    return predict


def embedding_step(lib: Library, rule: str) -> Job:
    """1,024 look-ups in a table of 200,000 × 64."""
    nn = lib.nn
    model = nn.Sequential(nn.Embedding(200_000, 64), nn.Flatten(), nn.Linear(16 * 64, 10))
    step = lib.stepper(model, rule)
    return partial(step, rng.integers(200_000, size=(64, 16)), rng.integers(10, size=64))


JOBS: dict[str, Callable[[Library], Job]] = {
    "attention-64": partial(attention, shape=(16, 4, 64, 32)),
    "attention-dropout-197": partial(attention, shape=(4, 6, 197, 64), dropout_p=0.1),
    "attention-2048": partial(attention, shape=(1, 4, 2048, 64)),
    "attention-causal-2048": partial(attention, shape=(1, 4, 2048, 64), is_causal=True),
    "encoder-1x64": partial(encoder_step, batch=1, length=64),
    "encoder-7x93": partial(encoder_step, batch=7, length=93),
    "encoder-1x2048": partial(encoder_step, batch=1, length=2048),
    "encoder-predict-64": partial(encoder_prediction, length=64),
    **{f"embedding-{rule.lower()}": partial(embedding_step, rule=rule) for rule in ("SGD", "Adam")},
}
