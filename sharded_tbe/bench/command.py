"""`sharded-tbe bench`: its options and subcommands."""

from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import typer

from sharded_tbe.bench.harness.workloads import GROUPS, SUITE, Dtype, IdType, OptimizerName, select
from sharded_tbe.bench.jobs import commands as jobs
from sharded_tbe.bench.planner import commands as planner
from sharded_tbe.bench.serving import command as serving
from sharded_tbe.bench.tables import figure
from sharded_tbe.errors import InvalidValueError
from sharded_tbe.sizing import MAX_PREFETCH, Policy
from sharded_tbe.tables import Pooling

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    epilog="Examples:\n\nsharded-tbe bench -w dcn,dcn-cached\n\nsharded-tbe bench --suite",
)
app.command("figure")(figure.main)
app.command("calibrate")(planner.calibrate)
app.command("planner")(planner.planner)
app.command("plans")(planner.plans)
app.command("predictions")(planner.predictions)
app.command("jobs")(jobs.jobs)
app.command("readers")(jobs.readers)
app.command("serving")(serving.main)

# A CPU is some hundred times slower, and both sides' tables must fit in RAM together.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "cuda": {"steps": 100, "warmup": None, "max_rows": None},
    "cpu": {"steps": 3, "warmup": 4, "max_rows": 1_000_000},
}


def _shape(text: str, **limits: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="Change every chosen workload", **limits)


def _timing(text: str, *names: str, **limits: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Timing", **limits)


@app.callback(invoke_without_command=True)
def main(
    context: typer.Context,
    workload: Annotated[
        list[str] | None,
        typer.Option(
            "--workload",
            "-w",
            help=f"A workload (dcn by default) or a group: {', '.join(GROUPS)}. "
            "Repeat it, or separate names with commas.",
        ),
    ] = None,
    suite: Annotated[bool, typer.Option("--suite", help="Run the groups hbm and host.")] = False,
    json: Annotated[
        Path | None, typer.Option(help="Write the results here as JSON; - is standard output.")
    ] = None,
    pooling: Annotated[Pooling | None, _shape("How a bag's rows are pooled.")] = None,
    dim: Annotated[int | None, _shape("The dim of every table.", min=1)] = None,
    dtype: Annotated[Dtype | None, _shape("The type of the weights.")] = None,
    batch_size: Annotated[int | None, _shape("Bags for each feature.", min=1)] = None,
    ids_per_bag: Annotated[int | None, _shape("Ids in each bag of every feature.", min=1)] = None,
    skew: Annotated[float | None, _shape("The Zipf exponent of the ids; 0 is uniform.")] = None,
    optimizer: Annotated[OptimizerName | None, _shape("The fused optimizer.")] = None,
    id_type: Annotated[IdType | None, _shape("The type of ids and offsets.")] = None,
    max_rows: Annotated[int | None, _shape("Cap each table (1,000,000 on a CPU).", min=1)] = None,
    policy: Annotated[Policy | None, _shape("The policy of our cache.")] = None,
    prefetch: Annotated[
        int | None, _shape("Batches that we prefetch for host tables.", min=0, max=MAX_PREFETCH)
    ] = None,
    device: Annotated[Literal["cuda", "cpu"] | None, _timing("The GPU, if there is one.")] = None,
    rounds: Annotated[int, _timing("Turns that each side takes.", min=1)] = 5,
    steps: Annotated[int | None, _timing("Steps in a turn: 100, or 3 on a CPU.", min=1)] = None,
    warmup: Annotated[int | None, _timing("Steps before the first turn.", min=1)] = None,
    alone: Annotated[bool, _timing("Time our side only, without FBGEMM.", "--alone")] = False,
    one_thread: Annotated[
        bool, _timing("Run backward on the calling thread, not autograd's.", "--one-thread")
    ] = False,
    profile: Annotated[
        bool, _timing("List each kernel's time, and the host's.", "--profile")
    ] = False,
) -> None:
    """Time our tables beside FBGEMM's, and check that the two agree."""
    if context.invoked_subcommand:
        return
    from sharded_tbe.bench.harness.timing import Timing
    from sharded_tbe.bench.tables.run import run

    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise InvalidValueError("--device cuda needs a GPU, and torch finds none")
    defaults = _DEFAULTS[device]
    workloads = [
        chosen.adjusted(
            pooling=pooling,
            dim=dim,
            dtype=dtype,
            batch_size=batch_size,
            ids_per_bag=ids_per_bag,
            skew=skew,
            optimizer=optimizer,
            id_type=id_type,
            policy=policy,
            prefetch=prefetch,
            max_rows=max_rows or defaults["max_rows"],
            warmup=warmup or defaults["warmup"],
        )
        for chosen in select([*(SUITE if suite else ()), *(workload or ())] or ["dcn"])
    ]
    timing = Timing(
        device=torch.device("cuda:0" if device == "cuda" else "cpu"),
        rounds=rounds,
        steps=steps or defaults["steps"],
        alone=alone,
        one_thread=one_thread,
        profile=profile,
    )
    if any(result.error for result in run(workloads, timing, json).results):
        raise typer.Exit(1)
