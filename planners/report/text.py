"""A plan as tables of text, for the terminal and for the report."""

from collections.abc import Iterable
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from planners.plan import Plan, TablePlan
from sharded_tbe._util.memory import format_bytes

# A terminal of at least this width gets the detailed columns too.
_WIDE_TERMINAL = 140


class TextColumn(NamedTuple):
    """A heading and the cells under it."""

    heading: str
    cells: list[str]
    numeric: bool = True
    detail: bool = False  # Whether a narrow terminal leaves it out.


def rows_of(columns: Iterable[TextColumn]) -> Iterable[tuple[str, ...]]:
    return zip(*(column.cells for column in columns), strict=True)


def summary(plan: Plan) -> str:
    """The plan in two sentences."""
    hardware = plan.hardware
    specs = [planned.table for planned in plan.tables.values()]
    size = sum(table.rows * table.dim * table.weight_bytes for table in specs)
    peak = max(rank.hbm_bytes for rank in plan.ranks)
    ranks = "rank" if hardware.ranks == 1 else "ranks"
    text = (
        f"{format_bytes(size)} of tables on {hardware.ranks} {hardware.device} {ranks}. "
        f"Predicted: embedding step {plan.step_ms:.3g} ms, "
        f"peak HBM {format_bytes(peak)} of {format_bytes(hardware.hbm)}."
    )
    if hardware.device == "cpu":
        text += " On CPU, HBM means RAM and host memory means a file."
    return text


def table_columns(plan: Plan) -> list[TextColumn]:
    """A row for each table: where it goes, its traffic, and why."""
    tables = plan.tables.values()
    examples = plan.training.batch_size * plan.hardware.ranks
    shapes = [f"{each.table.rows:,} x {each.table.dim}" for each in tables]
    ids_per_bag = [f"{each.ids / (examples * each.table.features):.3g}" for each in tables]
    columns = [
        TextColumn("table", list(plan.tables), numeric=False),
        TextColumn("rows x dim", shapes),
    ]
    if plan.hardware.ranks > 1:
        shardings = [f"{each.sharding} {_rank_ranges(each.ranks)}" for each in tables]
        columns.append(TextColumn("sharding, ranks", shardings, numeric=False))
    return [
        *columns,
        TextColumn("placement", [_placement(each) for each in tables], numeric=False),
        TextColumn("ids a bag", ids_per_bag, detail=True),
        TextColumn("rows a step", [f"{each.distinct_rows:,.0f}" for each in tables], detail=True),
        TextColumn("misses a step", [f"{each.misses:,.0f}" for each in tables], detail=True),
        TextColumn("why", [each.reason for each in tables], numeric=False),
    ]


def rank_columns(plan: Plan) -> list[TextColumn]:
    """A row for each rank: its memory and its time."""
    ranks = plan.ranks

    def sizes(heading: str, values: Iterable[int], detail: bool = False) -> TextColumn:
        return TextColumn(heading, [format_bytes(value) for value in values], detail=detail)

    def times(heading: str, values: Iterable[float], detail: bool = False) -> TextColumn:
        return TextColumn(heading, [f"{value:,.2f}" for value in values], detail=detail)

    return [
        TextColumn("rank", [str(number) for number in range(len(ranks))]),
        sizes("HBM", (rank.hbm_bytes for rank in ranks)),
        sizes("weights", (rank.weight_bytes for rank in ranks)),
        sizes("optimizer", (rank.optimizer_bytes for rank in ranks)),
        sizes("cache", (rank.cache_bytes for rank in ranks)),
        sizes("batches", (rank.batch_bytes for rank in ranks), detail=True),
        sizes("dense", (rank.dense_bytes for rank in ranks), detail=True),
        sizes("host", (rank.host_bytes for rank in ranks)),
        times("issue ms", (rank.issue_ms for rank in ranks), detail=True),
        times("lookup ms", (rank.lookup_ms for rank in ranks), detail=True),
        times("transfer ms", (rank.transfer_ms for rank in ranks), detail=True),
        times("exchange ms", (rank.exchange_ms for rank in ranks), detail=True),
        times("step ms", (rank.step_ms for rank in ranks)),
    ]


def print_plan(plan: Plan, console: Console | None = None) -> None:
    """Print each table's placement with its reason, and each rank's memory and time."""
    console = console or Console()
    is_wide = console.width >= _WIDE_TERMINAL
    console.print(Text.assemble(("Plan: ", "bold"), summary(plan)))
    for columns in table_columns(plan), rank_columns(plan):
        shown = [column for column in columns if is_wide or not column.detail]
        console.print("", _terminal_table(shown))
    console.print()


def _terminal_table(columns: list[TextColumn]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    for column in columns:
        table.add_column(
            column.heading,
            justify="right" if column.numeric else "left",
            overflow="fold",
            no_wrap=column.numeric,
        )
    for row in rows_of(columns):
        # As `Text`, a table's name is never read as markup.
        table.add_row(*map(Text, row))
    return table


def _placement(table: TablePlan) -> str:
    if table.cache_fraction:
        return f"{table.placement} {100 * table.cache_fraction:.3g}%"
    return table.placement


def _rank_ranges(ranks: tuple[int, ...]) -> str:
    """`ranks` with each run of consecutive ones as a range, such as `0-3,6`."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and rank == runs[-1][-1] + 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
