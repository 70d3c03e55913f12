"""The `trainrt` command, on files as users have them."""

import io
import os
import re
import shlex
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import trainrt as rt
from onnx_export_helpers import Function, assert_same, session_of
from oracle import normal
from trainrt import nn
from trainrt.cli import main
from trainrt.nn import functional as F

FIT = "fit model.onnx data.npz"


def export(model, *example, inputs=("features",), outputs=("scores",)):
    rt.to_onnx(model, example, "model.onnx", input_names=inputs, output_names=outputs)


def weights(path):
    initializers = onnx.load(path).graph.initializer
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in initializers}


def changed():
    before, after = weights("model.onnx"), weights("model.trained.onnx")
    assert before.keys() == after.keys()
    return sorted(name for name in before if not np.array_equal(before[name], after[name]))


def predict(x):
    return session_of("model.trained.onnx").run(["scores"], {"features": x})[0]


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch, rng):
    monkeypatch.chdir(tmp_path)
    x = normal(rng, 90, 4)
    y = x[:, :3].argmax(1)
    np.savez("data.npz", x=x, y=y)
    layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3)
    export(nn.Sequential(*layers), x)
    return x, y


@pytest.fixture
def trainrt(capsys):
    def command(line, status=0):
        try:
            result = main(shlex.split(line))
        except SystemExit as stop:
            result = stop.code
        out, err = capsys.readouterr()
        assert result == status, err
        return err if status else out + err

    return command


def test_info_needs_no_onnx():
    code = "import runpy, sys; sys.modules['onnx'] = None; "
    code += "runpy.run_module('trainrt', run_name='__main__')"
    info, fit = (
        subprocess.run(
            [sys.executable, "-c", code, *line.split()], capture_output=True, text=True, check=False
        )
        for line in ("info", FIT)
    )
    assert info.returncode == 0
    for word in "CPU", "instruction set", "threads", "oneDNN", np.__version__:
        assert word in info.stdout
    assert fit.returncode == 1
    assert "pip install 'trainrt[onnx]'" in fit.stderr


@pytest.mark.parametrize("command", ["", "explain", "fit"])
def test_help_has_examples(command, trainrt):
    assert f"  trainrt {command}" in trainrt(f"{command} --help").partition("examples:")[2]


def test_explain_shows_what_freezing_does(trainrt):
    out = trainrt("explain model.onnx --train-last 1 --batch-size 7")
    assert "input features: float32 [7, 4]" in out
    assert "27 of 83 weights, in 1 of 3 layers" in out
    assert re.findall(r" linear +(inference|training)", out) == [
        "inference",
        "training",
    ]
    assert "[5, 4]" in trainrt("explain model.onnx --axis batch=5")


def test_fit_does_what_the_trainer_does(trainrt, data):
    options = "--optimizer sgd --lr 0.1 --momentum 0.9 --weight-decay 0.01 --batch-size 16"
    out = trainrt(f"{FIT} {options} --epochs 8 --validation-split 0.2 --seed 3")
    model = rt.from_onnx("model.onnx")
    optimizer = rt.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)
    rt.manual_seed(3)
    trainer = rt.Trainer(model, F.cross_entropy, optimizer)
    history = trainer.fit(*data, epochs=8, batch_size=16, validation_split=0.2)
    assert_same(predict(data[0]), model(data[0]))
    assert (predict(data[0]).argmax(1) == data[1]).mean() > 0.9
    assert f"epoch 8/8  loss {history['loss'][-1]:.4g}  accuracy" in out


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--train-last 1", ["3.bias", "3.weight"]),
        ("--train-last 2 --freeze '*.bias'", ["1.weight", "3.weight"]),
        ("--freeze 0 --freeze '1.*'", ["3.bias", "3.weight"]),
        ("--freeze '[01]' --train-mode", ["1.running_mean", "1.running_var", "3.bias", "3.weight"]),
    ],
)
def test_only_the_chosen_weights_change(options, expected, trainrt):
    trainrt(f"{FIT} {options}")
    assert changed() == expected


def test_equal_biases_that_an_exporter_stored_once_stay_with_their_layers(trainrt, data):
    export(nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 3)), data[0])
    model = onnx.load("model.onnx")
    model.graph.initializer.remove(next(t for t in model.graph.initializer if t.name == "2.bias"))
    for tensor in model.graph.initializer:
        tensor.doc_string = ""  # which only to_onnx writes
    model.graph.node.insert(0, onnx.helper.make_node("Identity", ["0.bias"], ["2.bias"]))
    onnx.save(model, "model.onnx")
    trainrt(f"{FIT} --train-last 1")
    before, after = weights("model.onnx"), weights("model.trained.onnx")
    np.testing.assert_array_equal(after["0.bias"], before["0.bias"])
    assert not np.array_equal(after["2.bias"], before["0.bias"])


