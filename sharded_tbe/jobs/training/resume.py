"""A job's checkpoints: where they lie, which are kept, and what a resume takes from them."""

import contextlib
import dataclasses
import fcntl
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from sharded_tbe import checkpoint
from sharded_tbe.jobs.config.job import Job
from sharded_tbe.jobs.training.reporting import writing
from sharded_tbe.jobs.training.trainer import Trainer

# The settings that shape the weights. Engine, ranks, placement and the job's length do not.
SHAPING: dict[str, Any] = {
    "seed": True,
    "data": True,
    "tables": {"__all__": {"rows", "dim", "features", "pooling", "frozen"}},
    "embeddings": {"dtype", "init_scale"},
    "model": True,
    "optimizer": True,
    "train": {"accumulate"},
}
NOT_SHAPING = {"data.workers", "data.eval_path"}


@dataclasses.dataclass
class Progress:
    """How far a job has come: its updates, and the rows of the epoch that it has trained on."""

    step: int = 0
    epoch: int = 0
    position: int = 0
    version: str = ""  # of the weights, for exports and deltas


def _folder(job: Job) -> Path:
    return job.output_dir / "checkpoints"


def _saved(job: Job) -> list[Path]:
    """The complete checkpoints, oldest first."""
    paths = [path for path in _folder(job).glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(paths, key=lambda path: int(path.name.removeprefix("step-")))


def latest_checkpoint(job: Job) -> Path | None:
    return next(reversed(_saved(job)), None)


@contextlib.contextmanager
def own_output_dir(job: Job) -> Iterator[None]:
    """Keep a second job out of the folder. The lock ends with the process, however that ends."""
    with writing(job.output_dir):
        _folder(job).mkdir(parents=True, exist_ok=True)
        lock = (job.output_dir / ".lock").open("a")
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError(f"output_dir: another job is running in {job.output_dir}") from None
        yield


def prune(job: Job, keep: int) -> None:
    """Delete all but the newest `keep` checkpoints, and what a killed job left half done."""
    saved = _saved(job)
    for path in saved[: max(len(saved) - keep, 0)]:
        path.rename(path.with_name(f".{path.name}.old"))  # so that none is seen half deleted
    for path in _folder(job).glob(".step-*"):
        shutil.rmtree(path)


class Change(NamedTuple):
    """A setting that differs between a checkpoint and a job."""

    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        old = "unset" if self.old is None else repr(self.old)
        return f"{self.key} was {old} and is now {self.new!r}"


def _flatten(tree: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(tree, dict):
        for key, value in tree.items():
            yield from _flatten(value, f"{name}.{key}" if name else key)
    elif name not in NOT_SHAPING:
        yield name, tree


def settings(job: Job, exclude_defaults: bool = False) -> dict[str, Any]:
    """The settings that shape the job's weights, by their dotted keys."""
    tree = job.model_dump(mode="json", include=SHAPING, exclude_defaults=exclude_defaults)
    return {**dict(_flatten(tree)), "the order of the features": list(job.features)}


def changed_settings(saved: dict[str, Any], job: Job) -> list[Change]:
    """How `job` differs from a checkpoint's `saved` settings.

    A setting that the checkpoint predates had its default then.
    """
    current, chosen = settings(job), settings(job, exclude_defaults=True)
    changes = []
    for key in {**saved, **current}:
        if key in saved and saved[key] != current.get(key):
            changes.append(Change(key, saved[key], current.get(key)))
        elif key not in saved and key in chosen:
            changes.append(Change(key, None, current[key]))
    return changes


def _whole(trainer: Trainer) -> nn.Module:
    return nn.ModuleDict({"tables": trainer.engine.tables, "dense": trainer.model})


def save(trainer: Trainer, progress: Progress) -> Path:
    job, ranks = trainer.job, trainer.ranks
    path = _folder(job) / f"step-{progress.step:08d}"
    extra = {**dataclasses.asdict(progress), "settings": settings(job)}
    checkpoint.save(
        path, _whole(trainer), trainer.optimizer, extra=extra, process_group=ranks.group
    )
    with ranks.together():
        if ranks.rank == 0:
            prune(job, job.checkpoint.keep)
    return path


def load(trainer: Trainer, path: Path) -> None:
    checkpoint.load(path, _whole(trainer), trainer.optimizer, process_group=trainer.ranks.group)


def find_resume(job: Job) -> tuple[Path | None, Progress]:
    """The checkpoint to continue from, if any, checked before any table is allocated."""
    if job.checkpoint.resume is False or not (saved := _saved(job)):
        return None, Progress()
    path = saved[-1]
    try:
        extra = dict(checkpoint.Reader(path).extra)
    except (OSError, ValueError) as error:
        then = f"resume from {saved[-2].name}" if len(saved) > 1 else "start afresh"
        raise ValueError(f"cannot resume: {error}. Remove {path} to {then}") from error
    changes = changed_settings(extra.pop("settings"), job)
    progress = Progress(**extra)
    if changes and job.checkpoint.resume == "auto":
        raise ValueError(
            f"{path} was trained with other settings: {changes[0]}. Choose another output_dir, "
            "or set checkpoint.resume to true to continue from it, or to false to delete it and "
            "start afresh"
        )
    if any(change.key == "data.path" for change in changes):  # New files are read from the start.
        progress.epoch = progress.position = 0
    return path, progress
