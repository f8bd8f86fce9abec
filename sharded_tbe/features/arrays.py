"""Operations on Arrow columns that name the value they fail on."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sharded_tbe.errors import InvalidValueError

_SHOWN_CHARACTERS = 60


class BadValueError(InvalidValueError):
    """A value cannot be used. `index` is its row, or None if the column's type is at fault."""

    def __init__(self, cause: str, index: int | None = None, column: str = "") -> None:
        super().__init__(cause)
        self.index, self.column = index, column


@contextmanager
def reading_column(name: str, column: pa.Array) -> Iterator[None]:
    """Give the errors of a block the name of the column that it converts."""
    try:
        yield
    except BadValueError as error:
        raise BadValueError(str(error), error.index, name) from None
    except pa.ArrowNotImplementedError:
        cause = f"values of type {column.type} cannot be used here"
        raise BadValueError(cause, None, name) from None


@contextmanager
def reading_items(offsets: np.ndarray) -> Iterator[None]:
    """Let the errors of a block that converts the items of lists name the list's row."""
    try:
        yield
    except BadValueError as error:
        row = np.searchsorted(offsets, error.index or 0, "right") - 1
        raise BadValueError(str(error), int(row)) from None


def refuse(column: pa.Array, bad: np.ndarray | pa.Array, cause: str) -> None:
    """Raise for the first value that `bad` marks, if there is one."""
    marks = bad if isinstance(bad, np.ndarray) else to_numpy(bad.fill_null(False))
    if marks.any():
        raise _bad_value(column, int(marks.argmax()), cause)


def cast(column: pa.Array, kind: pa.DataType, cause: str) -> pa.Array:
    options = pc.CastOptions(kind, allow_float_truncate=True)
    try:
        return column.cast(options=options)
    except pa.ArrowInvalid:
        low, high = 0, len(column)  # Arrow does not say where, so bisect.
        while high - low > 1:
            middle = (low + high) // 2
            try:
                column[low:middle].cast(options=options)
                low = middle
            except pa.ArrowInvalid:
                high = middle
        raise _bad_value(column, low, cause) from None


def decoded(column: pa.Array) -> pa.Array:
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def to_numpy(column: pa.Array) -> np.ndarray:
    return column.to_numpy(zero_copy_only=False)


def _bad_value(column: pa.Array, index: int, cause: str) -> BadValueError:
    scalar = column[index]
    if isinstance(scalar, pa.ListScalar) and scalar.is_valid:
        value = scalar.values[:_SHOWN_CHARACTERS].to_pylist()  # A list may have millions of items.
    else:
        value = scalar.as_py()
    shown = "a missing value" if value is None else repr(value)[:_SHOWN_CHARACTERS]
    return BadValueError(f"{shown} {cause}", index)
