"""Exports and deltas from tensors, for a training loop of the user's own."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from sharded_tbe._util.checks import check_choice, check_count, check_names
from sharded_tbe.embedding.inputs import ID_TYPES
from sharded_tbe.errors import ExistingFileError, InvalidTypeError, InvalidValueError
from sharded_tbe.serving import files
from sharded_tbe.serving.files import Snapshot
from sharded_tbe.serving.manifest import FORMAT, Manifest, StoredTable, Version
from sharded_tbe.serving.quantize import Precision
from sharded_tbe.sizing import MAX_STEPS
from sharded_tbe.tables import Table

TablePooling = Literal["sum", "mean"]

NO_ROW = -1  # Lookups skip this id, so it may appear among the ids that a batch used.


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
        raise InvalidValueError("an export needs at least one table")
    keep = keep or {}
    features = features or {name: name for name in weights}
    modes = dict.fromkeys(weights, pooling) if isinstance(pooling, str) else pooling
    check_names("keep", keep, weights, "table")
    check_names("features", features.values(), weights, "table")
    check_names("pooling", modes, weights, "table")
    tables = [_describe(name, values, modes.get(name, "sum")) for name, values in weights.items()]
    manifest = Manifest(
        version=Version.start(check_count("step", step, 0, MAX_STEPS)),
        precision=precision,
        features=list(features.items()),
        tables=tables,
    )
    chunks = [_chunks(table, weights[table.name], keep.get(table.name)) for table in tables]
    return files.write(Path(path), manifest, chunks, dense or {}).path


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
    check_names("changed", changed, parent.tables, "table")
    for name in changed:
        shape = (parent.tables[name].rows, parent.tables[name].dim)
        if name not in weights or weights[name].shape != shape:
            raise InvalidValueError(
                f"weights must hold table {name!r} as {list(shape)}, as in {after}"
            )
    _check_dense(dense or {}, parent)
    version = parent.manifest.version.next(check_count("step", step, 0, MAX_STEPS))
    path = Path(folder, files.delta_name(version)).expanduser()
    if path.exists():
        raise ExistingFileError(
            f"{after} is already followed by {path}; pass the newest as `after`"
        )
    manifest = parent.manifest.model_copy(
        update={
            "format": FORMAT,
            "version": version,
            "parent": parent.manifest.version,
            # Format 1 does not list the shapes, and this delta may hold only some of the tensors.
            "dense_shapes": parent.manifest.dense_shapes or {},
        }
    )
    chunks = [
        _chunks(table, weights[name], changed[name]) if name in changed else ()
        for name, table in parent.tables.items()
    ]
    return files.write(path, manifest, chunks, dense or {}, replace=False).path


def _check_dense(dense: Mapping[str, Tensor], parent: Snapshot) -> None:
    """Raise for a tensor that is no part of the export's dense model, if it has one."""
    shapes = parent.manifest.dense_shapes
    if not shapes:
        return
    check_names("dense", dense, shapes, "the dense tensor")
    for key, value in dense.items():
        if isinstance(value, Tensor) and list(value.shape) != shapes[key]:
            raise InvalidValueError(
                f"dense must hold {key!r} as {shapes[key]}, as in {parent.path}, not as "
                f"{list(value.shape)}"
            )


def _describe(name: str, weights: Tensor, pooling: TablePooling) -> StoredTable:
    if not isinstance(weights, Tensor):
        raise InvalidTypeError(f"table {name!r} must be a tensor, not a {type(weights).__name__}")
    if weights.dim() != 2:
        raise InvalidValueError(f"table {name!r} must be [rows, dim], not {list(weights.shape)}")
    check_choice(f"table {name!r}: pooling", pooling, TablePooling)
    checked = Table(name, rows=weights.size(0), dim=weights.size(1))
    return StoredTable(name=name, rows=checked.rows, dim=checked.dim, pooling=pooling)


def _chunks(
    table: StoredTable, weights: Tensor, ids: Tensor | None
) -> Iterator[tuple[Tensor, Tensor]]:
    """The rows `ids` of a table, or all of them, a part at a time."""
    if ids is None:
        for start in range(0, table.rows, table.part_rows):
            rows = weights[start : start + table.part_rows]
            yield torch.arange(start, start + len(rows)), rows
        return
    if not isinstance(ids, Tensor):
        raise InvalidTypeError(
            f"table {table.name!r}: row ids must be a tensor, not a {type(ids).__name__}"
        )
    if ids.dtype not in ID_TYPES:
        raise InvalidValueError(
            f"table {table.name!r}: row ids must be int32 or int64, not {ids.dtype}"
        )
    ids = ids.unique().cpu().long()
    ids = ids[ids != NO_ROW]
    outside = ids[(ids < 0) | (ids >= table.rows)]
    if len(outside):
        row = int(outside[0])
        raise InvalidValueError(f"table {table.name!r} has {table.rows:,} rows, so no row {row}")
    for chunk in ids.split(table.part_rows):
        yield chunk, weights.detach()[chunk]
