"""`sharded-tbe train`: set a job up, and hand it to the loop."""

import contextlib
import signal
from typing import Any

from planners import Plan, print_plan
from sharded_tbe._util.extras import require_torchrec
from sharded_tbe._util.files import writing
from sharded_tbe._util.launchers import TORCHRUN, Launch, find_launch
from sharded_tbe._util.ranks import on_first_rank, together
from sharded_tbe.errors import InvalidValueError
from sharded_tbe.jobs import output, signals
from sharded_tbe.jobs.config.job import Job
from sharded_tbe.jobs.data.job import JobData
from sharded_tbe.jobs.engines.base import Engine
from sharded_tbe.jobs.engines.local import LocalEngine
from sharded_tbe.jobs.models import build_model
from sharded_tbe.jobs.planning.job import plan_job
from sharded_tbe.jobs.ranks import Ranks, join_ranks
from sharded_tbe.jobs.training import resume, retention, saving
from sharded_tbe.jobs.training.loop import TrainLoop
from sharded_tbe.jobs.training.reporting import FirstRankReporter, Reporter
from sharded_tbe.jobs.training.resume import StartingPoint
from sharded_tbe.jobs.training.seeding import initialize
from sharded_tbe.jobs.training.trainer import Trainer


def train(job: Job) -> dict[str, Any] | signal.Signals:
    """Run a job. Returns what `metrics.json` holds, or the signal that stopped it early."""
    launch = find_launch()
    if job.engine == "local" and launch and launch.launcher != TORCHRUN:
        launch = None  # srun and mpirun can also start a separate job in each process.
    job = job.model_copy(update={"engine": _choose_engine(job, launch)})
    with signals.output_may_close():
        try:
            # A launcher repeats to its ranks the Ctrl-C that they may have had from the terminal.
            with (
                join_ranks(job, launch) as ranks,
                signals.stop_requests(interruptible=launch is None) as stop_requests,
            ):
                return _run(job, ranks, stop_requests)
        except signals.StoppedEarly as stop:
            print(f"Stopped by {stop.signal.name} before the first step, with nothing to save")
            return stop.signal


def _run(
    job: Job, ranks: Ranks, stop_requests: signals.StopRequests
) -> dict[str, Any] | signal.Signals:
    with contextlib.ExitStack() as stack:
        with together(ranks.group):
            dataset, model = stack.enter_context(JobData(job)), build_model(job)
        dataset.count_together(ranks.group)
        epoch_rows = dataset.rows("train")
        start = on_first_rank(lambda: _claim_output_dir(job, stack), ranks.group)
        with together(ranks.group):
            output.check_shared(job.output_dir)
            if ranks.is_first:
                dataset.save_counts()
        plan = plan_job(job, ranks.size, ranks.device, dataset)
        if ranks.is_first:
            print_plan(plan)
        trainer = Trainer(job, model, _build_engine(job, plan, ranks), ranks)
        if start.path:
            resume.load(trainer, start.path, start.progress.step)
        else:
            initialize(job, trainer.engine.shards())
        checkpoint_bytes = saving.checkpoint_bytes(trainer)

        # No result in output_dir has changed so far. From here on, a signal waits for a save.
        stop_requests.defer()
        reporter, step = Reporter(), start.progress.step
        with together(ranks.group):
            if ranks.is_first:
                _clear_output_dir(job, start)
                reporter = FirstRankReporter(job, step, epoch_rows * job.train.epochs)
                stack.callback(reporter.close)
                if warning := saving.small_disk_warning(job, checkpoint_bytes, step, epoch_rows):
                    reporter.warn(warning)
                if start.path and (warning := dataset.reading_warning(start.path, start.reading)):
                    reporter.warn(warning)
        if start.path:
            reporter.say(f"Resuming from step {step:,} in {job.output_dir}")
        return TrainLoop(trainer, dataset, reporter, start.progress, stop_requests).run()


def _choose_engine(job: Job, launch: Launch | None) -> str:
    engine = job.engine
    if engine == "auto":
        engine = "torchrec" if launch else "local"
    if engine != "local":
        require_torchrec(f"engine: {engine}")
    elif launch and launch.size > 1:
        raise InvalidValueError(
            f"engine: local runs in one process, not {launch.size}; set engine=torchrec"
        )
    return engine


def _claim_output_dir(job: Job, stack: contextlib.ExitStack) -> StartingPoint:
    """Lock `output_dir` until `stack` closes, and check that the job can use what is in it."""
    stack.enter_context(output.locked(job.output_dir))
    output.check_replaceable(job.output_dir, output.RESULTS, output.REPORTS)
    folder = retention.checkpoints_folder(job)
    with writing(folder):
        folder.mkdir(exist_ok=True)
    return resume.find_starting_point(job)


def _clear_output_dir(job: Job, start: StartingPoint) -> None:
    """Delete what earlier runs wrote and this one replaces."""
    if start.path:
        retention.delete_old(job)
    else:
        retention.delete_all(job)
    (job.output_dir / output.RESULTS).unlink(missing_ok=True)


def _build_engine(job: Job, plan: Plan, ranks: Ranks) -> Engine:
    if job.engine == "local":
        return LocalEngine(job, plan, ranks.device)
    # This imports TorchRec, which is optional.
    from sharded_tbe.jobs.engines.sharded import ShardedEngine

    return ShardedEngine(job, plan, ranks.device)
