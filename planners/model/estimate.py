"""What the model predicts for one answer to a problem, with each cache shared by its module."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from planners.model.cost import ModuleKey, Overhead, Shards
from planners.model.memory import cache_slots, staging_slots
from planners.model.misses import Residency
from planners.model.popularity import RATES, Array
from planners.model.problem import Problem
from planners.model.traffic import MissCurve
from planners.model.transfer import NS_PER_MS
from planners.plan import RankEstimate
from sharded_tbe.sizing import Placement


@dataclass(frozen=True)
class Choice:
    """Where one table goes."""

    shards: Shards
    ranks: tuple[int, ...]
    placement: Placement
    cache_fraction: float | None = None

    @property
    def own_slot_bytes(self) -> Array:
        """The slots that each shard adds to its cache, in bytes, if no wider table shares it."""
        return (self.cache_fraction or 0) * self.shards.rows * self.shards.slot_bytes


class Estimate(NamedTuple):
    """The prediction for a choice of every table."""

    ranks: list[RankEstimate]
    table_misses: list[float]  # Each table's distinct misses in a step of all ranks.

    @property
    def step_ms(self) -> float:
        return max(rank.step_ms for rank in self.ranks)


class _SharedCaches(NamedTuple):
    """One module's cache on every rank. Each array has one entry per rank."""

    slots: Array
    slot_bytes: Array
    residency: Residency  # Its arrays are [ranks, rates].
    no_slot_share: Array  # The share of the misses that find every slot in use.
    batches_per_sweep: Array


class ShardSums:
    """Adds up figures of the shards of several tables, by rank."""

    def __init__(self, holders: Iterable[Sequence[int]], ranks: int) -> None:
        """`holders` has the rank of each shard, table by table."""
        self._holders = np.fromiter(itertools.chain.from_iterable(holders), int)
        self._ranks = ranks

    def __call__(self, figures: Iterable[Array]) -> Array:
        """Each rank's sum of `figures`, which has an array for each table."""
        weights = np.concatenate([np.zeros(0), *figures])
        return np.bincount(self._holders, weights, self._ranks).astype(float)


def issue_ms_by_rank(placed: Iterable[tuple[Shards, Sequence[int]]], ranks: int) -> Array:
    """Each rank's time to queue the kernels of these shards, which come with their ranks."""
    payers: dict[Overhead, set[int]] = defaultdict(set)
    for shards, holders in placed:
        for overhead in shards.overheads:
            payers[overhead].update(holders)
    issue_ms = np.zeros(ranks)
    for overhead, paying in payers.items():
        issue_ms[list(paying)] += overhead.ms
    return issue_ms


