"""Exports and deltas from tensors, for a training loop of the user's own."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from sharded_tbe._util.checks import check_choice
from sharded_tbe.serving import files
from sharded_tbe.serving.files import Manifest, Snapshot, StoredTable, Version
from sharded_tbe.serving.quantize import Precision
from sharded_tbe.tables import Table

TablePooling = Literal["sum", "mean"]


def export_tables(
    path: str | os.PathLike[str],
    weights: Mapping[str, Tensor],
    precision: Precision = "int8",
    *,
    keep: Mapping[str, Tensor] | None = None,
    features: Mapping[str, str] | None = None,
    pooling: TablePooling | Mapping[str, TablePooling] = "sum",
    dense: Mapping[str, Tensor] | None = None,
    step: int = 0,
) -> Path:
    """Write each table's `[rows, dim]` `weights` to the folder `path` as a new model.

    `keep` prunes the tables that it names to the given row ids. `features` gives each feature's
    table, in a request's order; by default each table has one feature of its own name. `dense`
    is stored unchanged.
    """
    check_choice("precision", precision, Precision)
    if not weights:
        raise ValueError("an export needs at least one table")
    keep = keep or {}
    features = features or {name: name for name in weights}
    modes = dict.fromkeys(weights, pooling) if isinstance(pooling, str) else pooling
    for what, names in (("keep", keep), ("features", features.values()), ("pooling", modes)):
        check_names(what, names, weights)
    tables = []
    for name, values in weights.items():
        if values.dim() != 2:
            raise ValueError(f"table {name!r} must be [rows, dim], not {list(values.shape)}")
        shape, mode = Table(name, len(values), values.shape[1]), modes.get(name, "sum")
        check_choice(f"table {name!r}: pooling", mode, TablePooling)
        tables.append(StoredTable(name=name, rows=shape.rows, dim=shape.dim, pooling=mode))
    outline = Manifest(
        version=Version.start(step),
        precision=precision,
        features=list(features.items()),
        tables=tables,
    )
    chunks = [_chunks(table, weights[table.name], keep.get(table.name)) for table in tables]
    return files.write(Path(path), outline, chunks, dense or {}).path


def export_delta(
    folder: str | os.PathLike[str],
    weights: Mapping[str, Tensor],
    changed: Mapping[str, Tensor],
    *,
    after: str | os.PathLike[str],
    dense: Mapping[str, Tensor] | None = None,
    step: int = 0,
) -> Path:
    """Write the `changed` row ids of `weights` as the delta that follows `after`.

    `after` is an export, or the previous delta. The result is a new folder inside `folder`.
    """
    parent = Snapshot(after)
    check_names("changed", changed, parent.tables)
    for name in changed:
        shape = (parent.tables[name].rows, parent.tables[name].dim)
        if name not in weights or weights[name].shape != shape:
            raise ValueError(f"weights must hold table {name!r} as {list(shape)}, as in {after}")
    version = parent.manifest.version.next(step)
    path = Path(folder, files.delta_name(version)).expanduser()
    if path.exists():
        raise FileExistsError(f"{after} is already followed by {path}; pass the newest as `after`")
    update = {"version": version, "parent": parent.manifest.version}
    chunks = [
        _chunks(table, weights[name], changed[name]) if name in changed else ()
        for name, table in parent.tables.items()
    ]
    return files.write(path, parent.manifest.model_copy(update=update), chunks, dense or {}).path


def check_names(what: str, names: Iterable[str], known: Mapping[str, object]) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f"{what} names {name!r}, which is not among {', '.join(known)}")


def _chunks(
    table: StoredTable, weights: Tensor, ids: Tensor | None
) -> Iterator[tuple[Tensor, Tensor]]:
    if ids is None:
        for start in range(0, table.rows, table.part_rows):
            rows = weights[start : start + table.part_rows]
            yield torch.arange(start, start + len(rows)), rows
        return
    if ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"table {table.name!r}: row ids must be int32 or int64, not {ids.dtype}")
    ids = ids.unique().cpu().long()
    ids = ids[ids != -1]
    for row in ids[(ids < 0) | (ids >= table.rows)][:1].tolist():
        raise ValueError(f"table {table.name!r} has {table.rows:,} rows, so no row {row}")
    for chunk in ids.split(table.part_rows):
        yield chunk, weights.detach()[chunk]
