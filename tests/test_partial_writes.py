"""Slice and index writes: PyTorch's results, at a cost that depends only on what they touch."""

import os

import numpy as np
import pytest

import trainrt as rt
from oracle import PRECISIONS, TORCH, TRAINRT, assert_close, check_function, normal, to_torch
from random_writes import SHAPE, make_program
from trainrt import nn, optim
from trainrt.compiler import rules
from trainrt.graph import numel

SEED_COUNT = int(os.environ.get("TRAINRT_WRITE_SEEDS", "6"))
pytestmark = pytest.mark.usefixtures("poisoned_arena")


@pytest.fixture
def always_logged(monkeypatch):
    """Partial writes to buffers are logged, however small the buffer is."""
    monkeypatch.setattr(rules, "MIN_LOGGED_STATE_SIZE", 0)
    monkeypatch.setattr(rules, "LOGGED_ELEMENT_COST", 0)


class Bank(nn.Module):
    """Forward returns `run(bank, features, *arguments)`, which writes to the buffer `bank`."""

    def __init__(self, contents, run, width=4):
        super().__init__()
        self.encoder, self.run = nn.Linear(width, width), run
        self.register_buffer("bank", contents)

    def forward(self, x, *arguments):
        return self.run(self.bank, self.encoder(x), *arguments)


def make_trainer(model, **options):
    optimizer = optim.SGD(model.parameters(), lr=0.01)
    return rt.Trainer(model, lambda output, _: output.square().mean(), optimizer, **options)


def count_touched_elements(plan):
    """The size of each kernel's last operand, an output; of a scatter or a check, its first."""
    program = plan._program
    views = [
        k.views[0 if k.kind in ("scatter_elements", "check_finite") else -1]
        for k in program.kernels
    ]
    return sum(program.sizes[numel(view.shape)] for view in views if view)


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_random_writes_to_a_tensor_match_pytorch(seed, threads, rng):
    run_program = make_program(10 * seed + threads)

    def function(lib, start, source):
        tensor = start * 2
        reads = run_program(lib, tensor, source)
        return [read.sin() for read in reads] + [tensor if seed % 2 else tensor[:, 1:3]]

    check_function(function, normal(rng, *SHAPE), normal(rng, *SHAPE))


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_random_writes_to_a_buffer_match_pytorch(seed, threads, rng, always_logged):
    run_program = make_program(10 * seed + threads + 5)
    start = normal(rng, *SHAPE)
    buffer, twins = nn.Module(), [to_torch(start, dtype) for dtype in PRECISIONS]
    buffer.register_buffer("contents", start)
    compiled = rt.compile(lambda source: run_program(TRAINRT, buffer.contents, source))
    for source in normal(rng, 2, *SHAPE):
        expected = [run_program(TORCH, twin, to_torch(source, twin.dtype)) for twin in twins]
        for results in zip(compiled(source), *expected, strict=True):
            assert_close(*results, "read")
        assert_close(buffer.contents.numpy(), *twins, "buffer")


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_random_writes_to_a_buffer_have_pytorchs_gradients(seed, threads, rng, always_logged):
    run_program = make_program(10 * seed + threads + 1000)
    start, buffer = normal(rng, *SHAPE), nn.Module()
    buffer.register_buffer("contents", start)

    def function(lib, source):
        # PyTorch rejects some writes through nested views of a leaf.
        tensor = (
            buffer.contents.clone()
            if lib is TRAINRT
            else to_torch(start, source.dtype) + 0 * source
        )
        return [read.sin() for read in run_program(lib, tensor, source)] + [tensor[1:, 2]]

    check_function(function, normal(rng, *SHAPE))


def write_slices(out, t, new, indices):
    out[:, t] = new


def write_nested_slices(out, t, new, indices):
    out[1:][:, t] = new[1:]


def write_transposed(out, t, new, indices):
    out.transpose(0, 1)[t] = new


def add_to_slices(out, t, new, indices):
    out[:, t] += new


def write_indices(out, t, new, indices):
    out[:, indices[t : t + 1]] = new[:, None]


def scatter_elements(out, t, new, indices):
    out.scatter_(1, indices[t].expand(len(out), 1, 8), new[:, None])


def write_without_gradient(out, t, new, indices):
    with rt.no_grad():
        out[:, t] = new


READS = {
    "slice": lambda out, t, indices: out[:, t],
    "transposed": lambda out, t, indices: out.transpose(0, 1)[t],
    "index": lambda out, t, indices: out[:, indices[t : t + 1]][:, 0],
}


