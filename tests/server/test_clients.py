"""Jobs from their files to predictions over HTTP, and NVIDIA's client."""

import csv
import gzip
import json
import random
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml
from numpy.testing import assert_allclose

from sharded_tbe.cli import main
from sharded_tbe.server.hosting import HostingOptions
from sharded_tbe.serving import Predictor
from tests.server.support import serving, tensor
from tests.server.toy import some_rows

CONFIGS = Path(__file__).parents[2] / "configs"
SHORT = ["device=cpu", "data.processes=0", "train.tensorboard=false", "planner.sample_batches=0"]


def run(*arguments):
    with pytest.raises(SystemExit, match="0"):
        main(list(map(str, arguments)))


def check_equals_predict(folder, config, data, requests, device="cpu"):
    """Train on `data`, and compare `predict` on it with the replies to its rows."""
    settings = [*SHORT, f"output_dir={folder / 'out'}", f"data.path={data}"]
    run("train", config, *settings)
    run("export", config, *settings, "export.eval_rows=0")
    export, scores = folder / "out" / "export", folder / "scores.parquet"
    run("predict", export, data, "--output", scores, "--device=cpu", "data.processes=0")
    expected = pq.read_table(scores)["prediction"].to_numpy()
    assert expected.std() > 1e-3
    with serving(export, HostingOptions(devices=(device,))) as server:
        for inputs in requests:
            for binary in (False, True):
                predictions = server.infer("predict", inputs, binary).outputs["prediction"]
                assert_allclose(predictions, expected, atol=1e-5)


@pytest.mark.slow
def test_criteo(tmp_path, shared_data):
    with gzip.open(shared_data / "criteo_kaggle_sample.tsv.gz", "rt") as file:
        lines = [next(file) for _ in range(1500)]
    (tmp_path / "train.tsv").write_text("".join(lines))
    config = yaml.safe_load((CONFIGS / "criteo.yaml").read_text())
    config["tables"] = {name: {"rows": 2000} for name in config["tables"]}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    names = [f"I{n}" for n in range(1, 14)] + [f"C{n}" for n in range(1, 27)]
    columns = zip(*(line.rstrip("\n").split("\t")[1:] for line in lines), strict=True)
    as_text = dict(zip(names, map(list, columns), strict=True))
    numbers = [tensor(n, [float(v) if v else None for v in as_text[n]]) for n in names[:13]]
    as_numbers = numbers + [tensor(name, as_text[name]) for name in names[13:]]
    requests = [as_text, as_numbers]
    check_equals_predict(tmp_path, tmp_path / "job.yaml", tmp_path / "train.tsv", requests)


@pytest.mark.slow
def test_movielens(tmp_path, shared_data):
    table = pq.read_table(shared_data / "movielens" / "ratings_with_lists.parquet")[:1500]
    pq.write_table(table, tmp_path / "ratings.parquet")
    rows = table.select(["user_id", "movie_id", "genres", "history"]).to_pydict()
    check_equals_predict(tmp_path, CONFIGS / "movielens.yaml", tmp_path / "ratings.parquet", [rows])


@pytest.mark.slow
def test_a_csv_with_missing_words_and_lists(tmp_path, device):
    chance = random.Random(0)
    choices = {
        "price": ["3.5", "120", "-2", " 7 ", "", "NA", "?"],
        "user": ["ann", " ann", "zoë", "007", "7", "7.0", "", "NA", "?"],
        "tags": ["a", "a|b", "b| c|a|d|e", "['a'|'b']", "a||?", "", "?", "x, y"],
    }
    rows = {name: chance.choices(values, k=600) for name, values in choices.items()}
    labels = [int("a" in tags) for tags in rows["tags"]]
    with (tmp_path / "log.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["label", *rows], *zip(labels, *rows.values(), strict=True)])
    (tmp_path / "job.yaml").write_text("""
data:
  format: csv
  batch_size: 64
  dense: [price]
  missing: [NA, "?"]
  features: {topics: {column: tags, separator: "|", max_length: 3}}
embeddings: {dim: 8}
tables: {user: {rows: 100}, topics: {rows: 100, pooling: mean}}
""")
    check_equals_predict(tmp_path, tmp_path / "job.yaml", tmp_path / "log.csv", [rows], device)


@pytest.mark.slow
def test_the_quick_starts_request(tmp_path):
    tables = [f"tables.{name}.rows=5000" for name in ("item", "user", "session")]
    settings = [*SHORT, *tables, f"output_dir={tmp_path}", "data.synthetic.rows=2000"]
    for command in ("train", "export"):
        run(command, CONFIGS / "quickstart.yaml", *settings)
    body = (CONFIGS.parent / "examples" / "quickstart_request.json").read_bytes()
    rows = {each["name"]: each["data"] for each in json.loads(body)["inputs"]}
    with serving(tmp_path / "export") as server:
        outputs = server.call("POST", "/v2/models/predict/infer", body).outputs
    expected = Predictor(tmp_path / "export", "cpu").predict(rows)
    assert_allclose(outputs["prediction"], expected["prediction"], atol=1e-6)


@pytest.mark.parametrize("binary", [False, True], ids=["json", "binary"])
def test_tritonclient(toy_server, shared_toy, binary):
    triton = pytest.importorskip("tritonclient.http")
    rows = some_rows(0, 10)
    with triton.InferenceServerClient(toy_server.address) as client:
        assert client.is_server_live() and client.is_server_ready()
        assert client.is_model_ready("predict") and not client.is_model_ready("other")
        assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
        described, inputs = client.get_model_metadata("predict"), []
        for entry in described["inputs"]:
            dtype = object if entry["datatype"] == "BYTES" else np.float32
            inputs.append(triton.InferInput(entry["name"], [10], entry["datatype"]))
            inputs[-1].set_data_from_numpy(np.array(rows[entry["name"]], dtype), binary)
        outputs = [triton.InferRequestedOutput("prediction", binary)]
        for result in [
            client.infer("predict", inputs, outputs=outputs, request_id="1"),
            client.infer("predict", inputs, described["versions"][0], priority=1, timeout=10**6),
            client.infer("predict", inputs, request_compression_algorithm="gzip"),
            client.infer("predict", inputs, request_compression_algorithm="deflate"),
            client.async_infer("predict", inputs).get_result(),
        ]:
            assert_allclose(result.as_numpy("prediction"), shared_toy.predict(rows), atol=1e-6)
            assert result.get_response()["model_version"] == shared_toy.version
        result = client.infer("embed", inputs[1:])
        for name, expected in shared_toy.embed(rows).items():
            assert_allclose(result.as_numpy(name), expected, atol=1e-6)
        with pytest.raises(triton.InferenceServerException, match="also needs input 'price'"):
            client.infer("predict", inputs[1:])
