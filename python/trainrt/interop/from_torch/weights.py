"""Copies a trainrt module's state into a PyTorch module."""

import numpy as np
import torch

from trainrt.nn import Module


def copy_state(model: Module, module: torch.nn.Module) -> None:
    ours = model.named_state()
    theirs = {k: x for k, x in module.state_dict(keep_vars=True).items() if torch.is_tensor(x)}
    problems = []
    if missing := [key for key in theirs if key not in ours]:
        problems.append(f"the trainrt model lacks {missing}")
    if surplus := [key for key in ours if key not in theirs]:
        fix = " (call merge_lora first)" if any(".lora_" in key for key in surplus) else ""
        problems.append(f"the PyTorch module lacks {surplus}{fix}")
    first_names: dict[int, str] = {}
    for key in [key for key in theirs if key in ours]:
        twin = first_names.setdefault(id(theirs[key]), key)
        shape, expected = tuple(ours[key].shape), tuple(theirs[key].shape)
        if shape != expected:
            problems.append(f"'{key}' has shape {shape}, but {expected} in PyTorch")
        elif ours[twin] is not ours[key] and not np.array_equal(ours[twin], ours[key]):
            problems.append(
                f"'{twin}' and '{key}' differ, but are one tensor in PyTorch (untie them there)"
            )
    if problems:
        raise ValueError(f"copy_to_torch: {'; '.join(problems)}")
    # Buffers that state_dict leaves out may have changed in training too.
    buffers = dict(model.named_buffers())
    for key, buffer in module.named_buffers():
        if key not in theirs and key in buffers and buffers[key].shape == tuple(buffer.shape):
            ours[key], theirs[key] = buffers[key], buffer
    with torch.no_grad():
        for key, tensor in theirs.items():
            tensor.copy_(torch.from_numpy(np.array(ours[key])))
