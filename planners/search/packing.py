"""Laying out more tables than the integer program can take: price memory, then pack."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from planners.hardware import Hardware
from planners.model.layouts import Layout
from planners.model.misses import Array
from planners.model.problem import Problem
from planners.search.options import Candidate, Option
from planners.search.program import MARGIN

NEVER = 1e9  # milliseconds


class _Point(NamedTuple):
    """An option at one cache size, with each shard's time and HBM."""

    option: Option
    ms: Array
    hbm: Array
    least_hbm: Array  # at the option's smallest size


class Packer:
    """Packs tables greedily, largest first, with memory at the price that clears its budget."""

    def __init__(
        self, problem: Problem, options: Sequence[Sequence[Option]], slot_bytes: dict[object, int]
    ) -> None:
        self.problem = problem
        self.points: list[list[_Point]] = []
        figures = []
        for table in options:
            points, columns = [], []
            for option in table:
                shards = option.shards
                scan = option.slots * problem.hardware.costs.slot_ns / 1e6
                ms = shards.lookup_ms + shards.exchange_ms + option.transfer_ms + scan
                hbm = option.hbm(slot_bytes.get(shards.module, 0))
                points += [_Point(option, t, h, hbm[0]) for t, h in zip(ms, hbm, strict=True)]
                host = np.full(len(ms), shards.host.sum())
                columns.append([ms.sum(1), hbm.sum(1), host, ms[:, 0], hbm[:, 0]])
            self.points.append(points)
            figures.append(np.hstack(columns))
        width = max(map(len, self.points))
        padded = [f[:, np.minimum(np.arange(width), f.shape[1] - 1)] for f in figures]
        # [tables, points]: totals over the shards, then the largest shard's.
        self.ms, self.hbm, self.host, self.shard_ms, self.shard_hbm = np.stack(padded, 1)

    def pack(self, budgets: Hardware, fill: float, grain: float) -> list[Candidate] | None:
        """A candidate for each table, or None if one finds no room.

        It aims to use `fill` of all HBM, in shards of at most `grain` of a rank's time and memory.
        """
        room = (budgets.hbm - self.problem.reserved) * (1 - 2 * MARGIN)
        if room <= 0:
            return None
        world = budgets.ranks
        limits = fill * room * world, 0.97 * budgets.host * world / budgets.local
        # What a shard takes beyond its grain, or its even share, counts against every rank.
        excess = np.maximum(self.shard_hbm - np.maximum(grain * room, self.hbm / world + 1), 0)
        base = self.ms + NEVER * (self.shard_hbm > room)
        hbm = self.hbm + world * excess
        target = self._at(self.ms, self._priced(base, hbm, *limits)[0]).sum() / world + 1e-9
        base += world * np.maximum(self.shard_ms - np.maximum(grain * target, self.ms / world), 0)
        priced, price = self._priced(base, hbm, *limits)
        target = self._at(self.ms, priced).sum() / world + 1e-9

        ranks = _Ranks(budgets, room, target, scarce=price > 0)
        sizes = self._at(self.shard_ms, priced) / target + self._at(self.shard_hbm, priced) / room
        placed = {}
        for table in np.argsort(-sizes, kind="stable").tolist():
            points, pinned = self.points[table], self.problem.pins[table].ranks
            while not (best := ranks.best(points, priced[table, : len(points)], pinned)):
                if not ranks.squeeze():
                    return None
            ranks.add(*best)
            placed[table] = Candidate(table, best[0].option, tuple(best[1]))
        return [placed[table] for table in sorted(placed)]

    def _at(self, figure: Array, priced: Array) -> Array:
        """Each table's `figure` at its cheapest point."""
        return figure[np.arange(len(priced)), priced.argmin(1)]

    def _priced(
        self, ms: Array, hbm: Array, hbm_limit: float, host_limit: float
    ) -> tuple[Array, float]:
        """Time plus memory at the least prices that keep both limits, and the price of HBM."""

        def at(host_price: float) -> tuple[Array, float]:
            base = ms + host_price * self.host
            price = _least(lambda p: self._at(self.hbm, base + p * hbm).sum() <= hbm_limit)
            return base + price * hbm, price

        return at(_least(lambda p: self._at(self.host, at(p)[0]).sum() <= host_limit))


