"""Every op that tracing can record gives the same result in onnxruntime."""

import importlib
import os
import pkgutil
import re
import warnings
from pathlib import Path

import numpy as np
import pytest

import test_losses as losses
import test_tensor_functions as functions
import trainrt as rt
from cases import as_function, used
from onnx_export_helpers import Function, assert_same, check_export, run, session_of
from oracle import TRAINRT, normal, twin_models
from random_graphs import RandomGraph
from test_layers import ACTIVATIONS
from test_random_graphs import is_defined
from trainrt import nn
from trainrt.graph import Op
from trainrt.interop.to_onnx.rules import RULES
from trainrt.interop.to_onnx.rules.pointwise import CASTS, FORMULAS
from trainrt.nn import functional as F

SEEDS = range(*map(int, os.environ.get("TRAINRT_GRAPH_SEEDS", "0:80").split(":")))
any_sizes = pytest.mark.filterwarnings("ignore:to_onnx. the model's code")

# Ops that a traced forward never holds, or that no output depends on.
NEVER_EXPORTED = {
    *("Placeholder", "Output", "Assign", "Update", "SparseUpdate", "_LastWriter"),
    *("CheckFinite", "CheckAssigned", "CheckUpdate", "CheckSparseUpdate"),
    *("AssignSlice", "AssignElements", "MatchPositions", "StridedPositions"),
    *("FusedLoop", "Pack", "PackFilters", "FoldNorm", "TakeRows", "JoinRows", "StackPartialSums"),
    *("OuterSum", "ScatterAdd", "SumRows", "BlockSums", "ConvolutionWeights", "_Narrow"),
}


def concrete_ops(base):
    for op in base.__subclasses__():
        if op.__module__.startswith("trainrt."):
            yield from concrete_ops(op)
            if op in RULES or not op.__subclasses__():
                yield op


def test_every_op_has_a_rule():
    for module in pkgutil.walk_packages(rt.ops.__path__, "trainrt.ops."):
        importlib.import_module(module.name)
    traced = {
        op
        for op in concrete_ops(Op)
        if op.__name__ not in NEVER_EXPORTED
        and not op.__name__.endswith("Backward")
        and "stock" not in op.__module__.split(".")
    }
    assert traced == set(RULES)


def test_every_loop_instruction_has_a_formula():
    source = (Path(__file__).parents[1] / "src/onednn_ext/fused/instructions.cpp").read_text()
    instructions = set(re.findall(r'\{"(\w+)(?:\.int)?",', source))
    forward = {name for name in instructions if not re.search("_gradient$|^only_if_", name)}
    assert forward | {"hardtanh", "leaky_relu"} == FORMULAS.keys() | CASTS


def check_source(source, arrays, path):
    arrays = used(source, arrays)
    function = as_function(source, arrays)
    check_export(Function(lambda *xs: function(TRAINRT, *xs)), path, tuple(arrays.values()))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@any_sizes
@pytest.mark.parametrize("source", functions.CASES)
def test_tensor_functions(source, path):
    check_source(source, functions.ARRAYS, path)


@any_sizes
@pytest.mark.parametrize("source", losses.LOSSES)
def test_losses(source, path):
    check_source(losses.WEIGHTS + source.replace("R)", "reduction='none')"), losses.ARRAYS, path)


def test_elementwise_functions(path, rng):
    def everything(x, y):
        unary = [getattr(rt, name)(x) for name in functions.UNARY]
        return unary, [getattr(rt, name)(x, y) for name in functions.BINARY]

    check_export(Function(everything), path, (normal(rng, 5, 7), normal(rng, 7)))


def test_activations(path, rng):
    layers = nn.ModuleList([eval(f"nn.{layer}") for layer in ACTIVATIONS])
    model = Function(lambda x: [layer(x) for layer in layers], layers=layers)
    check_export(model, path, (3 * normal(rng, 4, 5, 6),), (normal(rng, 1, 5, 6),))


def test_log1p_and_expm1_keep_their_precision_near_zero(path):
    x = np.array([1e-20, -1e-9, 3e-5, -0.4, -0.9, 2, -1, 200, np.inf], np.float32)
    model = Function(lambda x: (x.log1p(), x.expm1()))
    rt.to_onnx(model, x, path)
    np.testing.assert_allclose(run(session_of(path), x), model(x), rtol=1e-6)


