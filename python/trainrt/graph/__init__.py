"""The intermediate representation: typed values with symbolic shapes, and the nodes between."""

from trainrt.graph.dims import Dim, Extent, Shape, Sizes, exact_quotient, numel
from trainrt.graph.dtypes import DType
from trainrt.graph.escaping import escape_text
from trainrt.graph.ir import Graph, Mode, Node, Origin, Phase, Placeholder, Role, Value
from trainrt.graph.op import Gradients, Labels, Lowering, Op, Patch, Rows
from trainrt.graph.shape_env import ShapeEnv
from trainrt.graph.view import Cut, View, Window

__all__ = [
    "Cut",
    "DType",
    "Dim",
    "Extent",
    "Gradients",
    "Graph",
    "Labels",
    "Lowering",
    "Mode",
    "Node",
    "Op",
    "Origin",
    "Patch",
    "Phase",
    "Placeholder",
    "Role",
    "Rows",
    "Shape",
    "ShapeEnv",
    "Sizes",
    "Value",
    "View",
    "Window",
    "escape_text",
    "exact_quotient",
    "numel",
]
