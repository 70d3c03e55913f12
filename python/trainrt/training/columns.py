"""Matches the columns of tables (pandas, Polars, Arrow) by name."""

from collections.abc import Mapping
from operator import is_
from typing import Any

import numpy as np

from trainrt.frontend.tensor_arrays import TensorArray

type ColumnName = str | int
# From a table's path in the batch, such as "x" or "x/features", to its columns in model order.
type ColumnNames = dict[str, list[ColumnName]]

_SCALARS = (int, float, str, bytes, np.generic)
_NEVER_TABLES: set[type] = {np.ndarray, TensorArray, type(None), bool, int, float, str}


def may_hold_table(data: Any) -> bool:
    """A check that is fast enough for every step. False only if `data` has no table."""
    kind = type(data)
    if kind is tuple:
        return not _NEVER_TABLES.issuperset(map(type, data))
    if kind is dict:
        return not _NEVER_TABLES.issuperset(map(type, data.values()))
    return kind not in _NEVER_TABLES


def match_batch_columns(x: Any, y: Any, known: ColumnNames) -> tuple[Any, Any]:
    return (
        match_columns(x, "x", known) if may_hold_table(x) else x,
        match_columns(y, "y", known) if may_hold_table(y) else y,
    )


def match_columns(data: Any, path: str, known: ColumnNames) -> Any:
    """`data`, with each table's columns in the order that `known` has for it. The names of a table
    at a new path are added to `known`. Returns `data` itself if no table has to be reordered."""
    kind = type(data)
    if kind in _NEVER_TABLES:
        return data
    if isinstance(data, tuple | list):
        if isinstance(data, list) and (not data or isinstance(data[0], (*_SCALARS, list))):
            return data
        items = [
            # `model(x)` and `model(*(x,))` are the same call, so index 0 adds nothing to the path.
            item
            if type(item) in _NEVER_TABLES
            else match_columns(item, f"{path}/{index}" if index else path, known)
            for index, item in enumerate(data)
        ]
        if all(map(is_, items, data, strict=True)):
            return data
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    if isinstance(data, dict | Mapping):
        values = {key: match_columns(item, f"{path}/{key}", known) for key, item in data.items()}
        return data if all(map(is_, values.values(), data.values(), strict=True)) else values
    if _is_table(data):
        return _match_table(data, path, known)
    if kind.__module__ == "torch":
        _NEVER_TABLES.add(kind)  # it cannot be named here without importing PyTorch
    return data


def match_row_columns(rows: Any, path: str, known: ColumnNames) -> Any:
    """For a list whose items are stacked into one array. They may be tables, such as the windows
    of a time series, or the Series that `iterrows` yields."""
    if not isinstance(rows, list) or not rows:
        return rows
    if _is_table(rows[0]):
        return [_match_table(row, path, known) if _is_table(row) else row for row in rows]
    if hasattr(type(rows[0]), "iloc") and path in known:
        return [_match_series(row, known[path]) for row in rows]
    return rows


def _is_table(data: Any) -> bool:
    return hasattr(type(data), "columns") and hasattr(type(data), "__array__")


def _convert_labels(labels: list[Any]) -> list[ColumnName]:
    return [label if type(label) in (str, int) else str(label) for label in labels]


def _match_series(row: Any, expected: list[ColumnName]) -> Any:
    """Only if its index holds the column names: another index may label time steps."""
    if not hasattr(type(row), "iloc"):
        return row
    names = _convert_labels(row.index.tolist())
    indices = {name: index for index, name in enumerate(names)}
    if names == expected or len(indices) != len(names) or indices.keys() != set(expected):
        return row
    return row.iloc[[indices[name] for name in expected]]


def _match_table(table: Any, path: str, known: ColumnNames) -> Any:
    labels = table.column_names if hasattr(type(table), "column_names") else table.columns
    labels = labels.tolist() if hasattr(labels, "tolist") else list(labels)
    names = _convert_labels(labels)
    if path not in known:
        # An argument that was positional in training may now be a keyword, or the reverse.
        same_root = (other for key, other in known.items() if key[0] == path[0])
        known[path] = next((other for other in same_root if set(other) == set(names)), names)
    expected = known[path]
    if names == expected:
        return table
    indices = {name: index for index, name in enumerate(names)}
    if indices.keys() != set(expected):
        missing = [name for name in expected if name not in indices]
        unexpected = [name for name in names if name not in set(expected)]
        raise ValueError(
            f"expected the table {path!r} to have the columns that the trainer was trained on, but "
            f"{_abbreviate(missing)} are missing and {_abbreviate(unexpected)} are unexpected; "
            "select or rename the columns, or call trainer.column_names.clear() to train on others"
        )
    if not len(indices) == len(names) == len(expected):
        raise ValueError(
            f"cannot match the columns {_abbreviate(names)} of the table {path!r} to "
            f"{_abbreviate(expected)}, because names repeat; make them unique"
        )
    order = [indices[name] for name in expected]
    if hasattr(type(table), "iloc"):
        return table.iloc[:, order]
    return table.select([labels[index] for index in order])


def _abbreviate(names: list[ColumnName]) -> str:
    return repr(names) if len(names) <= 8 else f"{names[:8]!r} and {len(names) - 8} more"
