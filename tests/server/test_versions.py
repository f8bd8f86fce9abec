"""Following deltas and exports, and pinning."""

import asyncio
import json
import logging
import re
import shutil
import threading
from unittest import mock

import aiohttp
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from sharded_tbe.errors import InvalidValueError, MissingFileError
from sharded_tbe.server.access import Tokens
from sharded_tbe.server.deployment import Deployment
from sharded_tbe.server.hosting import HostingOptions
from sharded_tbe.serving import export_tables
from tests.server.support import Answer, encode, serving, tensors, wait_until
from tests.server.toy import MODEL, Toy, some_rows

ROWS = some_rows(1, 8)
ADMIN = Tokens(admin=b"operator")


def check_serves(server, version, expected):
    wait_until(lambda: server.version() == version)
    answer = server.infer("predict", ROWS)
    assert answer.version == version
    assert_allclose(answer.outputs["prediction"], expected, atol=1e-5)


def pin(server, version):
    return server.call("PUT", "/admin/pin", json.dumps({"version": version}), token="operator")


def problems(server):
    return server.get("/admin/versions", "operator").json["problems"]


def damage(folder):
    """Flip a bit of a part, and return the function that mends it."""
    file = next(folder.glob("table-*"))
    whole = file.read_bytes()
    file.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    return lambda: file.write_bytes(whole)


@pytest.mark.slow
def test_ten_thousand_requests_during_fifty_deltas_and_a_swap(toy, tmp_path, device):
    requests = [some_rows(seed) for seed in range(16)]
    bodies = [encode(tensors(rows), binary=n % 2) for n, rows in enumerate(requests)]
    expected, replies, updated = {}, [], threading.Event()

    def note(model):
        expected[model.version] = [model.predict(rows) for rows in requests]

    def update():
        """Write each version once the one before it has answered some requests."""
        model = toy
        for number in range(51):
            count = len(replies) + 150
            wait_until(lambda count=count: len(replies) > count)
            if number == 30:
                model = Toy(seed=1)
                model.export(tmp_path / "export")
            else:
                model.train(tmp_path / "deltas")
            note(model)
            wait_until(lambda name=model.version: replies[-1][1].version == name)

    async def client(session, url, number):
        while len(replies) < 10_000 or not updated.is_set():
            data, headers = bodies[number]
            async with session.post(url, data=data, headers=headers) as response:
                body = await response.read()
            replies.append((number, Answer(response.status, response.headers, body)))

    async def main(url):
        async with aiohttp.ClientSession() as session:
            clients = asyncio.gather(*(client(session, url, number) for number in range(16)))
            try:
                await asyncio.to_thread(update)
            finally:
                updated.set()
                await clients

    note(toy)
    hosting = HostingOptions(devices=(device,), placement="cached" if device == "cuda" else None)
    with serving(tmp_path / "export", hosting, poll_seconds=0.05) as server:
        asyncio.run(main(f"{server.url}/v2/models/predict/infer"))
        assert server.metric("updates_total", kind="delta") == 50
        assert server.metric("batch_requests_count") < len(replies)
        assert (server.metric("cache_hits_total") > 0) == (device == "cuda")
        assert server.host.open_tables == 1
    assert {answer.status for _, answer in replies} == {200}
    served = [answer.outputs["prediction"] for _, answer in replies]
    versions = [answer.version for _, answer in replies]
    right = [expected[name][number] for name, (number, _) in zip(versions, replies, strict=True)]
    assert_allclose(served, right, atol=1e-5)
    assert list(dict.fromkeys(versions)) == list(expected)
    # A reply from the version before or after would not have passed.
    assert np.abs(np.diff(list(expected.values()), axis=0)).max(axis=2).min() > 1e-4


def test_a_damaged_delta_leaves_it_serving_until_it_is_mended(toy, tmp_path, caplog):
    toy.train(tmp_path / "deltas")
    before = toy.version, toy.predict(ROWS)
    mend = damage(toy.train(tmp_path / "deltas"))
    toy.train(tmp_path / "deltas")
    with serving(tmp_path / "export", tokens=ADMIN) as server:
        check_serves(server, *before)
        assert server.get("/v2/health/ready").status == 200
        assert "damaged" in problems(server)["delta"]
        assert server.metric("update_blocked", kind="delta") == 1
        assert server.metric("version_step") == 10
        assert 0 < server.metric("version_age_seconds") < 600
        assert server.metric("update_failures_total", kind="delta") == 1
        assert sum(record.levelno == logging.ERROR for record in caplog.records) == 1
        mend()
        check_serves(server, toy.version, toy.predict(ROWS))
        wait_until(lambda: server.metric("update_blocked") == 0)


