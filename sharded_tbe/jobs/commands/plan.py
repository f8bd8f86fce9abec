"""From a job to its plan, and the `plan` command."""

import contextlib
import itertools
from typing import Any

import torch
from rich.console import Console

from planners import (
    Constraint,
    Hardware,
    Plan,
    Profile,
    TableSpec,
    Training,
    load_plan,
    make_plan,
    print_plan,
)
from sharded_tbe._util.checks import check_names
from sharded_tbe._util.ranks import on_first_rank
from sharded_tbe.jobs.config.job import Job
from sharded_tbe.jobs.config.planner import PlannedTable
from sharded_tbe.jobs.data import Batch, Dataset
from sharded_tbe.jobs.models import build_model

_DENSE_STATES = {"sgd": 1, "adagrad": 1, "adam": 2, "adamw": 2}  # SGD's is its momentum
_PROBE_ROWS = 16


def plan_job(
    job: Job, world_size: int, device: torch.device, dataset: Dataset | None = None
) -> Plan:
    """The plan for training on these ranks. In a process group, call it on every rank."""

    def work() -> Plan:
        hardware = _hardware(job, ranks=world_size, device=device.type)
        pins = _constraints(job, hardware, saved=True)
        return _plan(job, hardware, _profile(job, dataset), pins)

    return on_first_rank(work)


def plan_command(job: Job) -> None:
    """Print the job's plan, and write it into `output_dir` with its report and profile."""
    from planners.report import write_report

    config, console = job.planner, Console()
    device = config.device or (None if job.device == "auto" else job.device)
    hardware = _hardware(
        job, ranks=config.ranks, ranks_per_host=config.ranks_per_host, device=device
    )
    pins = _constraints(job, hardware, saved=True)
    with console.status("Planning"):
        profile = _profile(job)
        plan = _plan(job, hardware, profile, pins)
    print_plan(plan, console)
    written = [job.output_dir / "plan.yaml", job.output_dir / "plan.html"]
    if config.plan and written[0].exists() and written[0].samefile(config.plan):
        del written[0]  # it holds the user's edits
    else:
        plan.save(written[0])
    with console.status("Planning other budgets for the report"):
        unsaved = _constraints(job, hardware, saved=False)
        write_report(plan, written[-1], profile=profile, constraints=unsaved)
    if profile and not config.profile:
        written.append(job.output_dir / "profile.json")
        profile.save(written[-1])
    console.print(
        f"Wrote {', '.join(map(str, written))}", markup=False, highlight=False, soft_wrap=True
    )


def _hardware(job: Job, **stated: Any) -> Hardware:
    config = job.planner
    budgets = {"hbm": config.hbm, "host": config.host, "costs": config.costs}
    return Hardware.detect(job.embeddings.host_dir, **budgets, **stated)