@pytest.mark.parametrize(
    ("write", "read"),
    [
        (write_slices, "slice"),
        (write_nested_slices, "slice"),
        (write_transposed, "transposed"),
        (add_to_slices, "slice"),
        (write_indices, "index"),
        (write_indices, "slice"),
        (scatter_elements, "index"),
        (write_without_gradient, "slice"),
    ],
)
def test_a_loop_of_writes_has_linear_cost(write, read, threads):
    def roll_out(_, features, indices):
        out = features.clone()
        for t in range(1, out.shape[1]):
            write(out, t, model.encoder(READS[read](out, t - 1, indices)).tanh(), indices)
        return out

    model, costs = Bank(np.zeros(1, "f"), roll_out, width=8), []
    for length in 16, 64:
        plan = make_trainer(model).explain((np.ones((30, length, 8), "f"), np.arange(length)))
        costs.append(np.array([plan.arena_bytes, count_touched_elements(plan)]))
    assert (costs[1] < 5 * costs[0]).all()


def write_rows(bank, features, indices):
    bank[0, indices] = features.detach()
    return features


def write_rows_with_momentum(bank, features, indices):
    previous = bank[1][indices].clone()
    with rt.no_grad():
        bank[1, indices] = 0.5 * previous + 0.5 * features
    return features * previous * bank[1][indices]


def write_strided_rows(bank, features, indices):
    bank[:, :, 1:3][:, indices] = features[:, :2].detach()
    return features


def write_columns_through_data(bank, features, indices):
    bank.data[:, indices] = features.detach()
    return features


def append_to_cache(bank, features, indices):
    layer = bank[1]
    layer[8:16] = features.detach()
    layer[16:24] = features.detach()
    return features @ layer[:24].T


def add_to_rows(bank, features, indices):
    bank[0].scatter_add_(0, indices[:, None].expand(8, 4), features.detach())
    return features + bank[0][indices]


def use_index_methods(bank, features, indices):
    bank[0].index_copy_(0, indices, features.detach())
    bank[0].index_add_(0, indices, features.detach(), alpha=2)
    bank.index_fill_(1, indices + 2, 1.0)
    return features + bank[0].index_select(0, indices)


def differentiate_through_slices(bank, features, indices):
    bank[1, 8:16] = features
    bank[1][12:20] = features.sin()
    return features @ bank[1, :24].T


def differentiate_through_rows(bank, features, indices):
    table = bank.view(-1, 4)
    table[indices] = features
    table.index_add_(0, indices + 1, features.sin())
    return table[indices + 2] * table[:8]


BUFFER_WRITES = [
    use_index_methods,
    differentiate_through_slices,
    differentiate_through_rows,
    write_rows,
    write_rows_with_momentum,
    write_strided_rows,
    write_columns_through_data,
    append_to_cache,
    add_to_rows,
]


@pytest.mark.parametrize("write", BUFFER_WRITES)
def test_a_buffer_write_costs_what_it_touches(write, threads, kernels):
    model = Bank(np.zeros((2, 100_000, 4), "f"), write)
    plan = make_trainer(model, kernels=kernels).explain((np.ones((8, 4), "f"), np.arange(8)))
    assert count_touched_elements(plan) < 10_000
    assert plan.peak_live_bytes < 100_000


@pytest.mark.parametrize("write", BUFFER_WRITES)
def test_a_logged_write_trains_as_a_copied_one(write, threads, rng, monkeypatch):
    contents, x, indices = normal(rng, 2, 5000, 4), normal(rng, 8, 4), rng.integers(4, size=8)
    states = []
    for size in 0, contents.size + 1:
        monkeypatch.setattr(rules, "MIN_LOGGED_STATE_SIZE", size)
        rt.manual_seed(0)
        trainer = make_trainer(Bank(contents, write))
        for _ in range(3):
            trainer.step((x, indices))
        states.append(trainer.model.state_dict())
    for name, array in states[0].items():
        np.testing.assert_allclose(array, states[1][name], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "key",
    [np.s_[:, :40], np.s_[1, 35:50], np.s_[:, 31], np.s_[:, :8], np.s_[0, 32:34, 1:]],
    ids=str,
)
def test_a_cache_read_copies_only_its_slice(key, threads, rng):
    def append(cache, keys):
        cache[:, 30:38] = keys
        cache[1, 36] = 2 * keys[0]
        return cache[key] * 1

    contents, keys = normal(rng, 2, 1000, 100), normal(rng, 8, 100)
    model = Bank(contents, append, width=100)
    np.testing.assert_array_equal(model(keys), append(contents, model.encoder(keys)))
    np.testing.assert_array_equal(model.bank.numpy(), contents)
    arena = make_trainer(model).explain(keys)._program.arena
    assert all(buffer.shape != contents.shape for buffer in arena.sizes)


