import dataclasses
import json

import pytest

from sharded_tbe.bench.jobs import files, readers, training
from sharded_tbe.bench.jobs.workloads import JOBS
from sharded_tbe.cli import main
from sharded_tbe.jobs.data import Dataset
from tests.jobs.data.support import rows_of


@pytest.mark.parametrize("name", JOBS)
def test_a_workloads_job_reads_its_files_and_no_row_repeats(tmp_path, monkeypatch, name):
    monkeypatch.setattr(files, "PART_VALUES", 2000)
    timer = training.Timer(JOBS[name], tmp_path, 150, ["data.batch_size=10"])
    files.write_files(JOBS[name], timer.rows, timer.data)
    rows = rows_of(Dataset(timer.job.data, timer.job.feature_rows))
    assert len(rows) == len(set(map(str, rows))) == timer.rows == 160
    assert list(map(len, rows[0][2])) == [column.ids_per_bag for column in JOBS[name].columns]


def test_both_formats_give_the_same_batches_and_are_measured(tmp_path):
    results = []
    for name, rows in ("criteo-parquet", 50), ("criteo-tsv", 50), ("criteo-tsv", 60):
        folder = tmp_path / f"{name}-{rows}"
        files.write_files(JOBS[name], rows, folder)
        results.append(readers.measure(JOBS[name], folder, rows, rounds=1))
    assert results[0].checksum == results[1].checksum != results[2].checksum
    assert all(result.peak_bytes > 2**20 for result in results)


def test_losses_that_drift_apart_are_noticed():
    ours = training.JobRun("local", "lfu", 3.0, 1.0, 0.0, losses=[0.5, 0.4])
    theirs = dataclasses.replace(ours, rows_per_second=2.0, losses=[0.5, 0.41])
    result = training.JobResult("any", 10, ours, theirs)
    assert (result.ratio, result.losses_agree) == (1.5, False)


@pytest.mark.slow
def test_whole_jobs_run_on_both_engines(capsys, device):
    pytest.importorskip("torchrec")
    settings = ["data.batch_size=64", f"device={device}"]
    with pytest.raises(SystemExit) as ended:
        main(["bench", "jobs", "-w", "lists-parquet", "--rows=4000", "--json", *settings])
    assert ended.value.code == 0
    (result,) = json.loads(capsys.readouterr().out)
    assert (result["rows"], result["losses_agree"]) == (4096, True)
    for side in "ours", "fbgemm":
        first, *_, last = result[side]["losses"]
        assert last < first
