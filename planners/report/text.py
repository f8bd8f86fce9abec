"""A plan as tables of text, for the terminal and for the report."""

import itertools
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from planners.plan import Plan, TablePlan
from planners.spec import format_bytes


@dataclass(frozen=True)
class Sheet:
    """Rows of text under headings. Headings that start with `>` are over numbers."""

    headings: list[str]
    rows: list[list[str]]


def summary(plan: Plan) -> str:
    hardware = plan.hardware
    size = sum(t.table.rows * t.table.dim * t.table.weight_bytes for t in plan.tables.values())
    peak = max(rank.hbm_bytes for rank in plan.ranks)
    note = (
        " On CPU, HBM means RAM and host memory means a file." if hardware.device == "cpu" else ""
    )
    return (
        f"{format_bytes(size)} of tables on {hardware.ranks} {hardware.device} "
        f"rank{'s' * (hardware.ranks > 1)}. Predicted: embedding step {plan.step_ms:.3g} ms, "
        f"peak HBM {format_bytes(peak)} of {format_bytes(hardware.hbm)}.{note}"
    )


def table_sheet(plan: Plan, traffic: bool) -> Sheet:
    def row(name: str, t: TablePlan) -> list[str]:
        cache = f" {100 * t.cache_fraction:.3g}%" if t.cache_fraction else ""
        bags = plan.training.batch_size * plan.hardware.ranks * t.table.features
        return [
            name,
            f"{t.table.rows:,} x {t.table.dim}",
            *[f"{t.sharding} {_runs(t.ranks)}"] * (plan.hardware.ranks > 1),
            t.placement + cache,
            *[f"{t.ids / bags:.3g}", f"{t.distinct_rows:,.0f}", f"{t.misses:,.0f}"] * traffic,
            t.reason,
        ]

    headings = [
        "table",
        ">rows x dim",
        *["sharding, ranks"] * (plan.hardware.ranks > 1),
        "placement",
        *[">ids a bag", ">rows a step", ">misses a step"] * traffic,
        "why",
    ]
    return Sheet(headings, [row(name, table) for name, table in plan.tables.items()])


def rank_sheet(plan: Plan, detail: bool) -> Sheet:
    parts = "issue", "lookup", "transfer", "exchange"
    columns = {
        "HBM": "hbm_bytes",
        "weights": "weight_bytes",
        "optimizer": "optimizer_bytes",
        "cache": "cache_bytes",
        **({"batches": "batch_bytes", "dense": "dense_bytes"} if detail else {}),
        "host": "host_bytes",
        **({f"{part} ms": f"{part}_ms" for part in parts} if detail else {}),
        "step ms": "step_ms",
    }

    def cell(rank: object, field: str) -> str:
        value = getattr(rank, field)
        return format_bytes(value) if field.endswith("bytes") else f"{value:,.2f}"

    rows = [[str(i), *(cell(r, f) for f in columns.values())] for i, r in enumerate(plan.ranks)]
    return Sheet([f">{heading}" for heading in ("rank", *columns)], rows)


def print_plan(plan: Plan, console: Console | None = None) -> None:
    """Print each table's placement with its reason, and each rank's memory and time."""
    console = console or Console()
    wide = console.width >= 140
    console.print(Text.assemble(("Plan: ", "bold"), summary(plan)))
    for sheet in table_sheet(plan, wide), rank_sheet(plan, wide):
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
        for heading in sheet.headings:
            right = heading.startswith(">")
            table.add_column(
                heading.lstrip(">"),
                justify="right" if right else "left",
                overflow="fold",
                no_wrap=right,
            )
        for row in sheet.rows:
            table.add_row(*map(Text, row))
        console.print("", table)
    console.print()


def _runs(ranks: tuple[int, ...]) -> str:
    runs = [
        [r for _, r in run] for _, run in itertools.groupby(enumerate(ranks), lambda p: p[1] - p[0])
    ]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
