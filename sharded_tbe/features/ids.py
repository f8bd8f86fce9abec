"""Ids to rows of a table. Trained tables depend on this, so its results must never change."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sharded_tbe.features.arrays import cast, refuse, to_numpy
from sharded_tbe.features.hashing import hash_bytes, remainder
from sharded_tbe.features.recipe import IdMode
from sharded_tbe.features.text import NO_TEXT, Text

MAX_ID_BYTES = 65_536
# 2.87E+05; 1,024; thousands after no-break spaces; a typographic minus
_REFORMATTED = r"^(-?\d(\.\d+)?[eE]\+\d+|-?\d+([,\x{a0}\x{202f}]\d+)+|\x{2212}\d+)$"
_REFORMATTED_CAUSE = (
    "looks like an id that a spreadsheet has reformatted. Export the ids as text, or set "
    "data.ids=verbatim to use them as they are. A list of ids needs a `separator`"
)

# The rows of the table, or for each value those of its own table.
TableSize = int | np.ndarray


class TableRows(NamedTuple):
    """The row of each value of a column."""

    rows: np.ndarray  # int64, and 0 for a missing value
    present: np.ndarray  # bool


def tidied(text: Text) -> Text:
    """Trimmed ids without the `.0` of a whole number, and in one Unicode form."""
    if not text.is_ascii:
        text = Text(pc.utf8_normalize(text.array, "NFD"))
    may_be_numbers = text.may_start_with("0123456789-\u2212")
    if not may_be_numbers or (text.is_ascii and not text.has_any(".,+")):
        return text
    refuse(text.array, pc.match_substring_regex(text.array, _REFORMATTED), _REFORMATTED_CAUSE)
    return Text(pc.replace_substring_regex(text.array, r"^(-?\d+)\.0+$", r"\1"))


def rows_of_integers(column: pa.Array, rows: TableSize) -> TableRows:
    """`id % rows`."""
    values = to_numpy(column.fill_null(0) if column.null_count else column)
    if len(values) and values.min() >= 0 and int(values.max()) < np.min(rows):
        return TableRows(values.astype(np.int64, copy=False), _is_valid(column))
    values = values if values.dtype == np.uint64 else values.astype(np.int64, copy=False)
    return TableRows(remainder(values, rows), _is_valid(column))


def rows_of_text(text: Text, rows: TableSize, mode: IdMode) -> TableRows:
    """The rows of ids that have been `tidied`, unless they are verbatim."""
    if mode == "modulo":
        return _rows_of_numerals(text, rows)
    data, starts, lengths = text.data, text.offsets[:-1], np.diff(text.offsets)
    cause = f"is longer than an id may be: {MAX_ID_BYTES:,} bytes"
    refuse(text.array, lengths > MAX_ID_BYTES, cause)
    present = (lengths > 0) & _is_valid(text.array)
    if mode == "hash" and len(data):
        # Leading zeros are no part of an id, but one of nothing else keeps its last.
        padded = np.flatnonzero((text.first_bytes == ord("0")) & (lengths > 1) & present)
        if len(padded):
            rest = pc.binary_length(pc.ascii_ltrim(text.array.take(padded), "0"))
            lengths[padded] = np.maximum(to_numpy(rest), 1)
            starts = text.offsets[1:] - lengths
    # Row 0 is for missing ids, and for all ids in a table that has no other.
    hashed = remainder(hash_bytes(data, starts, lengths), np.maximum(rows - 1, 1))
    hashed += rows > 1
    hashed *= present
    return TableRows(hashed, present)


def _rows_of_numerals(text: Text, rows: TableSize) -> TableRows:
    """`id % rows` for ids from -2**63 to 2**64 - 1, which no one integer type holds."""
    cause = "is not a 64-bit integer, as `ids: modulo` needs"
    numerals = text.nonempty()
    if not text.may_start_with("-"):
        return rows_of_integers(cast(numerals, pa.uint64(), cause), rows)
    is_negative = pc.starts_with(numerals, "-")
    negative = cast(pc.if_else(is_negative, numerals, NO_TEXT), pa.int64(), cause)
    others = cast(pc.if_else(is_negative, NO_TEXT, numerals), pa.uint64(), cause)
    found = rows_of_integers(negative, rows).rows + rows_of_integers(others, rows).rows
    return TableRows(found, _is_valid(numerals))


def _is_valid(column: pa.Array) -> np.ndarray:
    return to_numpy(column.is_valid()) if column.null_count else np.ones(len(column), bool)