def test_several_inputs_and_outputs_keep_their_names_and_types(trainrt, rng):
    table, rnn, head, other = (
        nn.Embedding(9, 4),
        nn.GRU(4, 5, batch_first=True),
        nn.Linear(5, 3),
        nn.Linear(5, 1),
    )

    def forward(tokens, mask):
        states = rnn(table(tokens))[0] * mask[..., None]
        return other(states), head(states)

    tokens, mask = rng.integers(0, 9, (20, 6)), rng.integers(0, 2, (20, 6))
    model = Function(forward, table=table, rnn=rnn, head=head, other=other)
    export(
        model,
        tokens.astype("int32"),
        mask.astype("float32"),
        inputs=["ids", "mask:0"],
        outputs=["a", "tags"],
    )
    np.savez_compressed(
        "data.npz", **{"mask:0": mask, "ids": tokens, "labels": np.where(mask, tokens % 3, -100)}
    )
    assert "2 of 3 layers" in trainrt(f"{FIT} --target labels --model-output tags --train-last 2")
    assert {name.partition(".")[0] for name in changed()} == {"head", "rnn"}
    before, after = (onnx.load(path).graph for path in ("model.onnx", "model.trained.onnx"))
    assert (after.input, after.output) == (before.input, before.output)


@pytest.mark.parametrize(
    ("last", "width", "targets", "loss"),
    [
        (nn.Identity(), 1, "x[:, 0].astype(float)", "mse"),
        (nn.Identity(), 2, "x[:, :2]", "--loss huber"),
        (nn.Identity(), 1, "x[:, 0] > 0", "bce"),
        (nn.Sigmoid(), 2, "(x[:, :2] > 0).astype(int)", "bce"),
        (nn.Softmax(1), 3, "y[:, None].astype('uint8')", "cross-entropy"),
        (nn.Identity(), 3, "np.eye(3)[y]", "--loss cross-entropy"),
        (nn.LogSoftmax(1), 3, "y.astype(float)", "--loss cross-entropy"),
    ],
)
def test_the_loss_fits_the_output_and_the_targets(last, width, targets, loss, trainrt, data):
    x, y = data
    export(nn.Sequential(nn.Linear(4, width), last), x)
    np.savez("data.npz", features=x.astype(float), y=eval(targets, {"np": np, "x": x, "y": y}))
    out = trainrt(f"{FIT} --lr 0.2 --epochs 25 {loss if loss.startswith('-') else ''}")
    assert f"loss {loss.split()[-1]}\n" in out
    # A second softmax or sigmoid would keep the loss above 0.3.
    figures = out.partition("epoch 25/25")[2].split()
    assert float(figures[1]) < 0.2
    assert figures[2] != "accuracy" or float(figures[3]) > 0.9


def test_a_resumed_run_ends_where_an_unbroken_one_does(trainrt):
    trainrt(f"{FIT} --epochs 4 -o whole.onnx")
    resumable = f"{FIT} --checkpoint run.safetensors --resume --epochs"
    trainrt(f"{resumable} 2")
    out = trainrt(f"{resumable} 4")
    assert "epoch 3/4" in out
    assert "epoch 2/4" not in out
    assert Path("model.trained.onnx").read_bytes() == Path("whole.onnx").read_bytes()
    trainrt(f"{resumable} 5 --lr 0")
    assert Path("model.trained.onnx").read_bytes() == Path("whole.onnx").read_bytes()
    assert "add --resume" in trainrt(f"{FIT} --checkpoint run.safetensors", 1)
    assert "--epochs" in trainrt(f"{resumable} 3", 1)


def test_ctrl_c_saves_the_checkpoint(trainrt):
    line = f"{FIT} --epochs 1000000 --checkpoint run.safetensors --resume"
    command = [sys.executable, "-m", "trainrt", *line.split()]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
    ) as process:
        next(line for line in process.stdout if line.startswith("epoch 2/"))
        process.send_signal(signal.SIGINT)
        err = process.communicate(timeout=20)[1]
    assert process.returncode == 130
    assert err.startswith("trainrt: interrupted: saved 'run.safetensors'")
    assert err.count("\n") == 1
    assert sorted(os.listdir()) == ["data.npz", "model.onnx", "run.safetensors"]  # noqa: PTH208


def test_the_manuals_commands_run(trainrt):
    page = (Path(__file__).parents[1] / "docs/command-line.md").read_text("utf-8")
    lines = re.findall(r"^trainrt (.*)", page, re.MULTILINE)
    assert lines
    for line in lines:
        trainrt(line)


