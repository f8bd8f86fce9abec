"""Arrow columns to labels, dense values and ids. A value means the same in every file format."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sharded_tbe._util.checks import check_choice, check_count
from sharded_tbe.jobs.config.data import FeatureConfig, IdMode
from sharded_tbe.jobs.data.hashing import hash_bytes, remainder
from sharded_tbe.jobs.data.rows import Bags, offsets_of
from sharded_tbe.tables import MAX_ROWS

MAX_ID_BYTES = 65_536
# 2.87E+05; 1,024; thousands after no-break spaces; a typographic minus
_REFORMATTED = r"^(-?\d(\.\d+)?[eE]\+\d+|-?\d+([,\x{a0}\x{202f}]\d+)+|\x{2212}\d+)$"
_NO_TEXT = pa.scalar(None, pa.string())


class BadValueError(ValueError):
    """The value at `index` of a column cannot be used."""

    def __init__(self, index: int, cause: str) -> None:
        super().__init__(cause)
        self.index = index


def refuse(column: pa.Array, bad: np.ndarray | pa.Array, cause: str) -> None:
    """Raise for the first value that `bad` marks, if there is one."""
    marks = bad if isinstance(bad, np.ndarray) else _numpy(bad.fill_null(False))
    if marks.any():
        raise _bad_value(column, int(marks.argmax()), cause)


def to_labels(column: pa.Array) -> np.ndarray:
    cause = "is not a label, which is 0 or 1"
    column = _plain(column)
    if _is_text(column):
        for word, digit in ("true", "1"), ("false", "0"):
            column = pc.if_else(pc.equal(pc.ascii_lower(column), word), digit, column)
    labels = _numpy(_cast(column, pa.float64(), cause))
    refuse(column, (labels != 0) & (labels != 1), cause)
    return labels.astype(np.float32)


def to_dense(column: pa.Array) -> np.ndarray:
    """Float32 values, with NaN for missing ones."""
    cause = "is not a number (see data.missing and data.decimal)"
    values = _numpy(_cast(_plain(column), pa.float32(), cause))
    refuse(column, np.isinf(values), "is out of float32's range")
    return values


def to_bags(column: pa.Array, rows: int, mode: IdMode, feature: FeatureConfig) -> Bags:
    """The table rows that each value of a column names."""
    if feature.separator and not pa.types.is_nested(column.type):
        # Brackets and quotes are how pandas writes a list.
        lists = pc.split_pattern(pc.utf8_trim(_text(_plain(column)), "[] "), feature.separator)
        column = pa.ListArray.from_arrays(
            lists.offsets, pc.utf8_trim(lists.values, "'\" "), mask=lists.is_null()
        )
    if not pa.types.is_nested(column.type):
        ids, present = _to_ids(column, rows, mode)
        if mode == "modulo" and not present.all():
            return Bags(ids[present], offsets_of(present))
        return Bags.even(ids)
    offsets = offsets_of(_numpy(pc.list_value_length(column).fill_null(0)))
    try:
        ids, present = _to_ids(column.flatten(), rows, mode)
    except BadValueError as error:
        row = np.searchsorted(offsets, error.index, "right") - 1
        raise BadValueError(int(row), str(error)) from None
    if not present.all():
        ids, offsets = ids[present], offsets_of(present)[offsets]
    bags = Bags(ids, offsets)
    return bags.last(feature.max_length) if feature.max_length else bags


def hash_ids(
    values: Sequence[str | None] | Sequence[int | None] | np.ndarray,
    rows: int,
    ids: IdMode = "hash",
) -> np.ndarray:
    """The rows that a job gives these raw ids in a table of `rows` rows, for use in serving.

    `ids` is the job's `data.ids`. A missing id gives row 0, or -1 (no row) with `modulo`.
    """
    check_choice("ids", ids, IdMode)
    check_count("rows", rows, 1, MAX_ROWS)
    found, present = _to_ids(pa.array(values), rows, ids)
    return np.where(present, found, -1) if ids == "modulo" else found


def _to_ids(column: pa.Array, rows: int, mode: IdMode) -> tuple[np.ndarray, np.ndarray]:
    """A table row for each value, 0 for a missing one, and which values are present."""
    if pa.types.is_dictionary(column.type) and 0 < len(column.dictionary) < len(column):
        with suppress(BadValueError):  # It is found again below if a row has it.
            ids, present = _to_ids(column.dictionary, rows, mode)
            codes = _numpy(column.indices.cast(pa.int64()).fill_null(len(ids)))
            return np.append(ids, 0).take(codes), np.append(present, False).take(codes)
    column = _plain(column)
    if mode == "modulo":
        if not pa.types.is_integer(column.type):
            text = _tidy(_text(column))
            text = pc.if_else(pc.equal(text, ""), _NO_TEXT, text)
            column = _cast(text, pa.int64(), "is not a 64-bit integer, as `ids: modulo` needs")
        values = _numpy(column.fill_null(0))
        values = values if values.dtype == np.uint64 else values.astype(np.int64, copy=False)
        return remainder(values, rows), _numpy(column.is_valid())
    text = _text(column)
    if mode == "hash" and not pa.types.is_integer(column.type):
        text = _tidy(text)
    data, offsets = _bytes(text)
    starts = np.subtract(offsets[:-1], offsets[0], dtype=np.int64)
    lengths = np.subtract(offsets[1:], offsets[:-1], dtype=np.int64)
    refuse(text, lengths > MAX_ID_BYTES, f"is longer than an id may be: {MAX_ID_BYTES:,} bytes")
    present = lengths > 0
    if text.null_count:
        present &= _numpy(text.is_valid())
    if mode == "hash" and len(data):
        zeros = np.flatnonzero((data.take(starts, mode="clip") == ord("0")) & (lengths > 1))
        while len(zeros):
            starts[zeros] += 1
            lengths[zeros] -= 1
            zeros = zeros[(data[starts[zeros]] == ord("0")) & (lengths[zeros] > 1)]
    if rows == 1:
        return np.zeros(len(text), np.int64), present
    return (remainder(hash_bytes(data, starts, lengths), rows - 1) + 1) * present, present


def _tidy(text: pa.Array) -> pa.Array:
    """Ids without spaces around them or the `.0` of a whole number, and in one Unicode form."""
    data = _bytes(text)[0].view(np.int8)
    if not len(data) or data.min() >= ord("0"):  # no spaces, punctuation or non-ASCII
        return text
    text = pc.utf8_trim_whitespace(text)
    if data.min() < 0:
        text = pc.utf8_normalize(text, "NFD")
    refuse(
        text,
        pc.match_substring_regex(text, _REFORMATTED),
        "looks like an id that a spreadsheet has reformatted. Export the ids as text, or set "
        "data.ids=verbatim to use them as they are. A list of ids needs a `separator`",
    )
    return pc.replace_substring_regex(text, r"^(-?\d+)\.0+$", r"\1")


def _text(column: pa.Array) -> pa.Array:
    """Ids as text, with whole floats as integers."""
    if not pa.types.is_floating(column.type):
        return _cast(column, pa.string(), "cannot be an id")
    values = _numpy(column)
    exact = 2.0 ** (np.finfo(values.dtype).nmant + 1)
    refuse(column, np.abs(values) > exact, "is too large for a float to be an exact id")
    whole = values == np.floor(values)
    integers = pa.array(np.where(whole, values, 0).astype(np.int64))
    others = pa.array(values, mask=whole | np.isnan(values))
    return pc.if_else(whole, integers.cast(pa.string()), others.cast(pa.string()))


def _bytes(text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The bytes of a string array's values, and Arrow's offsets, the first of which is theirs."""
    _, offsets, data = text.buffers()
    offsets = np.frombuffer(offsets, np.int32, len(text) + 1, 4 * text.offset)
    return np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]], offsets


def _cast(column: pa.Array, kind: pa.DataType, cause: str) -> pa.Array:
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


def _bad_value(column: pa.Array, index: int, cause: str) -> BadValueError:
    value = column[index].as_py()
    shown = "a missing value" if value is None else f"{value!r:.60}"
    return BadValueError(index, f"{shown} {cause}")


def _plain(column: pa.Array) -> pa.Array:
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def _is_text(column: pa.Array) -> bool:
    return column.type in (pa.string(), pa.large_string())


def _numpy(column: pa.Array) -> np.ndarray:
    return column.to_numpy(zero_copy_only=False)