def test_a_new_export_gets_past_a_damaged_delta(toy, tmp_path):
    damage(toy.train(tmp_path / "deltas"))
    with serving(tmp_path / "export", tokens=ADMIN) as server:
        toy.export(tmp_path / "export")
        check_serves(server, toy.version, toy.predict(ROWS))
        wait_until(lambda: not problems(server))


def test_a_delta_that_was_trained_on_other_inputs_is_refused(toy, tmp_path):
    before = toy.version, toy.predict(ROWS)
    manifest = toy.train(tmp_path / "deltas") / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"modulo"', '"hash"'))
    with serving(tmp_path / "export", tokens=ADMIN) as server:
        assert "was not trained as the export was" in problems(server)["delta"]
        check_serves(server, *before)


def test_a_job_that_started_afresh_is_reported(toy, tmp_path):
    toy.train(tmp_path / "deltas")
    with serving(tmp_path / "export", tokens=ADMIN) as server:
        other = Toy(seed=1)
        other.export(tmp_path / "elsewhere")
        other.train(tmp_path / "deltas")
        wait_until(lambda: "started afresh" in problems(server).get("delta", ""))
        check_serves(server, toy.version, toy.predict(ROWS))


def test_the_same_weights_in_another_precision_are_a_new_export(toy, tmp_path):
    with serving(tmp_path / "export") as server:
        first = server.infer("predict", ROWS)
        toy.export(tmp_path / "export", "int4")
        wait_until(lambda: server.metric("updates_total", kind="export") == 2)
        second = server.infer("predict", ROWS)
    assert first.version == second.version
    assert first.json["parameters"]["export"] != second.json["parameters"]["export"]
    assert not np.array_equal(first.outputs["prediction"], second.outputs["prediction"])


@pytest.mark.parametrize("fault", ["damaged", "allow-import"])
def test_an_export_that_cannot_be_loaded_leaves_the_old_one(tmp_path, fault):
    toy, other = Toy(), Toy(seed=1)
    toy.export(tmp_path / "exports" / "9")
    if fault == "damaged":
        damage(other.export(tmp_path / "new"))
    else:
        other.export(tmp_path / "new", model=MODEL.model_copy(update={"type": "mine:Model"}))
    with serving(tmp_path / "exports", tokens=ADMIN) as server:
        (tmp_path / "new").rename(tmp_path / "exports" / "10")
        wait_until(lambda: fault in problems(server).get("export", ""))
        toy.train(tmp_path / "deltas")
        check_serves(server, toy.version, toy.predict(ROWS))
        assert server.host.open_tables == 1
        shutil.rmtree(tmp_path / "exports" / "10")
        wait_until(lambda: not problems(server))


def test_two_exports_that_do_not_fit_keep_the_old_one(tmp_path, caplog):
    def export(value):
        return export_tables(tmp_path / "export", {"a": torch.full((40_000, 64), value)}, "fp16")

    with serving(export(1.0), HostingOptions(devices=("cpu",), hbm=2**23, host=2**23)) as server:
        export(2.0)
        wait_until(lambda: server.metric("update_blocked", kind="export") == 1)
        assert (server.infer("embed", {"a": [5]}).outputs["a"] == 1).all()
    assert "does not fit in memory beside the export that is served" in caplog.text


