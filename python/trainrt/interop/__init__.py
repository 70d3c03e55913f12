"""Models from and to PyTorch and ONNX. Each subpackage loads its library only when it is used."""