def test_integers_and_booleans(path, rng):
    def compute(m, n):
        p, q = m > 0, n > 0
        logic = p & q, p | q, p ^ q, ~p, p < q, p <= q, rt.where(m > n, p, q), p.cumsum(1)
        return logic, m // n, m % n, m**2, -m.abs(), m.amax(1), rt.minimum(m, n), m.sort(1)

    m = rng.integers(-9, 9, (6, 5))
    check_export(Function(compute), path, (m, rng.choice([-4, -1, 3], (6, 5))))


@any_sizes
def test_writes_into_windows_follow_the_shape(path, rng):
    def write(x):
        y, z = x.clone(), rt.zeros_like(x)
        y[:, 1::3, 1] = x[:, 1::3, 0] * 2
        y[:, -2:, 2:4] = 7
        z[:, 1:-1] = x[:, 2:]
        return y, z, x[:, -1], x.flip(1), x[:, x.shape[1] // 2 :]

    batches = [(normal(rng, n, t, 5),) for n, t in [(2, 7), (1, 4), (3, 9)]]
    check_export(Function(write), path, *batches)


def test_random_numbers_are_drawn_anew(path):
    x = np.ones((40, 50), np.float32)
    rt.to_onnx(
        Function(lambda x: (F.dropout(x, 0.25), rt.randn_like(x), rt.randn_like(x))), x, path
    )
    dropped, first, second = run(session_of(path), x)
    assert (dropped == 0).mean() == pytest.approx(0.25, abs=0.06)
    assert dropped.max() == pytest.approx(4 / 3)
    assert (first - second).std() == pytest.approx(2**0.5, abs=0.15)


IMAGE_LAYERS = [
    ("nn.Conv2d(4, 6, 3, stride=2, padding=1, groups=2)", "Conv"),
    ("nn.Conv2d(4, 3, (2, 4), padding='same', dilation=(3, 1), bias=False)", "Conv"),
    ("nn.Conv2d(4, 3, 1, padding=2)", "Conv"),
    *[(f"nn.Conv2d(4, 3, 3, padding=2, padding_mode='{mode}')", "Pad")
      for mode in ("reflect", "replicate", "circular")],
    ("nn.ConvTranspose2d(4, 6, 3, 2, padding=1, output_padding=1, groups=2)", "ConvTranspose"),
    ("nn.ConvTranspose2d(4, 2, 3, padding=1, output_padding=2, dilation=3)", "ConvTranspose"),
    ("nn.MaxPool2d(3, 2, 1)", "MaxPool"),
    ("nn.MaxPool2d(3, 2, dilation=2, ceil_mode=True)", "MaxPool"),
    ("nn.AvgPool2d(3, 2, 1, ceil_mode=True)", "AveragePool"),
    ("nn.AvgPool2d(3, 2, 1, count_include_pad=False)", "AveragePool"),
    ("nn.AvgPool2d(3, 2, 1, ceil_mode=True, divisor_override=5)", "ReduceSum"),
    ("nn.AdaptiveAvgPool2d(1)", "GlobalAveragePool"),
    ("nn.AdaptiveMaxPool2d(1)", "GlobalMaxPool"),
    ("nn.AdaptiveAvgPool2d((3, 11))", "ReduceSum"),
    ("nn.AdaptiveMaxPool2d((4, None))", "ReduceMax"),
    ("nn.Upsample(scale_factor=3)", "Resize"),
    ("nn.Upsample(scale_factor=2, mode='bilinear')", "Resize"),
    ("nn.Upsample((5, 13), mode='bilinear', align_corners=True)", "Resize"),
    ("nn.Upsample((1, 13), mode='bilinear')", "Resize"),
    ("nn.Upsample((5, 13))", "Gather"),
    ("nn.Upsample((5, 13), mode='nearest-exact')", "Gather"),
    ("nn.BatchNorm2d(4)", "BatchNormalization"),
    ("nn.BatchNorm2d(4, affine=False, track_running_stats=False)", "BatchNormalization"),
    ("nn.GroupNorm(2, 4)", "InstanceNormalization"),
    ("nn.GroupNorm(4, 4, affine=False)", "InstanceNormalization"),
    ("nn.LocalResponseNorm(3, alpha=0.5)", "Pow"),
]  # fmt: skip


def randomised(model, rng):
    for name, array in model.state_dict().items():
        if array.dtype.kind == "f":
            model.load_state_dict({name: rng.uniform(0.2, 1, array.shape)}, strict=False)
    return model


@pytest.mark.parametrize(("layer", "op_type"), IMAGE_LAYERS)
def test_image_layers_at_other_sizes(layer, op_type, path, rng):
    batches = [(normal(rng, n, 4, h, w),) for n, h, w in [(2, 8, 9), (1, 11, 6), (3, 7, 12)]]
    op_types = check_export(randomised(eval(layer), rng), path, *batches)
    assert op_type in op_types
    assert "Transpose" not in op_types


@any_sizes
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        ("nn.Conv1d(4, 3, 4, padding='same')", (4, 9)),
        ("nn.ConvTranspose1d(4, 3, 4, stride=3)", (2, 4, 9)),
        ("nn.MaxPool1d(2, padding=1, ceil_mode=True)", (2, 4, 9)),
        ("nn.AvgPool1d(2, padding=1, ceil_mode=True)", (2, 4, 9)),
        ("nn.AdaptiveAvgPool1d(4)", (2, 4, 9)),
        ("nn.Upsample(scale_factor=1.7, mode='linear')", (2, 4, 9)),
        ("nn.Upsample(scale_factor=(0.7, 1.3), mode='bilinear')", (2, 4, 10, 9)),
        ("nn.Upsample(scale_factor=(0.7, 1.3))", (2, 4, 10, 9)),
        ("nn.BatchNorm1d(4)", (3, 4)),
        ("nn.BatchNorm1d(4, affine=False)", (3, 4)),
        ("nn.BatchNorm1d(4, track_running_stats=False)", (3, 4)),
        ("nn.GroupNorm(2, 6)", (3, 6)),
        ("nn.LayerNorm((4, 5))", (3, 4, 5)),
        ("nn.LayerNorm(5, elementwise_affine=False)", (3, 4, 5)),
        ("nn.RMSNorm(5)", (3, 4, 5)),
        ("nn.PReLU(4)", (3, 4, 5)),
    ],
)
def test_other_layers(layer, shape, path, rng):
    check_export(randomised(eval(layer), rng), path, (normal(rng, *shape),))


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize(
    "layer", ["RNN", "RNN, nonlinearity='relu'", "GRU", "GRU, bias=False", "LSTM"]
)
def test_recurrent_layers_from_a_batch_of_one(layer, batch_first, path, rng):
    kind, _, more = layer.partition(", ")
    model = eval(f"nn.{kind}(3, 4, 2, bidirectional=True, batch_first={batch_first}, {more})")

    def batch(n, t):
        state = (normal(rng, 4, n, 4), normal(rng, 4, n, 4))
        x = normal(rng, *((n, t) if batch_first else (t, n)), 3)
        return x, state if kind == "LSTM" else state[0], rng.integers(1, t + 1, n)

    assert check_export(model, path, batch(1, 5), batch(3, 7), batch(2, 1)).count(kind) == 4


