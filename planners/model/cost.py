"""The memory and time of one table's shards. Arrays have one entry a shard; times are in ms."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from planners.hardware import Costs, Hardware
from planners.model.layouts import Layout
from planners.model.misses import Array, CacheModel, distinct, spread, zipf
from planners.model.profile import TableProfile
from planners.spec import TableSpec, Training

# What TableBatchedEmbedding allocates, in bytes. Tests hold these to the module itself.
INDEX_BYTES = 4  # for each row of a host table, and each PAGE_BYTES of its widest buffer
PAGE_BYTES = 2**16
SLOT_BYTES = 8  # for each slot, beside its row and key; one of them only while victims are ranked
STAGING_SHARE, MAX_STAGING, MAX_SLOTS = 32, 2**20, 2**30
# For each id, beside some copies of its key: in flight, as given, sorted and listed for moving;
# and for a moment, while it is sorted.
ID_BYTES, ID_KEYS = 8 + 16 + 12, 4
SORT_BYTES, SORT_KEYS = 28, 2
GRAPH_BYTES = 32  # for each id on CUDA, where graphs keep the memory of matching misses with slots
IDS_PER_PARTIAL_SUM = 64
# Resident rows for each page of host memory from which LFU finds some, and then all, of its
# victims in the pages of its misses.
VICTIMS_TO_CHOOSE_FROM = 2, 9

FRACTIONS: Array = np.concatenate([2.0 ** np.arange(-18, -8, 2), 2.0 ** np.arange(-8, 0.1, 0.5)])


def cache_slots(fraction: float, rows: Array) -> Array:
    return np.ceil(np.round(fraction * rows, 6))


def staging_slots(rows: Array) -> Array:
    return np.minimum(np.ceil(rows / STAGING_SHARE), MAX_STAGING)


class Group:
    """The most that tables which may share a module can cost each other."""

    def __init__(self, tables: Sequence[TableSpec]) -> None:
        self.widest = max(table.dim for table in tables)
        self.key_bytes = 4 if sum(table.rows for table in tables) < 2**31 - 1 else 8


class Demand:
    """A table's traffic in one step of all ranks."""

    def __init__(
        self, table: TableSpec, profile: TableProfile | None, training: Training, ranks: int
    ) -> None:
        self.table, self.training = table, training
        self.batch = training.batch_size * ranks
        seen = training.examples or math.inf
        self.cache = CacheModel(self.batch, training.prefetch + 1, training.cache_policy, seen)
        if table.ids_per_bag is not None:
            self.ids = table.ids_per_bag * table.features
        else:
            self.ids = profile.ids_per_example if profile else table.features
        if profile and table.skew is None:
            self.source = "sample"
            self.popularity = profile.on_grid(self.ids)
        else:
            self.source = "assumed uniform" if table.skew is None else f"Zipf {table.skew:g}"
            shares, rows = zipf(table.rows, table.skew or 0)
            self.popularity = spread(shares * self.ids, rows)
        self.distinct = distinct(self.popularity, self.batch)

    def curve(self, fractions: Array) -> tuple[Array, Array]:
        """Misses, and rows with no slot, of the table alone behind caches of these sizes."""
        slots = fractions * self.table.rows
        residency = self.cache.residency(self.popularity, self.ids, slots)
        misses = self.cache.misses(self.popularity, residency)
        return misses, np.minimum(self.cache.no_slot(self.popularity, slots), misses)

    @cached_property
    def usual_curve(self) -> tuple[Array, Array]:
        return self.curve(FRACTIONS)