def _plan(
    job: Job, hardware: Hardware, profile: Profile | None, pins: dict[str, Constraint]
) -> Plan:
    states = list(job.optimizer.tables.build().state.values())
    tables = [
        TableSpec(
            name=name,
            rows=table.rows,
            dim=table.dim,
            features=len(table.features),
            ids_per_bag=job.planner.tables.get(name, PlannedTable()).ids_per_bag,
            skew=job.planner.tables.get(name, PlannedTable()).skew,
            weight_bytes=getattr(torch, job.embeddings.dtype).itemsize,
            row_states=states.count("row"),
            element_states=states.count("element"),
            frozen=table.frozen,
        )
        for name, table in job.tables.items()
    ]
    batch_size, dense = -(-job.data.batch_size // hardware.ranks), job.planner.dense
    training = Training.model_validate(
        {
            "batch_size": batch_size,
            "prefetch": job.train.prefetch,
            "accumulate": job.train.accumulate,
            "cache_policy": job.embeddings.cache_policy,
            "examples": profile and profile.population and profile.population * job.train.epochs,
            "dense_bytes": _dense_bytes(job, batch_size) if dense is None else dense,
        }
    )
    return make_plan(tables, hardware, training, profile=profile, constraints=pins)


def _constraints(job: Job, hardware: Hardware, saved: bool) -> dict[str, Constraint]:
    """Each table's pins: from `tables`, from `planner.tables`, and if `saved`, `planner.plan`."""
    config = job.planner
    check_names("planner.tables", config.tables, job.tables, "table")
    loaded = load_plan(config.plan, hardware.ranks) if saved and config.plan else {}
    check_names(str(config.plan), loaded, job.tables, "table")
    constraints = {}
    for name, table in job.tables.items():
        placement = None if table.placement == "auto" else table.placement
        fraction = table.cache_fraction if placement in (None, "cached") else None
        sources = {
            f"tables.{name}": {"placement": placement, "cache_fraction": fraction},
            f"planner.tables.{name}": _stated(config.tables.get(name)),
            str(config.plan): _stated(loaded.get(name)),
        }
        pins: dict[str, Any] = {}
        for source, stated in sources.items():
            for key, value in stated.items():
                if value is None or (isinstance(pins.get(key), tuple) and value in pins[key]):
                    pins[key] = pins.get(key) if value is None else value
                elif pins.get(key) in (None, value):
                    pins[key] = value
                else:
                    raise ValueError(
                        f"table {name!r}: {source} sets {key} to {value}, but the job also sets "
                        f"it to {pins[key]}; remove one"
                    )
        if (
            pins["cache_fraction"]
            and "cached" not in Constraint(placement=pins["placement"]).placements
        ):
            raise ValueError(
                f"table {name!r}: cache_fraction needs placement cached, not {pins['placement']}"
            )
        constraints[name] = Constraint(**{"sharding": config.shardings, **pins})
    return constraints


def _stated(pin: Constraint | None) -> dict[str, Any]:
    fields = set(Constraint.model_fields)
    return pin.model_dump(include=fields, exclude_defaults=True) if pin else {}


def _profile(job: Job, dataset: Dataset | None = None) -> Profile | None:
    config = job.planner
    if config.profile:
        return Profile.load(config.profile)
    if not config.sample_batches:
        return None

    def by_table(batch: Batch) -> tuple[int, dict[str, torch.Tensor]]:
        counts = batch.lengths.view(len(job.features), -1).sum(1).tolist()
        ids = dict(zip(job.features, batch.indices.split(counts), strict=True))
        return batch.rows, {
            n: torch.cat([ids[f] for f in t.features]) for n, t in job.tables.items()
        }

    dataset = dataset or Dataset(job.data, job.feature_rows)
    rows = {name: table.rows for name, table in job.tables.items()}
    with contextlib.closing(dataset.batches("train")) as batches:
        sample = itertools.islice(batches, config.sample_batches)
        profile = Profile.from_batches(rows, map(by_table, sample))
    return profile.model_copy(update={"population": dataset.rows("train")})


def _dense_bytes(job: Job, batch_size: int) -> int:
    """Parameters, gradients and optimizer state, and twice the activations of a trial forward."""
    model = build_model(job)
    weights = {p.untyped_storage().data_ptr(): p.nbytes for p in model.parameters()}
    saved = {}

    def record(tensor: torch.Tensor) -> torch.Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    dense = torch.zeros(_PROBE_ROWS, job.data.num_dense)
    pooled = torch.zeros(_PROBE_ROWS, sum(job.feature_dims.values()), requires_grad=True)
    with (
        torch.random.fork_rng(devices=[]),
        torch.autograd.graph.saved_tensors_hooks(record, lambda t: t),
    ):
        model(dense, pooled)
    activations = sum(size for address, size in saved.items() if address not in weights)
    copies = 3 + _DENSE_STATES[job.optimizer.dense.name]  # one more for the update, or DDP's bucket
    return copies * sum(weights.values()) + 2 * activations * batch_size // _PROBE_ROWS
