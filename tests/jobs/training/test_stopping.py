import itertools
import signal
from types import SimpleNamespace

import pytest

from sharded_tbe.jobs.training import stopping
from tests.distributed.launch import torchrun


@pytest.mark.parametrize(("step_seconds", "polls_per_check"), [(0.001, 128), (0.1, 5), (3, 1)])
def test_ranks_compare_notes_twice_a_second(monkeypatch, step_seconds, polls_per_check):
    steps, checks, requests = 0, [], SimpleNamespace(first=None)
    clock = SimpleNamespace(monotonic=lambda: steps * step_seconds)
    monkeypatch.setattr(stopping, "time", clock)
    ranks = SimpleNamespace(size=2, maximum=lambda notes: checks.append(steps) or notes)
    agreement = stopping.Stopping(ranks, requests)
    for steps in range(1, 1000):
        requests.first = signal.SIGTERM if steps >= 800 else None
        if agreement.poll() == signal.SIGTERM:
            break
    assert 800 <= steps < 800 + polls_per_check
    assert [b - a for a, b in itertools.pairwise(checks[-3:])] == [polls_per_check] * 2


def test_a_signal_that_a_check_before_a_report_finds_stops_the_job():
    requests = SimpleNamespace(first=None)
    agreement = stopping.Stopping(SimpleNamespace(size=2, maximum=lambda notes: notes), requests)
    for _ in range(100):
        agreement.poll()
    requests.first = signal.SIGTERM
    agreement.check()
    assert agreement.poll() == signal.SIGTERM


JOB = """
device: cpu
data: {format: csv, batch_size: 8, processes: 1}
tables: {id: {rows: 50}}
planner: {sample_batches: 0}
train: {tensorboard: false, log_every: 10000}
checkpoint: {every: 290, keep: 9}
"""


@pytest.mark.slow
def test_a_bad_value_on_one_rank_stops_all_before_anything_is_saved(tmp_path):
    pytest.importorskip("torchrec")
    lines = [f"{i % 2},{i % 50}" for i in range(6000)]
    lines[4100] = "7,1"  # This is in the second rank's half of batch 513.
    (tmp_path / "a.csv").write_text("\n".join(["label,id", *lines]))
    (tmp_path / "job.yaml").write_text(JOB)
    paths = f"data.path={tmp_path / 'a.csv'}", f"output_dir={tmp_path}"
    done = torchrun(2, "-m", "sharded_tbe", "train", tmp_path / "job.yaml", *paths)
    assert done.returncode != 0
    message = f"{tmp_path}/a.csv, line 4102, column 'label': '7' is not a label"
    assert f"error on rank 0: {message}" in done.stderr
    assert f"error on rank 1: {message}" in done.stderr
    (saved,) = (tmp_path / "checkpoints").iterdir()
    assert saved.name.endswith("290")
