"""Making a plan, and the plan as plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import yaml

from planners.files import read_document, write_text
from planners.hardware import Hardware
from planners.problem import Choice, Problem, RankEstimate
from planners.profile import Profile
from planners.search import Search
from planners.shortfall import shortfall
from planners.spec import Constraint, Placement, Sharding, Spec, TableSpec, Training, format_bytes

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


def make_plan(
    tables: Sequence[TableSpec],
    hardware: Hardware,
    training: Training,
    *,
    profile: Profile | None = None,
    constraints: Mapping[str, Constraint] | None = None,
) -> Plan:
    """The plan with the fastest slowest rank that keeps the budgets, or raise `DoesNotFitError`."""
    problem = Problem(tables, hardware, training, profile, constraints)
    search = Search(problem)
    found = search.best(problem.hardware)
    if found is None:
        raise shortfall(search)
    placed = {}
    for choice, missed, pin in zip(found.choices, found.misses, problem.pins, strict=True):
        demand, layout = choice.shards.demand, choice.shards.layout
        spare = max(found.ranks[r].hbm_bytes for r in choice.ranks) < 0.95 * hardware.hbm
        reason = _placement_reason(problem, choice, pin, missed, spare)
        placed[demand.table.name] = TablePlan(
            demand.table,
            layout.sharding,
            choice.ranks,
            layout.columns,
            choice.placement,
            choice.cache_fraction,
            demand.ids * demand.batch,
            demand.distinct,
            missed,
            reason + _sharding_reason(problem, choice, pin),
        )
    return Plan(placed, tuple(found.ranks), problem.hardware, problem.training)


def _placement_reason(
    problem: Problem, choice: Choice, pin: Constraint, misses: float, spare: bool
) -> str:
    shards, demand, pinned = choice.shards, choice.shards.demand, len(pin.placements) == 1
    if choice.placement == "hbm":
        used = _percent(demand.distinct / demand.table.rows)
        return "pinned" if pinned else f"fits; {used} used a step"
    if pinned:
        cause = "pinned"
    elif choice.placement == "uvm":
        cause = "seldom reused"
    elif (shards.hbm + shards.host - shards.index)[0] > problem.hardware.hbm - problem.reserved:
        cause = "too large for HBM"
    else:
        cause = "HBM is worth more to others"
    hits = _percent(max(0, 1 - misses / demand.distinct) if demand.distinct else 1)
    source = "" if demand.source == "sample" else f" ({demand.source})"
    enough = spare and choice.cache_fraction and not pin.cache_fraction
    return f"{cause}; {hits} hits{source}" + ("; more cache is no faster" if enough else "")


def _sharding_reason(problem: Problem, choice: Choice, pin: Constraint) -> str:
    shards, hardware = choice.shards, problem.hardware
    if len(choice.ranks) == 1 or len(pin.shardings) == 1 or pin.ranks:
        return ""
    if shards.layout.replicated:
        return "; replicas cost less than exchanging vectors"
    held = (choice.cache_fraction or 0) * shards.rows * shards.slot_bytes
    size = (shards.weights + shards.state + shards.index + held).sum()
    if size > hardware.hbm - problem.reserved:
        return f"; {format_bytes(size)} is too much for one rank"
    if shards.host.sum() > hardware.host:
        return f"; {format_bytes(shards.host.sum())} is too much for one host"
    return "; split for balance"


def _percent(share: float) -> str:
    return (
        f"{share:.0%}"
        if share >= 0.095
        else f"{100 * share:.2g}%"
        if share >= 1e-4
        else "under 0.01%"
    )
