"""Random models against PyTorch. TRAINRT_GRAPH_SEEDS=1000:4000 runs other seeds, or more."""

import copy
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

import trainrt as rt
from oracle import PRECISIONS, TORCH, TRAINRT, check_function, normal, to_torch, twin_models
from random_graphs import MISFITS, RandomGraph
from trainrt.compiler import rules, sparse_gradients
from trainrt.runtime import vector_target

SEEDS = range(*map(int, os.environ.get("TRAINRT_GRAPH_SEEDS", "0:100").split(":")))
FLOAT_INPUTS = range(3)
LEARNING_RATE = 0.125
# Tiny graphs take the paths of large ones when these are zero.
THRESHOLDS = [
    *((rules, name) for name in ("WORK_TO_DIVIDE", "LARGE_WEIGHT", "GRADIENT_COPIES")),
    *((rules, name) for name in ("WIDE_RECURRENCE", "COLUMNS_TO_PACK", "COSTLY_TO_PACK")),
    *((rules, name) for name in ("WINOGRAD_TILES_IF_CONSTANT", "LONG_ROW")),
    (sparse_gradients, "SORT_COST"),
]


def assert_near(actual, exact, single, what):
    """A random graph may cancel terms of order one, so the error has an absolute floor."""
    exact, single = (t.detach().numpy() for t in (exact, single))
    assert np.shape(actual) == exact.shape, what
    tolerance = 10 * np.abs(single - exact).max(initial=0) + 2e-5 * np.abs(exact).max(initial=1)
    np.testing.assert_allclose(actual, exact, rtol=0, atol=tolerance, err_msg=what)


def loss_of(lib, outputs):
    return sum((output + 0.3).sin().sum() / (output.numel() + 1) ** 0.5 for output in outputs)


def is_defined(model, batch):
    """Another shape may not fit the weights, or may ask for the mean of nothing."""
    try:
        outputs = model(*to_torch(batch))
    except MISFITS:
        return False
    everything = sum(output.sum() for output in outputs)
    return all(
        t is None or (t.isfinite().all() and (t.abs() < 1e4).all())
        for t in (*outputs, *gradients_of(everything, list(model.parameters())))
    )


def gradients_of(loss, tensors):
    if not loss.requires_grad:
        return [None] * len(tensors)
    return torch.autograd.grad(loss, tensors, allow_unused=True)


def is_on_a_kink(model, batch, rng):
    """Whether PyTorch's own gradient, in float64, jumps within float32's rounding of this point."""

    def gradient(shifts):
        moved, inputs = copy.deepcopy(model), to_torch(batch)
        tensors = [*(inputs[i].requires_grad_() for i in FLOAT_INPUTS), *moved.parameters()]
        for tensor, shift in zip(tensors, shifts, strict=True):
            tensor.data *= 1 + shift
        found = gradients_of(loss_of(TORCH, moved(*inputs)), tensors)
        return torch.cat([each.flatten() for each in found if each is not None])

    shapes = [*(batch[i].shape for i in FLOAT_INPUTS), *(p.shape for p in model.parameters())]
    middle = gradient([0] * len(shapes))
    for _ in range(4):
        shifts = [torch.tensor(rng.normal(0, 1e-6, shape)) for shape in shapes]
        bend = gradient(shifts) + gradient([-shift for shift in shifts]) - 2 * middle
        if bend.abs().max() > 1e-6:  # where it is smooth, this is of the order of 1e-12
            return True
    return False


def check_vjp(graph, models, infer, batch, kernels):
    ours, *twins = models
    wrt = graph.sample(FLOAT_INPUTS, graph.randint(1, 3))
    outputs, pullback = rt.vjp(ours, *batch, wrt=wrt, kernels=kernels)
    cotangents = tuple(normal(graph.rng, *output.shape) for output in outputs)
    expected = []
    for twin, dtype in zip(twins, PRECISIONS, strict=True):
        tensors = to_torch(batch, dtype)
        inputs = [tensors[i].requires_grad_() for i in wrt]
        values = twin(*tensors)
        total = sum((y * g).sum() for y, g in zip(values, to_torch(cotangents, dtype), strict=True))
        pairs = zip(inputs, gradients_of(total, inputs), strict=True)
        expected.append([*values, *(torch.zeros_like(x) if g is None else g for x, g in pairs)])
    for results in zip(infer(*batch), *expected, strict=False):
        assert_near(*results, "inference output")
    for _ in range(2):
        for i, results in enumerate(zip([*outputs, *pullback(cotangents)], *expected, strict=True)):
            assert_near(*results, f"vjp result {i}, wrt={wrt}")


def tighten_budget(trainer, batch):
    """Sets the least budget that the step can run in, so that it recomputes all that it can."""
    trainer.memory_budget = 1
    try:
        trainer.explain(batch)
    except MemoryError as error:
        trainer.memory_budget = int(re.search(r"can run in is (\d+)", str(error))[1])