class _Ranks:
    """The time and memory that each rank has been given so far."""

    def __init__(self, budgets: Hardware, room: float, target: float, scarce: bool) -> None:
        self.budgets, self.ceiling = budgets, target
        self.busy, self.free = np.zeros(budgets.ranks), np.full(budgets.ranks, room)
        self.free_host = np.full(budgets.ranks // budgets.local, budgets.host * (1 - 2 * MARGIN))
        self.cached = np.zeros(budgets.ranks)  # bytes of slots beyond the least that will do
        self.ms_a_byte = scarce * target / room
        self.modules: set[object] = set()

    def best(
        self, points: list[_Point], priced: Array, pinned: tuple[int, ...] | None
    ) -> tuple[_Point, list[int]] | None:
        """The cheapest of one table's points that fits, counting the harm to other ranks."""
        best, best_score, tried = None, np.inf, set()
        for index in np.argsort(priced, kind="stable").tolist():
            point, score = points[index], priced[index]
            if score >= best_score:
                break
            if point.option not in tried and (site := self._site(point, pinned)):
                tried.add(point.option)
                score += self._harm(point, site)
                if score < best_score:
                    best, best_score = (point, site), score
        return best

    def squeeze(self) -> bool:
        """Take back some of the memory that caches were given, if they have any."""
        taken = np.where(self.cached > 0.01 * self.budgets.hbm, self.cached / 4, self.cached)
        self.cached -= taken
        self.free += taken
        return bool(taken.any())

    def _site(self, point: _Point, pinned: tuple[int, ...] | None) -> list[int] | None:
        """The least loaded ranks that have room for `point`."""
        shards, local = point.option.shards, self.budgets.local
        fits = (self.free >= point.hbm[0]) & np.repeat(self.free_host >= shards.host[0], local)
        if not fits.any():
            return None
        late = np.maximum(self.busy + point.ms[0] - self.ceiling, 0)
        load = np.where(fits, self.busy + 10 * late - self.ms_a_byte * self.free, np.inf)
        site = list(pinned or _least_loaded(shards.layout, load, self.budgets))
        hbm = np.bincount(site, point.hbm, len(self.free))
        host = np.bincount(np.array(site) // local, shards.host, len(self.free_host))
        return site if (hbm <= self.free).all() and (host <= self.free_host).all() else None

    def _harm(self, point: _Point, site: list[int]) -> float:
        """The delay to all ranks, and the cost of a module that is new to the plan."""
        late = max(0, (self.busy[site] + point.ms).max() - self.ceiling)
        new = point.option.shards.module not in self.modules
        return len(self.busy) * late + new * len(site) * self.budgets.costs.module_ms

    def add(self, point: _Point, site: list[int]) -> None:
        shards = point.option.shards
        np.add.at(self.busy, site, point.ms)
        np.subtract.at(self.free, site, point.hbm)
        np.add.at(self.cached, site, point.hbm - point.least_hbm)
        np.subtract.at(self.free_host, np.array(site) // self.budgets.local, shards.host)
        self.ceiling = max(self.ceiling, self.busy.max())
        self.modules.add(shards.module)


def _least(enough: Callable[[float], bool]) -> float:
    """The least price, in milliseconds a byte, that is enough."""
    if enough(0):
        return 0
    low, high = -15.0, -1.0
    for _ in range(12):
        middle = (low + high) / 2
        low, high = (low, middle) if enough(10**middle) else (middle, high)
    return 10**high


def _least_loaded(layout: Layout, load: Array, hardware: Hardware) -> tuple[int, ...]:
    pools = load.reshape(-1, layout.span).max(1).reshape(-1, layout.pool(hardware))
    lightest = np.argsort(pools, axis=1, kind="stable")[:, : layout.columns]
    pool = int(pools[np.arange(len(pools)), lightest[:, -1]].argmin())
    return layout.ranks(tuple(sorted((pool * pools.shape[1] + lightest[pool]).tolist())))
