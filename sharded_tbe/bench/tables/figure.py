"""The figure of step time against cache size, drawn from the results of `bench -w cache-sizes`."""

from pathlib import Path
from typing import Annotated

import typer

from sharded_tbe.errors import InvalidValueError

_LINES = {
    "fbgemm": ("FBGEMM, in its fastest cache mode", "#7f7f7f", "s"),
    "ours": ("sharded-tbe", "#1f6fc4", "o"),
}


def main(
    results: Annotated[Path, typer.Argument(help="The JSON of `bench -w cache-sizes --json`.")],
    picture: Annotated[Path, typer.Argument(help="The .svg, .png or .pdf file to write.")],
) -> None:
    """Draw step time against cache size, ours beside FBGEMM's."""
    from matplotlib.figure import Figure

    from sharded_tbe.bench.tables.results import Report

    report = Report.load(results)
    # `dcn-cached` is the same workload as `dcn-cache-10%`.
    by_size = {
        r.workload.cache_fraction: r
        for r in report.results
        if r.workload.name.startswith("dcn-cache-") or r.workload.name == "dcn-cached"
    }
    sweep = [by_size[fraction] for fraction in sorted(by_size)]
    if failed := [r.workload.name for r in sweep if r.error or not r.sides]:
        raise InvalidValueError(
            f"{results}: {', '.join(failed)} failed, so there is no curve to draw"
        )
    if len(sweep) < 2:
        raise InvalidValueError(
            f"{results} has under two cache sizes: run `bench -w cache-sizes --json FILE`"
        )

    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    sizes = [100 * r.workload.cache_fraction for r in sweep]
    for name, (label, colour, marker) in _LINES.items():
        if all(name in r.sides for r in sweep):
            times = [r.sides[name].step_ms.median for r in sweep]
            axes.plot(sizes, times, color=colour, marker=marker, label=label)
            for point in zip(sizes, times, strict=True):
                axes.annotate(
                    f"{point[1]:.1f}",
                    point,
                    (0, 7),
                    textcoords="offset points",
                    ha="center",
                    color=colour,
                )
    axes.set_xscale("log")
    axes.minorticks_off()
    gib = [(r.sides["ours"].cache_bytes or 0) / 2**30 for r in sweep]
    axes.set_xticks(sizes, [f"{s:g}%\n{g:.3g} GiB" for s, g in zip(sizes, gib, strict=True)])
    axes.margins(y=0.15)
    axes.set_ylim(bottom=0)
    axes.set(
        xlabel="Cache size: share of the host tables' rows, and HBM", ylabel="Milliseconds a step"
    )
    axes.set_title(
        f"dcn-cached on {report.machine.get('device', 'an unknown device')}", parse_math=False
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(picture, dpi=150)
