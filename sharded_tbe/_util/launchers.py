"""Which launcher started this process, if any, as its environment variables tell."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch.distributed as dist

from sharded_tbe.errors import InvalidValueError

TORCHRUN, MPIRUN, SRUN = "torchrun", "mpirun", "srun"
LOOPBACK = "127.0.0.1"
MAX_PORT = 65_535
# This is what TorchRec assumes when no variable tells it.
_USUAL_RANKS_PER_HOST = 8


class LauncherVariables(NamedTuple):
    """The names of the environment variables in which a launcher describes a process."""

    launcher: str
    rank: str
    size: str
    local_rank: str
    local_size: str | None = None


# The first match counts. A launcher comes before those that it may itself be started by.
_LAUNCHERS = (
    LauncherVariables(TORCHRUN, "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    # Open MPI.
    LauncherVariables(
        MPIRUN,
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    # MPICH and Intel MPI.
    LauncherVariables(MPIRUN, "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    # MVAPICH.
    LauncherVariables(
        MPIRUN,
        "MV2_COMM_WORLD_RANK",
        "MV2_COMM_WORLD_SIZE",
        "MV2_COMM_WORLD_LOCAL_RANK",
        "MV2_COMM_WORLD_LOCAL_SIZE",
    ),
    # Not SLURM_NTASKS, which the single process of an sbatch script has too.
    LauncherVariables(SRUN, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)


@dataclass(frozen=True)
class Launch:
    """This process's place among those that a launcher started."""

    launcher: str
    rank: int
    size: int
    local_rank: int
    first_host: str | None  # The address of rank 0's host, if anything tells it.
    port: int | None  # The port that the user chose for the ranks to meet on.


def find_launch() -> Launch | None:
    """None for a process on its own, which includes the only task of srun or mpirun."""
    for names in _LAUNCHERS:
        if not _describes_this_process(names):
            continue
        size = _number(names.size, 1)
        if size == 1 and names.launcher != TORCHRUN:
            return None
        return Launch(
            launcher=names.launcher,
            rank=_number(names.rank, 0, size - 1),
            size=size,
            local_rank=_number(names.local_rank, 0) if names.local_rank in os.environ else 0,
            first_host=os.environ.get("MASTER_ADDR") or _first_host(names, size),
            port=_number("MASTER_PORT", 0, MAX_PORT) if "MASTER_PORT" in os.environ else None,
        )
    return None


def launched_ranks() -> int:
    """The number of ranks in this process's job, which is 1 outside a launcher."""
    if dist.is_initialized():
        return dist.get_world_size()
    return _first_count(names.size for names in _LAUNCHERS) or 1


def launched_ranks_per_host(ranks: int) -> int:
    """How many of `ranks` ranks share a host. Outside a launcher, all of them do."""
    per_host = _first_count(names.local_size for names in _LAUNCHERS if names.local_size)
    if per_host is None:
        if launched_ranks() == 1:
            return ranks
        per_host = _slurm_ranks_per_host() or _USUAL_RANKS_PER_HOST
        per_host = min(per_host, launched_ranks())
    # TorchRec takes ranks that do not fill equal hosts to be on one host.
    return per_host if ranks <= per_host or ranks % per_host == 0 else ranks


def _first_count(variables: Iterable[str]) -> int | None:
    """The number in the first of these environment variables that is set."""
    return next((_number(name, 1) for name in variables if os.environ.get(name)), None)


def _slurm_ranks_per_host() -> int | None:
    """The tasks on each node, if srun started one task for each rank on equal nodes."""
    # Slurm writes 4 tasks on each of 2 nodes as `4(x2)`.
    layout = re.fullmatch(
        r"(?P<tasks>\d+)(\(x(?P<nodes>\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    )
    if layout is None:
        return None
    tasks, nodes = int(layout["tasks"]), int(layout["nodes"] or 1)
    return tasks if tasks * nodes == launched_ranks() else None


def _describes_this_process(names: LauncherVariables) -> bool:
    # srun sets MPICH's rank and size but not its local rank, so that one is needed too. Scripts
    # that set torchrun's variables by hand leave it out when each host has one rank.
    needed = {names.rank, names.size}
    if names.launcher != TORCHRUN:
        needed.add(names.local_rank)
    return needed <= os.environ.keys()


def _first_host(names: LauncherVariables, size: int) -> str | None:
    if names.launcher == SRUN:
        if os.environ.get("SLURM_STEP_NUM_NODES") == "1":
            return LOOPBACK
        # The first of "gpu[07-09,12],cpu3" is gpu07.
        hosts = re.sub(r"\[(\d+)[^\]]*\]", r"\1", os.environ.get("SLURM_STEP_NODELIST", ""))
        return hosts.partition(",")[0] or None
    if names.local_size and os.environ.get(names.local_size) == str(size):
        return LOOPBACK
    return None


def _number(variable: str, low: int, high: int = 2**31 - 1) -> int:
    text = os.environ[variable].strip()
    if not re.fullmatch(r"[0-9]{1,10}", text) or not low <= int(text) <= high:
        raise InvalidValueError(
            f"the environment variable {variable} must be a whole number from {low:,} to "
            f"{high:,}, not {text!r}"
        )
    return int(text)
