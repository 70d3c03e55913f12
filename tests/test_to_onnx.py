"""What `rt.to_onnx` promises about a whole model and its file."""

import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import trainrt as rt
from onnx_export_helpers import Function, assert_same, check_export, run, session_of
from oracle import normal
from trainrt import nn
from trainrt.interop.to_onnx import saving
from trainrt.interop.to_onnx.rules import RULES
from trainrt.nn import functional as F
from trainrt.ops.softmax import Softmax

pytestmark = pytest.mark.filterwarnings("error:to_onnx")


def mlp():
    layers = nn.Linear(6, 64), nn.BatchNorm1d(64), nn.GELU(), nn.Dropout(), nn.Linear(64, 3)
    return nn.Sequential(*layers)


def convnet():
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.ConvTranspose2d(8, 4, 2, stride=2), nn.GroupNorm(2, 4), nn.PReLU(4)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)),
    )


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(9, 4)
        self.lstm = nn.LSTM(4, 5, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(10, 5, batch_first=True)
        self.head = nn.Linear(5, 3)

    def forward(self, tokens, lengths):
        x, _ = self.lstm(self.embedding(tokens), lengths=lengths)
        return self.head(self.gru(x, lengths=lengths)[1][-1])


class Encoder(nn.Module):
    """Its output layer is tied to its embedding."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(9, 8)
        self.register_buffer("positions", rt.randn(20, 8))
        self.temperature = nn.Parameter(rt.ones(1))
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.head = nn.Linear(8, 9)
        self.head.weight = self.embedding.weight

    def forward(self, tokens, lengths):
        x = self.embedding(tokens) + self.positions[: tokens.shape[1]]
        padding = rt.arange(tokens.shape[1]) >= lengths[:, None]
        return self.head(self.layer(x, src_key_padding_mask=padding)).mean(1) * self.temperature


def rows(rng, n, size):
    return (normal(rng, n, 6),)


def images(rng, n, size):
    return (normal(rng, n, 1, size, size + 1),)


def sentences(rng, n, size):
    return rng.integers(0, 9, (n, size)), rng.integers(1, size + 1, n)


MODELS = [(mlp, rows), (convnet, images), (Tagger, sentences), (Encoder, sentences)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def declared(path):
    graph = onnx.load(path).graph
    return {
        value.name: [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in (*graph.input, *graph.output)
    }


@pytest.mark.parametrize("example_rows", [1, 4])
@pytest.mark.parametrize(("build", "batch"), MODELS)
def test_a_trained_model_runs_at_other_sizes(build, batch, example_rows, path, rng):
    model = build()
    trainer = rt.Trainer(model, F.cross_entropy, rt.optim.Adam(model.parameters(), lr=0.05))
    trainer.step(batch(rng, 4, 6), rng.integers(0, 3, 4))
    sizes = (example_rows, 6), (1, 9), (7, 4)
    check_export(model, path, *[batch(rng, *size) for size in sizes])
    assert {shape[0] for shape in declared(path).values()} == {"batch"}


@pytest.mark.parametrize(("build", "batch"), MODELS)
def test_it_imports_again_and_trains_alike(build, batch, path, rng):
    model = build().eval()
    rt.to_onnx(model, batch(rng, 1, 6), path)
    imported = rt.from_onnx(path)
    assert dict(imported.named_parameters()).keys() == dict(model.named_parameters()).keys()
    assert dict(imported.named_buffers()).keys() <= dict(model.named_buffers()).keys()

    x, y = batch(rng, 5, 7), rng.integers(0, 3, 5)
    for each in model, imported:
        trainer = rt.Trainer(each, F.cross_entropy, rt.optim.SGD(each.parameters(), lr=0.1))
        trainer.fit(x, y, epochs=3, shuffle=False)
    for name, array in imported.state_dict().items():
        assert_same(array, model.state_dict()[name])
    ports = declared(path)
    check_export(imported, path, x, batch(rng, 2, 5))
    assert declared(path) == ports


def test_layers_become_standard_ops(path, rng):
    op_types = check_export(convnet(), path, images(rng, 2, 6))
    assert [kind for kind in op_types if kind not in ("Constant", "Shape", "Concat", "Reshape")][
        :5
    ] == ["Conv", "BatchNormalization", "Relu", "MaxPool", "ConvTranspose"]
    assert "Transpose" not in op_types
    assert check_export(mlp(), path, rows(rng, 2, 0)) == [
        "Gemm",
        "BatchNormalization",
        "Gelu",
        "Gemm",
    ]


def test_modes_and_state_are_left_as_they_were(path, rng):
    model = mlp()
    model[1].eval()
    modes, state = [m.training for m in model.modules()], model.state_dict()
    rt.to_onnx(model, rows(rng, 3, 0), path)
    with pytest.raises(ValueError, match="last axis is 6"):
        rt.to_onnx(model, normal(rng, 3, 5), path)
    assert [module.training for module in model.modules()] == modes
    np.testing.assert_equal(dict(model.state_dict()), dict(state))


def test_names_come_from_arguments_and_results(path, rng):
    Result = namedtuple("Result", ["scores", "same"])

    class Model(nn.Module):
        def forward(self, x, state, scale=1.0, *, extra=None):
            return Result(x * scale + state[0] + state[1] + extra["shift"], {"x": x})

    x = normal(rng, 2, 3)
    rt.to_onnx(Model(), {"x": x, "state": (x, x), "scale": 2.0, "extra": {"shift": x}}, path)
    assert list(declared(path)) == ["x", "state_0", "state_1", "extra_shift", "scores", "same_x"]
    assert_same(run(session_of(path), x, x, x, x), [5 * x, x])
    rt.to_onnx(mlp(), normal(rng, 2, 6), path, input_names=["a"], output_names=["b"])
    assert declared(path) == {"a": ["batch", 6], "b": ["batch", 3]}


def test_a_method_can_be_exported(path, rng):
    class Model(nn.Linear):
        def probabilities(self, features):
            return self(features).softmax(1)

    model, x = Model(6, 3), normal(rng, 2, 6)
    rt.to_onnx(model.probabilities, x, path)
    assert_same(session_of(path).run(["output"], {"features": x}), rt.softmax(model(x), 1))


def test_outputs_may_repeat_or_be_inputs_weights_or_constants(path, rng):
    layer = nn.Linear(6, 2)
    model = Function(lambda x: (x, y := layer(x), y, layer.bias, rt.ones(2)), layer=layer)
    check_export(model, path, rows(rng, 2, 0))


@pytest.mark.parametrize(
    ("given", "taken"),
    [("float64", "float32"), ("int32", "int32"), ("uint8", "uint8"), (bool, bool)],
)
def test_an_input_has_its_examples_type(given, taken, path):
    model, x = Function(lambda x: x / 2), np.arange(6).reshape(2, 3)
    rt.to_onnx(model, x.astype(given), path)
    assert_same(run(session_of(path), x.astype(taken)), model(x.astype(given)))


def test_a_time_major_model_has_its_batch_on_axis_one(path, rng):
    model = nn.TransformerEncoderLayer(8, 2, 16)
    check_export(model, path, (normal(rng, 5, 1, 8),), (normal(rng, 3, 4, 8),))
    assert declared(path)["src"] == ["src_axis_0", "batch", 8]


@pytest.mark.parametrize("n", [1, 4])
@pytest.mark.parametrize("code", ["x.reshape(N, 2, 3)", "rt.stack([row.sum() for row in x])"])
def test_a_pinned_batch_size_is_reported_and_declared(code, n, path, rng):
    model = Function(eval(f"lambda x: {code}", {"rt": rt, "N": n}))
    with pytest.warns(UserWarning, match=f"pins the batch size.* batches of {n}") as caught:
        check_export(model, path, rows(rng, n, 0))
    assert caught[0].filename.endswith("helpers.py")
    assert declared(path)["input"][0] == n


@pytest.mark.parametrize(
    ("code", "shape"),
    [
        ("x.exp() if n > 10 else -x", [3, "input_axis_1"]),
        ("x * (2 if n > 5_000_000 else 3)", [3, "input_axis_1"]),
        ("x * (2 if n == 1 else 3)", [3, "input_axis_1"]),
        ("x + (1 if t == 100 else 0)", ["batch", 6]),
        ("x + (1 if t % 50 == 0 else 0)", ["batch", 6]),
        ("x + (1 if n > 70 and t > 90 else 0)", [3, "input_axis_1"]),
        ("x + (1 if n + 2 == t else 0)", [3, 6]),
        ("x.sum(1 if t < 9 else 0, keepdim=True)", ["batch", 6]),
        ("x[:, :128]", ["batch", 6]),
        ("x[:, 1:] if t < 9 else x[:, :-1]", ["batch", 6]),
        ("x.reshape(-1, 7) if t > 9 else x", ["batch", 6]),
    ],
)
def test_an_axis_with_another_path_is_declared_as_fixed(code, shape, path, rng):
    model = Function(lambda x: eval(code, {"x": x, "n": x.shape[0], "t": x.shape[1]}))
    with pytest.warns(UserWarning, match="another path when the axis .* takes only [36] there"):
        rt.to_onnx(model, x := normal(rng, 3, 6), path)
    assert declared(path)["input"] == shape
    assert_same(rt.from_onnx(path)(x), model(x))


def test_branches_that_compute_the_same_stay_dynamic(path, rng):
    model = Function(lambda x: x.t().t() * 2 if x.shape[0] > 10 else x[:] * 2)
    rt.to_onnx(model, normal(rng, 3, 6), path)
    assert declared(path)["input"] == ["batch", "input_axis_1"]


def test_the_file_rejects_a_degenerate_length(path, rng):
    model = Function(lambda x: x[:, -2:].mean(1))
    with pytest.warns(
        UserWarning, match="'input_axis_1' is 1, so the file takes only sizes above 1"
    ):
        check_export(model, path, (normal(rng, 3, 6),), (normal(rng, 1, 2),), (normal(rng, 2, 9),))
    assert_same(rt.from_onnx(path)(x := normal(rng, 2, 5)), model(x))
    with pytest.raises(Exception, match="input_axis_1_must_be_at_least_2"):
        run(session_of(path), normal(rng, 3, 1))


def test_state_that_changes_in_eval_mode_is_rejected(path, rng):
    model = Function(lambda x: x + model.total.add_(1), total=nn.Buffer(0.0))
    with pytest.raises(ValueError, match=r"changes the buffers \['total'\]"):
        rt.to_onnx(model, rows(rng, 2, 0), path)
    assert model.total.item() == 0
    assert not path.exists()


def test_a_large_model_gets_a_data_file(path, rng, monkeypatch):
    model, x = mlp(), rows(rng, 2, 0)
    with monkeypatch.context() as patch:
        patch.setattr(saving, "LARGEST_FILE", 0)
        for _ in range(2):
            check_export(model, path, x)
    (data,) = path.parent.glob("model.onnx.*.data")
    assert data.stat().st_size == model[0].weight.numpy().nbytes
    assert_same(rt.from_onnx(path)(*x), model(*x))
    rt.to_onnx(model, x, path)
    assert list(path.parent.iterdir()) == [path]


def test_a_copy_of_the_model_keeps_its_data_file(path, rng, monkeypatch):
    monkeypatch.setattr(saving, "LARGEST_FILE", 0)
    model, x, copy = mlp().eval(), rows(rng, 2, 0), path.with_name("best.backup")
    rt.to_onnx(model, x, path)
    path.copy(copy)
    for _ in range(2):
        rt.to_onnx(mlp(), x, path)
    assert_same(rt.from_onnx(copy)(*x), model(*x))
    data_files = list(path.parent.glob("*.data"))
    assert len(data_files) == 2
    for data_file in data_files:
        with pytest.raises(FileExistsError, match="external data of"):
            rt.to_onnx(model, x, data_file)


def test_does_not_replace_other_weights(tmp_path, rng):
    model, x = mlp(), rows(rng, 2, 0)
    rt.Trainer(model, F.mse_loss, rt.optim.SGD(model.parameters())).save(tmp_path / "run")
    torch.save({"weight": torch.ones(2)}, tmp_path / "weights.pt")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for file in before:
        with pytest.raises(FileExistsError, match="checkpoint"):
            rt.to_onnx(model, x, file)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_annotations_are_not_evaluated(path, rng):
    class Model(nn.Module):
        def forward(self, features: Undefined):  # noqa: F821
            return features * 2

    rt.to_onnx(Model(), rows(rng, 2, 0), path)
    assert "features" in declared(path)


@pytest.mark.parametrize("largest", [0, saving.LARGEST_FILE])
def test_a_failed_write_leaves_the_old_model(largest, path, rng, monkeypatch):
    def fill_disk(self, data):
        self.write_text("half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(saving, "LARGEST_FILE", largest)
    rt.to_onnx(mlp(), rows(rng, 2, 0), path)
    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    monkeypatch.setattr(Path, "write_bytes", fill_disk)
    with pytest.raises(OSError, match=r"model\.onnx.*No space left"):
        rt.to_onnx(mlp(), rows(rng, 2, 0), path)
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": torch.nn.ReLU()}, TypeError, "got torch.*from_torch"),
        ({"model": Function(lambda x: None)}, ValueError, "at least one tensor"),
        ({"example_inputs": np.array(["a"])}, TypeError, "example input: expected real numbers"),
        ({"path": "missing/model.onnx"}, FileNotFoundError, "directory does not exist"),
        ({"path": "."}, OSError, "not a regular file"),
        ({"input_names": "x"}, TypeError, "list of non-empty strings"),
        ({"output_names": ["a", "b"]}, ValueError, "expected 1 output_names"),
        ({"input_names": ["0.weight"]}, ValueError, "already names"),
    ],
)
def test_refuses(arguments, error, message, tmp_path, monkeypatch, rng):
    monkeypatch.chdir(tmp_path)
    defaults = {"model": mlp(), "example_inputs": rows(rng, 2, 0), "path": "model.onnx"}
    with pytest.raises(error, match=message):
        rt.to_onnx(**defaults | arguments)
    assert list(tmp_path.iterdir()) == []


def test_an_op_without_a_rule_is_named(path, rng, monkeypatch):
    monkeypatch.delitem(RULES, Softmax)
    with pytest.raises(NotImplementedError, match="softmax has no ONNX form: at 1"):
        rt.to_onnx(nn.Sequential(nn.ReLU(), nn.Softmax(1)), rows(rng, 2, 0), path)


def test_importing_trainrt_does_not_import_onnx():
    subprocess.run(
        [sys.executable, "-c", "import trainrt, sys; sys.exit('onnx' in sys.modules)"], check=True
    )


def test_a_modules_own_train_is_undone(tmp_path):
    class Freezing(nn.Linear):
        def train(self, mode=True):
            return super().train(mode).requires_grad_(mode)

    model = Freezing(3, 3)
    rt.to_onnx(model, np.ones((2, 3)), tmp_path / "model.onnx")
    assert model.training
    assert model.weight.requires_grad
