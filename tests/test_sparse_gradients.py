"""An embedding's gradient stays sparse where it can, and the update is PyTorch's dense one."""

import numpy as np
import pytest
import torch

import trainrt as rt
from oracle import PRECISIONS, assert_close, check_training, normal, to_torch, twin_models
from trainrt.nn import functional as F

ROWS, WIDTH = 2501, 7
OPTIMIZERS = {
    "sgd": ("SGD", {}),
    "sgd-decay": ("SGD", {"weight_decay": 0.1}),
    "nesterov": ("SGD", {"momentum": 0.9, "nesterov": True}),
    "amsgrad": ("Adam", {"amsgrad": True}),
    "adamw": ("AdamW", {}),
    "rmsprop": ("RMSprop", {"centered": True, "momentum": 0.5}),
    "adagrad": ("Adagrad", {"lr_decay": 0.1, "maximize": True}),
}


def optimizer(name):
    kind, options = OPTIMIZERS[name]
    return lambda lib, parameters: getattr(lib.optim, kind)(parameters, lr=0.05, **options)


def model(forward, padding_idx=None):
    def build(lib):
        class Model(lib.nn.Module):
            def __init__(self):
                super().__init__()
                self.table = lib.nn.Embedding(ROWS, WIDTH, padding_idx)

            def forward(self, ids):
                return forward(self.table, ids)

        return Model()

    return build


def look_up(table, ids):
    return table(ids).tanh()


def mse(lib, output, y):
    return lib.F.mse_loss(output, y)


def batches(rng, length=4):
    """Rows repeat within and between steps, and include the first and the last."""
    rows = np.concatenate([[0, ROWS - 1], rng.integers(ROWS, size=20)])
    return [(rng.choice(rows, (n, length)), normal(rng, n, length, WIDTH)) for n in (5, 7, 6)]


def is_sparse(trainer, batch):
    kernels = " ".join(op.implementation for op in trainer.explain(*batch).ops)
    assert ("sum_rows" in kernels) != ("scatter_add" in kernels)
    return "sum_rows" in kernels


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_updates_match_the_dense_ones(rng, threads, name):
    data = batches(rng)
    trainer = check_training(model(look_up, padding_idx=0), mse, optimizer(name), data)
    assert is_sparse(trainer, data[0])


@pytest.mark.parametrize(
    ("forward", "sparse"),
    [
        (lambda table, ids: table(ids) * table(ids[:, :1]) + table(ids[0]), True),
        (lambda table, ids: table.weight[ids - ROWS], True),
        (
            lambda table, ids: table(ids) + (table(ids) @ table.weight.T).mean(-1, keepdim=True),
            False,
        ),
        (lambda table, ids: table(ids) + table.weight.square().mean(), False),
    ],
    ids=["several look-ups", "negative indices", "tied output", "penalty"],
)
def test_other_uses_of_the_table(rng, threads, kernels, forward, sparse):
    data = batches(rng)
    trainer = check_training(model(forward), mse, optimizer("nesterov"), data, kernels=kernels)
    assert is_sparse(trainer, data[0]) == sparse


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_which_rules_visit_untouched_rows(rng, name):
    """An update flushes denormals, so one that survives shows that its row was left alone."""
    table = rt.nn.Embedding.from_pretrained(np.full((ROWS, WIDTH), 1e-40), freeze=False)
    trainer = rt.Trainer(table, F.mse_loss, optimizer(name)(rt, table.parameters()))
    trainer.step(np.array([1, 2]), normal(rng, 2, WIDTH))
    assert table.weight.numpy()[3:].all() == (name in ("sgd", "adagrad"))


def test_many_picks_of_a_small_table_stay_dense(rng):
    data = batches(rng)[:1] + batches(rng, length=400)[:1]
    trainer = check_training(model(look_up), mse, optimizer("sgd"), data)
    assert [is_sparse(trainer, batch) for batch in data] == [True, False]


def test_clipping_and_a_decay_that_starts_later(rng, threads):
    ours, *twins = twin_models(model(look_up))
    data, decays = batches(rng), (0, 0.5, 0)
    trainer = rt.Trainer(ours, F.mse_loss, rt.optim.SGD(ours.parameters(), 1), clip_grad_norm=0.01)
    for batch, decay in zip(data, decays, strict=True):
        trainer.optimizer.param_groups[0]["weight_decay"] = decay
        trainer.step(*batch)
    assert is_sparse(trainer, data[0])
    for twin, dtype in zip(twins, PRECISIONS, strict=True):
        for (x, y), decay in zip(to_torch(tuple(data), dtype), decays, strict=True):
            twin.zero_grad()
            torch.nn.functional.mse_loss(twin(x), y).backward()
            assert torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.01) > 0.01
            torch.optim.SGD(twin.parameters(), 1, weight_decay=decay).step()
    assert_close(ours.table.weight.numpy(), *(twin.table.weight for twin in twins))


def test_a_bad_step_changes_nothing(rng, threads):
    table = rt.nn.Embedding.from_pretrained(np.zeros((ROWS, WIDTH)), freeze=False)
    trainer = rt.Trainer(table, lambda out, _: out.sqrt().sum(), rt.optim.SGD(table.parameters()))
    ids = batches(rng)[0][0]
    assert is_sparse(trainer, (ids,))
    with pytest.raises(FloatingPointError, match="gradient of 'weight'"):
        trainer.step(ids)
    with pytest.raises(IndexError, match="out of range"):
        trainer.step(ids + ROWS)
    assert not table.weight.numpy().any()
