"""How many ranks the launcher started (torchrun, mpirun or srun), and how many share a host."""

import os
import re
from collections.abc import Iterable

import torch.distributed as dist

from sharded_tbe.errors import InvalidValueError

# torchrun's variable comes first, because mpirun or srun may have started torchrun itself. Slurm's
# SLURM_NTASKS would not do, as the single process of an sbatch script has it too.
RANKS_VARIABLES = (
    "WORLD_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "MV2_COMM_WORLD_SIZE",
    "SLURM_STEP_NUM_TASKS",
)
# TorchRec reads the same variables in the same order: torchrun's, then those of three MPIs.
RANKS_PER_HOST_VARIABLES = (
    "LOCAL_WORLD_SIZE",
    "MPI_LOCALNRANKS",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MV2_COMM_WORLD_LOCAL_SIZE",
)
# This is what TorchRec assumes when none of them is set.
_USUAL_RANKS_PER_HOST = 8


def launched_ranks() -> int:
    """The number of ranks in this process's job, which is 1 outside a launcher."""
    if dist.is_initialized():
        return dist.get_world_size()
    return _first_count(RANKS_VARIABLES) or 1


def launched_ranks_per_host(ranks: int) -> int:
    """How many of `ranks` ranks share a host. Outside a launcher, all of them do."""
    per_host = _first_count(RANKS_PER_HOST_VARIABLES)
    if per_host is None:
        if launched_ranks() == 1:
            return ranks
        per_host = _slurm_ranks_per_host() or _USUAL_RANKS_PER_HOST
        per_host = min(per_host, launched_ranks())
    # TorchRec takes ranks that do not fill equal hosts to be on one host.
    return per_host if ranks <= per_host or ranks % per_host == 0 else ranks


def _first_count(variables: Iterable[str]) -> int | None:
    """The number in the first of these environment variables that is set."""
    for variable in variables:
        if text := os.environ.get(variable, "").strip():
            if not re.fullmatch(r"[1-9][0-9]{0,9}", text):
                raise InvalidValueError(
                    f"the environment variable {variable} must be a number of ranks, not {text!r}"
                )
            return int(text)
    return None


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
