"""The charts of a report, as SVG."""

import io
import warnings
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator, NullFormatter

from planners.model.problem import Problem
from planners.model.traffic import Traffic
from planners.plan import Plan
from planners.search.planning import PlanFinder
from sharded_tbe._util.memory import format_bytes

# The sweep has this many budgets, from a fraction of the plan's up to one that holds everything.
_SWEEP_POINTS = 9
_SWEEP_START_DIVISOR = 6
# Host tables get this factor of room in the last budget, as ranks may not balance the same way.
_HBM_HEADROOM = 1.1
_LONGEST_LABEL = 16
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


class Chart(NamedTuple):
    """A picture, and the words above it."""

    title: str
    caption: str
    svg: str


def draw_charts(plan: Plan, problem: Problem) -> list[Chart]:
    with matplotlib.rc_context(_DRAWING), warnings.catch_warnings():  # type: ignore[arg-type]
        # The browser draws the text in its own fonts, so glyphs that ours lack do no harm.
        warnings.filterwarnings("ignore", "Glyph")
        return [
            Chart(
                "Step time against HBM budget",
                "The best plan at each budget. The large dot is this plan.",
                _svg(_draw_budgets(plan, problem)),
            ),
            Chart(
                "Misses against cache size",
                "The tables that matter most, each behind a cache of its own. "
                "Dots are this plan's sizes.",
                _svg(_draw_miss_curves(plan, problem.traffic)),
            ),
            Chart(
                "Memory on each rank",
                "Predicted peak HBM. The dashed line is the budget.",
                _svg(_draw_memory(plan)),
            ),
        ]


def budget_sweep(plan: Plan, problem: Problem) -> dict[int, float]:
    """The best step time at this plan's budget and at others that fit, up to all tables in HBM."""
    finder, hardware = PlanFinder(problem), plan.hardware
    peak_hbm = max(rank.hbm_bytes for rank in plan.ranks)
    peak_host = max(rank.host_bytes for rank in plan.ranks)
    all_in_hbm = peak_hbm + _HBM_HEADROOM * peak_host
    # A budget far above what the tables could use would squeeze the curve into a corner.
    own_budget = all_in_hbm if all_in_hbm < hardware.hbm / 2 else hardware.hbm
    others = np.geomspace(
        own_budget / _SWEEP_START_DIVISOR, max(all_in_hbm, own_budget), _SWEEP_POINTS
    )
    step_ms = {int(own_budget): plan.step_ms}
    for budget in others.astype(int).tolist():
        if other := finder.plan(hardware.model_copy(update={"hbm": budget})):
            step_ms.setdefault(budget, other.step_ms)
    return dict(sorted(step_ms.items()))


def _new_axes(x_label: str, y_label: str) -> Axes:
    axes = Figure(figsize=(4.8, 3.9), layout="constrained").subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.grid(axis="y", color="#e3e7ed")
    return axes


def _draw_budgets(plan: Plan, problem: Problem) -> Axes:
    step_ms = budget_sweep(plan, problem)
    axes = _new_axes("HBM budget of a rank", "embedding step, ms")
    axes.plot(list(step_ms), list(step_ms.values()), marker=".")
    axes.plot(min(plan.hardware.hbm, max(step_ms)), plan.step_ms, "o", markersize=9)
    axes.set_xscale("log", base=2)
    axes.set_ylim(0, 1.1 * max(step_ms.values()))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: format_bytes(size)))
    return axes


def _draw_miss_curves(plan: Plan, tables: list[Traffic]) -> Axes:
    """Draw as many tables as there are colours: those that miss most, then the largest."""
    axes = _new_axes("cache size, share of the table's rows", "misses a step")
    fractions = np.geomspace(1e-3, 1, 40)
    ranked = sorted(
        tables, key=lambda each: (-plan.tables[each.table.name].misses, -each.table.rows)
    )
    lines, labels = [], []
    for traffic in ranked[: len(_COLOURS)]:
        [line] = axes.plot(fractions, traffic.miss_curve(fractions).misses)
        lines.append(line)
        labels.append(_label(traffic.table.name))
        if planned := plan.tables[traffic.table.name].cache_fraction:
            misses = traffic.miss_curve(np.array([planned])).misses
            axes.plot(planned, misses, "o", color=line.get_color())
    axes.set_xscale("log")
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:g}%"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    axes.figure.legend(lines, labels, loc="outside upper center", ncols=3)
    return axes


def _label(name: str) -> str:
    if len(name) > _LONGEST_LABEL:
        name = f"{name[: _LONGEST_LABEL - 1]}…"
    # Without the space, matplotlib would hide a name that starts with an underscore.
    return f" {name}"


def _draw_memory(plan: Plan) -> Axes:
    ranks, budget = plan.ranks, plan.hardware.hbm
    peak = max(rank.hbm_bytes for rank in ranks)
    unit_name, unit = ("GiB", 2**30) if peak >= 2**30 else ("MiB", 2**20)
    axes = _new_axes("rank", unit_name)
    parts = {
        "weights": [rank.weight_bytes for rank in ranks],
        "optimizer": [rank.optimizer_bytes for rank in ranks],
        "cache": [rank.cache_bytes for rank in ranks],
        "key maps": [rank.keymap_bytes for rank in ranks],
        "batches": [rank.batch_bytes for rank in ranks],
        "dense model": [rank.dense_bytes for rank in ranks],
    }
    below = np.zeros(len(ranks))
    for label, sizes in parts.items():
        if not any(sizes):
            continue
        heights = np.array(sizes) / unit
        axes.bar(range(len(ranks)), heights, bottom=below, label=label)
        below = below + heights
    axes.axhline(budget / unit, color="#1c2330", linestyle="--", linewidth=1)
    # A budget far above the peak stays off the chart, or the bars would vanish.
    top = 1.05 * min(budget, 10 * peak) / unit
    axes.set(xlim=(-0.9, len(ranks) - 0.1), ylim=(0, top))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.figure.legend(loc="outside upper center", ncols=3)
    return axes


def _svg(axes: Axes) -> str:
    """The figure as an element for a page, with no date in it, so that a report repeats."""
    file = io.StringIO()
    no_metadata = dict.fromkeys(["Date", "Creator", "Format", "Type"])
    axes.figure.savefig(file, format="svg", metadata=no_metadata)  # type: ignore[union-attr]
    document = file.getvalue()
    return document[document.index("<svg") :]
