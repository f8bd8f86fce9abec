"""Reports of a running job: the progress display, JSON Lines and TensorBoard."""

import contextlib
import json
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import rich
from rich import progress
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from sharded_tbe.jobs.config.job import Job

LABELS = {
    "loss": "loss {:.4f}",
    "rows_per_second": "{:,.0f} rows/s",
    "cache_hit_rate": "cache hits {:.1%}",
    "auc": "AUC {:.4f}",
    "logloss": "log loss {:.4f}",
    "normalized_entropy": "NE {:.4f}",
    "calibration": "calibration {:.3f}",
}


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name `path` in the error of a failed write, which by itself names no file."""
    try:
        yield
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from error


def write_text(path: Path, text: str) -> None:
    """Replace a file all at once."""
    partial = path.with_name(path.name + ".partial")
    with writing(path):
        try:
            with partial.open("w", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def summarize(values: Mapping[str, Any]) -> str:
    known = (key for key in LABELS if values.get(key) is not None)
    return ", ".join(LABELS[key].format(values[key]) for key in known)


class Silent:
    """The reporter of every rank but 0."""

    def say(self, text: str) -> None: ...

    def advance(self, step: int, rows: int) -> None: ...

    def record(self, split: str, step: int, values: Mapping[str, Any]) -> None: ...


class Reporter:
    """Rank 0's reports. Those after `step`, from a run that was killed, are dropped first."""

    def __init__(self, job: Job, step: int, total_rows: int) -> None:
        self._lines = job.output_dir / "metrics.jsonl"
        lines = self._lines.read_text().splitlines(True) if step and self._lines.exists() else []
        kept = (line for line in lines if line.endswith("\n") and json.loads(line)["step"] <= step)
        write_text(self._lines, "".join(kept))
        events = job.output_dir / "tensorboard"
        if not step:
            for old in events.glob("events.out.tfevents.*"):
                old.unlink()
        self._events = events / f"events.out.tfevents.{time.time():.6f}"
        self._tensorboard = job.train.tensorboard
        self._add_event(file_version="brain.Event:2")
        self._add_event(step=step + 1, session_log={"status": "START"})  # hides later steps
        self._bar = progress.Progress(
            progress.TextColumn("step {task.fields[step]:,}"),
            progress.BarColumn(bar_width=10),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(compact=True, elapsed_when_finished=True),
            progress.TextColumn("{task.description}"),
            refresh_per_second=4,
            disable=not rich.get_console().is_terminal,
        )
        self._task = self._bar.add_task("", total=total_rows, step=step)
        self._bar.start()

    def say(self, text: str) -> None:
        self._bar.console.print(text, markup=False, emoji=False, highlight=False, soft_wrap=True)

    def advance(self, step: int, rows: int) -> None:
        self._bar.update(self._task, completed=rows, step=step)

    def record(self, split: str, step: int, values: Mapping[str, Any]) -> None:
        with writing(self._lines), self._lines.open("a") as file:
            file.write(json.dumps({"split": split, "step": step, **values}) + "\n")
        known = {key: value for key, value in values.items() if value is not None}
        scalars = [{"tag": f"{split}/{key}", "simple_value": n} for key, n in known.items()]
        self._add_event(step=step, summary={"value": scalars})
        if split == "train" and not self._bar.disable:
            self._bar.update(self._task, description=summarize(values))
        else:
            self.say(f"step {step:,} {split}: {summarize(values) or 'no rows'}")

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def _add_event(self, **fields: Any) -> None:
        """Not through `SummaryWriter`, whose thread dies with a traceback on a full disk."""
        if self._tensorboard:
            with writing(self._events):
                self._events.parent.mkdir(exist_ok=True)
                with self._events.open("ab") as file:
                    event = Event(wall_time=time.time(), **fields)
                    RecordWriter(file).write(event.SerializeToString())
