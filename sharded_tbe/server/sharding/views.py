"""The rows of an export or a delta that one device holds, as a snapshot of their own."""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sharded_tbe.errors import InvalidValueError
from sharded_tbe.serving.files import Snapshot
from sharded_tbe.serving.manifest import Part, StoredTable


class Span(NamedTuple):
    """The numbers from `start` up to `stop`, which is not among them."""

    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def within(self, other: "Span") -> "Span":
        """The numbers that both spans have."""
        start = max(self.start, other.start)
        return Span(start, max(start, min(self.stop, other.stop)))


class ShardRows(NamedTuple):
    """A shard's rows: their positions among the table's stored rows, and their ids.

    The two differ only in a pruned table. That is cut by its stored rows, which take the memory.
    """

    stored: Span
    ids: Span


def id_type(shards: Mapping[str, ShardRows]) -> type[np.signedinteger]:
    """The type of the indices and offsets that these shards are sent: the narrowest that fits."""
    most_ids = max(rows.ids.size for rows in shards.values())
    return np.int32 if most_ids <= np.iinfo(np.int32).max else np.int64


class Source(NamedTuple):
    """An export or a delta, named so that every rank can tell that it reads the same one."""

    path: str
    digest: str

    @classmethod
    def of(cls, snapshot: Snapshot) -> "Source":
        digest = hashlib.sha256(snapshot.manifest.model_dump_json().encode()).hexdigest()
        return cls(str(snapshot.path.absolute()), digest)

    def check(self, snapshot: Snapshot) -> Snapshot:
        """Return `snapshot` if it is this one."""
        if Source.of(snapshot).digest != self.digest:
            raise InvalidValueError(
                f"{self.path} is not the same for every shard: it was replaced while it was read, "
                "or the hosts have different copies"
            )
        return snapshot

    def open(self) -> Snapshot:
        return self.check(Snapshot(Path(self.path)))


def find_ids(export: Snapshot, name: str, stored: Span) -> Span:
    """The ids that these stored rows span. Only a pruned table's first and last file are read."""
    table = export.tables[name]
    if table.stored_rows == table.rows or not stored.size:
        return stored

    def id_at(position: int) -> int:
        for number, held in enumerate(_stored_spans(table)):
            if position < held.stop:
                ids, _ = export.part(name, number)
                return int(ids[position - held.start])
        raise AssertionError(f"table {name!r} has no stored row {position}")

    return Span(id_at(stored.start), id_at(stored.stop - 1) + 1)


class ShardView(Snapshot):
    """Some rows of some tables of `whole`, numbered from 0, and no dense model."""

    def __init__(self, whole: Snapshot, shards: Mapping[str, ShardRows]) -> None:
        self._whole, self._shards = whole, shards
        self.path = whole.path
        self.tables = {name: self._narrow(name) for name in shards}
        self.features = {
            feature: table for feature, table in whole.features.items() if table in shards
        }
        self.manifest = whole.manifest.model_copy(
            update={"tables": list(self.tables.values()), "features": list(self.features.items())}
        )

    def dense(self) -> dict[str, Tensor]:
        return {}

    def parts(self, name: str) -> Iterator[tuple[Tensor, Tensor]]:
        own = self._shards[name].ids
        for number in self._own_parts(name):
            ids, packed = self._whole.part(name, number)
            first, stop = torch.searchsorted(ids, torch.tensor(own)).tolist()
            if first < stop:
                yield ids[first:stop] - own.start, packed[first:stop]

    def _own_parts(self, name: str) -> dict[int, Part]:
        """By number, the parts that may hold the shard's rows. A delta's counts are not cut."""
        table, shard = self._whole.tables[name], self._shards[name]
        is_export = self._whole.manifest.parent is None
        found = {}
        for number, held in enumerate(_stored_spans(table)):
            part, possible = table.parts[number], table.possible_ids(number)
            ids = Span(possible.start, possible.stop).within(shard.ids)
            count = held.within(shard.stored).size if is_export else part.count
            if ids.size and count:
                first = ids.start - shard.ids.start
                found[number] = part.model_copy(update={"first": first, "count": count})
        return found

    def _narrow(self, name: str) -> StoredTable:
        rows, parts = self._shards[name].ids.size, list(self._own_parts(name).values())
        return self._whole.tables[name].model_copy(update={"rows": rows, "parts": parts})


def _stored_spans(table: StoredTable) -> Iterator[Span]:
    """The positions of each part's rows among the table's stored rows."""
    start = 0
    for part in table.parts:
        yield Span(start, start + part.count)
        start += part.count