def test_one_function_serves_changing_batch_sizes(threads, rng):
    def write(bank, rows, indices):
        previous = bank[: len(rows)] * 1
        bank[1 : len(rows) + 1] = rows
        head = bank[2:9] * 1
        bank[indices] = rows * 2
        return previous, head, bank[indices[:3]] * 1, bank[:4] * 1

    contents = normal(rng, 5000, 4)
    module = nn.Module()
    module.register_buffer("bank", contents)
    compiled = rt.compile(lambda rows, indices: write(module.bank, rows, indices))
    for size in 6, 7, 20, 3, 1, 0, 900, 6:
        rows, indices = normal(rng, size, 4), rng.permutation(size) * 2
        np.testing.assert_equal(compiled(rows, indices), write(contents, rows, indices))
        np.testing.assert_array_equal(module.bank.numpy(), contents)


def test_a_memory_budget_changes_no_result_of_a_loop_of_writes(threads, rng):
    def roll_out(_, features):
        out = features.clone()
        for t in range(1, out.shape[1]):
            out[:, t] = (out[:, t - 1].expand(8, -1, -1) * 0.5).sin().cumsum(0).tanh().mean(0)
        return out

    x, weights = normal(rng, 200, 12, 4), []
    budget = make_trainer(Bank(x, roll_out)).explain(x).arena_bytes * 3 // 4
    for options in {}, {"memory_budget": budget}:
        rt.manual_seed(0)
        trainer = make_trainer(Bank(x, roll_out), **options)
        trainer.step(x)
        weights.append(trainer.model.encoder.weight.numpy())
    np.testing.assert_array_equal(*weights)


def test_a_queue_pointer_wraps_around(threads, rng):
    queue = nn.Module()
    queue.register_buffer("keys", np.zeros((4, 10_000), "f"))
    queue.register_buffer("pointer", np.array(9990))

    @rt.compile
    def enqueue(keys):
        queue.keys[:, (queue.pointer + rt.arange(len(keys))) % 10_000] = keys.T
        queue.pointer.copy_((queue.pointer + len(keys)) % 10_000)

    batches, expected = normal(rng, 3, 7, 4), np.zeros((4, 10_000), "f")
    for keys in batches:
        enqueue(keys)
    expected[:, np.arange(-10, 11)] = batches.reshape(21, 4).T
    np.testing.assert_array_equal(queue.keys.numpy(), expected)
    assert queue.pointer.item() == 11


@pytest.mark.parametrize("write", [write_rows, write_strided_rows, add_to_rows])
def test_a_failed_step_writes_nothing(write, threads, rng):
    def write_twice(bank, features, indices):
        bank[1, :8] = features.detach()
        return write(bank, features, indices)

    contents, x = normal(rng, 2, 5000, 4), normal(rng, 8, 4)
    trainer = make_trainer(Bank(contents, write_twice))
    with pytest.raises(IndexError, match="index 5000 is out of range: expected 0 to 4999"):
        trainer.step((x, np.arange(4993, 5001)))
    x[3] = np.nan
    with pytest.raises(FloatingPointError):
        trainer.step((x, np.arange(8)))
    np.testing.assert_array_equal(trainer.model.bank.numpy(), contents)


def test_backward_reads_the_buffer_from_before_the_write(threads, rng):
    def contrast(bank, features, indices):
        logits = features @ bank.clone().T
        bank[indices] = features.detach()
        return logits

    contents, batch = normal(rng, 5000, 4), (normal(rng, 8, 4), np.arange(8))
    model = Bank(contents, contrast)
    reader = Bank(contents, lambda bank, features, _: features @ bank.T)
    reader.load_state_dict(model.state_dict())
    for each in model, reader:
        make_trainer(each).step(batch)
    np.testing.assert_array_equal(model.encoder.weight.numpy(), reader.encoder.weight.numpy())
    assert (model.bank.numpy()[:8] != contents[:8]).all()


def concatenate_steps(lib, x, step):
    out = x[:, :1]
    for _ in range(x.shape[1]):
        out = lib.rt.cat([out, step(out[:, -1:])], 1)
    return out


def consume_steps(lib, x, step):
    total = 0
    for _ in range(x.shape[1] - 1):
        x = x[:, 1:]
        total = total + step(x[:, :1])
    return total


@pytest.mark.parametrize("loop", [concatenate_steps, consume_steps])
def test_a_tensor_that_changes_length_in_a_loop(loop, threads, rng):
    check_function(lambda lib, x: loop(lib, x, lib.rt.sin), normal(rng, 5, 7, 3))
    model = Bank(np.zeros(1, "f"), lambda _, x: loop(TRAINRT, x, model.encoder))
    short, long = (make_trainer(model).explain(np.ones((30, n, 4), "f")) for n in (16, 64))
    assert long.arena_bytes < 5 * short.arena_bytes
