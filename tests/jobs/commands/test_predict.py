import csv
import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

from sharded_tbe.cli import main
from sharded_tbe.jobs.commands import predict as command
from sharded_tbe.jobs.config.data import CRITEO_COLUMNS
from sharded_tbe.jobs.data import Dataset
from sharded_tbe.jobs.data.formats.text import file as text_file
from sharded_tbe.jobs.export import predictions
from sharded_tbe.jobs.loading import load_job
from sharded_tbe.serving import Predictor
from tests.jobs.data.support import rows_of
from tests.jobs.support import small_job
from tests.serving.jobs import predict_in_torch, shop_job, shop_rows, trained_export, write_csv

CONFIGS = Path(__file__).parents[3] / "configs"
FP16, INT8, ROUNDING = 1e-3, 5e-3, 1e-6  # What each may move a prediction by.


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    job = shop_job(tmp_path_factory.mktemp("shop"))
    return job, trained_export(job)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs `predict` in an empty folder, and gives its errors. It fails only if there are some."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, output="out.parquet", device="cpu"):
        with pytest.raises(SystemExit) as caught:
            main(["predict", *map(str, arguments), f"--output={output}", f"--device={device}"])
        errors = capsys.readouterr().err
        assert caught.value.code == errors.count("error: ") and "Traceback" not in errors
        return errors

    return run


def written():
    return pq.read_table("out.parquet")["prediction"].to_numpy()


def unlabelled(count=500):
    return {name: values for name, values in shop_rows(count).items() if name != "bought"}


def assert_all_agree(job, export, rows, labels, tolerance):
    """The command's output, `Predictor`, the checkpoint in torch, and the job's own evaluation."""
    found = written()
    assert_allclose(Predictor(export, "cpu").predict(rows)["prediction"], found, atol=ROUNDING)
    assert_allclose(found, predict_in_torch(job), atol=tolerance)
    assert found.std() > 10 * tolerance
    metrics = json.loads((job.output_dir / "metrics.json").read_text())
    likelihoods = np.where(np.array(labels, float) == 1, found, 1 - found)[-metrics["rows"] :]
    assert -np.log(likelihoods).mean() == pytest.approx(metrics["logloss"], abs=tolerance / 10)


def test_a_csv_with_missing_words_and_lists_scores_as_in_training(shop, run):
    job, export = shop
    assert not run(export, job.data.path)
    assert_all_agree(job, export, shop_rows(), shop_rows()["bought"], FP16)


@pytest.mark.slow
def test_criteo_scores_as_in_training(run, shared_data):
    with gzip.open(shared_data / "criteo_kaggle_sample.tsv.gz", "rt") as file:
        lines = file.readlines()[:12_000]
    Path("train.txt").write_text("".join(lines))
    Path("test.txt").write_text("".join(line.partition("\t")[2] for line in lines))
    overrides = ["data.path=train.txt", "device=cpu", "planner.sample_batches=0"]
    job = load_job(CONFIGS / "criteo.yaml", [*overrides, "embeddings.dim=8"])
    export = trained_export(job)
    assert not run(export, "test.txt")
    cells = zip(*(line.rstrip("\n").split("\t") for line in lines), strict=True)
    rows = dict(zip(CRITEO_COLUMNS, cells, strict=True))
    assert_all_agree(job, export, rows, rows["label"], INT8)
    without_labels = written()
    assert not run(export, "train.txt", "--keep=label")
    assert_allclose(written(), without_labels, atol=ROUNDING)


@pytest.mark.slow
def test_movielens_scores_as_in_training(run, shared_data):
    table = pq.read_table(shared_data / "movielens/ratings_with_lists.parquet")[:20_000]
    pq.write_table(table, "ratings.parquet")
    job = load_job(CONFIGS / "movielens.yaml", ["data.path=ratings.parquet", "device=cpu"])
    export = trained_export(job)
    assert not run(export, "ratings.parquet", "--keep=genres", "--keep=user_id")
    assert_all_agree(job, export, table, table["label"], INT8)
    kept = pq.read_table("out.parquet", columns=["genres", "user_id"])
    assert kept.equals(table.select(["genres", "user_id"]))


