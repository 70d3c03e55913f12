"""Small models of each family, imported on one size and trained on others."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import trainrt as rt
from oracle import normal
from torch_import import check_import, check_outputs, check_steps


def kinds(trainer, inputs):
    return {(op.name, op.kind) for op in trainer.explain(inputs).ops}


def test_perceptron(rng, threads, kernels):
    module = nn.Sequential(
        nn.Linear(5, 7), nn.BatchNorm1d(7), nn.PReLU(7), nn.ReLU(inplace=True), nn.Linear(7, 3)
    )
    check_import(module, *[(normal(rng, n, 5),) for n in (1, 9, 6)], kernels=kernels)


class Tagger(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.embed = nn.Embedding(11, 4, padding_idx=0)
        self.rnn = kind(4, 6, batch_first=True, **options)
        self.head = nn.Linear(6 * (1 + self.rnn.bidirectional), 3)

    def forward(self, tokens):
        out, state = self.rnn(self.embed(tokens))
        out, state = self.rnn(self.embed(tokens), hx=state)
        return self.head(out[:, -1]), state


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.RNN, {"nonlinearity": "relu"}),
        (nn.GRU, {"bias": False}),
        (nn.LSTM, {"num_layers": 2, "bidirectional": True}),
    ],
)
def test_recurrent_layers_arrive_whole(kind, options, rng):
    inputs = [(rng.integers(0, 11, shape),) for shape in [(2, 3), (5, 9), (1, 1)]]
    trainer = check_import(Tagger(kind, **options), *inputs)
    assert {k for name, k in kinds(trainer, inputs[1]) if name == "rnn"} >= {kind.__name__.lower()}


def test_a_subclass_of_a_recurrent_layer_keeps_its_own_forward(rng):
    class Doubled(nn.LSTM):
        def forward(self, x, hx=None):
            return super().forward(2 * x, hx)

    inputs = [(rng.integers(0, 11, (n, 3)),) for n in (2, 5)]
    trainer = check_import(Tagger(Doubled, num_layers=2, bidirectional=True), *inputs)
    assert ("rnn", "lstm") in kinds(trainer, inputs[1])


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.MaxPool2d(2))
        self.conv = nn.Conv2d(4, 4, 3, padding="same", groups=2, padding_mode="reflect")
        self.norm = nn.GroupNorm(2, 4)
        self.relu = nn.ReLU(inplace=True)
        self.up = nn.ConvTranspose2d(4, 2, 2, 2)
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        x = self.stem(x)
        out = self.norm(self.conv(x))
        out += x
        self.relu(out)
        pooled = F.adaptive_avg_pool2d(out, 1).view(x.size(0), -1)
        return self.head(pooled), F.interpolate(self.up(out), scale_factor=2.0, mode="bilinear")


def test_convolutional_network(rng, kernels):
    shapes = [(1, 1, 12, 12), (3, 1, 17, 10), (2, 1, 8, 8)]
    check_import(Residual(), *[(normal(rng, *shape),) for shape in shapes], kernels=kernels)


def test_transformer_with_masks(rng):
    class Translator(nn.Module):
        def __init__(self):
            super().__init__()
            self.core = nn.Transformer(8, 2, 1, 1, 16, dropout=0.0, batch_first=True)

        def forward(self, source, target, padding):
            causal = torch.ones(target.shape[1], target.shape[1], dtype=torch.bool).triu(1)
            return self.core(source, target, tgt_mask=causal, src_key_padding_mask=padding)

    def inputs(rows, length, targets):
        padding = np.arange(length) > rng.integers(0, length, (rows, 1))
        return normal(rng, rows, length, 8), normal(rng, rows, targets, 8), padding

    trainer = check_import(Translator(), inputs(2, 4, 4), inputs(3, 7, 5), inputs(1, 2, 3))
    assert ("core.decoder.layers.0.multihead_attn", "attention") in kinds(trainer, inputs(3, 7, 5))


def tokens(rng, rows, length):
    mask = np.arange(length) <= rng.integers(0, length, (rows, 1))
    return {"input_ids": rng.integers(0, 20, (rows, length)), "attention_mask": mask.astype(int)}


def tiny(kind, **settings):
    model = getattr(transformers, kind)
    config = model.config_class(
        vocab_size=20, num_hidden_layers=1, num_attention_heads=2, **settings
    )
    for name in config.to_dict():
        if name.endswith(("dropout", "dropout_prob", "pdrop")):
            setattr(config, name, 0.0)
    return model(config)


SMALL = {"hidden_size": 8, "intermediate_size": 16}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("BertModel", SMALL),
        ("DistilBertForSequenceClassification", {"dim": 8, "hidden_dim": 16}),
        ("GPT2LMHeadModel", {"n_embd": 8}),
        ("LlamaForCausalLM", {**SMALL, "num_key_value_heads": 1}),
    ],
)
def test_hugging_face_text_models(kind, settings, rng):
    inputs = [tokens(rng, *shape) for shape in [(2, 4), (3, 7), (1, 5)]]
    trainer = check_import(tiny(kind, **settings), *inputs)
    assert "scaled_dot_product_attention" in {k for _, k in kinds(trainer, inputs[1])}


def test_hugging_face_resnet(rng):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 16], depths=[1, 1])
    inputs = [(normal(rng, *shape),) for shape in [(1, 3, 32, 32), (3, 3, 24, 40)]]
    check_import(transformers.ResNetForImageClassification(config), *inputs)


def test_lora_trains_merges_and_goes_back(rng):
    module = tiny("GPT2LMHeadModel", n_embd=8).eval()
    batch = tokens(rng, 3, 5)
    model = rt.from_torch(module, batch)
    assert rt.add_lora(model, "*.c_attn", rank=2) == ["transformer.h.0.attn.c_attn"]
    before = model(**batch).logits
    trainer = rt.Trainer(
        model, lambda out, _: out.logits[..., 0].mean(), rt.optim.Adam(model.parameters(), lr=0.1)
    )
    for _ in range(3):
        trainer.step(batch)
    adapted = model(**batch).logits
    assert adapted[..., 0].mean() < before[..., 0].mean()
    with pytest.raises(ValueError, match="call merge_lora first"):
        rt.copy_to_torch(model, module)
    rt.merge_lora(model)
    np.testing.assert_allclose(model(**batch).logits, adapted, atol=1e-6)
    rt.copy_to_torch(model, module)
    check_outputs(model, module, batch)


def test_the_models_own_loss_trains(rng):
    module = tiny("BertForSequenceClassification", **SMALL, num_labels=3)
    first, second = ({**tokens(rng, n, 5), "labels": rng.integers(0, 3, n)} for n in (2, 4))
    model = rt.from_torch(module, first)
    check_steps(model, module, [(second, None)] * 2, loss=lambda out, _: out.loss)
