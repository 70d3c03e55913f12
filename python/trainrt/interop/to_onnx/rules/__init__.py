"""How each op that tracing can record is written in ONNX."""

from trainrt.interop.to_onnx.rules import (
    images,
    indexing,
    norms,
    pointwise,
    products,
    recurrent,
    reductions,
    resampling,
    shapes,
)
from trainrt.interop.to_onnx.rules.norms import COMPOSITES

RULES = {
    **images.RULES,
    **indexing.RULES,
    **norms.RULES,
    **pointwise.RULES,
    **products.RULES,
    **recurrent.RULES,
    **reductions.RULES,
    **resampling.RULES,
    **shapes.RULES,
}

__all__ = ["COMPOSITES", "RULES"]