def test_a_job_on_generated_data_takes_rows_and_plain_numbers(run, tmp_path):
    job = small_job(tmp_path, "export.precision=fp16")
    export = trained_export(job)
    records = [
        dict(zip(["I1", "I2", "I3"], dense, strict=True))
        | {name: ",".join(map(str, bag)) for name, bag in zip(job.features, bags, strict=True)}
        for _, dense, bags in rows_of(Dataset(job.data, job.feature_rows), "eval")
    ]
    assert not run(export, write_csv(Path("in.csv"), pa.Table.from_pylist(records).to_pydict()))
    assert_allclose(written(), predict_in_torch(job, ["eval"]), atol=FP16)


def test_preprocessed_arrays_need_no_labels(shop, run):
    rng = np.random.default_rng(0)
    for part, width, high in ("labels", 1, 2), ("dense", 13, 5), ("sparse", 26, 1000):
        np.save(f"day_{part}.npy", rng.integers(high, size=(200, width)))
    Path("job.yaml").write_text(
        "{device: cpu, data: {format: npy, path: day_dense.npy}, tables: {C2: {rows: 90}},"
        " export: {precision: fp16}, train: {tensorboard: false}}"
    )
    job = load_job("job.yaml")
    export, expected = trained_export(job), predict_in_torch(job)
    Path("day_labels.npy").unlink()
    assert not run(export, "day_dense.npy")
    assert_allclose(written(), expected, atol=FP16)
    assert "trained on raw ones" in run(shop[1], "day_dense.npy")


@pytest.mark.parametrize("processes", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_many_files_and_blocks_keep_their_order(shop, run, monkeypatch, processes, device):
    monkeypatch.setattr(command, "BATCH_ROWS", 13)
    monkeypatch.setattr(text_file, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(predictions, "ROW_GROUP_BYTES", 500)
    table = pa.table(unlabelled())
    for day in 2, 10, 11:
        Path(f"logs/day={day}").mkdir(parents=True)
    write_csv(Path("logs/day=2/a.csv"), table[:200].to_pydict(), delimiter=";")
    pq.write_table(table[200:400], "logs/day=10/part-0", row_group_size=30)
    with gzip.open("logs/day=11/c.csv.gz", "wb") as file:
        pyarrow.csv.write_csv(table[400:], file)
    keep = "--keep=order", "--keep=day", "--keep=country"
    assert not run(shop[1], "logs", *keep, f"data.processes={processes}", device=device)
    output = pq.read_table("out.parquet")
    assert output.column_names == ["order", "day", "country", "prediction"]
    assert output["order"].equals(table["order"])
    assert output["day"].to_pylist() == ["2"] * 200 + ["10"] * 200 + ["11"] * 100
    assert_allclose(written(), predict_in_torch(shop[0]), atol=FP16)


def test_a_key_with_a_carriage_return_stays_in_its_row(shop, run):
    keys = ["one", "two\rlines"]
    pq.write_table(pa.table(unlabelled(2) | {"order": keys}), "in.parquet")
    assert not run(shop[1], "in.parquet", "--keep=order", output="out.csv")
    with open("out.csv", newline="", encoding="utf-8") as file:
        assert [line[0] for line in csv.reader(file)] == ["order", *keys]


def test_keys_reach_a_csv_unchanged(shop, run):
    keys = ["007", " a ", "NA", "", "1e5", 'say "hi", twice', "two\nlines", "\xe9"]
    rows = unlabelled(len(keys)) | {"order": keys}
    assert not run(shop[1], write_csv(Path("in.csv"), rows), "--keep=order", output="new/out.csv")
    with open("new/out.csv", newline="", encoding="utf-8") as file:
        header, *lines = csv.reader(file)
    assert header == ["order", "prediction"] and [line[0] for line in lines] == keys
    found = np.array([line[1] for line in lines], np.float32)
    assert np.array_equal(found, Predictor(shop[1], "cpu").predict(rows)["prediction"])


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ([pa.array([7]), pa.array(["007"])], pa.array(["7", "007"])),
        ([pa.array([7]), "007"], pa.array(["7", "007"])),
        ([pa.array([None]), pa.array([7])], pa.array([None, 7])),
        ([pa.array([7], pa.int8()), pa.array([2**40])], pa.array([7, 2**40])),
        ([pa.array([7]), pa.array([0.5])], pa.array([7, 0.5])),
        ([pa.array(["a"]).dictionary_encode(), "b"], pa.array(["a", "b"])),
        ([pa.array([], pa.int64())], pa.array([], pa.int64())),
    ],
)
def test_a_key_gets_a_type_that_holds_its_values_in_every_file(shop, run, parts, expected):
    Path("in").mkdir()
    Path("in/empty.csv").touch()
    for number, keys in enumerate(parts):
        if isinstance(keys, str):
            write_csv(Path(f"in/{number}.csv"), unlabelled(1) | {"order": [keys]})
        else:
            table = pa.table(unlabelled(1)).drop_columns("order")[: len(keys)]
            pq.write_table(table.append_column("order", keys), f"in/{number}.parquet")
    assert not run(shop[1], "in", "--keep=order")
    assert pq.read_table("out.parquet")["order"].combine_chunks().equals(expected)