def check_step(models, trainer, batch, is_tight):
    ours, *twins = models
    trainable = [name for name, parameter in ours.named_parameters() if parameter.requires_grad]
    before = ours.state_dict()
    losses, gradients = [], []
    for twin, dtype in zip(twins, PRECISIONS, strict=True):
        losses.append(loss_of(TORCH, twin(*to_torch(batch, dtype))))
        found = gradients_of(losses[-1], list(twin.parameters()))
        gradients.append(dict(zip(dict(twin.named_parameters()), found, strict=True)))
    if all(gradients[0][name] is None for name in trainable):
        with pytest.raises(ValueError, match="nothing trains"):
            trainer.step(batch)
        return
    if is_tight:
        tighten_budget(trainer, batch)
    assert_near(trainer.step(batch), *losses, "loss")
    for name, array in ours.state_dict().items():
        if name not in trainable or gradients[0][name] is None:
            np.testing.assert_array_equal(array, before[name], f"{name} does not train")
        else:
            taken = (before[name].astype(np.float64) - array) / LEARNING_RATE
            assert_near(taken, *(each[name] for each in gradients), f"gradient of {name}")
    ours.load_state_dict(before)
    if is_tight:
        trainer.memory_budget = None


@pytest.mark.filterwarnings("ignore:var.*degrees of freedom")
@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph(seed, monkeypatch, poisoned_arena):
    graph = RandomGraph(seed)
    threads, kernels = graph.choice([1, 2, 2, 3, 5]), graph.choice(["auto", "auto", "onednn"])
    monkeypatch.setattr(rules, "WORK_PER_THREAD", 0)
    for module, name in THRESHOLDS:
        monkeypatch.setattr(module, name, graph.choice([0, getattr(module, name)]))
    if graph.random() < 0.3:
        monkeypatch.setattr(rules, "WORK_TO_DIVIDE", 2000)
    rt.set_num_threads(threads)
    print(f"{graph}\n{threads} threads, kernels={kernels}")

    models = ours, exact, _ = twin_models(graph.build)
    optimizer = rt.optim.SGD(ours.parameters(), lr=LEARNING_RATE)
    trainer = rt.Trainer(ours, lambda out, _: loss_of(TRAINRT, out), optimizer, kernels=kernels)
    infer = rt.compile(ours, kernels=kernels)
    for batch in graph.first_batch, graph.batch():
        if not is_defined(exact, batch):
            continue
        if graph.random() < 0.5:
            for parameter in ours.parameters():
                parameter.requires_grad = graph.random() < 0.6
        print("batch", batch[0].shape)
        try:
            check_vjp(graph, models, infer, batch, kernels)
            check_step(models, trainer, batch, is_tight=graph.random() < 0.1)
        except AssertionError:
            if is_on_a_kink(exact, batch, graph.rng):
                pytest.skip("rounding decides which side of a kink this graph is on")
            raise


@pytest.mark.skipif(not vector_target().startswith("AVX"), reason="needs x86 with AVX2")
@pytest.mark.parametrize(
    ("level", "target", "seeds"), [("AVX2", "AVX2", "100:125"), ("SSE41", "SSE2", "125:150")]
)
def test_older_instruction_sets(level, target, seeds):
    code = (
        "import sys, pytest, trainrt; print(trainrt.runtime.vector_target()); "
        "sys.exit(pytest.main(['-q', sys.argv[1]]))"
    )
    run = subprocess.run(
        [sys.executable, "-c", code, f"{__file__}::test_random_graph"],
        env=os.environ | {"ONEDNN_MAX_CPU_ISA": level, "TRAINRT_GRAPH_SEEDS": seeds},
        capture_output=True,
        text=True,
        check=False,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.split()[0] == target


def test_a_recomputed_loop_whose_first_results_go_unread(threads):
    def build(lib):
        model = lib.nn.Module()
        model.w = lib.nn.Parameter(lib.rt.ones(1))

        def forward(x):
            h = (x * model.w).sum(1) / 4
            return (lib.F.mish(h) + lib.F.logsigmoid(h) + lib.F.softsign(h),)

        model.forward = forward
        return model

    models = twin_models(build)
    optimizer = rt.optim.SGD(models[0].parameters(), lr=LEARNING_RATE)
    trainer = rt.Trainer(models[0], lambda out, _: loss_of(TRAINRT, out), optimizer)
    check_step(models, trainer, (normal(np.random.default_rng(0), 64, 3),), is_tight=True)


def test_batch_norm_of_no_images():
    assert rt.nn.BatchNorm2d(3)(np.zeros((0, 3, 4, 1))).shape == (0, 3, 4, 1)


def test_local_response_norm_over_one_channel(rng, kernels):
    x = normal(rng, 2, 32, 3, 3)
    check_function(lambda lib, x: lib.F.local_response_norm(x, 1, 0.5), x, kernels=kernels)


@pytest.mark.parametrize("rows", [3, 4, 20])
def test_a_value_for_each_row_in_a_loop_that_transposes(rows, rng):
    x, shift = normal(rng, 867, rows), normal(rng, rows, 1)
    for columns in 867, 700, 300:
        result = rt.compile(lambda x, shift: x.T + shift)(x[:columns], shift)
        np.testing.assert_array_equal(result, x[:columns].T + shift)
        result = rt.compile(lambda x, shift: (x + shift).T)(x[:columns].T, shift)
        np.testing.assert_array_equal(result, x[:columns] + shift.T)