def test_an_operator_goes_back_and_forth(tmp_path):
    answers = {}
    for number, model in enumerate([Toy(), Toy(seed=1)]):
        model.export(tmp_path / "exports" / f"v{9 + number}")
        answers[model.version] = model.predict(ROWS)
        for _ in range(2):
            model.train(tmp_path / "deltas")
            answers[model.version] = model.predict(ROWS)
    names = list(answers)
    with serving(tmp_path / "exports", tokens=ADMIN) as server:
        assert server.version() == names[-1]
        assert server.get("/admin/versions", "operator").json["available"] == names
        for name in (names[5], names[4], names[0], names[2], names[1]):
            assert pin(server, name).json.items() >= {"serving": name, "pinned": True}.items()
            check_serves(server, name, answers[name])
        assert (server.metric("pinned"), server.host.open_tables) == (1, 1)
        model.train(tmp_path / "deltas")
        for name in ("../exports/v9", str(tmp_path / "exports" / "v9"), "v9", ""):
            assert pin(server, name).status == 404
        assert pin(server, 3).status == 400
        damage(tmp_path / "deltas" / names[4])
        refusal = pin(server, names[5])
        assert refusal.status == 409 and "damaged" in refusal.error
        check_serves(server, names[1], answers[names[1]])
        damage(tmp_path / "deltas" / names[4])  # The second flip mends it.
        assert server.call("DELETE", "/admin/pin", token="operator").json["pinned"] is False
        check_serves(server, model.version, model.predict(ROWS))
    with serving(tmp_path / "exports", pin=names[1]) as server:
        check_serves(server, names[1], answers[names[1]])


def test_a_batch_that_runs_during_a_swap_ends_on_the_old_export(toy, tmp_path):
    version, expected = toy.version, toy.predict(ROWS)
    with serving(tmp_path / "export") as server:
        with server.held_up(ROWS):
            export_tables(tmp_path / "export", toy.weights)
            wait_until(lambda: server.host.open_tables == 2)
        assert server.first.result().version == version
        assert_allclose(server.first.result().outputs["prediction"], expected, atol=1e-5)
        wait_until(lambda: server.infer("predict", ROWS).status == 404)


