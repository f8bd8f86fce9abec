"""The `train` and `checkpoint` sections of a job's YAML file."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from sharded_tbe._util.documents import Section
from sharded_tbe.jobs.config.fields import matching
from sharded_tbe.sizing import MAX_PREFETCH

Switch = Annotated[Literal["auto"] | bool, matching("auto|(?i:true|false)", "auto, true or false")]
Resume = Annotated[
    Literal["auto", "compatible"] | bool,
    matching("auto|compatible|(?i:true|false)", "auto, true or false, or compatible"),
]


class BestConfig(Section):
    """With this section, a job keeps the checkpoint of its best evaluation, and may stop early."""

    metric: str | None = None
    """The metric to choose by, as `metrics.json` names it. By default the task's main one."""
    goal: Literal["max", "min"] | None = None
    """Whether higher or lower is better. Only a metric of your own needs it."""
    patience: PositiveInt | None = None
    """Stop after this many evaluations in a row without a gain; by default never."""
    min_delta: NonNegativeFloat = 0.0
    """For `patience`, a gain must be larger than this."""

    @model_validator(mode="after")
    def _min_delta_is_used(self) -> Self:
        if self.min_delta and self.patience is None:
            raise ValueError("`min_delta` has no effect without `patience`")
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
    built-in models and tasks. Your own need `true`, since a replay does not run their Python."""
    compile: bool = False
    """Train the dense model through `torch.compile`, which takes longer to start."""
    prefetch: Annotated[int, Field(ge=0, le=MAX_PREFETCH)] = 1
    """Batches that are prepared ahead of the one in training; 0 turns prefetch off."""
    deep_prefetch: bool = True
    """With tables in host memory on a GPU, let the plan raise a `prefetch` of 1 to 11 if that is
    faster. Queued batches fetch their rows together, and take HBM. If you state `prefetch`, the
    default is false."""
    log_every: PositiveInt = 100
    """Steps between reports of loss, throughput and cache statistics."""
    eval_every: PositiveInt | None = None
    """Steps between evaluations on the held-out rows. There is always one at the end. With
    `train.best`, the default is one after each epoch."""
    eval_batches: PositiveInt | None = None
    """Evaluate on at most this many batches; by default on all held-out rows."""
    tensorboard: bool = True
    """Write TensorBoard events beside `metrics.jsonl`."""
    best: BestConfig | None = None

    @model_validator(mode="before")
    @classmethod
    def _stated_prefetch_is_kept(cls, given: object) -> object:
        if isinstance(given, dict) and "prefetch" in given:
            return {"deep_prefetch": False} | given
        return given


class CheckpointConfig(Section):
    """Checkpoints in `output_dir/checkpoints`. A job that a signal stops always writes one."""

    every: PositiveInt | None = None
    """Steps between checkpoints."""
    at_end: bool = True
    """Write one when training ends; `sharded-tbe export` reads it."""
    keep: PositiveInt = 2
    """How many of the newest to keep. The one that `train.best` chose stays too."""
    resume: Resume = "auto"
    """`auto` continues from the newest, unless the files or settings that shape the weights have
    changed. `compatible` also continues with other files, rates and settings of training, and
    `true` whatever has changed. `false` starts afresh, and deletes the old checkpoints."""
