"""Ops that run on oneDNN's own primitives. `compiler.stock` puts them in the place of ours."""
