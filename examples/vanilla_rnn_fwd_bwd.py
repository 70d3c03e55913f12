"""Runs oneDNN's own RNN and PReLU primitives forward and backward, and checks every gradient by
finite differences. Set ONEDNN_VERBOSE=1 to watch the primitives run."""

import sys

import numpy as np

import trainrt as rt
from trainrt.nn import functional as F

TIME, BATCH, INPUTS, HIDDEN = 6, 3, 4, 8
SHAPES = {
    "x": (TIME, BATCH, INPUTS),
    "initial_state": (BATCH, HIDDEN),
    "weight_ih": (HIDDEN, INPUTS),
    "weight_hh": (HIDDEN, HIDDEN),
    "bias": (HIDDEN,),
    "slopes": (HIDDEN,),
}
STEP = 1e-3  # a smaller one would drown in float32's rounding
TOLERANCE = 2e-3


def layer(x, initial_state, weight_ih, weight_hh, bias, slopes):
    output, final_state = F.rnn(x, initial_state, weight_ih, weight_hh, bias)
    return F.prelu(output, slopes, mode="channel", data_format="NHWC"), final_state


def random_arguments(rng):
    """Finite differences fail across PReLU's kink, so none of its inputs may lie near zero."""
    while True:
        arrays = [0.5 * rng.standard_normal(shape, np.float32) for shape in SHAPES.values()]
        if np.abs(F.rnn(*arrays[:-1])[0]).min() > 10 * STEP:
            return arrays


def finite_differences(loss, array):
    """Moves each element of `array` up and down, in place, and restores it."""
    gradient = np.empty(array.shape)
    for index, value in np.ndenumerate(array):
        array[index] = value + STEP
        above = loss()
        array[index] = value - STEP
        gradient[index] = (above - loss()) / (2 * STEP)
        array[index] = value
    return gradient


def main():
    rng = np.random.default_rng(0)
    arrays = random_arguments(rng)

    # forward_training keeps the workspace, and the pullback runs backward on it.
    outputs, pullback = rt.vjp(layer, *arrays, kernels="onednn")
    cotangents = tuple(rng.standard_normal(output.shape) for output in outputs)
    gradients = pullback(cotangents)

    forward_inference = rt.compile(layer, kernels="onednn")

    def loss():
        return sum(map(np.vdot, forward_inference(*arrays), cotangents, strict=True))

    print(f"output {outputs[0].shape}, final state {outputs[1].shape}")
    for name, array, gradient in zip(SHAPES, arrays, gradients, strict=True):
        estimate = finite_differences(loss, array)
        error = np.linalg.norm(gradient - estimate) / np.linalg.norm(estimate)
        print(f"{name:14} {array.shape!s:10} relative error {error:.1e}")
        if not error < TOLERANCE:
            sys.exit(f"The gradient of {name} is wrong.")
    print("All gradients match finite differences.")


if __name__ == "__main__":
    main()
