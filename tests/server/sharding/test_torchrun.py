"""The real command under the real torchrun, on loopback."""

import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import sys

import pytest
import torch

from sharded_tbe.serving import Lookup, export_delta, export_tables
from tests.server.sharding.support import assert_close, wait_until
from tests.serving import oracle

pytestmark = pytest.mark.slow

SHAPES = {"user": (40_000, 12), "item": (300, 4), "shop": (300, 4)}
BATCH = 30


class Torchrun:
    """Two ranks of `sharded-tbe serve`, which are started again once."""

    def __init__(self, log, *arguments):
        launch = "--standalone --local-addr 127.0.0.1 --nproc-per-node 2 --max-restarts 1"
        command = [sys.executable, "-m", "torch.distributed.run", *launch.split()]
        command += ["-m", "sharded_tbe", "serve", *map(str, arguments)]
        self.log = log
        with log.open("w") as output:
            self.process = subprocess.Popen(command, stdout=output, stderr=output)

    def wait_for(self, pattern, count=1):
        """The match of this number in the log."""

        def matches():
            assert self.process.poll() is None, self.log.read_text()
            return re.findall(pattern, self.log.read_text())[count - 1 :]

        return wait_until(matches, seconds=180)[0]

    def stop(self):
        self.process.terminate()
        self.process.wait(60)


def call(port, path, body=None):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as client:
        client.request("GET" if body is None else "POST", path, body and json.dumps(body))
        reply = client.getresponse()
        return reply.status, json.load(reply)


def embed(port, indices, offsets):
    inputs = []
    for number, feature in enumerate(SHAPES):
        bags = offsets[number * BATCH : (number + 1) * BATCH + 1]
        for ending, data in (("values", indices[bags[0] : bags[-1]]), ("lengths", bags.diff())):
            about = {"name": f"{feature}.{ending}", "datatype": "INT64", "shape": [len(data)]}
            inputs.append({**about, "data": data.tolist()})
    return call(port, "/v2/models/embed/infer", {"inputs": inputs})


def pooled(answer):
    status, reply = answer
    assert status == 200, reply
    outputs = {each["name"]: each["data"] for each in reply["outputs"]}
    return torch.cat([torch.tensor(outputs[name]).view(BATCH, -1) for name in SHAPES], 1)


def test_a_group_follows_deltas_recovers_from_a_killed_rank_and_drains(tmp_path):
    export = export_tables(tmp_path / "export", oracle.random_weights(SHAPES), pooling="mean")
    lookup = Lookup(export, "cpu")
    request = oracle.random_request([rows for rows, _ in SHAPES.values()], BATCH)
    flags = "--port 0 --devices cpu --hbm 500KB --poll 0.05 --drain-delay 2"
    group = Torchrun(tmp_path / "log", export, *flags.split())
    listening = r"Serving embed at http://127.0.0.1:(\d+)"
    try:
        port = int(group.wait_for(listening))
        assert "'user': row_wise on devices [0, 1]" in group.log.read_text()
        assert_close(pooled(embed(port, *request)), lookup(*request))

        weights = oracle.random_weights(SHAPES, seed=1)
        changed = {name: torch.arange(0, rows, 2) for name, (rows, _) in SHAPES.items()}
        lookup.apply_delta(export_delta(tmp_path / "deltas", weights, changed, after=export))
        group.wait_for("updated .* rows", count=2)
        before = pooled(embed(port, *request))
        assert_close(before, lookup(*request))

        os.kill(int(group.wait_for(r"process (\d+) holds shards")), signal.SIGKILL)
        # On a busy machine, rank 0 may have gone too before it is asked.
        with contextlib.suppress(ConnectionError):
            status, reply = embed(port, *request)
            assert status == 503 and "rank 1 is gone" in reply["error"]
            assert call(port, "/v2/health/ready")[0] == 503
        group.wait_for("error on rank 0: .*rank 1 is gone")

        port = int(group.wait_for(listening, count=2))
        assert call(port, "/v2/health/ready")[0] == 200
        assert torch.equal(pooled(embed(port, *request)), before)

        group.process.terminate()
        wait_until(lambda: call(port, "/v2/health/ready")[0] == 503)
        assert torch.equal(pooled(embed(port, *request)), before)
        group.process.wait(60)
    finally:
        group.stop()
    _, after_restart = re.split(listening, group.log.read_text())[3:]
    assert "error on rank" not in after_restart
