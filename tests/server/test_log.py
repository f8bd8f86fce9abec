"""What a server writes to its log."""

import logging
import re

import pytest

from sharded_tbe._util.log import InstanceLogger
from sharded_tbe.server.app import ConnectionLogger
from tests.server.support import serving


def test_the_parts_of_a_server_share_its_uuid(toy, caplog):
    with caplog.at_level(logging.INFO, "sharded_tbe"), serving(toy.newest) as server:
        (uuid,) = re.findall(r'uuid="(.+?)"', server.get("/metrics").body.decode())
    assert f"[{uuid}] the plan for" in caplog.text
    others = [record for record in caplog.records if not record.message.startswith(f"[{uuid}]")]
    assert {record.filename for record in others} == {"lookup.py"}


@pytest.mark.parametrize(
    ("model", "headers", "status"),
    [
        *(("embed", {"Content-Encoding": name}, 400) for name in ("gzip", "deflate", "br", "zstd")),
        ("embed", {"Content-Length": "many"}, 400),
        ("unknown", {"Content-Encoding": "gzip"}, 404),
    ],
)
def test_a_request_that_cannot_be_read_logs_no_error(toy, caplog, model, headers, status):
    with serving(toy.newest) as server:
        answer = server.call("POST", f"/v2/models/{model}/infer", b"not compressed", headers)
        assert answer.status == status
        assert server.infer("embed", {"user": ["1"]}).status == 200
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


def test_any_other_error_of_a_connection_keeps_its_traceback(caplog):
    logger = InstanceLogger()
    ConnectionLogger(logger).exception("Unhandled exception", exc_info=KeyError("a bug"))
    assert f"[{logger.uuid}] Unhandled exception" in caplog.text
    assert "KeyError: 'a bug'" in caplog.text
