"""Finds a recipe's columns by their names, in a file's header or among a caller's values."""

import difflib
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np
import pyarrow as pa

from sharded_tbe.errors import InvalidTypeError, InvalidValueError


def fold(name: str) -> str:
    return name.strip().casefold()


def find_column(column: str, names: Sequence[str], where: object) -> int:
    """The place of a column among `names`. Case matters only between namesakes."""
    if names.count(column) == 1:
        return names.index(column)
    folded = [fold(name) for name in names]
    found = folded.count(fold(column))
    if found > 1:
        raise InvalidValueError(f"{where}: {found} columns are named {column!r}")
    if not found:
        close = difflib.get_close_matches(fold(column), folded, n=1)
        hint = f" Did you mean {names[folded.index(close[0])]!r}?" if close else ""
        raise InvalidValueError(
            f"{where}: there is no column {column!r}.{hint} "
            f"The columns are {', '.join(map(repr, names)):.600}"
        )
    return folded.index(fold(column))


def table_of(rows: Any, columns: Sequence[str]) -> pa.Table:
    """These columns of an Arrow table or batch, or of a mapping from names to values."""
    if isinstance(rows, pa.Table | pa.RecordBatch):
        names, keys = rows.schema.names, list(range(rows.num_columns))
    elif hasattr(rows, "keys"):  # A data frame is no `Mapping`, but is read like one.
        keys = list(rows.keys())
        names = list(map(str, keys))
    else:
        raise InvalidTypeError(
            "rows must be an Arrow table, or a mapping from column names to their values, not a "
            f"{type(rows).__name__}"
        )
    arrays = [_to_arrow(name, rows[keys[find_column(name, names, "rows")]]) for name in columns]
    for name, array in zip(columns, arrays, strict=True):
        if len(array) != len(arrays[0]):
            raise InvalidValueError(
                f"column {name!r} has {len(array):,} values, but {columns[0]!r} has "
                f"{len(arrays[0]):,}"
            )
    return pa.table(arrays, names=columns)


def _to_arrow(name: str, values: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if isinstance(values, str | bytes | Mapping | Set) or not hasattr(values, "__len__"):
        raise InvalidTypeError(
            f"column {name!r} must be a list or an array with a value for each row, not a "
            f"{type(values).__name__}"
        )
    try:
        if hasattr(values, "__dlpack__") and not isinstance(values, np.ndarray):
            values = np.asarray(values)  # It is a tensor.
        if isinstance(values, np.ndarray) and values.ndim == 2:
            values = list(values)
        try:
            return pa.array(values, from_pandas=True)
        except OverflowError:  # Arrow takes Python's integers for signed ones of 64 bits.
            return pa.array(_with_numerals(values), from_pandas=True)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise InvalidTypeError(
            f"column {name!r} must hold values of one type, or None: {error}"
        ) from None


def _with_numerals(values: Any) -> Any:
    """`values` with text in place of each integer, in inner lists too."""
    if isinstance(values, int | np.integer):
        return str(values)
    if isinstance(values, list | tuple | np.ndarray):
        return [_with_numerals(value) for value in values]
    return values
