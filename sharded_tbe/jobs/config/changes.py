"""The settings that a checkpoint records, and how a job differs from them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from sharded_tbe.jobs.config.data import DataConfig
from sharded_tbe.jobs.config.job import Job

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
NOT_SHAPING = {"data.workers", "data.processes", "data.eval_path"}


class ChangedSetting(NamedTuple):
    """A setting that differs between a checkpoint and a job."""

    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        old = "unset" if self.old is None else repr(self.old)
        return f"{self.key} was {old} and is now {self.new!r}"


def _flatten(tree: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of nested mappings, by their dotted keys."""
    if isinstance(tree, dict):
        for key, value in tree.items():
            yield from _flatten(value, f"{name}.{key}" if name else key)
    elif name not in NOT_SHAPING:
        yield name, tree


def shaping_settings(job: Job, exclude_defaults: bool = False) -> dict[str, Any]:
    """The settings that shape the job's weights, by their dotted keys."""
    tree = job.model_dump(mode="json", include=SHAPING, exclude_defaults=exclude_defaults)
    return {**dict(_flatten(tree)), "the order of the features": list(job.features)}


def saved_data(saved: dict[str, Any]) -> DataConfig:
    """The `data` section that a checkpoint's `saved` settings record."""
    section: dict[str, Any] = {"features": {}, "synthetic": {}}
    for key, value in saved.items():
        # A feature's name may have dots of its own.
        match key.split("."):
            case ["data", "features", *name, field]:
                section["features"].setdefault(".".join(name), {})[field] = value
            case ["data", "synthetic", field]:
                section["synthetic"][field] = value
            case ["data", field]:
                section[field] = value
    return DataConfig.model_validate(section)


def changed_settings(saved: dict[str, Any], job: Job) -> list[ChangedSetting]:
    """How `job` differs from a checkpoint's `saved` settings.

    A setting that the checkpoint predates had its default then.
    """
    current, chosen = shaping_settings(job), shaping_settings(job, exclude_defaults=True)
    changes = []
    for key in {**saved, **current}:
        if key in saved and saved[key] != current.get(key):
            changes.append(ChangedSetting(key, saved[key], current.get(key)))
        elif key not in saved and key in chosen:
            changes.append(ChangedSetting(key, None, current[key]))
    return changes
