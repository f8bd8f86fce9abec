"""`sharded-tbe export`: a job's checkpoint as quantized tables, with what that costs."""

import json
import re
from collections.abc import Iterator
from typing import Any

import rich.table
import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from sharded_tbe import checkpoint
from sharded_tbe.jobs.config.job import Job
from sharded_tbe.jobs.data import Dataset
from sharded_tbe.jobs.export.deltas import ids_by_feature, outline
from sharded_tbe.jobs.export.quality import HeldOut
from sharded_tbe.jobs.models import build_model
from sharded_tbe.jobs.training import resume
from sharded_tbe.serving import files
from sharded_tbe.serving.files import Snapshot, StoredTable, Version
from sharded_tbe.serving.quantize import row_bytes

# The data may be other files, but its values must turn into the same rows and numbers.
_MEANING = re.compile(r"data\.(ids|dense_transform|features\..+\.ids)")


def export_command(job: Job) -> None:
    report = export(job)
    (job.output_dir / "export.json").write_text(json.dumps(report, indent=2) + "\n")
    _print(report)


def export(job: Job) -> dict[str, Any]:
    """Write the export, a part of a table at a time, and return its report."""
    source = job.export.checkpoint or resume.latest_checkpoint(job)
    if source is None:
        raise FileNotFoundError(
            f"{job.output_dir} has no checkpoint: run `sharded-tbe train` with this output_dir "
            "first, or set export.checkpoint"
        )
    reader = checkpoint.Reader(source)
    _check_settings(job, reader.extra, str(source))
    model = build_model(job).eval()
    model.load_state_dict({key.removeprefix("dense."): v for key, v in reader.dense().items()})
    held_out, kept = HeldOut(job), _kept_rows(job)

    def chunks(table: StoredTable) -> Iterator[tuple[Tensor, Tensor]]:
        for start in range(0, table.rows, table.part_rows):
            stop = min(start + table.part_rows, table.rows)
            ids, rows = torch.arange(start, stop), reader.rows(table.name, start, stop)
            held_out.take(table.name, ids, rows)
            keep = kept[table.name][start:stop] if kept else slice(None)
            yield ids[keep], rows[keep]

    manifest = outline(job, Version.model_validate_json(reader.extra["version"]))
    path = job.export.path or job.output_dir / "export"
    job.output_dir.mkdir(parents=True, exist_ok=True)
    tables = _progress(manifest.tables, "Quantizing tables")
    written = files.write(path, manifest, map(chunks, tables), model.state_dict())
    before = held_out.score(model)
    held_out.read(written)
    saved = reader.tables
    sizes = {
        name: {
            "rows": table.rows,
            "kept_rows": table.stored_rows,
            "bytes_before": saved[name].nbytes,
            "bytes_after": table.stored_rows * row_bytes(table.dim, manifest.precision),
        }
        for name, table in written.tables.items()
    }
    return {
        "path": str(path),
        "checkpoint": str(source),
        "step": manifest.version.step,
        "precision": manifest.precision,
        "file_bytes": written.size(),
        "tables": sizes,
        "before": {"bytes": sum(s["bytes_before"] for s in sizes.values()), **before},
        "after": {"bytes": sum(s["bytes_after"] for s in sizes.values()), **held_out.score(model)},
    }


def _check_settings(job: Job, extra: Any, source: str) -> None:
    if not isinstance(extra, dict) or not {"version", "settings"} <= extra.keys():
        raise ValueError(
            f"{source} was not written by `sharded-tbe train`; export other weights with "
            "sharded_tbe.serving.export_tables"
        )
    for change in resume.changed_settings(extra["settings"], job):
        key = change.key
        free = key.startswith(("seed", "data.", "embeddings.", "optimizer.", "train."))
        free = (free and not _MEANING.fullmatch(key)) or key.endswith(".frozen")
        if not free:
            raise ValueError(
                f"{source} is of another model: {change}. Give `export` the settings that "
                "`train` had"
            )


def _kept_rows(job: Job) -> dict[str, Tensor]:
    """A flag for every row of every table, or nothing if none are pruned."""
    if job.export.remapping_from:
        earlier, kept = Snapshot.of_export(job.export.remapping_from), {}
        for name, table in job.tables.items():
            if name not in earlier.tables or earlier.tables[name].rows != table.rows:
                raise ValueError(
                    f"export.remapping_from: {earlier.path} has no table {name!r} of "
                    f"{table.rows:,} rows"
                )
            kept[name] = torch.zeros(table.rows, dtype=torch.bool)
            for ids, _ in earlier.parts(name):
                kept[name][ids] = True
        return kept
    if not (enough := job.export.min_uses):
        return {}
    uses = {name: torch.zeros(table.rows, dtype=torch.uint8) for name, table in job.tables.items()}
    for batch in _progress(Dataset(job.data, job.feature_rows).batches("train"), "Counting uses"):
        for name, used in ids_by_feature(job, batch):
            ids, counts = used.unique(return_counts=True)
            uses[name][ids] = (uses[name][ids] + counts).clamp(max=enough).byte()
    return {name: counts.eq_(enough).view(torch.bool) for name, counts in uses.items()}


def _progress(items: Any, description: str) -> Any:
    console = Console(stderr=True)
    return track(
        items, description, console=console, transient=True, disable=not console.is_terminal
    )


def _print(report: dict[str, Any]) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    before, after = report["before"], report["after"]
    tables = rich.table.Table("table", "rows", "kept", "MiB before", "MiB after")
    for name, size in report["tables"].items():
        counts = (f"{size[key]:,}" for key in ("rows", "kept_rows"))
        sizes = (f"{size[key] / 2**20:,.2f}" for key in ("bytes_before", "bytes_after"))
        tables.add_row(name, *counts, *sizes)
    totals = rich.table.Table("", "before", "after", "change")
    sizes = (f"{side['bytes'] / 2**20:,.2f}" for side in (before, after))
    totals.add_row("MiB of tables", *sizes, f"{after['bytes'] / before['bytes'] - 1:+.1%}")
    for key, label in (("auc", "AUC"), ("logloss", "log loss")):
        if before[key] is not None:
            change = after[key] - before[key]
            totals.add_row(label, f"{before[key]:.5f}", f"{after[key]:.5f}", f"{change:+.5f}")
    for column in (*tables.columns[1:], *totals.columns[1:]):
        column.justify = "right"
    console.print(tables, totals)
    console.print(
        f"Exported step {report['step']:,} as {report['precision']} to {report['path']}, and "
        f"scored it on {before['rows']:,} held-out rows.",
        soft_wrap=True,
    )
