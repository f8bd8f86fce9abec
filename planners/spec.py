"""What the planner is told: the tables, how they train, and the choices that are pinned."""

from typing import Any, Literal, Self, TypeVar, get_args

from pydantic import (
    ByteSize,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from sharded_tbe._util.documents import Section, Size
from sharded_tbe.errors import InvalidValueError
from sharded_tbe.sizing import DEEP_PREFETCH, MAX_ADMIT_AFTER, Placement, Policy

T = TypeVar("T")

MAX_ROWS = 2**40

Sharding = Literal[
    "table_wise",
    "row_wise",
    "table_row_wise",
    "column_wise",
    "table_column_wise",
    "grid_shard",
    "data_parallel",
]
SHARDINGS: tuple[Sharding, ...] = get_args(Sharding)
PLACEMENTS: tuple[Placement, ...] = get_args(Placement)
# The shardings that put a part of the table on every rank.
ON_ALL_RANKS: tuple[Sharding, ...] = ("row_wise", "data_parallel")
# The shardings that spread a block of columns over all the ranks of one host.
ON_WHOLE_HOSTS: tuple[Sharding, ...] = ("table_row_wise", "grid_shard")

Precision = Literal["float32", "tf32", "bfloat16"]


class Spec(Section):
    """A record that the planner is given. A name may be a number, as YAML reads `2024`."""

    model_config = ConfigDict(coerce_numbers_to_str=True)


def validated(kind: type[T], data: object, complaint: str) -> T:
    """`data` as a `kind`, or an error that follows `complaint` with the first bad key."""
    try:
        return TypeAdapter(kind).validate_python(data)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        cause = first["msg"].removeprefix("Value error, ")
        if first["type"] in ("model_type", "dataclass_type"):  # Pydantic would name our class.
            cause = f"expected keys and values, not {first['input']!r}"
        raise InvalidValueError(": ".join(filter(None, [complaint, key, cause]))) from None


class TableSpec(Spec):
    """One embedding table, and what is known of its ids without a sample."""

    name: str = Field(min_length=1)
    rows: int = Field(ge=1, le=MAX_ROWS)
    """The number of rows, which for a dynamic table is its capacity."""
    dim: int = Field(ge=1, le=4096)
    features: int = Field(default=1, ge=1)
    """How many features look this table up."""
    ids_per_bag: float | None = Field(default=None, ge=0, le=1e6)
    """Mean ids in a bag. Unset: the profile's, or 1."""
    skew: float | None = Field(default=None, ge=0, le=5)
    """Zipf exponent of the ids; 0 is uniform. Unset: the profile's ids, or uniform."""
    pooled: bool = True
    """False for a sequence table, which returns one vector per id."""
    weight_bytes: Literal[2, 4] = 4
    row_states: int = Field(default=0, ge=0)
    """Optimizer states of one fp32 value per row: 1 for rowwise Adagrad."""
    element_states: int = Field(default=0, ge=0)
    """Optimizer states of one fp32 value per weight: 2 for Adam."""
    frozen: bool = False
    group: str = ""
    """Tables share a rank's module, and so its cache, if they have one group and sharding."""
    weighted: bool = False
    """Whether each id comes with a weight."""
    dynamic: bool = False
    """Whether it is a `DynamicTable`, which has a key map in device memory in every placement."""
    admit_after: int = Field(default=1, ge=1, le=MAX_ADMIT_AFTER)
    """As in `DynamicTable`. Above 1, the key map has counters too."""
    admission_counters: int | None = Field(default=None, ge=1)
    """As in `DynamicTable`."""

    @model_validator(mode="after")
    def _check_admission_is_dynamic(self) -> Self:
        if not self.dynamic and (self.admit_after > 1 or self.admission_counters):
            raise ValueError("admit_after and admission_counters need dynamic=True")
        return self


class DenseModel(Spec):
    """What sets the time of the model above the tables. It does not change where they go."""

    flops: float = Field(default=0, ge=0)
    """Floating-point operations to train on one example, forward and backward."""
    precision: Precision = "float32"
    examples_per_s: float | None = Field(default=None, gt=0)
    """How fast one rank trains the dense model alone. Unset: worked out from `flops`."""
    gradient_bytes: Size = ByteSize(0)
    """The gradients that the ranks average in each update."""


class Training(Spec):
    """How the tables are trained."""

    batch_size: int = Field(ge=1)
    """Examples in a step on each rank."""
    global_batch_size: int | None = Field(default=None, ge=1)
    """Examples in a step on all ranks, if the ranks do not divide them and pad their batches."""
    prefetch: int = Field(default=1, ge=0, le=16)
    """Batches prepared ahead of the step."""
    deep_prefetch: bool = False
    """Whether a plan chooses `prefetch`: 1, or on a GPU a deep queue whose batches share their
    sweeps of host memory, if that is faster. The plan's own `training` holds the choice."""
    accumulate: int = Field(default=1, ge=1)
    """Batches whose gradients make one update."""
    cache_policy: Policy = "lfu"
    examples: int | None = Field(default=None, ge=1)
    """Examples that the caches will have seen, over all ranks. Unset: they are fully warm."""
    dense_bytes: Size = ByteSize(0)
    """HBM on each rank for the dense model, its optimizer and its activations."""
    dense: DenseModel | None = None
    """Unset: a plan's examples a second are those of the tables alone."""

    @model_validator(mode="after")
    def _prefetch_is_stated_or_chosen(self) -> Self:
        if self.deep_prefetch and self.prefetch not in (1, DEEP_PREFETCH):
            raise ValueError(
                f"`deep_prefetch` lets the plan choose, but `prefetch` is set to {self.prefetch}"
            )
        return self


class Constraint(Spec):
    """Choices pinned for one table. The planner makes those left unset."""

    sharding: Sharding | tuple[Sharding, ...] | None = None
    """The sharding, or a list to choose from."""
    ranks: tuple[int, ...] | None = Field(default=None, min_length=1)
    """The ranks that hold the table's shards, in order."""
    placement: Placement | tuple[Placement, ...] | None = None
    """The placement, or a list to choose from."""
    cache_fraction: float | None = Field(default=None, gt=0, le=1)
    """The share of its rows that the table adds to the cache. It implies `cached`."""
    min_columns: int = Field(default=32, ge=1)
    """The narrowest column shard to consider."""

    @field_validator("sharding", "placement", mode="before")
    @classmethod
    def _check_choices(cls, value: Any, info: ValidationInfo) -> Any:
        """Give one message, where pydantic would give one for each member of the union."""
        known = SHARDINGS if info.field_name == "sharding" else PLACEMENTS
        for choice in value if isinstance(value, list | tuple) else [value]:
            if value is not None and choice not in known:
                raise ValueError(f"{choice!r} is not one of {', '.join(known)}")
        return value

    @model_validator(mode="after")
    def _check_something_is_left(self) -> Self:
        if not self.placements or not self.shardings:
            raise ValueError(
                "these choices exclude each other: cache_fraction needs placement `cached`, "
                "and a list of choices cannot be empty"
            )
        return self

    @property
    def shardings(self) -> tuple[Sharding, ...]:
        """The shardings that the planner may choose from."""
        return _allowed(self.sharding, SHARDINGS)

    @property
    def placements(self) -> tuple[Placement, ...]:
        """The placements that the planner may choose from."""
        allowed = _allowed(self.placement, PLACEMENTS)
        if self.cache_fraction is None:
            return allowed
        return tuple(placement for placement in allowed if placement == "cached")


def _allowed(pinned: T | tuple[T, ...] | None, everything: tuple[T, ...]) -> tuple[T, ...]:
    if pinned is None:
        return everything
    return pinned if isinstance(pinned, tuple) else (pinned,)
