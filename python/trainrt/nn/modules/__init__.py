"""Layers. Each holds its parameters and calls its function in `nn.functional`."""
