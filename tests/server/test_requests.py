"""What the two models take, and what they refuse."""

import copy
import gzip
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from sharded_tbe.serving import Lookup, export_tables
from tests.server.support import JSON_LENGTH, encode, serving, tensor, tensors, wait_until
from tests.server.toy import some_rows

ROWS = {"price": [0.5, -1.0], "user": ["7", "123"], "seen": ["1|2|45", ""]}
PREDICT = "/v2/models/predict/infer"
both_encodings = pytest.mark.parametrize("binary", [False, True], ids=["json", "binary"])


def replacing(column, *inputs):
    return [each for each in tensors(ROWS) if each["name"] != column] + list(inputs)


def lists(values, lengths, datatype=None):
    return replacing(
        "seen", tensor("seen.values", values), tensor("seen.lengths", lengths, datatype)
    )


@both_encodings
def test_predict_and_embed_equal_plain_torch(toy_server, shared_toy, binary):
    rows = some_rows(0, 40)
    answer = toy_server.infer("predict", rows, binary, id="abc")
    assert_allclose(answer.outputs["prediction"], shared_toy.predict(rows), atol=1e-6)
    assert (answer.json["id"], answer.version) == ("abc", shared_toy.version)
    assert (JSON_LENGTH in answer.headers) == binary
    expected = shared_toy.embed(rows)
    for given, features in [
        (["seen", "user"], ["user", "history"]),
        (["seen"], ["history"]),
        (["user"], ["user"]),
    ]:
        outputs = toy_server.infer("embed", {name: rows[name] for name in given}, binary).outputs
        assert list(outputs) == features
        for name in features:
            assert_allclose(outputs[name], expected[name], atol=1e-6)


@both_encodings
@pytest.mark.parametrize(
    "inputs",
    [
        replacing("user", tensor("user", [7, 123])),
        replacing("user", tensor("user", [7, 123], "UINT64")),
        replacing("user", tensor("user", ["7", "123"], shape=[2, 1])),
        replacing("price", tensor("price", ["0.5", "-1"])),
        replacing("price", tensor("price", [0.5, -1], "FP64")),
        replacing("seen", tensor("seen", ["1|2|45", None])),
        replacing("seen", tensor("seen", ["1", "2", "45", "", "", ""], shape=[2, 3])),
        lists([1, 2, 45], [3, 0]),
        lists(["1", "2", "45"], [3, 0], "INT32"),
    ],
)
def test_every_way_to_write_a_column_gives_one_answer(toy_server, shared_toy, inputs, binary):
    predictions = toy_server.infer("predict", inputs, binary).outputs["prediction"]
    assert_allclose(predictions, shared_toy.predict(ROWS), atol=1e-6)


def test_nested_compressed_chunked_and_marked_bodies(toy_server, shared_toy):
    body, _ = encode(replacing("seen", tensor("seen", [[1, 2, 45], [None] * 3], "INT64", [2, 3])))
    for data, headers in [
        (body, {}),
        (b"\xef\xbb\xbf" + body, {}),
        (gzip.compress(body), {"Content-Encoding": "gzip"}),
        (iter([body[:10], body[10:]]), {}),
    ]:
        outputs = toy_server.call("POST", PREDICT, data, headers).outputs
        assert_allclose(outputs["prediction"], shared_toy.predict(ROWS), atol=1e-6)


@both_encodings
def test_no_rows_get_no_predictions(toy_server, binary):
    inputs = [tensor(each["name"], [], each["datatype"]) for each in tensors(ROWS)]
    assert toy_server.infer("predict", inputs, binary).outputs["prediction"].shape == (0,)
    assert toy_server.infer("embed", inputs[1:], binary).outputs["user"].shape == (0, 8)


