"""Files from PyTorch's two exporters train as the modules that they were exported from."""

import copy
import warnings

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import trainrt as rt
from trainrt.interop.from_onnx import AmbiguousWeightsError

BOTH_EXPORTERS = pytest.mark.parametrize("dynamo", [True, False], ids=["default", "torchscript"])


class Net(nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.function(self, x)


@pytest.fixture
def export_module(tmp_path):
    def export(module, x, **options):
        path = tmp_path / "model.onnx"
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(module.eval(), (x,), path, verbose=False, **options)
        return path

    return export


def assert_same_training(model, module, x, *, training=False):
    """Compares the outputs after each step, since exporters rename and transpose weights."""
    reference = copy.deepcopy(module).double().train(training)
    reference_x = x.double() if x.is_floating_point() else x
    y = torch.randn(model(x.numpy()).shape, dtype=torch.float64)
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.1)
    trainer = rt.Trainer(
        model.train(training), rt.nn.functional.mse_loss, rt.optim.SGD(model.parameters(), lr=0.1)
    )
    for _ in range(3):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(reference(reference_x), y)
        loss.backward()
        optimizer.step()
        assert trainer.step(x.numpy(), y.numpy()) == pytest.approx(loss.item(), rel=1e-4)
    expected = reference.eval()(reference_x).detach()
    np.testing.assert_allclose(model.eval()(x.numpy()), expected, atol=1e-4)


def remove_metadata(path):
    model = onnx.load(path)
    for message in model.graph, *model.graph.node, *model.graph.value_info:
        del message.metadata_props[:]
    path.write_bytes(model.SerializeToString())


def make_fresh_norms():
    layers = nn.Linear(4, 6), nn.ReLU(), nn.BatchNorm1d(6), nn.Tanh(), nn.BatchNorm1d(6)
    norms = nn.LayerNorm(6), nn.LayerNorm(6, elementwise_affine=False), nn.LayerNorm(6)
    return nn.Sequential(*layers, *norms, nn.Linear(6, 2)), torch.randn(8, 4)


def make_deep_copies():
    layer = nn.TransformerEncoderLayer(8, 2, 12, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), torch.randn(2, 3, 8)


def make_tied_embedding():
    module = nn.Sequential(nn.Embedding(7, 4), nn.Tanh(), nn.Linear(4, 7))
    module[2].weight = module[0].weight
    return module, torch.randint(0, 7, (2, 5))


def make_reused_layers():
    def forward(self, x):
        return self.other(self.norm(self.layer(self.norm(self.layer(x)))))

    members = {"layer": nn.Linear(4, 4), "norm": nn.LayerNorm(4), "other": nn.LayerNorm(4)}
    return Net(forward, **members), torch.randn(2, 3, 4)


def make_fixed_tables():
    def forward(self, x):
        hidden = self.layer(x + self.positions[: x.shape[1]]).tanh() / 2
        return ((hidden @ hidden.transpose(1, 2)) * self.mask * torch.ones(3, 3).tril()) @ hidden

    angles = torch.arange(9.0)[:, None] * torch.tensor([1.0, 0.01])
    positions = nn.Buffer(torch.cat([angles.sin(), angles.cos()], 1))
    mask = nn.Buffer(torch.ones(3, 3).triu(-1))
    return Net(forward, layer=nn.Linear(4, 4), positions=positions, mask=mask), torch.randn(2, 3, 4)


def make_zero_biases():
    layers = nn.Conv2d(2, 4, 1), nn.GroupNorm(2, 4), nn.ConvTranspose2d(4, 2, 2), nn.Flatten()
    module = nn.Sequential(*layers, nn.Linear(18, 4), nn.Tanh(), nn.Linear(4, 1))
    for layer in module[0], module[2], module[4], module[6]:
        nn.init.zeros_(layer.bias)
    return module, torch.randn(3, 2, 2, 2)


def make_class_token():
    def forward(self, x):
        tokens = torch.cat([self.class_token.expand(len(x), -1, -1), x], 1)
        return self.layer(tokens).tanh().sum(1)

    members = {"class_token": nn.Parameter(torch.zeros(1, 1, 4)), "layer": nn.Linear(4, 2)}
    return Net(forward, **members), torch.randn(3, 2, 4)


def make_recurrent():
    layer = nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True)
    return Net(lambda self, x: self.layer(x)[0], layer=layer), torch.randn(2, 3, 4)