@dataclass(frozen=True, eq=False)
class Shards:
    """A table in one layout, in device or host memory, without its cache's slots."""

    demand: Demand
    layout: Layout
    on_host: bool
    rows: Array
    weights: Array  # bytes on the device, like the next three
    state: Array
    index: Array
    batches: Array
    host: Array
    lookup_ms: Array
    exchange_ms: Array
    slot_bytes: int
    row_bytes: int
    costs: Costs

    @cached_property
    def hbm(self) -> Array:
        return self.weights + self.state + self.index + self.batches

    @property
    def share(self) -> Array:
        return self.rows / self.demand.table.rows

    @property
    def module(self) -> tuple[object, ...]:
        """Equal for tables that share a module on a rank."""
        table = self.demand.table
        return table.group, table.weight_bytes, table.pooled, self.layout.sharding

    def transfer_ms(
        self, misses: Array, no_slot: Array, held: Array, footprint: Array | float
    ) -> Array:
        """Moving each shard's missed rows, behind caches that hold the share `held` of their
        rows, on ranks that have `footprint` bytes of host tables.

        One sweep in order of address reads the misses and writes the victims, and translates each
        page that it touches once, while other rows' bytes are on their way.
        """
        table, costs = self.demand.table, self.costs
        trained = not table.frozen
        planes = 1 + table.element_states * trained
        pages = np.maximum(self.host / (1e3 * costs.host_page_kb), 1)
        beyond_reach = 1 - 1 / np.maximum(footprint / (1e9 * costs.host_reach_gb), 1)
        choice = held * self.rows * planes / pages * (self.demand.cache.policy == "lfu")
        elsewhere = trained * np.interp(choice, VICTIMS_TO_CHOOSE_FROM, (1, 0))

        def sweep(rows: Array, places: Array) -> Array:
            touched = pages * -np.expm1(-places * planes / pages)
            translating = touched * beyond_reach * costs.host_page_ns
            return np.cbrt((rows * self.row_bytes / costs.host_gb_s) ** 3 + translating**3) / 1e6

        moving = sweep((1 + trained) * misses, (1 + elsewhere) * misses)
        return moving + 2 * sweep(no_slot, no_slot)


def shards(
    demand: Demand, layout: Layout, on_host: bool, hardware: Hardware, group: Group
) -> Shards:
    """Price a table's shards."""
    table, training, costs = demand.table, demand.training, hardware.costs
    rows, dim = layout.rows(table.rows), table.dim // layout.columns
    trained = not table.frozen
    state_bytes = 4 * dim * table.element_states * trained
    row_bytes = dim * table.weight_bytes + state_bytes
    examples = training.batch_size if layout.replicated else demand.batch
    share = rows / table.rows
    ids = demand.ids * examples * share
    used = share * (distinct(demand.popularity, examples) if layout.replicated else demand.distinct)
    bags = table.features * examples
    output = 4.0 * dim * (np.full_like(rows, bags) if table.pooled else ids)
    exchanged = hardware.ranks > 1 and not layout.replicated

    key = group.key_bytes
    batches = (training.prefetch + 1) * (ids * (ID_BYTES + ID_KEYS * key) + 8 * bags) + 2 * output
    partial_sum = 4 * 2 ** math.ceil(math.log2(group.widest)) / IDS_PER_PARTIAL_SUM
    batches += ids * (SORT_BYTES + SORT_KEYS * key + partial_sum)
    batches += ids * GRAPH_BYTES * (hardware.device == "cuda")
    if training.accumulate > 1 and trained:  # the window's sums, twice over while they merge
        held = distinct(demand.popularity, examples * training.accumulate)
        batches += (2 * held * share + used) * (4 * group.widest + SORT_BYTES)
    state = rows * (4 * table.row_states * trained + (not on_host) * state_bytes)

    lookup = ids * (costs.id_ns + on_host * costs.cached_id_ns)
    lookup += ids * dim * (table.weight_bytes + 4 * trained) / costs.gather_gb_s
    lookup += (1 + trained) * (used * row_bytes + output) / costs.hbm_gb_s

    world, local = hardware.ranks, hardware.local
    near, far = (local - 1) / costs.intra_host_gb_s, (world - local) / costs.inter_host_gb_s
    if layout.replicated:  # a dense gradient, all-reduced and applied to every row
        gradient = rows * dim * table.weight_bytes
        state = state + gradient
        lookup += 3 * rows * row_bytes / costs.hbm_gb_s
        exchange = 2 * gradient * (near + far / local) / world
    elif layout.sharding in ("table_row_wise", "grid_shard"):  # summed within the host first
        vectors = near / local + far / local / world
        exchange = (8 * ids + 4 * bags) * (near + far) / world + 2 * output * vectors
    else:
        exchange = (8 * ids + 4 * bags + 2 * output) * (near + far) / world

    pages = dim * (4 if table.element_states else table.weight_bytes) / PAGE_BYTES
    return Shards(
        demand,
        layout,
        on_host,
        rows,
        weights=rows * dim * table.weight_bytes * (not on_host),
        state=state,
        index=(rows + np.floor(rows * pages) + 1) * INDEX_BYTES * on_host,
        batches=np.ceil(batches + exchanged * (output + 8 * ids)),
        host=rows * row_bytes * on_host,
        lookup_ms=lookup / 1e6,
        exchange_ms=exchange / 1e6,
        slot_bytes=dim * (table.weight_bytes + 4 * table.element_states) + key + SLOT_BYTES,
        row_bytes=row_bytes,
        costs=costs,
    )
