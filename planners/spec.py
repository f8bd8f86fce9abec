"""What the planner is told: the tables, how they train, and the choices that are pinned."""

import difflib
from collections.abc import Collection, Iterable
from typing import Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

Placement = Literal["hbm", "uvm", "cached"]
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


class Spec(BaseModel):
    """A frozen record that rejects unknown keys, so that YAML maps straight onto it."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
    )


class TableSpec(Spec):
    """One embedding table, and what is known of its ids without a sample."""

    name: str = Field(min_length=1)
    rows: int = Field(ge=1, le=2**40)
    dim: int = Field(ge=1, le=4096)
    features: int = Field(default=1, ge=1)
    """How many features look this table up."""
    ids_per_bag: float | None = Field(default=None, ge=0, le=1e6)
    """Mean ids in a bag. Unset: the profile's, or 1."""
    skew: float | None = Field(default=None, ge=0, le=5)
    """Zipf exponent of the ids; 0 is uniform. Unset: the profile's ids, or uniform."""
    pooled: bool = True
    """False for a sequence table, which returns one vector an id."""
    weight_bytes: Literal[2, 4] = 4
    row_states: int = Field(default=0, ge=0)
    """Optimizer states of one fp32 value a row: 1 for rowwise Adagrad."""
    element_states: int = Field(default=0, ge=0)
    """Optimizer states of one fp32 value a weight: 2 for Adam."""
    frozen: bool = False
    group: str = ""
    """Tables share a rank's module, and so its cache, if they have one group and sharding."""


class Training(Spec):
    """How the tables are trained."""

    batch_size: int = Field(ge=1)
    """Examples in a step on each rank."""
    prefetch: int = Field(default=1, ge=0, le=16)
    """Batches prepared ahead of the step."""
    accumulate: int = Field(default=1, ge=1)
    """Batches whose gradients make one update."""
    cache_policy: Literal["lfu", "lru"] = "lfu"
    examples: int | None = Field(default=None, ge=1)
    """Examples that the caches will have seen, over all ranks. Unset: they are fully warm."""
    dense_bytes: ByteSize = ByteSize(0)
    """HBM on each rank for the dense model, its optimizer and its activations."""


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
    def _known(cls, value: Any, info: ValidationInfo) -> Any:
        """One message, where pydantic would give one for each member of the union."""
        known = SHARDINGS if info.field_name == "sharding" else PLACEMENTS
        for choice in value if isinstance(value, list | tuple) else [value]:
            if value is not None and choice not in known:
                raise ValueError(f"{choice!r} is not one of {', '.join(known)}")
        return value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.placements or not self.shardings:
            raise ValueError(
                "these choices exclude each other: cache_fraction needs placement `cached`, "
                "and a list of choices cannot be empty"
            )
        return self

    @property
    def shardings(self) -> tuple[Sharding, ...]:
        pin = self.sharding
        return SHARDINGS if pin is None else (pin,) if isinstance(pin, str) else pin

    @property
    def placements(self) -> tuple[Placement, ...]:
        pin = self.placement
        allowed = PLACEMENTS if pin is None else (pin,) if isinstance(pin, str) else pin
        return tuple(p for p in allowed if self.cache_fraction is None or p == "cached")


def check_names(what: str, names: Iterable[str], known: Collection[str]) -> None:
    """Raise for the first of `names` that is not a known table."""
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise ValueError(f"{what} names table {name!r}, which does not exist{hint}")


def format_bytes(count: float) -> str:
    """`count` in binary units, spelt so that a budget can be set to it."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if abs(count) < 999.5 or unit == "TiB":
            break
        count /= 1024
    return f"{float(f'{count:.3g}'):.12g} {unit}"
