"""The planner's benchmarks: `bench planner`, `calibrate`, `predictions` and `plans`."""

import dataclasses
import json
import statistics
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import torch
import typer
import yaml
from rich import box
from rich.console import Console
from rich.table import Table

from sharded_tbe._util.files import write_file
from sharded_tbe.bench.harness.timing import Timing
from sharded_tbe.bench.harness.workloads import Workload, select, workload
from sharded_tbe.errors import InvalidValueError

if TYPE_CHECKING:
    from planners import Hardware
    from sharded_tbe.bench.planner.compare import Row

Device = Annotated[Literal["cuda", "cpu"] | None, typer.Option(help="The GPU, if there is one.")]
Steps = Annotated[int | None, typer.Option(help="Steps in a round: 60, or 3 on a CPU.", min=1)]
Rounds = Annotated[int, typer.Option(help="Timed rounds, of which the median counts.", min=1)]
Warmup = Annotated[int, typer.Option(help="The most steps spent warming a cache.", min=1)]
CostsFile = Annotated[Path | None, typer.Option(help="A file from `bench calibrate --out`.")]
JsonFile = Annotated[Path | None, typer.Option("--json", help="Write the rows here.")]
MaxRows = Annotated[int | None, typer.Option(help="Cap each table (500,000 on a CPU).", min=1)]
BatchSize = Annotated[int | None, typer.Option(help="The workload's, or 256 on a CPU.", min=1)]


def planner(
    tables: Annotated[int, typer.Option(help="How many tables to plan.", min=1)] = 1000,
    ranks: Annotated[int, typer.Option(help="How many ranks, 8 to a host.", min=1)] = 128,
    percent: Annotated[
        float, typer.Option(help="All ranks' HBM, as a % of the tables.", min=0)
    ] = 50,
) -> None:
    """Time the planner on many random tables."""
    from planners import Hardware, Training, make_plan
    from sharded_tbe.bench.planner.tables import random_tables

    specs = random_tables(tables)
    size = sum(4 * table.rows * table.dim for table in specs)
    budgets: dict[str, Any] = {"hbm": int(size * percent / 100 / ranks), "host": "2TiB"}
    start, cpu_start = time.perf_counter(), time.process_time()
    # Jobs and `ShardingPlanner` let the plan choose its prefetch too.
    training = Training(batch_size=512, deep_prefetch=True)
    plan = make_plan(specs, Hardware(ranks=ranks, ranks_per_host=8, **budgets), training)
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    peak = max(rank.hbm_bytes for rank in plan.ranks)
    print(
        f"Planned {tables:,} tables ({size / 2**30:,.0f} GiB) on {ranks} ranks "
        f"in {seconds:.1f} s ({cpu_seconds:.1f} s of CPU time).\n"
        f"Predicted step: {plan.step_ms:.1f} ms on the slowest rank, "
        f"{statistics.mean(rank.step_ms for rank in plan.ranks):.1f} ms on average. "
        f"Peak HBM: {peak / 2**30:.2f} of {plan.hardware.hbm / 2**30:.2f} GiB."
    )
    for kind, count in Counter(
        f"{t.sharding} {t.placement}" for t in plan.tables.values()
    ).most_common():
        print(f"{count:6} {kind}")


def calibrate(
    out: Annotated[Path | None, typer.Option(help="Also write the constants to this file.")] = None,
    device: Device = None,
    rows: Annotated[
        int | None,
        typer.Option(help="Rows of most large tables: 4,000,000, or 250,000 on a CPU.", min=1),
    ] = None,
    rounds: Rounds = 3,
    steps: Steps = None,
    warmup: Warmup = 150,
    links_only: Annotated[
        bool, typer.Option("--links-only", help="Under torchrun, measure only the all-to-all.")
    ] = False,
) -> None:
    """Measure the constants of the planner's time model, and print them as a job's YAML.

    Under torchrun it measures the all-to-all too.
    """
    from sharded_tbe._util.launchers import find_launch
    from sharded_tbe.bench.planner.dense import measure_dense_speeds
    from sharded_tbe.bench.planner.links import measure_links

    timing, launch = _timing(device, rounds, steps), find_launch()
    constants: dict[str, float] = {}
    if launch and launch.size > 1:
        constants = measure_links(launch, timing)
        if launch.rank:
            return  # The first rank measures the rest, with its host to itself.
    elif links_only:
        raise InvalidValueError("--links-only needs torchrun, with two ranks or more")
    if not links_only:
        constants = _fit_tables(timing, rows, warmup) | measure_dense_speeds(timing) | constants
    text = yaml.safe_dump({"planner": {"costs": constants}}, sort_keys=False)
    print(text, end="")
    if out:
        write_file(out, text)


