"""One module for each family of ops: shape rule, gradient rule and kernels side by side."""
