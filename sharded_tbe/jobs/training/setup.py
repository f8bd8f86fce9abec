"""What `train` and `evaluate` both begin with: the engine, the ranks, the data and the tables."""

import contextlib

from torch import nn

from planners import Plan, print_plan
from sharded_tbe._util.extras import require_torchrec
from sharded_tbe._util.launchers import TORCHRUN, Launch, find_launch
from sharded_tbe._util.ranks import together
from sharded_tbe.errors import InvalidValueError
from sharded_tbe.jobs.config.job import Job
from sharded_tbe.jobs.data.files import FileSelection
from sharded_tbe.jobs.data.job import JobData
from sharded_tbe.jobs.engines.base import Engine
from sharded_tbe.jobs.engines.local import LocalEngine
from sharded_tbe.jobs.planning.job import plan_job
from sharded_tbe.jobs.ranks import Ranks
from sharded_tbe.jobs.training.trainer import Trainer


def with_engine(job: Job) -> tuple[Job, Launch | None]:
    """The job with the engine that will run it, and how its processes were launched."""
    launch = find_launch()
    if job.engine == "local" and launch and launch.launcher != TORCHRUN:
        launch = None  # srun and mpirun can also start a separate job in each process.
    engine = job.engine
    if engine == "auto":
        engine = "torchrec" if launch else "local"
    if engine != "local":
        require_torchrec(f"engine: {engine}")
    elif launch and launch.size > 1:
        raise InvalidValueError(
            f"engine: local runs in one process, not {launch.size}; set engine=torchrec"
        )
    return job.model_copy(update={"engine": engine}), launch


def open_data(
    job: Job, selection: FileSelection | None, ranks: Ranks, stack: contextlib.ExitStack
) -> JobData:
    """The job's rows, counted. Their workers last until `stack` closes."""
    with together(ranks.group):
        dataset = stack.enter_context(JobData(job, selection))
    dataset.count_together(ranks.group)
    return dataset


def build_trainer(job: Job, model: nn.Module, dataset: JobData, ranks: Ranks) -> Trainer:
    """Plan the tables, show the plan, and allocate them. Their rows are not set yet."""
    plan = plan_job(job, ranks.size, ranks.device, dataset)
    if ranks.is_first:
        print_plan(plan)
    return Trainer(job, model, _build_engine(job, plan, ranks), ranks, plan.training.prefetch)


def _build_engine(job: Job, plan: Plan, ranks: Ranks) -> Engine:
    if job.engine == "local":
        return LocalEngine(job, plan, ranks.device)
    # This imports TorchRec, which is optional.
    from sharded_tbe.jobs.engines.sharded import ShardedEngine

    return ShardedEngine(job, plan, ranks.device)
