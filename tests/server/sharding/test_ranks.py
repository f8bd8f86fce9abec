"""Ranks on loopback, of which the test's own process is the first."""

import contextlib
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sharded_tbe.errors import CapacityError, InvalidStateError, InvalidValueError, MissingFileError
from sharded_tbe.server.hosting import HostingOptions
from sharded_tbe.serving import Lookup, export_tables
from tests.server.sharding.support import (
    Model,
    assert_follows_deltas,
    assert_same_answers,
    damage,
    follow_with_stuck_lookups,
    random_request,
    wait_until,
)
from tests.server.support import serving
from tests.server.toy import some_rows
from tests.serving import oracle

pytestmark = pytest.mark.slow


def options(device="cpu", **more):
    # All ranks share the first GPU.
    device = "cuda:0" if device == "cuda" else device
    return HostingOptions(**{"devices": (device,), "sharding": "row_wise", **more})


@contextlib.contextmanager
def slow_to_read(file):
    """Turn a file into a pipe. The result waits for a reader, who gets the bytes at the end."""
    data = file.read_bytes()
    file.unlink()
    os.mkfifo(file)
    pipes = []

    def has_reader():
        with contextlib.suppress(OSError):
            pipes.append(os.open(file, os.O_WRONLY | os.O_NONBLOCK))
        return pipes

    try:
        yield lambda: wait_until(has_reader)
    finally:
        for pipe in pipes:
            os.write(pipe, data)
            os.close(pipe)
        file.unlink()
        file.write_bytes(data)


@pytest.mark.parametrize("sharding", ["table_wise", "row_wise"])
@pytest.mark.parametrize("size", [2, 4])
def test_ranks_answer_as_one_lookup(launcher, model, device, size, sharding):
    with launcher.host(size, options(device, sharding=sharding)) as host:
        assert_follows_deltas(host, model, device)
    assert launcher.exit_codes() == [0] * (size - 1)


@pytest.mark.parametrize("sharding", ["table_wise", "row_wise"])
def test_predictions_over_http_follow_a_delta(launcher, toy, tmp_path, device, sharding):
    rows = some_rows(seed=0, count=40)
    with (
        launcher.starting(4, options(device)),
        serving(toy.newest, options(device, sharding=sharding)) as server,
    ):
        for _ in range(2):
            wait_until(lambda: server.version() == toy.version)
            predictions = server.infer("predict", rows).outputs["prediction"]
            assert predictions == pytest.approx(
                toy.predict(rows), abs=1e-3 if device == "cuda" else 1e-5
            )
            toy.train(tmp_path / "deltas")


def test_what_one_rank_refuses_leaves_all_serving(launcher, model, tmp_path):
    lookup, delta = Lookup(model.export, "cpu"), model.write_delta()
    broken = Model(tmp_path / "broken").export
    large = export_tables(tmp_path / "large", oracle.random_weights({"user": (20_000, 12)}))
    for folder in (delta, broken):
        damage(max(folder.glob("table-0000-*")))
    with launcher.host(2, options(hbm=203_000)) as host:
        tables = host.open(model.export)
        with pytest.raises(InvalidValueError, match=r"damaged.*\(on rank 1\)"):
            tables.read_delta(delta)
        with pytest.raises(InvalidValueError, match=r"damaged.*\(on rank 1\)"):
            host.open(broken)
        with pytest.raises(CapacityError, match="no room"):
            host.open(large)
        assert_same_answers(tables, lookup, model.export)
        assert tables.cache_stats().unique_misses == 0
        assert host.failure() is None

        tables.close()
        assert_same_answers(host.open(large), Lookup(large, "cpu"), large)


def test_lookups_go_on_while_a_rank_reads(launcher, model, tmp_path):
    lookup, delta = Lookup(model.export, "cpu"), model.write_delta()
    other = Model(tmp_path / "other", seed=50).export
    with launcher.host(2, options()) as host, ThreadPoolExecutor() as threads:
        tables = host.open(model.export)
        with (
            slow_to_read(max(delta.glob("table-0000-*"))) as wait_for_delta_reader,
            slow_to_read(max(other.glob("table-0000-*"))) as wait_for_export_reader,
        ):
            reading = threads.submit(tables.read_delta, delta)
            opening = threads.submit(host.open, other)
            wait_for_delta_reader()
            wait_for_export_reader()
            assert_same_answers(tables, lookup, model.export)
            assert not reading.done() and not opening.done()
        reading.result()()
        lookup.apply_delta(delta)
        assert_same_answers(tables, lookup, model.export)
        assert_same_answers(opening.result(), Lookup(other, "cpu"), other)


@pytest.mark.parametrize("size", [2, 4])
def test_a_killed_rank_fails_the_group_until_it_is_started_again(launcher, model, size):
    request, last = random_request(model.export, 5), size - 1
    gone = f"rank {last} is gone"
    with pytest.raises(InvalidStateError, match=gone), launcher.host(size, options()) as host:
        tables = host.open(model.export)
        before = tables.pool(*request)
        launcher.ranks[last].kill()
        assert gone in wait_until(host.failure)
        with pytest.raises(InvalidStateError, match=gone):
            tables.pool(*request)
        tables.close()
        codes = launcher.exit_codes()
    assert codes == [1] * (size - 2) + [-signal.SIGKILL]

    with launcher.host(size, options()) as host:
        assert torch.equal(host.open(model.export).pool(*request), before)


def test_every_rank_fails_if_the_first_does(launcher, tmp_path):
    with pytest.raises(MissingFileError), launcher.host(3, options()) as host:
        host.open(tmp_path)
    assert launcher.exit_codes() == [1, 1]


def test_a_group_outlasts_idleness_and_sigterm_but_not_a_rank_that_hangs(launcher, model):
    timeout, lookup = 2.0, Lookup(model.export, "cpu")
    silent = "rank 2 has not answered for 2 s"
    with (
        pytest.raises(InvalidStateError, match=silent),
        launcher.host(3, options(rank_timeout=timeout)) as host,
    ):
        tables = host.open(model.export)
        for process in launcher.ranks.values():
            process.terminate()
        # This is longer than any wait that has a limit.
        time.sleep(3.2 * timeout)
        assert_same_answers(tables, lookup, model.export)

        os.kill(launcher.ranks[2].pid, signal.SIGSTOP)
        with pytest.raises(InvalidStateError, match=silent):
            tables.pool(*random_request(model.export, 50))
        assert host.failure() == silent
        launcher.ranks[1].join(60)
    assert launcher.ranks[1].exitcode == 1


def test_a_lookup_that_never_ends_fails_the_group_despite_heartbeats(launcher, model):
    launcher.target = follow_with_stuck_lookups
    silent = "rank 1 has not answered for 4.5 s"
    with (
        pytest.raises(InvalidStateError, match=silent),
        launcher.host(2, options(rank_timeout=1.5)) as host,
    ):
        host.open(model.export).pool(*random_request(model.export, 50))
    assert launcher.exit_codes() == [1]
