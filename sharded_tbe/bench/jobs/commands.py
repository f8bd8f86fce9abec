"""`sharded-tbe bench jobs` and `bench readers`: their options, and their tables."""

import dataclasses
import json
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.table import Table

from sharded_tbe._util.checks import check_names
from sharded_tbe._util.extras import require_torchrec
from sharded_tbe._util.memory import core_limit
from sharded_tbe.bench.jobs.workloads import CRITEO, JOBS

if TYPE_CHECKING:
    from sharded_tbe.bench.jobs.training import JobResult, JobRun

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
SCALE = 10


def jobs(
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Settings for the jobs of both engines."),
    ] = None,
    workload: Annotated[
        list[str] | None,
        typer.Option(
            "--workload",
            "-w",
            help=f"One of {', '.join(JOBS)}; the first two by default. Repeat it, or separate "
            "names with commas.",
        ),
    ] = None,
    rows: Annotated[int | None, typer.Option(min=1, help="Rows in the files.")] = None,
    alone: Annotated[bool, typer.Option("--alone", help="Leave FBGEMM out.")] = False,
    as_json: AsJson = False,
) -> None:
    """Time whole jobs from generated files beside `engine: fbgemm`, and compare their losses."""
    from sharded_tbe.bench.jobs.files import write_files
    from sharded_tbe.bench.jobs.training import JobResult, Timer

    names = [name for names in workload or list(JOBS)[:2] for name in names.split(",")]
    check_names("--workload", names, JOBS, "workload")
    if not alone:
        require_torchrec("bench jobs without --alone")
    results = []
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            timer = Timer(JOBS[name], Path(folder), rows, overrides or ())
            write_files(JOBS[name], timer.rows, timer.data)
            results.append(
                JobResult(name, timer.rows, timer.ours(), None if alone else timer.fbgemm())
            )
    if as_json:
        derived = ({"ratio": each.ratio, "losses_agree": each.losses_agree} for each in results)
        pairs = zip(results, derived, strict=True)
        print(json.dumps([dataclasses.asdict(each) | more for each, more in pairs], indent=2))
    else:
        Console().print(_jobs_table(results))
    if any(result.losses_agree is False for result in results):
        raise typer.Exit(1)


def _jobs_table(results: "list[JobResult]") -> Table:
    table = Table("workload", title=f"Whole jobs on {core_limit()} cores", box=None)
    for name in (
        "rows/s",
        "start-up s",
        "data wait",
        "FBGEMM rows/s",
        "start-up s",
        "ratio",
        "losses",
    ):
        table.add_column(name, justify="right")
    for result in results:
        cells = [*_run_cells(result.ours), f"{result.ours.data_wait:.0%}"]
        if result.fbgemm is not None:
            agreement = "agree" if result.losses_agree else "DIFFER"
            cells += [*_run_cells(result.fbgemm), f"{result.ratio:.2f}", agreement]
        table.add_row(result.workload, *cells)
    return table


def _run_cells(run: "JobRun") -> list[str]:
    return [f"{run.rows_per_second:,.0f}", f"{run.start_up_seconds:.1f}"]


def readers(
    rows: Annotated[int, typer.Option(min=1, help="Rows in the smaller files.")] = 200_000,
    rounds: Annotated[int, typer.Option(min=1, help="Timed passes over each file.")] = 3,
    as_json: AsJson = False,
) -> None:
    """Time the data readers, and measure their memory on files of two sizes."""
    from sharded_tbe.bench.jobs.files import write_files
    from sharded_tbe.bench.jobs.readers import RANKS, measure

    results = []
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary) / "data"
        for workload in JOBS["criteo-parquet"], CRITEO:
            for size in rows, SCALE * rows:
                write_files(workload, size, folder)
                # Each has a process, so that its peak memory is its own.
                with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                    results.append(pool.submit(measure, workload, folder, size, rounds).result())
                shutil.rmtree(folder)
    if len({(result.rows, result.checksum) for result in results}) != 2:
        raise RuntimeError("the Parquet and TSV files gave different batches")
    if as_json:
        print(json.dumps([dataclasses.asdict(result) for result in results], indent=2))
        return
    table = Table("format", title=f"Criteo rows on {core_limit()} cores", box=None)
    columns = "rows", "file MiB", "rows/s", "pyarrow alone", "peak MiB", "in workers"
    for name in *columns, f"CPU on {RANKS} ranks", "ratio to pyarrow":
        table.add_column(name, justify="right")
    for result in results:
        rates = result.rows_per_second, result.pyarrow_rows_per_second
        peaks = result.peak_bytes / 2**20, result.worker_bytes / 2**20
        counts = (f"{x:,.0f}" for x in (result.rows, result.file_bytes / 2**20, *rates, *peaks))
        ratio = result.rows_per_second / result.pyarrow_rows_per_second
        table.add_row(result.format, *counts, f"{result.rank_cpu_share:.0%}", f"{ratio:.2f}")
    Console().print(table)
