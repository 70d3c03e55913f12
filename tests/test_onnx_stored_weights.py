"""Files in the styles of tf2onnx and Paddle2ONNX, and in old opsets."""

import pickle

import numpy as np
import onnx
import pytest
import torch

import trainrt as rt
from onnx_models import assert_as_onnxruntime, parsed, saved
from oracle import normal
from trainrt.interop.from_onnx import AmbiguousWeightsError

ONES, ZEROS = np.ones(3, np.float32), np.zeros(3, np.float32)


@pytest.fixture
def save_graph(tmp_path):
    def save(body, producer="", opset=13, shape="N,3", constants=None, **initializers):
        text = f"g (float[{shape}] x) => (float[] y) {{ {body} }}"
        model = parsed(text, opset, **initializers)
        model.producer_name = producer
        for name, array in (constants or {}).items():
            tensor = onnx.numpy_helper.from_array(np.asarray(array))
            model.graph.node.insert(0, onnx.helper.make_node("Constant", [], [name], value=tensor))
        return saved(model, tmp_path)

    return save


def get_parameter_names(model):
    return set(dict(model.named_parameters()))


def test_weights_in_constant_nodes_train(save_graph, rng):
    body = """a = MatMul(x, w)  b = Add(a, c)  d = BatchNormalization(b, s, t, m, v)
        e = Mul(d, mask)  y = Mul(e, half)"""
    constants = {"w": normal(rng, 3, 3), "c": ZEROS, "s": ONES, "t": ZEROS, "m": ZEROS, "v": ONES}
    constants |= {"mask": np.float32([1, 0, 1]), "half": np.float32([0.5])}
    model = rt.from_onnx(save_graph(body, opset=11, constants=constants))
    assert get_parameter_names(model) == {"w", "c", "s", "t"}
    model.train()(normal(rng, 4, 3))
    assert dict(model.named_buffers()).keys() == {"m", "v"}
    assert model.m.numpy().any()


def test_a_matrix_in_a_constant_node_beside_initializers_needs_a_decision(save_graph, rng):
    body = "a = MatMul(x, first)  y = MatMul(a, second)"
    path = save_graph(body, constants={"second": normal(rng, 3, 3)}, first=normal(rng, 3, 3))
    with pytest.raises(AmbiguousWeightsError, match=r"\['second'\] are in Constant nodes") as error:
        rt.from_onnx(path)
    assert str(pickle.loads(pickle.dumps(error.value))) == str(error.value)
    assert get_parameter_names(rt.from_onnx(path, parameters="second")) == {"first", "second"}
    assert get_parameter_names(rt.from_onnx(path, buffers="*", parameters="first")) == {"first"}


def test_constants_of_an_exported_model_stay_constants(tmp_path, rng):
    class Projection(rt.nn.Module):
        def forward(self, x):
            return x @ matrix

    matrix = normal(rng, 3, 3)
    rt.to_onnx(Projection(), normal(rng, 2, 3), tmp_path / "model.onnx")
    assert not get_parameter_names(rt.from_onnx(tmp_path / "model.onnx"))


def test_merged_biases_follow_their_matrices(save_graph, rng):
    body = """a = MatMul(x, u)  b = Add(a, zeros)  c = MatMul(b, v)  d = Add(c, zeros)
        e = MatMul(d, u)  y = Add(e, zeros)"""
    path = save_graph(body, "tf2onnx", u=normal(rng, 3, 3), v=normal(rng, 3, 3), zeros=ZEROS)
    layers = [list(parameters) for _, parameters in rt.from_onnx(path).weighted_layers()]
    assert layers == [["u", "zeros"], ["v", "zeros_1"], ["u", "zeros"]]


