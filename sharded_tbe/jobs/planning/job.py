"""A job in the planner's terms: its hardware, its tables, its ids and its dense model."""

import contextlib
import itertools
import math
from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import Tensor

from planners import DenseModel, Hardware, Plan, Profile, TableSpec, Training, make_plan
from planners.model.problem import check_table_count
from planners.search.scaling import Demand
from sharded_tbe._util.ranks import on_first_rank
from sharded_tbe.jobs.config.job import Job
from sharded_tbe.jobs.config.planner import PlannedTable
from sharded_tbe.jobs.data import Batch, Dataset
from sharded_tbe.jobs.data.batch import ids_by_feature
from sharded_tbe.jobs.data.job import JobData
from sharded_tbe.jobs.models.forward import BYTES_PER_SCORE, score_bytes
from sharded_tbe.jobs.models.stripes import Stripes
from sharded_tbe.jobs.planning.dense import PASSES, DenseSize, measure_dense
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
        return plan_demand(job_demand(job, hardware, dataset, may_allocate=True), hardware)

    return on_first_rank(work)


def job_hardware(job: Job, **stated: Any) -> Hardware:
    """This machine with the job's budgets, and with the `stated` fields of `Hardware`."""
    config = job.planner
    return Hardware.detect(
        job.embeddings.host_dir, hbm=config.hbm, host=config.host, costs=config.costs, **stated
    )


def job_demand(
    job: Job, hardware: Hardware, dataset: Dataset | None = None, *, may_allocate: bool
) -> Demand:
    """What the job asks of any hardware. The steps that are quick to check come first."""
    check_table_count(len(job.tables))
    constraints = table_constraints(job, hardware.ranks, follow_saved_plan=True)
    tables = _table_specs(job)
    dense = None
    if job.planner.dense is None or job.model.is_built_in:
        dense = measure_dense(job, may_allocate=may_allocate)
    profile = _profile(job, dataset)
    training_on = partial(_training, job, dense, profile, hardware.device == "cuda")
    return Demand(tables, training_on, profile, constraints)


def plan_demand(demand: Demand, hardware: Hardware) -> Plan:
    return make_plan(
        demand.tables,
        hardware,
        demand.training_on(hardware.ranks),
        profile=demand.profile,
        constraints=demand.constraints,
    )


def _profile(job: Job, dataset: Dataset | None) -> Profile | None:
    """The job's saved profile, or that of a sample of its batches. None if it reads no data."""
    config = job.planner
    if config.profile:
        return Profile.load(config.profile)
    if not config.sample_batches:
        return None
    dataset = dataset or JobData(job)
    table_rows = {name: table.rows for name, table in job.tables.items()}
    dynamic = [name for name, table in job.tables.items() if table.is_dynamic]
    with contextlib.closing(dataset.batches("train")) as batches:
        sample = itertools.islice(batches, config.sample_batches)
        ids = ((batch.rows, _ids_by_table(job, batch)) for batch in sample)
        profile = Profile.from_batches(table_rows, ids, dynamic=dynamic)
    return profile.model_copy(update={"population": dataset.rows("train")})


def _training(
    job: Job, dense: DenseSize | None, profile: Profile | None, on_gpu: bool, ranks: int
) -> Training:
    batch_size = math.ceil(job.data.batch_size / ranks)
    dense_bytes: int | None = job.planner.dense
    if dense is not None and dense_bytes is None:
        dense_bytes = _dense_bytes(job, dense, batch_size, on_gpu)
    epoch_rows = profile.population if profile else None
    return Training.model_validate(
        {
            "batch_size": batch_size,
            "global_batch_size": job.data.batch_size,
            "prefetch": job.train.prefetch,
            "deep_prefetch": job.train.deep_prefetch and job.train.prefetch == 1,
            "accumulate": job.train.accumulate,
            "cache_policy": job.embeddings.cache_policy,
            "examples": epoch_rows * job.train.epochs if epoch_rows else None,
            "dense_bytes": dense_bytes,
            "dense": _dense_model(job, dense),
        }
    )


def _table_specs(job: Job) -> list[TableSpec]:
    state_kinds = list(job.optimizer.tables.build().state.values())
    # An engine looks up each position of a sequence as a pooled feature of its own.
    lookups = Counter(Stripes(job).tables)
    # If any feature has weights, a batch has one for every id.
    weighted = job.has_id_weights
    rates, specs = job.table_rates, []
    for name, table in job.tables.items():
        stated = job.planner.tables.get(name, PlannedTable())
        bags_per_lookup = len(table.features) / lookups[name]
        spec = TableSpec(
            name=name,
            rows=table.rows,
            dim=table.dim,
            features=lookups[name],
            ids_per_bag=stated.ids_per_bag and stated.ids_per_bag * bags_per_lookup,
            skew=stated.skew,
            weight_bytes=getattr(torch, job.embeddings.dtype).itemsize,
            row_states=state_kinds.count("row"),
            element_states=state_kinds.count("element"),
            frozen=table.frozen,
            # The tables of each learning rate have a module of their own.
            group="" if rates[name] == job.optimizer.tables.lr else str(rates[name]),
            weighted=weighted,
            dynamic=table.is_dynamic,
            admit_after=table.admit_after,
            admission_counters=table.admission_counters,
        )
        specs.append(spec)
    return specs


def _ids_by_table(job: Job, batch: Batch) -> dict[str, Tensor]:
    ids = dict(zip(job.features, ids_by_feature(batch), strict=True))
    return {
        name: torch.cat([ids[feature] for feature in table.features])
        for name, table in job.tables.items()
    }


def _dense_bytes(job: Job, dense: DenseSize, batch_size: int, on_gpu: bool) -> int:
    """The device memory of the dense model in training."""
    parameter_bytes = (PARAMETER_COPIES + job.optimizer.dense.states) * dense.parameter_bytes
    activation_bytes = ACTIVATION_COPIES * dense.activation_bytes * batch_size
    if job.wants_graphs and on_gpu:
        activation_bytes *= 2  # The graph keeps its own while a short batch runs eagerly.
    return parameter_bytes + int(activation_bytes) + score_bytes(job, batch_size)


def _dense_model(job: Job, dense: DenseSize | None) -> DenseModel | None:
    stated_rate = job.planner.dense_examples_per_s
    if dense is None:
        return DenseModel(examples_per_s=stated_rate) if stated_rate else None
    # In retrieval each score is a dot product of two vectors, about as wide as the widest row.
    scores = score_bytes(job, 1) / BYTES_PER_SCORE
    score_flops = PASSES * 2 * scores * max(job.feature_dims.values())
    fields = {
        "flops": dense.flops + score_flops,
        "precision": job.train.precision,
        "examples_per_s": stated_rate,
        "gradient_bytes": dense.parameter_bytes,
    }
    return DenseModel.model_validate(fields)
