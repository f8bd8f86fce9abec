"""The charts of a report, as SVG."""

import io
import warnings

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator, NullFormatter

from planners.model.cost import Demand
from planners.model.problem import Problem
from planners.plan import Plan
from planners.search.search import Search
from planners.spec import format_bytes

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


def draw_charts(plan: Plan, problem: Problem) -> list[str]:
    with matplotlib.rc_context(_DRAWING), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, in its own fonts
        charts = _budgets(plan, problem), _curves(plan, problem.demands), _memory(plan)
        return [_svg(axes) for axes in charts]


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
