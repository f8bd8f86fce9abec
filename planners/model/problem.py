"""A planning problem, and what the cost model predicts for one answer to it."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from planners.hardware import Hardware
from planners.model.cost import Demand, Group, Shards, cache_slots, shards, staging_slots
from planners.model.layouts import layouts
from planners.model.misses import RATES, Array
from planners.model.profile import Profile
from planners.plan import RankEstimate
from planners.spec import Constraint, Placement, TableSpec, Training, check_names

MAX_TABLES = 20_000


@dataclass(frozen=True)
class Choice:
    """Where one table goes."""

    shards: Shards
    ranks: tuple[int, ...]
    placement: Placement
    cache_fraction: float | None = None


class Problem:
    """Tables with their traffic and pins, and the shards that each can become."""

    def __init__(
        self,
        tables: Sequence[TableSpec],
        hardware: Hardware,
        training: Training,
        profile: Profile | None = None,
        constraints: Mapping[str, Constraint] | None = None,
    ) -> None:
        if not 1 <= len(tables) <= MAX_TABLES:
            raise ValueError(f"a plan takes 1 to {MAX_TABLES:,} tables, not {len(tables):,}")
        names = Counter(table.name for table in tables)
        if len(names) < len(tables):
            raise ValueError(f"two tables are named {names.most_common(1)[0][0]!r}")
        self.constraints = dict(constraints or {})
        check_names("a constraint", self.constraints, names)
        sampled = profile.tables if profile else {}
        check_names("the profile", sampled, names)
        for table in tables:
            if table.name in sampled and sampled[table.name].rows != table.rows:
                raise ValueError(
                    f"table {table.name!r} has {table.rows:,} rows, but had "
                    f"{sampled[table.name].rows:,} in the profile: profile the data again"
                )
        self.tables, self.hardware, self.training = list(tables), hardware, training
        self.profile = profile
        self.pins = [self.constraints.get(name, Constraint()) for name in names]
        self.demands = [Demand(t, sampled.get(t.name), training, hardware.ranks) for t in tables]
        by_group = itertools.groupby(sorted(tables, key=lambda t: t.group), lambda t: t.group)
        groups = {name: Group(list(members)) for name, members in by_group}
        self.menu = [
            [
                shards(demand, layout, on_host, hardware, groups[demand.table.group])
                for layout in layouts(demand.table, pin, hardware)
                for on_host in sorted({p != "hbm" for p in pin.placements})
                if not (on_host and layout.replicated)
            ]
            for demand, pin in zip(self.demands, self.pins, strict=True)
        ]
        # Issuing, lookups and transfers run side by side, but only prefetch parts the last two.
        # A step is the longest of these paths, each with what it does not hide of the others.
        paths = np.eye(3) if training.prefetch else np.array([[1, 0, 0], [0, 1, 1]])
        self.paths = 1 - hardware.costs.overlap * (1 - paths)
        # Each rank also sends its own ids, and gets its examples' vectors and their gradients.
        example = sum(
            8 * d.ids * (training.prefetch + 1)
            + 2 * 4 * d.table.dim * (d.table.features if d.table.pooled else d.ids)
            for d in self.demands
        )
        self.received = round(example * training.batch_size) if hardware.ranks > 1 else 0
        self.reserved = self.received + training.dense_bytes

    def estimate(self, choices: Sequence[Choice]) -> tuple[list[RankEstimate], list[float]]:
        """Each rank's memory and time, and each table's misses a step."""
        world, costs = self.hardware.ranks, self.hardware.costs
        totals = np.zeros((7, world))
        modules = defaultdict(list)
        for i, choice in enumerate(choices):
            s = choice.shards
            parts = [s.weights, s.state, s.index, s.batches, s.host, s.lookup_ms, s.exchange_ms]
            np.add.at(totals.T, list(choice.ranks), np.transpose(parts))
            modules[s.module].append(i)
        weights, state, cache, batches, host, lookup, exchange = totals
        slots, misses, issue, transfer = np.zeros((4, world))
        table_misses = [0.0] * len(choices)
        for members in modules.values():
            issue[list({rank for i in members for rank in choices[i].ranks})] += costs.module_ms
            hosted = {i: choices[i] for i in members if choices[i].shards.on_host}
            if not hosted:
                continue
            size, held, slot_bytes, residency, unslotted = self._caches(
                [choices[i] for i in members]
            )
            slots += size
            cache += size * slot_bytes
            issue += (size > 0) * costs.cache_ms
            lookup += size * costs.slot_ns / 1e6
            for i, choice in hosted.items():
                s, ranks = choice.shards, list(choice.ranks)
                missed = s.share * s.demand.cache.misses(s.demand.popularity, residency[ranks])
                np.add.at(misses, ranks, missed)
                moving = s.transfer_ms(missed, missed * unslotted[ranks], held[ranks], host[ranks])
                np.add.at(transfer, ranks, moving)
                table_misses[i] = float(missed.sum()) / s.layout.columns
        step = exchange + (self.paths @ [issue, lookup, transfer]).max(0)
        dense = np.full(world, self.training.dense_bytes)
        sizes = np.array([weights, state, cache, batches + self.received, dense, host, slots])
        rest = np.array([misses, issue, lookup, transfer, exchange, step])
        rows = zip(sizes.T.tolist(), rest.T.tolist(), strict=True)
        return [RankEstimate(*[*map(round, a), *b]) for a, b in rows], table_misses

    def _caches(self, choices: list[Choice]) -> tuple[Array, ...]:
        """One module's cache on each rank: slots, the share of the rows that they hold, their
        size, residency, and the share of misses with no slot."""
        world, model = self.hardware.ranks, choices[0].shards.demand.cache
        slots, rows, staged, slot_bytes, ids, unslotted = np.zeros((6, world))
        popularity, residency = np.zeros((2, world, len(RATES)))
        for choice in choices:
            s, ranks = choice.shards, list(choice.ranks)
            np.add.at(ids, ranks, s.share * s.demand.ids)
            if not s.on_host:
                continue
            np.add.at(rows, ranks, s.rows)
            if choice.cache_fraction is None:
                np.add.at(staged, ranks, s.rows)
            else:
                np.add.at(slots, ranks, cache_slots(choice.cache_fraction, s.rows))
            np.maximum.at(slot_bytes, ranks, s.slot_bytes)
            np.add.at(popularity, ranks, np.outer(s.share, s.demand.popularity))
        slots += staging_slots(staged)
        for rank in np.flatnonzero(slots):
            residency[rank] = model.residency(popularity[rank], ids[rank], slots[rank])[0]
            misses = max(float(model.misses(popularity[rank], residency[rank])), 1e-9)
            unslotted[rank] = min(1, model.no_slot(popularity[rank], slots[rank])[0] / misses)
        return slots, slots / np.maximum(rows, 1), slot_bytes, residency, unslotted
