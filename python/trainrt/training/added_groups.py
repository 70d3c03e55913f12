"""Restores the parameter groups that callbacks added during a run, as gradual unfreezing does."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from trainrt.frontend.state import Parameter
from trainrt.training.named_tensors import tensors_of

if TYPE_CHECKING:
    from trainrt.training.trainer import Trainer


@contextmanager
def restore_added_groups(trainer: Trainer, document: Mapping[str, Any]) -> Iterator[None]:
    """Adds the groups that the checkpoint's run added and the optimizer lacks. They get their
    settings from the load. If the block raises, they are removed again."""
    optimizer, saved, tensors = trainer.optimizer, document["optimizer"], tensors_of(trainer)
    group_count = len(optimizer.param_groups)
    initial_count = (document["fit"] or {}).get("initial_group_count")
    is_restorable = initial_count is not None and initial_count <= group_count
    try:
        for group in saved["param_groups"][group_count:] if is_restorable else ():
            members = [tensors.get(saved["parameters"][index]) for index in group["params"]]
            if not all(isinstance(member, Parameter) for member in members):
                break  # the load reports the difference
            optimizer.add_param_group({"params": members})
        yield
    except BaseException:
        del optimizer.param_groups[group_count:]
        raise
