"""Live values never overlap, and the arena is close to the least that is possible."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trainrt as rt
from oracle import TRAINRT, normal
from random_graphs import RandomGraph
from trainrt import nn, optim
from trainrt.compiler import memory_planner
from trainrt.compiler.kernels import Space
from trainrt.compiler.memory_planner import Block
from trainrt.nn import functional as F
from trainrt.runtime import executable

blocks = st.builds(
    lambda size, first, length: Block(size, first, first + length),
    st.integers(0, 100),
    st.integers(0, 20),
    st.integers(0, 10),
)


def overlap(first, second):
    """Of two half-open ranges."""
    return max(first[0], second[0]) < min(first[1], second[1])


@pytest.mark.parametrize("plan", [memory_planner.plan_memory, memory_planner._place_in_time_order])
@given(st.lists(blocks, max_size=30))
def test_live_blocks_never_overlap(plan, blocks):
    layout = plan(blocks)
    spans = [(start, start + b.size) for start, b in zip(layout.offsets, blocks, strict=True)]
    assert all(0 <= start <= end <= layout.size for start, end in spans)
    for (a, here), (b, there) in itertools.combinations(zip(blocks, spans, strict=True), 2):
        assert not (overlap((a.first, a.last + 1), (b.first, b.last + 1)) and overlap(here, there))


def assert_arena_is_sound(kernels, sizes, threads, arena):
    """Within a stage, threads are not in step: only a thread's own kernels are ordered."""
    placed = [
        (buffer, thread, (start, start + size))
        for buffer, size in sizes.items()
        for thread in (range(threads) if buffer.space is Space.PRIVATE else [None])
        for start in [arena.offsets[buffer] + (thread or 0) * arena.strides[buffer]]
    ]
    assert all(span[1] <= arena.size for _, _, span in placed)
    for (a, owner, here), (b, other, there) in itertools.combinations(placed, 2):
        if overlap(here, there):
            in_order = owner is not None and owner == other
            time = (lambda step: step) if in_order else (lambda step: kernels[step].stage)
            assert time(a.last) < time(b.first) or time(b.last) < time(a.first)


@pytest.mark.parametrize("seed", range(6))
def test_live_values_of_real_programs_never_overlap(seed, threads, kernels, monkeypatch):
    plans, plan_arena = [], executable.plan_arena

    def record(*arguments):
        plans.append((*arguments, plan_arena(*arguments)))
        return plans[-1][-1]

    graph = RandomGraph(seed)
    model = graph.build(TRAINRT)
    monkeypatch.setattr(executable, "plan_arena", record)
    optimizer = optim.Adam(model.parameters())
    trainer = rt.Trainer(model, lambda out, _: sum(map(rt.sum, out)), optimizer, kernels=kernels)
    trainer.explain(graph.first_batch)
    rt.vjp(model, *graph.first_batch, kernels=kernels)
    assert len(plans) == 2
    for plan in plans:
        assert_arena_is_sound(*plan)


def mlp(*widths):
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*(m for a, b in pairs for m in (nn.Linear(a, b), nn.PReLU(b))))


class Recurrent(nn.Module):
    def __init__(self, cell, **options):
        super().__init__()
        self.rnn = cell(32, 96, batch_first=True, **options)
        self.head = mlp(96 * (1 + self.rnn.bidirectional), 10)

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(32, 96) for _ in range(3))

    def forward(self, x):
        for block in self.blocks:
            query, key, value = block(x).chunk(3, -1)
            x = x + (query @ key.mT).softmax(-1) @ value
        return x.mean(1)


MODELS = {
    "narrow mlp": (lambda: mlp(64, 128, 128, 10), (64, 64)),
    "wide mlp": (lambda: mlp(784, 1024, 1024, 10), (256, 784)),
    "uneven mlp": (lambda: mlp(20, 300, 17, 500, 64, 9, 200, 10), (333, 20)),
    "rnn": (lambda: Recurrent(nn.RNN, num_layers=2), (32, 50, 32)),
    "lstm": (lambda: Recurrent(nn.LSTM, num_layers=2, bidirectional=True), (17, 41, 32)),
    "gru": (lambda: Recurrent(nn.GRU), (32, 50, 32)),
    "attention": (Attention, (16, 48, 32)),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("count", [1, 2, 5, 16])
def test_arena_is_within_a_tenth_of_the_live_bytes(name, count, kernels, rng):
    rt.set_num_threads(count)
    build, shape = MODELS[name]
    model, x, y = build(), normal(rng, *shape), np.zeros(shape[0], np.int64)
    trainer = rt.Trainer(model, F.cross_entropy, optim.Adam(model.parameters()), kernels=kernels)
    plan = trainer.explain(x, y)
    assert plan.peak_live_bytes <= plan.arena_bytes <= 1.1 * plan.peak_live_bytes
