"""Random sequences of slice and index reads and writes, which run in trainrt and in PyTorch."""

import math
import operator

import numpy as np

SHAPE = (5, 6, 4)


def make_slice_key(rng, shape):
    """Integers and non-empty slices, which leave at least one axis."""
    key = []
    for extent in shape:
        start = int(rng.integers(extent))
        part = slice(start, int(rng.integers(start, extent)) + 1, int(rng.integers(1, 3)))
        key.append([slice(None), slice(None), start, part][rng.integers(4)])
    if all(isinstance(item, int) for item in key):
        key[-1] = slice(None)
    return tuple(key)


def make_view(rng):
    """A function from the tensor to a view of it, and the shape of that view."""
    steps, example = [], np.empty(SHAPE)
    for _ in range(rng.choice([0, 0, 0, 1, 1, 2])):
        if rng.random() < 0.3:
            steps.append(
                lambda t: t.swapaxes(0, -1) if isinstance(t, np.ndarray) else t.transpose(0, -1)
            )
        else:
            steps.append(operator.itemgetter(make_slice_key(rng, example.shape)))
        example = steps[-1](example)

    def take_view(tensor):
        for step in steps:
            tensor = step(tensor)
        return tensor

    return take_view, example.shape


def make_index_key(rng, shape, *, unique):
    """Index arrays on one axis or on two, with negative indices among them."""
    axis = int(rng.integers(len(shape)))
    count = int(rng.integers(1, shape[axis] + 1))
    first = rng.choice(shape[axis], count, replace=not unique) - shape[axis] * rng.integers(2)
    key = [slice(None)] * axis + [first.tolist()]
    if axis + 1 < len(shape) and rng.random() < 0.3:
        key.append(rng.integers(shape[axis + 1], size=count).tolist())
    return tuple(key)


def make_element_index(rng, shape, *, unique):
    """An axis, and an index for `gather` or `scatter` along it."""
    axis = int(rng.integers(len(shape)))
    index = rng.random(shape).argsort(axis) if unique else rng.integers(shape[axis], size=shape)
    sizes = [extent if rng.random() < 0.6 else rng.integers(extent) + 1 for extent in shape]
    return axis, index[tuple(slice(size) for size in sizes)].copy()


def make_step(rng):
    """A function of (lib, tensor, source, reads), which writes to `tensor` or extends `reads`."""
    take_view, shape = make_view(rng)
    kind = rng.choice(["slice", "index", "elements"])
    action = rng.choice(["read", "write", "write", "add"])
    if kind == "elements":
        axis, index = make_element_index(rng, shape, unique=action == "write")
        part_shape = index.shape
    else:
        unique = action != "read"
        key = (
            make_slice_key(rng, shape)
            if kind == "slice"
            else make_index_key(rng, shape, unique=unique)
        )
        part_shape = np.empty(shape)[key].shape
    size = math.prod(part_shape)
    start, uses_read = int(rng.integers(math.prod(SHAPE) - size + 1)), rng.random() < 0.5

    def run_step(lib, tensor, source, reads):
        view = take_view(tensor)
        if action == "read":
            part = (
                view.clone().gather(axis, lib.rt.tensor(index)) if kind == "elements" else view[key]
            )
            reads.append(part.clone())
            return
        new = source.flatten()[start : start + size].reshape(part_shape)
        if uses_read and reads:
            new = (new * reads[-1].mean()).tanh()
        if kind == "elements":
            scatter = view.scatter_add if action == "add" else view.scatter
            view.copy_(scatter(axis, lib.rt.tensor(index), new))
        elif action == "add":
            view[key] += new
        else:
            view[key] = new

    return run_step


def make_program(seed):
    """A function of (lib, tensor, source), which writes to `tensor` and returns what it read."""
    rng = np.random.default_rng(seed)
    steps = [make_step(rng) for _ in range(rng.integers(2, 11))]

    def run_program(lib, tensor, source):
        reads = []
        for step in steps:
            step(lib, tensor, source, reads)
        return reads

    return run_program
