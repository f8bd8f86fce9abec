"""Times `sharded-tbe train` on a workload's files, as a user runs it."""

import json
import math
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import torch

from sharded_tbe.bench.jobs.workloads import JobWorkload
from sharded_tbe.errors import InvalidStateError
from sharded_tbe.jobs import output
from sharded_tbe.jobs.config.job import Job
from sharded_tbe.jobs.loading import load_job
from sharded_tbe.sizing import Policy

# A run reports this many times. The first few, in which kernels compile and caches fill, are not
# part of its rate.
REPORTS, WARM_UP_REPORTS = 8, 2
# The engines round differently. Training amplifies that, most of all while the loss falls steeply.
LOSS_TOLERANCE, WARM_UP_LOSS_TOLERANCE = 0.002, 0.02


@dataclass(frozen=True)
class JobRun:
    """What one `train` command measured."""

    engine: str
    cache_policy: str
    rows_per_second: float
    # From the launch until the end of the warm-up, less the time of its rows at the steady rate.
    start_up_seconds: float
    data_wait: float
    losses: list[float]  # One for each report.


@dataclass(frozen=True)
class JobResult:
    """A workload on our engine, and on FBGEMM's with its faster cache policy."""

    workload: str
    rows: int
    ours: JobRun
    fbgemm: JobRun | None

    @property
    def ratio(self) -> float | None:
        if self.fbgemm is None:
            return None
        return self.ours.rows_per_second / self.fbgemm.rows_per_second

    @property
    def losses_agree(self) -> bool | None:
        if self.fbgemm is None:
            return None
        limits = [WARM_UP_LOSS_TOLERANCE] * WARM_UP_REPORTS + [LOSS_TOLERANCE] * REPORTS
        pairs = zip(self.ours.losses, self.fbgemm.losses, strict=True)
        return all(math.isclose(*pair, rel_tol=limits[i]) for i, pair in enumerate(pairs))


class Timer:
    """Runs one workload's job on any engine, with its files in `folder / "data"`."""

    def __init__(
        self, workload: JobWorkload, folder: Path, rows: int | None, overrides: Sequence[str]
    ) -> None:
        self.data = folder / "data"
        self._folder, self._config = folder, workload.config
        self._overrides = [
            f"data={json.dumps({**workload.data, 'path': str(self.data)})}",
            *([f"tables={json.dumps(workload.tables)}"] if workload.tables else []),
            *workload.overrides,
            *("train.eval_every=null", "train.tensorboard=false"),
            *("checkpoint.every=null", "checkpoint.at_end=false"),
            *overrides,
        ]
        self.job: Job = load_job(self._config, self._overrides)
        self._step_rows = self.job.data.batch_size * self.job.train.accumulate
        self._report_steps = math.ceil((rows or workload.rows) / self._step_rows / REPORTS)
        self._uses_host_memory = False
        self.rows = REPORTS * self._report_steps * self._step_rows

    def ours(self) -> JobRun:
        return self._run("local", self.job.embeddings.cache_policy)

    def fbgemm(self) -> JobRun:
        # FBGEMM has no cache on a CPU. Our own run has shown whether the plan uses one.
        on_gpu = self.job.device != "cpu" and torch.cuda.is_available()
        has_cache = on_gpu and self._uses_host_memory
        policies = get_args(Policy) if has_cache else [self.job.embeddings.cache_policy]
        runs = [self._run("fbgemm", policy) for policy in policies]
        return max(runs, key=lambda run: run.rows_per_second)

    def _run(self, engine: str, policy: str) -> JobRun:
        output_dir = self._folder / f"{engine}-{policy}"
        settings = [f"engine={engine}", f"embeddings.cache_policy={policy}"]
        settings += [f"output_dir={output_dir}", f"train.log_every={self._report_steps}"]
        seconds_to_reports = _train([self._config, *self._overrides, *settings])
        lines = map(json.loads, (output_dir / output.REPORTS).read_text().splitlines())
        reports = [line for line in lines if line["split"] == "train"]
        steady, report_rows = reports[WARM_UP_REPORTS:], self._report_steps * self._step_rows
        self._uses_host_memory |= any("cache_hit_rate" in report for report in reports)
        if not steady:
            raise InvalidStateError("the job ended before its warm-up had: do not shorten it")
        seconds = [report_rows / report["rows_per_second"] for report in steady]
        waits = (report["data_wait"] * each for report, each in zip(steady, seconds, strict=True))
        rate = len(steady) * report_rows / sum(seconds)
        warm_up_seconds = seconds_to_reports[WARM_UP_REPORTS - 1]
        return JobRun(
            engine=engine,
            cache_policy=policy,
            rows_per_second=rate,
            start_up_seconds=warm_up_seconds - WARM_UP_REPORTS * report_rows / rate,
            data_wait=sum(waits) / sum(seconds),
            losses=[report["loss"] for report in reports],
        )


def _train(arguments: list[str]) -> list[float]:
    """Run the command, and return the seconds from its launch to each of its training reports."""
    command = [sys.executable, "-u", "-m", "sharded_tbe", "train", *arguments]
    launched, seconds, lines = time.perf_counter(), [], []
    # Either of these would have the job draw a progress bar in place of its lines.
    environment = {
        k: v for k, v in os.environ.items() if k not in ("FORCE_COLOR", "TTY_COMPATIBLE")
    }
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment
    ) as job:
        assert job.stdout is not None
        for line in job.stdout:
            lines.append(line)
            if " train: loss " in line:
                seconds.append(time.perf_counter() - launched)
    if job.returncode:
        raise InvalidStateError(
            f"the job ended with status {job.returncode}:\n{''.join(lines[-20:])}"
        )
    return seconds