@BOTH_EXPORTERS
@pytest.mark.parametrize(
    "make_module",
    [
        make_fresh_norms,
        make_deep_copies,
        make_tied_embedding,
        make_reused_layers,
        make_fixed_tables,
        make_zero_biases,
        make_class_token,
        make_recurrent,
    ],
)
def test_trains_as_the_original(make_module, dynamo, export_module):
    module, x = make_module()
    model = rt.from_onnx(export_module(module, x, dynamo=dynamo))
    assert_same_training(model, module, x, training=True)


@BOTH_EXPORTERS
def test_merged_tensors_get_their_names_back(dynamo, export_module):
    module, x = make_fresh_norms()
    model = rt.from_onnx(export_module(module, x, dynamo=dynamo))
    assert dict(model.named_parameters()).keys() == dict(module.named_parameters()).keys()
    statistics = {f"{index}.running_{name}" for index in (2, 4) for name in ("mean", "var")}
    assert dict(model.named_buffers()).keys() == statistics


def test_metadata_identifies_buffers_scalars_and_padding(export_module):
    def forward(self, ids):
        return self.layer((self.table(ids) + self.noise[:3]) * self.gain * 2.0 + self.offset)

    members = {
        "table": nn.Embedding(5, 4, padding_idx=1),
        "noise": nn.Buffer(torch.randn(6, 4)),
        "offset": nn.Buffer(torch.randn(4)),
        "gain": nn.Parameter(torch.tensor(2.0)),
        "layer": nn.Linear(4, 2, bias=False),
    }
    module, ids = Net(forward, **members), torch.tensor([[0, 1, 1], [4, 1, 2]])
    model = rt.from_onnx(export_module(module, ids))
    assert_same_training(model, module, ids)
    rt.freeze(model, "layer")
    assert {n for n, p in model.named_parameters() if p.requires_grad} == {"table.weight", "gain"}


def test_equal_slices_of_packed_weights_are_separate(export_module):
    layer = nn.TransformerDecoderLayer(4, 2, 6, dropout=0.0, batch_first=True)
    decoder = nn.TransformerDecoder(layer, 2)
    module, x = Net(lambda self, x: self.decoder(x, x.cos()), decoder=decoder), torch.randn(2, 3, 4)
    assert_same_training(rt.from_onnx(export_module(module, x)), module, x)


def test_a_language_model_from_transformers(export_module):
    import transformers

    config = transformers.BertConfig(
        vocab_size=11, hidden_size=8, num_hidden_layers=2, num_attention_heads=2,
        intermediate_size=12, max_position_embeddings=16, initializer_range=0.5,
    )  # fmt: skip
    module = Net(lambda self, x: self.bert(x).logits, bert=transformers.BertForMaskedLM(config))
    ids = torch.tensor([[3, 0, 5, 1], [2, 2, 9, 0]])
    assert_same_training(rt.from_onnx(export_module(module, ids)), module, ids)


def test_a_folded_function_of_a_parameter_needs_a_decision(export_module):
    module = Net(lambda self, x: x * self.log_gain.exp(), log_gain=nn.Parameter(torch.randn(4)))
    x = torch.randn(2, 4)
    path = export_module(module, x)
    with pytest.raises(AmbiguousWeightsError, match=r"\['exp'\].*optimize=False.*buffers="):
        rt.from_onnx(path)
    assert not list(rt.from_onnx(path, buffers="exp").parameters())
    assert dict(rt.from_onnx(path, parameters="exp").named_parameters()).keys() == {"exp"}
    assert_same_training(rt.from_onnx(export_module(module, x, optimize=False)), module, x)


def test_equal_layers_on_one_input_need_a_decision(export_module):
    head = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    members = {"first": head, "second": copy.deepcopy(head)}
    module = Net(lambda self, x: self.first(x) - 2 * self.second(x), **members)
    path = export_module(module, x := torch.randn(3, 4))
    with pytest.raises(AmbiguousWeightsError, match=r"'first.0.weight'.*optimize=False.*tied="):
        rt.from_onnx(path)
    assert len(list(rt.from_onnx(path, tied="first.*").parameters())) == 2
    assert_same_training(rt.from_onnx(export_module(module, x, optimize=False)), module, x)


