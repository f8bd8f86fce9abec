"""Which lines of a block of text are rows.

Nearly every line is evidently one, which whole-block operations show. Python's csv module decides
about the others: blank lines, rows without values, line breaks in quotes, and mistakes.
"""

import csv
import itertools
import re
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sharded_tbe.features.arrays import to_numpy

MAX_LINE_BYTES = 2**26
DELIMITERS = "\t,;|"
NEWLINE = ord("\n")
LABEL_STARTS = "01tTfF"
LABELS = {"0", "1", "0.0", "1.0", "true", "false"}
_STARTS_LABEL = np.isin(np.arange(256), list(LABEL_STARTS.encode()))
_QUOTES_HINT = "If quotes are ordinary characters in this file, set data.quotes=false"


class Dialect(NamedTuple):
    """How a file's lines divide into the job's columns."""

    delimiter: str
    width: int
    columns: tuple[str, ...]  # The wanted ones.
    places: tuple[int, ...]  # Their places in a line.
    label: int | None  # The label's place, unless none is read or a folder's name gives it.
    missing: tuple[str, ...]
    quotes: bool | None
    layout: str = ""  # What a message about the width adds.
    drops_empty_rows: bool = False  # Whether a line of only delimiters is no row, without a label.


class BadLineError(Exception):
    """A line is not valid. It is counted from the first of its block, which is 0."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(line, cause)
        self.line, self.cause = line, cause


class Records(NamedTuple):
    """The rows in a block. Row i is its lines `starts[i]` to `stops[i]`, without the last."""

    starts: np.ndarray
    stops: np.ndarray
    lines: int  # The block's lines, but for those of a last row whose quote is still open.


def with_newlines(raw: bytes) -> bytes:
    """`raw` with a line feed, and nothing else, at the end of every line."""
    if b"\r" in raw:
        raw = raw.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return raw if raw.endswith(b"\n") else raw + b"\n"


def line_bounds(data: bytes) -> np.ndarray:
    """Line i is `data[bounds[i] : bounds[i + 1]]`."""
    return np.append(0, np.flatnonzero(np.frombuffer(data, np.uint8) == NEWLINE) + 1)


def spans_of(data: bytes, bounds: np.ndarray) -> pa.Array:
    """The bytes between each two neighbouring bounds, without a copy."""
    buffers = [None, pa.py_buffer(bounds), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, buffers)


def is_blank(text: str) -> bool:
    """Whether a line has no values. Ctrl-Z ends some files from Windows."""
    return not text.strip(DELIMITERS + ' "\r\n\x1a')


def decoded(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise BadLineError(
            data.count(b"\n", 0, error.start),
            "this is not utf-8 text. Set data.encoding (cp1252 or utf-16, say), or data.format "
            "if the file is not text",
        ) from None


def check_length(length: int, line: int) -> None:
    if length > MAX_LINE_BYTES:
        raise BadLineError(line, f"over {MAX_LINE_BYTES:,} bytes long")


def has_quotes(data: bytes, dialect: Dialect) -> bool:
    return dialect.quotes is not False and b'"' in data


def wrong_width(line: int, found: int, expected: int, layout: str) -> BadLineError:
    return BadLineError(line, f"expected {expected} columns{layout}, found {found}")


def find_records(data: bytes, dialect: Dialect) -> Records:
    """The rows of a block that has gone through `with_newlines`. Raises `BadLineError`."""
    if not data.isascii():
        decoded(data)
    if has_quotes(data, dialect):
        bounds = line_bounds(data)
        pattern = _row_pattern(dialect, evident=True).pattern.decode()
        matches = pc.match_substring_regex(spans_of(data, bounds), pattern)
        is_row = to_numpy(matches).copy()
    else:
        bounds, is_row = _evident_rows_without_quotes(data, dialect)
    lengths = np.diff(bounds)
    check_length(int(lengths.max()), int(lengths.argmax()))
    if dialect.drops_empty_rows:
        may_be_empty = rf'^[ "\x{ord(dialect.delimiter):02x}]*\n$'
        is_row &= ~to_numpy(pc.match_substring_regex(spans_of(data, bounds), may_be_empty))
    lines, stops, stop = len(lengths), np.arange(1, len(bounds)), 0
    for line in np.flatnonzero(~is_row & (lengths > 1)).tolist():
        if line < stop:
            continue
        cells, stop = _read_record(data, bounds, line, dialect)
        if stop > lines:
            lines = line
            break
        is_row[line:stop], stops[line] = False, stop
        is_row[line] = _is_row(cells, data[bounds[line] : bounds[stop]], line, dialect)
    starts = np.flatnonzero(is_row[:lines])
    return Records(starts, stops[starts], lines)


def unclosed_quote(line: int) -> BadLineError:
    return BadLineError(line, f"a quote is not closed. {_QUOTES_HINT}")


def _evident_rows_without_quotes(data: bytes, dialect: Dialect) -> tuple[np.ndarray, np.ndarray]:
    """The lines' bounds, and which lines have the right width and something like a label."""
    array = np.frombuffer(data, np.uint8)
    ends_cell = array == NEWLINE
    ends_cell |= array == ord(dialect.delimiter)
    cell_ends = np.flatnonzero(ends_cell)
    last_cells = np.flatnonzero(array.take(cell_ends) == NEWLINE)
    first_cells = np.append(0, last_cells[:-1] + 1)
    bounds = np.append(0, cell_ends[last_cells] + 1)
    is_row = (last_cells - first_cells + 1 == dialect.width) & (np.diff(bounds) > 1)
    if dialect.label is not None:
        before = cell_ends.take(first_cells + dialect.label - 1, mode="clip")
        starts = before + 1 if dialect.label else bounds[:-1]
        is_row &= _STARTS_LABEL[array.take(starts, mode="clip")]
    return bounds, is_row