def test_text_is_read_as_the_job_read_it_unless_told_otherwise(run, tmp_path):
    def german(rows):
        return rows | {"price": [price.replace(".", ",") for price in rows["price"]]}

    source = write_csv(Path("de.csv"), german(shop_rows()), "utf-16")
    job = shop_job(tmp_path, f"data.path={source}", "data.encoding=utf-16", "data.decimal=,")
    export, expected = trained_export(job), predict_in_torch(job)
    assert not run(export, write_csv(Path("in.csv"), german(unlabelled()), "utf-16"))
    assert_allclose(written(), expected, atol=FP16)
    plain = write_csv(Path("plain.csv"), unlabelled())
    assert not run(export, plain, "data.encoding=utf-8", "data.decimal=.")
    assert_allclose(written(), expected, atol=FP16)


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("empty", ["", "  "])
@pytest.mark.parametrize("has_trailing_delimiter", [False, True])
def test_a_row_without_values_counts_unless_it_lacks_its_key_too(
    shop, run, quoting, empty, has_trailing_delimiter
):
    rows = {name: [values[0], empty, empty, values[1]] for name, values in unlabelled(2).items()}
    if has_trailing_delimiter:
        rows[""] = [""] * 4
    rows["order"][1] = "7"
    assert not run(shop[1], write_csv(Path("keyed.csv"), rows, quoting=quoting))
    keyed = written()
    del rows["order"]
    assert not run(shop[1], write_csv(Path("bare.csv"), rows, quoting=quoting))
    assert_allclose(written(), keyed[[0, 1, 1, 2]], atol=ROUNDING)


def test_a_header_alone_gives_a_header_alone(shop, run):
    source = write_csv(Path("in.csv"), dict.fromkeys(unlabelled(1), ()))
    assert not run(shop[1], source, "--keep=order", output="out.csv")
    assert Path("out.csv").read_text() == "order,prediction\n"


@pytest.mark.parametrize(
    ("arguments", "output", "message"),
    [
        (["bad.csv"], "out.csv", "bad.csv, line 402, column 'age': 'old' is not a number"),
        (["nope.csv"], "out.csv", "INPUT: nope.csv does not exist"),
        (["in.csv"], "out.json", "must end in .csv or .parquet"),
        (["in.csv"], "in.csv", "one of the inputs"),
        (["in.csv"], "in.csv/out.csv", "cannot write"),
        (["in.csv", "bad.csv"], "out.csv", "put a glob in quotes"),
        (["in.csv", "--keep=ordr"], "out.csv", "no column 'ordr'. Did you mean 'order'?"),
        (["in.csv", "--keep=prediction"], "out.csv", "its own column 'prediction'"),
        (["in.csv", "data.ids=verbatim"], "out.csv", "not 'data.ids'"),
        (["in.csv", "data.encoding=klingon"], "out.csv", "data.encoding: 'klingon' is not"),
        (["lists.parquet", "--keep=order"], "out.csv", "cannot be written as CSV"),
    ],
)
def test_a_mistake_is_one_message_and_changes_no_file(
    shop, run, monkeypatch, arguments, output, message
):
    monkeypatch.setattr(command, "BATCH_ROWS", 100)
    rows = unlabelled()
    write_csv(Path("in.csv"), rows)
    pq.write_table(pa.table(rows | {"order": [[1]] * 500}), "lists.parquet")
    rows["age"][400] = "old"
    write_csv(Path("bad.csv"), rows)
    shutil.copy("in.csv", "out.csv")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in run(shop[1], *arguments, output=output)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_device_that_does_not_exist_is_named(shop, run):
    assert "not 'gpu'" in run(shop[1], shop[0].data.path, device="gpu")


def test_a_users_model_needs_the_flag(run, tmp_path):
    job = shop_job(tmp_path, "model.type=tests.serving.jobs:Scaled")
    export = trained_export(job)
    assert "--allow-import" in run(export, job.data.path)
    assert not run(export, job.data.path, "--allow-import")
    assert_allclose(written(), predict_in_torch(job), atol=FP16)