@pytest.mark.parametrize("mask", ["None", "mask > 0", "mask", "mask[:, :, :1] > 9"])
@pytest.mark.parametrize("causal", [False, True])
def test_attention(mask, causal, path, rng):
    source = f"F.scaled_dot_product_attention(q, k, v, {mask}, 0, {causal}, enable_gqa=True)"

    def batch(n, queries, keys):
        shapes = (4, queries, 8), (2, keys, 8), (2, keys, 3), (1, queries, keys)
        return tuple(normal(rng, n, *shape) for shape in shapes)

    model = Function(eval(f"lambda q, k, v, mask: {source}"))
    check_export(model, path, batch(2, 5, 6), batch(1, 7, 3), batch(3, 1, 1))


@pytest.mark.filterwarnings("ignore:var.*degrees of freedom")
@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph(seed, path):
    graph = RandomGraph(seed)
    print(graph)
    model, exact, _ = twin_models(graph.build)
    with warnings.catch_warnings(action="ignore"):  # about axes that the file declares as fixed
        rt.to_onnx(model, graph.first_batch, path)
    session = session_of(path)
    declared = [extent for value in session.get_inputs() for extent in value.shape]
    model.eval()
    for batch in graph.first_batch, *[graph.batch() for _ in range(4)]:
        if not all(array.size for array in batch):
            continue  # onnxruntime's recurrent ops abort on an empty batch
        shapes = [array.shape for array in batch]
        if fits(declared, [n for shape in shapes for n in shape]) and is_defined(exact, batch):
            print("batch", shapes)
            assert_same(run(session, *batch), model(*batch))


def fits(declared, extents):
    """Axes that the file gives one name must be equal."""
    named = dict(zip(declared, extents, strict=True))
    return extents == [named[axis] if isinstance(axis, str) else axis for axis in declared]
