"""Starting, stopping and failing, and who may call."""

import contextlib
import os
import re
import shutil
import signal
import socket
import ssl
import subprocess
import sys

import pytest
from numpy.testing import assert_allclose

from sharded_tbe.cli import main
from sharded_tbe.errors import InvalidStateError, InvalidValueError
from sharded_tbe.server.access import Tokens, read_token
from sharded_tbe.server.hosting import HostingOptions, table_host
from sharded_tbe.server.running import ServerOptions
from tests.server.support import (
    PATIENCE,
    Running,
    command,
    encode,
    read_answer,
    serving,
    tensors,
    wait_until,
)
from tests.server.toy import MODEL, some_rows

ROWS = some_rows(0)


def test_it_is_live_but_not_ready_while_it_loads(toy):
    with serving(toy.newest, wait=False) as server:
        assert server.url.startswith("http://127.0.0.1:")
        assert server.get("/v2/health/live").status == 200
        assert server.get("/v2/health/ready").status == 503
        assert server.infer("predict", ROWS).status == 503
        assert server.metric("ready") == 0
        server.host.may_open.set()
        wait_until(lambda: server.get("/v2/health/ready").status == 200)
        assert server.infer("predict", ROWS).status == 200
        assert server.metric("ready") == 1


def test_a_drain_finishes_the_requests_that_have_come(toy):
    with serving(toy.newest, drain_delay=0.5) as server:
        with (
            contextlib.closing(server.connect()) as probe,
            server.held_up(ROWS) as submit,
        ):
            queued = [submit(server.infer, "predict", ROWS) for _ in range(4)]
            wait_until(lambda: server.metric("queue_requests") == 5)
            probe.connect()
            server.stop()
            probe.request("GET", "/v2/health/ready")
            assert read_answer(probe).status == 503
            assert not server.ended.done()
        for answer in (future.result() for future in [server.first, *queued]):
            assert_allclose(answer.outputs["prediction"], toy.predict(ROWS), atol=1e-6)
            assert answer.headers["Connection"] == "close"
        server.ended.result(PATIENCE)


def test_when_the_tables_fail_even_a_stuck_request_gets_503(toy):
    with serving(toy.newest) as server:
        with server.held_up(ROWS):
            server.host.cause = "rank 1 has died"
            for answer in (server.get("/v2/health/ready"), server.first.result(PATIENCE)):
                assert answer.status == 503
                assert "rank 1 has died" in answer.error
        with pytest.raises(InvalidStateError, match="rank 1 has died"):
            server.ended.result(PATIENCE)


def test_an_error_that_lasts_ends_the_server(toy):
    with serving(toy.newest) as server:
        server.host.error = RuntimeError("an illegal memory access")
        assert server.infer("predict", ROWS).status == 503
        with pytest.raises(InvalidStateError, match="no longer runs"):
            server.ended.result(PATIENCE)


def test_each_token_opens_only_its_own_endpoints(toy):
    with serving(toy.newest, tokens=Tokens(b"client", b"operator")) as server:
        for token in (None, "clien", "client2", "\xe9", "client", "operator"):
            assert server.get("/v2/health/ready", token).status == 200
            as_client = 200 if token == "client" else 401
            assert server.infer("predict", ROWS, token=token).status == as_client
            for path in ("/metrics", "/v2", "/v2/models/embed", "/v2/models/embed/ready"):
                assert server.get(path, token).status == as_client
            as_admin = 200 if token == "operator" else 401
            assert server.get("/admin/versions", token).status == as_admin
            assert server.call("DELETE", "/admin/pin", token=token).status == as_admin
            pin = f'{{"version": "{toy.version}"}}'
            assert server.call("PUT", "/admin/pin", pin, token=token).status == as_admin
    with serving(toy.newest) as server:
        assert server.call("DELETE", "/admin/pin", token="operator").status == 403


@pytest.mark.parametrize("saved", [b"abc", b"abc\n", b"\xef\xbb\xbf abc\r\n"])
def test_a_token_file_reads_as_editors_save_it(tmp_path, saved):
    (tmp_path / "token").write_bytes(saved)
    assert read_token(tmp_path / "token", "UNSET") == b"abc"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--token-file=empty"], "empty must hold one token"),
        (["--token-file=absent"], "absent"),
        (["--token-file=token", "--admin-token-file=token"], "the clients' token"),
        (["--tls-key=token"], "needs --tls-cert"),
        (["--tls-cert=token"], "PEM certificate"),
        (["--max-body=80%"], "--max-body"),
        (["--max-body=2GiB"], "--max-body"),
        (["--host="], "--host is empty"),
    ],
)
def test_bad_flags_stop_the_command_before_it_listens(
    tmp_path, monkeypatch, capsys, flags, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").write_text("\n")
    (tmp_path / "token").write_text("abc")
    with pytest.raises(SystemExit, match="1"):
        main(["serve", "export", "--port=0", *flags])
    assert message in capsys.readouterr().err


def test_a_port_in_use_is_named(toy):
    with socket.create_server(("127.0.0.1", 0)) as taken, table_host(HostingOptions()) as host:
        port = taken.getsockname()[1]
        with pytest.raises(InvalidValueError, match=f"cannot listen on port {port}"):
            Running(ServerOptions(export=toy.newest, port=port), host)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_the_command_serves_tls_with_a_token_and_drains_on_sigterm(toy, tmp_path, device):
    certificate, key, log = tmp_path / "cert.pem", tmp_path / "key.pem", tmp_path / "log"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*make.split(), *names], check=True, capture_output=True)
    flags = f"--tls-cert={certificate}", f"--tls-key={key}", f"--devices={device}"
    tls = ssl.create_default_context(cafile=certificate)
    env = os.environ | {"SHARDED_TBE_TOKEN": "sesame"}
    body, _ = encode(tensors(ROWS))
    with command(toy.newest, *flags, log=log, tls=tls, env=env) as (process, server):
        assert server.url.startswith("https://127.0.0.1:")
        assert server.infer("predict", ROWS).status == 401
        with contextlib.closing(server.connect()) as connection:
            headers = {"Authorization": "Bearer sesame", "Content-Length": str(len(body))}
            connection.request("POST", "/v2/models/predict/infer", body[:10], headers)
            wait_until(lambda: b"queue_requests 1" in server.get("/metrics", "sesame").body)
            process.send_signal(signal.SIGTERM)
            wait_until(lambda: "stopping, with 1 requests" in log.read_text())
            connection.send(body[10:])
            outputs = read_answer(connection).outputs
        assert_allclose(outputs["prediction"], toy.predict(ROWS), atol=1e-5)
        assert process.wait(PATIENCE) == 0
    text = log.read_text()
    assert re.search(rf"\[[0-9a-f-]{{36}}\] serving version {toy.version}", text)
    assert "sesame" not in text and "Traceback" not in text


@pytest.mark.slow
def test_sigterm_does_not_wait_for_an_export_that_is_loading(toy, tmp_path):
    (tmp_path / "endless.py").write_text("""
import pathlib, torch

def model(dense_inputs, dims):
    pathlib.Path(__file__).with_name("loading").touch()
    for _ in range(10**6):
        torch.ones(300, 300) @ torch.ones(300, 300)
""")
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    flags = "--allow-import", "--poll=0.05", "--devices=cpu"
    with command(toy.newest, *flags, log=tmp_path / "log", env=env) as (process, server):
        toy.export(toy.newest, model=MODEL.model_copy(update={"type": "endless:model"}))
        wait_until((tmp_path / "loading").exists)
        assert server.infer("predict", ROWS).status == 200
        process.terminate()
        assert process.wait(PATIENCE) == 0
