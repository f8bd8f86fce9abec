"""From a job's `model` section to a module."""

from torch import nn

from sharded_tbe.jobs.config.job import Job
from sharded_tbe.models.building import build


def build_model(job: Job) -> nn.Module:
    """The job's dense model, whose initial weights depend only on the job's seed."""
    return build(job.model.description, job.data.num_dense, job.feature_dims, job.seed)