def estimate(problem: Problem, choices: Sequence[Choice]) -> Estimate:
    """Each rank's memory and time, and each table's misses."""
    ranks, costs = problem.hardware.ranks, problem.hardware.costs
    by_rank = ShardSums((choice.ranks for choice in choices), ranks)
    weight_bytes = by_rank(choice.shards.weight_bytes for choice in choices)
    optimizer_bytes = by_rank(choice.shards.optimizer_bytes for choice in choices)
    cache_bytes = by_rank(choice.shards.index_bytes for choice in choices)
    keymap_bytes = by_rank(choice.shards.keymap_bytes for choice in choices)
    batch_bytes = by_rank(choice.shards.batch_bytes for choice in choices)
    host_bytes = by_rank(choice.shards.host_bytes for choice in choices)
    lookup_ms = by_rank(choice.shards.lookup_ms for choice in choices)
    exchange_ms = by_rank(choice.shards.exchange_ms for choice in choices)
    issue_ms = issue_ms_by_rank(((choice.shards, choice.ranks) for choice in choices), ranks)
    slots, misses, transfer_ms = np.zeros((3, ranks))
    table_misses = [0.0] * len(choices)

    modules: dict[ModuleKey, dict[int, Choice]] = defaultdict(dict)
    for table, choice in enumerate(choices):
        modules[choice.shards.module][table] = choice
    for members in modules.values():
        on_host = {table: choice for table, choice in members.items() if choice.shards.on_host}
        if not on_host:
            continue
        caches = _shared_caches(list(members.values()), ranks)
        slots += caches.slots
        cache_bytes += caches.slots * caches.slot_bytes
        # The overheads are those of full sweeps, for which a cache may have too few slots.
        most = next(iter(on_host.values())).shards.traffic.cache.most_batches_per_sweep
        more_sweeps = np.where(caches.slots > 0, 1 / caches.batches_per_sweep - 1 / most, 0)
        issue_ms += more_sweeps * costs.sweep_ms
        lookup_ms += caches.slots * costs.slot_ns / NS_PER_MS
        for table, choice in on_host.items():
            shards, traffic, holders = choice.shards, choice.shards.traffic, list(choice.ranks)
            residency = Residency(*(chances[holders] for chances in caches.residency))
            unsharded_misses = traffic.cache.misses(traffic.popularity, residency)
            shard_misses = shards.row_share * unsharded_misses
            no_slot = shard_misses * caches.no_slot_share[holders]
            shard_transfer_ms = shards.transfer_ms(
                MissCurve(shard_misses, no_slot, caches.batches_per_sweep[holders]),
                cached_share=residency.at_any_time @ traffic.popularity / shards.table.rows,
                rank_host_bytes=host_bytes[holders],
            )
            np.add.at(misses, holders, shard_misses)
            np.add.at(transfer_ms, holders, shard_transfer_ms)
            # Each block of columns misses the same rows.
            table_misses[table] = float(shard_misses.sum()) / shards.layout.column_blocks

    step_ms = exchange_ms + problem.overlapped_ms(issue_ms, lookup_ms, transfer_ms)
    estimates = [
        RankEstimate(
            weight_bytes=round(weight_bytes[rank]),
            optimizer_bytes=round(optimizer_bytes[rank]),
            cache_bytes=round(cache_bytes[rank]),
            batch_bytes=round(batch_bytes[rank]) + problem.fixed_batch_bytes,
            dense_bytes=int(problem.training.dense_bytes),
            host_bytes=round(host_bytes[rank]),
            cache_slots=round(slots[rank]),
            misses=float(misses[rank]),
            issue_ms=float(issue_ms[rank]),
            lookup_ms=float(lookup_ms[rank]),
            transfer_ms=float(transfer_ms[rank]),
            exchange_ms=float(exchange_ms[rank]),
            step_ms=float(step_ms[rank]),
            keymap_bytes=round(keymap_bytes[rank]),
        )
        for rank in range(ranks)
    ]
    return Estimate(estimates, table_misses)


def _shared_caches(members: Sequence[Choice], ranks: int) -> _SharedCaches:
    """The caches of the module that holds `members`."""
    by_rank = ShardSums((choice.ranks for choice in members), ranks)
    ids_per_example = by_rank(
        choice.shards.row_share * choice.shards.traffic.ids_per_example for choice in members
    )
    slots, slot_bytes, uvm_rows = np.zeros((3, ranks))
    popularity = np.zeros((ranks, len(RATES)))
    for choice in members:
        shards, holders = choice.shards, list(choice.ranks)
        if not shards.on_host:
            continue
        if choice.cache_fraction is None:
            np.add.at(uvm_rows, holders, shards.rows)
        else:
            np.add.at(slots, holders, cache_slots(choice.cache_fraction, shards.rows))
        np.maximum.at(slot_bytes, holders, shards.slot_bytes)
        np.add.at(popularity, holders, np.outer(shards.row_share, shards.traffic.popularity))
    slots += staging_slots(uvm_rows)

    model = members[0].shards.traffic.cache  # All tables have the same.
    residency = Residency(*np.zeros((2, ranks, len(RATES))))
    no_slot_share, batches_per_sweep = np.zeros(ranks), np.ones(ranks)
    previous = None
    for rank in np.flatnonzero(slots):
        # The shards of a table that is cut by row give many ranks in a row the same cache.
        cache = (slots[rank], ids_per_example[rank], popularity[rank].tobytes())
        if cache != previous:
            resident = model.residency(popularity[rank], ids_per_example[rank], slots[rank])
            misses = model.misses(popularity[rank], resident).item()
            no_slot = model.no_slot(popularity[rank], slots[rank]).item()
            batches = int(model.batches_per_sweep(popularity[rank], slots[rank]).item())
            previous = cache
        residency.at_any_time[rank], residency.when_needed[rank] = resident
        batches_per_sweep[rank] = batches
        no_slot_share[rank] = min(1, no_slot / max(misses, 1e-9))
    return _SharedCaches(slots, slot_bytes, residency, no_slot_share, batches_per_sweep)
