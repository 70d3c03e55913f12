"""all-MiniLM-L6-v2, by the Sentence Transformers project, in Xenova's ONNX export."""

from collections import Counter

import numpy as np
import onnx
import pytest

import trainrt as rt
from onnx_models import assert_as_onnxruntime
from trainrt import nn, optim

pytestmark = pytest.mark.large


def sentences(rng, rows, length):
    mask = (np.arange(length) < rng.integers(2, length + 1, (rows, 1))).astype(np.int64)
    ids = rng.integers(1000, 20000, (rows, length)) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def trainer_for(model):
    return rt.Trainer(
        model,
        lambda hidden, y: nn.functional.cross_entropy(hidden[:, 0, :4], y),
        optim.AdamW(model.parameters(), lr=3e-4),
    )


def test_imports_trains_and_exports_again(rng, tmp_path):
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    model = rt.from_onnx(path)
    assert sum(p.numel() for p in model.parameters()) == 22_565_376
    for rows, length in (1, 5), (3, 17):
        assert_as_onnxruntime(model, path, **sentences(rng, rows, length))

    rt.freeze(model, ["embeddings", "encoder.layer.[0-3]"])
    x, y = sentences(rng, 8, 12), rng.integers(0, 4, 8)
    trainer = trainer_for(model)
    ops = trainer.explain(x, y).ops
    counts = Counter(op.kind for op in ops)
    kinds = "scaled_dot_product_attention", "layer_norm", "gelu", "linear"
    assert [counts[kind] for kind in kinds] == [6, 13, 6, 36]
    assert {op.config for op in ops if "layer.3" in op.name} == {"inference"}
    losses = [trainer.step(x, y) for _ in range(12)]
    assert losses[-1] < losses[0] / 2

    rt.to_onnx(model, x, trained := tmp_path / "trained.onnx")
    onnx.checker.check_model(trained)
    assert_as_onnxruntime(model, trained, **sentences(rng, 2, 9))
    again = rt.from_onnx(trained)
    recognised = Counter(op.kind for op in trainer_for(again).explain(x, y).ops)
    assert [recognised[kind] for kind in kinds] == [6, 13, 6, 36]
    assert again.state_dict().keys() == model.state_dict().keys()
    assert (again.input_names, again.output_names) == (model.input_names, model.output_names)
    np.testing.assert_allclose(again(**x), model(**x), atol=1e-5)
