"""A plan's report: one HTML file that needs no script and no network."""

from collections.abc import Mapping
from html import escape
from pathlib import Path

from planners.files import write_text
from planners.model.problem import Problem
from planners.model.profile import Profile
from planners.plan import Plan
from planners.report.text import Sheet, rank_sheet, summary, table_sheet
from planners.spec import Constraint

_CAPTIONS = {
    "Step time against HBM budget": "The best plan at each budget. The large dot is this plan.",
    "Misses against cache size": "The tables that matter most, each behind a cache of its own. "
    "Dots are this plan's sizes.",
    "Memory on each rank": "Predicted peak HBM. The dashed line is the budget.",
}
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
    """Write the report. Its chart of budgets plans again, with `profile` and `constraints`."""
    from planners.report.charts import draw_charts

    tables = [table.table for table in plan.tables.values()]
    problem = Problem(tables, plan.hardware, plan.training, profile, constraints)
    sample = (
        f"Ids were profiled over {profile.examples:,} examples."
        if profile
        else "No ids were sampled."
    )
    sections = "".join(
        f"<section><h2>{title}</h2><p>{text}</p>{svg}</section>"
        for (title, text), svg in zip(_CAPTIONS.items(), draw_charts(plan, problem), strict=True)
    )
    write_text(
        path,
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>Embedding plan</title>'
        f'<meta name="viewport" content="width=device-width"><style>{_STYLE}</style>'
        f"<h1>Embedding plan</h1><p>{escape(summary(plan))} {sample}</p>"
        f'<div class="charts">{sections}</div>'
        f"<h2>Ranks</h2>{_html(rank_sheet(plan, True))}"
        f"<h2>Tables</h2>{_html(table_sheet(plan, True))}</html>\n",
    )


def _html(sheet: Sheet) -> str:
    def row(tag: str, cells: list[str]) -> str:
        kinds = (' class="number"' * heading.startswith(">") for heading in sheet.headings)
        pairs = zip(kinds, cells, strict=True)
        return (
            "<tr>"
            + "".join(f"<{tag}{kind}>{escape(cell)}</{tag}>" for kind, cell in pairs)
            + "</tr>\n"
        )

    head = row("th", [heading.lstrip(">") for heading in sheet.headings])
    body = "".join(row("td", cells) for cells in sheet.rows)
    return f'<div class="sheet"><table><thead>{head}</thead><tbody>{body}</tbody></table></div>'
