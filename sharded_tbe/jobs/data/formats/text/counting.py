"""Counting the rows of many text files: on all workers, and shared among ranks."""

from collections.abc import Generator, Iterable, Sequence

from sharded_tbe.errors import InvalidValueError
from sharded_tbe.jobs.data.formats.text import file as text_file
from sharded_tbe.jobs.data.formats.text.blocks import Extent
from sharded_tbe.jobs.data.formats.text.file import TextFile
from sharded_tbe.jobs.data.parallel.ahead import read_ahead

# The extents in one rank's part of each file, or None where that part could not be counted alone.
Counts = list[list[Extent] | None]


def count(files: Sequence[TextFile], threads: int) -> None:
    """Give every file its extents."""
    join_shares(files, [count_share(files, threads, rank=0, world_size=1)])


def count_share(files: Sequence[TextFile], threads: int, rank: int, world_size: int) -> Counts:
    """One rank's part of the counting: a stretch of each large file, and some of the others."""
    counts: Counts = [[] for _ in files]

    def count_part(number: int, part: int, parts: int) -> Generator[None, None, None]:
        extents = []
        try:
            for extent in files[number].count_blocks(part, parts):
                extents.append(extent)
                yield  # Here a signal, or an error in another file, can end the count.
            counts[number] = extents
        except InvalidValueError:
            if parts == 1:
                raise
            # Only a count from the file's start can tell whether this is a mistake, and its line.
            counts[number] = None

    streams = []
    for number, file in enumerate(files):
        if file.is_seekable and file.size >= world_size * text_file.BLOCK_BYTES:
            streams.append(count_part(number, rank, world_size))
        elif number % world_size == rank:
            streams.append(count_part(number, 0, 1))
    for _ in read_ahead(streams, threads=threads, budget=1, size=lambda _: 0):
        pass
    return counts


def join_shares(files: Iterable[TextFile], shares: Sequence[Counts]) -> None:
    """Give the files the extents that all ranks' shares, in order, add up to."""
    for file, *parts in zip(files, *shares, strict=True):
        if None not in parts:
            file.extents = [extent for part in parts for extent in part]
