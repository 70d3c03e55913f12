"""Freezing by name, and low-rank adapters."""

import numpy as np
import pytest

import trainrt as rt
from oracle import TRAINRT, check_training, normal
from trainrt import nn
from trainrt.nn import functional as F


@pytest.fixture
def model():
    layer = nn.TransformerEncoderLayer(8, 2, 12, 0.0, batch_first=True)
    return nn.Sequential(nn.TransformerEncoder(layer, 11), nn.Linear(8, 3))


def trainable(model):
    return [name for name, parameter in model.named_parameters() if parameter.requires_grad]


def test_patterns(model):
    assert rt.freeze(model) == list(model.state_dict())
    assert trainable(model) == []
    names = rt.unfreeze(model, ["0.layers.1", "*.[23].norm1.bias"])
    layer = [f"0.layers.1.{name}" for name in model[0].layers[1].state_dict()]
    assert names == trainable(model) == [*layer, "0.layers.2.norm1.bias", "0.layers.3.norm1.bias"]


def test_a_tied_parameter_answers_to_each_name():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    model[1].weight = model[0].weight
    rt.freeze(model, "1.weight")
    assert trainable(model) == ["1.bias"]


@pytest.mark.parametrize("function", [rt.freeze, rt.add_lora])
def test_a_pattern_that_matches_nothing_changes_nothing(model, function):
    names = trainable(model)
    with pytest.raises(ValueError, match=r"'linear1' matches no .*nearest names.*linear1"):
        function(model, ["1", "linear1"])
    with pytest.raises(TypeError, match="name pattern"):
        function(model, model[1])
    with pytest.raises(ValueError, match="at least one pattern"):
        function(model, [])
    assert trainable(model) == names == list(model.state_dict())


@pytest.mark.parametrize("options", [{"rank": 0}, {"alpha": np.nan}, {"dropout": 2}])
def test_bad_adapter_settings_change_nothing(model, options):
    names = trainable(model)
    with pytest.raises(ValueError, match=next(iter(options))):
        rt.add_lora(model, "*", **options)
    assert trainable(model) == names == list(model.state_dict())


def test_adapters_train_as_in_pytorch(rng, threads, kernels):
    def build(lib):
        model = lib.nn.Sequential(lib.nn.Linear(6, 9), lib.nn.Tanh(), lib.nn.Linear(9, 4, False))
        if lib is TRAINRT:
            rt.add_lora(model, "*", rank=2, alpha=6)
            return model

        class Adapted(lib.nn.Module):
            def __init__(self, base):
                super().__init__()
                self.weight, self.bias = base.weight, base.bias
                self.lora_A = lib.nn.Parameter(lib.rt.randn(2, base.in_features))
                self.lora_B = lib.nn.Parameter(lib.rt.zeros(base.out_features, 2))

            def forward(self, x):
                return lib.F.linear(x, self.weight + 3 * self.lora_B @ self.lora_A, self.bias)

        model.requires_grad_(False)
        return lib.nn.Sequential(Adapted(model[0]), model[1], Adapted(model[2]))

    check_training(
        build,
        lambda lib, output, y: lib.F.mse_loss(output, y),
        lambda lib, parameters: lib.optim.SGD(parameters, lr=0.02),
        [(normal(rng, 7, 6), normal(rng, 7, 4)) for _ in range(3)],
        kernels=kernels,
    )


def test_adapt_train_and_merge(model, rng):
    x, y = normal(rng, 4, 5, 8), normal(rng, 4, 5, 3)
    before, keys = model(x), list(model.state_dict())
    names = rt.add_lora(model, "*.10", rank=2, alpha=4, dropout=0.1) + rt.add_lora(model, "1")
    assert names == [f"0.layers.10.{n}" for n in ("self_attn.out_proj", "linear1", "linear2")] + [
        "1"
    ]
    assert trainable(model) == [f"{name}.lora_{part}" for name in names for part in "AB"]
    np.testing.assert_allclose(model(x), before, atol=1e-5)

    trainer = rt.Trainer(model, F.mse_loss, rt.optim.Adam(model.parameters(), lr=0.02))
    for _ in range(10):
        trainer.step(x, y)
    adapted = model.eval()(x)
    assert F.mse_loss(adapted, y) < F.mse_loss(before, y)

    assert rt.merge_lora(model) == names
    assert list(model.state_dict()) == keys
    np.testing.assert_allclose(model(x), adapted, atol=1e-5)
    with pytest.raises(ValueError, match="no LoRALinear"):
        rt.merge_lora(model)


def test_merging_leaves_a_tied_embedding_alone(rng):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    rt.add_lora(model, "1")
    model[1].lora_B.normal_()
    ids = np.arange(5)
    adapted = model(ids)
    rt.merge_lora(model)
    np.testing.assert_allclose(model(ids), adapted, atol=1e-5)


def test_a_reused_layer_gets_one_adapter():
    shared = nn.Linear(3, 3)
    model = nn.Sequential(shared, shared)
    assert rt.add_lora(model, "0") == ["0", "1"]
    assert model[0] is model[1]
    rt.merge_lora(model)
    assert model[0] is model[1]
