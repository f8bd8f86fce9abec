"""Clocks and memory meters."""

import gc
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

QUEUED_STEPS = 4
_CYCLES_PER_MS = 2_000_000


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How to time: each side takes `steps` steps in each of `rounds` rounds."""

    device: torch.device
    rounds: int = 5
    steps: int = 30
    alone: bool = False
    one_thread: bool = False
    profile: bool = False


@dataclass(frozen=True)
class Time:
    """Milliseconds a step over several rounds. `host` ends when the work has been queued."""

    median: float
    low: float
    high: float
    host: float

    @classmethod
    def of(cls, rounds: Sequence[tuple[float, float]]) -> "Time":
        wall, host = zip(*rounds, strict=True)
        return cls(statistics.median(wall), min(wall), max(wall), statistics.median(host))


@dataclass(frozen=True)
class Kernel:
    """One kernel's launches and microseconds a step."""

    name: str
    calls: float
    us: float


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def release() -> None:
    """Give back the memory of everything that is no longer used."""
    gc.collect()
    torch.cuda.empty_cache()


def clock(work: Callable[[], object], steps: int, device: torch.device) -> tuple[float, float]:
    """Wall and host milliseconds for each of the `steps` that `work` takes."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        synchronize(device)
        start = time.perf_counter()
        work()
        queued = time.perf_counter()
        synchronize(device)
        return (time.perf_counter() - start) * 1e3 / steps, (queued - start) * 1e3 / steps
    finally:
        if collecting:
            gc.enable()


def device_clock(step: Callable[[], object], host_ms: float) -> float:
    """Milliseconds of a step on a GPU that never waits for its host: `QUEUED_STEPS` of them are
    queued while it sleeps, and the last two timed. Many more would not fit in its queue."""
    torch.cuda.synchronize()
    torch.cuda._sleep(int(1.5 * QUEUED_STEPS * host_ms * _CYCLES_PER_MS))
    ends = [torch.cuda.Event(enable_timing=True) for _ in range(QUEUED_STEPS)]
    for end in ends:
        step()
        end.record()
    torch.cuda.synchronize()
    return float(ends[-3].elapsed_time(ends[-1])) / 2


def alternate(
    sides: Sequence[Any], rounds: Sequence[Sequence[Any]], work: Callable[[Any, Any], object]
) -> dict[str, Time]:
    """Time `work(side, batches)` on each round's batches. The sides take turns to go first."""
    times: dict[str, list[tuple[float, float]]] = {side.name: [] for side in sides}
    for turn, batches in enumerate(rounds):
        for side in sides[:: -1 if turn % 2 else 1]:
            with side.meter.turn():
                times[side.name].append(
                    clock(partial(work, side, batches), len(batches), side.device)
                )
    return {name: Time.of(each) for name, each in times.items()}


def kernels(work: Callable[[], object], steps: int, device: torch.device) -> list[Kernel]:
    """The kernels that `work` runs (operators, on a CPU), slowest first."""
    cuda = device.type == "cuda"
    with profile(activities=[ProfilerActivity.CUDA if cuda else ProfilerActivity.CPU]) as run:
        work()
        synchronize(device)
    found = [
        Kernel(e.key, e.count / steps, us / steps)
        for e in run.key_averages()
        if (us := e.self_device_time_total if cuda else e.self_cpu_time_total)
    ]
    return sorted(found, key=lambda kernel: -kernel.us)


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
