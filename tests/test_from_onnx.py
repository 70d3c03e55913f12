import copy
import math
import pickle
import subprocess
import sys
from collections import Counter
from functools import partial

import numpy as np
import onnx
import pytest
import torch
from torch import nn as tnn

import trainrt as rt
from onnx_models import assert_as_onnxruntime, exported, parsed, saved
from trainrt import optim
from trainrt.nn import functional as F


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def trainer_for(model):
    return rt.Trainer(model, F.mse_loss, optim.SGD(model.parameters(), lr=0.1))


def kinds(model, *inputs):
    plan = trainer_for(model).explain(inputs, model(*inputs))
    return Counter(op.kind for op in plan.ops)


class Block(tnn.Module):
    def __init__(self, masking, approximate="none"):
        super().__init__()
        self.masking, self.gelu = masking, tnn.GELU(approximate)
        self.words, self.positions = tnn.Embedding(11, 8), tnn.Embedding(16, 8)
        self.norm, self.qkv, self.out = tnn.LayerNorm(8), tnn.Linear(8, 24), tnn.Linear(8, 3)

    def forward(self, ids):
        N, L = ids.shape
        x = self.norm(self.words(ids) + self.positions(torch.arange(L)))
        q, k, v = self.qkv(x).view(N, L, 3, 2, 4).permute(2, 0, 3, 1, 4).unbind(0)
        padding = (ids == 0)[:, None, None]
        scores = q @ k.transpose(2, 3) / 2
        if self.masking == "sdpa":
            y = tnn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        elif self.masking == "fill":
            y = scores.masked_fill(padding, -1e30).softmax(-1) @ v
        else:
            y = (scores + padding.to(x.dtype) * -1e4).softmax(-1) @ v
        return self.out(self.gelu(y.transpose(1, 2).reshape(N, L, -1)))


class Recurrent(tnn.Module):
    def __init__(self, layer):
        super().__init__()
        self.rnn = layer(4, 5, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.rnn(x)[0]


def convolutional():
    model = tnn.Sequential(
        tnn.Conv2d(3, 4, 3, padding=1),
        tnn.BatchNorm2d(4),
        tnn.PReLU(),
        tnn.MaxPool2d(2),
        tnn.Upsample(scale_factor=2, mode="bilinear"),
        tnn.ConvTranspose2d(4, 4, 3, 2, 1),
        tnn.GroupNorm(2, 4),
        tnn.SiLU(),
        tnn.AdaptiveAvgPool2d(1),
        tnn.Flatten(),
        tnn.Linear(4, 1),
    )
    model(torch.randn(4, 3, 6, 6))  # moves the running statistics
    return model


def tokens(rng, rows, length):
    ids = rng.integers(0, 11, (rows, length))
    ids[:, 0] = 1
    return ids


MODELS = {
    "added mask": (partial(Block, "add"), tokens),
    "filled mask": (partial(Block, "fill", "tanh"), tokens),
    "sdpa": (partial(Block, "sdpa"), tokens),
    "convolutional": (convolutional, lambda rng, n, size: normal(rng, n, 3, size, 6)),
    **{
        layer.__name__: (partial(Recurrent, layer), lambda rng, n, t: normal(rng, n, t, 4))
        for layer in (tnn.RNN, tnn.LSTM, tnn.GRU)
    },
}


def assert_trains_as(model, reference, x, rng):
    reference = copy.deepcopy(reference).double()
    y, trainer = normal(rng, *copy.deepcopy(model)(x).shape), trainer_for(model)
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.1)
    inputs = torch.from_numpy(x.astype(np.float64) if x.dtype.kind == "f" else x)
    for _ in range(3):
        optimizer.zero_grad()
        loss = tnn.functional.mse_loss(reference(inputs), torch.from_numpy(y).double())
        loss.backward()
        optimizer.step()
        assert trainer.step(x, y) == pytest.approx(loss.item(), rel=1e-4)
    for name, array in model.state_dict().items():
        np.testing.assert_allclose(array, reference.state_dict()[name], atol=2e-5, err_msg=name)


