"""The checksums of a checkpoint's chunks.

`torch.distributed.checkpoint` stores each chunk as the zip archive that `torch.save` makes. That
holds a CRC-32 of every member, which torch computes and never checks. So a save only has to note
those in the header, and checkpoints that predate the header's checksums can be checked too.
"""

import io
import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp

from sharded_tbe.checkpoint.header import damaged

METADATA = ".metadata"
_THREADS = 8  # These read and sum in pieces of 1 MiB, without holding the GIL.
# Damaged bytes can make zipfile raise any of these.
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, ValueError, RuntimeError, EOFError, OverflowError)


class StoredChunk(NamedTuple):
    """Where a chunk's archive lies."""

    file: str
    offset: int
    length: int

    @property
    def name(self) -> str:
        return f"{self.file}:{self.offset}"


def stored_chunks(metadata: Any) -> dict[Any, StoredChunk]:
    """Every chunk of a checkpoint, by its `MetadataIndex`."""
    return {
        index: StoredChunk(place.relative_path, place.offset, place.length)
        for index, place in metadata.storage_data.items()
    }


@contextmanager
def computing_checksums() -> Iterator[None]:
    """Have `torch.save` compute them, which a program can switch off for its own files."""
    before = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        yield
    finally:
        torch.serialization.set_crc32_options(before)


def checksums_of(folder: Path) -> dict[str, int]:
    """What the header says of a checkpoint that was just written. This reads no tensor."""

    def of_chunk(chunk: StoredChunk) -> tuple[str, int]:
        with _opened(folder, chunk) as archive:
            return chunk.name, _checksum(archive)

    metadata = dcp.FileSystemReader(folder).read_metadata()
    with ThreadPoolExecutor(_THREADS) as pool:
        chunks = dict(pool.map(of_chunk, stored_chunks(metadata).values()))
    return {METADATA: zlib.crc32((folder / METADATA).read_bytes()), **chunks}


def verify(folder: Path, chunks: Iterable[StoredChunk], checksums: Mapping[str, int]) -> None:
    """Read these chunks, and raise for one whose bytes are not those that were saved."""

    def verify_chunk(chunk: StoredChunk) -> None:
        try:
            with _opened(folder, chunk) as archive:
                is_intact = _is_intact(archive, checksums.get(chunk.name))
        except _ZIP_ERRORS:
            is_intact = False
        if not is_intact:
            raise damaged(
                folder, f"the chunk at byte {chunk.offset:,} of {chunk.file} has another checksum"
            )

    pool = ThreadPoolExecutor(_THREADS)
    try:
        for task in [pool.submit(verify_chunk, chunk) for chunk in chunks]:
            task.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _is_intact(archive: zipfile.ZipFile, expected: int | None) -> bool:
    members = archive.infolist()
    if expected is None and not any(member.CRC for member in members):
        return True  # The first release saved this with torch's checksums switched off.
    if any(member.compress_type != zipfile.ZIP_STORED for member in members):
        return False
    return expected in (None, _checksum(archive)) and archive.testzip() is None


def _checksum(archive: zipfile.ZipFile) -> int:
    members = [(member.filename, member.file_size, member.CRC) for member in archive.infolist()]
    return zlib.crc32(repr(members).encode())


@contextmanager
def _opened(folder: Path, chunk: StoredChunk) -> Iterator[zipfile.ZipFile]:
    with open(folder / chunk.file, "rb") as file:
        yield zipfile.ZipFile(_ChunkFile(file.fileno(), chunk))


class _ChunkFile(io.RawIOBase):
    """One chunk of an open file, as a file of its own."""

    def __init__(self, descriptor: int, chunk: StoredChunk) -> None:
        self._descriptor = descriptor
        self._chunk = chunk
        self._position = 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        start = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._chunk.length}
        self._position = min(max(start[whence] + offset, 0), self._chunk.length)
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = self._chunk.length - self._position
        size = left if size < 0 else min(size, left)
        data = os.pread(self._descriptor, size, self._chunk.offset + self._position)
        self._position += len(data)
        return data
