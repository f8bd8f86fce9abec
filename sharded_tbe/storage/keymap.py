"""A module's key map: the same steps on the CPU and the GPU, and no batch waits for the host.

Placing a batch changes only the map, and keeps what it takes to undo that. So the map can run ahead
of training. The rows themselves change when the batch is committed, at its forward pass.
"""

from collections import deque
from collections.abc import Callable, Iterator, Set

import torch

from sharded_tbe.errors import InvalidStateError
from sharded_tbe.kernels.batch import Ids
from sharded_tbe.kernels.keymap import rules
from sharded_tbe.kernels.keymap.buffers import (
    COUNT_COLUMNS,
    EVICTIONS,
    EXPIRATIONS,
    INSERTS,
    NO_ROW,
    OCCUPIED,
    Entries,
    KeyMapViews,
    entries_of,
)
from sharded_tbe.kernels.keymap.index import rows_of
from sharded_tbe.kernels.lookup.bounds import NO_ID
from sharded_tbe.kernels.ops import map_ops_for
from sharded_tbe.kernels.portable import for_torch
from sharded_tbe.sizing import MAX_CLOCK
from sharded_tbe.storage.allocation import Storage
from sharded_tbe.storage.placing import Placed, Placer, replace_entries
from sharded_tbe.storage.replaying import Capturer

_ROWS_AT_ONCE = 1 << 22  # Work on whole tables needs scratch memory for this many rows.


def row_values(last_used: torch.Tensor, uses: torch.Tensor, by_uses: bool) -> torch.Tensor:
    """What rows are worth to LFU (`by_uses`) or to LRU, exactly. The other score breaks ties."""
    first, second = (uses, last_used) if by_uses else (last_used, uses)
    return (first.long() << 32) + second


