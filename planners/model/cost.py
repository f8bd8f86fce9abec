"""The memory and time of one table's shards. Arrays have one entry per shard."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal, NamedTuple, cast

import numpy as np

from planners.hardware import Hardware
from planners.model import memory
from planners.model.layouts import ShardLayout
from planners.model.memory import LENGTH_BYTES, OUTPUT_BYTES, ModuleWidths
from planners.model.popularity import Array, distinct_rows
from planners.model.traffic import MissCurve, Traffic
from planners.model.transfer import NS_PER_MS, HostShards
from planners.spec import ON_WHOLE_HOSTS, Sharding, TableSpec
from sharded_tbe.sizing import STATE_BYTES

# Finding a victim for a new id and relinking its row takes as long as finding this many known ids.
# That was measured on an H100, and calibration does not fit it.
_SEARCHES_PER_NEW_ID = 11
_FP32_BYTES = 4
_BURST_BYTES = 64  # Device memory moves no less at once.
_LEAST_GATHERED_DIM = 32  # A narrower row leaves a part of a line of the device's cache unused.


class ModuleKey(NamedTuple):
    """What tables have in common if they share a module, and so a cache, on a rank."""

    group: str
    weight_bytes: int
    pooled: bool
    sharding: Sharding


class Overhead(NamedTuple):
    """A part of a module whose kernels a rank queues once a step, however many tables use it."""

    module: ModuleKey
    part: Literal["lookup", "cache", "keymap"]
    ms: float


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
    largest_only: bool = False
    """Whether a plain number, that of the first shard, stands in for each array."""

    @cached_property
    def table(self) -> TableSpec:
        return self.traffic.table

    def largest(self) -> "Shards":
        """The first shard alone. Its costs are many times quicker to work out than arrays."""
        return Shards(self.traffic, self.layout, self.on_host, self.hardware, self.widths, True)

    @cached_property
    def module(self) -> ModuleKey:
        table = self.table
        return ModuleKey(table.group, table.weight_bytes, table.pooled, self.layout.sharding)

    # The shape of the shards.

    @cached_property
    def rows(self) -> Array:
        if self.largest_only:
            return cast(Array, float(self.layout.full_shard(self.table.rows)))
        return self.layout.shard_rows(self.table.rows)

    @cached_property
    def dim(self) -> int:
        return self.table.dim // self.layout.column_blocks

    @cached_property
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
    def _output_bytes(self) -> Array | int:
        """The size of the output, which is also that of its gradient."""
        vectors = self._bags if self.table.pooled else self._ids
        return OUTPUT_BYTES * self.dim * vectors

    # Memory.

    @cached_property
    def hbm_bytes(self) -> Array:
        return self.table_bytes + self.batch_bytes

    @property
    def table_bytes(self) -> Array:
        """What stays in device memory between steps."""
        return self.weight_bytes + self.optimizer_bytes + self.index_bytes + self.keymap_bytes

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
            return 0 * self.rows
        return memory.index_bytes(self.table, self.rows, self.dim)

    @cached_property
    def keymap_bytes(self) -> Array:
        if not self.table.dynamic:
            return 0 * self.rows
        return np.vectorize(partial(memory.shard_keymap_bytes, self.table), [float])(self.rows)

    @cached_property
    def slot_bytes(self) -> int:
        """The size of a slot in a cache that has no wider rows than these."""
        return memory.slot_bytes(self.table, self.dim, self.widths)

    @cached_property
    def batch_bytes(self) -> Array:
        """The batches in flight, the output with its gradient, and the step's scratch memory."""
        training, widths = self.traffic.training, self.widths
        in_flight = memory.in_flight_bytes(self.table, self._ids, self._bags, widths)
        total = (training.prefetch + 1) * in_flight + 2 * self._output_bytes
        total += memory.scratch_bytes(self._ids, widths, self.traffic.cache.most_batches_per_sweep)
        if training.accumulate > 1 and not self.table.frozen:
            window = distinct_rows(self.traffic.popularity, self._examples * training.accumulate)
            total += memory.accumulation_bytes(window * self.row_share, self._distinct_rows, widths)
        if self.hardware.ranks > 1 and not self.layout.replicated:
            # The all-to-alls have buffers of their own.
            total += self._output_bytes + memory.input_id_bytes(self.table) * self._ids
        return np.ceil(total)

    # Time.

    @cached_property
    def overheads(self) -> list[Overhead]:
        """What each rank that holds a shard must queue."""
        costs = self.hardware.costs
        overheads = [Overhead(self.module, "lookup", costs.module_ms)]
        if self.on_host:
            sweeping_ms = costs.sweep_ms / self.traffic.cache.most_batches_per_sweep
            overheads.append(Overhead(self.module, "cache", costs.cache_ms + sweeping_ms))
        if self.table.dynamic:
            overheads.append(Overhead(self.module, "keymap", costs.keymap_ms))
        return overheads

    @cached_property
    def lookup_ms(self) -> Array:
        """The forward and backward passes, with every row on the device."""
        costs = self.hardware.costs
        ns = self._ids * (costs.id_ns + (costs.cached_id_ns if self.on_host else 0))
        if self.table.dynamic:
            new_id_ns = _SEARCHES_PER_NEW_ID * costs.keymap_id_ns + self.row_bytes / costs.hbm_gb_s
            ns += self._ids * costs.keymap_id_ns + self.row_share * self.traffic.new_ids * new_id_ns
        # Each id reads its row in the forward pass, and its bag's gradient in the backward pass.
        gathered = self.table.weight_bytes + (0 if self.table.frozen else OUTPUT_BYTES)
        ns += self._ids * max(self.dim, _LEAST_GATHERED_DIM) * gathered / costs.gather_gb_s
        streamed = self._distinct_rows * self._streamed_row_bytes
        streamed += self._output_bytes + self._streamed_gradient_bytes
        ns += streamed / costs.hbm_gb_s
        if self.layout.replicated:
            # A dense update reads the gradient, and reads and writes every row.
            ns += 3 * self.rows * self.row_bytes / costs.hbm_gb_s
        return ns / NS_PER_MS

    @property
    def _streamed_gradient_bytes(self) -> Array | float:
        """The backward pass reads the output's gradient out of order, a vector at a time."""
        if self.table.frozen:
            return 0
        return self._output_bytes * max(_BURST_BYTES / (OUTPUT_BYTES * self.dim), 1)

    @property
    def _streamed_row_bytes(self) -> int:
        """The forward pass reads a row's weights, and the update reads and writes all of it."""
        weights = max(self.dim * self.table.weight_bytes, _BURST_BYTES)
        if self.table.frozen:
            return weights
        # With its rounding, a row of 16-bit weights takes as long to write as one of 32-bit ones.
        written = max(self.dim * _FP32_BYTES, _BURST_BYTES)
        state = self._element_state_bytes + self.table.row_states * _BURST_BYTES
        return 2 * weights + written + 2 * state

    @cached_property
    def exchange_ms(self) -> Array:
        """The collectives that carry the shards' ids, outputs and gradients."""
        ranks, local = self.hardware.ranks, self.hardware.local
        near, far = self.hardware.link_ns
        inputs = memory.input_id_bytes(self.table) * self._ids + LENGTH_BYTES * self._bags
        vectors = 2 * self._output_bytes
        if self.layout.replicated:
            ns = self.rows * self.dim * self.table.weight_bytes * self.hardware.all_reduce_ns
        elif self.layout.sharding in ON_WHOLE_HOSTS:
            # The host's ranks add up their partial outputs before any leaves the host.
            ns = inputs * (near + far) / ranks + vectors * (near / local + far / local / ranks)
        else:
            ns = (inputs + vectors) * (near + far) / ranks
        return ns / NS_PER_MS

    @property
    def host_shards(self) -> HostShards:
        table = self.table
        buffers = 1 if table.frozen else 1 + table.element_states
        return HostShards(self.rows, self.row_bytes, buffers, is_trained=not table.frozen)

    def transfer_ms(
        self, missed: MissCurve, cached_share: Array, rank_host_bytes: Array | float
    ) -> Array:
        """The time to move each shard's missed rows and their victims."""
        policy, costs = self.traffic.cache.policy, self.hardware.costs
        return self.host_shards.transfer_ms(missed, cached_share, rank_host_bytes, policy, costs)
