"""What can go wrong with a job's checkpoints: diverged weights, a small disk and a slow one."""

import math
import os
import shutil

from sharded_tbe._util.memory import format_bytes
from sharded_tbe._util.ranks import together
from sharded_tbe.jobs import divergence
from sharded_tbe.jobs.config.job import Job
from sharded_tbe.jobs.training import retention
from sharded_tbe.jobs.training.trainer import Trainer

# torchrun kills its ranks this long after it has passed a signal on, unless it is told otherwise.
GRACE_SECONDS = 30
GRACE_VARIABLE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"


def check_finite(trainer: Trainer, step: int) -> None:
    """Raise on every rank if a checkpoint would hold a value that is not finite."""
    with together(trainer.ranks.group):
        divergence.check_tables(trainer.engine.shards(), step)
        divergence.check_dense_model(trainer.model, step)
        divergence.check_optimizer(trainer.optimizer, step)


def checkpoint_bytes(trainer: Trainer) -> int:
    """The size of the tensors in one checkpoint. Every rank must call it."""
    own_tables = sum(
        tensor.nbytes
        for shard in trainer.engine.shards()
        for tensor in (shard.weight, *shard.state.values())
    )
    parameters = sum(parameter.nbytes for parameter in trainer.model.parameters())
    saved = trainer.model.state_dict().keys()
    buffers = sum(buffer.nbytes for name, buffer in trainer.model.named_buffers() if name in saved)
    dense = parameters * (1 + trainer.job.optimizer.dense.states) + buffers
    return sum(trainer.ranks.gather(own_tables)) + dense


def small_disk_warning(job: Job, size: int, step: int, epoch_rows: int) -> str | None:
    """What to say if checkpoints of `size` bytes will not fit, for a job that is at `step`."""
    folder = retention.checkpoints_folder(job)
    existing = min(len(retention.saved_checkpoints(job)), job.checkpoint.keep)
    # An old checkpoint is deleted only once the one that replaces it is whole.
    most_at_once = job.checkpoint.keep + 1
    added = min(_saves_to_come(job, step, epoch_rows), most_at_once - existing)
    free = shutil.disk_usage(folder).free
    if added * size <= free:
        return None
    return (
        f"the job's checkpoints will not fit. It needs room for {added} of {format_bytes(size)} "
        f"each, and the disk of {folder} has {format_bytes(free)} free. Free some space before "
        "they are due, lower checkpoint.keep, or choose another output_dir."
    )


def slow_save_warning(seconds: float) -> str | None:
    """What to say if a save that takes this long would not finish after a signal."""
    stated = os.environ.get(GRACE_VARIABLE, "")
    grace = int(stated) if stated.isdecimal() else GRACE_SECONDS
    if seconds <= grace:
        return None
    return (
        f"the checkpoint took {seconds:,.1f} s, and torchrun kills a job {grace} s after a signal, "
        f"so a preempted job may not finish its last one. Raise {GRACE_VARIABLE} and your "
        "scheduler's grace period, and set checkpoint.every."
    )


def _saves_to_come(job: Job, step: int, epoch_rows: int) -> int:
    """The checkpoints that a job will write after `step`. A signal can always ask for one."""
    batches = math.ceil(epoch_rows / job.data.batch_size) * job.train.epochs
    last_step = math.ceil(batches / job.train.accumulate)
    last_step = min(last_step, job.train.max_steps or last_step)
    if last_step <= step:
        return 0
    every = job.checkpoint.every
    periodic = last_step // every - step // every if every else 0
    ends_on_periodic = every is not None and last_step % every == 0
    final = 1 if job.checkpoint.at_end and not ends_on_periodic else 0
    return max(periodic + final, 1)
