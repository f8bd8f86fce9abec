"""The logger of an instance, the schedule of its reports, and its statistics."""

import logging
from itertools import islice

import pytest

from sharded_tbe._util.log import report_steps
from tests.support import DIMS, ROWS, batch_of, make_module, random_batch, train

COUNTERS = "requested_ids unique_ids unique_misses no_slot evictions write_backs bytes_moved"


@pytest.mark.parametrize("first", [100, 7])
def test_reports_thin_out_by_powers_of_ten(first):
    multiples = [*range(1, 10), *range(10, 100, 10), 100, 200]
    assert list(islice(report_steps(first), 20)) == [first * m for m in multiples]


def test_construction_logs_tables_and_memory(caplog):
    with caplog.at_level(logging.INFO, "sharded_tbe"):
        tbe = make_module("cpu", "mixed")
    assert all(record.name.startswith("sharded_tbe") for record in caplog.records)
    lines = [line for message in caplog.messages for line in message.splitlines()]
    assert all(line.lstrip("[").startswith(tbe.uuid) for line in lines)
    lines = [line.replace(tbe.uuid, "") for line in lines]
    for table, rows, dim in zip(tbe.tables, ROWS, DIMS, strict=True):
        words = [table.name, str(rows), str(dim), table.placement]
        assert any(all(word in line for word in words) for line in lines)
    assert "iB" in caplog.text or "bytes" in caplog.text


def test_each_instance_has_its_own_prefix(caplog):
    modules = [make_module("cpu"), make_module("cpu")]
    assert modules[0].uuid != modules[1].uuid
    for module in modules:
        module.logger.warning("%d%% done", 50)
        assert module.uuid in caplog.messages[-1] and caplog.messages[-1].endswith("50% done")


def test_the_library_is_silent_by_default(capfd):
    train(make_module("cpu", "mixed", stats_interval=1), [random_batch(0)] * 3)
    assert capfd.readouterr() == ("", "")


def test_reports_hold_recent_and_total_counts(device, caplog):
    reports = []
    tbe = make_module(device, "mixed", stats_interval=2, stats_reporter=reports.append)
    with caplog.at_level(logging.INFO, "sharded_tbe"):
        for seed in range(45):
            random_batch(seed, device).train(tbe).cpu()
    steps = [*range(2, 21, 2), 40]
    assert [report.step for report in reports] == steps
    assert [report.total.calls for report in reports] == steps
    assert sum("miss" in message for message in caplog.messages) >= len(steps)
    for counter in COUNTERS.split():
        total = reports[-1].total
        assert getattr(total, counter) == sum(getattr(r.recent, counter) for r in reports) > 0
        assert getattr(total, counter) == sum(getattr(t, counter) for t in total.tables.values())


def test_reset_starts_the_counts_again(device):
    reports = []
    tbe = make_module(device, "cached", stats_interval=2, stats_reporter=reports.append)
    batch = batch_of([[1, 1], [2], []], device)
    train(tbe, [batch] * 3)
    tbe.cache_stats()
    tbe.reset_cache_stats()
    assert not any(getattr(tbe.cache_stats(), name) for name in ["calls", *COUNTERS.split()])
    for _ in range(4):
        batch.train(tbe).cpu()
    stats = tbe.cache_stats()
    assert (stats.calls, stats.requested_ids, stats.unique_misses) == (4, 12, 0)
    assert reports and all(report.recent.requested_ids >= 0 for report in reports)


def test_a_module_without_a_cache_counts_nothing(device):
    tbe = make_module(device)
    random_batch(0, device).train(tbe)
    assert (tbe.cache_stats().unique_ids, tbe.cache_stats().tables) == (0, {})
