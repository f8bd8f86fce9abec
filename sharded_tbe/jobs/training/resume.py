"""What a job puts into a checkpoint, and how it goes on from one."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from sharded_tbe import checkpoint
from sharded_tbe._util.ranks import on_first_rank
from sharded_tbe.errors import InvalidValueError, UserError
from sharded_tbe.jobs.config.changes import changed_settings, shaping_settings
from sharded_tbe.jobs.config.job import Job
from sharded_tbe.jobs.data.corrections import READING
from sharded_tbe.jobs.training import retention, saving
from sharded_tbe.jobs.training.trainer import Trainer

# The keys of the dense model's state start with this name in a checkpoint.
DENSE = "dense"


@dataclasses.dataclass
class Progress:
    """How far a job has come: its updates, and the rows of the epoch that it has trained on."""

    step: int = 0
    epoch: int = 0
    position: int = 0
    # The version of the weights that exports and deltas name, as JSON. It is empty at the start.
    version: str = ""


class JobRecord(NamedTuple):
    """What a job's checkpoint holds beside its tensors."""

    progress: Progress
    settings: dict[str, Any]
    reading: int  # The version of the rules by which its data was read.


class StartingPoint(NamedTuple):
    """The checkpoint that a job goes on from, if there is one, and its progress there."""

    path: Path | None
    progress: Progress
    reading: int = READING


def save(trainer: Trainer, progress: Progress) -> None:
    """Write a checkpoint, and then delete those that it replaces."""
    job, group = trainer.job, trainer.ranks.group
    path = retention.checkpoint_path(job, progress.step)
    extra = {**dataclasses.asdict(progress), "settings": shaping_settings(job), "reading": READING}
    checkpoint.save(path, _whole(trainer), trainer.optimizer, extra=extra, process_group=group)
    on_first_rank(lambda: retention.delete_old(job), group)


def load(trainer: Trainer, path: Path, step: int) -> None:
    checkpoint.load(path, _whole(trainer), trainer.optimizer, process_group=trainer.ranks.group)
    try:
        saving.check_finite(trainer, step)
    except InvalidValueError as error:
        raise _cannot_resume(trainer.job, path, error) from error


def read_record(path: Path, reader: checkpoint.Reader) -> JobRecord:
    names = [field.name for field in dataclasses.fields(Progress)]
    extra = reader.extra
    if not isinstance(extra, dict) or not {*names, "settings"} <= extra.keys():
        raise InvalidValueError(f"{path} was not written by `sharded-tbe train`")
    progress = Progress(**{name: extra[name] for name in names})
    return JobRecord(progress, extra["settings"], extra.get("reading", 1))


def find_starting_point(job: Job) -> StartingPoint:
    """Where a job starts. This is cheap, so that it can fail before any table is allocated."""
    if job.checkpoint.resume is False:
        retention.check_all_deletable(job)
        return StartingPoint(None, Progress())
    path = retention.latest_checkpoint(job)
    if path is None:
        return StartingPoint(None, Progress())
    try:
        progress, settings, reading = read_record(path, checkpoint.Reader(path))
    except (UserError, OSError, ValueError) as error:
        raise _cannot_resume(job, path, error) from error
    changes = changed_settings(settings, job)
    if changes and job.checkpoint.resume == "auto":
        raise InvalidValueError(
            f"{path} was trained with other settings: {changes[0]}. Choose another output_dir, "
            "or set checkpoint.resume to true to continue from it, or to false to delete it and "
            "start afresh"
        )
    if any(change.key == "data.path" for change in changes):  # New files are read from the start.
        progress.epoch = progress.position = 0
    return StartingPoint(path, progress, reading)


def _cannot_resume(job: Job, path: Path, cause: Exception) -> InvalidValueError:
    earlier = [entry.path for entry in retention.saved_checkpoints(job) if entry.path != path]
    then = f"resume from {earlier[-1].name}" if earlier else "start afresh"
    return InvalidValueError(f"cannot resume: {cause}. Remove {path} to {then}")


def _whole(trainer: Trainer) -> nn.Module:
    return nn.ModuleDict({"tables": trainer.engine.tables, DENSE: trainer.model})
