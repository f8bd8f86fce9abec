"""Delimited text: Criteo's TSV, and CSV with a header.

Arrow parses blocks of whole lines. Python's csv module reads the header, and goes over a block
again when a message needs a line number.
"""

import bisect
import bz2
import csv
import gzip
import io
import itertools
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from sharded_tbe.errors import InvalidValueError
from sharded_tbe.jobs.config.data import CRITEO_COLUMNS, DataConfig
from sharded_tbe.jobs.data.formats.base import Block, find_columns, fold, take

BLOCK_CHARS = 2**21
SAMPLE_CHARS = 2**16
MAX_LINE_CHARS = 2**24
HEADER_LINES = 32  # Titles and comments may come before the header.
DELIMITERS = "\t,;|"
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


class Mark(NamedTuple):
    """The start of a block."""

    rows: int  # those before it
    line: int
    offset: int  # from tell()


class Line(NamedTuple):
    """A line near the top of a file, as one delimiter would split it."""

    start: Mark
    end: Mark
    delimiter: str
    cells: list[str]


class TextFile:
    """A file of delimited text, such as CSV or Criteo's TSV, which may be compressed."""

    def __init__(self, path: Path, columns: list[str], config: DataConfig) -> None:
        self.path = path
        self._config = config
        self._missing = ["", *config.missing]
        lines = self._top_lines()
        self._empty = not lines  # as some parts of a job's output are
        if self._empty:
            return
        wanted = set(map(fold, columns))
        header = max(lines, key=lambda x: (len(wanted & set(map(fold, x.cells))), len(x.cells)))
        known = len(wanted & set(map(fold, header.cells)))
        if config.format == "criteo" and 2 * known < len(wanted):
            header = max(lines[: len(DELIMITERS)], key=lambda line: len(line.cells))
            names, self._start = CRITEO_COLUMNS, header.start
            if len(header.cells) < len(names) or any(header.cells[len(names) :]):
                raise self._wrong_width(header.start.line, len(header.cells), len(names))
        else:
            names, self._start = header.cells, header.end
        self._delimiter, self._width = header.delimiter, len(header.cells)
        self._places = find_columns(columns, names, f"{path}, line {header.start.line}")
        self._numeric = self._places[: 1 + config.num_dense]
        if config.decimal is None and config.num_dense:
            self._refuse_thousands(columns)

    def count(self) -> int:
        return 0 if self._empty else self._marks[-1].rows

    def blocks(self, start: int) -> Iterator[Block]:
        if self._empty:
            return
        mark = self._start
        if start:
            mark = self._marks[bisect.bisect_right(self._marks, start, key=lambda m: m.rows) - 1]
        first = mark.rows
        for text, line, _ in self._texts(mark, BLOCK_CHARS):
            batch = self._parse(text, line, self._places)
            yield Block(first, len(batch), partial(take, batch), partial(self._place, text, line))
            first += len(batch)

    @cached_property
    def _marks(self) -> list[Mark]:
        """The start of every block, then the end of the file."""
        marks = [self._start]
        for text, line, end in self._texts(self._start, BLOCK_CHARS):
            rows = len(self._parse(text, line, self._places[:1]))
            marks.append(end._replace(rows=marks[-1].rows + rows))
        return marks

    @contextmanager
    def _open(self) -> Iterator[IO[str]]:
        opener = _OPENERS.get(self.path.suffix.lower(), open)
        encoding = "utf-8-sig" if self._config.encoding == "utf-8" else self._config.encoding
        try:
            with opener(self.path, "rt", encoding=encoding, errors="surrogateescape") as file:
                yield file
        except (OSError, EOFError, UnicodeError, lzma.LZMAError, zlib.error) as error:
            raise InvalidValueError(f"{self.path} cannot be read: {error}") from None

    def _top_lines(self) -> list[Line]:
        lines: list[Line] = []
        with self._open() as file:
            end = Mark(0, 1, 0)
            while len(lines) < HEADER_LINES * len(DELIMITERS):
                text = self._read_line(file, end.line)
                if not text:
                    break
                self._encode(text, end.line)
                start, end = end, Mark(0, end.line + 1, file.tell())
                if not _is_blank(text):
                    lines += [Line(start, end, mark, _split(text, mark)) for mark in DELIMITERS]
        return lines

    def _texts(self, mark: Mark, size: int) -> Iterator[tuple[str, int, Mark]]:
        """Blocks of whole records, each with its first line's number and its end."""
        line = mark.line
        with self._open() as file:
            file.seek(mark.offset)
            while text := file.read(size):
                end = line + text.count("\n")
                parts, quotes, extra = [text], '"' in text and text.count('"'), 0
                # Finish the line, and go on while it seems to be inside a quoted value.
                while rest := self._read_line(file, end):
                    parts.append(rest)
                    end, quotes, extra = end + 1, quotes + rest.count('"'), extra + len(rest)
                    if quotes % 2 == 0 or extra > csv.field_size_limit():
                        break
                yield "".join(parts), line, Mark(0, end, file.tell())
                line = end

    def _read_line(self, file: IO[str], line: int) -> str:
        text = file.readline(MAX_LINE_CHARS)
        if len(text) == MAX_LINE_CHARS:
            raise InvalidValueError(
                f"{self.path}, line {line}: over {MAX_LINE_CHARS:,} characters long"
            )
        return text

    def _encode(self, text: str, line: int) -> bytes:
        try:
            return text.encode()
        except UnicodeEncodeError as error:
            line += text.count("\n", 0, error.start)
            raise InvalidValueError(
                f"{self.path}, line {line}: this is not {self._config.encoding} text. Set "
                "data.encoding (cp1252 or utf-16, say), or data.format if the file is not text"
            ) from None

    def _parse(self, text: str, line: int, places: list[int]) -> pa.RecordBatch:
        """The columns at `places` as strings, without rows that have none of the wanted values."""
        data, quoted = self._encode(text, line) + b"\n", '"' in text
        names = [str(i) for i in range(self._width)]
        distinct = [names[i] for i in dict.fromkeys(places)]
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(data),
                pyarrow.csv.ReadOptions(
                    column_names=names, block_size=len(data), use_threads=False
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self._delimiter,
                    newlines_in_values=quoted,
                    invalid_row_handler=lambda row: "skip" if _is_blank(row.text) else "error",
                ),
                pyarrow.csv.ConvertOptions(
                    include_columns=distinct,
                    column_types=dict.fromkeys(distinct, pa.string()),
                    null_values=self._missing,
                    strings_can_be_null=True,
                    check_utf8=False,
                ),
            )
        except pa.ArrowInvalid as error:
            list(self._records(text, line))
            raise InvalidValueError(f"{self.path}, from line {line}: {error}") from None
        if quoted and len(table) < text.count("\n") + (not text.endswith("\n")):
            list(self._records(text, line))  # Arrow lets a stray quote swallow lines.
        padded = " " in text or not text.isascii() or (self._delimiter != "\t" and "\t" in text)
        columns = [self._clean(table[names[i]].combine_chunks(), i, padded) for i in places]
        batch = pa.record_batch(columns, names=[names[i] for i in places])
        if not columns[0].null_count:
            return batch
        if places != self._places:
            return self._parse(text, line, self._places)
        filled = columns[0].is_valid()
        for column in columns[1:]:
            filled = pc.or_(filled, column.is_valid())
        return batch.filter(filled)

    def _clean(self, column: pa.Array, place: int, padded: bool) -> pa.Array:
        if padded:
            column = pc.utf8_trim_whitespace(column)
            missing = pc.is_in(column, pa.array(self._missing))
            column = pc.if_else(missing, pa.scalar(None, pa.string()), column)
        if self._config.decimal == "," and place in self._numeric:
            column = pc.replace_substring_regex(column, r"\.(\d{3})\b", r"\1")
            column = pc.replace_substring(column, ",", ".")
        return column

    def _refuse_thousands(self, columns: list[str]) -> None:
        """Raise if a dense column begins with values such as 12, 987 and 3.168, and no others."""
        for text, line, _ in itertools.islice(self._texts(self._start, SAMPLE_CHARS), 1):
            batch = self._parse(text, line, self._places)
            for i in range(1, len(self._numeric)):
                small = pc.match_substring_regex(batch[i], r"^-?\d{1,3}$")
                grouped = pc.match_substring_regex(batch[i], r"^-?[1-9]\d{0,2}(\.\d{3})+$")
                row = pc.index(grouped, True).as_py()
                if row >= 0 and small.true_count and not pc.or_(small, grouped).false_count:
                    raise InvalidValueError(
                        f"{self.path}, {self._place(text, line, row)}, column {columns[i]!r}: "
                        f"the point in {batch[i][row]} may separate thousands. Set data.decimal "
                        "to ',' if it does, or to '.' if not"
                    )

    def _records(self, text: str, first: int) -> Iterator[int]:
        """The line of each row that `_parse` keeps. Raises at a malformed one."""
        reader = csv.reader(io.StringIO(text), delimiter=self._delimiter, strict=True)
        line = first
        try:
            for cells in reader:
                if len(cells) != self._width:
                    if not _is_blank("".join(cells)):
                        raise self._wrong_width(line, len(cells), self._width)
                elif any(cells[i].strip() not in self._missing for i in self._places):
                    yield line
                line = first + reader.line_num
        except csv.Error as error:
            raise InvalidValueError(
                f"{self.path}, line {line}: a quote is not closed ({error})"
            ) from None

    def _place(self, text: str, first: int, row: int) -> str:
        return f"line {next(itertools.islice(self._records(text, first), row, None), first)}"

    def _wrong_width(self, line: int, found: int, expected: int) -> InvalidValueError:
        criteo = self._config.format == "criteo" and expected == len(CRITEO_COLUMNS)
        layout = " (a label, 13 numbers and 26 ids)" if criteo else ""
        return InvalidValueError(
            f"{self.path}, line {line}: expected {expected} columns{layout}, found {found}"
        )


def _is_blank(text: str) -> bool:
    """Whether a line has no values. Ctrl-Z ends some files from Windows."""
    return not text.strip(DELIMITERS + ' "\n\x1a')


def _split(text: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([text], delimiter=delimiter))
    except csv.Error:  # a value too long for the csv module
        return text.rstrip("\n").split(delimiter)
