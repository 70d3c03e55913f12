"""How each ONNX op is traced, one family a file. Importing a family registers its ops."""

import importlib
import pkgutil

from trainrt.interop.from_onnx.operators.registry import OPERATORS, operator_for

__all__ = ["NEWEST_OPSET", "OLDEST_OPSET", "OPERATORS", "operator_for"]

OLDEST_OPSET = 13  # older files are converted to this one
NEWEST_OPSET = 29

# An import statement could be deferred by `-X lazy_imports=all`, and would then register nothing.
for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
