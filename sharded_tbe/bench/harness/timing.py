"""Clocks for steps and for kernels."""

import gc
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch.profiler import ProfilerActivity, profile

QUEUED_STEPS = 4
_CYCLES_PER_MS = 2_000_000

Batch = TypeVar("Batch")


@dataclass(frozen=True, kw_only=True)
class Timing:
    """How to time: each side takes `steps` steps in each of `rounds` rounds."""

    device: torch.device
    rounds: int = 5
    steps: int = 30
    alone: bool = False
    one_thread: bool = False
    profile: bool = False


class DrawnBatches(Generic[Batch]):
    """All batches of a comparison, in the order of their use. None is drawn while a clock runs."""

    def __init__(self, stream: Iterator[Batch], warmup_steps: int, timing: Timing) -> None:
        def take(count: int) -> list[Batch]:
            return list(itertools.islice(stream, count))

        self.warmup = take(warmup_steps)
        self.rounds = [take(timing.steps) for _ in range(timing.rounds)]
        self.profiled = take(timing.steps if timing.profile else 0)
        self.last = next(stream)  # The sides' results are compared on this one.

    def in_order(self) -> list[Batch]:
        return list(itertools.chain(self.warmup, *self.rounds, self.profiled, [self.last]))


class RoundTime(NamedTuple):
    """Milliseconds a step in one round: until the work is done, and until it is queued."""

    wall: float
    host: float


@dataclass(frozen=True)
class StepTime:
    """Milliseconds a step over several rounds. `host` ends when the work has been queued."""

    median: float
    low: float
    high: float
    host: float

    @classmethod
    def of(cls, rounds: Sequence[RoundTime]) -> "StepTime":
        wall, host = zip(*rounds, strict=True)
        return cls(statistics.median(wall), min(wall), max(wall), statistics.median(host))


@dataclass(frozen=True)
class KernelTime:
    """One kernel's launches and microseconds a step."""

    name: str
    calls: float
    us: float


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def clock(work: Callable[[], object], steps: int, device: torch.device) -> RoundTime:
    """Time `work`, which takes `steps` steps."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        synchronize(device)
        start = time.perf_counter()
        work()
        queued = time.perf_counter()
        synchronize(device)
        done = time.perf_counter()
        return RoundTime((done - start) * 1e3 / steps, (queued - start) * 1e3 / steps)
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
) -> dict[str, StepTime]:
    """Time `work(side, batches)` on each round's batches. The sides take turns to go first."""
    times: dict[str, list[RoundTime]] = {side.name: [] for side in sides}
    for turn, batches in enumerate(rounds):
        for side in sides[:: -1 if turn % 2 else 1]:
            with side.meter.turn():
                times[side.name].append(
                    clock(partial(work, side, batches), len(batches), side.device)
                )
    return {name: StepTime.of(each) for name, each in times.items()}


def kernels(work: Callable[[], object], steps: int, device: torch.device) -> list[KernelTime]:
    """The kernels that `work` runs (operators, on a CPU), slowest first."""
    cuda = device.type == "cuda"
    with profile(activities=[ProfilerActivity.CUDA if cuda else ProfilerActivity.CPU]) as run:
        work()
        synchronize(device)
    found = [
        KernelTime(e.key, e.count / steps, us / steps)
        for e in run.key_averages()
        if (us := e.self_device_time_total if cuda else e.self_cpu_time_total)
    ]
    return sorted(found, key=lambda kernel: -kernel.us)
