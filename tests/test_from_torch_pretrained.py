"""Pretrained models from Hugging Face give PyTorch's outputs and losses."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import trainrt as rt
from oracle import TORCH, TRAINRT, assert_close, normal, to_torch
from torch_import import check_outputs, torch_losses, twins_of

pytestmark = pytest.mark.large

SENTENCES = [
    "The kettle boiled.",
    "Nobody expected the river to freeze so early in the year.",
    "Add two eggs, then stir until the batter is smooth.",
    "Trains were late again.",
]


def load(kind, name, **settings):
    config = transformers.AutoConfig.from_pretrained(name, **settings)
    for key in config.to_dict():
        if key.endswith(("dropout", "dropout_prob", "pdrop")):
            setattr(config, key, 0.0)
    return getattr(transformers, kind).from_pretrained(name, config=config)


def encode(name, sentences):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return dict(tokenizer(sentences, padding=True, return_tensors="np"))


def check_five_steps(model, module, x, y, loss, lr, *, smooth=True):
    trainer = rt.Trainer(
        model, lambda out, y: loss(TRAINRT, out, y), rt.optim.SGD(model.parameters(), lr=lr)
    )
    losses = np.array([trainer.step(x, y) for _ in range(5)])
    expected = [
        torch_losses(twin, to_torch(((x, y),) * 5, twin.dtype), lambda o, y: loss(TORCH, o, y), lr)
        for twin in twins_of(module)
    ]
    if smooth:
        assert_close(losses, *expected, "losses")
    # Among millions of ReLU inputs, rounding takes a few across zero, in PyTorch's float32 too.
    # Each moves the gradient by a jump, so one run's error does not predict another's.
    np.testing.assert_allclose(losses, expected[0], rtol=1e-3)
    assert abs(losses - expected[0]).max() < (losses[0] - losses[-1]) / 20


def classification(lib, output, labels):
    return lib.F.cross_entropy(output.logits, labels)


@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilbert-base-uncased"]
)
def test_encoder(name):
    module = load("AutoModelForSequenceClassification", name, output_hidden_states=True)
    model, batch = rt.from_torch(module, encode(name, SENTENCES[:1])), encode(name, SENTENCES[1:])
    check_outputs(model, module, batch)
    check_five_steps(
        model.train(), module.train(), batch, np.array([0, 1, 1]), classification, lr=0.01
    )


class Adapted(torch.nn.Module):
    def __init__(self, base, ours):
        super().__init__()
        self.base, self.scale = base, ours.alpha / ours.rank
        self.a = torch.nn.Parameter(torch.tensor(ours.lora_A.numpy()))
        self.b = torch.nn.Parameter(torch.tensor(ours.lora_B.numpy()))

    def forward(self, x):
        return self.base(x) + self.scale * x @ self.a.T @ self.b.T


def test_distilgpt2_with_lora():
    def next_token(lib, output, y):
        return lib.F.cross_entropy(output.logits[:, :-1].flatten(0, 1), y[:, 1:].flatten())

    name = "distilbert/distilgpt2"
    module = load("AutoModelForCausalLM", name)
    model, batch = rt.from_torch(module, encode(name, SENTENCES[:1])), encode(name, SENTENCES[2:])
    assert model.lm_head.weight is model.transformer.wte.weight
    check_outputs(model, module, batch)

    module.requires_grad_(False)
    for path in rt.add_lora(model, ["*.c_attn", "lm_head"], rank=4, alpha=8):
        module.set_submodule(path, Adapted(module.get_submodule(path), model.get_submodule(path)))
    targets = np.where(batch["attention_mask"], batch["input_ids"], -100)
    check_five_steps(model.train(), module.train(), batch, targets, next_token, lr=1e-2)


@pytest.mark.parametrize(("training", "lr"), [(False, 1e-5), (True, 1e-7)], ids=["eval", "train"])
def test_resnet50(training, lr, rng):
    module = load("AutoModelForImageClassification", "microsoft/resnet-50")
    model = rt.from_torch(module, (torch.zeros(1, 3, 224, 224),))
    images = (normal(rng, 4, 3, 64, 64),)
    check_outputs(model, module, images)
    pair = model.train(training), module.train(training)
    check_five_steps(*pair, images, np.arange(4), classification, lr, smooth=False)


def test_the_example_learns_and_saves_for_transformers(tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "minilm_classifier.py"))
    arguments = ["--texts=400", "--layers=1", f"--save={tmp_path}"]
    accuracy, commonest = example["main"](arguments)
    assert accuracy > commonest + 0.2
    before, after = map(transformers.AutoModel.from_pretrained, [example["MODEL"], tmp_path])
    changed = [k for k, x in after.state_dict().items() if not x.equal(before.state_dict()[k])]
    assert {key[:16] for key in changed} == {"encoder.layer.5."}
