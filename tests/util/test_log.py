import itertools
import logging

from sharded_tbe._util.log import InstanceLogger, report_steps


def test_each_logger_tags_its_lines_with_its_own_uuid(caplog):
    first, second = InstanceLogger(), InstanceLogger()
    with caplog.at_level(logging.INFO, "sharded_tbe"):
        first.info("%d rows", 3)
    assert caplog.messages == [f"[{first.uuid}] 3 rows"]
    assert first.uuid != second.uuid


def test_reports_grow_ten_times_rarer_after_every_nine():
    steps = list(itertools.islice(report_steps(5), 11))
    assert steps == [5, 10, 15, 20, 25, 30, 35, 40, 45, 50, 100]