def test_a_request_chooses_its_outputs_and_their_encodings(toy_server, shared_toy):
    chosen = [{"name": "history", "parameters": {"binary_data": True}}, {"name": "user"}]
    answer = toy_server.infer("embed", replacing("price"), outputs=chosen)
    assert ["data" in output for output in answer.json["outputs"]] == [False, True]
    for name, expected in shared_toy.embed(ROWS).items():
        assert_allclose(answer.outputs[name], expected, atol=1e-6)
    assert [*toy_server.infer("embed", replacing("price"), outputs=chosen[1:]).outputs] == ["user"]
    for output, cause in [
        ({"name": "usr"}, "did you mean 'user'"),
        ({"name": "user", "parameters": {"classification": 2}}, "classification"),
    ]:
        assert cause in toy_server.infer("embed", replacing("price"), outputs=[output]).error


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (replacing("user"), "also needs input 'user'"),
        (replacing("user", tensor("usr", ["1", "2"])), "did you mean 'user'"),
        (replacing("", tensor("user", ["1", "2"])), "'user' is given twice"),
        (replacing("user", tensor("user", ["1"])), "'user' has 1 rows, but 'price' has 2"),
        (replacing("user", tensor("user", ["1"], shape=[2])), "'user' has shape [2], but 1"),
        (replacing("user", tensor("user", ["1"], shape=[-1])), "input 'user': shape"),
        (replacing("user", tensor("user", ["1", "2"], "TEXT")), "'user' has datatype 'TEXT'"),
        (replacing("user", tensor("user", ["1", "x"])), "input 'user', row 1: 'x' is not"),
        (replacing("user", tensor("user", ["1", 2])), "'user': data[1] is 2, which is not BYTES"),
        (replacing("user", tensor("user", [1, 2.5])), "data[1] is 2.5, which is not INT64"),
        (replacing("user", tensor("user", [1, 2**40], "INT32")), "which is not INT32"),
        (replacing("price", tensor("price", [1.0, "2"])), "'price': data[1] is '2'"),
        (replacing("price", tensor("price", [1.0, 1e39])), "'price': data[1] is 1e+39"),
        (replacing("price", tensor("price", [1.0] * 4, shape=[2, 2])), "input 'price': values"),
        (replacing("seen", tensor("seen", [[1], [2, 3]], "INT64")), "'seen.values' and"),
        (replacing("seen", tensor("seen.values", [1])), "needs input 'seen.lengths'"),
        (lists([1, 2], [1, 2]), "'seen.lengths' adds up to 3, but 'seen.values' has 2"),
        (lists([1, 2], [3, -1]), "'seen.lengths' has a length that is negative"),
        (lists([1, 2], [2**64 - 1, 3], "UINT64"), "'seen.lengths' adds up to"),
        (lists([1, 2], [1.0, 1.0]), "'seen.lengths' must hold integers"),
    ],
)
def test_a_malformed_request_is_told_which_input(toy_server, inputs, message):
    answer = toy_server.infer("predict", inputs)
    assert answer.status == 400
    assert message in answer.error


def test_malformed_bodies(toy_server):
    body, headers = encode(tensors(ROWS), binary=True)
    not_text, its_headers = encode(replacing("user", tensor("user", ["1", b"\xff"])), binary=True)
    for data, with_headers, message in [
        (b"{", {}, "not valid JSON"),
        (b"[" * 100_000, {}, "not valid JSON"),
        (b"[]", {}, "the body: Input should be a valid dictionary"),
        (b"not gzip", {"Content-Encoding": "gzip"}, "cannot be read"),
        (body[:-1], headers, "input 'seen' has a binary_data_size"),
        (body + b"x", headers, "ends with 1 bytes"),
        (body, {JSON_LENGTH: "-5"}, JSON_LENGTH),
        (body.replace(b"\3\0\0\x00123", b"\4\0\0\x00123"), headers, "'user': its bytes are not 2"),
        (not_text, its_headers, "'user': b'\\xff' is not UTF-8"),
    ]:
        answer = toy_server.call("POST", PREDICT, data, with_headers)
        assert answer.status == 400
        assert message in answer.error


