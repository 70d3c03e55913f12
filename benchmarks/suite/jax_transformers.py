"""The JAX twin of the encoder in transformers.py."""

import jax
from jax import Array
from jax import numpy as jnp

from suite.jax_models import Weights, forward, linear
from suite.transformers import Encoder


@forward.register
def encoder(model: Encoder, weights: Weights, x: Array) -> Array:
    N, L, E = x.shape
    x = x.reshape(N * L, E)
    for layer in range(model.layers):
        name = f"encoder.layers.{layer}"
        qkv = x @ weights[f"{name}.self_attn.in_proj_weight"]
        qkv += weights[f"{name}.self_attn.in_proj_bias"]
        q, k, v = (part.reshape(N, L, model.heads, -1) for part in jnp.split(qkv, 3, axis=-1))
        mixed = jax.nn.dot_product_attention(q, k, v).reshape(N * L, E)
        x = norm(weights, f"{name}.norm1", x + linear(weights, f"{name}.self_attn.out_proj", mixed))
        hidden = jax.nn.gelu(linear(weights, f"{name}.linear1", x), approximate=False)
        x = norm(weights, f"{name}.norm2", x + linear(weights, f"{name}.linear2", hidden))
    return linear(weights, "head", x.reshape(N, L, E).mean(1))


def norm(weights: Weights, name: str, x: Array) -> Array:
    return jax.nn.standardize(x, epsilon=1e-5) * weights[f"{name}.weight"] + weights[f"{name}.bias"]
