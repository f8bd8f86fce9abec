"""The processes of a job, and how they agree."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")
USER_ERRORS = (ValueError, OSError, MemoryError, ImportError)


@dataclass(frozen=True)
class Ranks:
    """This process among the job's. `group` is on the CPU, so agreeing never waits for a GPU."""

    device: torch.device
    rank: int = 0
    size: int = 1
    group: Any = None

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def max(self, value: int) -> int:
        if self.size == 1:
            return value
        shared = torch.tensor(value)
        dist.all_reduce(shared, dist.ReduceOp.MAX, group=self.group)
        return int(shared)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """End the block on all ranks at once; a user's error on any is raised on all."""
        error = None
        try:
            yield
        except USER_ERRORS as caught:
            error = caught
        if self.max(int(error is not None)):
            messages = self.gather(error and str(error))
            raise error or ValueError(next(m for m in messages if m is not None))


def launched_ranks() -> int:
    """The number of processes that torchrun started, or 0 outside it."""
    return int(os.environ.get("WORLD_SIZE", 0)) if "RANK" in os.environ else 0


def choose_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if index >= count:
        raise ValueError(
            f"device: this process needs GPU {index}, but torch finds {count} GPUs; "
            "start one process for each GPU, or set device=cpu"
        )
    return torch.device("cuda", index)


@contextlib.contextmanager
def join_ranks(device: torch.device, distributed: bool) -> Iterator[Ranks]:
    """Join torchrun's processes. TorchRec needs a process group even for one process."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not distributed:
        yield Ranks(device)
        return
    backend = "nccl" if device.type == "cuda" else "gloo"
    if launched_ranks():
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    ranks = Ranks(device, dist.get_rank(), dist.get_world_size(), dist.new_group(backend="gloo"))
    try:
        yield ranks
    except BaseException:
        if ranks.size == 1:  # with others, it could wait for a collective that they never join
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()
