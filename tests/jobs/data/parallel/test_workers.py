import itertools
import operator
import os
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sharded_tbe.jobs.data import DataConfig, Dataset, pool, tasks
from sharded_tbe.jobs.data.parallel.workers import SPARE_RESULTS, Workers
from tests.jobs.data.support import open_data, read, rows_of

pytestmark = pytest.mark.slow


def workers_of(parent):
    """The living reader processes that `parent` has started, wherever they are now."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            if f"parallel.serve\0{parent}\0".encode() in path.read_bytes():
                found.append(int(path.parent.name))
        except OSError:
            pass
    return found


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def many_tasks(tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "TASK_BATCHES", 1)
    (tmp_path / "a.csv").write_text("label,id\n" + "".join(f"1,{i}\n" for i in range(500)))
    return open_data(tmp_path, ["id"], processes=2, batch_size=5, ids="modulo")


def test_the_pool_stays_full_while_its_results_are_taken():
    items = iter(range(20))
    with Workers(3, use_processes=False) as workers:
        for result in itertools.islice(workers.map(int, items), 10):
            time.sleep(0.01)  # The consumer is the slower side.
            assert 20 - operator.length_hint(items) == result + 3 + SPARE_RESULTS


def test_workers_end_with_their_pass_or_with_the_block_that_keeps_them(many_tasks):
    batches = many_tasks.batches("train")
    next(batches)
    assert workers_of(os.getpid())
    batches.close()
    assert not workers_of(os.getpid())
    with many_tasks:
        first = rows_of(many_tasks)
        kept = workers_of(os.getpid())
        assert rows_of(many_tasks) == first and workers_of(os.getpid()) == kept != []
        assert rows_of(pickle.loads(pickle.dumps(many_tasks))) == first
    assert not workers_of(os.getpid())


def test_a_dead_worker_is_an_error_that_names_its_file_and_line(many_tasks):
    batches = many_tasks.batches("train")
    next(batches)
    os.kill(workers_of(os.getpid())[0], signal.SIGKILL)
    with pytest.raises(RuntimeError, match=r"killed by signal 9 .*a\.csv, near line \d+"):
        list(batches)
    assert not workers_of(os.getpid())


def test_workers_outlast_the_signals_that_ask_a_job_to_save(many_tasks):
    batches = many_tasks.batches("train")
    next(batches)
    for worker in workers_of(os.getpid()):
        for number in signal.SIGTERM, signal.SIGINT:
            os.kill(worker, number)
    assert sum(batch.rows for batch in batches) == 495


def test_errors_and_warnings_come_back_from_a_worker(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"label": [1, 1], "id": [[3], [4, -1]]}), path)
    with pytest.warns(UserWarning, match="If it is padding"):
        read(path, ["id"], format="parquet", processes=1)
    pq.write_table(pa.table({"label": [1, 5], "id": [3, 4]}), path)
    with pytest.raises(ValueError, match=r"a\.parquet, row 2, column 'label': 5 is not a label"):
        read(path, ["id"], format="parquet", processes=1)


# The script has no guard around its main part, and leaves a forked child behind.
UNGUARDED = """
import os, sys
from sharded_tbe.jobs.data import DataConfig, Dataset
batches = Dataset(DataConfig(synthetic={"rows": 10**9}), {"id": 5}).batches("train")
next(batches)
if os.fork() == 0:
    sys.stdin.read()
    os._exit(0)
print("reading", flush=True)
sys.stdin.read()
"""


def test_no_worker_outlives_a_killed_job(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], **pipes) as job:
        assert job.stdout.readline() == b"reading\n"
        assert workers_of(job.pid)
        job.kill()
        wait_until(lambda: not workers_of(job.pid))


@pytest.mark.parametrize(
    ("cores", "ranks", "rows", "expected"),
    [(16, 1, 10**7, 14), (16, 4, 10**7, 4), (2, 4, 10**7, 1), (256, 1, 10**7, 32), (16, 1, 99, 0)],
)
def test_the_default_follows_the_ranks_cores(monkeypatch, cores, ranks, rows, expected):
    monkeypatch.setattr(pool, "core_limit", lambda: cores)
    monkeypatch.setattr(pa, "set_cpu_count", lambda count: None)
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    workers = Dataset(DataConfig(synthetic={"rows": rows}), {"id": 5})._workers
    assert workers.count * workers.use_processes == expected
