"""Choosing among candidates, and sizing their caches, as a mixed-integer linear program."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import coo_array

from planners.hardware import Hardware
from planners.model.cost import staging_slots
from planners.model.misses import Array
from planners.model.problem import Problem
from planners.search.options import Candidate, Option

Index = NDArray[np.intp]

MEAN_WEIGHT = 0.01  # of the mean rank's time, so that faster ranks use their spare HBM too
MARGIN = 1e-5  # of each budget, for the solver's tolerance
LIMITS = {"mip_rel_gap": 0.005, "node_limit": 100}  # not a time limit: plans must repeat


def solve(
    problem: Problem, budgets: Hardware, candidates: Sequence[Candidate], quick: bool = False
) -> list[tuple[Candidate, float]] | None:
    """One candidate a table, with its cache fraction, that minimize the slowest rank's step.

    None if nothing fits. With `quick`, anything that fits will do. A candidate's cache is a
    mixture of its option's sizes, which is exact where misses are convex in the size.
    """
    world, costs = budgets.ranks, budgets.costs
    room = budgets.hbm - problem.reserved
    if room <= 0:
        return None
    model = _Model()
    tables = model.rows(len(problem.tables), 1, 1)
    hbm = model.rows(world, -np.inf, 1 - MARGIN)
    host = model.rows(world // budgets.local, -np.inf, 1 - MARGIN)
    paths = model.rows(len(problem.paths) * world, -np.inf, 0).reshape(-1, world)
    model.put(paths.ravel(), model.columns([1.0], high=np.inf), -1)

    def timed(ranks: Index | list[int], *times: ArrayLike) -> Index:
        """Columns that take these times to issue, look up, transfer and exchange.

        The times broadcast to [columns, ranks].
        """
        parts = np.stack(np.broadcast_arrays(*times), -1)
        columns = model.columns(MEAN_WEIGHT * parts.sum((1, 2)) / world)[:, None]
        for path, weights in zip(paths, problem.paths, strict=True):
            model.put(path[ranks], columns, parts @ [*weights, 1])
        return columns

    fixed = len(candidates) == len(problem.tables)
    widths = _slot_bytes(candidates) if fixed else [np.array(c.slot_bytes) for c in candidates]
    # (rank, module, slot size or None for the module itself) -> table -> candidates' columns
    users: dict[tuple[int, Hashable, int | None], dict[int, list[int]]]
    users = defaultdict(lambda: defaultdict(list))
    picks, mixtures = model.columns(np.zeros(len(candidates)), whole=not fixed), []
    for candidate, pick, width in zip(candidates, picks, widths, strict=True):
        option, shards, ranks = candidate.option, candidate.option.shards, np.array(candidate.ranks)
        lookup = shards.lookup_ms + option.slots * costs.slot_ns / 1e6
        sizes = timed(ranks, 0, lookup, option.transfer_ms, shards.exchange_ms)
        mixtures.append(sizes[:, 0])
        model.put(hbm[ranks], sizes, option.hbm(width) / room)
        model.put(host[ranks // budgets.local], pick, shards.host / max(budgets.host, 1))
        model.put(tables[candidate.table], pick, 1)
        link = model.rows(1, 0, 0)
        model.put(link, sizes, 1)
        model.put(link, pick, -1)
        for rank in set(candidate.ranks):
            users[rank, shards.module, None][candidate.table].append(pick)
            if shards.on_host:
                users[rank, shards.module, candidate.slot_bytes * (not fixed)][
                    candidate.table
                ].append(pick)

    # A rank pays for each module and cache that any table uses, and a cache has one slot size.
    caches: dict[Hashable, Index] = defaultdict(lambda: model.rows(1, 0, 1))
    for (rank, module, size), by_table in users.items():
        overhead = costs.module_ms if size is None else costs.cache_ms
        used = timed([rank], [[overhead]], 0, 0, 0)
        if size is not None:
            model.put(caches[rank, module], used, 1)
        for columns in list(by_table.values())[: 1 if fixed else None]:
            row = model.rows(1, -np.inf, 0)
            model.put(row, columns, 1)
            model.put(row, used, -1)

    x = model.minimize(quick)
    if x is None:
        return None
    return [
        (candidate, float(x[sizes] @ candidate.option.fractions / x[sizes].sum()))
        for candidate, pick, sizes in zip(candidates, picks, mixtures, strict=True)
        if x[pick] > 0.5
    ]


def _slot_bytes(candidates: Sequence[Candidate]) -> list[Array]:
    """The bytes that each shard pays for a slot when exactly these candidates are chosen.

    A cache's widest row sets them. `uvm` shards share the cost of the staging that they get.
    """
    widest: dict[Hashable, int] = defaultdict(int)
    staged: dict[Hashable, Array] = defaultdict(lambda: np.zeros(2))  # rows, and slots expected
    for candidate in candidates:
        option, shards = candidate.option, candidate.option.shards
        for i, rank in enumerate(candidate.ranks if shards.on_host else ()):
            widest[rank, shards.module] = max(widest[rank, shards.module], shards.slot_bytes)
            if option.placement == "uvm":
                staged[rank, shards.module] += shards.rows[i], option.slots[0, i]

    def price(option: Option, rank: int) -> float:
        cache = rank, option.shards.module
        if option.placement != "uvm":
            return widest[cache]
        rows, expected = staged[cache]
        return widest[cache] * float(staging_slots(rows)) / max(expected, 1e-9)

    return [np.array([price(c.option, rank) for rank in c.ranks]) for c in candidates]


class _Model:
    """A sparse program, built a block of rows or columns at a time."""

    def __init__(self) -> None:
        self.limits: list[tuple[float, float]] = []
        self.variables: list[tuple[float, float, bool]] = []
        self.entries: list[Array] = []

    def rows(self, count: int, low: float, high: float) -> Index:
        self.limits += [(low, high)] * count
        return np.arange(len(self.limits) - count, len(self.limits))

    def columns(self, costs: Iterable[float], high: float = 1, whole: bool = False) -> Index:
        first = len(self.variables)
        self.variables += [(cost, high, whole) for cost in costs]
        return np.arange(first, len(self.variables))

    def put(self, rows: ArrayLike, columns: ArrayLike, values: ArrayLike) -> None:
        block = np.empty((3, *np.broadcast(rows, columns, values).shape))
        block[0], block[1], block[2] = rows, columns, values
        self.entries.append(block.reshape(3, -1))

    def minimize(self, quick: bool) -> Array | None:
        rows, columns, values = np.concatenate(self.entries, axis=1)
        costs, high, whole = np.array(self.variables).T
        where = rows.astype(np.int32), columns.astype(np.int32)
        matrix = coo_array((values, where), shape=(len(self.limits), len(costs)))
        return milp(
            costs * (not quick),
            integrality=whole,
            bounds=Bounds(0, high),
            constraints=LinearConstraint(matrix.tocsc(), *np.array(self.limits).T),
            options=dict(LIMITS),
        ).x
