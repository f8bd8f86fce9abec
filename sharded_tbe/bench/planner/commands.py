"""The planner's benchmarks: `bench planner`, `bench calibrate` and `bench plans`."""

import dataclasses
import json
import statistics
import time
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
import torch
import typer
import yaml
from rich import box
from rich.console import Console
from rich.table import Table

from sharded_tbe.bench.harness.timing import Timing
from sharded_tbe.bench.harness.workloads import workload
from sharded_tbe.errors import InvalidValueError

if TYPE_CHECKING:
    from sharded_tbe.bench.planner.compare import Row

Device = Annotated[Literal["cuda", "cpu"] | None, typer.Option(help="The GPU, if there is one.")]
Steps = Annotated[int | None, typer.Option(help="Steps in a round: 30, or 3 on a CPU.", min=1)]
Rounds = Annotated[int, typer.Option(help="Timed rounds, of which the median counts.", min=1)]
Warmup = Annotated[int, typer.Option(help="The most steps spent warming a cache.", min=1)]


def planner(
    tables: Annotated[int, typer.Option(help="How many tables to plan.", min=1)] = 1000,
    ranks: Annotated[int, typer.Option(help="How many ranks, 8 to a host.", min=1)] = 128,
    percent: Annotated[
        float, typer.Option(help="All ranks' HBM, as a % of the tables.", min=0)
    ] = 50,
) -> None:
    """Time the planner on many random tables."""
    from planners import Hardware, TableSpec, Training, make_plan

    random = np.random.default_rng(0)
    specs = [
        TableSpec(
            name=f"t{t}",
            rows=int(10 ** random.uniform(2, 8.5)),
            dim=int(random.choice([32, 64, 128, 256])),
            ids_per_bag=10 ** random.uniform(0, 2),
            skew=random.uniform(0.8, 1.3),
            row_states=1,
        )
        for t in range(tables)
    ]
    size = sum(4 * table.rows * table.dim for table in specs)
    budgets: dict[str, Any] = {"hbm": int(size * percent / 100 / ranks), "host": "2TiB"}
    start = time.perf_counter()
    plan = make_plan(
        specs, Hardware(ranks=ranks, ranks_per_host=8, **budgets), Training(batch_size=512)
    )
    seconds = time.perf_counter() - start
    peak = max(rank.hbm_bytes for rank in plan.ranks)
    print(
        f"Planned {tables:,} tables ({size / 2**30:,.0f} GiB) on {ranks} ranks "
        f"in {seconds:.1f} s.\n"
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
) -> None:
    """Measure the constants of the planner's time model, and print them as a job's YAML."""
    from planners import Hardware
    from sharded_tbe._util.files import write_file
    from sharded_tbe.bench.planner.calibrate import RIGS, Probe, fit, measure, probe_plans

    timing, console = _timing(device, rounds, steps), Console(stderr=True)
    hardware = Hardware.detect(device=timing.device.type, ranks=1)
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
    text = yaml.safe_dump({"planner": {"costs": costs.model_dump()}}, sort_keys=False)
    print(text, end="")
    if out:
        write_file(out, text)


def plans(
    percent: Annotated[
        list[float] | None,
        typer.Option(help="An HBM budget, as a % of the tables: 10, 25 and 50.", min=0),
    ] = None,
    costs: Annotated[Path | None, typer.Option(help="A file from `bench calibrate --out`.")] = None,
    json_path: Annotated[Path | None, typer.Option("--json", help="Write the rows here.")] = None,
    device: Device = None,
    max_rows: Annotated[
        int | None, typer.Option(help="Cap each table (500,000 on a CPU).", min=1)
    ] = None,
    batch_size: Annotated[int | None, typer.Option(help="8192, or 256 on a CPU.", min=1)] = None,
    rounds: Rounds = 3,
    steps: Steps = None,
    warmup: Warmup = 1500,
    alone: Annotated[bool, typer.Option("--alone", help="Leave out the stock planner.")] = False,
) -> None:
    """Run plans of `dcn`: predicted against measured, and ours against the stock planner's."""
    from pydantic import create_model

    from planners import Costs, Hardware
    from planners.files import read_yaml
    from sharded_tbe._util.extras import require_torchrec
    from sharded_tbe._util.files import write_file
    from sharded_tbe.bench.planner.compare import compare

    if not alone:
        require_torchrec("comparing with the stock planner (--alone does without)")
    timing = dataclasses.replace(_timing(device, rounds, steps), alone=alone)
    saved: Any = create_model("Saved", planner=(create_model("Planner", costs=(Costs, ...)), ...))
    constants = read_yaml(costs, saved, "file of costs").planner.costs if costs else None
    hardware = Hardware.detect(device=timing.device.type, ranks=1, costs=constants)
    dcn = workload("dcn")
    if hardware.device == "cpu":
        dcn = dcn.adjusted(max_rows=max_rows or 500_000, batch_size=256)
    dcn = dcn.adjusted(max_rows=max_rows, batch_size=batch_size)
    rows: list[Row] = []
    with Console(stderr=True).status("Running plans"):
        for row in compare(dcn, percent or [10, 25, 50], hardware, timing, warmup):
            rows.append(row)
            if json_path:
                write_file(json_path, json.dumps(list(map(dataclasses.asdict, rows)), indent=1))
    _print_rows(rows, alone)
    if not all(row.same_output for row in rows):
        print("The plans' outputs differ, so these times are not to be trusted.")
        raise typer.Exit(1)


def _print_rows(rows: list["Row"], alone: bool) -> None:
    table = _table("planner", "budget GiB", "tables", "peak GiB", "step ms", "misses a step")
    for row in rows:
        peak = "-" if row.measured_hbm_bytes is None else f"{row.measured_hbm_bytes / 2**30:.3f}"
        table.add_row(
            row.planner,
            f"{row.budget_bytes / 2**30:.3f} ({row.percent:g}%)",
            row.placements,
            f"{peak} ({row.predicted_hbm_bytes / 2**30:.3f})",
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
    return Timing(device=chosen, rounds=rounds, steps=steps or (30 if cuda else 3))