@lru_cache(maxsize=8)
def _row_pattern(dialect: Dialect, *, evident: bool) -> re.Pattern[bytes]:
    """Matches a row whose wanted cells are quoted as CSV's rules say, if they are quoted.

    An `evident` row also has something like a label. Arrow's regular expressions accept it too.
    """
    delimiter = rf"\x{ord(dialect.delimiter):02x}"
    quoted, rest = r'"[^"]*(?:""[^"]*)*"', rf"[^{delimiter}\n]*"
    cells = [rf'(?:{quoted})?(?:[^"{delimiter}\n]{rest})?'] * dialect.width
    for place in dialect.places:
        cells[place] = rf'(?:{quoted} *| *(?:[^ "{delimiter}\n]{rest})?)'
    if evident and dialect.label is not None:
        cells[dialect.label] = rf'(?: *[{LABEL_STARTS}]{rest}|"[{LABEL_STARTS}][^"]*")'
    return re.compile(rf"^{delimiter.join(cells)}\n$".encode())


def _read_record(
    data: bytes, bounds: np.ndarray, line: int, dialect: Dialect
) -> tuple[list[str], int]:
    """The cells of the record that starts at `line`, and the line after it.

    That is past the end of the block if the record's last quote is still open.
    """
    first = data[bounds[line] : bounds[line + 1]]
    if not has_quotes(first, dialect):
        return first[:-1].decode().split(dialect.delimiter), line + 1
    texts = (data[bounds[i] : bounds[i + 1]].decode() for i in range(line, len(bounds) - 1))
    reader = csv.reader(itertools.chain(texts, ["\n"]), delimiter=dialect.delimiter)
    try:
        return next(reader), line + reader.line_num
    except csv.Error:  # The value is longer than the csv module allows.
        raise unclosed_quote(line) from None


def _is_row(cells: list[str], record: bytes, line: int, dialect: Dialect) -> bool:
    """Whether a record has values. Raises if it is malformed, or may be several rows."""
    if dialect.quotes is None and record.count(b"\n") > 1:
        _refuse_swallowed_rows(record.decode().split("\n")[:-1], line, dialect)
    if len(cells) != dialect.width:
        if is_blank("".join(cells)):
            return False
        raise wrong_width(line, len(cells), dialect.width, dialect.layout)
    if has_quotes(record, dialect) and not _row_pattern(dialect, evident=False).fullmatch(record):
        cause = f"a value has text or spaces outside its quotes: remove them. {_QUOTES_HINT}"
        raise BadLineError(line, cause)
    if dialect.drops_empty_rows:
        return any(cell.strip(" ") for cell in cells)
    if dialect.label is None or cells[dialect.label].lstrip(" ").startswith(tuple(LABEL_STARTS)):
        return True
    values = (cells[place].strip() for place in dialect.places)
    return any(value and value not in dialect.missing for value in values)


def _refuse_swallowed_rows(texts: list[str], line: int, dialect: Dialect) -> None:
    """Raise if a record's first line and another of them are both rows, but for their quotes."""

    def is_whole(text: str) -> bool:
        cells = text.split(dialect.delimiter)
        if len(cells) != dialect.width:
            return False
        return dialect.label is None or cells[dialect.label].strip().lower() in LABELS

    if is_whole(texts[0]) and any(map(is_whole, texts[1:])):
        raise BadLineError(
            line,
            f"a quote here would make one row of {len(texts):,} lines that look like rows "
            f"themselves. {_QUOTES_HINT}. If the value does span lines, set it to true",
        )