def test_progress_bar(trainrt):
    out = trainrt(f"{FIT} --epochs 2 --progress")
    assert "6/6" in out
    assert "accuracy=" in out


def assert_refused(trainrt, line, message, status=1):
    files = set(Path().iterdir())
    err = trainrt(line, status)
    assert err.startswith("trainrt: error: ")
    assert err.count("\n") == 1
    assert message in err
    assert set(Path().iterdir()) == files


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ("images=x, y=y", "keys ['images', 'y'], but no array for the model's inputs ['features']"),
        ("x=x, labels=y", "no targets under 'y'"),
        (
            "x=x, y=y[1:]",
            "rows, at least one, along axis 0 of each array, got 'x' (90, 4), 'y' (89,)",
        ),
        ("x=x[:0], y=y[:0]", "at least one"),
        ("x=x, y=1", "'y' ()"),
        ("x=x[:, :3], y=y", "takes (rows, 4)"),
        ("x=x.astype(object), y=y", "pickled"),
        ("x=x, y=y.astype(str)", "'y': expected real numbers"),
        ("x=np.where(np.arange(90)[:, None] == 7, np.nan, x), y=y", "NaN or an infinity in row 7"),
        (
            "x=x, y=y + 1",
            "class numbers from 0 to 2 as targets, since the model gives 3 scores, got 3",
        ),
        ("x=x, y=y / 2", "the loss mse expected one target for each of its elements"),
    ],
)
def test_refuses_data(arrays, message, trainrt, data):
    eval(f"np.savez('data.npz', {arrays})", {"np": np, "x": data[0], "y": data[1]})
    assert_refused(trainrt, FIT, message)