def test_identical_norms_need_a_decision(save_graph):
    body = "a = BatchNormalization(x, p, q, q, p)  y = BatchNormalization(a, p, q, q, p)"
    path = save_graph(body, "tf2onnx", p=ONES, q=ZEROS)
    with pytest.raises(AmbiguousWeightsError, match=r"\['p', 'q'\].*untied="):
        rt.from_onnx(path)
    for argument, count in ("tied", 2), ("untied", 4):
        model = rt.from_onnx(path, **{argument: ["p", "q"]})
        assert len(list(model.parameters())) == len(list(model.buffers())) == count


def test_a_transposed_copy_is_tied(save_graph, rng):
    matrix = normal(rng, 3, 2)
    path = save_graph("a = MatMul(x, u)  y = MatMul(a, v)", "tf2onnx", u=matrix, v=matrix.T)
    assert get_parameter_names(rt.from_onnx(path)) == {"u"}
    assert get_parameter_names(rt.from_onnx(path, untied="v")) == {"u", "v"}


def test_input_normalization_needs_a_decision(save_graph, rng):
    body = "a = Sub(x, center)  y = MatMul(a, u)"
    path = save_graph(body, "tf2onnx", center=normal(rng, 3), u=normal(rng, 3, 3))
    with pytest.raises(AmbiguousWeightsError, match=r"\['center'\] may be trained or fixed"):
        rt.from_onnx(path)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"buffers": "absent"}, ValueError, "'absent' in buffers matches no"),
        ({"tied": "w*", "untied": "*"}, ValueError, "matches both tied and untied"),
        ({"parameters": True}, TypeError, "expected parameters to be a name"),
    ],
)
def test_rejects_arguments(arguments, error, message, save_graph, rng):
    with pytest.raises(error, match=message):
        rt.from_onnx(save_graph("y = MatMul(x, w)", w=normal(rng, 3, 3)), **arguments)


@pytest.mark.parametrize("training", [False, True])
def test_computed_statistics_have_gradients(training, save_graph, rng):
    body = """h = MatMul(x, w)  t = Transpose(h)  m = ReduceMean<axes=[0], keepdims=0>(t)
        d = Sub(t, m)  s = Mul(d, d)  v = ReduceMean<axes=[0], keepdims=0>(s)
        n = BatchNormalization(t, ones, zeros, m, v)  y = Transpose(n)"""
    x, weight, cotangent = normal(rng, 3, 3), normal(rng, 3, 5), normal(rng, 3, 5)
    model = rt.from_onnx(save_graph(body, "tf2onnx", w=weight, ones=ONES, zeros=ZEROS))
    optimizer = rt.optim.SGD(model.train(training).parameters())
    _, gradients = rt.Trainer(model, lambda a, b: (a * b).sum(), optimizer).gradients(x, cotangent)
    reference = torch.tensor(weight).double().requires_grad_()
    output = torch.nn.functional.layer_norm(torch.tensor(x).double() @ reference, [5])
    output.backward(torch.tensor(cotangent))
    assert gradients.keys() == {"w"}
    np.testing.assert_allclose(gradients["w"], reference.grad, atol=1e-4)


def test_a_frozen_norm_in_a_training_file_keeps_its_statistics(save_graph, rng):
    body = """a = BatchNormalization(x, s, t, m, v)
        y, p, q = BatchNormalization<training_mode=1>(a, s2, t2, m2, v2)"""
    arrays = {name + suffix: 1 + normal(rng, 3) ** 2 for name in "stmv" for suffix in ("", "2")}
    model = rt.from_onnx(save_graph(body, opset=15, **arrays))
    model(normal(rng, 4, 3))
    state = model.state_dict()
    assert {name for name in arrays if (state[name] != arrays[name]).any()} == {"m2", "v2"}


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, 'y = Upsample<scales=[1., 1., 2., 2.], mode="linear">(x)'),
        (9, "y = Upsample(x, scales)"),
        (9, "y = Clip<min=0.1>(x)"),
        (9, "y = Pad<pads=[0, 0, 1, 0, 0, 0, 2, 1], value=2.>(x)"),
        (9, "y = Slice<starts=[1], ends=[3], axes=[2]>(x)"),
        (9, "a = Conv(x, w)  y, mask = Dropout<ratio=0.3>(a)"),
        (10, "y = Resize(x, scales)"),
        (11, "y = Softmax(x)"),
        (11, "y = LogSoftmax<axis=2>(x)"),
        (11, "y = Hardmax(x)"),
        (11, "y = Abs(b)  b = Squeeze<axes=[1]>(a)  a = ReduceSum<axes=[1]>(x)"),
    ],
)
def test_old_opsets_are_converted(opset, body, save_graph, rng):
    arrays = {"scales": np.float32([1, 1, 2, 3]), "w": normal(rng, 2, 3, 2, 2)}
    path = save_graph(body, opset=opset, shape="N,3,4,5", **arrays)
    assert_as_onnxruntime(rt.from_onnx(path), path, x=normal(rng, 2, 3, 4, 5))


