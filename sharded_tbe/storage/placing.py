"""Runs the key map's kernels for one training batch, from CUDA graphs if its size recurs."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from sharded_tbe._util.compat import current_stream_handle
from sharded_tbe.kernels.batch import Ids
from sharded_tbe.kernels.keymap.buffers import Entries, MapBuffers
from sharded_tbe.kernels.keymap.choose import Replacement
from sharded_tbe.kernels.keymap.noticed import Noticed
from sharded_tbe.kernels.lookup.bounds import NO_ID
from sharded_tbe.kernels.ops import map_ops_for
from sharded_tbe.sizing import MAX_IN_FLIGHT
from sharded_tbe.storage.replaying import Capturer
from sharded_tbe.storage.sizes import RecurringSizes


class Placed(NamedTuple):
    """A training batch with rows in place of its ids, and what that has changed in the map."""

    ids: Ids
    noticed: Noticed  # It may be longer than `ids`, and is then padded.
    replacement: Replacement


class Placing(NamedTuple):
    """A batch whose rows are chosen, and the call that points the index at them."""

    placed: Placed
    finish: Callable[[], object]


def replace_entries(keymap: MapBuffers, entries: Entries) -> None:
    ops = map_ops_for(keymap.device)
    ops.unlink(keymap, entries)
    ops.link(keymap, entries)


def _choose_rows(keymap: MapBuffers, ids: Ids, elapsed: int) -> Placed:
    ops = map_ops_for(keymap.device)
    noticed = ops.notice(keymap, ids, elapsed)
    replacement = ops.choose(keymap, ids, noticed, elapsed)
    return Placed(ids._replace(indices=noticed.rows), noticed, replacement)


class _MapTray:
    """A copy of one batch at a time, and the graphs that place it.

    The tray is in use for as long as anything holds the rows that it has handed out.
    """

    @torch.inference_mode(False)
    def __init__(self, keymap: MapBuffers, like: Ids, size: int, capturer: Capturer) -> None:
        self._tensors = keymap.tensors
        self._ids = Ids(like.indices.new_empty(size), torch.empty_like(like.offsets), like.segments)
        self._own_indices = self._ids.indices  # All after these are padding.
        # A graph cannot take the elapsed batches as a number, so it gets clocks that include them.
        self._clocks = torch.empty_like(keymap.tensors.clocks)
        keymap = keymap.with_clocks(self._clocks)
        self._choose = capturer.capture(self, partial(_choose_rows, keymap, self._ids, 0))
        entries = self._choose.result.replacement.after
        self._finish = capturer.capture(self, partial(replace_entries, keymap, entries))
        self._rows_in_use: Callable[[], torch.Tensor | None] = lambda: None

    @property
    def is_free(self) -> bool:
        return self._rows_in_use() is None

    def place(self, ids: Ids, elapsed: int) -> Placing:
        count, tensors = ids.indices.numel(), self._tensors
        if count != self._own_indices.numel():
            self._ids.indices[count:] = NO_ID.value
            self._own_indices = self._ids.indices[:count]
        self._own_indices.copy_(ids.indices)
        self._ids.offsets.copy_(ids.offsets)
        torch.add(tensors.clocks, tensors.training, alpha=elapsed, out=self._clocks)
        _, noticed, replacement = self._choose.replay()
        rows = noticed.rows[:count]
        self._rows_in_use = weakref.ref(rows)
        placed = Placed(Ids(rows, ids.offsets, ids.segments), noticed, replacement)
        return Placing(placed, self._finish.replay)


class _MapTrays(NamedTuple):
    """The trays of one size."""

    size: int
    trays: list[_MapTray]


class Placer:
    """Scores a batch's known ids and chooses rows for its new ones, on the current stream."""

    def __init__(self, keymap: MapBuffers, capturer: Capturer) -> None:
        self._map = keymap
        self._capturer = capturer
        self.sizes = RecurringSizes[_MapTrays](capturer)

    def place(self, ids: Ids, elapsed: int) -> Placing:
        if (tray := self._free_tray(ids)) is not None:
            return tray.place(ids, elapsed)
        placed = _choose_rows(self._map, ids, elapsed)
        return Placing(placed, partial(replace_entries, self._map, placed.replacement.after))

    def _free_tray(self, ids: Ids) -> _MapTray | None:
        count = ids.indices.numel()
        if not self.sizes.may_serve(count):
            return None
        stream = current_stream_handle(self._map.device.index)
        kind = stream, ids.indices.dtype, ids.offsets.dtype, ids.segments
        own = self.sizes.get(kind, count, lambda size: _MapTrays(size, []))
        if own is None:
            return None
        for tray in own.trays:
            if tray.is_free:
                return tray
        if len(own.trays) > MAX_IN_FLIGHT or not self._capturer.may_capture_now():
            return None
        own.trays.append(_MapTray(self._map, ids, own.size, self._capturer))
        return own.trays[-1]
