"""Checkpoints and weights that release 0.1.0 wrote for a model from `from_onnx`.

`Legacy` computes the graph with one parameter for each initializer, as that release did.
"""

import copy

import numpy as np
import pytest

import trainrt as rt
from onnx_models import parsed, saved
from oracle import normal
from trainrt import nn, optim
from trainrt.nn import functional as F
from trainrt.training import checkpoint_format

GRAPH = """g (float[N,3] x) => (float[N,3] y) {
    a = MatMul(x, encoder)  b = Add(a, bias)  c = Tanh(b)  d = Mul(c, mask)
    e = MatMul(d, decoder)  y = Add(e, bias) }"""
CURRENT_KEYS = {"encoder", "decoder", "bias", "bias_1"}


class Legacy(nn.Module):
    def __init__(self, initializers):
        super().__init__()
        for name, array in initializers.items():
            setattr(self, name, nn.Parameter(array))

    def forward(self, x):
        return ((x @ self.encoder + self.bias).tanh() * self.mask) @ self.decoder + self.bias


class Case:
    def __init__(self, directory, rng, *, is_tied=False):
        encoder = normal(rng, 3, 3)
        initializers = {
            "mask": np.float32([1, 0, 1]),
            "decoder": encoder.T.copy() if is_tied else normal(rng, 3, 3),
            "bias": np.zeros(3, np.float32),
            "encoder": encoder,
        }
        self.onnx_path = saved(parsed(GRAPH, **initializers), directory)
        self.path = directory / "state.safetensors"
        self.legacy = Legacy(initializers)
        self.x, self.y = normal(rng, 8, 3), normal(rng, 8, 3)

    def train_and_save(self, model=None, **options):
        trainer = make_trainer(model or self.legacy, **options)
        for _ in range(3):
            trainer.step(self.x, self.y)
        trainer.save(self.path)
        downgrade_checkpoint(self.path)
        return trainer

    def assert_same_output(self, model):
        np.testing.assert_allclose(model(self.x), self.legacy(self.x), atol=1e-6)


def make_trainer(model, **options):
    return rt.Trainer(model, F.mse_loss, optim.Adam(model.parameters(), lr=0.1), **options)


def downgrade_checkpoint(path):
    document = copy.deepcopy(checkpoint_format.read_with_lineage(path)[0])
    del document["columns"]
    checkpoint_format.write(path, document)


def get_optimizer_state(trainer):
    state = trainer.optimizer.state_dict()["state"]
    names = [name for name, _ in trainer.model.named_parameters()]
    return {names[index]: entry for index, entry in state.items()}


@pytest.fixture
def case(tmp_path, rng):
    return Case(tmp_path, rng)


def test_copies_of_a_merged_tensor_get_its_value_and_optimizer_state(case):
    expected = get_optimizer_state(case.train_and_save())
    trainer = make_trainer(rt.from_onnx(case.onnx_path))
    trainer.model(case.x)  # compiled with the file's mask
    trainer.load(case.path)
    case.assert_same_output(trainer.model)
    actual = get_optimizer_state(trainer)
    assert actual.keys() == CURRENT_KEYS
    for name, entry in actual.items():
        np.testing.assert_equal(entry, expected[name.removesuffix("_1")])


def test_accumulated_gradients_are_renumbered(case):
    legacy_trainer = case.train_and_save(accumulate=2)
    trainer = make_trainer(rt.from_onnx(case.onnx_path), accumulate=2)
    trainer.load(case.path)
    trainer.step(case.x, case.y)
    legacy_trainer.step(case.x, case.y)
    np.testing.assert_allclose(trainer.model.decoder, case.legacy.decoder, atol=1e-6)


def test_a_trained_constant_survives_later_saves(case, tmp_path):
    case.train_and_save()
    trainer = make_trainer(rt.from_onnx(case.onnx_path))
    trainer.save(tmp_path / "initial.safetensors")
    initial_output = trainer.model(case.x)
    trainer.load(case.path)
    trainer.step(case.x, case.y)
    np.testing.assert_array_equal(trainer.model.mask, case.legacy.mask)
    trainer.save(tmp_path / "later.safetensors")
    rt.save_weights(trainer.model, tmp_path / "weights.safetensors")

    model = rt.from_onnx(case.onnx_path)
    rt.load_weights(model, tmp_path / "weights.safetensors")
    np.testing.assert_array_equal(model(case.x), trainer.model(case.x))
    resumed = make_trainer(rt.from_onnx(case.onnx_path))
    resumed.load(tmp_path / "later.safetensors")
    assert resumed.step(case.x, case.y) == trainer.step(case.x, case.y)
    resumed.load(tmp_path / "initial.safetensors")
    np.testing.assert_array_equal(resumed.model(case.x), initial_output)


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("source", ["checkpoint", "weights", "state_dict"])
def test_weights_load(case, source, is_nested):
    legacy, model = case.legacy, rt.from_onnx(case.onnx_path)
    if is_nested:
        legacy, model = nn.Sequential(legacy), nn.Sequential(model)
    case.train_and_save(legacy)
    if source == "state_dict":
        model.load_state_dict(legacy.state_dict())
    elif source == "weights":
        rt.save_weights(legacy, path := case.path.with_name("weights.safetensors"))
        rt.load_weights(model, path)
    else:
        rt.load_weights(model, case.path)
    case.assert_same_output(model)


