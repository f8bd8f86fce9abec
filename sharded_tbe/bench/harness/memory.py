"""The device memory that each of several modules takes."""

import gc
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def release() -> None:
    """Give back the memory of everything that is no longer used."""
    gc.collect()
    torch.cuda.empty_cache()


class Meter:
    """The peak HBM of one of several modules that take turns on a device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.held = 0
        self.pools: set[object] = set()
        self.peak: int | None = None

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Charge this module for all that is allocated and freed inside the block."""
        if self.device.type != "cuda":
            yield
            return
        torch.cuda.init()
        torch.cuda.reset_peak_memory_stats(self.device)
        others = torch.cuda.memory_allocated(self.device) - self.held
        earlier = _graph_pools()
        yield
        pools = _graph_pools()
        self.pools |= pools.keys() - earlier.keys()
        pooled = sum(pools[pool] for pool in self.pools)
        peak = torch.cuda.max_memory_allocated(self.device) - others + pooled
        self.peak = max(self.peak or 0, peak)
        self.held = torch.cuda.memory_allocated(self.device) - others


def _graph_pools() -> Counter[object]:
    """The bytes that each pool keeps for CUDA graphs' temporaries, and torch counts as free."""
    pools: Counter[object] = Counter()
    for segment in torch.cuda.memory_snapshot():
        if any(pool := segment["segment_pool_id"]):
            pools[tuple(pool)] += segment["total_size"] - segment["allocated_size"]
    return pools
