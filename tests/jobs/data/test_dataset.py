import gzip
import subprocess
import sys
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sharded_tbe.jobs.data import DataConfig, Dataset, shuffle, tasks
from sharded_tbe.jobs.data.formats import base, parquet
from sharded_tbe.jobs.data.formats.text import file as text
from sharded_tbe.jobs.data.parallel import channel
from sharded_tbe.jobs.data.synthetic import Synthetic
from tests.jobs.data.support import ROWS, open_data, rows_of, unpack

TOTAL, TRAIN = 47, 42
SIZES = [range(0, 20), range(20, 20), range(20, 21), range(21, TOTAL)]


@pytest.fixture(scope="module", params=["csv", "csv.gz", "parquet", "npy", "synthetic"])
def open_numbered(request, tmp_path_factory):
    """Opens TOTAL rows in several files. But for synthetic ones, row i has the id i in C1."""
    kind, folder = request.param, tmp_path_factory.mktemp("numbered")
    for part, rows in enumerate(SIZES):
        lists = [list(range(i, i + i % 4)) for i in rows]
        labels = [i % 2 for i in rows]
        if kind.startswith("csv"):
            lines = [f"{i % 2},{i},{i},{'^'.join(map(str, lists[i - rows.start]))}" for i in rows]
            with (open if kind == "csv" else gzip.open)(folder / f"{part}.{kind}", "wt") as file:
                file.write("\n".join(["label,I1,C1,C2", *lines]))
        elif kind == "parquet":
            table = pa.table({"label": labels, "I1": rows, "C1": rows, "C2": lists})
            pq.write_table(table, folder / f"{part}.parquet", row_group_size=6)
        else:
            for name, array in ("labels", labels), ("dense", rows), ("sparse", np.c_[rows, rows]):
                np.save(folder / f"{part}_{name}.npy", array)
    kind = kind.removesuffix(".gz")
    settings = {"format": kind, "path": str(folder), "dense": ["I1"], "ids": "modulo"}
    settings["features"] = {"C2": {"separator": "^"}}
    if kind == "synthetic":
        settings = {"synthetic": {"rows": TOTAL}, "features": {"C2": {"ids_per_bag": 3}}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "BLOCK_BYTES", 50)
        patch.setattr(base, "BLOCK_ROWS", 4)
        patch.setattr(parquet, "MIN_STREAM_ROWS", 10)
        patch.setattr(tasks, "TASK_BAGS", 20)
        patch.setattr(tasks, "TASK_BYTES", 200)
        patch.setattr(shuffle, "GROUP_ROWS", 15)
        yield lambda **more: Dataset(DataConfig(**settings, **more), {"C1": ROWS, "C2": ROWS})


def test_the_last_tenth_is_held_out(open_numbered):
    dataset, everything = open_numbered(), rows_of(open_numbered(eval_fraction=0))
    assert (dataset.rows("train"), dataset.rows("eval")) == (TRAIN, TOTAL - TRAIN)
    assert (rows_of(dataset), rows_of(dataset, "eval")) == (everything[:TRAIN], everything[TRAIN:])
    if dataset.config.format != "synthetic":
        assert [row[2][0] for row in everything] == [[i] for i in range(TOTAL)]


