"""`trainrt explain`: the plan of a training step, which needs shapes but no data."""

from argparse import Namespace

import numpy as np

from trainrt import optim, runtime
from trainrt.cli.model_file import ModelFile
from trainrt.graph import escape_text
from trainrt.training import Trainer

_DEFAULT_SIZE = 32


def run(options: Namespace) -> None:
    runtime.set_num_threads(options.threads or runtime.get_num_threads())
    model = ModelFile(options)
    model.freeze(options)
    pairs = zip(_shapes(model, options), model.inputs, strict=True)
    x = tuple(np.zeros(shape, declared.dtype) for shape, declared in pairs)
    trainer = Trainer(
        model.module,
        lambda outputs, _: model.chosen_output(outputs).mean(),
        optim.Adam(model.module.parameters()),
    )
    with model.blaming_fixed_batch(options.batch_size):
        plan = trainer.explain(x)
    for declared, array in zip(model.inputs, x, strict=True):
        print(f"input {escape_text(declared.name)}: {array.dtype} {list(array.shape)}")
    print(f"{model.summary()}, with the mean of {model.output!r} as the loss\n\n{plan}")


def _shapes(model: ModelFile, options: Namespace) -> list[list[int]]:
    dynamic = {n: None for value in model.inputs for n in value.shape if isinstance(n, str)}
    sizes: dict[int | str, int] = {}
    for value in model.inputs:
        sizes |= {n: options.batch_size for n in value.shape[:1] if n in dynamic}
    for name, size in options.axis:
        if name not in dynamic:
            raise ValueError(
                f"--axis: expected one of the dynamic axes {list(dynamic)}, got '{name}'"
            )
        sizes[name] = size
    return [
        [
            sizes.get(n, _DEFAULT_SIZE) if isinstance(n, str) else n if axis else options.batch_size
            for axis, n in enumerate(value.shape)
        ]
        for value in model.inputs
    ]
