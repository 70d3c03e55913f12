"""Makes matplotlib figures. It is an extra, so it is imported only here, and only when needed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from trainrt.graph import escape_text


def escape_label(text: object) -> str:
    """`text` as matplotlib must get it to draw it literally: `$` would start mathtext."""
    return escape_text(text).replace("$", r"\$")


@contextmanager
def figure(what: str, path: Any, size: tuple[float, float]) -> Iterator[Any]:
    """The figure is saved to `path` if that is given, and otherwise belongs to pyplot."""
    try:
        from matplotlib import pyplot
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError(f"{what} needs matplotlib; install trainrt[plot]") from error
    drawing = (pyplot.figure if path is None else Figure)(figsize=size, layout="constrained")
    yield drawing
    if path is not None:
        drawing.savefig(path)
