"""The schema of a job's YAML file."""

import dataclasses
import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    model_validator,
)

from sharded_tbe import optim
from sharded_tbe._util.documents import Section
from sharded_tbe.jobs.config.data import DataConfig
from sharded_tbe.jobs.config.export import ExportConfig
from sharded_tbe.jobs.config.planner import PlannerConfig
from sharded_tbe.sizing import Placement, Policy
from sharded_tbe.tables import MAX_DIM, MAX_ROWS


def _matching(pattern: str, expected: str) -> BeforeValidator:
    """A check whose message speaks of `expected`, not of a pattern."""

    def check(value: object) -> object:
        if not re.fullmatch(pattern, str(value)):
            raise ValueError(f"expected {expected}, not {value!r}")
        return value

    return BeforeValidator(check)


Dim = Annotated[int, Field(ge=1, le=MAX_DIM)]
Folder = Annotated[Path, AfterValidator(Path.expanduser)]
# A table's name becomes a module's name and a part of dotted keys.
TableName = Annotated[str, _matching(r"[\w-]+", "a name of letters, digits, _ and -")]
ModelType = Annotated[
    str, _matching(r"dlrm|dcn|[\w.]+:[\w.]+", "dlrm, dcn or package.module:Class")
]
Resume = Annotated[Literal["auto"] | bool, _matching("auto|(?i:true|false)", "auto, true or false")]

TABLE_OPTIMIZERS: dict[str, Any] = {
    "sgd": optim.SGD,
    "adagrad": optim.Adagrad,
    "rowwise_adagrad": optim.RowwiseAdagrad,
    "counter_rowwise_adagrad": optim.CounterRowwiseAdagrad,
    "adam": optim.Adam,
    "partial_rowwise_adam": optim.PartialRowwiseAdam,
    "lamb": optim.LAMB,
    "partial_rowwise_lamb": optim.PartialRowwiseLAMB,
    "lars": optim.LARS,
}
DENSE_OPTIMIZERS: dict[str, Any] = {
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
}


class TableConfig(Section):
    """One embedding table."""

    rows: Annotated[int, Field(ge=1, le=MAX_ROWS)]
    """Number of rows."""
    dim: Dim = Field(1, json_schema_extra={"default": "`embeddings.dim`"})  # `Job` fills it in
    """Width of a row."""
    features: list[str] = Field([], min_length=1, json_schema_extra={"default": "`[NAME]`"})
    """The features, or columns of the data, that look up this table."""
    pooling: Literal["sum", "mean"] = "sum"
    """How the rows of a feature's ids are combined."""
    placement: Literal["auto", Placement] = "auto"
    """Where the rows live. With `auto` the planner chooses."""
    cache_fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    """The share of the rows that the cache holds if the table is cached, else the planner's."""
    frozen: bool = False
    """Read the table but never train it."""


class EmbeddingsConfig(Section):
    """Settings that all tables share."""

    dim: Dim = 16
    """Width of the tables that state none."""
    dtype: Literal["float32", "float16", "bfloat16"] = "float32"
    """Type of the stored weights."""
    init_scale: Annotated[float, Field(ge=0)] | None = None
    """Weights start uniform within this distance of zero; by default within `sqrt(1 / rows)`."""
    cache_policy: Policy = "lfu"
    """Which row leaves the cache: the least often or the least recently used."""
    host_dir: Folder | None = None
    """On CPU, the folder of the memory-mapped files behind `uvm` and `cached` tables."""
    stats_interval: PositiveInt = 100
    """The first step at which cache statistics are logged."""


class ModelConfig(Section):
    """The dense model above the pooled embeddings."""

    type: ModelType = "dlrm"
    """`dlrm`, `dcn` (DLRM-DCNv2), or your own module as `package.module:Class`."""
    bottom: list[PositiveInt] = [64]
    """Hidden widths of the MLP over the dense inputs; a layer as wide as a row follows them."""
    top: list[PositiveInt] = [64, 32]
    """Hidden widths of the MLP over the interactions; the logit's layer follows them."""
    cross_layers: PositiveInt = 3
    """For `dcn`, the number of cross layers."""
    cross_rank: PositiveInt = 64
    """For `dcn`, the rank of each cross layer."""
    options: dict[str, Any] = {}
    """For your own module, its further keyword arguments."""

    @model_validator(mode="after")
    def _options_are_used(self) -> Self:
        if self.options and ":" not in self.type:
            raise ValueError(f"options are for your own module; {self.type} takes none")
        return self


class TableOptimizerConfig(Section):
    """The optimizer that is fused into the tables' backward pass."""

    name: Literal[*TABLE_OPTIMIZERS] = "rowwise_adagrad"  # type: ignore[valid-type]
    """One of the classes in `sharded_tbe.optim`."""
    lr: PositiveFloat = 0.01
    """Learning rate."""
    options: dict[str, Any] = {}
    """The class's other arguments, such as `eps` and `weight_decay`."""

    def build(self) -> optim.Optimizer:
        kind = TABLE_OPTIMIZERS[self.name]
        known = [field.name for field in dataclasses.fields(kind) if field.name != "lr"]
        for key in self.options.keys() - known:
            raise ValueError(f"{self.name} has no option {key!r}; it has {', '.join(known)}")
        return TypeAdapter(kind).validate_python({"lr": self.lr, **self.options})

    @model_validator(mode="after")
    def _builds(self) -> Self:
        self.build()
        return self


