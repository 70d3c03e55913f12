"""Formats the tables that plans and profiles print as."""

from collections.abc import Sequence

from trainrt.graph import escape_text


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [[escape_text(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells)


def format_bytes(size: int) -> str:
    return f"{size / 2**20:.1f} MiB" if size >= 2**20 else f"{size / 2**10:.1f} KiB"
