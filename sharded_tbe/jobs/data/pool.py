"""How many workers a rank reads with."""

import pyarrow as pa

from sharded_tbe._util.launchers import launched_ranks, launched_ranks_per_host
from sharded_tbe._util.memory import core_limit
from sharded_tbe.jobs.config.data import DataConfig
from sharded_tbe.jobs.data.parallel.workers import Workers

# Less data than this is read in less time than processes take to start.
MIN_BYTES_FOR_PROCESSES = 2**24
MAX_DEFAULT_PROCESSES = 32
# One core in this many is left to the train loop.
CORES_PER_SPARE_CORE = 8


def workers_for(config: DataConfig, data_bytes: int) -> Workers:
    """The pool for data that takes `data_bytes` on the disk, or would."""
    cores = max(core_limit() // launched_ranks_per_host(launched_ranks()), 1)
    processes = config.processes
    if processes is None and data_bytes >= MIN_BYTES_FOR_PROCESSES:
        processes = min(cores - cores // CORES_PER_SPARE_CORE, MAX_DEFAULT_PROCESSES)
    if not processes:
        return Workers(config.workers, use_processes=False)
    # Arrow's threads decode Parquet. It counts them by OMP_NUM_THREADS, which torchrun sets to 1.
    pa.set_cpu_count(max(pa.cpu_count(), min(processes, cores)))
    return Workers(processes, use_processes=True)
