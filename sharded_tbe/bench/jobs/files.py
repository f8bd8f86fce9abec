"""Writes a workload's files. No row repeats, and the labels can be learnt from the ids."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from sharded_tbe._util.memory import core_limit
from sharded_tbe.bench.jobs.workloads import IdColumn, JobWorkload
from sharded_tbe.features.hashing import mix
from sharded_tbe.jobs.data.rows import Rows
from sharded_tbe.jobs.data.synthetic import Synthetic, SyntheticFeature

SKEW = 1.05
PART_VALUES = 2**25  # A file has about this many, which is a million of Criteo's rows.
MAX_WRITERS = 12
# One in this many single values is missing.
MISSING_PERIOD = 10
_HEX_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)
_UUID_DASHES = [8, 12, 16, 20]


def write_files(workload: JobWorkload, rows: int, folder: Path) -> None:
    features = (SyntheticFeature(c.distinct, c.ids_per_bag, SKEW) for c in workload.columns)
    source = Synthetic(rows, workload.dense, tuple(features), seed=0)
    part_rows = PART_VALUES // (workload.dense + sum(c.ids_per_bag for c in workload.columns))
    parts = [range(rows)[first : first + part_rows] for first in range(0, rows, part_rows)]
    folder.mkdir(parents=True)
    with ThreadPoolExecutor(min(core_limit(), MAX_WRITERS)) as pool:
        list(pool.map(partial(_write_part, workload, source, folder), parts))


def _write_part(workload: JobWorkload, source: Synthetic, folder: Path, part: range) -> None:
    rows = source.load([np.arange(part.start, part.stop)])
    name = f"part_{part.start}"
    if workload.file_type == "npz":
        np.save(folder / f"{name}_labels.npy", rows.labels.astype(np.int32)[:, None])
        np.save(folder / f"{name}_dense.npy", rows.dense)
        lists = (bags.ids.astype(np.int32).reshape(len(rows), -1) for bags in rows.sparse)
        arrays = {str(number): ids for number, ids in enumerate(lists)}
        np.savez(folder / f"{name}_sparse_multi_hot.npz", **arrays)  # type: ignore[arg-type]
        return
    table = _to_table(workload, rows, np.random.default_rng(part.start))
    path = folder / f"{name}.{workload.file_type}"
    if workload.file_type == "parquet":
        pyarrow.parquet.write_table(table, path)
        return
    is_csv = workload.file_type == "csv"
    options = pyarrow.csv.WriteOptions(
        include_header=is_csv, delimiter="," if is_csv else "\t", quoting_style="none"
    )
    pyarrow.csv.write_csv(table, path, options)


def _to_table(workload: JobWorkload, rows: Rows, random: np.random.Generator) -> pa.Table:
    def with_gaps(values: pa.Array) -> pa.Array:
        is_missing = random.integers(MISSING_PERIOD, size=len(values)) == 0
        return pc.if_else(is_missing, pa.scalar(None, values.type), values)

    columns = {"label": pa.array(rows.labels.astype(np.int32))}
    for name, values in zip(workload.dense_columns, rows.dense.T, strict=True):
        columns[name] = with_gaps(pa.array(np.exp(2 * values + 3).astype(np.int32)))
    for column, (ids, offsets) in zip(workload.columns, rows.sparse, strict=True):
        spelt = _spelt(column, ids)
        is_list = column.ids_per_bag > 1
        columns[column.name] = (
            pa.ListArray.from_arrays(offsets, spelt) if is_list else with_gaps(spelt)
        )
    return pa.table(columns)


def _spelt(column: IdColumn, ids: np.ndarray) -> pa.Array:
    bits = mix(ids.astype(np.uint64) + np.uint64(1))
    if column.spelling == "integer":
        return pa.array(bits.view(np.int64))
    if column.spelling == "hex":
        characters = _in_hex(bits.astype(np.uint32)[:, None])
    else:
        digits = _in_hex(np.stack([bits, mix(bits.copy())], axis=1))
        characters = np.insert(digits, _UUID_DASHES, ord("-"), axis=1)
    width = characters.shape[1]
    buffers = [None, pa.py_buffer(np.ascontiguousarray(characters))]
    return pa.Array.from_buffers(pa.binary(width), len(ids), buffers).cast(pa.string())


def _in_hex(words: np.ndarray) -> np.ndarray:
    """A row of hex digits for each row of unsigned integers."""
    octets = words.view(np.uint8)
    return _HEX_DIGITS[np.stack([octets >> 4, octets & 15], axis=2).reshape(len(words), -1)]