@pytest.mark.parametrize("transformation", ["asymmetric", "half_pixel", "align_corners"])
@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
def test_resize_picks_onnxruntimes_pixels(transformation, rounding, save_graph):
    attributes = f'coordinate_transformation_mode="{transformation}", nearest_mode="{rounding}"'
    for old, new in (26, 22), (14, 46), (6, 74), (20, 6), (3, 21), (2, 82), (30, 18):
        body = f"y = Resize<{attributes}>(x, , , sizes)"
        path = save_graph(body, shape="1,1,1,W", sizes=[1, 1, 1, new])
        x = np.arange(old, dtype=np.float32).reshape(1, 1, 1, old)
        assert_as_onnxruntime(rt.from_onnx(path), path, x=x)


def test_empty_index_tuples_address_the_whole_tensor(save_graph, rng):
    x, indices = normal(rng, 2, 3), np.zeros((2, 4, 0), np.int64)
    model = rt.from_onnx(save_graph("y = GatherND<batch_dims=1>(x, i)", opset=29, i=indices))
    np.testing.assert_array_equal(model(x), np.repeat(x[:, None], 4, 1))
    updates = normal(rng, 2, 4, 2, 3)
    body = 'y = ScatterND<reduction="add">(x, i, u)'
    model = rt.from_onnx(save_graph(body, opset=29, i=indices, u=updates))
    np.testing.assert_allclose(model(x), x + updates.sum((0, 1)), atol=1e-5)


@pytest.mark.parametrize("producer", ["", "PaddlePaddle"])
def test_a_scalar_variable_trains_and_a_scalar_of_a_formula_does_not(producer, save_graph, rng):
    body = """a = MatMul(x, w)  b = Mul("block_0.w_0", a)  c = Add(b, "block_0.w_1")
        y = Add(c, three)"""
    constants = {"w": normal(rng, 3, 3), "three": np.float32([3])}
    constants |= {"block_0.w_0": np.float32([1.3]), "block_0.w_1": np.float32([0.6])}
    model = rt.from_onnx(save_graph(body, producer, constants=constants))
    assert get_parameter_names(model) == {"w", "block_0.w_0", "block_0.w_1"}


@pytest.mark.parametrize(("feature_count", "expected"), [(1, {"w", "c"}), (3, {"w"})])
def test_one_number_is_a_bias_only_for_one_feature(feature_count, expected, save_graph, rng):
    body = "a = MatMul(x, w)  y = Add(a, c)"
    path = save_graph(body, w=normal(rng, 3, feature_count), c=np.float32([0.3]))
    assert get_parameter_names(rt.from_onnx(path)) == expected


def test_a_weight_that_is_named_as_a_buffer_does_not_train(save_graph, rng):
    body = "a = MatMul(x, basis_buffer)  y = MatMul(a, w)"
    path = save_graph(body, "pytorch", basis_buffer=normal(rng, 3, 3), w=normal(rng, 3, 3))
    assert get_parameter_names(rt.from_onnx(path)) == {"w"}
