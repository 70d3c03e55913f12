"""Being a good guest in a process: seeds, memory, Python threads, forks and the float state."""

import gc
import multiprocessing
import os
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import trainrt as rt
from oracle import normal
from trainrt import nn, optim
from trainrt.compiler import rules
from trainrt.nn import functional as F
from trainrt.runtime import Program
from trainrt.runtime.storage import ThreadArena
from trainrt.runtime.threads import cpu_quotas

X = normal(np.random.default_rng(0), 96, 20, 16)
Y = np.arange(96) % 4


class Classifier(nn.Module):
    def __init__(self, p=0.0):
        super().__init__()
        self.rnn, self.head, self.p = nn.RNN(16, 48, batch_first=True), nn.Linear(48, 4), p

    def forward(self, x):
        return self.head(F.dropout(self.rnn(x)[0], self.p).mean(1))


def new_trainer(seed=0, p=0.0, kernels="auto"):
    rt.manual_seed(seed)
    model = Classifier(p)
    return rt.Trainer(model, F.cross_entropy, optim.Adam(model.parameters()), kernels=kernels)


def train(trainer, steps=4):
    losses = [trainer.step(X, Y) for _ in range(steps)]
    return losses, [array.tobytes() for array in trainer.model.state_dict().values()]


def test_the_same_seed_gives_the_same_bits(threads, kernels):
    first, second, other = (train(new_trainer(seed, 0.3, kernels)) for seed in (1, 1, 2))
    assert first == second != other


def test_crowded_cores_give_the_same_bits(kernels, monkeypatch):
    """Five threads on one core crowd each other, so the team shrinks and grows along the way."""
    monkeypatch.setattr(rules, "WORK_PER_THREAD", 0)
    rt.set_num_threads(5)

    def on_one_core():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # this thread, and its workers
        trainer, end = new_trainer(1, 0.3, kernels), time.monotonic() + 0.3
        while time.monotonic() < end:
            trainer.step(X, Y)
        return trainer.steps, train(trainer)

    with ThreadPoolExecutor(1) as pool:
        steps, crowded = pool.submit(on_one_core).result()
    trainer = new_trainer(1, 0.3, kernels)
    train(trainer, steps)
    assert train(trainer) == crowded


def test_random_numbers_do_not_depend_on_the_thread_count(threads):
    def draw():
        rt.manual_seed(3)
        run = rt.compile(lambda x: F.dropout(x.transpose(0, 1)) + rt.rand_like(x[:, 0]))
        return [run(X).tobytes() for _ in range(2)]

    threaded = draw()
    rt.set_num_threads(1)
    assert draw() == threaded
    assert threaded[0] != threaded[1]


def test_dropped_models_and_trainers_are_freed():
    def programs():
        gc.collect()
        return sum(type(item) is Program for item in gc.get_objects())

    def use():
        trainer = new_trainer()
        model = trainer.model
        trainer.step(X, Y)
        trainer.gradients(X, Y)
        rt.compile(model.forward)(X)
        rt.value_and_grad(lambda x: model(x).sum())(X)
        rt.vjp(model, X)[1](model(X))
        return [weakref.ref(item) for item in (trainer, model, model.head.weight.storage)]

    before = programs()
    references = use()
    assert programs() <= before
    assert [reference() for reference in references] == [None] * 3


def test_inputs_are_not_kept():
    trainer, x = new_trainer(), X.copy()
    trainer.step(x, Y)
    reference = weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None


def test_the_arena_shrinks_after_a_large_call():
    arena = ThreadArena()
    arena.reserve(1 << 20)
    assert min(len(arena.reserve(1000)) for _ in range(200)) == 1000


def test_trainers_in_separate_threads(kernels):
    rt.set_num_threads(2)
    expected = [train(new_trainer(seed, kernels=kernels), 10) for seed in range(3)]
    trainers = [new_trainer(seed, kernels=kernels) for seed in range(3)]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(train, trainers, [10] * 3)) == expected


def test_one_trainer_used_from_two_threads_stays_whole():
    expected, trainer = train(new_trainer(), 20)[1], new_trainer()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: trainer.step(X, Y), range(20)))
    assert train(trainer, 0)[1] == expected


