"""A plan's report: one HTML file that needs no script and no network."""

import io
import warnings
from collections.abc import Mapping
from html import escape
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator, NullFormatter

from planners.cost import Demand
from planners.explain import Sheet, rank_sheet, summary, table_sheet
from planners.files import write_text
from planners.plan import Plan
from planners.problem import Problem
from planners.profile import Profile
from planners.search import Search
from planners.spec import Constraint, format_bytes

CURVES = 8
_COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#555555", "#9a8f00"]
_DRAWING = {
    "svg.fonttype": "none",
    "svg.hashsalt": "plan",
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.prop_cycle": cycler(color=_COLOURS),
    "legend.frameon": False,
    "legend.fontsize": 9,
}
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
    tables = [table.table for table in plan.tables.values()]
    problem = Problem(tables, plan.hardware, plan.training, profile, constraints)
    sample = (
        f"Ids were profiled over {profile.examples:,} examples."
        if profile
        else "No ids were sampled."
    )
    with matplotlib.rc_context(_DRAWING), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, in its own fonts
        charts = _budgets(plan, problem), _curves(plan, problem.demands), _memory(plan)
        sections = "".join(
            f"<section><h2>{title}</h2><p>{text}</p>{_svg(axes)}</section>"
            for (title, text), axes in zip(_CAPTIONS.items(), charts, strict=True)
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


def budget_sweep(plan: Plan, problem: Problem) -> dict[int, float]:
    """The best step time at this plan's budget and at others that fit, up to all tables in HBM."""
    search, given = Search(problem, thorough=False), plan.hardware
    everything = max(r.hbm_bytes for r in plan.ranks) + 1.1 * max(r.host_bytes for r in plan.ranks)
    top = min(everything, given.hbm) if everything < given.hbm / 2 else given.hbm
    steps = {int(top): plan.step_ms}
    for budget in np.geomspace(top / 6, max(everything, top), 9).astype(int).tolist():
        if found := search.best(given.model_copy(update={"hbm": budget})):
            steps.setdefault(budget, found.step_ms)
    budgets = sorted(steps)  # a plan for one budget also fits every larger one
    return dict(
        zip(budgets, np.minimum.accumulate([steps[b] for b in budgets]).tolist(), strict=True)
    )


def _axes(x: str, y: str) -> Axes:
    axes = Figure(figsize=(4.8, 3.9), layout="constrained").subplots()
    axes.set(xlabel=x, ylabel=y)
    axes.grid(axis="y", color="#e3e7ed")
    return axes


def _budgets(plan: Plan, problem: Problem) -> Axes:
    axes, steps = _axes("HBM budget of a rank", "embedding step, ms"), budget_sweep(plan, problem)
    axes.plot(list(steps), list(steps.values()), marker=".")
    axes.plot(min(plan.hardware.hbm, max(steps)), plan.step_ms, "o", markersize=9)
    axes.set_xscale("log", base=2)
    axes.set_ylim(0, 1.1 * max(steps.values()))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: format_bytes(size)))
    return axes


def _curves(plan: Plan, demands: list[Demand]) -> Axes:
    axes = _axes("cache size, share of the table's rows", "misses a step")
    fractions, lines, names = np.geomspace(1e-3, 1, 40), [], []
    ranked = sorted(demands, key=lambda d: (-plan.tables[d.table.name].misses, -d.table.rows))
    for demand in ranked[:CURVES]:
        name = demand.table.name
        lines += axes.plot(fractions, demand.curve(fractions)[0])
        names.append(name if len(name) <= 16 else f"{name[:15]}…")
        if fraction := plan.tables[name].cache_fraction:
            axes.plot(
                fraction, demand.curve(np.array([fraction]))[0], "o", color=lines[-1].get_color()
            )
    axes.set_xscale("log")
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:g}%"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    axes.figure.legend(lines, [f" {name}" for name in names], loc="outside upper center", ncols=3)
    return axes


def _memory(plan: Plan) -> Axes:
    peak, budget = max(rank.hbm_bytes for rank in plan.ranks), plan.hardware.hbm
    unit, scale = ("GiB", 2**30) if peak >= 2**30 else ("MiB", 2**20)
    axes, below = _axes("rank", unit), np.zeros(len(plan.ranks))
    parts = {
        "weights": "weight",
        "optimizer": "optimizer",
        "cache": "cache",
        "batches": "batch",
        "dense model": "dense",
    }
    for label, part in parts.items():
        sizes = np.array([getattr(rank, f"{part}_bytes") for rank in plan.ranks]) / scale
        axes.bar(range(len(sizes)), sizes, bottom=below, label=label)
        below = below + sizes
    axes.axhline(budget / scale, color="#1c2330", linestyle="--", linewidth=1)
    axes.set(xlim=(-0.9, len(below) - 0.1), ylim=(0, 1.05 * min(budget, 10 * peak) / scale))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.figure.legend(loc="outside upper center", ncols=3)
    return axes


def _svg(axes: Axes) -> str:
    text = io.StringIO()
    metadata = dict.fromkeys(["Date", "Creator", "Format", "Type"])
    axes.figure.savefig(text, format="svg", metadata=metadata)  # type: ignore[union-attr]
    return text.getvalue()[text.getvalue().index("<svg") :]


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