def _fit_tables(timing: Timing, rows: int | None, warmup: int) -> dict[str, float]:
    """Time the probes, print how well they are predicted, and return the fitted constants."""
    from sharded_tbe.bench.planner.calibrate import FITTED, RIGS, Probe, fit, measure, probe_plans

    hardware, console = _hardware(timing, None), Console(stderr=True)
    shrink = 1 if hardware.device == "cuda" else 16
    probes: list[Probe] = []
    for number, rig in enumerate(RIGS, 1):
        with console.status(f"Module {number} of {len(RIGS)}"):
            pinned = list(probe_plans(rig, rows or 4_000_000 // shrink, shrink, hardware))
            probes += measure(pinned, timing, warmup)
    costs = fit(probes, hardware.costs)
    table = _table("probe", "moved", "measured ms", "before", "fitted")
    for probe in probes:
        times = probe.measured_ms, probe.predicted_ms(hardware.costs), probe.predicted_ms(costs)
        table.add_row(probe.name, *(f"{figure:.2f}" for figure in (probe.moved, *times)))
    console.print(table)
    return costs.model_dump(include=set(FITTED))


def predictions(
    names: Annotated[
        list[str] | None, typer.Option("--workload", "-w", help="As for `bench`; by default 12.")
    ] = None,
    costs: CostsFile = None,
    tolerance: Annotated[
        float, typer.Option(help="Fail if a step's prediction is off by more %.", min=0)
    ] = 15,
    json_path: JsonFile = None,
    device: Device = None,
    max_rows: MaxRows = None,
    batch_size: BatchSize = None,
    rounds: Rounds = 3,
    steps: Steps = None,
    warmup: Warmup = 400,
) -> None:
    """Check the planner's step times on workloads that `bench calibrate` has not seen."""
    from sharded_tbe.bench.planner.predictions import UNSEEN, check_plannable, predict_and_measure

    timing = _timing(device, rounds, steps)
    hardware = _hardware(timing, costs)
    workloads = [_sized(each, timing, max_rows, batch_size) for each in select(names or UNSEEN)]
    for each in workloads:
        check_plannable(each)
    rows = []
    for each in workloads:
        with Console(stderr=True).status(each.name):
            rows.append(predict_and_measure(each, hardware, timing, warmup))
        _write_rows(json_path, rows)

    table = _table("workload", "longest part", "step ms", "error", "misses a step", "peak GiB")
    for row in rows:
        table.add_row(
            row.workload,
            row.longest_part,
            f"{row.measured_ms:.2f} ({row.predicted_ms:.2f})",
            f"{row.error:+.0%}",
            f"{row.measured_misses:,.0f} ({row.predicted_misses:,.0f})",
            _peaks(row.measured_hbm_bytes, row.predicted_hbm_bytes),
        )
    Console(width=120).print("Measured (predicted)", table)
    within = sum(100 * abs(row.error) <= tolerance for row in rows)
    print(f"{within} of {len(rows)} predictions are within {tolerance:g}%.")
    if within < len(rows):
        raise typer.Exit(1)


def plans(
    percent: Annotated[
        list[float] | None,
        typer.Option(help="An HBM budget, as a % of the tables: 10, 25 and 50.", min=0),
    ] = None,
    costs: CostsFile = None,
    json_path: JsonFile = None,
    device: Device = None,
    max_rows: MaxRows = None,
    batch_size: BatchSize = None,
    rounds: Rounds = 3,
    steps: Steps = None,
    warmup: Warmup = 1500,
    alone: Annotated[bool, typer.Option("--alone", help="Leave out the stock planner.")] = False,
) -> None:
    """Run plans of `dcn`: predicted against measured, and ours against the stock planner's."""
    from sharded_tbe._util.extras import require_torchrec
    from sharded_tbe.bench.planner.compare import compare

    if not alone:
        require_torchrec("comparing with the stock planner (--alone does without)")
    timing = dataclasses.replace(_timing(device, rounds, steps), alone=alone)
    hardware = _hardware(timing, costs)
    dcn = _sized(workload("dcn"), timing, max_rows, batch_size)
    rows: list[Row] = []
    with Console(stderr=True).status("Running plans"):
        for row in compare(dcn, percent or [10, 25, 50], hardware, timing, warmup):
            rows.append(row)
            _write_rows(json_path, rows)
    _print_rows(rows, alone)
    if not all(row.same_output for row in rows):
        print("The plans' outputs differ, so these times are not to be trusted.")
        raise typer.Exit(1)


def _print_rows(rows: list["Row"], alone: bool) -> None:
    table = _table("planner", "budget GiB", "tables", "peak GiB", "step ms", "misses a step")
    for row in rows:
        table.add_row(
            row.planner,
            f"{row.budget_bytes / 2**30:.3f} ({row.percent:g}%)",
            row.placements,
            _peaks(row.measured_hbm_bytes, row.predicted_hbm_bytes),
            f"{row.measured_ms:.2f} ({row.predicted_ms:.2f})",
            f"{row.measured_misses:,.0f} ({row.predicted_misses:,.0f})",
        )
    Console(width=120).print("Measured (predicted)", table)
    ours = {row.percent: row.measured_ms for row in rows if row.planner == "ours"}
    for name in () if alone else ("stock default", "stock dynamic"):
        ratios = {r.percent: r.measured_ms / ours[r.percent] for r in rows if r.planner == name}
        each = ", ".join(f"{ratios[p]:.2f}x" if p in ratios else "no plan" for p in ours)
        mean = (
            f"; geometric mean {statistics.geometric_mean(ratios.values()):.2f}x" if ratios else ""
        )
        print(f"Our plans' speed over {name}: {each}{mean}")


def _peaks(measured_bytes: int | None, predicted_bytes: int) -> str:
    measured = "-" if measured_bytes is None else f"{measured_bytes / 2**30:.3f}"
    return f"{measured} ({predicted_bytes / 2**30:.3f})"


def _write_rows(path: Path | None, rows: Sequence[Any]) -> None:
    if path:
        write_file(path, json.dumps(list(map(dataclasses.asdict, rows)), indent=1))


def _hardware(timing: Timing, costs_file: Path | None) -> "Hardware":
    """This machine as one rank, with the constants in a file of `bench calibrate`."""
    from pydantic import create_model

    from planners import Costs, Hardware
    from planners.files import read_yaml

    saved: Any = create_model("Saved", planner=(create_model("Planner", costs=(Costs, ...)), ...))
    costs = read_yaml(costs_file, saved, "file of costs").planner.costs if costs_file else None
    return Hardware.detect(device=timing.device.type, ranks=1, costs=costs)


def _sized(
    chosen: Workload, timing: Timing, max_rows: int | None, batch_size: int | None
) -> Workload:
    if timing.device.type == "cpu":
        chosen = chosen.adjusted(max_rows=max_rows or 500_000, batch_size=256)
    return chosen.adjusted(max_rows=max_rows, batch_size=batch_size)


def _table(first: str, *others: str) -> Table:
    table = Table(first, box=box.SIMPLE_HEAD)
    for heading in others:
        table.add_column(heading, justify="right")
    return table


def _timing(device: str | None, rounds: int, steps: int | None) -> Timing:
    if device == "cuda" and not torch.cuda.is_available():
        raise InvalidValueError("--device cuda needs a GPU, and torch finds none")
    cuda = device != "cpu" and torch.cuda.is_available()
    chosen = torch.device("cuda:0" if cuda else "cpu")
    return Timing(device=chosen, rounds=rounds, steps=steps or (60 if cuda else 3))
