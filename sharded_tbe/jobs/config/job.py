"""The root of a job's YAML file, and its `model`, `train` and `checkpoint` sections."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from sharded_tbe._util.documents import Section
from sharded_tbe.jobs.config.data import DataConfig
from sharded_tbe.jobs.config.export import ExportConfig
from sharded_tbe.jobs.config.fields import UserPath, matching, quoted
from sharded_tbe.jobs.config.optimizers import OptimizerConfig
from sharded_tbe.jobs.config.planner import PlannerConfig
from sharded_tbe.jobs.config.tables import EmbeddingsConfig, TableConfig, TableName
from sharded_tbe.models.description import TYPE_PATTERN, ModelDescription

ModelType = Annotated[str, matching(TYPE_PATTERN, "dlrm, dcn or package.module:Class")]
Switch = Annotated[Literal["auto"] | bool, matching("auto|(?i:true|false)", "auto, true or false")]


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

    @property
    def is_built_in(self) -> bool:
        return ":" not in self.type

    @property
    def description(self) -> ModelDescription:
        return ModelDescription(**dict(self))

    @model_validator(mode="after")
    def _options_are_used(self) -> Self:
        if self.options and self.is_built_in:
            raise ValueError(f"options are for your own module; {self.type} takes none")
        return self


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
    graph: Switch = "auto"
    """On a GPU, replay the dense model and its optimizer from CUDA graphs. `auto` does so for
    `dlrm` and `dcn`. Your own module needs `true`, since a replay does not run its Python."""
    compile: bool = False
    """Train the dense model through `torch.compile`, which takes longer to start."""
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
    """Checkpoints in `output_dir/checkpoints`. A job that a signal stops always writes one."""

    every: PositiveInt | None = None
    """Steps between checkpoints."""
    at_end: bool = True
    """Write one when training ends; `sharded-tbe export` reads it."""
    keep: PositiveInt = 2
    """How many of the newest to keep."""
    resume: Switch = "auto"
    """`auto` continues from the newest, unless settings that shape the weights have changed.
    `true` continues even then. `false` starts afresh, and deletes the old checkpoints."""


class Job(Section):
    """A training job."""

    engine: Literal["auto", "local", "torchrec", "fbgemm"] = "auto"
    """What runs the tables. `auto` is `torchrec` under a launcher, otherwise `local`."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` is `cuda` where there is a GPU."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Seeds the initial weights, rounding and dropout. The data has `data.seed`."""
    output_dir: UserPath = Path("runs/job")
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
        """Give each table the defaults that depend on its name and on `embeddings`."""
        for name, table in self.tables.items():
            defaults = {"dim": self.embeddings.dim, "features": [name]}
            unset = {key: defaults[key] for key in defaults.keys() - table.model_fields_set}
            self.tables[name] = table.model_copy(update=unset)
        return self

    @model_validator(mode="after")
    def _features_have_one_table(self) -> Self:
        owners: dict[str, str] = {}
        for name, table in self.tables.items():
            for feature in table.features:
                if feature in owners:
                    raise ValueError(
                        f"tables.{name}.features: {quoted(feature)} already looks up table "
                        f"{quoted(owners[feature])}"
                    )
                owners[feature] = name
        return self

    @property
    def wants_graphs(self) -> bool:
        """Whether the dense model is to be replayed from CUDA graphs, if it is on a GPU."""
        return self.model.is_built_in if self.train.graph == "auto" else self.train.graph

    @property
    def features(self) -> dict[str, str]:
        """Each feature's table, in the order of a batch's features."""
        return {feature: name for name, table in self.tables.items() for feature in table.features}

    @property
    def feature_rows(self) -> dict[str, int]:
        """The rows of each feature's table."""
        return {feature: self.tables[name].rows for feature, name in self.features.items()}

    @property
    def feature_dims(self) -> dict[str, int]:
        """The width of each feature's table."""
        return {feature: self.tables[name].dim for feature, name in self.features.items()}
