"""A plan's report: one HTML file that needs no script and no network."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path

from planners.model.problem import Problem
from planners.model.profile import Profile
from planners.plan import Plan
from planners.report.inputs import inputs_of
from planners.report.text import (
    ReportSection,
    TextColumn,
    comparison_section,
    inputs_section,
    rank_columns,
    rows_of,
    summary,
    table_columns,
)
from planners.search.scaling import Demand, compare_ranks, usual_ranks_per_host
from planners.spec import Constraint, Training
from sharded_tbe._util.files import write_file

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2330; background: #fff;
       max-width: 1320px; margin: 1.5em auto; padding: 0 1.5em }
h1 { margin: 0 } h2 { font-size: 1.1em; margin: 1.2em 0 .2em } p { margin: .3em 0; color: #4a5464 }
.charts { display: grid; gap: 0 2em;
          grid-template-columns: repeat(auto-fit, minmax(min(340px, 100%), 1fr)) }
.charts p { min-height: 2.9em } svg { width: 100%; height: auto } .sheet { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-size: 14px }
th, td { padding: .25em .7em; text-align: left; border-bottom: 1px solid #e3e7ed }
tr > :not(:last-child) { white-space: nowrap } tbody tr:hover { background: #f3f6fa }
.number { text-align: right; font-variant-numeric: tabular-nums }
"""


def write_report(
    plan: Plan,
    path: str | Path,
    *,
    profile: Profile | None = None,
    constraints: Mapping[str, Constraint] | None = None,
) -> None:
    """Write the report. It plans again, with `profile` and `constraints`, for other hardware."""
    hardware, training = plan.hardware, plan.training

    def training_on(ranks: int) -> Training:
        examples = plan.examples_per_step
        sizes = {"batch_size": math.ceil(examples / ranks), "global_batch_size": examples}
        return training.model_copy(update=sizes)

    tables = [planned.table for planned in plan.tables.values()]
    demand = Demand(tables, training_on, profile, constraints or {})
    sections = [inputs_section(inputs_of(plan, profile))]
    if hardware.device == "cuda":
        per_host = usual_ranks_per_host(hardware)
        sections.append(comparison_section(compare_ranks(demand, hardware, per_host), hardware))
    write_page(plan, path, demand, sections)


def write_page(plan: Plan, path: str | Path, demand: Demand, sections: list[ReportSection]) -> None:
    """Write the plan's charts, then `sections`, then its ranks and its tables."""
    # Matplotlib is slow to import, and nothing else in the planner needs it.
    from planners.report.charts import draw_charts

    training = demand.training_on(plan.hardware.ranks)
    problem = Problem(demand.tables, plan.hardware, training, demand.profile, demand.constraints)
    charts = "".join(
        f"<section><h2>{chart.title}</h2><p>{chart.caption}</p>{chart.svg}</section>"
        for chart in draw_charts(plan, problem)
    )
    details = (
        ReportSection("Ranks", "", rank_columns(plan)),
        ReportSection("Tables", "", table_columns(plan)),
    )
    write_file(
        path,
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>Embedding plan</title>'
        f'<meta name="viewport" content="width=device-width"><style>{_STYLE}</style>'
        f"<h1>Embedding plan</h1><p>{escape(summary(plan))}</p>"
        f'<div class="charts">{charts}</div>'
        f"{''.join(map(_html_section, [*sections, *details]))}</html>\n",
    )


def _html_section(section: ReportSection) -> str:
    text = f"<p>{escape(section.text)}</p>" if section.text else ""
    table = _html_table(section.columns) if section.columns else ""
    return f"<h2>{escape(section.title)}</h2>{text}{table}"


def _html_table(columns: Sequence[TextColumn]) -> str:
    head = _html_row("th", columns, [column.heading for column in columns])
    body = "".join(_html_row("td", columns, cells) for cells in rows_of(columns))
    return f'<div class="sheet"><table><thead>{head}</thead><tbody>{body}</tbody></table></div>'


def _html_row(tag: str, columns: Sequence[TextColumn], cells: Sequence[str]) -> str:
    elements = []
    for column, cell in zip(columns, cells, strict=True):
        style = ' class="number"' if column.numeric else ""
        elements.append(f"<{tag}{style}>{escape(cell)}</{tag}>")
    return f"<tr>{''.join(elements)}</tr>\n"
