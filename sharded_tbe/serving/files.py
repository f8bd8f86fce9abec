"""Exports and deltas on disk.

Both are a folder of `manifest.json`, `dense.safetensors` and each table's parts. A part holds
quantized `rows` and their ascending `ids`, which it leaves out when they are consecutive. So a
pruned export is one that lacks some ids, and a delta is one with a parent.
"""

import os
import re
import shutil
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Literal, Self

import safetensors.torch
import torch
from pydantic import BaseModel, Field, NonNegativeInt, ValidationError, model_validator
from torch import Tensor

from sharded_tbe.serving.quantize import MAX_VALUE, Precision, quantize, row_bytes
from sharded_tbe.tables import MAX_DIM, MAX_ROWS

MANIFEST = "manifest.json"
DENSE = "dense.safetensors"
OWN_FILE = re.compile(r"manifest\.json|(dense|table-\d+-\d+)\.safetensors")
PART_VALUES = 2**23  # 32 MiB of fp32

Token = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
Chunks = Iterable[tuple[Tensor, Tensor]]  # ascending ids [n], and their rows [n, dim]


class Version(BaseModel, frozen=True):
    """One state of a model's weights. The `id` decides what follows what; `number` sorts."""

    model: Token
    id: Token
    number: NonNegativeInt
    step: NonNegativeInt

    @classmethod
    def start(cls, step: int = 0) -> Self:
        """The first version of a new model."""
        return cls(model=uuid.uuid4().hex, id=uuid.uuid4().hex, number=0, step=step)

    def next(self, step: int) -> "Version":
        return Version(model=self.model, id=uuid.uuid4().hex, number=self.number + 1, step=step)

    def __str__(self) -> str:
        return f"version {self.number} ({self.id[:8]}, step {self.step})"


class Part(BaseModel):
    first: NonNegativeInt
    count: NonNegativeInt
    crc32: int