def test_unknown_models_versions_and_paths(toy_server, shared_toy):
    assert toy_server.infer(f"predict/versions/{shared_toy.version}", ROWS).status == 200
    for model, message in [
        ("predikt", "did you mean 'predict'"),
        ("..%2Fexport", "does not exist"),
        ("predict/versions/1", f"{shared_toy.version!r} is"),
        ("predict/other", "Not Found"),
    ]:
        answer = toy_server.infer(model, ROWS)
        assert answer.status == 404
        assert message in answer.error
    assert toy_server.get(PREDICT).status == 405


@both_encodings
def test_a_bad_request_fails_no_other_in_its_batch(toy_server, shared_toy, binary):
    def with_lists(seed):
        rows = some_rows(seed)
        seen = [[item for item in row.split("|") if item] for row in rows["seen"]]
        return tensors(rows | {"seen": [["5"], *seen[1:]]})

    requests = [with_lists(seed) for seed in range(12)]
    alone = [toy_server.infer("predict", each).outputs["prediction"] for each in requests]
    requests[2][1]["data"][1] = "x"
    # The lengths of these two add up together, and not apart.
    requests[5][3]["data"][0] += 1
    requests[6][3]["data"][0] -= 1
    batches = toy_server.metric("batch_requests_count")
    with toy_server.held_up(ROWS) as submit:
        answers = [submit(toy_server.infer, "predict", each, binary) for each in requests]
        wait_until(lambda: toy_server.metric("queue_requests") == 13)
    for number, answer in enumerate(future.result() for future in answers):
        if number in (2, 5, 6):
            assert answer.status == 400
            assert ("'user', row 1" if number == 2 else "'seen.lengths'") in answer.error
        else:
            assert_allclose(answer.outputs["prediction"], alone[number], atol=1e-6)
    assert toy_server.metric("batch_requests_count") == batches + 2


def test_two_wrong_lengths_do_not_cancel_out(toy_server):
    with toy_server.held_up(ROWS) as submit:
        answers = [submit(toy_server.infer, "predict", lists([1, 2], [1, n])) for n in (0, 2)]
        wait_until(lambda: toy_server.metric("queue_requests") == 3)
    assert [answer.result().status for answer in answers] == [400, 400]


def test_a_prediction_that_overflows_is_refused(toy, tmp_path):
    for parameter in toy.model.parameters():
        parameter *= 100
    with serving(toy.export(tmp_path / "export")) as server:
        answer = server.infer("predict", ROWS | {"price": [0.0, 3e38]})
    assert answer.status == 400
    assert "row 1" in answer.error and "'price'" in answer.error


@both_encodings
def test_without_a_recipe_ids_are_rows(tmp_path, binary):
    weights = {"a": torch.randn(9, 4).half().float(), "b": torch.randn(5, 8).half().float()}
    with serving(export_tables(tmp_path / "export", weights, "fp16")) as server:
        outputs = server.infer(
            "embed", {"b": [[0, 4], [], [-1, 2]], "a": [8, 0, 1]}, binary
        ).outputs
        b = weights["b"]
        assert_allclose(outputs["b"], torch.stack([b[0] + b[4], b[0] * 0, b[2]]), atol=1e-6)
        assert_allclose(outputs["a"], weights["a"][[8, 0, 1]])
        assert "input 'b', row 1: 5 is" in server.infer("embed", {"b": [[0], [1, 5]]}, binary).error
        assert "must be integers" in server.infer("embed", {"a": ["1"]}, binary).error
        assert "needs an export with a recipe" in server.infer("predict", {"a": [1]}).error
        described = server.get("/v2/models/embed").json
        assert [each["name"] for each in described["inputs"][:2]] == ["a.values", "a.lengths"]


def test_the_first_releases_export_and_deltas_are_served():
    run = Path(__file__).parents[1] / "release" / "fixtures" / "a3505eb" / "one-rank"
    lookup = Lookup(run / "export", "cpu")
    lookup.apply_deltas(run / "deltas")
    with serving(run / "export") as server:
        answer = server.infer("embed", {name: [0, 1] for name in lookup.features})
    expected = lookup(*lookup.merge({name: torch.arange(2) for name in lookup.features}))
    assert answer.version == "2de96d5b-00000004"
    assert_allclose(np.hstack(list(answer.outputs.values())), expected)


