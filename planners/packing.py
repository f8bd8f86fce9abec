"""Laying out more tables than the integer program can take: price memory, then pack."""

from collections.abc import Callable, Sequence

import numpy as np

from planners.hardware import Hardware
from planners.layouts import Layout
from planners.misses import Array
from planners.options import Candidate, Option
from planners.problem import Problem
from planners.program import MARGIN


class Packer:
    """Packs tables greedily, largest first, with memory at the price that clears its budget."""

    def __init__(
        self, problem: Problem, options: Sequence[Sequence[Option]], slot_bytes: dict[object, int]
    ) -> None:
        self.problem = problem
        # For each table: its options at each cache size, with each shard's time and HBM.
        self.points: list[list[tuple[Option, Array, Array]]] = []
        sums = []
        for choices in options:
            points, totals = [], []
            for option in choices:
                shards = option.shards
                time = shards.lookup_ms + shards.exchange_ms + option.transfer_ms
                hbm = option.hbm(slot_bytes.get(shards.module, 0))
                points += [(option, t, h) for t, h in zip(time, hbm, strict=True)]
                host = np.full(len(time), shards.host.sum())
                totals.append(np.array([time.sum(1), hbm.sum(1), host]))
            self.points.append(points)
            sums.append(np.hstack(totals))
        width = max(map(len, self.points))
        self.sums = np.stack(
            [np.pad(s, ((0, 0), (0, width - s.shape[1])), "edge") for s in sums], 1
        )

    def pack(self, budgets: Hardware, fill: float) -> list[Candidate] | None:
        """A candidate for each table, aiming to use `fill` of all HBM; None if one finds no room."""
        world, local = budgets.ranks, budgets.local
        room = (budgets.hbm - self.problem.reserved) * (1 - 2 * MARGIN)
        if room <= 0:
            return None
        priced = self._priced(fill * room * world, budgets.host * world / local * 0.97)
        time, hbm, _ = self._cheapest(priced)
        target = max(time.sum() / world, 1e-9)
        busy, free = np.zeros(world), np.full(world, room)
        free_host = np.full(world // local, budgets.host * (1 - 2 * MARGIN))
        opened: dict[object, Array] = {}
        placed = {}
        for table in np.argsort(-np.maximum(time / target, hbm / room), kind="stable").tolist():
            points, pinned = self.points[table], self.problem.pins[table].ranks
            best, best_score, tried = None, np.inf, set()
            load, ceiling = busy / target - free / room, max(target, busy.max())
            for point in np.argsort(priced[table, : len(points)], kind="stable").tolist():
                if priced[table, point] >= best_score:
                    break
                option, ms, size = points[point]
                shards = option.shards
                if option in tried or size[0] > free.max():
                    continue
                fits = (free >= size[0]) & np.repeat(free_host >= shards.host[0], local)
                ranks = list(
                    pinned or _least_loaded(shards.layout, np.where(fits, load, np.inf), budgets)
                )
                hosts = np.array(ranks) // local
                if (np.bincount(ranks, size, world) > free).any() or (
                    np.bincount(hosts, shards.host, len(free_host)) > free_host
                ).any():
                    continue
                tried.add(option)
                new = 1 - opened.get(shards.module, np.zeros(world))[ranks]
                late = max(0, (busy[ranks] + ms).max() - ceiling)
                score = (
                    priced[table, point]
                    + world * late
                    + new.mean()
                    * budgets.costs.module_ms
                    * (shards.layout.sharding != "table_wise")
                )
                if score < best_score:
                    best, best_score = (option, ms, size, ranks, hosts), score
            if best is None:
                return None
            option, ms, size, ranks, hosts = best
            np.add.at(busy, ranks, ms)
            np.subtract.at(free, ranks, size)
            np.subtract.at(free_host, hosts, option.shards.host)
            opened.setdefault(option.shards.module, np.zeros(world))[ranks] = 1
            placed[table] = Candidate(table, option, tuple(ranks))
        return [placed[table] for table in sorted(placed)]

    def _cheapest(self, priced: Array) -> Array:
        return self.sums[:, np.arange(len(priced)), priced.argmin(1)]

    def _priced(self, hbm_budget: float, host_budget: float) -> Array:
        """[tables, points]: time plus memory, at the least prices that keep both budgets."""
        time, hbm, host = self.sums

        def at(host_price: float) -> Array:
            base = time + host_price * host
            price = _least(lambda p: self._cheapest(base + p * hbm)[1].sum() <= hbm_budget)
            return base + price * hbm

        return at(_least(lambda p: self._cheapest(at(p))[2].sum() <= host_budget))


def _least(enough: Callable[[float], bool]) -> float:
    """The least price, in milliseconds a byte, that is enough."""
    if enough(0):
        return 0
    low, high = -18.0, 0.0
    for _ in range(14):
        middle = (low + high) / 2
        low, high = (low, middle) if enough(10**middle) else (middle, high)
    return 10**high


def _least_loaded(layout: Layout, load: Array, hardware: Hardware) -> tuple[int, ...]:
    pools = load.reshape(-1, layout.span).max(1).reshape(-1, layout.pool(hardware))
    lightest = np.argsort(pools, axis=1, kind="stable")[:, : layout.columns]
    pool = int(np.take_along_axis(pools, lightest[:, -1:], 1).argmin())
    return layout.ranks(tuple(sorted((pool * pools.shape[1] + lightest[pool]).tolist())))
