"""The memory and time of one table's shards. Arrays have one entry per shard."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from planners.hardware import Hardware
from planners.model import memory
from planners.model.layouts import ShardLayout
from planners.model.memory import ID_BYTES, LENGTH_BYTES, OUTPUT_BYTES, ModuleWidths
from planners.model.popularity import Array, distinct_rows
from planners.model.traffic import Traffic
from planners.spec import ON_WHOLE_HOSTS, Sharding, TableSpec
from sharded_tbe.sizing import STATE_BYTES

# Bytes divided by GB/s are nanoseconds.
NS_PER_MS = 1e6
# LFU prefers victims in the pages of host memory that its misses touch anyway. It finds none there
# with the first number of resident rows per page, and all that it needs with the second.
_RESIDENT_ROWS_PER_PAGE = (2, 9)


class ModuleKey(NamedTuple):
    """What tables have in common if they share a module, and so a cache, on a rank."""

    group: str
    weight_bytes: int
    pooled: bool
    sharding: Sharding


@dataclass(frozen=True, eq=False)
class Shards:
    """A table in one layout, in device or host memory, and all that it costs but cache slots.

    The first shard is never smaller than any other. Sizes are of device memory unless their name
    says otherwise.
    """

    traffic: Traffic
    layout: ShardLayout
    on_host: bool
    hardware: Hardware
    widths: ModuleWidths

    @property
    def table(self) -> TableSpec:
        return self.traffic.table

    @cached_property
    def module(self) -> ModuleKey:
        table = self.table
        return ModuleKey(table.group, table.weight_bytes, table.pooled, self.layout.sharding)

    # The shape of the shards.

    @cached_property
    def rows(self) -> Array:
        return self.layout.shard_rows(self.table.rows)

    @property
    def dim(self) -> int:
        return self.table.dim // self.layout.column_blocks

    @property
    def row_share(self) -> Array:
        """Each shard's share of the table's rows, and so of its ids."""
        return self.rows / self.table.rows

    @property
    def row_bytes(self) -> int:
        """One row of a shard, with the optimizer state that moves with it."""
        return self.dim * self.table.weight_bytes + self._element_state_bytes

    @property
    def _element_state_bytes(self) -> int:
        return 0 if self.table.frozen else STATE_BYTES * self.dim * self.table.element_states

    # The work of one step.

    @property
    def _examples(self) -> int:
        """A replica sees only its own rank's examples. Any other shard sees those of all ranks."""
        if self.layout.replicated:
            return self.traffic.training.batch_size
        return self.traffic.global_batch_size

    @property
    def _bags(self) -> int:
        return self.table.features * self._examples

    @cached_property
    def _ids(self) -> Array:
        return self.traffic.ids_per_example * self._examples * self.row_share

    @cached_property
    def _distinct_rows(self) -> Array:
        if self.layout.replicated:
            return self.row_share * distinct_rows(self.traffic.popularity, self._examples)
        return self.row_share * self.traffic.distinct_rows

    @cached_property
    def _output_bytes(self) -> Array:
        """The size of the output, which is also that of its gradient."""
        vectors = np.full_like(self.rows, self._bags) if self.table.pooled else self._ids
        return OUTPUT_BYTES * self.dim * vectors

    @property
    def _passes(self) -> int:
        """Rows and outputs are read or written in the forward pass, and again if they train."""
        return 1 if self.table.frozen else 2

    # Memory.

    @cached_property
    def hbm_bytes(self) -> Array:
        return self.weight_bytes + self.optimizer_bytes + self.index_bytes + self.batch_bytes

    @cached_property
    def host_bytes(self) -> Array:
        return self.rows * (self.row_bytes if self.on_host else 0)

    @cached_property
    def weight_bytes(self) -> Array:
        return self.rows * (0 if self.on_host else self.dim * self.table.weight_bytes)

    @cached_property
    def optimizer_bytes(self) -> Array:
        """Per-row state is on the device in every placement. A replica has a dense gradient too."""
        per_row = 0 if self.table.frozen else STATE_BYTES * self.table.row_states
        if not self.on_host:
            per_row += self._element_state_bytes
        if self.layout.replicated:
            per_row += self.dim * self.table.weight_bytes
        return self.rows * per_row

    @cached_property
    def index_bytes(self) -> Array:
        if not self.on_host:
            return np.zeros_like(self.rows)
        return memory.index_bytes(self.table, self.rows, self.dim)

    @cached_property
    def slot_bytes(self) -> int:
        """The size of a slot in a cache that has no wider rows than these."""
        return memory.slot_bytes(self.table, self.dim, self.widths)

    @cached_property
    def batch_bytes(self) -> Array:
        """The batches in flight, the output with its gradient, and the step's scratch memory."""
        training, widths = self.traffic.training, self.widths
        in_flight = (training.prefetch + 1) * memory.in_flight_bytes(self._ids, self._bags, widths)
        total = in_flight + 2 * self._output_bytes
        total += memory.scratch_bytes(self._ids, widths, cuda=self.hardware.device == "cuda")
        if training.accumulate > 1 and not self.table.frozen:
            window = distinct_rows(self.traffic.popularity, self._examples * training.accumulate)
            total += memory.accumulation_bytes(window * self.row_share, self._distinct_rows, widths)
        if self.hardware.ranks > 1 and not self.layout.replicated:
            # The all-to-alls have buffers of their own.
            total += self._output_bytes + ID_BYTES * self._ids
        return np.ceil(total)

    # Time.

    @cached_property
    def lookup_ms(self) -> Array:
        """The forward and backward passes, with every row on the device."""
        costs = self.hardware.costs
        ns = self._ids * (costs.id_ns + (costs.cached_id_ns if self.on_host else 0))
        # Each id reads its row in the forward pass, and its bag's gradient in the backward pass.
        gathered = self.table.weight_bytes + (0 if self.table.frozen else OUTPUT_BYTES)
        ns += self._ids * self.dim * gathered / costs.gather_gb_s
        streamed = self._distinct_rows * self.row_bytes + self._output_bytes
        ns += self._passes * streamed / costs.hbm_gb_s
        if self.layout.replicated:
            # A dense update reads the gradient, and reads and writes every row.
            ns += 3 * self.rows * self.row_bytes / costs.hbm_gb_s
        return ns / NS_PER_MS

    @cached_property
    def exchange_ms(self) -> Array:
        """The collectives that carry the shards' ids, outputs and gradients."""
        ranks, local, costs = self.hardware.ranks, self.hardware.local, self.hardware.costs
        # These are the nanoseconds to send a byte to each other rank of this host, and of others.
        near = (local - 1) / costs.intra_host_gb_s
        far = (ranks - local) / costs.inter_host_gb_s
        inputs = ID_BYTES * self._ids + LENGTH_BYTES * self._bags
        vectors = 2 * self._output_bytes
        if self.layout.replicated:
            # An all-reduce sends the dense gradient twice: to sum it, and to hand the sum out.
            gradient = self.rows * self.dim * self.table.weight_bytes
            ns = 2 * gradient * (near + far / local) / ranks
        elif self.layout.sharding in ON_WHOLE_HOSTS:
            # The host's ranks add up their partial outputs before any leaves the host.
            ns = inputs * (near + far) / ranks + vectors * (near / local + far / local / ranks)
        else:
            ns = (inputs + vectors) * (near + far) / ranks
        return ns / NS_PER_MS

    def transfer_ms(
        self, misses: Array, no_slot: Array, cached_share: Array, rank_host_bytes: Array | float
    ) -> Array:
        """The time to move each shard's missed rows and their victims.

        One sweep in order of address reads the misses and writes the victims, and translates each
        page that it touches once, while other rows' bytes are on their way. `cached_share` is the
        share of its rows that the cache holds, and `rank_host_bytes` all of the rank's host tables.
        """
        table, costs = self.table, self.hardware.costs
        # The weights and each per-weight state are separate buffers in host memory.
        buffers = 1 if table.frozen else 1 + table.element_states
        pages = np.maximum(self.host_bytes / (1e3 * costs.host_page_kb), 1)
        untranslated_share = 1 - 1 / np.maximum(rank_host_bytes / (1e9 * costs.host_reach_gb), 1)

        def sweep_ms(rows_moved: Array, addresses: Array) -> Array:
            pages_touched = pages * -np.expm1(-addresses * buffers / pages)
            translating = pages_touched * untranslated_share * costs.host_page_ns
            copying = rows_moved * self.row_bytes / costs.host_gb_s
            # The two overlap, so the sweep takes a smoothed maximum of them.
            return np.cbrt(copying**3 + translating**3) / NS_PER_MS

        victims_in_other_pages: Array | float
        if table.frozen:
            victims_in_other_pages = 0
        elif self.traffic.cache.policy == "lfu":
            resident_per_page = cached_share * self.rows * buffers / pages
            victims_in_other_pages = np.interp(resident_per_page, _RESIDENT_ROWS_PER_PAGE, (1, 0))
        else:
            victims_in_other_pages = 1
        through_cache = sweep_ms(self._passes * misses, (1 + victims_in_other_pages) * misses)
        # A row with no slot is also used where it lies, in both passes.
        return through_cache + 2 * sweep_ms(no_slot, no_slot)
