"""What the compiler does between convolutions: layouts, fusion and folding."""

import numpy as np
import pytest

import trainrt as rt
from oracle import (
    PRECISIONS,
    TRAINRT,
    assert_close,
    check_function,
    check_training,
    normal,
    to_torch,
    twin_models,
)
from trainrt import nn
from trainrt.compiler import image_blocks
from trainrt.graph import Phase
from trainrt.nn import functional as F

pytestmark = pytest.mark.usefixtures("poisoned_arena")

ACTIVATIONS = {
    "none": lambda nn: nn.Identity(),
    "relu": lambda nn: nn.ReLU(inplace=True),
    "clamp": lambda nn: nn.Hardtanh(-0.5, 0.7),
    "leaky": lambda nn: nn.LeakyReLU(0.1),
    "prelu": lambda nn: nn.PReLU(18, init=-0.3),
    "one slope": lambda nn: nn.PReLU(),
    "unfused": lambda nn: nn.SiLU(),
}


def norm(lib, channels):
    """With statistics and weights, of both signs, that make a difference."""
    layer, rng = lib.nn.BatchNorm2d(channels), np.random.default_rng(channels)
    state = {name: normal(rng, channels) for name in ("weight", "bias", "running_mean")}
    state["running_var"] = normal(rng, channels) ** 2 + 0.5
    layer.load_state_dict(to_torch(state), strict=False)
    return layer


def network(lib, activation="relu", evaluated=()):
    class Network(lib.nn.Module):
        def __init__(self):
            super().__init__()
            nn, act = lib.nn, ACTIVATIONS[activation]
            self.stem = nn.Sequential(
                nn.Conv2d(3, 18, 3, bias=False), norm(lib, 18), act(nn), nn.MaxPool2d(3, 2, 1)
            )
            self.branch = nn.Sequential(nn.Conv2d(18, 18, 3, padding=1, bias=False), norm(lib, 18))
            self.act = act(nn)
            self.head = nn.Sequential(
                nn.Conv2d(18, 18, 1), act(nn), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 4)
            )
            for name in evaluated:
                getattr(self, name).eval()

        def forward(self, x):
            x = self.stem(x)
            return self.head(self.act(x + self.branch(x)))

    return Network()


def train(rng, frozen=(), kernels="auto", **options):
    names = [name for name, _ in network(TRAINRT, **options).named_parameters()]
    return check_training(
        lambda lib: network(lib, **options),
        lambda lib, output, y: lib.F.cross_entropy(output, y),
        lambda lib, parameters: lib.optim.SGD(parameters, lr=0.05),
        [(normal(rng, rows, 3, 11, 12), rng.integers(4, size=rows)) for rows in (6, 6, 5)],
        frozen=[name for name in names if name.startswith(frozen)],
        kernels=kernels,
    )


def example(rng):
    return normal(rng, 6, 3, 11, 12), rng.integers(4, size=6)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_fused_blocks_train_as_pytorch_does(activation, threads, rng):
    train(rng, activation=activation)


@pytest.mark.parametrize("channels", [1, 3, 4, 7, 12])
@pytest.mark.parametrize("pooling", [(1,), (2,), (3, 2, 1)], ids=["none", "tiled", "overlapping"])
def test_blocks_on_few_channels(channels, pooling, threads, rng):
    """Several pixels then share a vector, and an odd number of them leaves a short last row."""

    def build(lib):
        nn = lib.nn
        pool = nn.MaxPool2d(*pooling) if pooling[0] > 1 else nn.Identity()
        block = norm(lib, channels), nn.PReLU(channels, init=-0.3), pool
        return nn.Sequential(nn.Conv2d(2, channels, 3, bias=False), *block, nn.AdaptiveAvgPool2d(1))

    check_training(
        build,
        lambda lib, output, _: output.sin().sum(),
        lambda lib, parameters: lib.optim.SGD(parameters, lr=0.05),
        [(normal(rng, 3, 2, 13, 15), None)],
    )