@pytest.mark.parametrize("name", MODELS)
def test_exported_models_at_other_sizes(name, rng, tmp_path):
    build, data = MODELS[name]
    reference = build()
    path = exported(reference, data(rng, 2, 6), tmp_path, (0, 2 if name == "convolutional" else 1))
    model = rt.from_onnx(path)
    assert dict(model.named_parameters()).keys() == dict(reference.named_parameters()).keys()
    for rows, length in (1, 4), (5, 7):
        assert_as_onnxruntime(model, path, x=data(rng, rows, length))
    x = data(rng, 3, 5)
    np.testing.assert_allclose(rt.compile(model, kernels="onednn")(x), model(x), atol=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_steps_and_a_round_trip(name, rng, tmp_path):
    build, data = MODELS[name]
    reference, x = build(), data(rng, 5, 7)
    model = rt.from_onnx(exported(reference, x, tmp_path))
    rt.set_num_threads(2)
    assert_trains_as(model.train(), reference.train(), x, rng)
    rt.to_onnx(model.eval(), (x,), tmp_path / "again.onnx")
    again = rt.from_onnx(tmp_path / "again.onnx")
    assert dict(again.named_parameters()).keys() == dict(model.named_parameters()).keys()
    assert (again.input_names, again.output_names) == (["x"], model.output_names)
    assert dict(again.named_buffers()).keys() == dict(model.named_buffers()).keys()
    np.testing.assert_allclose(again(x[:3]), model(x[:3]), atol=1e-5)


@pytest.mark.parametrize("masking", ["add", "fill", "sdpa"])
def test_decomposed_layers_are_recognised(masking, rng, tmp_path, compilations):
    x = tokens(rng, 3, 6)
    block = Block(masking, "tanh" if masking == "fill" else "none")
    model = rt.from_onnx(exported(block, x, tmp_path, (0, 1)))
    model(x)
    model(tokens(rng, 4, 9))
    assert len(compilations) == 1  # the sizes stayed symbolic
    found = kinds(model, x)
    assert found["scaled_dot_product_attention"] == found["layer_norm"] == 1
    assert found["linear"] == 2
    assert found["gelu"] + found["gelu_tanh"] == 1
    assert not found.keys() & {"softmax", "erf", "tanh", "matmul", "mean"}
    assert "/qkv/MatMul" in [op.name for op in trainer_for(model).explain(x, model(x)).ops]


def test_a_row_that_is_all_filled_in(rng, tmp_path):
    reference, x = Block("fill"), tokens(rng, 3, 6)
    x[1] = 0
    assert_trains_as(rt.from_onnx(exported(reference, x, tmp_path)), reference, x, rng)


ATTENTION = """g (float[N,3,4] q, float[N,4,3] k, float[N,3,3] v, float[{mask}] m) => ({outputs}) {{
    s = MatMul(q, k)  t = Add(s, m)  p = Softmax<axis={axis}>(t)  y = MatMul(p, v) }}"""


@pytest.mark.parametrize(
    ("mask", "axis", "outputs", "opset"),
    [
        ((2, 1, 3), -1, "float[N,3,3] y", 13),
        ((2, 1, 3), 1, "float[N,3,3] y", 13),
        ((2, 1, 3), 1, "float[N,3,3] y", 11),
        ((5, 2, 3, 3), -1, "float[5,N,3,3] y", 13),
        ((3,), -1, "float[N,3,3] y, float[N,3,3] p", 13),
    ],
)
def test_what_only_looks_like_attention(mask, axis, outputs, opset, rng, tmp_path):
    text = ATTENTION.format(mask=",".join(map(str, mask)), axis=axis, outputs=outputs)
    path = saved(parsed(text, opset), tmp_path)
    m = normal(rng, *mask)
    m[0] = np.finfo(np.float32).min  # hides every key, which leaves them all equally likely
    q, k, v = normal(rng, 2, 3, 4), normal(rng, 2, 4, 3), normal(rng, 2, 3, 3)
    assert_as_onnxruntime(rt.from_onnx(path), path, q=q, k=k, v=v, m=m)


@pytest.mark.parametrize(
    ("first", "second", "scale"),
    [([2], [2], (4,)), ([1], [1], (3, 1)), ([2], [1], (4,)), ([1, 2], [1, 2], (4,))],
)
def test_what_only_looks_like_layer_norm(first, second, scale, rng, tmp_path):
    text = f"""g (float[N,3,4] x) => (float[N,3,4] y) {{
        m = ReduceMean<axes={first}>(x)  d = Sub(x, m)  s = Mul(d, d)
        v = ReduceMean<axes={second}>(s)  e = Add(v, eps)  r = Sqrt(e)  n = Div(d, r)
        y = Mul(w, n) }}"""
    path = saved(parsed(text, 13, eps=np.float32(0.1), w=normal(rng, *scale)), tmp_path)
    assert_as_onnxruntime(rt.from_onnx(path), path, x=normal(rng, 2, 3, 4))


@pytest.mark.parametrize("direction", ["reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op", "gates", "setting"),
    [("RNN", 1, ""), ("LSTM", 4, ""), ("GRU", 3, ""), ("GRU", 3, ", linear_before_reset=1")],
)
def test_recurrent_layers_with_lengths(op, gates, setting, direction, rng, tmp_path):
    D = 1 + (direction == "bidirectional")
    text = f"""g (float[T,N,4] x, int32[N] n, float[{D},N,5] h) => (float[] y, float[] last) {{
        y, last = {op}<hidden_size=5, direction="{direction}"{setting}>(x, W, R, B, n, h) }}"""
    shapes = {"W": (gates * 5, 4), "R": (gates * 5, 5), "B": (gates * 10,)}
    weights = {name: normal(rng, D, *shape) / 2 for name, shape in shapes.items()}
    path = saved(parsed(text, **weights), tmp_path)
    inputs = {"x": normal(rng, 6, 4, 4), "n": np.int32([6, 1, 4, 0]), "h": normal(rng, D, 4, 5)}
    assert_as_onnxruntime(rt.from_onnx(path), path, **inputs)


@pytest.mark.parametrize(
    "body",
    [
        'y = Einsum<equation="nchw,nchv->nwv">(x, x)',
        "y = MaxPool<kernel_shape=[3,2], strides=[2,2], pads=[2,0,0,1], ceil_mode=1>(x)",
        "y = AveragePool<kernel_shape=[3,2], strides=[2,2], pads=[2,0,0,1], ceil_mode=1>(x)",
        'y = AveragePool<kernel_shape=[2,2], strides=[2,1], auto_pad="SAME_LOWER">(x)',
        'y = Conv<strides=[2,3], auto_pad="SAME_UPPER">(x, w)',
        "y = ConvTranspose<strides=[2,1], pads=[1,0,0,1]>(x, w)",
        "s = Shape(x)  r = Slice(s, last, lowest, zero, last)  y = Reshape(x, r)",
        """s = Shape<start=2>(x)  n = ReduceProd(s)  h = Neg(n)  d = Div(h, four)  e = Abs(d)
        f = Flatten<axis=2>(x)  y = Slice(f, zero, e, last)""",
        "s = Shape(x)  f = Cast<to=1>(s)  r = Sqrt(f)  t = ReduceSum<keepdims=0>(r)  y = Div(x, t)",
        "s = Shape(x)  m = Mod(s, four)  c = Clip(m, two)  y = Tile(x, c)",
        "s = Shape(x)  a, b = Split<num_outputs=2>(s)  c = Concat<axis=0>(b, a)  y = Reshape(x, c)",
    ],
)
def test_ops_as_onnxruntime(body, rng, tmp_path):
    numbers = {"last": [-1], "lowest": [-(2**63)], "zero": [0], "four": [4], "two": 2}
    text = f"g (float[N,3,H,W] x) => (float[] y) {{ {body} }}"
    path = saved(parsed(text, w=normal(rng, 3, 3, 2, 3), **numbers), tmp_path)
    model = rt.from_onnx(path)
    for shape in (2, 3, 5, 7), (4, 3, 6, 9), (1, 3, 8, 4):
        assert_as_onnxruntime(model, path, x=normal(rng, *shape))


@pytest.fixture
def small(rng, tmp_path):
    text = """g (float[N,3] x, int64[N] i) => (float[N,3] y) {
        a = MatMul(x, w)  b = Add(bias, a)  c = BatchNormalization(b, scale, shift, mean, var)
        d = Mul(c, half)  e = Add(d, mask)  f = Gather(w, i)  g = Dropout(f)  y = Add(e, g) }"""
    vectors = {name: 1 + normal(rng, 3) ** 2 for name in ("bias", "scale", "shift", "mean", "var")}
    mask = np.float32([0, 0, -1e4])
    model = parsed(text, w=normal(rng, 3, 3), half=np.float32([0.5]), mask=mask, **vectors)
    names = {"w": "onnx::MatMul_7", "bias": "layers.0.bias", "scale": "train", "mean": "bn.mean"}
    for tensor in model.graph.initializer:
        tensor.name = names.get(tensor.name, tensor.name)
    for node in model.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
    return saved(model, tmp_path), {"x": normal(rng, 4, 3), "i": np.array([0, 2, -1, 1])}


def test_what_becomes_a_parameter(small):
    model = rt.from_onnx(small[0])
    weights = {"onnx::MatMul_7", "layers.0.bias", "train", "shift"}
    assert dict(model.named_parameters()).keys() == weights
    assert model.state_dict().keys() == weights | {"bn.mean", "var"}
    assert (model.input_names, model.output_names) == (["x", "i"], ["y"])
    assert [(name, list(parameters)) for name, parameters in model.weighted_layers()] == [
        ("a", ["onnx::MatMul_7", "layers.0.bias"]),
        ("c", ["train", "shift"]),
        ("f", ["onnx::MatMul_7"]),
    ]


def test_rotary_frequencies_do_not_train_but_fourier_features_do(rng, tmp_path):
    text = """g (int64[N,1] position, float[N,1] x) => (float[N,4] y) {
        p = Cast<to=1>(position)  a = Mul(p, fixed)  b = Mul(x, learned)
        c = Cos(a)  s = Sin(b)  y = Add(c, s) }"""
    model = rt.from_onnx(
        saved(parsed(text, fixed=normal(rng, 4), learned=normal(rng, 4)), tmp_path)
    )
    assert [name for name, _ in model.named_parameters()] == ["learned"]
    assert [name for name, _ in model.named_buffers()] == ["fixed"]


def test_equal_vectors_are_separate_and_equal_matrices_are_tied(rng, tmp_path):
    text = """g (float[N,3] x) => (float[N,3] y) {
        w2 = Identity(w)  b2 = Identity(b)  h = Gemm(x, w, b)  y = Gemm(h, w2, b2) }"""
    model = rt.from_onnx(saved(parsed(text, w=normal(rng, 3, 3), b=normal(rng, 3)), tmp_path))
    assert model.state_dict().keys() == {"w", "b", "b2"}
    assert model.b is not model.b2


def test_freezing_a_layer_reaches_its_unnamed_weight(small):
    for freeze in lambda m: m.layers[0].requires_grad_(False), lambda m: rt.freeze(m, "layers"):
        freeze(model := rt.from_onnx(small[0]))
        trainable = {name for name, p in model.named_parameters() if p.requires_grad}
        assert trainable == {"train", "shift"}


def test_modes(small):
    path, inputs = small
    model = rt.from_onnx(path)
    assert_as_onnxruntime(model, path, **inputs)
    mean = model.bn.mean.numpy()
    model.train().bn.eval()
    assert not np.array_equal(model(**inputs), model(**inputs))
    np.testing.assert_array_equal(model.bn.mean.numpy(), mean)
    model.train()(**inputs)
    assert not np.array_equal(model.bn.mean.numpy(), mean)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_independent(clone, small):
    path, inputs = small
    model = rt.from_onnx(path)
    before = model(**inputs)
    twin = clone(model)
    trainer_for(model).step(inputs, before + 1)
    np.testing.assert_array_equal(twin(**inputs), before)
    assert not np.array_equal(model(**inputs), before)


def test_external_data_and_no_torch(small, tmp_path):
    path = tmp_path / "external.onnx"
    onnx.save(onnx.load(small[0]), path, save_as_external_data=True, size_threshold=0)
    np.testing.assert_array_equal(
        rt.from_onnx(path)(**small[1]), rt.from_onnx(small[0])(**small[1])
    )
    script = (
        "import sys, trainrt as rt; assert 'onnx' not in sys.modules;"
        "rt.from_onnx(sys.argv[1]); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True)


def test_bad_inputs(small):
    model, (x, i) = rt.from_onnx(small[0]), small[1].values()
    with pytest.raises(TypeError, match=r"takes the inputs \['x', 'i'\].*\['j'\]"):
        model(x, j=i)
    with pytest.raises(ValueError, match=r"input 'x': expected the shape \('N', 3\), got \(4, 2\)"):
        model(x[:, :2], i)
    with pytest.raises(TypeError, match="input 'i': expected int64, got floats"):
        model(x, i / 2)
    np.testing.assert_array_equal(model(x.astype(float), i.astype(np.int8)), model(x, i))


def test_a_fixed_batch_is_free_unless_it_is_built_in(tmp_path):
    text = "g (float[1,4] x) => (float[1,4] y) {{ y = {} }}"
    x = np.ones((3, 4))
    assert rt.from_onnx(saved(parsed(text.format("Exp(x)")), tmp_path))(x) == pytest.approx(
        x * math.e
    )
    model = rt.from_onnx(saved(parsed(text.format("Reshape(x, s)"), s=[1, -1]), tmp_path))
    with pytest.raises(ValueError, match="export it with a dynamic batch axis"):
        model(x)


def test_ops_are_registered_under_lazy_imports(small):
    """Python 3.14 ignores the option."""
    script = "import sys, trainrt as rt; assert rt.from_onnx(sys.argv[1]).weighted_layers()"
    subprocess.run([sys.executable, "-X", "lazy_imports=all", "-c", script, small[0]], check=True)


def test_a_cast_to_int32_wraps(tmp_path):
    text = """g (int64[n] x) => (int64[n] y, int64[n] z) {
        narrow = Cast<to = 6>(x)
        y = Cast<to = 7>(narrow)
        narrow_stored = Cast<to = 6>(stored)
        wide_stored = Cast<to = 7>(narrow_stored)
        z = Add(y, wide_stored)
    }"""
    path = saved(parsed(text, stored=np.int64([2**32 + 5])), tmp_path)
    x = np.int64([0, -1, 2**31 - 1, 2**31, -(2**31) - 1, 2**40 + 3])
    y, z = rt.from_onnx(path)(x)
    np.testing.assert_array_equal(y, x.astype(np.int32))
    np.testing.assert_array_equal(z, y + 5)
