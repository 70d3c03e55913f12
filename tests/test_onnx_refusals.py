"""Models that can't be imported, and files that are damaged."""

import pickle

import numpy as np
import onnx
import pytest

import trainrt as rt
from onnx_models import parsed, saved
from trainrt.interop.unsupported import UnsupportedModelError


def graph(body, **initializers):
    return parsed(f"g (float[N,3] x) => (float[] y) {{ {body} }}", **initializers)


def linear():
    return graph("y = MatMul(x, w)", w=np.eye(3, dtype=np.float32))


def external(**entries):
    model = linear()
    (tensor,) = model.graph.initializer
    tensor.ClearField("raw_data")
    tensor.data_location = tensor.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    return model


def test_one_error_lists_everything(tmp_path):
    model = graph(
        """a = Det(x)  b = Det(a)  c = com.example.Magic(b)  d = Cast<to=10>(c)  unread = NonZero(x)
        e = Resize<mode="cubic">(d, , s)  i = Cast<to=7>(x)  y = Reshape(e, i)""",
        s=np.float32([1, 2]),
    )
    with pytest.raises(UnsupportedModelError) as caught:
        rt.from_onnx(saved(model, tmp_path))
    assert set(caught.value.problems) == {
        ("Det", "a"),
        ("Det", "b"),
        ("com.example.Magic", "c"),
        ("Cast to float16", "d"),
        ("Resize with mode=cubic", "e"),
        ("Reshape whose shape depends on the data", "y"),
    }
    assert "Det: at a, b\n" in str(pickle.loads(pickle.dumps(caught.value)))


def test_opsets_out_of_range(tmp_path):
    cases = [
        (6, "y = Add<broadcast=1>(x, x)", "opset 6, which onnx.version_converter can't convert"),
        (6, "y = PRelu(x, x)", "PRelu as it was in opset 6"),
        (11, "y = com.example.Magic(x)", "com.example.Magic: at y"),
        (onnx.defs.onnx_opset_version() + 1, "y = Relu(x)", "the newest known is"),
    ]
    for opset, body, message in cases:
        model = parsed(f"g (float[N] x) => (float[N] y) {{ {body} }}", opset)
        with pytest.raises(UnsupportedModelError, match=message):
            rt.from_onnx(saved(model, tmp_path))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("h = ConstantOfShape(tall)  y = RNN<hidden_size=1>(x, w, w, , , h)", "1 direction"),
        ("z = ConstantOfShape(wide)  i = Cast<to=7>(z)  y = GatherND(x, i)", "more axes"),
    ],
)
def test_an_absurd_axis_is_not_looped_over(body, message, tmp_path):
    model = graph(body, tall=[10**9, 1, 1], wide=[10**9], w=np.ones((1, 1, 1), np.float32))
    with pytest.raises(ValueError, match=message):
        rt.from_onnx(saved(model, tmp_path))(np.ones((2, 3)))


def test_every_truncation_is_refused(tmp_path):
    data, path = linear().SerializeToString(), tmp_path / "model.onnx"
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(ValueError, match="truncated"):
            rt.from_onnx(path)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Add(x, y)  y = Relu(a)", "cycle: a <- y <- a"),
        ("y = Add(x, y)", "cycle"),
        ("y = Add(x, ghost)", "'ghost', which nothing defines"),
        ("y = Relu(x)  y = Exp(x)", "'y' is defined twice"),
        ("y = Add(x)", "input size 1"),
        ("y = Concat(x, x)", "'axis' is missing"),
    ],
)
def test_malformed_graphs(body, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        rt.from_onnx(saved(graph(body), tmp_path))


def test_nodes_may_come_in_any_order(tmp_path):
    model = rt.from_onnx(saved(graph("y = Neg(a)  a = Abs(x)"), tmp_path))
    assert model(np.array([[1, -2, 3]])).tolist() == [[-1, -2, -3]]


def with_functions(bodies):
    header = '<domain: "own", opset_import: ["": 18, "own": 1]>'
    functions = "".join(f"{header} f{n} (a) => (b) {{ {body} }}" for n, body in enumerate(bodies))
    model = parsed(f"g (float[N] x) => (float[N] y) {{ y = own.f0(x) }} {functions}")
    model.opset_import.add(domain="own", version=1)
    return model


def test_functions(tmp_path):
    def doubling(depth):
        calls = [f"t = own.f{n + 1}(a)  b = own.f{n + 1}(t)" for n in range(depth)]
        return saved(with_functions([*calls, "b = Add(a, a)"]), tmp_path)

    assert rt.from_onnx(doubling(2))(np.ones(2)).tolist() == [16, 16]
    with pytest.raises(ValueError, match="expand to more than"):
        rt.from_onnx(doubling(40))
    with pytest.raises(ValueError, match="functions form a cycle"):
        rt.from_onnx(saved(with_functions(["b = own.f0(a)"]), tmp_path))


@pytest.mark.parametrize("location", ["../data", "{outside}", "link"])
def test_external_data_outside_the_folder(location, tmp_path):
    (outside := tmp_path / "data").write_bytes(bytes(36))
    (folder := tmp_path / "model").mkdir()
    (folder / "link").symlink_to(outside)
    with pytest.raises(ValueError, match="outside the model's folder"):
        rt.from_onnx(saved(external(location=location.format(outside=outside)), folder))


def test_external_data_linked_as_in_a_download_cache(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshot").mkdir()
    (blobs / "1f").write_bytes(bytes(36))
    (snapshot / "data").symlink_to(blobs / "1f")
    (snapshot / "model.onnx").symlink_to(saved(external(location="data"), blobs))
    assert not rt.from_onnx(snapshot / "model.onnx").w.numpy().any()


@pytest.mark.parametrize(
    ("entries", "error", "message"),
    [
        ({"location": "absent"}, FileNotFoundError, "'absent', which is missing"),
        ({"location": "data", "offset": 4}, ValueError, "may be truncated"),
        ({"location": "data", "offset": -4}, ValueError, "expected a whole offset"),
        ({"location": "data", "length": 10**15}, ValueError, "36 bytes"),
    ],
)
def test_external_data_that_does_not_fit(entries, error, message, tmp_path):
    (tmp_path / "data").write_bytes(bytes(36))
    with pytest.raises(error, match=message):
        rt.from_onnx(saved(external(**entries), tmp_path))


@pytest.mark.parametrize("dims", [[10**9, 10**9], [2**62, 2**62], [-1, 9], [1] * 40 + [9]])
@pytest.mark.parametrize("model", [linear(), external(location="data")], ids=["inside", "external"])
def test_absurd_declared_sizes(model, dims, tmp_path):
    (tmp_path / "data").write_bytes(bytes(36))
    model = onnx.ModelProto.FromString(model.SerializeToString())
    model.graph.initializer[0].dims[:] = dims
    with pytest.raises(ValueError, match=r"tensor 'w' .* shape"):
        rt.from_onnx(saved(model, tmp_path))


@pytest.mark.parametrize(
    "body",
    [
        "z = ConstantOfShape(huge)  s = Cast<to=7>(z)  y = Reshape(x, s)",
        "y = ConstantOfShape(huge)",
        "y = Tile(x, huge)",
    ],
)
def test_absurd_computed_sizes(body, tmp_path):
    model = rt.from_onnx(saved(graph(body, huge=[10**9, 10**9]), tmp_path))
    with pytest.raises((ValueError, MemoryError), match=r"elements|memory|bytes|allocate|large"):
        model(np.ones((2, 3)))
