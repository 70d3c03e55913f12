"""Times one drawn model through each interface, in PyTorch or in trainrt."""

import functools
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from suite.library import LEARNING_RATE, Library, Torch
from suite.sweep_models import LOSSES, Case

# trainrt's save always waits for the disk. In "durable_save", PyTorch's is made to as well.
FILE_INTERFACES = ["save", "durable_save", "load"]
INTERFACES = ["step", "fit", "predict", "call", "vjp", "imported", *FILE_INTERFACES]
BATCHES = 4  # for fit and predict
TURN_SECONDS = 0.02

Job = Callable[[], object]


class TrainrtJobs:
    def __init__(self, lib: Library, case: Case, path: Path) -> None:
        self.lib, self.case, self.path = lib, case, path
        self.model = case.build(lib)
        self.loss = functools.partial(LOSSES[case.loss], lib)
        self.xs, self.ys = map(lib.array, case.data(BATCHES))
        self.x, self.y = self.xs[: case.batch], self.ys[: case.batch]
        self.prepare()

    def prepare(self) -> None:
        self.trainer = self.trainer_for(self.model)

    def trainer_for(self, model: Any) -> Any:
        rule = getattr(self.lib.rt.optim, self.case.optimizer)
        return self.lib.rt.Trainer(model, self.loss, rule(model.parameters(), lr=LEARNING_RATE))

    def step(self) -> Job:
        return lambda: self.trainer.step(self.x, self.y)

    def fit(self) -> Job:
        return lambda: self.trainer.fit(
            self.xs, self.ys, batch_size=self.case.batch, progress=False
        )

    def predict(self) -> Job:
        return lambda: self.trainer.predict(self.xs, batch_size=self.case.batch)

    def call(self) -> Job:
        self.model.eval()
        return lambda: self.model(self.x)

    def vjp(self) -> Job | None:
        if "float" not in str(self.x.dtype):
            return None
        dy = self.case.draw.normal(self.case.batch, self.case.outputs)
        return self.lib.gradient_job(self.model, [self.case.data(1)[0]], dy)

    def imported(self) -> Job:
        torch = library("torch")
        model = self.lib.rt.from_torch(self.case.build(torch), (torch.array(self.x),))
        return functools.partial(self.trainer_for(model).step, self.x, self.y)

    def save(self) -> Job:
        return lambda: self.trainer.save(self.path)

    durable_save = save

    def load(self) -> Job:
        self.save()()
        return lambda: self.trainer.load(self.path)

    def slow_share(self) -> float:
        """The part of a step that oneDNN's reference code takes."""
        profile = self.trainer.profile(self.x, self.y, runs=1)
        slow = [k.seconds for k in profile.kernels if k.implementation.startswith("ref")]
        return sum(slow) / profile.seconds


class TorchJobs(TrainrtJobs):
    def prepare(self) -> None:
        torch = self.lib.rt
        if self.x.ndim == 4 and not any(map(_crashes_channels_last, self.model.modules())):
            self.model.to(memory_format=torch.channels_last)
            self.xs = self.xs.contiguous(memory_format=torch.channels_last)
            self.x = self.xs[: self.case.batch]
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.optimizer = getattr(torch.optim, self.case.optimizer)(
            trained, lr=LEARNING_RATE, fused=True
        )

    def train_on(self, x: Any, y: Any) -> float:
        self.optimizer.zero_grad()
        loss = self.loss(self.model(x), y)
        loss.backward()
        self.optimizer.step()
        return loss.item()

    def step(self) -> Job:
        return lambda: self.train_on(self.x, self.y)

    imported = step

    def fit(self) -> Job:
        return lambda: [
            self.train_on(self.xs[rows], self.ys[rows])
            for rows in self.lib.rt.randperm(len(self.xs)).split(self.case.batch)
        ]

    def predict(self) -> Job:
        self.model.eval()
        torch, batches = self.lib.rt, self.xs.split(self.case.batch)
        return torch.inference_mode()(lambda: torch.cat([self.model(x) for x in batches]))

    def call(self) -> Job:
        return self.lib.inference_mode()(super().call())

    def save(self) -> Job:
        return lambda: self.write(self.path)

    def durable_save(self) -> Job:
        def replace() -> None:
            self.write(partial)
            _sync(partial)
            partial.replace(self.path)
            _sync(self.path.parent)

        partial = self.path.with_suffix(".partial")
        return replace

    def write(self, path: Path) -> None:
        self.lib.rt.save([self.model.state_dict(), self.optimizer.state_dict()], path)

    def load(self) -> Job:
        def restore() -> None:
            weights, state = self.lib.rt.load(self.path)
            self.model.load_state_dict(weights)
            self.optimizer.load_state_dict(state)

        self.save()()
        return restore

    def slow_share(self) -> float:
        return 0


def _crashes_channels_last(layer: Any) -> bool:
    """PyTorch 2.13 corrupts memory in such a convolution's channels-last weight gradient."""
    if getattr(layer, "kernel_size", None) != (1, 1):
        return False
    return bool(max(layer.stride) > 1 and 1 < layer.in_channels < 16)


@functools.cache
def library(package: str) -> Library:
    return (Torch if package == "torch" else Library)(package)


def start(session: Any, package: str, seed: int, index: int, folder: Path) -> dict[str, float]:
    """Builds the model in this process. Gives the first step's seconds, compilation included."""
    lib, case = library(package), Case(seed, index)
    lib.rt.set_num_threads(case.threads)
    (folder / package).unlink(missing_ok=True)
    jobs = session.jobs = (TorchJobs if lib.is_torch else TrainrtJobs)(lib, case, folder / package)
    return {"first step": _seconds(jobs.step()), "reference code": jobs.slow_share()}


def choose(session: Any, interface: str) -> bool:
    """False if the model has no such job."""
    session.jobs.model.train()
    session.job = getattr(session.jobs, interface)()
    return session.job is not None


def turn(session: Any) -> float:
    """The chosen job's median seconds."""
    lib, threads = session.jobs.lib, session.jobs.case.threads
    # PyTorch is often faster on one thread, and gets whichever is better.
    counts = sorted({1, threads}) if lib.is_torch else [threads]
    return min(_median_seconds(lib, count, session.job) for count in counts)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def _seconds(job: Job) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def _median_seconds(lib: Library, threads: int, job: Job) -> float:
    lib.rt.set_num_threads(threads)
    job()
    times = [_seconds(job)]
    while sum(times) < TURN_SECONDS:
        times.append(_seconds(job))
    return statistics.median(times)