def test_one_model_serves_several_threads():
    model, batches = Classifier(), [X[i : i + 2 + i % 5] for i in range(60)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(model, batches))
    for batch, result in zip(batches, results, strict=True):
        np.testing.assert_array_equal(result, model(batch))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_trains_on(kernels):
    rt.set_num_threads(2)
    trainer = new_trainer(kernels=kernels)
    trainer.step(X, Y)
    early_output, early_pullback = rt.vjp(trainer.model, X, kernels=kernels)
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def work():
        output, pullback = rt.vjp(trainer.model, X, kernels=kernels)
        gradients = pullback(output)[0], early_pullback(early_output)[0]
        return [*(float(np.abs(gradient).sum()) for gradient in gradients), *train(trainer)[0]]

    child = context.Process(target=lambda: sender.send(work()))
    child.start()
    try:
        assert receiver.poll(20)
        assert receiver.recv() == pytest.approx(work(), rel=1e-4)
    finally:
        child.kill()
        child.join()


def test_the_callers_float_state_and_pytorchs_threads_stay(threads, kernels):
    trainer, tiny, torch_threads = new_trainer(kernels=kernels), 1e-310, torch.get_num_threads()
    trainer.step(X, Y)
    with pytest.raises(IndexError):
        trainer.step(X, Y + 1)
    assert (tiny / 2).hex() == (5e-311).hex() != (0.0).hex()
    assert torch.get_num_threads() == torch_threads
    assert gc.isenabled()


def test_the_default_thread_count_follows_the_environment():
    def default(setup, **variables):
        environment = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"} | variables
        code = f"import os; {setup}; import trainrt; print(trainrt.get_num_threads())"
        return int(subprocess.check_output([sys.executable, "-c", code], env=environment))

    assert default("pass", OMP_NUM_THREADS="3") == 3
    assert default("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])") == 1


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, [2]),
        ("0::/", {"cpu.max": "max 100000"}, []),
        (
            "0::/jobs/42/step",
            {"jobs/42/step/cpu.max": "max 100000", "jobs/42/cpu.max": "300000 100000"},
            [3],
        ),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "50000 100000"}, [8, 1]),
        (
            "5:cpuset:/\n4:cpu,cpuacct:/docker/1f\n0::/",
            {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"},
            [4],
        ),
        ("4:cpu:/a", {"cpu/a/cpu.cfs_quota_us": "-1", "cpu/a/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_quotas_of_nested_cgroups(tmp_path, membership, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(cpu_quotas(tmp_path)) == expected


def test_every_thread_flushes_denormals(threads, kernels):
    tiny, large = np.full((64, 256), 1e-40, np.float32), np.full((256, 256), 1e30, np.float32)
    for result in rt.compile(lambda a, b: (a @ b, a * b[0]), kernels=kernels)(tiny, large):
        assert not result.any()


def test_the_environment_is_left_as_it_was():
    code = "import os, trainrt.runtime; assert 'GOMP_SPINCOUNT' not in os.environ"
    environment = {name: text for name, text in os.environ.items() if name != "GOMP_SPINCOUNT"}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


OUT_OF_MEMORY = """
import resource, sys
import numpy as np
import trainrt as rt
from trainrt import nn

rt.set_num_threads(3)
model = nn.Sequential(nn.Conv2d(8, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32 * 900, 16))
trainer = rt.Trainer(model, nn.MSELoss(), rt.optim.Adam(model.parameters()), kernels=sys.argv[1])
x, y = np.ones((32, 8, 32, 32), np.float32), np.ones((32, 16), np.float32)
with open("/proc/self/statm") as file:
    used = int(file.read().split()[0]) * resource.getpagesize()
for failures, room in enumerate(range(0, 1 << 30, int(sys.argv[2]))):
    resource.setrlimit(resource.RLIMIT_AS, (used + room, resource.RLIM_INFINITY))
    try:
        trainer.step(x, y)
        break
    except MemoryError:
        pass
assert failures > 0
assert trainer.steps == 1
"""


@pytest.mark.skipif("libasan" in os.environ.get("LD_PRELOAD", ""), reason="ASan maps its own heap")
def test_running_out_of_memory_is_a_memory_error(kernels):
    """The limit rises until the step fits, so one allocation after another fails."""
    subprocess.run([sys.executable, "-c", OUT_OF_MEMORY, kernels, str(1 << 19)], check=True)