def warnings_of(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


def export_aside(toy, path, precision):
    """Export the present weights, and leave the deltas in their precision."""
    newest = toy.newest
    toy.export(path, precision)
    toy.newest = newest
    return path


@pytest.mark.parametrize("fault", ["precision", "damaged", "missing"])
def test_a_new_export_that_is_stuck_behind_leaves_the_old_one(tmp_path, fault):
    toy, exports = Toy(), tmp_path / "exports"
    toy.export(exports / "v1")
    toy.train(tmp_path / "deltas")
    export_aside(toy, tmp_path / "new", "int4" if fault == "precision" else "fp16")
    needed = toy.train(tmp_path / "deltas")
    toy.train(tmp_path / "deltas")
    with serving(exports, tokens=ADMIN) as server:
        if fault == "damaged":
            damage(needed)
        elif fault == "missing":
            needed.rename(tmp_path / "aside")
        (tmp_path / "new").rename(exports / "v2")
        wait_until(lambda: server.metric("update_blocked", kind="export") == 1)
        assert list(problems(server)) == ["export"]
        assert re.search("step 10.*behind.*step 30.*stays", problems(server)["export"])
        toy.train(tmp_path / "deltas")
        check_serves(server, toy.version, toy.predict(ROWS))
        assert (server.metric("updates_total", kind="export"), server.host.open_tables) == (1, 1)

        if fault == "damaged":
            damage(needed)  # The second flip mends it.
        elif fault == "missing":
            (tmp_path / "aside").rename(needed)
        else:
            toy.export(exports / "v2")
        wait_until(lambda: server.metric("updates_total", kind="export") == 2)
        check_serves(server, toy.version, toy.predict(ROWS))
        assert not problems(server)


def test_a_restart_and_a_pin_get_past_an_export_that_refuses_its_deltas(tmp_path):
    toy, exports = Toy(), tmp_path / "exports"
    toy.export(exports / "v1")
    stuck = toy.train(tmp_path / "deltas").name
    export_aside(toy, exports / "v2", "int4")
    toy.train(tmp_path / "deltas")
    with serving(exports, tokens=ADMIN) as server:
        assert server.version() == toy.version
        wait_until(lambda: "holds fp16 rows" in problems(server).get("export", ""))
        for name in (stuck, toy.version):
            assert pin(server, name).json["serving"] == name
        check_serves(server, toy.version, toy.predict(ROWS))


def test_older_weights_that_no_delta_follows_are_served_with_a_warning(toy, tmp_path, caplog):
    older = toy.version, toy.predict(ROWS)
    toy.train(tmp_path / "unwatched")
    toy.export(tmp_path / "exports" / "v1")
    with serving(tmp_path / "exports") as server:
        (tmp_path / "export").rename(tmp_path / "exports" / "v2")
        check_serves(server, *older)
    assert "going back to older weights" in warnings_of(caplog)[-1]


def test_a_new_export_with_half_a_delta_is_not_served(toy, tmp_path):
    before, other = (toy.version, toy.predict(ROWS)), Toy(seed=1)
    other.export(tmp_path / "new")
    other.train(tmp_path / "deltas")
    breaks = mock.Mock(side_effect=RuntimeError("half way"))
    with (
        mock.patch.object(Deployment, "read_delta", return_value=breaks),
        serving(tmp_path / "export", tokens=ADMIN) as server,
    ):
        (tmp_path / "export").rename(tmp_path / "old")
        (tmp_path / "new").rename(tmp_path / "export")
        wait_until(lambda: problems(server).get("export") == "half way")
        check_serves(server, *before)


def test_a_delta_that_the_old_export_refused_is_applied_to_the_new_one(toy, tmp_path):
    export_aside(toy, tmp_path / "exports" / "v1", "int4")
    toy.train(tmp_path / "deltas")
    with serving(tmp_path / "exports", tokens=ADMIN) as server:
        assert "holds fp16 rows" in problems(server)["delta"]
        (tmp_path / "export").rename(tmp_path / "exports" / "v2")
        check_serves(server, toy.version, toy.predict(ROWS))
        assert not problems(server)


@pytest.mark.parametrize("is_pinned", [False, True])
@pytest.mark.parametrize("file", ["table-0000-00000.safetensors", "dense.safetensors"])
def test_a_start_falls_back_from_damaged_exports(tmp_path, caplog, file, is_pinned):
    toy, exports = Toy(), tmp_path / "exports"
    for name in ("v1", "v2", "v3"):
        toy.export(exports / name)
        toy.train(tmp_path / "deltas")
    whole = (exports / "v3" / file).read_bytes()
    (exports / "v3" / file).write_bytes(whole[:-1])
    (exports / "v2" / "manifest.json").write_text("{")
    options = {"pin": toy.version if is_pinned else None, "tokens": ADMIN}
    with serving(exports, **options) as server:
        check_serves(server, toy.version, toy.predict(ROWS))
        cause = f"{exports / 'v3' / file} is truncated or damaged"
        assert cause in problems(server)["export"] and cause in caplog.text
        assert (server.metric("update_blocked", kind="export"), server.host.open_tables) == (1, 1)
        if not is_pinned:
            (exports / "v3" / file).write_bytes(whole)
            wait_until(lambda: server.metric("update_blocked") == 0)
            assert server.metric("updates_total", kind="export") == 2
    for name in ("v1", "v3"):
        (exports / name / file).write_bytes(b"")
    with pytest.raises(InvalidValueError, match="damaged"), serving(exports, **options):
        pass


def test_a_missing_folder_of_deltas_is_a_warning(tmp_path, caplog):
    toy = Toy()
    export = toy.export(tmp_path / "exports" / "v1")
    toy.train(tmp_path / "deltas")
    with serving(export, deltas=tmp_path / "deltas"):
        assert not warnings_of(caplog)
    watched, newest = tmp_path / "exports" / "deltas", toy.version
    with serving(export) as server:
        (warning,) = warnings_of(caplog)
        assert f"no folder at {watched}" in warning and "--deltas" in warning
        (tmp_path / "deltas").rename(watched)
        check_serves(server, newest, toy.predict(ROWS))
        watched.rename(tmp_path / "deltas")
        wait_until(lambda: warnings_of(caplog) == [warning, warning])


def test_mistakes_at_the_start(toy, tmp_path):
    for export, options, error, message in [
        (tmp_path / "nothing", {}, MissingFileError, "nothing is not an export"),
        (toy.newest, {"deltas": tmp_path / "typo"}, MissingFileError, "--deltas"),
        (toy.newest, {"pin": "7"}, InvalidValueError, f"lead to are {toy.version}"),
    ]:
        with pytest.raises(error, match=message), serving(export, **options):
            pass
