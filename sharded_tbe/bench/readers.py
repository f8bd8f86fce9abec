"""`sharded-tbe bench readers`: the speed and peak memory of reading Criteo-shaped files."""

import json
import os
import re
import statistics
import tempfile
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

# Distinct ids in the 26 columns of Criteo's Kaggle log, to one digit.
DISTINCT_IDS = (
    *(1e3, 6e2, 1e7, 2e6, 3e2, 20, 1e4, 6e2, 3, 9e4, 6e3, 8e6, 3e3),
    *(30, 1e4, 5e6, 10, 6e3, 2e3, 4, 7e6, 20, 20, 3e5, 1e2, 1e5),
)
SCALE = 10


def main(
    rows: Annotated[int, typer.Option(min=1, help="Rows in the smaller files.")] = 200_000,
    rounds: Annotated[int, typer.Option(min=1, help="Timed passes over each file.")] = 3,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Time the data readers, and measure their memory on files of two sizes."""
    results: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as folder:
        for path, size in _write_files(Path(folder), rows):
            # A process for each file, so that its peak memory is its own.
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                results.append(pool.submit(_measure, path, size, rounds).result())
    checksums = {(result["rows"], result.pop("checksum")) for result in results}
    if len(checksums) != 2:
        raise RuntimeError("the Parquet and TSV files gave different batches")
    if as_json:
        print(json.dumps(results, indent=2))
        return
    table = Table("format", title=f"Criteo rows on {len(os.sched_getaffinity(0))} cores")
    for name in "rows", "file MiB", "rows/s", "pyarrow alone", "ratio", "peak MiB":
        table.add_column(name, justify="right")
    for r in results:
        ours, alone = r["rows_per_second"], r["pyarrow_rows_per_second"]
        counts = (f"{x:,.0f}" for x in (r["rows"], r["file_bytes"] / 2**20, ours, alone))
        table.add_row(r["format"], *counts, f"{ours / alone:.2f}", f"{r['peak_bytes'] >> 20:,}")
    Console().print(table)


def _write_files(folder: Path, rows: int) -> list[tuple[Path, int]]:
    """The same rows as Parquet and as TSV, once and SCALE times over."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet

    from sharded_tbe.jobs.config.data import CRITEO_COLUMNS
    from sharded_tbe.jobs.data.synthetic import zipf

    random = np.random.default_rng(0)
    columns = [pa.array((random.random(rows) < 0.25).astype(np.int32))]
    for _ in range(13):
        counts = random.lognormal(2, 2, rows).astype(np.int32)
        columns.append(pa.array(counts, mask=random.random(rows) < 0.2))
    for distinct in DISTINCT_IDS:
        ids = (zipf(random.random(rows), int(distinct), 1.05) + 1) * 2654435761 % 2**32
        digits = np.frombuffer(ids.astype(">u4").tobytes().hex().encode(), "S8")
        columns.append(pa.array(digits, mask=random.random(rows) < 0.1).cast(pa.string()))
    table = pa.table(columns, CRITEO_COLUMNS)
    tsv = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    files = []
    for suffix in ".parquet", ".tsv":
        for copies in 1, SCALE:
            path, data = folder / f"{copies}{suffix}", pa.concat_tables([table] * copies)
            if suffix == ".tsv":
                pyarrow.csv.write_csv(data, path, tsv)
            else:
                pyarrow.parquet.write_table(data, path)
            files.append((path, len(data)))
    return files


def _measure(path: Path, rows: int, rounds: int) -> dict[str, Any]:
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet

    from sharded_tbe.jobs.config.data import CRITEO_COLUMNS
    from sharded_tbe.jobs.data import DataConfig, Dataset

    sparse = CRITEO_COLUMNS[14:]
    config = DataConfig(format="criteo", path=str(path), eval_fraction=0, batch_size=8192)
    dataset = Dataset(config, dict.fromkeys(sparse, 10_000_000))
    checksum = 0
    for batch in dataset.batches("train"):
        for tensor in batch.labels, batch.dense, batch.indices, batch.offsets:
            checksum = zlib.crc32(tensor.numpy().data, checksum)
    peak = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())

    def ours() -> int:
        return sum(batch.rows for batch in dataset.batches("train"))

    def decode_only() -> int:
        if path.suffix == ".parquet":
            return sum(map(len, pyarrow.parquet.ParquetFile(path).iter_batches()))
        reader = pyarrow.csv.open_csv(
            path,
            pyarrow.csv.ReadOptions(column_names=CRITEO_COLUMNS),
            pyarrow.csv.ParseOptions(delimiter="\t"),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(sparse, pa.string())),
        )
        return sum(map(len, reader))

    speeds: dict[str, list[float]] = {"rows_per_second": [], "pyarrow_rows_per_second": []}
    for _ in range(rounds):
        for read, samples in zip((ours, decode_only), speeds.values(), strict=True):
            began = time.perf_counter()
            if (found := read()) != rows:
                raise RuntimeError(f"{path.name} has {rows:,} rows, but {found:,} were read")
            samples.append(rows / (time.perf_counter() - began))
    return {
        "format": path.suffix[1:],
        "rows": rows,
        "file_bytes": path.stat().st_size,
        **{name: statistics.median(samples) for name, samples in speeds.items()},
        "peak_bytes": int(peak[0]) * 1024,
        "checksum": checksum,
    }
