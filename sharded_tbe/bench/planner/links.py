"""Measures the all-to-all between the ranks that torchrun has started."""

import statistics

import torch
import torch.distributed as dist

from sharded_tbe._util.devices import on_device
from sharded_tbe._util.launchers import TORCHRUN, Launch, launched_ranks_per_host
from sharded_tbe._util.ranks import start_process_group
from sharded_tbe.bench.harness.timing import Timing, clock
from sharded_tbe.errors import InvalidStateError, InvalidValueError

# What each rank sends in one exchange: about the pooled vectors of a batch.
_SENT_BYTES = {"cuda": 2**27, "cpu": 2**23}


def measure_links(launch: Launch, timing: Timing) -> dict[str, float]:
    """The `Costs` of the links that these ranks have. Every rank must call it."""
    if launch.launcher != TORCHRUN:
        raise InvalidValueError(
            f"bench calibrate measures links only under torchrun, not {launch.launcher}"
        )
    device = timing.device
    if device.type == "cuda":
        if launch.local_rank >= torch.cuda.device_count():
            raise InvalidValueError(
                f"rank {launch.rank} needs GPU {launch.local_rank}, but torch finds "
                f"{torch.cuda.device_count()}: start one process for each GPU"
            )
        device = torch.device("cuda", launch.local_rank)
    with on_device(device):
        start_process_group("nccl" if device.type == "cuda" else "gloo")
        peers = peers_by_link(launch.rank, launch.size, launched_ranks_per_host(launch.size))
        speeds = {name: _gb_s(others, device, timing) for name, others in peers.items()}
        dist.destroy_process_group()
    return speeds


def peers_by_link(rank: int, ranks: int, ranks_per_host: int) -> dict[str, list[int]]:
    """The other ranks that `rank` reaches over each link, by the name of that link's constant."""
    host = rank // ranks_per_host
    others = [other for other in range(ranks) if other != rank]
    peers = {
        "intra_host_gb_s": [other for other in others if other // ranks_per_host == host],
        "inter_host_gb_s": [other for other in others if other // ranks_per_host != host],
    }
    return {name: each for name, each in peers.items() if each}


def _gb_s(peers: list[int], device: torch.device, timing: Timing) -> float:
    """What the slowest rank sends in a second, while all ranks exchange with their `peers`."""
    values_per_peer = _SENT_BYTES[device.type] // torch.float32.itemsize // len(peers)
    splits = [values_per_peer * (rank in peers) for rank in range(dist.get_world_size())]
    sent = torch.full((sum(splits),), float(dist.get_rank()), device=device)
    received = torch.full_like(sent, -1)

    def exchange() -> None:
        for _ in range(timing.steps):
            dist.all_to_all_single(received, sent, splits, splits)

    def slowest(value: float) -> float:
        shared = torch.tensor(value, device=device)
        dist.all_reduce(shared, dist.ReduceOp.MAX)
        return shared.item()

    # The first round also connects the ranks. Agreeing on each time starts the next together.
    _, *times = (
        slowest(clock(exchange, timing.steps, device).wall) for _ in range(1 + timing.rounds)
    )
    senders = torch.tensor(peers, device=device)[:, None]
    if slowest(float((received.view(len(peers), -1) != senders).any())):
        raise InvalidStateError("the all-to-all delivered other values than were sent")
    return float(f"{sent.nbytes / statistics.median(times) / 1e6:.3g}")
