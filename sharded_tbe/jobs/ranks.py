"""The processes of a job: how they meet, which device each takes, and how they agree."""

import contextlib
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from sharded_tbe._util.devices import on_device
from sharded_tbe._util.launchers import TORCHRUN, Launch
from sharded_tbe._util.ranks import from_every_rank, start_process_group
from sharded_tbe.errors import InvalidStateError, InvalidValueError
from sharded_tbe.jobs.config.job import Job

T = TypeVar("T")

MEETING_TIMEOUT = timedelta(minutes=10)
# These lie below the ports that Linux gives to outgoing connections.
MEETING_PORTS = range(20_000, 30_000)


@dataclass(frozen=True)
class Ranks:
    """This process among the job's. `group` is on the CPU, so agreeing never waits for a GPU."""

    device: torch.device
    rank: int = 0
    size: int = 1
    group: dist.ProcessGroup | None = None

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`."""
        return from_every_rank(value, self.group)

    def maximum(self, values: Tensor) -> Tensor:
        """Replace each of `values`, on the CPU, with its largest on any rank. Returns them."""
        if self.size > 1:
            dist.all_reduce(values, dist.ReduceOp.MAX, group=self.group)
        return values


@contextlib.contextmanager
def join_ranks(job: Job, launch: Launch | None) -> Iterator[Ranks]:
    """Join the job's other processes, with this one's device as the current one."""
    device = _choose_device(job, launch)
    with on_device(device):
        if job.engine == "local":
            yield Ranks(device)
            return
        # TorchRec needs a process group even for one process.
        _init_process_group(job, launch, "nccl" if device.type == "cuda" else "gloo")
        group = dist.new_group(backend="gloo")
        ranks = Ranks(device, dist.get_rank(), dist.get_world_size(), group)
        try:
            if launch and launch.launcher != TORCHRUN:
                _publish_ranks_per_host(launch, ranks)
            yield ranks
        except BaseException:
            # With other ranks, this could wait for a collective that they never join.
            if ranks.size == 1:
                dist.destroy_process_group()
            raise
        dist.destroy_process_group()


def _choose_device(job: Job, launch: Launch | None) -> torch.device:
    if job.device == "cpu" or (job.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = launch.local_rank if launch else 0
    count = torch.cuda.device_count()
    if index >= count:
        raise InvalidValueError(
            f"device: this process needs GPU {index}, but torch finds {count} GPUs; start one "
            "process for each GPU and let each see all of its host's, or set device=cpu"
        )
    return torch.device("cuda", index)


def _init_process_group(job: Job, launch: Launch | None, backend: str) -> None:
    if launch is None or launch.size == 1:
        start_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    elif launch.launcher == TORCHRUN and launch.first_host and launch.port is not None:
        start_process_group(backend)
    else:
        store = _meet(job, launch)
        start_process_group(backend, store=store, rank=launch.rank, world_size=launch.size)


def _meet(job: Job, launch: Launch) -> dist.Store:
    """The store through which the ranks find each other, where the launcher provides none."""
    if launch.first_host is None:
        raise InvalidValueError(
            f"this is one of {launch.size} ranks, and nothing says where rank 0 runs: set "
            "MASTER_ADDR to the name of its host in every process"
        )
    # Jobs that share a host have different folders, so they seldom choose the same port.
    folder_hash = zlib.crc32(os.fsencode(job.output_dir.absolute()))
    port = launch.port or MEETING_PORTS[folder_hash % len(MEETING_PORTS)]
    is_first = launch.rank == 0
    if is_first:
        print(f"Waiting for {launch.size} ranks at {launch.first_host}:{port}", flush=True)
    try:
        return dist.TCPStore(launch.first_host, port, launch.size, is_first, MEETING_TIMEOUT)
    except dist.DistError as error:
        cause, _, _ = str(error).partition("\n")
        raise InvalidStateError(
            f"the {launch.size} ranks could not meet at {launch.first_host}:{port} ({cause}). "
            "MASTER_ADDR and MASTER_PORT choose another place. To run a separate job in each "
            "process, set engine=local"
        ) from error


def _publish_ranks_per_host(launch: Launch, ranks: Ranks) -> None:
    """Set torchrun's variables, from which TorchRec and the planner learn the hosts."""
    local_ranks = ranks.gather(launch.local_rank)
    ranks_per_host = max(local_ranks) + 1
    if local_ranks != list(range(ranks_per_host)) * (ranks.size // ranks_per_host):
        raise InvalidValueError(
            "every host must run the same number of ranks, numbered one after another, but "
            f"{launch.launcher} gave the ranks the local ranks {local_ranks}"
        )
    os.environ["LOCAL_RANK"] = str(launch.local_rank)
    os.environ["LOCAL_WORLD_SIZE"] = str(ranks_per_host)
