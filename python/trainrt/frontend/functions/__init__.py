"""The functions behind `rt.*` and Tensor's methods, with PyTorch's names and signatures.

Inside a trace they take and return tensors; outside one, arrays.
"""
