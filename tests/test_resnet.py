"""A pretrained ResNet-18 (Wightman et al., 2021) gives PyTorch's logits and losses."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

import trainrt as rt
from oracle import PRECISIONS, TORCH, TRAINRT, assert_close, normal, to_torch

pytestmark = pytest.mark.large


@pytest.fixture
def models(monkeypatch):
    """In trainrt, and in PyTorch with float64 and float32."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    from suite.convolutional import resnet18

    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    built = [resnet18(TRAINRT.nn, 1000), *(resnet18(TORCH.nn, 1000).to(t) for t in PRECISIONS)]
    for model in built:
        model.load_state_dict(weights)
        model.eval()
    return built


def test_logits(models, kernels, rng):
    ours, *twins = models
    x = normal(rng, 2, 3, 128, 112)
    expected = [twin(to_torch(x, dtype)) for twin, dtype in zip(twins, PRECISIONS, strict=True)]
    assert_close(rt.compile(ours, kernels=kernels)(x), *expected)


@pytest.mark.parametrize("trained", [("",), ("layer4", "fc")], ids=["whole", "top"])
def test_ten_steps(models, trained, rng):
    ours, _, twin = models
    for model in ours, twin:
        for name, layer in model.named_children():
            layer.requires_grad_(name.startswith(trained)).train(name.startswith(trained))
    batches = [(normal(rng, 4, 3, 64, 64), rng.integers(1000, size=4)) for _ in range(10)]
    untrained = np.array([TRAINRT.F.cross_entropy(ours(x), y) for x, y in batches])
    trainer = rt.Trainer(ours, TRAINRT.F.cross_entropy, rt.optim.SGD(ours.parameters(), lr=1e-4))
    optimizer, expected = TORCH.optim.SGD(twin.parameters(), lr=1e-4), []
    for x, y in to_torch(tuple(batches), PRECISIONS[1]):
        optimizer.zero_grad()
        loss = TORCH.F.cross_entropy(twin(x), y)
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    losses = [trainer.step(x, y) for x, y in batches]

    # Now and then rounding puts a ReLU's input on the other side of zero, in PyTorch as here, and
    # that step's gradient then differs by a percent or two. So the losses can agree only to within
    # a small part of what training does to them.
    assert losses[0] == pytest.approx(expected[0], rel=1e-5)
    effect = np.abs(untrained - expected).max()
    np.testing.assert_allclose(losses, expected, rtol=0, atol=0.03 * effect)


def test_the_example_learns_to_read_digits():
    example = Path(__file__).parents[1] / "examples" / "finetune_resnet.py"
    output = subprocess.check_output([sys.executable, example, "--epochs", "3"], text=True)
    assert "New: ['head.weight', 'head.bias']. Left out: ['fc.bias', 'fc.weight']." in output
    assert "fit runs the cached ops once" in output
    assert float(re.search(r"held-out images: ([\d.]+)%", output)[1]) > 95
