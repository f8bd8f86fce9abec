"""The sizes that the module allocates by and the planner predicts by."""

from typing import Literal

Placement = Literal["hbm", "uvm", "cached"]
Policy = Literal["lfu", "lru"]

# The GPU translates the addresses of host memory in pages of this size.
PAGE_BYTES = 1 << 16
# Optimizer state is fp32, whatever the type of the weights.
STATE_BYTES = 4

MAX_SLOTS = 2**30
DEFAULT_CACHE_FRACTION = 0.2
# By default `uvm` tables get one staging slot for this many of their rows, up to the maximum.
ROWS_PER_STAGING_SLOT, MAX_STAGING_SLOTS = 32, 2**20

# The cache's index has an entry of this size for each row that it serves, and for each page.
INDEX_ENTRY_BYTES = 4
# Beside its row and its key, a slot has a score, a word of pins and a dirty flag.
SLOT_BOOKKEEPING_BYTES = 2 + 4 + 1

# LFU halves its use counts once it has seen this many ids for each slot, and this many batches.
# A row's count then spans a few turnovers of the cache, whatever the cache's size.
IDS_PER_HALVING, BATCHES_PER_HALVING = 64, 8

# A sweep fetches for at most this many batches, and for several only if they have no more distinct
# rows than this. The more rows it moves, the more of them share a page.
MOST_SWEEP_BATCHES, SWEEP_ROWS = 6, 2_500_000
# The rows of this many queued batches, which come after those of a sweep, are evicted last.
NEXT_USES = 4
# With this many batches prefetched, the rows of a full sweep move while the one before it trains.
DEEP_PREFETCH = 2 * MOST_SWEEP_BATCHES - 1
# A module keeps this many batches in flight beside the newest. The deepest useful prefetch leaves
# room for the batch in training and for its update.
MAX_IN_FLIGHT = 16
MAX_PREFETCH = MAX_IN_FLIGHT - 1
# Our planner notes the depth that it has made room for in this attribute of a `ParameterSharding`.
PLANNED_PREFETCH = "planned_prefetch"

# The limits on a count of steps, and on the backward passes in one update.
MAX_STEPS, MAX_ACCUMULATE = 2**62, 2**31

# A dynamic table's rows, the training batches that it can count, and the sightings it can wait for.
MAX_CAPACITY, MAX_CLOCK, MAX_ADMIT_AFTER = 2**30, 2**31 - 1, 1000
# For each row the key map has an id, two scores, a link and some heads of chains.
HEADS_PER_ROW = 2
KEYMAP_ROW_BYTES = 8 + 2 * 4 + 4 + HEADS_PER_ROW * 4
SIGHTING_COUNTER_BYTES = 8
_LEAST_SIGHTING_COUNTERS = 2**16


def batches_per_sweep(slots: float, batch_rows: float) -> int:
    """The most batches that share a sweep, if each has this many distinct rows in the cache."""
    rows = min(slots / 2, SWEEP_ROWS)  # One sweep's rows are in training while the next one's move.
    return max(1, min(int(rows / max(batch_rows, 1)), MOST_SWEEP_BATCHES))


def sighting_counters(capacity: int, admit_after: int, admission_counters: int | None) -> int:
    """The counters of a dynamic table with these settings."""
    if admit_after == 1:
        return 0
    return admission_counters or max(capacity, _LEAST_SIGHTING_COUNTERS)


def keymap_bytes(capacity: int, counters: int = 0) -> int:
    """The device memory of a dynamic table's key map, whatever the table's placement."""
    return KEYMAP_ROW_BYTES * capacity + SIGHTING_COUNTER_BYTES * counters
