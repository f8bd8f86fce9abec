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

# The limits on a count of steps, and on the backward passes in one update.
MAX_STEPS, MAX_ACCUMULATE = 2**62, 2**31
