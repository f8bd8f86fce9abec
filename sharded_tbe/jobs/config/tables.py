"""The `tables` and `embeddings` sections of a job's YAML file."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from sharded_tbe._util.documents import Section
from sharded_tbe.jobs.config.fields import UserPath, matching
from sharded_tbe.sizing import Placement, Policy
from sharded_tbe.tables import MAX_DIM, MAX_ROWS

Dim = Annotated[int, Field(ge=1, le=MAX_DIM)]
# A table is named after its column, so its name may be any text that fits on a line.
_PRINTABLE_NAME = r"[^\x00-\x1f\x7f\ud800-\udfff]{1,1000}"
TableName = Annotated[str, matching(_PRINTABLE_NAME, "a name of 1 to 1,000 characters on one line")]


class TableConfig(Section):
    """One embedding table."""

    rows: Annotated[int, Field(ge=1, le=MAX_ROWS)]
    """Number of rows."""
    # `Job` replaces the placeholder defaults of `dim` and `features` when it is validated.
    dim: Dim = Field(1, json_schema_extra={"default": "`embeddings.dim`"})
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
    host_dir: UserPath | None = None
    """On CPU, the folder of the memory-mapped files behind `uvm` and `cached` tables."""
    stats_interval: PositiveInt = 100
    """The first step at which cache statistics are logged."""
