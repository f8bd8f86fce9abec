"""A text file as bytes of UTF-8, whatever its compression and its encoding."""

import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pyarrow as pa

from sharded_tbe.errors import InvalidValueError
from sharded_tbe.jobs.data.formats.text.records import MAX_LINE_BYTES

# Arrow decompresses these without Python's lock. It has no codec for .xz.
_ARROW_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_BUFFER_BYTES = 2**14
_SKIP_BYTES = 2**22


def is_seekable(path: Path, encoding: str) -> bool:
    """Whether the file's own bytes are the text, so that any part of it can be read alone."""
    return encoding == "utf-8" and path.suffix.lower() not in (*_ARROW_CODECS, ".xz")


@contextmanager
def open_text(path: Path, encoding: str, offset: int = 0) -> Iterator[io.BufferedReader]:
    """The text, from `offset` bytes into it."""
    try:
        with ExitStack() as stack:
            if is_seekable(path, encoding):
                file = stack.enter_context(path.open("rb"))
                file.seek(offset)
                yield file
                return
            stream = stack.enter_context(_decompressed(path))
            stream = pa.transcoding_input_stream(stream, encoding, "utf-8")
            while offset and (skipped := stream.read_buffer(min(offset, _SKIP_BYTES)).size):
                offset -= skipped
            yield stack.enter_context(io.BufferedReader(stream, _BUFFER_BYTES))
    except UnicodeError as error:
        raise InvalidValueError(f"{path} is not {encoding} text: {error}") from None
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise InvalidValueError(f"{path} cannot be read: {error}") from None


def _decompressed(path: Path) -> pa.NativeFile:
    suffix = path.suffix.lower()
    if suffix == ".xz":
        return pa.PythonFile(lzma.LZMAFile(path), "r")
    if suffix == ".gz" and _ends_in_zeros(path):
        return pa.PythonFile(gzip.GzipFile(path), "r")
    return pa.input_stream(os.fspath(path), _ARROW_CODECS.get(suffix))


def _ends_in_zeros(path: Path) -> bool:
    """Tape archives and some transfers pad a file, which gzip allows and Arrow does not."""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 4, 0))
        return not any(file.read())


def rest_of_line(file: io.BufferedReader) -> bytes:
    """Up to and with the next LF, CRLF or CR. It gives up on a line that is too long."""
    line = bytearray()
    while len(line) <= MAX_LINE_BYTES and (ahead := file.peek()):
        end = re.search(rb"[\r\n]", ahead)
        line += file.read(end.end() if end else len(ahead))
        if end:
            if end[0] == b"\r" and file.peek().startswith(b"\n"):
                line += file.read(1)
            break
    return bytes(line)
