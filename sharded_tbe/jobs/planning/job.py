"""A job in the planner's terms: its hardware, its tables, its ids and its dense model."""

import contextlib
import itertools
import math
from typing import Any

import torch
from torch import Tensor

from planners import Constraint, Hardware, Plan, Profile, TableSpec, Training, make_plan
from sharded_tbe._util.ranks import on_first_rank
from sharded_tbe.jobs.config.job import Job
from sharded_tbe.jobs.config.planner import PlannedTable
from sharded_tbe.jobs.data import Batch, Dataset
from sharded_tbe.jobs.data.batch import ids_by_feature
from sharded_tbe.jobs.data.job import JobData
from sharded_tbe.jobs.models import build_model
from sharded_tbe.jobs.models.forward import TRIAL_ROWS, trial_forward
from sharded_tbe.jobs.planning.pins import table_constraints

# Beside its optimizer state, a parameter has its value, its gradient, and a temporary copy for the
# update or for the average over ranks.
PARAMETER_COPIES = 3
# An activation has a gradient of its own size.
ACTIVATION_COPIES = 2


def plan_job(
    job: Job, world_size: int, device: torch.device, dataset: Dataset | None = None
) -> Plan:
    """The plan for training on these ranks. In a process group, call it on every rank."""

    def work() -> Plan:
        hardware = job_hardware(job, ranks=world_size, device=device.type)
        constraints = table_constraints(job, hardware.ranks, follow_saved_plan=True)
        return make_job_plan(job, hardware, job_profile(job, dataset), constraints)

    return on_first_rank(work)


def job_hardware(job: Job, **stated: Any) -> Hardware:
    """This machine with the job's budgets, and with the `stated` fields of `Hardware`."""
    config = job.planner
    return Hardware.detect(
        job.embeddings.host_dir, hbm=config.hbm, host=config.host, costs=config.costs, **stated
    )


def job_profile(job: Job, dataset: Dataset | None = None) -> Profile | None:
    """The job's saved profile, or that of a sample of its batches. None if it reads no data."""
    config = job.planner
    if config.profile:
        return Profile.load(config.profile)
    if not config.sample_batches:
        return None
    dataset = dataset or JobData(job)
    table_rows = {name: table.rows for name, table in job.tables.items()}
    with contextlib.closing(dataset.batches("train")) as batches:
        sample = itertools.islice(batches, config.sample_batches)
        ids = ((batch.rows, _ids_by_table(job, batch)) for batch in sample)
        profile = Profile.from_batches(table_rows, ids)
    return profile.model_copy(update={"population": dataset.rows("train")})


def make_job_plan(
    job: Job, hardware: Hardware, profile: Profile | None, constraints: dict[str, Constraint]
) -> Plan:
    batch_size = math.ceil(job.data.batch_size / hardware.ranks)
    dense_bytes: int | None = job.planner.dense
    if dense_bytes is None:
        dense_bytes = _dense_bytes(job, batch_size, hardware)
    epoch_rows = profile.population if profile else None
    training = Training.model_validate(
        {
            "batch_size": batch_size,
            "prefetch": job.train.prefetch,
            "accumulate": job.train.accumulate,
            "cache_policy": job.embeddings.cache_policy,
            "examples": epoch_rows * job.train.epochs if epoch_rows else None,
            "dense_bytes": dense_bytes,
        }
    )
    tables = [_table_spec(job, name) for name in job.tables]
    return make_plan(tables, hardware, training, profile=profile, constraints=constraints)


def _table_spec(job: Job, name: str) -> TableSpec:
    table, stated = job.tables[name], job.planner.tables.get(name, PlannedTable())
    state_kinds = list(job.optimizer.tables.build().state.values())
    return TableSpec(
        name=name,
        rows=table.rows,
        dim=table.dim,
        features=len(table.features),
        ids_per_bag=stated.ids_per_bag,
        skew=stated.skew,
        weight_bytes=getattr(torch, job.embeddings.dtype).itemsize,
        row_states=state_kinds.count("row"),
        element_states=state_kinds.count("element"),
        frozen=table.frozen,
    )


def _ids_by_table(job: Job, batch: Batch) -> dict[str, Tensor]:
    ids = dict(zip(job.features, ids_by_feature(batch), strict=True))
    return {
        name: torch.cat([ids[feature] for feature in table.features])
        for name, table in job.tables.items()
    }


def _dense_bytes(job: Job, batch_size: int, hardware: Hardware) -> int:
    """The device memory of the dense model in training, from a trial forward on the CPU."""
    model = build_model(job)
    # Sizes go by the address of their storage, so that views of one tensor count once.
    parameters = {p.untyped_storage().data_ptr(): p.nbytes for p in model.parameters()}
    activations = {}

    def record(tensor: Tensor) -> Tensor:
        if tensor.layout != torch.strided:
            return tensor  # It has no one storage. As a rule it is a constant, such as a graph.
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in parameters:
            activations[storage.data_ptr()] = storage.nbytes()
        return tensor

    with (
        torch.random.fork_rng(devices=[]),
        torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor),
    ):
        trial_forward(job, model)
    parameter_bytes = (PARAMETER_COPIES + job.optimizer.dense.states) * sum(parameters.values())
    trial_bytes = ACTIVATION_COPIES * sum(activations.values())
    if job.wants_graphs and hardware.device == "cuda":
        trial_bytes *= 2  # The graph keeps its own while a short batch runs eagerly.
    return parameter_bytes + trial_bytes * batch_size // TRIAL_ROWS
