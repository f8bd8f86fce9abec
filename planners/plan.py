"""A plan as plain data, and its file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import yaml

from planners.files import read_document, write_text
from planners.hardware import Hardware
from planners.spec import Constraint, Placement, Sharding, Spec, TableSpec, Training

_HEADER = """\
# A sharded-tbe plan. Loading it pins every choice below; delete one to have it planned again.
# placement: hbm, uvm or cached. Sharding types are TorchRec's.
"""


@dataclass(frozen=True)
class TablePlan:
    """Where one table goes, and why."""

    table: TableSpec
    sharding: Sharding
    ranks: tuple[int, ...]
    """The rank of each shard: blocks of rows in order, within blocks of columns in order."""
    column_shards: int
    placement: Placement
    cache_fraction: float | None
    ids: float
    """A step of all ranks, like `distinct_rows` and `misses`."""
    distinct_rows: float
    misses: float
    reason: str


@dataclass(frozen=True)
class RankEstimate:
    """One rank's predicted peak memory in bytes, and its embedding step in milliseconds."""

    weight_bytes: int
    optimizer_bytes: int
    cache_bytes: int
    """Slots and bookkeeping."""
    batch_bytes: int
    dense_bytes: int
    host_bytes: int
    cache_slots: int
    misses: float
    """Distinct rows a step."""
    issue_ms: float
    """CPU time to queue the step."""
    lookup_ms: float
    transfer_ms: float
    exchange_ms: float
    step_ms: float

    @property
    def hbm_bytes(self) -> int:
        tables = self.weight_bytes + self.optimizer_bytes + self.cache_bytes
        return tables + self.batch_bytes + self.dense_bytes


@dataclass(frozen=True)
class Plan:
    """Each table's place, and each rank's predicted memory and time."""

    tables: dict[str, TablePlan]
    ranks: tuple[RankEstimate, ...]
    hardware: Hardware
    training: Training

    @property
    def step_ms(self) -> float:
        """The slowest rank's embedding step."""
        return max(rank.step_ms for rank in self.ranks)

    def save(self, path: str | Path) -> None:
        """Write the choices as YAML, which `load_plan` reads."""
        lines = [f"{_HEADER}version: 1\nranks: {self.hardware.ranks}\ntables:\n"]
        for name, table in self.tables.items():
            everywhere = table.sharding in ("row_wise", "data_parallel")
            fields = {
                "sharding": table.sharding,
                "ranks": None if everywhere else list(table.ranks),
                "placement": table.placement,
                "cache_fraction": table.cache_fraction,
            }
            entry = {name: {key: value for key, value in fields.items() if value is not None}}
            text = yaml.safe_dump(entry, default_flow_style=None, sort_keys=False, width=1000)
            lines += [f"  {line}\n" for line in (f"# {table.reason}", *text.splitlines())]
        write_text(path, "".join(lines))


class _SavedPlan(Spec):
    version: Literal[1]
    ranks: int | None = None
    tables: dict[str, Constraint]


def load_plan(path: str | Path, ranks: int | None = None) -> dict[str, Constraint]:
    """A saved plan as constraints for `make_plan`. It must be for `ranks` ranks, if given."""
    saved = read_document(path, _SavedPlan, "plan")
    if ranks and saved.ranks and saved.ranks != ranks:
        raise ValueError(f"{path} is a plan for {saved.ranks} ranks, not {ranks}: plan again")
    return saved.tables