class KeyMap:
    """Decides which id has which row. `Translator` says when, and on which stream.

    Tables are numbered as in the user's list. The methods for one table need a map that is not
    ahead, and wait for the device.
    """

    def __init__(self, storage: Storage, capturer: Capturer) -> None:
        assert storage.map_buffers is not None
        self._storage = storage
        self._map = storage.map_buffers
        self._position = storage.layout.position
        self._ops = map_ops_for(storage.device)
        self.placer = Placer(self._map, capturer)
        # A line for each table, in the order of the layout. Only commits and inserts add to them.
        self.counts = torch.zeros(
            len(storage.tables), COUNT_COLUMNS.value, dtype=torch.int64, device=storage.device
        )
        # Kernels set this when an id finds no room. The host can read it without waiting.
        is_pinned = storage.device.type == "cuda"
        self.alarm = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=is_pinned)
        # This is told of rows that are about to go to other ids.
        self.before_renewal: Callable[[Entries], None] = lambda _: None
        self.version = 0  # It changes whenever a committed id may have got another row.
        self.frozen: Set[int] | None = None  # The tables that `set_frozen` has last named.
        self._ahead: deque[Placed] = deque()
        self._committing: Placed | None = None
        self._elapsed = 0  # See `MapArgs.clocks`.
        self._latest_clock = 0  # At least the largest of those clocks.
        self.is_stale = True  # Whether the views may have been written behind the index's back.

    @property
    def is_ahead(self) -> bool:
        return bool(self._ahead)

    def find(self, ids: Ids) -> Ids:
        """The batch with rows in place of its ids, and -1 for unknown ones. Nothing changes."""
        self.refresh()
        return ids._replace(indices=self._ops.find(self._map, ids, self._elapsed))

    def place(self, ids: Ids) -> Placed:
        """Translate the training batch that follows all those placed so far."""
        self.refresh()
        elapsed = self._elapsed + len(self._ahead)
        if self._latest_clock + elapsed + 1 >= MAX_CLOCK:
            raise InvalidStateError(f"a dynamic table can train on {MAX_CLOCK - 1:,} batches")
        placed, finish = self.placer.place(ids, elapsed)
        self._ahead.append(placed)
        finish()
        return placed

    def commit(self) -> None:
        """Give the new ids of the earliest placed batch their first weights, for good."""
        placed = self._committing = self._ahead[0]
        self.version += 1
        self.before_renewal(placed.replacement.after)
        self._ops.renew(self._map, self._storage.buffers, placed.replacement.after, self.alarm)
        self.counts += placed.noticed.counts
        self._elapsed += 1
        self._ahead.popleft()
        self._committing = None

    def rewind(self) -> None:
        """Undo every batch that is placed and not committed."""
        while self._ahead:
            placed = self._ahead[-1]
            replace_entries(self._map, placed.replacement.before)
            self._ops.forget(self._map, placed.ids, placed.noticed)
            self._ahead.pop()

    def recover(self) -> None:
        """After an interruption at any point, make every id agree with its row again."""
        self.is_stale = True
        self.version += 1
        while self._ahead and (placed := self._ahead[-1]) is not self._committing:
            # The index may be broken, and is not walked.
            for table, entries in placed.replacement.before.by_table():
                views, rows = self._map.views(table), entries.rows.long()
                views.last_used[rows], views.uses[rows] = entries.last_used, entries.uses
                views.ids[rows] = entries.ids
            self._ops.forget(self._map, placed.ids, placed.noticed)
            self._ahead.pop()
        if self._ahead:
            self.commit()
        self._committing = self.frozen = None
        self.refresh()  # Or else a flush would leave an id its expired row beside its new one.

    def set_frozen(self, frozen: Set[int]) -> None:
        """Have training batches only read these tables, and those that were built frozen."""
        self._settle_clocks()
        numbers = [place.number for place in self._storage.layout.tables]
        training = [not (self._storage.tables[n].frozen or n in frozen) for n in numbers]
        self._map.tensors.training.copy_(torch.tensor(training, device="cpu"), non_blocking=True)
        self.frozen = frozen

    def flush(self) -> None:
        """Free the expired rows, and let the views be written until the map is next used."""
        self.version += 1
        self._settle_clocks()
        if self.is_stale:
            return
        self.is_stale = True
        for table, views, _ in self._chunks():
            if self._map.lines[table].lifetime < MAX_CLOCK:
                is_expired = self._is_expired(table, views.last_used) & (views.ids != NO_ID.value)
                views.ids.masked_fill_(is_expired, NO_ID.value)
                views.last_used.masked_fill_(is_expired, rules.UNUSED.value)
                views.uses.masked_fill_(is_expired, 0)
                self.counts[table, EXPIRATIONS.value] += is_expired.sum()

    def refresh(self) -> None:
        """Build the index again, if the views may have been written."""
        if not self.is_stale:
            return
        self._settle_clocks()
        clocks = self._map.tensors.clocks.clamp_(0, MAX_CLOCK).tolist()
        self._latest_clock = max(clocks)
        self._map.tensors.heads.fill_(NO_ROW.value)
        self.counts[:, OCCUPIED.value] = 0
        for table, views, rows in self._chunks():
            is_free = views.ids == NO_ID.value
            views.last_used.clamp_(0, clocks[table]).masked_fill_(is_free, rules.UNUSED.value)
            views.uses.clamp_(min=1).masked_fill_(is_free, 0)
            own = (~is_free).nonzero().flatten()
            fields = (field[own] for field in (views.ids, views.last_used, views.uses))
            self._ops.link(self._map, entries_of(table, rows.start + own, *fields))
            self.counts[table, OCCUPIED.value] += len(own)
        self.is_stale = False

    def rows_of(self, number: int, ids: torch.Tensor) -> torch.Tensor:
        """The row of each of a table's int64 `ids`, or -1."""
        self.refresh()
        return rows_of(self._map, self._position[number], ids, self._elapsed)

    def ids_in(self, number: int, rows: slice) -> torch.Tensor:
        """The id in each of these rows, or -1."""
        table = self._position[number]
        views = self._map.views(table)
        is_expired = self._is_expired(table, views.last_used[rows].clamp(min=0))
        return views.ids[rows].masked_fill(is_expired, NO_ID.value)

    def insert(
        self, number: int, ids: torch.Tensor, clear: Callable[[torch.Tensor], None]
    ) -> torch.Tensor:
        """The rows of distinct `ids`, which must fit. All count as used now, and none waits.

        New ids take free rows and then the least valuable ones. `clear` gets those rows while they
        belong to no id.
        """
        table, rows = self._position[number], self.rows_of(number, ids)
        views, clock = self._map.views(table), int(self._map.clock(table, self._elapsed))
        is_new = rows == NO_ROW.value
        known = rows[~is_new]
        views.last_used[known] = clock
        victims = self._least_valuable(table, int(is_new.sum()), spared=known)
        was_free = views.ids[victims] == NO_ID.value
        had_expired = ~was_free & self._is_expired(table, views.last_used[victims])
        entries = entries_of(table, victims, ids[is_new], clock, 1)
        self.version += 1
        # In this order, an interruption leaves no id with another's weights.
        replace_entries(self._map, entries_of(table, victims, NO_ID.value, rules.UNUSED.value, 0))
        self.before_renewal(entries)
        clear(victims)
        self._ops.link(self._map, entries)
        counts = self.counts[table]
        counts[INSERTS.value] += len(victims)
        counts[OCCUPIED.value] += was_free.sum()
        counts[EXPIRATIONS.value] += had_expired.sum()
        counts[EVICTIONS.value] += (~was_free & ~had_expired).sum()
        return rows.masked_scatter(is_new, victims)

    def _least_valuable(self, table: int, count: int, spared: torch.Tensor) -> torch.Tensor:
        """Unlike a batch's victims, these are chosen exactly, and from the whole table."""
        views, found, values = self._map.views(table), spared[:0], spared[:0]
        for start in range(0, len(views.ids), _ROWS_AT_ONCE):
            if len(found) == count and not values.any():
                break  # There are enough free rows.
            chunk = slice(start, start + _ROWS_AT_ONCE)
            last_used, uses = views.last_used[chunk].long(), views.uses[chunk]
            value = row_values(last_used, uses, bool(self._map.lines[table].by_uses))
            value.masked_fill_((uses == 0) | self._is_expired(table, last_used), 0)
            rows = torch.arange(start, start + len(value), device=value.device)
            may_go = torch.ones_like(rows, dtype=torch.bool)
            may_go[spared[(spared >= start) & (spared < chunk.stop)] - start] = False
            if (is_free := may_go & (value == 0)).sum() >= count:
                may_go = is_free & (is_free.cumsum(0) <= count)
            values, order = torch.cat([values, value[may_go]]).sort(stable=True)
            found, values = torch.cat([found, rows[may_go]])[order[:count]], values[:count]
        return found

    def _is_expired(self, table: int, last_used: torch.Tensor) -> torch.Tensor:
        clock, lifetime = self._map.clock(table, self._elapsed), self._map.lines[table].lifetime
        return for_torch(rules.is_expired)(last_used, clock, lifetime)

    def _chunks(self) -> Iterator[tuple[int, KeyMapViews, slice]]:
        """Each table's position, with the views of some of its rows, and those rows."""
        for table in self._map.dynamic:
            views = self._map.views(table)
            for start in range(0, len(views.ids), _ROWS_AT_ONCE):
                rows = slice(start, start + _ROWS_AT_ONCE)
                own = {name: getattr(views, name)[rows] for name in ("ids", "last_used", "uses")}
                yield table, views._replace(**own), rows

    def _settle_clocks(self) -> None:
        elapsed, self._elapsed = self._elapsed, 0
        if elapsed:
            self._map.tensors.clocks.add_(self._map.tensors.training, alpha=elapsed)
            self._latest_clock += elapsed
