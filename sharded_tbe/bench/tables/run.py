"""Run a list of workloads, reporting each as soon as it is measured."""

import traceback
from collections.abc import Sequence
from pathlib import Path

import torch
from rich.console import Console

from sharded_tbe._util.extras import require_torchrec
from sharded_tbe.bench.harness.timing import Timing
from sharded_tbe.bench.harness.workloads import Workload
from sharded_tbe.bench.tables import display
from sharded_tbe.bench.tables.measure import Bench
from sharded_tbe.bench.tables.results import Report, Result, describe_machine
from sharded_tbe.errors import UserError

STDOUT = Path("-")


def _console(stderr: bool) -> Console:
    # Wide enough that no table is ever squeezed; a narrow terminal wraps the lines.
    return Console(stderr=stderr, width=200, markup=False, highlight=False, emoji=False)


def run(workloads: Sequence[Workload], timing: Timing, json: Path | None = None) -> Report:
    """Measure each workload. One that fails gets an `error`, and the rest still run."""
    for workload in workloads:
        workload.validate()
    if any(workload.model for workload in workloads):
        require_torchrec("Timing a whole model")
    elif not timing.alone and not all(workload.compiled for workload in workloads):
        require_torchrec("Comparing with FBGEMM (--alone times our side only)")
    torch.zeros(1, device=timing.device)  # neither side's build pays for starting CUDA
    report, bench = Report(machine=describe_machine(timing.device)), Bench(timing)
    progress = _console(stderr=True)

    def save() -> None:
        if json and json != STDOUT:
            json.parent.mkdir(parents=True, exist_ok=True)
            json.write_text(report.to_json(), "utf-8")

    save()
    for workload in workloads:
        try:
            with torch.autograd.set_multithreading_enabled(not timing.one_thread):
                result = bench.measure(workload)
        except Exception as error:
            if not isinstance(error, UserError | OSError | torch.OutOfMemoryError):
                traceback.print_exc()
            result = Result(workload=workload, error=str(error) or type(error).__name__)
        report.results.append(result)
        save()
        progress.print(display.headline(result))
        display.show_kernels(result, progress)
    if json == STDOUT:
        print(report.to_json(), end="")
    else:
        display.show(report, _console(stderr=False))
    return report
