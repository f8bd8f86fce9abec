"""The same tables on other numbers of ranks, to tell how many they need."""

import bisect
import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from planners.hardware import MAX_RANKS, Hardware
from planners.model.problem import Problem
from planners.model.profile import Profile
from planners.plan import Plan
from planners.search.planning import PlanFinder
from planners.spec import Constraint, TableSpec, Training
from sharded_tbe.errors import InvalidValueError

_USUAL_RANKS_PER_HOST = 8
# The counts that are compared, as multiples of the one that was asked for.
_MULTIPLES = (0.5, 1, 2, 4)


class Comparison(NamedTuple):
    """Plans for several numbers of ranks, on hosts of one kind."""

    plans: dict[int, Plan | None]  # By number of ranks, in order. None if the tables do not fit.
    fewest_ranks: int | None
    ranks_per_host: int


@dataclass(frozen=True)
class Demand:
    """All that a plan is made from but the hardware."""

    tables: Sequence[TableSpec]
    training_on: Callable[[int], Training]  # From the number of ranks.
    profile: Profile | None
    constraints: Mapping[str, Constraint]


def compare_ranks(
    demand: Demand, hardware: Hardware, ranks_per_host: int, counts: Iterable[int] = ()
) -> Comparison:
    """Plan for `counts` ranks, or else for some near those of `hardware`, and for the fewest.

    Budgets stay as they are. Pins to particular ranks hold only on the count of `hardware`.
    """
    possible = _possible_counts(ranks_per_host)
    planner = _Planner(demand, hardware, ranks_per_host)
    fewest = _fewest(possible, planner)
    if not (shown := set(counts)):
        middle = max(hardware.ranks, fewest or 0)
        wanted = (min(multiple * middle, possible[-1]) for multiple in _MULTIPLES)
        shown = {possible[bisect.bisect_left(possible, ranks)] for ranks in wanted}
    shown |= {hardware.ranks, fewest or hardware.ranks}
    return Comparison(
        {ranks: planner.plan(ranks) for ranks in sorted(shown)}, fewest, ranks_per_host
    )


def usual_ranks_per_host(hardware: Hardware) -> int:
    """The size of a host. One that holds all of a few ranks is taken to have room for more."""
    return hardware.local if hardware.hosts > 1 else max(hardware.local, _USUAL_RANKS_PER_HOST)


def _possible_counts(ranks_per_host: int) -> list[int]:
    """The numbers of ranks that are a part of one host, or whole hosts."""
    return [*range(1, ranks_per_host), *range(ranks_per_host, MAX_RANKS + 1, ranks_per_host)]


class _Planner:
    """Plans a demand on any number of ranks, and on each only once."""

    def __init__(self, demand: Demand, hardware: Hardware, ranks_per_host: int) -> None:
        self._demand = demand
        self._hardware = hardware
        self._ranks_per_host = ranks_per_host
        self._plans: dict[int, Plan | None] = {}
        self._weight_bytes = sum(t.rows * t.dim * t.weight_bytes for t in demand.tables)

    def has_room_for_weights(self, ranks: int) -> bool:
        hardware = self._on(ranks)
        return self._weight_bytes <= ranks * hardware.hbm + hardware.hosts * hardware.host

    def plan(self, ranks: int) -> Plan | None:
        if ranks not in self._plans:
            self._plans[ranks] = None
            # A pinned sharding may be impossible on these ranks.
            with contextlib.suppress(InvalidValueError):
                if self.has_room_for_weights(ranks):
                    self._plans[ranks] = self._make_plan(self._on(ranks))
        return self._plans[ranks]

    def _on(self, ranks: int) -> Hardware:
        changes = {"ranks": ranks, "ranks_per_host": min(ranks, self._ranks_per_host)}
        return self._hardware.model_copy(update=changes)

    def _make_plan(self, hardware: Hardware) -> Plan | None:
        demand, constraints = self._demand, self._demand.constraints
        if hardware.ranks != self._hardware.ranks:
            unpinned = {"ranks": None}
            constraints = {name: c.model_copy(update=unpinned) for name, c in constraints.items()}
        training = demand.training_on(hardware.ranks)
        problem = Problem(demand.tables, hardware, training, demand.profile, constraints)
        return PlanFinder(problem).plan(hardware)


def _fewest(possible: list[int], planner: _Planner) -> int | None:
    """The first of the `possible` counts that fits, by bisection: more are taken to fit too."""
    low = high = bisect.bisect_left(possible, True, key=planner.has_room_for_weights)
    if low == len(possible):
        return None
    step = 1
    while not planner.plan(possible[high]):
        if high == len(possible) - 1:
            return None
        low, high, step = high + 1, min(high + step, len(possible) - 1), 2 * step
    first = bisect.bisect_left(possible, True, low, high, key=lambda n: bool(planner.plan(n)))
    return possible[first]
