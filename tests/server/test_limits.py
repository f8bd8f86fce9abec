"""Requests that are too large, too many or too slow."""

import asyncio
import contextlib
import gzip
import time
from collections import Counter

import aiohttp
import pytest
import torch
from numpy.testing import assert_allclose

from sharded_tbe.server.limits import Limits
from sharded_tbe.serving import export_tables
from tests.server.support import command, encode, read_answer, serving, tensors, wait_until
from tests.server.toy import some_rows

ROWS = some_rows(0)
PREDICT = "/v2/models/predict/infer"


@contextlib.contextmanager
def announcing(server, length):
    """A connection that has sent a request's headers, and none of its body."""
    with contextlib.closing(server.connect()) as connection:
        connection.putrequest("POST", PREDICT)
        connection.putheader("Content-Length", length)
        connection.endheaders()
        yield connection


def test_a_request_past_a_limit_gets_413_and_the_flag(toy):
    limits = Limits(body_bytes=4096, rows=20, ids=50, queue_bytes=6000)
    with serving(toy.newest, limits=limits) as server:
        with announcing(server, 10**12) as connection:
            unread = read_answer(connection)
        one_row = {"price": [1.0], "user": ["1"]}
        zipped = {"Content-Encoding": "gzip"}
        for answer, message in [
            (unread, "--max-body"),
            (server.call("POST", PREDICT, iter([b" " * 3000] * 2)), "--max-body"),
            (server.call("POST", PREDICT, gzip.compress(b" " * 10**6), zipped), "--max-body"),
            (server.infer("predict", some_rows(0, 21), True), "21 rows, and the limit is 20"),
            (server.infer("predict", one_row | {"seen": [[1] * 50]}), "50 of them in input 'seen."),
            (
                server.infer("predict", one_row | {"seen": ["1|" * 49 + "1"]}),
                "50 of them in input 'seen'",
            ),
            (server.infer("embed", {"user": [1] * 20, "seen": [1] * 20}), "--max-queue-bytes"),
        ]:
            assert answer.status == 413
            assert message in answer.error
        assert server.infer("predict", one_row | {"seen": ["1|" * 48 + "1"]}).status == 200
        assert (
            server.infer(
                "predict", {n: v[:1] * 20 for n, v in one_row.items()} | {"seen": ["1"] * 20}
            ).status
            == 200
        )
        assert server.metric("queue_bytes") == 0


def test_requests_that_are_too_large_only_together_are_all_answered(toy):
    requests = [some_rows(seed, 4) | {"seen": ["1|2|3|4"] * 4} for seed in range(8)]
    with serving(toy.newest, limits=Limits(rows=12, ids=30)) as server:
        with server.held_up(ROWS) as submit:
            answers = [submit(server.infer, "predict", rows) for rows in requests]
            wait_until(lambda: server.metric("queue_requests") == 9)
        assert server.metric("batch_rows_bucket", le="16.0") == server.metric("batch_rows_count")
    for rows, answer in zip(requests, answers, strict=True):
        assert_allclose(answer.result().outputs["prediction"], toy.predict(rows), atol=1e-6)


@pytest.mark.parametrize("full_of", ["requests", "bytes"])
def test_a_full_queue_answers_429_while_the_model_is_busy(toy, full_of):
    size = 8 * len(encode(tensors(ROWS))[0]) + 3 * 24
    limits = Limits(queue=3) if full_of == "requests" else Limits(queue_bytes=3 * size)
    with serving(toy.newest, limits=limits) as server:
        with server.held_up(ROWS) as submit:
            queued = [submit(server.infer, "predict", ROWS) for _ in range(2)]
            wait_until(lambda: server.metric("queue_bytes") == 3 * size)
            refused = server.infer("predict", ROWS)
            assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
            assert server.get("/v2/health/ready").status == 200
        assert [answer.result().status for answer in queued] == [200, 200]
        assert server.infer("predict", ROWS).status == 200
        assert server.metric("requests_total", model="predict", status="429") == 1
        assert server.metric("request_seconds_count") == 4


def test_a_client_that_leaves_gives_up_its_place(toy):
    body, _ = encode(tensors(ROWS))
    with serving(toy.newest) as server:
        with server.held_up(ROWS):
            with announcing(server, len(body)) as connection:
                connection.send(body)
                wait_until(lambda: server.metric("queue_requests") == 2)
            wait_until(lambda: server.metric("queue_requests") == 1)
        assert server.infer("predict", ROWS).status == 200
        assert server.metric("batch_requests_sum") == 2


def test_slow_clients_lose_their_place(tmp_path):
    export = export_tables(tmp_path / "export", {"a": torch.zeros(2, 1024)})
    body, headers = encode(tensors({"a": [0] * 8192}), binary=True)
    with (
        serving(export, limits=Limits(client_seconds=0.2)) as server,
        contextlib.closing(server.connect()) as never_sends,
        contextlib.closing(server.connect()) as never_reads,
    ):
        never_sends.request("POST", "/v2/models/embed/infer", headers={"Content-Length": "9"})
        assert read_answer(never_sends).status == 408
        never_reads.request("POST", "/v2/models/embed/infer", body, headers)
        wait_until(lambda: server.metric("batch_requests_sum") == 1)
        wait_until(lambda: server.metric("queue_bytes") == 0)


@pytest.mark.slow
def test_at_five_times_its_capacity_memory_is_bounded_and_it_recovers(toy, tmp_path):
    rows = {"price": [1.0] * 40, "user": ["1"] * 40, "seen": ["|".join(["123456"] * 1500)] * 40}
    body, headers = encode(tensors(rows), binary=True)
    flags = "--devices=cpu", "--max-queue=8"

    async def send(session, url):
        async with session.post(url + PREDICT, data=body, headers=headers) as response:
            await response.read()
            return response.status

    async def overload(server):
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=200)) as session:
            await asyncio.gather(*(send(session, server.url) for _ in range(8)))
            start = time.perf_counter()
            for _ in range(4):
                statuses = await asyncio.gather(*(send(session, server.url) for _ in range(8)))
                assert statuses == [200] * 8
            gap = (time.perf_counter() - start) / 32 / 5
            memory = [server.metric("process_resident_memory_bytes")]
            sent, start = [], time.perf_counter()
            for number in range(1500):  # They are sent on time, whatever the replies.
                await asyncio.sleep(start + number * gap - time.perf_counter())
                sent.append(asyncio.create_task(send(session, server.url)))
                if number % 250 == 249:
                    read = asyncio.to_thread(server.metric, "process_resident_memory_bytes")
                    memory.append(await read)
            return Counter(await asyncio.gather(*sent)), memory

    with command(toy.newest, *flags, log=tmp_path / "log") as (_, server):
        statuses, memory = asyncio.run(overload(server))
        assert statuses.keys() == {200, 429}
        assert max(memory) - memory[0] < 1500 * len(body) / 5
        assert (server.metric("queue_requests"), server.metric("queue_bytes")) == (0, 0)
        outputs = server.infer("predict", ROWS).outputs
        assert_allclose(outputs["prediction"], toy.predict(ROWS), atol=1e-6)