def test_refuses_damaged_files(trainrt):
    whole = Path("data.npz").read_bytes()
    for damaged in whole[:200], b"", whole[:300] + b"????" + whole[304:]:
        Path("damaged.npz").write_bytes(damaged)
        assert_refused(trainrt, "fit model.onnx damaged.npz", "damaged, or is not an .npz")
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": (10**12, 4)}
    )
    with zipfile.ZipFile("damaged.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
        archive.writestr("y.npy", header.getvalue())
    assert_refused(trainrt, "fit model.onnx damaged.npz", "declares the shape (1000000000000, 4)")
    Path("model.onnx").write_bytes(Path("model.onnx").read_bytes()[:300])
    assert_refused(trainrt, FIT, "truncated")


@pytest.mark.filterwarnings("default:to_onnx")
def test_a_fixed_batch_size_is_named(trainrt, data):
    layer = nn.Linear(4, 3)
    with pytest.warns(UserWarning, match="pins"):
        export(
            Function(lambda x: layer(x.reshape(2, 2, 2).reshape(2, 4)), layer=layer), data[0][:2]
        )
    for line in FIT, "explain model.onnx":
        assert_refused(trainrt, line, "exported for batches of 2, and fails on 32")
    assert "trainrt: warning: " in trainrt(f"{FIT} --batch-size 2")


def test_refuses_to_take_time_steps_for_rows(trainrt, rng):
    export(nn.GRU(4, 3), normal(rng, 5, 2, 4), outputs=["sequence", "state"])
    assert_refused(trainrt, FIT, "expected the batch along axis 0")


def test_lists_unsupported_ops_on_one_line(trainrt):
    model = onnx.load("model.onnx")
    next(node for node in model.graph.node if node.op_type == "Tanh").op_type = "Det"
    onnx.save(model, "model.onnx")
    assert_refused(trainrt, "explain model.onnx", "Det")


@pytest.mark.parametrize(
    ("line", "message", "status"),
    [
        ("", "required: COMMAND", 2),
        (f"{FIT} --epochs 0", "--epochs: expected a whole number from 1 up", 2),
        (f"{FIT} --lr nan", "--lr: expected a number", 2),
        (f"{FIT} --resume", "needs --checkpoint", 2),
        (f"{FIT} --momentum 0.9", "not for adam", 2),
        ("fit absent.onnx data.npz", "absent.onnx", 1),
        ("fit model.onnx absent.npz", "'absent.npz': No such file", 1),
        (f"{FIT} --epochs 999999999 -o absent/out.onnx", "directory does not exist", 1),
        (f"{FIT} -o data.npz", "both the data and the output", 1),
        (f"{FIT} --freeze encoder", "matches no parameter", 1),
        (f"{FIT} --freeze '*'", "nothing trains", 1),
        (f"{FIT} --train-last 4", "the model's 3 layers", 1),
        (f"{FIT} --model-output logits", "one of ['scores']", 1),
        (f"{FIT} --loss bce", "one target for each", 1),
        (f"{FIT} --optimizer sgd --lr 1e38 --epochs 9", "NaN or infinite", 1),
        ("explain model.onnx --axis time=3", "dynamic axes ['batch']", 1),
    ],
)
def test_refuses_options(line, message, status, trainrt):
    assert_refused(trainrt, line, message, status)


@pytest.mark.parametrize(
    ("width", "head", "loss"),
    [
        (1, "z.sigmoid().squeeze(1)", "bce"),
        (1, "z.sigmoid().reshape(-1, 1, 1).transpose(1, 2)", "bce"),
        (2, "z.softmax(1)[:, 1]", "bce"),
        (2, "z.log_softmax(1)[:, 1]", "bce"),
        (2, "z[:, None].softmax(2).flatten(1)", "cross-entropy"),
        (1, "rt.cat([1 - z.sigmoid(), z.sigmoid()], 1)", "cross-entropy"),
    ],
)
def test_probabilities_behind_other_ops_are_not_normalized_again(width, head, loss, trainrt, data):
    x, layer = data[0], nn.Linear(4, width)
    export(Function(lambda x: eval(head, {"rt": rt, "z": layer(x)}), layer=layer), x)
    np.savez("data.npz", x=x, y=(y := (x[:, 0] > 0).astype(int)))
    out = trainrt(f"{FIT} --lr 0 --batch-size 90")
    logits = layer(x).astype(float)
    margins = logits[:, -1] - (logits[:, 0] if width == 2 else 0)
    expected = np.logaddexp(0, np.where(y, -margins, margins)).mean()
    assert f"loss {loss}\n" in out
    assert f"loss {expected:.4g}  accuracy {((margins > 0) == y).mean():.4g}" in out


def test_the_class_axis_is_that_of_the_softmax(trainrt, data, rng):
    x, y, layer = data[0], rng.integers(0, 3, (90, 3)), nn.Linear(4, 9)
    export(model := Function(lambda x: layer(x).reshape(-1, 3, 3).softmax(1), layer=layer), x)
    np.savez("data.npz", x=x, y=y)
    expected = -np.log(np.take_along_axis(model(x), y[:, None], 1)).mean()
    assert f"loss {expected:.4g}" in trainrt(f"{FIT} --lr 0 --batch-size 90")


def test_the_output_does_not_replace_weights(trainrt):
    trainrt(f"{FIT} --checkpoint run.safetensors")
    options = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    onnx.save(onnx.load("model.onnx"), "model.onnx", **options)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert_refused(trainrt, f"{FIT} --epochs 999999999 -o weights", "external data")
    assert_refused(trainrt, f"{FIT} --epochs 999999999 -o run.safetensors", "a checkpoint")
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_names_are_escaped(trainrt, data):
    export(nn.Linear(4, 3), data[0], inputs=["in\x1b[2J\nput"], outputs=["out\x1b[0m"])
    out = trainrt("explain model.onnx")
    assert r"input in\x1b[2J\nput: float32" in out
    np.savez("data.npz", x=data[0][:, :2], y=data[1])
    assert "\x1b" not in out + trainrt(FIT, 1)


def test_options_decide_about_ambiguous_tensors(trainrt, data, rng):
    layer, offset = nn.Linear(4, 3), nn.Buffer(normal(rng, 4))
    export(Function(lambda x: layer(x - offset), layer=layer, offset=offset), data[0])
    model = onnx.load("model.onnx")
    model.producer_name = "tf2onnx"
    for tensor in model.graph.initializer:
        tensor.doc_string = ""
    onnx.save(model, "model.onnx")
    assert_refused(trainrt, FIT, "['offset'] may be trained or fixed; name each in --parameters or")
    trainrt(f"{FIT} --buffers offset")
    assert changed() == ["layer.bias", "layer.weight"]


@pytest.mark.parametrize("dtype", [">f4", "<f2", ">f8"])
def test_reads_any_byte_order_and_layout(dtype, trainrt, data):
    x, y = data[0].astype("f2"), data[1]
    np.savez("data.npz", x=x.astype("f4"), y=y)
    expected = trainrt(FIT)
    np.savez_compressed("data.npz", x=np.asfortranarray(x.astype(dtype)), y=y.astype(">u2"))
    assert trainrt(FIT) == expected


def test_refuses_integers_that_the_input_type_cannot_hold(trainrt, data):
    layer = nn.Linear(4, 3)
    export(Function(lambda x: layer(x / 255), layer=layer), np.zeros((2, 4), np.uint8))
    np.savez("data.npz", x=np.full((90, 4), 256), y=data[1])
    assert_refused(trainrt, FIT, "takes uint8, from 0 to 255")
