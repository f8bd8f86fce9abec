"""The choices that a job pins for each table, merged from the three places that can state them."""

from typing import Any

from planners import Constraint, load_plan
from sharded_tbe._util.checks import check_names
from sharded_tbe.errors import InvalidValueError
from sharded_tbe.jobs.config.job import Job
from sharded_tbe.jobs.config.tables import TableConfig

# Each of these may be a list to choose from. The other fields of a `Constraint` are one value.
_CHOICES = ("sharding", "placement")


def table_constraints(job: Job, ranks: int, *, follow_saved_plan: bool) -> dict[str, Constraint]:
    """Each table's pins, from `tables`, `planner.tables` and the file `planner.plan`."""
    config = job.planner
    check_names("planner.tables", config.tables, job.tables, "table")
    saved = load_plan(config.plan, ranks) if follow_saved_plan and config.plan else {}
    check_names(str(config.plan), saved, job.tables, "table")
    constraints = {}
    for name, table in job.tables.items():
        sources = {
            f"tables.{name}": _own_constraint(table),
            f"planner.tables.{name}": config.tables.get(name, Constraint()),
            str(config.plan): saved.get(name, Constraint()),
        }
        pins = _merged(name, sources)
        placement = pins.get("placement", "cached")
        if "cache_fraction" in pins and "cached" not in _as_choices(placement):
            raise InvalidValueError(
                f"table {name!r}: cache_fraction needs placement cached, not {placement}"
            )
        pins.setdefault("sharding", config.shardings)
        constraints[name] = Constraint(**pins)
    return constraints


def _own_constraint(table: TableConfig) -> Constraint:
    """What a table's own section pins. Its `cache_fraction` counts only if it may be cached."""
    if table.placement == "auto":
        return Constraint(cache_fraction=table.cache_fraction)
    fraction = table.cache_fraction if table.placement == "cached" else None
    return Constraint(placement=table.placement, cache_fraction=fraction)


def _merged(table: str, sources: dict[str, Constraint]) -> dict[str, Any]:
    """The fields of a `Constraint` that allows only what all `sources` allow."""
    pins: dict[str, Any] = {}
    for source, constraint in sources.items():
        stated = constraint.model_dump(include=set(Constraint.model_fields), exclude_defaults=True)
        for key, value in stated.items():
            common = _common(key, pins.get(key, value), value)
            if common is None:
                raise InvalidValueError(
                    f"table {table!r}: {source} sets {key} to {value}, but the job also sets it "
                    f"to {pins[key]}; remove one"
                )
            pins[key] = common
    return pins


def _common(key: str, first: Any, second: Any) -> Any:
    """The pin of `key` that satisfies two others, or None if they exclude each other."""
    if first == second:
        return first
    if key not in _CHOICES:
        return None
    choices = tuple(choice for choice in _as_choices(first) if choice in _as_choices(second))
    return choices[0] if len(choices) == 1 else choices or None


def _as_choices(pin: str | tuple[str, ...]) -> tuple[str, ...]:
    return (pin,) if isinstance(pin, str) else pin
