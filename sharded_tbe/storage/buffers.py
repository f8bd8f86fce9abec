"""Allocates a module's weights, optimizer state and cache, and gives each table its views."""

import ctypes
import errno
import math
import mmap
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from sharded_tbe.kernels.cache.score import COLUMNS, Slots
from sharded_tbe.kernels.layout import DEVICE, HOST, Layout, Place
from sharded_tbe.kernels.rows import Plane, Store
from sharded_tbe.kernels.tiles import PAGE_BYTES
from sharded_tbe.storage.host import HostMemory, physical_memory
from sharded_tbe.tables import Cache, Table

_INIT_ELEMENTS = 1 << 22
_OWN_MAPPING = 32 << 20  # bytes from which malloc maps fresh pages, and does not reuse its heap


def with_huge_pages(fresh: torch.Tensor) -> torch.Tensor:
    """Ask for huge pages under a large CPU tensor that is not written yet. With small ones, the
    first write is several times slower, and most reads of a random row miss the TLB."""
    if fresh.is_cpu and fresh.nbytes >= _OWN_MAPPING:
        first = ctypes.c_void_p(fresh.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(first, ctypes.c_size_t(fresh.nbytes), mmap.MADV_HUGEPAGE)
    return fresh


@dataclass(frozen=True)
class Memory:
    """What a module holds between steps. `cache_bytes` is part of `device_bytes`."""

    device_bytes: int
    host_bytes: int
    cache_bytes: int
    cache_slots: int


class Storage:
    def __init__(
        self,
        tables: Sequence[Table],
        layout: Layout,
        state: Mapping[str, str],
        dtype: torch.dtype,
        cache: Cache,
        device: torch.device,
        host_dir: str | os.PathLike[str] | None,
    ) -> None:
        self.tables, self.layout, self.device = tables, layout, device
        self.host = HostMemory(device, host_dir)
        per_row = frozenset(name for name, kind in state.items() if kind == "row")
        state_bytes = 4 * (len(state) - len(per_row))  # of each element
        # What one row's move carries, for each table in the layout's order.
        self.row_bytes = [
            p.dim * (dtype.itemsize + state_bytes * (not tables[p.number].frozen))
            for p in layout.places
        ]
        served = [tables[p.number] for p in layout.places if p.entry >= 0 and p.rows]
        self.slot_dim = max((table.dim for table in served), default=0)
        slot_bytes = self.slot_dim * (dtype.itemsize + state_bytes) + layout.key_dtype.itemsize + 7
        self.page_bits = (PAGE_BYTES // (4 if state_bytes else dtype.itemsize)).bit_length() - 1
        self.pages = (layout.elements[HOST] >> self.page_bits) + 1 if served else 0
        index_bytes = 4 * (layout.cached_rows + self.pages)
        slots = cache._slots(served, slot_bytes, index_bytes) if served else 0
        tiers = [
            layout.elements[tier] * dtype.itemsize + layout.trained_elements[tier] * state_bytes
            for tier in (DEVICE, HOST)
        ]
        cache_bytes = slots * slot_bytes + index_bytes
        on_device = tiers[DEVICE] + 4 * len(per_row) * layout.trained_rows + cache_bytes
        self.memory = Memory(on_device, tiers[HOST], cache_bytes, slots)
        in_ram = {"cpu": on_device, "cuda": tiers[HOST]}.get(device.type, 0)
        if in_ram > physical_memory():
            raise MemoryError(self._shortage(f"the machine has {gib(physical_memory())} of RAM"))
        try:
            self.rows, self.slots = self._allocate(state, per_row, dtype)
        except torch.OutOfMemoryError:
            free = torch.cuda.mem_get_info(device)[0]
            raise MemoryError(self._shortage(f"{device} has {gib(free)} free")) from None
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.ENOMEM, errno.EDQUOT, errno.EFBIG):
                raise OSError(error.errno, f"host_dir {host_dir}: {error.strerror}") from None
            where = "host memory" if device.type == "cuda" else host_dir or "the temporary folder"
            raise OSError(error.errno, self._shortage(f"{where}: {error.strerror}")) from None

    def _shortage(self, cause: str) -> str:
        largest = sorted(self.tables, key=lambda table: -table.rows * table.dim)[:3]
        listed = ", ".join(f"{t.name!r} ({t.rows:,} x {t.dim}, {t.placement})" for t in largest)
        return (
            f"the tables do not fit: they need {gib(self.memory.device_bytes)} of device memory "
            f"and {gib(self.memory.host_bytes)} of host memory, and {cause}. Largest: {listed}"
        )

    def _allocate(
        self, state: Mapping[str, str], per_row: frozenset[str], dtype: torch.dtype
    ) -> tuple[Store, Slots | None]:
        layout, slots = self.layout, self.memory.cache_slots
        any_host = any(place.tier == HOST for place in layout.places)

        def zeros(size: int, dtype: torch.dtype) -> torch.Tensor:
            fresh = torch.empty(max(size, 1), dtype=dtype, device=self.device)
            return with_huge_pages(fresh).zero_()

        def plane(elements: list[int], dtype: torch.dtype) -> Plane:
            tiers = [zeros(elements[DEVICE], dtype)]
            if any_host:
                tiers.append(self.host.zeros(max(elements[HOST], 1), dtype))
            if slots:
                tiers.append(zeros(slots * self.slot_dim, dtype))
            return tuple(tiers)

        states = {
            name: (zeros(layout.trained_rows, torch.float32),)
            if name in per_row
            else plane(layout.trained_elements, torch.float32)
            for name in state
        }
        rows = Store(layout, self.device, plane(layout.elements, dtype), states, per_row)
        if not slots:
            return rows, None
        rows.index = zeros(layout.cached_rows, torch.int32).fill_(-1)
        rows.dirty, rows.slot_dim = zeros(slots, torch.int8), self.slot_dim
        rows.page_bits = self.page_bits
        return rows, Slots(
            keys=zeros(slots, layout.key_dtype).fill_(layout.no_key),
            scores=zeros(slots, torch.int16),
            pins=zeros(slots, torch.int32),
            counters=zeros(len(layout.places) * COLUMNS.value, torch.int64).view(-1, COLUMNS.value),
            pages=zeros(self.pages, torch.int32),
        )

    def place(self, number: int) -> Place:
        return self.layout.places[self.layout.position[number]]

    def weights(self, number: int) -> torch.Tensor:
        return self.rows.home(self.rows.weights, self.place(number))

    def state(self, number: int) -> dict[str, torch.Tensor]:
        if self.tables[number].frozen:
            return {}
        place = self.place(number)
        return {
            name: plane[0][place.key : place.key + place.rows]
            if name in self.rows.per_row
            else self.rows.home(plane, place)
            for name, plane in self.rows.states.items()
        }

    @torch.no_grad()
    def initialize(self) -> None:
        """Draw on the device, a block at a time, so that values do not depend on placement."""
        if self.device.type == "meta":
            return
        generator = torch.Generator(self.device)
        for number, table in enumerate(self.tables):
            weights = self.weights(number)
            if table.init is not None:
                table.init(weights)
            elif table.rows:
                generator.manual_seed(self.place(number).seed)
                bound = math.sqrt(1 / table.rows)
                for block in weights.view(-1).split(_INIT_ELEMENTS):
                    drawn = torch.empty(len(block), dtype=torch.float32, device=self.device)
                    drawn = drawn.uniform_(-bound, bound, generator=generator).to(block.dtype)
                    block.copy_(drawn, non_blocking=True)
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


def gib(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB" if size >= 2**27 else f"{size / 2**20:,.2f} MiB"
