"""Prepares batches: linearizes their ids, sorts them and finds their runs.

A batch of a size that recurs takes one launch, one replay and no allocation: see `sizes.py`.
"""

from functools import partial
from typing import Protocol

import torch

from sharded_tbe._util.compat import current_stream_handle
from sharded_tbe.kernels.batch import Ids
from sharded_tbe.kernels.buffers import Buffers
from sharded_tbe.kernels.lookup.linearize import Linearized, allocate_linearized, offset_dtype
from sharded_tbe.kernels.lookup.runs import Prepared, SortedKeys, allocate_prepared
from sharded_tbe.kernels.ops import ops_for
from sharded_tbe.storage.replaying import Capturer, Recurring, SharedPool
from sharded_tbe.storage.sizes import RecurringSizes


class TrayHolder(Protocol):
    """A batch in flight. It needs its buffers until it sets `prepared` to None."""

    prepared: Prepared | None


def sort_and_find_runs(buffers: Buffers, batch: Linearized, out: Prepared) -> None:
    sort = SortedKeys(*batch.keys.sort(stable=True))
    ops_for(buffers.device).find_runs(buffers, batch, sort, out)


class _Tray:
    """The buffers of one prepared batch at a time, and the graph that fills them."""

    @torch.inference_mode(False)
    def __init__(self, buffers: Buffers, shared: Linearized, replay: Recurring[None]) -> None:
        self._buffers = buffers
        self._ops = ops_for(buffers.device)
        factors = shared.mean_factors  # These stay in use until the backward pass.
        self._linearized = shared._replace(
            mean_factors=None if factors is None else torch.empty_like(factors)
        )
        self._padded = self._unpadded = allocate_prepared(buffers, self._linearized)
        self._count = shared.keys.numel()
        self.replay = replay
        self.holder: TrayHolder | None = None

    def prepare(self, ids: Ids, count: int) -> Prepared:
        self._ops.linearize(self._buffers, ids, self._linearized)
        self.replay.run(self._sort_and_find_runs)
        if count != self._count:
            self._count, self._unpadded = count, self._padded.without_padding(count)
        return self._unpadded

    def _sort_and_find_runs(self) -> None:
        sort_and_find_runs(self._buffers, self._linearized, self._padded)


class _Trays:
    """The trays of one size. They share what is needed only while a batch is being prepared."""

    @torch.inference_mode(False)
    def __init__(self, buffers: Buffers, capturer: Capturer, size: int) -> None:
        self._buffers = buffers
        self._capturer = capturer
        self._shared = allocate_linearized(buffers, size, torch.int32)
        self._pool = SharedPool()
        self.trays: list[_Tray] = []

    def free_tray(self) -> _Tray:
        for tray in self.trays:
            if tray.holder is None or tray.holder.prepared is None:
                return tray
        replay = Recurring[None](self._capturer, warm_up=0, pool=self._pool)
        self.trays.append(_Tray(self._buffers, self._shared, replay))
        return self.trays[-1]


class Preparer:
    """Prepares each batch on the current stream."""

    def __init__(self, buffers: Buffers, capturer: Capturer) -> None:
        self._buffers = buffers
        self._ops = ops_for(buffers.device)
        self.sizes = RecurringSizes[_Trays](capturer)
        self._make_trays = partial(_Trays, buffers, capturer)

    def prepare(self, source: Ids | Linearized, holder: TrayHolder) -> None:
        """Set `holder.prepared`.

        Before it lets go of that, the holder must order this stream after all work that reads it.
        """
        buffers = self._buffers
        if isinstance(source, Ids):
            count, offsets = source.indices.numel(), offset_dtype(buffers.layout, source)
            if (tray := self._free_tray(count, offsets)) is not None:
                tray.holder, holder.prepared = holder, tray.prepare(source, count)
                return
            linearized = allocate_linearized(buffers, count, offsets)
            self._ops.linearize(buffers, source, linearized)
        else:
            linearized = source
        prepared = allocate_prepared(buffers, linearized)
        sort_and_find_runs(buffers, linearized, prepared)
        holder.prepared = prepared

    def _free_tray(self, count: int, offsets: torch.dtype) -> _Tray | None:
        if not self.sizes.may_serve(count) or offsets != torch.int32:
            return None
        stream = current_stream_handle(self._buffers.device.index)
        trays = self.sizes.get(stream, count, self._make_trays)
        return None if trays is None else trays.free_tray()