def test_backward_recomputes_large_block_outputs(threads, compilations, monkeypatch, rng):
    def function(lib, x, scale, weight):
        y = lib.F.relu6(lib.F.batch_norm(x, None, None, scale, training=True))
        return lib.F.conv2d(y, weight)

    monkeypatch.setattr(image_blocks, "ELEMENTS_TO_RECOMPUTE", 0)
    check_function(function, normal(rng, 5, 7, 4, 4), normal(rng, 7), normal(rng, 3, 7, 2, 2))
    blocks = [node.phase for node in compilations[-1].nodes if node.op.kind == "block"]
    assert blocks == [Phase.COMPUTE, Phase.PULLBACK]


@pytest.mark.parametrize(
    ("frozen", "evaluated"),
    [
        ((), ("stem", "branch")),
        (("stem",), ()),
        (("stem",), ("stem",)),
        (("branch",), ("branch",)),
        (("stem.0", "stem.1", "branch.0"), ("stem", "branch")),
        (("stem.1", "branch.1"), ("stem", "branch")),
        (("stem.0", "stem.1.weight", "stem.2", "branch", "act", "head"), ()),
    ],
    ids=str,
)
@pytest.mark.parametrize("threads", [1, 3], indirect=True)
def test_frozen_mixes(frozen, evaluated, threads, kernels, rng):
    train(rng, frozen, kernels, activation="prelu", evaluated=evaluated)


def test_fused_ops_keep_their_own_rows_in_the_plan(rng):
    trainer = train(rng, ("stem.0", "stem.1", "branch"), activation="prelu", evaluated=["branch"])
    ops = {op.name: op for op in trainer.explain(*example(rng)).ops}
    backward = {name: "+".join(sorted(op.backward)) for name, op in ops.items()}
    assert [backward[f"stem.{i}"] for i in range(4)] == ["", "", "weights", "data"]
    assert [backward[f"branch.{i}"] for i in range(2)] == ["data", "data"]
    assert all("block" in ops[f"stem.{i}"].implementation for i in (1, 2, 3))
    assert "block" not in ops["branch.1"].implementation


def test_folding_runs_once_and_again_when_any_weight_changes(threads, compilations, rng):
    def build(lib):
        layers = lib.nn.Conv2d(3, 32, 3), norm(lib, 32), lib.nn.Conv2d(32, 32, 3), norm(lib, 32)
        return lib.nn.Sequential(*layers).eval()

    ours, *twins = models = twin_models(build)
    x = normal(rng, 5, 3, 12, 12)
    for name, array in ours.state_dict().items():
        if array.ndim:
            changed = to_torch({name: array * np.float32(1.5)})
            for model in models:
                model.load_state_dict(changed, strict=False)
        expected = [twin(to_torch(x, dtype)) for twin, dtype in zip(twins, PRECISIONS, strict=True)]
        assert_close(ours(x), *expected, name)
    (graph,) = compilations
    assert [n.phase for n in graph.nodes if n.op.kind == "fold_norm"] == [Phase.PREPARE] * 2
    assert not any(node.op.kind == "block" for node in graph.nodes)


@pytest.mark.parametrize("name", ["0.weight", "1.weight", "1.running_var"])
def test_a_pullback_owns_its_folded_filters(name, rng):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), norm(TRAINRT, 8)).eval()
    x = normal(rng, 2, 3, 6, 6)
    y, pullback = rt.vjp(model, x)
    (before,) = pullback(y)
    model.load_state_dict({name: model.state_dict()[name] * 2}, strict=False)
    rt.vjp(model, x)
    np.testing.assert_array_equal(pullback(y)[0], before)


def test_a_value_that_two_ops_read_is_not_fused_away(rng):
    def function(lib, x, weight):
        z = lib.F.batch_norm(x, None, None, weight, training=True)
        y = lib.F.relu(z)
        return z, y, lib.F.max_pool2d(y, 2)

    check_function(function, normal(rng, 3, 5, 4, 4), normal(rng, 5))


