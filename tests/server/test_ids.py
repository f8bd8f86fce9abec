"""An id or a list of ids means the same in a file, in Python and over HTTP."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

from sharded_tbe.errors import InvalidValueError
from sharded_tbe.features import lists
from sharded_tbe.jobs.commands.predict import PredictOptions, predict
from sharded_tbe.server.limits import Limits
from sharded_tbe.serving import Predictor
from tests.server.support import serving, tensor
from tests.serving.jobs import predict_in_torch, shop_job, trained_export, write_csv

ROUNDING, FP16 = 1e-6, 2e-4
# Training's first row, but for its list, which is missing.
ROW = {"price": [1.0], "age": [2.0], "user": ["u"], "item": [3], "country": ["DE"], "shelf": [4]}
both_encodings = pytest.mark.parametrize("binary", [False, True], ids=["json", "binary"])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """An export whose column `seen` held lists, and its checkpoint's prediction for `ROW`."""
    folder = tmp_path_factory.mktemp("lists")
    columns = {name: values * 100 for name, values in ROW.items()}
    columns |= {"seen": [None, [5], [6, 7], []] * 25, "bought": [0, 1, 1, 0] * 25}
    pq.write_table(pa.table(columns), folder / "shop.parquet")
    settings = f"data.path={folder / 'shop.parquet'}", "data.features.basket.separator=null"
    job = shop_job(folder, "data.format=parquet", *settings)
    return Path(trained_export(job)), predict_in_torch(job)[:2]


@pytest.fixture(scope="module")
def server(trained):
    with serving(trained[0], poll_seconds=1) as server:
        yield server


def with_seen(*inputs):
    return [tensor(name, values) for name, values in ROW.items()] + list(inputs)


def test_a_missing_list_is_an_empty_bag_whatever_its_neighbours(trained, tmp_path):
    export, expected = trained
    predictor = Predictor(export, "cpu")
    twice = {name: values * 2 for name, values in ROW.items()}
    together = predictor.predict(twice | {"seen": [None, [5]]})["prediction"]
    assert_allclose(together, expected, atol=FP16)
    alone = predictor.predict(ROW | {"seen": [None]})["prediction"]
    assert_allclose(alone, together[:1], atol=ROUNDING)
    pq.write_table(pa.table(ROW | {"seen": [None]}), tmp_path / "in.parquet")
    write_csv(tmp_path / "in.csv", ROW | {"seen": [""]})
    output, options = tmp_path / "out.parquet", PredictOptions(device="cpu")
    for name in "in.parquet", "in.csv":
        predict(export, str(tmp_path / name), output, options)
        assert_allclose(pq.read_table(output)["prediction"], alone, atol=ROUNDING)
    write_csv(tmp_path / "in.csv", ROW | {"seen": ["5|6|7"]})
    with pytest.raises(InvalidValueError, match=r"line 2, column 'seen'.*trained on lists"):
        predict(export, str(tmp_path / "in.csv"), output, options)


@both_encodings
def test_lists_over_http(server, trained, binary):
    empty, five = trained[1]
    for seen, expected in [
        (tensor("seen", [""]), empty),
        (tensor("seen", [None], "BYTES", [1, 1]), empty),
        (tensor("seen", [None], "FP32", [1, 1]), empty),
        (tensor("seen", [], "INT64", [1, 0]), empty),
        (tensor("seen", ["5"], shape=[1, 1]), five),
        (tensor("seen", [5]), five),
    ]:
        outputs = server.infer("predict", with_seen(seen), binary).outputs
        assert_allclose(outputs["prediction"], [expected], atol=FP16)
        assert server.infer("embed", [seen], binary).outputs["basket"].any() == (expected == five)
    answer = server.infer("predict", with_seen(tensor("seen", ["5|6"])), binary)
    assert answer.status == 400 and "'seen.values' and 'seen.lengths'" in answer.error


def test_single_ids_that_come_as_lists(server):
    flat = server.infer("embed", {"user": ["u", None, None]}).outputs["user"]
    assert flat.any(axis=1).all()
    assert_allclose(server.infer("embed", {"user": [["u"], [], [None]]}).outputs["user"], flat)
    assert (
        "row 1: ['u', 'v'] has several" in server.infer("embed", {"user": [[], ["u", "v"]]}).error
    )


@pytest.mark.parametrize("model", ["predict", "embed"])
def test_the_metadata_names_inputs_that_work(server, trained, model):
    values = ROW | {"item": ["3"], "shelf": ["4"], "seen.values": ["5"], "seen.lengths": [1]}
    described = server.get(f"/v2/models/{model}").json["inputs"]
    inputs = [tensor(each["name"], values[each["name"]], each["datatype"]) for each in described]
    outputs = server.infer(model, inputs).outputs
    if model == "predict":
        assert_allclose(outputs["prediction"], trained[1][1:], atol=FP16)
    else:
        assert_allclose(outputs["basket"], server.infer(model, {"seen": [[5]]}).outputs["basket"])


@pytest.mark.parametrize(
    ("value", "datatype", "binary"),
    [
        (2**24 + 1, "FP32", False),
        (2**24 + 1, "FP32", True),
        (-(2**24) - 1, "FP32", False),
        (2**23 + 0.25, "FP32", False),
        (1234567.89, "FP32", False),
        (2049, "FP16", False),
        (1024.25, "FP16", False),
        (2**53 + 1, "FP64", False),
        (2**53 + 1, "FP64", True),
    ],
)
def test_an_id_is_never_rounded(server, value, datatype, binary):
    for inputs in (
        [tensor("user", [1, value], datatype)],
        [tensor("seen.values", [None, value], datatype), tensor("seen.lengths", [2])],
    ):
        answer = server.infer("embed", inputs, binary)
        assert answer.status == 400
        assert "data[1]" in answer.error and f"too many digits for {datatype}" in answer.error


@both_encodings
def test_exact_ids_and_any_dense_numbers_may_be_floats(server, binary):
    floats = [tensor("user", [2**24 - 1, 7.0, 0.1, float(np.float32(0.1)), None], "FP32")]
    text = {"user": ["16777215", "7", "0.1", "0.1", ""]}
    expected = server.infer("embed", text).outputs["user"]
    assert_allclose(server.infer("embed", floats, binary).outputs["user"], expected)
    inputs = with_seen(tensor("seen", [5]))
    inputs[:2] = tensor("price", [2**24 + 1], "FP32"), tensor("age", [1234567.89])
    assert server.infer("predict", inputs, binary).status == 200


@pytest.mark.parametrize("text", ["1|" * 50, "|" * 50, "[" + "1|" * 50 + "1]"])
def test_lists_in_text_are_counted_before_they_are_split(toy, tmp_path, monkeypatch, text):
    file = shutil.copytree(toy.newest, tmp_path / "short") / "manifest.json"
    manifest = json.loads(file.read_text())
    manifest["recipe"]["sparse"][1]["max_length"] = 5
    file.write_text(json.dumps(manifest))
    with serving(file.parent, limits=Limits(ids=50)) as server:
        assert server.infer("embed", {"seen": ["1|" * 49 + "1"]}).status == 200
        monkeypatch.delattr(lists, "split")  # To split the text is now an error of the server.
        answer = server.infer("embed", {"seen": [text]})
    assert answer.status == 413 and "51 of them in input 'seen'" in answer.error