class DenseOptimizerConfig(Section):
    """The optimizer of the dense model."""

    name: Literal[*DENSE_OPTIMIZERS] = "adam"  # type: ignore[valid-type]
    """One of the classes in `torch.optim`."""
    lr: PositiveFloat = 0.001
    """Learning rate."""
    options: dict[str, Any] = {}
    """The class's other arguments, such as `eps` and `weight_decay`."""

    def build(self, parameters: list[torch.nn.Parameter]) -> torch.optim.Optimizer:
        try:
            return DENSE_OPTIMIZERS[self.name](parameters, lr=self.lr, **self.options)
        except TypeError as error:
            raise ValueError(f"optimizer.dense.options: {error}") from error


class ScheduleConfig(Section):
    """A factor on both learning rates: warm-up, a plateau, then decay. Steps are updates."""

    warmup_steps: NonNegativeInt = 0
    """The factor rises in a line to 1 over this many steps."""
    decay_start: NonNegativeInt = 0
    """The step after which the decay begins, or the end of the warm-up if that is later."""
    decay_steps: NonNegativeInt = 0
    """The length of the decay; 0 for none."""
    decay: Literal["linear", "quadratic", "cosine"] = "linear"
    """The shape of the decay."""
    final_factor: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The factor at the end of the decay, and from then on."""

    def factor(self, step: int) -> float:
        """The factor for update number `step`, which counts from 1."""
        if step < self.warmup_steps:
            return step / self.warmup_steps
        if not self.decay_steps:
            return 1.0
        # The decay's first update is still at the full rate, so that none of its own is at 0.
        elapsed = step - 1 - max(self.decay_start, self.warmup_steps)
        left = 1 - min(max(elapsed / self.decay_steps, 0), 1)
        shape = {"linear": left, "quadratic": left**2, "cosine": math.sin(left * math.pi / 2) ** 2}
        return self.final_factor + (1 - self.final_factor) * shape[self.decay]


class OptimizerConfig(Section):
    """How the tables and the dense model learn."""

    tables: TableOptimizerConfig = TableOptimizerConfig()
    dense: DenseOptimizerConfig = DenseOptimizerConfig()
    schedule: ScheduleConfig = ScheduleConfig()


class TrainConfig(Section):
    """The train loop. A step is one update of the weights."""

    epochs: PositiveInt = 1
    """Passes over the training rows."""
    max_steps: PositiveInt | None = None
    """Stop after this step, even in the middle of an epoch."""
    accumulate: PositiveInt = 1
    """Batches whose gradients make one step."""
    precision: Literal["float32", "tf32", "bfloat16"] = "float32"
    """Arithmetic of the dense model; `bfloat16` is autocast, and `tf32` matters only on a GPU."""
    prefetch: Annotated[int, Field(ge=0, le=8)] = 1
    """Batches that are prepared ahead of the one in training; 0 turns prefetch off."""
    log_every: PositiveInt = 100
    """Steps between reports of loss, throughput and cache statistics."""
    eval_every: PositiveInt | None = None
    """Steps between evaluations on the held-out rows. There is always one at the end."""
    eval_batches: PositiveInt | None = None
    """Evaluate on at most this many batches; by default on all held-out rows."""
    tensorboard: bool = True
    """Write TensorBoard events beside `metrics.jsonl`."""


class CheckpointConfig(Section):
    """Checkpoints in `output_dir/checkpoints`. SIGTERM and Ctrl-C always write one."""

    every: PositiveInt | None = None
    """Steps between checkpoints."""
    at_end: bool = True
    """Write one when training ends; `sharded-tbe export` reads it."""
    keep: PositiveInt = 2
    """How many of the newest to keep."""
    resume: Resume = "auto"
    """`auto` continues from the newest, unless settings that shape the weights have changed.
    `true` continues even then. `false` starts afresh, and deletes the old checkpoints."""


class Job(Section):
    """A training job."""

    engine: Literal["auto", "local", "torchrec", "fbgemm"] = "auto"
    """What runs the tables. `auto` is `torchrec` under torchrun, and otherwise `local`."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` is `cuda` where there is a GPU."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Seeds the initial weights, rounding and dropout. The data has `data.seed`."""
    output_dir: Folder = Path("runs/job")
    """The folder for metrics, checkpoints and exports."""
    data: DataConfig
    tables: dict[TableName, TableConfig] = Field(min_length=1)
    embeddings: EmbeddingsConfig = EmbeddingsConfig()
    model: ModelConfig = ModelConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    train: TrainConfig = TrainConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    planner: PlannerConfig = PlannerConfig()
    export: ExportConfig = ExportConfig()

    @model_validator(mode="after")
    def _complete_tables(self) -> Self:
        owners: dict[str, str] = {}
        for name, table in self.tables.items():
            defaults = {"dim": self.embeddings.dim, "features": [name]}
            unset = {k: v for k, v in defaults.items() if k not in table.model_fields_set}
            self.tables[name] = table = table.model_copy(update=unset)
            for feature in table.features:
                if feature in owners:
                    raise ValueError(
                        f"tables.{name}.features: {feature!r} already looks up table "
                        f"{owners[feature]!r}"
                    )
                owners[feature] = name
        return self

    @property
    def features(self) -> dict[str, str]:
        """Each feature's table, in the order of a batch's features."""
        return {feature: name for name, table in self.tables.items() for feature in table.features}

    @property
    def feature_rows(self) -> dict[str, int]:
        return {feature: self.tables[name].rows for feature, name in self.features.items()}

    @property
    def feature_dims(self) -> dict[str, int]:
        return {feature: self.tables[name].dim for feature, name in self.features.items()}
