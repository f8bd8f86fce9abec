"""The settings that a checkpoint records, and how a job differs from them."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple, get_origin

from pydantic import BaseModel

from sharded_tbe.jobs.config.data import DataConfig, FeatureConfig
from sharded_tbe.jobs.config.job import Job
from sharded_tbe.jobs.config.problems import sections_in

FEATURE_ORDER = "the order of the features"
LABEL_ORDER = "the order of the labels"


def _any_of(*patterns: str) -> re.Pattern[str]:
    """A pattern for dotted keys, in which `*` stands for any text."""
    return re.compile("|".join(each.replace(".", r"\.").replace("*", ".+") for each in patterns))


# These may change at any time, and a checkpoint does not record them. All others shape the weights.
_FREE = _any_of(
    "engine|device|output_dir|checkpoint|planner|export",
    "train.(epochs|max_steps|precision|graph|compile|prefetch|deep_prefetch|tensorboard)",
    "train.(log_every|eval_every|eval_batches|best)",
    "data.(workers|processes|eval_path|incremental|next_item.evaluate)",
    "task.(top_k|group_by|exclude|items)",
    "tables.*.(placement|cache_fraction|capacity)",
    "embeddings.(dim|cache_policy|host_dir|stats_interval)",
)
# These decide how the weights are trained, or on which rows of which files. Any other setting, a
# new one too, counts as deciding what the weights mean.
_ABOUT_TRAINING = _any_of(
    "seed|(init|embeddings|optimizer|train).*",
    "data.(format|path|encoding|quotes|eval_fraction|batch_size|shuffle_rows|seed|interleave)",
    "data.(keys|sample_weight|next_item.held_out|synthetic.rows|synthetic.skew)",
    "task.(loss_weights.*|in_batch|temperature)",
    "data.features.*.(ids_per_bag|min_ids_per_bag|distinct_ids|drawn_from|skew)",
    "tables.*.(frozen|lr|admit_after|admission_counters|evict|expire_after)",
)
_NEGATIVES = _any_of("data.features.*.negatives")
# The optimizers' saved state is of no use to optimizers of another kind.
OPTIMIZER_KINDS = {"optimizer.tables.name", "optimizer.dense.name"}


class ChangedSetting(NamedTuple):
    """A setting that differs between a checkpoint and a job."""

    key: str
    old: Any
    new: Any

    @property
    def is_about_training(self) -> bool:
        """Whether the saved weights still mean the same, so that they can be scored and served."""
        if _NEGATIVES.fullmatch(self.key):  # A feature that gains or loses them is another one.
            return bool(self.old and self.new)
        return bool(_ABOUT_TRAINING.fullmatch(self.key))

    @property
    def is_compatible(self) -> bool:
        """Whether training can go on from the saved weights and the optimizers' state."""
        return self.is_about_training and self.key not in OPTIMIZER_KINDS

    def __str__(self) -> str:
        old, new = ("unset" if value is None else repr(value) for value in (self.old, self.new))
        return f"{self.key} was {old} and is now {new}"


def _leaves(section: BaseModel, tree: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """The shaping settings among `tree`, which is a dump of `section`, by their dotted keys."""
    for field, value in tree.items():
        key, inner = prefix + field, getattr(section, field)
        if _FREE.fullmatch(key):
            continue
        if isinstance(inner, BaseModel):
            yield from _leaves(inner, value, f"{key}.")
        elif isinstance(inner, dict) and all(isinstance(x, BaseModel) for x in inner.values()):
            for name in value:
                yield from _leaves(inner[name], value[name], f"{key}.{name}.")
        else:
            yield from _flatten(value, key)


def _flatten(tree: Any, name: str) -> Iterator[tuple[str, Any]]:
    """The leaves of nested mappings, by their dotted keys."""
    if isinstance(tree, dict):
        for key, value in tree.items():
            yield from _flatten(value, f"{name}.{key}")
    else:
        yield name, tree


def shaping_settings(job: Job, exclude_defaults: bool = False) -> dict[str, Any]:
    """The settings that shape the job's weights, by their dotted keys."""
    tree = job.model_dump(mode="json", exclude_defaults=exclude_defaults)
    settings = {**dict(_leaves(job, tree, "")), FEATURE_ORDER: list(job.features)}
    if job.data.labels:
        settings[LABEL_ORDER] = list(job.data.labels)
    return settings


def saved_data(saved: dict[str, Any]) -> DataConfig:
    """The `data` section that a checkpoint's `saved` settings record."""
    section: dict[str, Any] = {}
    for key, value in saved.items():
        first, *words = key.split(".")
        if first == "data":
            _put(section, DataConfig, words, value)
    return DataConfig.model_validate(section)


def _put(tree: dict[str, Any], schema: type[BaseModel], words: list[str], value: Any) -> None:
    """Set the dotted key `words` in `tree`. A name of the user's may have dots of its own."""
    field, *rest = words
    if not rest:
        tree[field] = value
        return
    annotation, inner = schema.model_fields[field].annotation, tree.setdefault(field, {})
    sections = sections_in(annotation)
    if not sections:
        inner[".".join(rest)] = value
    elif get_origin(annotation) is dict:
        inner.setdefault(".".join(rest[:-1]), {})[rest[-1]] = value
    else:
        _put(inner, sections[0], rest, value)


def changed_settings(saved: dict[str, Any], job: Job) -> list[ChangedSetting]:
    """How `job` differs from a checkpoint's `saved` settings.

    A setting that the checkpoint predates had its default then.
    """
    current, chosen = shaping_settings(job), shaping_settings(job, exclude_defaults=True)
    # A feature that `data.features` no longer lists has its defaults again.
    defaults = FeatureConfig().model_dump(mode="json")
    for name in job.features.keys() - job.data.features.keys():
        current |= _flatten(defaults, f"data.features.{name}")
    changes = []
    for key in {**saved, **current}:
        if key in saved and saved[key] != current.get(key):
            changes.append(ChangedSetting(key, saved[key], current.get(key)))
        elif key not in saved and key in chosen:
            changes.append(ChangedSetting(key, None, current[key]))
    return changes