ODD_VALUES = [
    *(None, True, 0, -1, 1, 2, 2**31, 2**63, -(2**63) - 1, 10**400, 0.5, 1e308, float("nan")),
    *("", " ", "x", "-", "\0", "é|", "[1, 2]", "1e+9", "9" * 30, "\ud800", "x" * 70_000),
    *("BYTES", "BOOL", "FP16", "FP64", "UINT8", "UINT64", "INT8", "seen", "user.values"),
    *([], [0], [2, 0], [1, 2], [2, 1, 1], [[]], [[1], [2]], [None, None], [True, False], {}),
    {"binary_data_size": 0},
]


def mutate(document, chance):
    """Replace, drop or repeat one value anywhere in a document."""
    places, unvisited = [], [document]
    while unvisited:
        node = unvisited.pop()
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            places.append((node, key))
            if isinstance(node[key], dict | list):
                unvisited.append(node[key])
    node, key = chance.choice(places)
    if (action := chance.random()) < 0.8:
        node[key] = copy.deepcopy(chance.choice(ODD_VALUES))
    elif action < 0.9 or isinstance(node, dict):
        del node[key]
    else:
        node.append(copy.deepcopy(node[key]))


def fuzzed(chance, inputs):
    body, headers = encode(inputs, chance.random() < 0.5, id="1", outputs=[])
    end = int(headers.get(JSON_LENGTH, len(body)))
    document, binary = json.loads(body[:end]), bytearray(body[end:])
    kind = chance.random()
    if kind < 0.25:  # Any datatype, with values or bytes that may fit it.
        entry = chance.choice(document["inputs"])
        entry["datatype"] = chance.choice(["BYTES", "BOOL", "FP16", "FP32", "FP64", "UINT64"])
        if not headers:
            entry["data"] = [chance.choice(ODD_VALUES[:24])] * len(entry["data"])
    elif kind < 0.5 and binary:
        for _ in range(chance.randint(1, 4)):
            binary[chance.randrange(len(binary))] = chance.choice([0, 1, 46, 124, 127, 128, 255])
    else:
        for _ in range(chance.randint(1, 2)):
            mutate(document, chance)
    text = bytearray(json.dumps(document).encode())
    if kind > 0.95:
        text[chance.randrange(len(text))] = chance.randrange(256)
    return bytes(text + binary), headers and {JSON_LENGTH: str(len(text))}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the lists of feature")
@pytest.mark.parametrize("ids", ["hash", "modulo", "rows"])
def test_fuzzing_yields_no_server_error(toy, tmp_path, ids):
    export = tmp_path / "export"
    cases = [("predict", tensors(ROWS)), ("predict", lists([1, 2, 3], [2, 1]))]
    cases += [("embed", replacing("price")), ("predict", replacing("user", tensor("user", [1, 2])))]
    if ids == "rows":
        export = export_tables(tmp_path / "plain", toy.weights)
        cases = [("embed", tensors({"users": [1, 2], "items": [[1, 2], [3]]}))]
    elif ids == "hash":
        manifest = export / "manifest.json"
        manifest.write_text(manifest.read_text().replace('"modulo"', '"hash"'))
    chance, statuses = random.Random(0), []
    with serving(export, poll_seconds=1) as server:
        for _ in range(800):
            model, inputs = chance.choice(cases)
            body, headers = fuzzed(chance, inputs)
            answer = server.call("POST", f"/v2/models/{model}/infer", body, headers)
            assert answer.status in (200, 400, 413), body[:2000]
            assert answer.outputs if answer.status == 200 else answer.error
            statuses.append(answer.status)
        assert server.infer(*cases[0]).status == 200
    assert min(statuses.count(200), statuses.count(400)) > 20