class StoredTable(BaseModel):
    name: str
    rows: Annotated[int, Field(ge=0, le=MAX_ROWS)]
    dim: Annotated[int, Field(ge=1, le=MAX_DIM)]
    pooling: Literal["sum", "mean"] = "sum"
    parts: list[Part] = []

    @property
    def stored_rows(self) -> int:
        return sum(part.count for part in self.parts)

    @property
    def part_rows(self) -> int:
        return max(1, PART_VALUES // self.dim)


class Manifest(BaseModel):
    format: Literal[1] = 1
    version: Version
    parent: Version | None = None
    precision: Precision
    features: list[tuple[str, str]]  # with their tables; JSON tools may reorder a mapping
    tables: list[StoredTable] = Field(min_length=1)
    dense_crc32: int = 0

    @model_validator(mode="after")
    def _features_have_tables(self) -> Self:
        names = {table.name for table in self.tables}
        for feature, table in self.features:
            if table not in names:
                raise ValueError(f"feature {feature!r} looks up {table!r}, which is not a table")
        return self


class Snapshot:
    """An export or a delta, opened for reading. Every file is checked as it is read."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        file = self.path / MANIFEST
        if not file.is_file():
            raise FileNotFoundError(f"{self.path} is not an export or a delta: no {MANIFEST}")
        try:
            self.manifest = Manifest.model_validate_json(file.read_text(encoding="utf-8-sig"))
        except UnicodeError as error:
            raise ValueError(f"{file} is not UTF-8 text: {error}") from None
        except ValidationError as error:
            first = error.errors()[0]
            if first["loc"] == ("format",):
                raise ValueError(
                    f"{file} has format {first['input']!r}; this sharded-tbe reads format 1"
                ) from None
            key = ".".join(map(str, first["loc"]))
            raise ValueError(f"{file} is damaged: {key or 'top level'}: {first['msg']}") from None
        self.tables = {table.name: table for table in self.manifest.tables}
        self.features = dict(self.manifest.features)

    @classmethod
    def of_export(cls, path: str | os.PathLike[str]) -> Self:
        snapshot = cls(path)
        if snapshot.manifest.parent is not None:
            raise ValueError(f"{snapshot.path} is a delta, not an export")
        return snapshot

    def dense(self) -> dict[str, Tensor]:
        return self._load(DENSE, self.manifest.dense_crc32)

    def parts(self, name: str) -> Iterator[tuple[Tensor, Tensor]]:
        """The ids and the packed rows of each part of a table."""
        table, end = self.tables[name], 0
        width = row_bytes(table.dim, self.manifest.precision)
        for number, part in enumerate(table.parts):
            file = _part_name(list(self.tables).index(name), number)
            tensors = self._load(file, part.crc32)
            rows = tensors["rows"]
            ids = tensors.get("ids", part.first + torch.arange(len(rows)))
            if rows.shape != (part.count, width) or not end <= ids[0] <= ids[-1] < table.rows:
                raise ValueError(
                    f"{self.path / file} does not hold what {MANIFEST} says of table {name!r}"
                )
            end = int(ids[-1]) + 1
            yield ids, rows

    def ids(self, name: str) -> Tensor:
        """The ids of all the rows that are stored for a table."""
        return torch.cat([torch.arange(0), *(ids for ids, _ in self.parts(name))])

    def check_follows(
        self, version: Version, precision: Precision, tables: Iterable[StoredTable]
    ) -> None:
        """Raise unless this is the next delta for a lookup that serves these."""
        manifest = self.manifest
        if manifest.parent is None:
            raise ValueError(f"{self.path} is an export, not a delta")
        if manifest.version.model != version.model:
            raise ValueError(
                f"{self.path} is for another model: {manifest.version.model}, and this is "
                f"{version.model}"
            )
        if manifest.parent.id != version.id:
            raise ValueError(
                f"{self.path} is out of order: it follows {manifest.parent}, and this lookup is "
                f"at {version}"
            )
        if manifest.precision != precision:
            raise ValueError(
                f"{self.path} holds {manifest.precision} rows, and the export {precision}; "
                "train and export with the same export.precision"
            )
        for table in tables:
            other = self.tables.get(table.name)
            if other is None or (other.rows, other.dim) != (table.rows, table.dim):
                raise ValueError(
                    f"{self.path} has no table {table.name!r} of {table.rows:,} x {table.dim}"
                )

    def size(self) -> int:
        return sum(file.stat().st_size for file in self.path.iterdir())

    def _load(self, name: str, crc32: int) -> dict[str, Tensor]:
        data = (self.path / name).read_bytes()
        if zlib.crc32(data) != crc32:
            raise ValueError(
                f"{self.path / name} is truncated or damaged: its checksum is not the one in "
                f"{MANIFEST}"
            )
        return safetensors.torch.load(data)


def write(
    path: Path, outline: Manifest, chunks: Iterable[Chunks], dense: Mapping[str, Tensor]
) -> Snapshot:
    """Store each table's `chunks`, one at a time. `path` appears whole or stays as it was."""
    path = path.expanduser().resolve()
    for file in path.iterdir() if path.exists() else ():
        if not OWN_FILE.fullmatch(file.name):
            raise FileExistsError(f"will not replace {path}: {file.name} is no part of an export")
    partial, old = (path.with_name(f".{path.name}.{suffix}") for suffix in ("partial", "old"))
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    manifest = outline.model_copy(deep=True)
    try:
        for index, (table, pieces) in enumerate(zip(manifest.tables, chunks, strict=True)):
            table.parts = []
            for ids, rows in pieces:
                if len(ids):
                    file = partial / _part_name(index, len(table.parts))
                    table.parts.append(_write_part(file, table, ids, rows, manifest.precision))
        copies = {key: value.detach().cpu().contiguous().clone() for key, value in dense.items()}
        manifest.dense_crc32 = _write_file(partial / DENSE, safetensors.torch.save(copies))
        _write_file(partial / MANIFEST, manifest.model_dump_json(indent=1).encode())
        if path.exists():
            shutil.rmtree(old, ignore_errors=True)
            path.rename(old)
        partial.rename(path)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return Snapshot(path)


def delta_name(version: Version) -> str:
    return f"{version.model[:8]}-{version.number:08d}"


def list_deltas(folder: Path) -> list[tuple[str, int, Path]]:
    """The model prefix, number and path of each delta in `folder`, in order."""
    matches = (re.fullmatch(r"([0-9a-f]{8})-(\d+)", path.name) for path in folder.iterdir())
    return sorted((match[1], int(match[2]), folder / match[0]) for match in matches if match)


def deltas_after(folder: Path, version: Version) -> list[Path]:
    """The deltas in `folder` that are of `version`'s model and later than it, in order."""
    model = version.model[:8]
    return [
        path for m, number, path in list_deltas(folder) if m == model and number > version.number
    ]


def _part_name(table: int, part: int) -> str:
    return f"table-{table:04d}-{part:05d}.safetensors"


def _write_part(
    file: Path, table: StoredTable, ids: Tensor, rows: Tensor, precision: Precision
) -> Part:
    rows = rows.detach().cpu().float()
    fits = rows.abs().amax(1) <= MAX_VALUE[precision]
    if not fits.all():
        row = int(fits.logical_not().nonzero()[0])
        raise ValueError(
            f"table {table.name!r}: row {int(ids[row])} holds a value of size "
            f"{float(rows[row].abs().max()):g}, and {precision} takes finite values up to "
            f"{MAX_VALUE[precision]:,}. Did training diverge?"
        )
    tensors = {"rows": quantize(rows, precision)}
    if ids[-1] - ids[0] >= len(ids):
        tensors["ids"] = ids.contiguous()
    crc32 = _write_file(file, safetensors.torch.save(tensors))
    return Part(first=int(ids[0]), count=len(ids), crc32=crc32)


def _write_file(file: Path, data: bytes) -> int:
    try:
        with file.open("wb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(file)) from None  # a full disk names none
    return zlib.crc32(data)