@pytest.mark.parametrize(
    ("inputs", "outputs", "groups", "kernel"),
    [
        (3, 4, 1, "planar"),
        (3, 37, 1, "planar_source"),
        (17, 19, 1, "winograd"),
        (19, 19, 19, "depthwise"),
    ],
)
def test_convolutions_apply_a_relu_that_keeps_nan(inputs, outputs, groups, kernel, threads, rng):
    x, weight = normal(rng, 4, inputs, 9, 10), normal(rng, outputs, inputs // groups, 3, 3)
    check_function(
        lambda lib, *t: lib.F.conv2d(*t, groups=groups).relu(), x, weight, normal(rng, outputs)
    )

    model = nn.Sequential(nn.Conv2d(inputs, outputs, 3, groups=groups), nn.ReLU(), nn.PReLU())
    model[0].requires_grad_(False)
    trainer = rt.Trainer(model, lambda y, _: y.sum(), rt.optim.SGD(model.parameters(), lr=0.1))
    assert f"{kernel}:" in trainer.explain(x, None).ops[1].implementation
    x[0, :, 4, 4] = np.nan
    assert np.isnan(model(x)[0, :, 3, 3]).all()


def test_a_relu_stays_apart_if_its_input_has_another_reader(rng):
    def function(lib, x, weight):
        y = lib.F.conv2d(x, weight)
        return y.relu(), y

    check_function(function, normal(rng, 2, 3, 8, 8), normal(rng, 4, 3, 3, 3))


def test_no_grad_ends_a_block(rng):
    def function(lib, x):
        z = lib.F.batch_norm(x, None, None, training=True)
        with lib.rt.no_grad():
            y = lib.F.max_pool2d(lib.F.relu(z), 1)
            last = z.permute(0, 2, 3, 1) * 2
        return y * x, last * x.permute(0, 2, 3, 1)

    check_function(function, normal(rng, 3, 5, 4, 4))


def mixed_ops(lib, x, weight):
    y = lib.F.conv2d(x, weight, padding=1)
    gate = lib.F.sigmoid(y.mean((2, 3), keepdim=True))
    first, second = lib.F.group_norm(y * gate, 2).chunk(2, 1)
    y = lib.rt.cat([second.tanh(), first], 1)[:, :, 1:] + y.amax(1, keepdim=True)[:, :, :-1]
    return lib.F.avg_pool2d(lib.F.pad(y, (1, 2)), 2).mean((2, 3))


def test_other_ops_work_channels_last(threads, rng):
    check_function(mixed_ops, normal(rng, 5, 3, 6, 7), normal(rng, 8, 3, 3, 3))


def test_images_change_layout_only_on_the_way_in(compilations, rng):
    rt.set_num_threads(1)
    rt.compile(lambda x, w: mixed_ops(TRAINRT, x, w))(
        normal(rng, 5, 3, 6, 7), normal(rng, 8, 3, 3, 3)
    )
    (graph,) = compilations
    permuted = [n.input for n in graph.nodes if n.op.kind == "permute" and n.input.sizes[2] > 1]
    assert [value.sizes for value in permuted if value.root.rank] == [(5, 3, 6, 7)]


def test_nan_in_an_image_stops_the_step(kernels, rng):
    model = network(TRAINRT, evaluated=["stem", "branch"])
    model.stem.requires_grad_(False)
    optimizer = rt.optim.SGD(model.parameters(), lr=0.1)
    x, y = example(rng)
    x[2, 1, 5, 5] = np.nan
    with pytest.raises(FloatingPointError, match="the loss"):
        rt.Trainer(model, F.cross_entropy, optimizer, kernels=kernels).step(x, y)


def test_one_compilation_serves_many_sizes(compilations, rng):
    rt.set_num_threads(1)
    model = nn.Sequential(
        nn.Conv1d(3, 8, 3, 2), nn.ReLU(), nn.MaxPool1d(2), nn.AdaptiveAvgPool1d(1)
    )
    for rows, length in (2, 30), (5, 47), (3, 100):
        assert model(normal(rng, rows, 3, length)).shape == (rows, 8, 1)
    assert len(compilations) == 1