def test_a_partial_state_dict_is_not_migrated(case):
    model = rt.from_onnx(case.onnx_path)
    keys = model.load_state_dict({"bias": np.ones(3)}, strict=False)
    assert set(keys.missing_keys) == CURRENT_KEYS - {"bias"}
    assert not model.bias_1.numpy().any()


def test_tied_copies_that_diverged_need_the_untied_argument(tmp_path, rng):
    case = Case(tmp_path, rng, is_tied=True)
    case.train_and_save()
    trainer = make_trainer(rt.from_onnx(case.onnx_path))
    before = trainer.model.state_dict()
    with pytest.raises(ValueError, match=r"\['decoder', 'encoder'\] differ.*untied=\['encoder'\]"):
        trainer.load(case.path)
    np.testing.assert_equal(dict(trainer.model.state_dict()), dict(before))
    trainer = make_trainer(rt.from_onnx(case.onnx_path, untied=["encoder"]))
    trainer.load(case.path)
    case.assert_same_output(trainer.model)


def test_equal_tied_copies_and_an_unchanged_constant_load(tmp_path, rng):
    case = Case(tmp_path, rng, is_tied=True)
    case.legacy.requires_grad_(False).bias.requires_grad = True
    case.train_and_save()
    trainer = make_trainer(rt.from_onnx(case.onnx_path))
    trainer.load(case.path)
    assert set(trainer.model.state_dict()) == CURRENT_KEYS - {"encoder"}
    case.assert_same_output(trainer.model)


def test_another_parameter_set_is_rejected_without_changes(case):
    case.train_and_save()
    model = rt.from_onnx(case.onnx_path)
    trainer = rt.Trainer(model, F.mse_loss, optim.Adam([model.decoder]))
    with pytest.raises(ValueError, match="holds 'model/bias', but this one does not"):
        trainer.load(case.path)
    assert set(model.state_dict()) == CURRENT_KEYS


def test_early_stopping_restores_its_stored_best_weights(case):
    class Interrupt(rt.Callback):
        def on_batch_end(self, run, loss):
            if run.trainer.steps == 3:
                raise InterruptedError

    def fit_model(trainer, *callbacks):
        stopping = rt.EarlyStopping(patience=9, min_delta=1e9)  # only epoch 1 is an improvement
        trainer.fit(case.x, case.y, epochs=4, callbacks=[stopping, *callbacks])

    legacy_trainer = make_trainer(case.legacy)
    with pytest.raises(InterruptedError):
        fit_model(legacy_trainer, Interrupt())
    legacy_trainer.save(case.path)
    downgrade_checkpoint(case.path)
    fit_model(legacy_trainer)
    trainer = make_trainer(rt.from_onnx(case.onnx_path))
    trainer.load(case.path)
    fit_model(trainer)
    case.assert_same_output(trainer.model)


def test_weights_in_constant_nodes_keep_the_values_of_the_file(tmp_path, rng):
    text = """g (float[N,2] x) => (float[N,2] y) {
        w = Constant<value = float[2,2] {0.3, 0.7, -0.1, 0.9}>()  y = MatMul(x, w) }"""
    onnx_path, path = saved(parsed(text), tmp_path), tmp_path / "state.safetensors"
    x, head = normal(rng, 4, 2), nn.Linear(2, 2)
    make_trainer(nn.Sequential(nn.Identity(), head)).save(path)
    downgrade_checkpoint(path)
    trainer = make_trainer(nn.Sequential(rt.from_onnx(onnx_path), nn.Linear(2, 2)))
    trainer.load(path)
    np.testing.assert_allclose(trainer.model(x), head(rt.from_onnx(onnx_path)(x)), atol=1e-6)
    trainer.step(x, x)
    with pytest.raises(ValueError, match="lacks 'w', which was a constant"):
        trainer.load(path)