@given(
    batch_size=st.integers(1, 50),
    world_size=st.integers(1, 4),
    start=st.integers(0, 50),
    shuffle_rows=st.sampled_from([0, 1, 7, 100]),
    split=st.sampled_from(["train", "eval"]),
)
def test_global_batches_depend_on_neither_ranks_nor_restarts(
    open_numbered, batch_size, world_size, start, shuffle_rows, split
):
    dataset = open_numbered(shuffle_rows=shuffle_rows)
    expected = rows_of(dataset, split)
    start %= len(expected) + 2
    ranks = [
        list(dataset.batches(split, batch_size, rank=rank, world_size=world_size, start=start))
        for rank in range(world_size)
    ]
    firsts = range(start, len(expected), batch_size)
    for first, *shares in zip(firsts, *ranks, strict=True):
        rows = expected[first : first + batch_size]
        assert [row for batch in shares for row in unpack(batch)] == rows
        size = len(rows) if world_size == 1 else -(-batch_size // world_size)
        for batch in shares:
            assert (batch.global_rows, batch.position) == (len(rows), first + len(rows))
            assert batch.labels.shape == (size,)
            assert batch.dense.shape == (size, dataset.config.num_dense)


@given(
    batch_size=st.integers(1, 50),
    world_size=st.sampled_from([1, 2, 3, 6]),
    start=st.integers(0, TRAIN),
    shuffle_rows=st.sampled_from([0, 20]),
)
def test_interleaved_batches_depend_on_neither_ranks_nor_restarts(
    open_numbered, batch_size, world_size, start, shuffle_rows
):
    dataset = open_numbered(interleave=6, shuffle_rows=shuffle_rows)
    expected = rows_of(dataset, "train", 1)
    assert sorted(expected) == sorted(rows_of(open_numbered())) != expected
    ranks = [
        dataset.batches("train", batch_size, rank=rank, world_size=world_size, start=start)
        for rank in range(world_size)
    ]
    for first, *shares in zip(range(start, TRAIN, batch_size), *ranks, strict=True):
        rows = expected[first : first + batch_size]
        assert sorted(row for batch in shares for row in unpack(batch)) == sorted(rows)
        assert {(batch.global_rows, batch.position) for batch in shares} == {
            (len(rows), first + len(rows))
        }
        assert len({len(batch.labels) for batch in shares}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("order", [{}, {"shuffle_rows": 20, "interleave": 2}], ids=str)
def test_processes_give_the_batches_that_threads_do(open_numbered, order, monkeypatch):
    monkeypatch.setattr(channel, "MIN_SHARED_BYTES", 8)
    with open_numbered(processes=2, **order) as dataset:
        for share in {}, {"rank": 1, "world_size": 2, "start": 3}:
            expected = rows_of(open_numbered(**order), "train", 5, **share)
            assert rows_of(dataset, "train", 5, **share) == expected


@pytest.mark.slow
@pytest.mark.parametrize("shuffle_rows", [0, 30_000])
def test_batches_stay_whole_while_shared_memory_is_reused(shuffle_rows):
    settings = {"synthetic": {"rows": 100_000}, "shuffle_rows": shuffle_rows, "batch_size": 4096}
    features = {f"C{i}": ROWS for i in range(40)}
    passes = [
        list(Dataset(DataConfig(processes=processes, **settings), features).batches("train"))
        for processes in (0, 1)
    ]
    for ours, expected in zip(*passes, strict=True):
        torch.testing.assert_close(vars(ours), vars(expected), rtol=0, atol=0)


def test_a_window_is_shuffled_as_it_always_was(open_numbered):
    plain = rows_of(open_numbered())
    expected = [
        plain[first + row]
        for first in range(0, TRAIN, 7)
        for row in np.random.default_rng([0, 2, first]).permutation(7)
    ]
    assert rows_of(open_numbered(shuffle_rows=7), epoch=2) == expected


def test_shuffling_stays_within_windows_of_the_training_rows(open_numbered):
    plain, dataset = rows_of(open_numbered()), open_numbered(shuffle_rows=16)
    first, second = (rows_of(dataset, epoch=epoch) for epoch in range(2))
    assert plain != first != second
    for start in range(0, TRAIN, 16):
        assert sorted(first[start : start + 16]) == sorted(plain[start : start + 16])
    assert rows_of(dataset, "eval") == rows_of(open_numbered(), "eval")


def test_nothing_left_to_train_on():
    with pytest.raises(ValueError, match="leaves none of the data's 1 rows for training"):
        Dataset(DataConfig(synthetic={"rows": 1}), {"id": 5}).batches("train")


def test_a_bad_value_is_named_on_the_rank_that_has_it(tmp_path):
    (tmp_path / "a.csv").write_text("label,id\n" + "1,1\n" * 7 + "7,1\n")
    dataset = open_data(tmp_path, ["id"])
    assert len(rows_of(dataset, "train", 4, rank=0, world_size=2)) == 4
    with pytest.raises(ValueError, match="line 9, column 'label'"):
        rows_of(dataset, "train", 4, rank=1, world_size=2)


def test_reading_runs_ahead_by_a_bounded_amount_and_stops_when_closed(monkeypatch):
    loaded, ahead, load = [], threading.Event(), Synthetic.load

    def spy(self, selections):
        loaded.append(selections)
        if len(loaded) >= 5:
            ahead.set()
        return load(self, selections)

    monkeypatch.setattr(Synthetic, "load", spy)
    monkeypatch.setattr(tasks, "TASK_BATCHES", 1)
    dataset = Dataset(DataConfig(synthetic={"rows": 10**9}, processes=0), {"id": 5})
    threads = set(threading.enumerate())
    batches = dataset.batches("train", 1)
    next(batches)
    assert ahead.wait(60)
    batches.close()
    assert len(loaded) <= 8
    assert set(threading.enumerate()) <= threads


@pytest.mark.slow
def test_a_process_may_exit_in_the_middle_of_a_pass():
    code = """
from sharded_tbe.jobs.data import DataConfig, Dataset
batches = Dataset(DataConfig(synthetic={"rows": 10**9}), {"id": 5}).batches("train")
next(batches)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize("processes", [0, 1])
def test_batches_move_to_a_device(device, processes):
    dataset = Dataset(DataConfig(synthetic={"rows": 1000}, processes=processes), {"id": 5})
    (batch,) = dataset.batches("train", pin_for=torch.device(device))
    assert batch.indices.is_pinned() == (device == "cuda")
    moved = batch.to(device, non_blocking=True)
    assert moved.lengths.device.type == device
    assert unpack(moved) == rows_of(dataset)
