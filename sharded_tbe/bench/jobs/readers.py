"""The speed, CPU time and peak memory of reading a workload's files, with no model."""

import os
import re
import statistics
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from sharded_tbe.bench.jobs.workloads import JobWorkload
from sharded_tbe.jobs.data import DataConfig, Dataset

RANKS = 4
TABLE_ROWS = 10_000_000


@dataclass(frozen=True)
class ReaderResult:
    """Whole passes over one set of files, which have been counted before."""

    format: str
    rows: int
    file_bytes: int
    rows_per_second: float
    pyarrow_rows_per_second: float
    peak_bytes: int  # Of the process that takes the batches.
    worker_bytes: int  # The sum of the peaks of its worker processes.
    rank_cpu_share: float  # The CPU time of one of RANKS ranks, over that of a lone rank.
    checksum: int


def measure(workload: JobWorkload, folder: Path, rows: int, rounds: int) -> ReaderResult:
    features = {column.name: TABLE_ROWS for column in workload.columns}
    settings = {**workload.data, "path": str(folder)}
    dataset = Dataset(DataConfig(**settings), features)
    checksum = 0
    with dataset:
        for batch in dataset.batches("train"):
            for tensor in batch.labels, batch.dense, batch.indices, batch.offsets:
                checksum = zlib.crc32(tensor.numpy().data, checksum)
        peak_bytes, worker_bytes = _peak_bytes("self"), sum(map(_peak_bytes, _children()))
        ours, alone = [], []
        for _ in range(rounds):
            ours.append(_rate(lambda: sum(batch.rows for batch in dataset.batches("train")), rows))
            alone.append(_rate(lambda: _decode_only(workload, folder), rows))
    if workload.file_type == "parquet":
        dataset = Dataset(DataConfig(**settings, interleave=RANKS), features)
    return ReaderResult(
        format=workload.file_type,
        rows=rows,
        file_bytes=sum(path.stat().st_size for path in folder.iterdir()),
        rows_per_second=statistics.median(ours),
        pyarrow_rows_per_second=statistics.median(alone),
        peak_bytes=peak_bytes,
        worker_bytes=worker_bytes,
        rank_cpu_share=_cpu_seconds(dataset, RANKS) / _cpu_seconds(dataset, 1),
        checksum=checksum,
    )


def _rate(read: Callable[[], int], rows: int) -> float:
    began = time.perf_counter()
    if (found := read()) != rows:
        raise RuntimeError(f"the files have {rows:,} rows, but {found:,} were read")
    return rows / (time.perf_counter() - began)


def _decode_only(workload: JobWorkload, folder: Path) -> int:
    ids = [column.name for column in workload.columns]
    rows = 0
    for path in folder.iterdir():
        if workload.file_type == "parquet":
            batches = pyarrow.parquet.ParquetFile(path).iter_batches()
        else:
            batches = pyarrow.csv.open_csv(
                path,
                pyarrow.csv.ReadOptions(column_names=["label", *workload.dense_columns, *ids]),
                pyarrow.csv.ParseOptions(delimiter="\t"),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(ids, pa.string())),
            )
        rows += sum(map(len, batches))
    return rows


def _cpu_seconds(dataset: Dataset, world_size: int) -> float:
    """Of the last rank's pass, with the start and the work of its worker processes."""

    def spent() -> float:
        times = os.times()
        return time.process_time() + times.children_user + times.children_system

    before = spent()
    for _ in dataset.batches("train", rank=world_size - 1, world_size=world_size):
        pass
    return spent() - before


def _children() -> list[str]:
    statuses = {path.name: _status(path.name) for path in Path("/proc").glob("[0-9]*")}
    return [pid for pid, status in statuses.items() if f"\nPPid:\t{os.getpid()}\n" in status]


def _peak_bytes(pid: str) -> int:
    return sum(int(kib) * 1024 for kib in re.findall(r"VmHWM:\s*(\d+) kB", _status(pid)))


def _status(pid: str) -> str:
    try:
        return Path("/proc", pid, "status").read_text()
    except OSError:  # The process has ended.
        return ""