def test_detach_is_restored(export_module):
    def forward(self, x):
        hidden = self.first(x)
        return self.second(hidden.detach()) * hidden + (hidden.sign() - hidden).detach()

    module, x = Net(forward, first=nn.Linear(4, 4), second=nn.Linear(4, 4)), torch.randn(3, 4)
    assert_same_training(rt.from_onnx(export_module(module, x)), module, x)


def test_a_removed_factor_of_one_needs_a_decision(export_module):
    members = {"layer": nn.Linear(4, 2), "temperature": nn.Parameter(torch.ones(()))}
    module, x = Net(lambda self, x: self.layer(x) / self.temperature, **members), torch.randn(3, 4)
    path = export_module(module, x)
    with pytest.raises(AmbiguousWeightsError, match=r"\['temperature'\].*optimize=False"):
        rt.from_onnx(path)
    assert len(list(rt.from_onnx(path, buffers="temperature").parameters())) == 2


@BOTH_EXPORTERS
def test_a_mask_that_was_folded_into_a_weight_needs_a_decision(dynamo, export_module):
    members = {"layer": nn.Linear(4, 4), "mask": nn.Buffer(torch.ones(4, 4).tril())}
    module = Net(lambda self, x: x @ (self.layer.weight * self.mask), **members)
    with pytest.raises(AmbiguousWeightsError, match=r"parameters=.*buffers="):
        rt.from_onnx(export_module(module, torch.randn(3, 4), dynamo=dynamo))


def test_torchscript_does_not_distinguish_buffers_from_parameters(export_module):
    members = {"noise": nn.Buffer(torch.randn(3, 4)), "gain": nn.Parameter(torch.tensor(1.5))}
    module, x = Net(lambda self, x: (x + self.noise) * self.gain, **members), torch.randn(2, 3, 4)
    path = export_module(module, x, dynamo=False)
    with pytest.raises(AmbiguousWeightsError, match=r"\['noise', 'gain'\].*parameters=.*buffers="):
        rt.from_onnx(path)
    assert_same_training(rt.from_onnx(path, parameters="gain", buffers="noise"), module, x)


@pytest.mark.parametrize("argument", ["tied", "untied"])
def test_equal_matrices_without_metadata_need_a_decision(argument, export_module):
    first = nn.Linear(4, 4)
    module = nn.Sequential(first, nn.Tanh(), first if argument == "tied" else copy.deepcopy(first))
    x = torch.randn(3, 4)
    remove_metadata(path := export_module(module, x))
    with pytest.raises(AmbiguousWeightsError, match=r"weight', '.\.bias'\].*tied=.*untied="):
        rt.from_onnx(path)
    assert_same_training(rt.from_onnx(path, **{argument: "*"}), module, x)


def test_merged_statistics_without_metadata(export_module):
    module = nn.Sequential(nn.BatchNorm1d(4), nn.Tanh(), nn.LayerNorm(4), nn.Linear(4, 2))
    x = torch.randn(8, 4)
    remove_metadata(path := export_module(module, x))
    assert_same_training(rt.from_onnx(path), module, x, training=True)


@pytest.mark.parametrize("layer_type", [nn.GRU, nn.LSTM])
def test_the_weights_of_a_single_recurrent_layer_train(layer_type, export_module):
    """The FX node has as many operands as the ONNX node has inputs, in another order."""
    module = Net(lambda self, x: self.layer(x)[0], layer=layer_type(4, 3))
    x = torch.randn(5, 2, 4)
    assert_same_training(rt.from_onnx(export_module(module, x)), module, x)


@pytest.mark.parametrize("layer_count", [1, 2])
def test_a_detached_initial_state_passes_no_gradient(layer_count, export_module):
    def forward(self, x):
        hidden, cell = self.layer(x)[1]
        return self.layer(x, (hidden.detach(), cell))[0]

    module, x = Net(forward, layer=nn.LSTM(4, 3, layer_count)), torch.randn(3, 2, 4)
    assert_same_training(rt.from_onnx(export_module(module, x)), module, x)


def test_detached_keys_and_values_pass_no_gradient(export_module):
    def forward(self, x):
        memory = self.memory(x).detach()
        return nn.functional.scaled_dot_product_attention(self.query(x), memory, memory)

    module = Net(forward, query=nn.Linear(4, 4), memory=nn.Linear(4, 4))
    x = torch.randn(2, 2, 3, 4)
    assert_same_training(rt.from_onnx(export_module(module, x)), module, x)
