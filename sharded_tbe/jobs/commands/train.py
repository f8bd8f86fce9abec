"""`sharded-tbe train`: set a job up, and hand it to the loop."""

import contextlib
import signal
from typing import Any

from planners import Plan, print_plan
from sharded_tbe._util.extras import require_torchrec
from sharded_tbe.jobs.commands.plan import plan_job
from sharded_tbe.jobs.config.job import Job
from sharded_tbe.jobs.data import Dataset
from sharded_tbe.jobs.engines.base import Engine, initialize
from sharded_tbe.jobs.engines.local import LocalEngine
from sharded_tbe.jobs.models import build_model
from sharded_tbe.jobs.ranks import Ranks, choose_device, join_ranks, launched_ranks
from sharded_tbe.jobs.training import resume
from sharded_tbe.jobs.training.loop import Loop
from sharded_tbe.jobs.training.reporting import Reporter, Silent
from sharded_tbe.jobs.training.trainer import Trainer


def train(job: Job) -> dict[str, Any] | signal.Signals:
    """Run a job. Returns what `metrics.json` holds, or the signal that stopped it early."""
    job = job.model_copy(update={"engine": _choose_engine(job)})
    with contextlib.ExitStack() as stack:
        ranks = stack.enter_context(join_ranks(choose_device(job.device), job.engine != "local"))
        with ranks.together():
            dataset, model = Dataset(job.data, job.feature_rows), build_model(job)
            dataset.rows("train")
            if ranks.rank == 0:
                stack.enter_context(resume.own_output_dir(job))
            resumed, progress = resume.find_resume(job)
        plan = plan_job(job, ranks.size, ranks.device, dataset)
        if ranks.rank == 0:
            print_plan(plan)
        trainer = Trainer(job, model, _build_engine(job, plan, ranks), ranks)
        if resumed:
            resume.load(trainer, resumed)
        else:
            initialize(job, trainer.engine.shards())
        reporter: Reporter | Silent = Silent()
        with ranks.together():
            if ranks.rank == 0:
                resume.prune(job, job.checkpoint.keep if resumed else 0)
                (job.output_dir / "metrics.json").unlink(missing_ok=True)
                rows = dataset.rows("train") * job.train.epochs
                reporter = stack.enter_context(
                    contextlib.closing(Reporter(job, progress.step, rows))
                )
        return Loop(trainer, dataset, reporter, progress).run()


def _choose_engine(job: Job) -> str:
    launched = launched_ranks()
    engine = job.engine if job.engine != "auto" else "torchrec" if launched else "local"
    if engine != "local":
        require_torchrec(f"engine: {engine}")
    elif launched > 1:
        raise ValueError(f"engine: local runs in one process, not {launched}; set engine=torchrec")
    return engine


def _build_engine(job: Job, plan: Plan, ranks: Ranks) -> Engine:
    if job.engine == "local":
        return LocalEngine(job, plan, ranks.device)
    from sharded_tbe.jobs.engines.sharded import ShardedEngine

    return ShardedEngine(job, plan, ranks.device)
