import csv
import gzip

import numpy as np
import pyarrow.parquet as pq
import pytest

from sharded_tbe.jobs.data import DataConfig, Dataset
from tests.jobs.data.support import CRITEO, ROWS, logged, open_data, read, row_of, rows_of


def numbers(rows):
    return [row[2][0][0] for row in rows]


@pytest.fixture
def days(tmp_path):
    folder = tmp_path / "logs [new]"
    (folder / "later").mkdir(parents=True)
    for name, number in ("day_10", 10), ("day_2", 2), ("later/day_1", 11):
        (folder / name).write_text(f"label,id\n1,{number}\n")
    (folder / "day_3").touch()
    for name in "_SUCCESS", ".day_2.crc":
        (folder / name).write_text("no data")
    return folder


def test_directories_globs_and_lists(days):
    assert numbers(read(days, ["id"], ids="modulo")) == [2, 10, 11]
    assert numbers(read(days.parent / "*" / "day_*", ["id"], ids="modulo")) == [2, 10]
    config = DataConfig(format="csv", path=[str(days / "day_10"), str(days)], ids="modulo")
    assert numbers(rows_of(Dataset(config, {"id": ROWS}))) == [10, 2]


def test_held_out_files_are_not_trained_on(days):
    dataset = open_data(days, ["id"], ids="modulo", eval_path=str(days / "day_10"))
    assert (numbers(rows_of(dataset)), numbers(rows_of(dataset, "eval"))) == ([2, 11], [10])
    assert (dataset.rows("train"), dataset.rows("eval")) == (2, 1)
    with pytest.raises(ValueError, match="holds out every file"):
        open_data(days, ["id"], eval_path=str(days))


def test_bad_paths_and_settings(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"data\.path: .*absent\.tsv does not exist"):
        open_data(tmp_path / "absent.tsv", ["id"])
    with pytest.raises(FileNotFoundError, match="has no data files"):
        open_data(tmp_path, ["id"])
    with pytest.raises(ValueError, match=r"data\.path is not set"):
        Dataset(DataConfig(format="criteo"), CRITEO)
    with pytest.raises(ValueError, match=r"a path needs data\.format"):
        DataConfig(path="clicks.tsv")
    with pytest.raises(ValueError, match="'utf-9' is not a text encoding"):
        DataConfig(encoding="utf-9")
    with pytest.raises(ValueError, match=r"data\.features\.usr: no table has this feature"):
        Dataset(DataConfig(features={"usr": {}}), {"user": 10})
    (tmp_path / "a.parquet").write_text("label,id\n1,2\n")
    with pytest.raises(ValueError, match=r"a\.parquet cannot be read as Parquet"):
        open_data(tmp_path, ["id"], format="parquet")


def test_a_label_that_is_a_feature_draws_a_warning(days):
    with pytest.warns(UserWarning, match="the column 'label' is also a feature"):
        open_data(days, ["id"], dense=["Label"])
    with pytest.warns(UserWarning, match="the column 'label' is also a feature"):
        open_data(days, ["id"], features={"id": {"column": "label"}})


def test_two_features_read_one_column(tmp_path):
    (tmp_path / "a.csv").write_text("label,id\n1,12\n")
    features = {"again": {"column": "id", "ids": "modulo"}}
    rows = read(tmp_path, {"id": ROWS, "again": 5}, features=features)
    assert rows == [(1, [], [[row_of("12")], [2]])]


@pytest.fixture
def npy(tmp_path):
    random = np.random.default_rng(0)
    arrays = {
        "labels": random.integers(0, 2, (9, 1), np.int32),
        "dense": np.asfortranarray(random.random((9, 13), np.float32)),
        "sparse": random.integers(-(2**31), 2**31, (9, 26), np.int32),
    }
    for name, array in arrays.items():
        np.save(tmp_path / f"day_0_{name}.npy", array)
    return arrays


@pytest.mark.parametrize("name", ["", "day_0_dense.npy", "day_0_*"])
def test_npy_files_are_used_as_they_are(tmp_path, npy, name):
    labels, dense, bags = zip(*read(tmp_path / name, CRITEO, format="npy"), strict=True)
    assert list(labels) == npy["labels"].ravel().tolist()
    assert list(dense) == npy["dense"].tolist()
    assert list(bags) == (npy["sparse"] % ROWS)[..., None].tolist()


def test_mlperf_multi_hot_ids(tmp_path, npy):
    path = tmp_path / "day_0_sparse_multi_hot.npz"
    lists = {str(i): npy["sparse"][:, : 1 + i % 5] % 99 + i for i in range(26)}
    np.savez(path, **lists)
    rows = rows_of(open_data(tmp_path / "day_*", CRITEO, format="npy"), start=2)
    assert [row[2] for row in rows] == [
        [x[i].tolist() for x in lists.values()] for i in range(2, 9)
    ]
    np.savez_compressed(path, **lists)
    with pytest.raises(ValueError, match="is compressed"):
        open_data(path, CRITEO, format="npy")


def test_bad_npy_files(tmp_path, npy):
    path = tmp_path / "day_0_sparse.npy"
    for array, message in (
        (npy["sparse"][1:], "equal numbers of rows"),
        ([{}] * 9, "cannot be read"),
    ):
        np.save(path, array)
        with pytest.raises(ValueError, match=message):
            open_data(tmp_path, CRITEO, format="npy")
    np.save(path, npy["sparse"])
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(ValueError, match=r"day_0_sparse\.npy cannot be read"):
        open_data(tmp_path, CRITEO, format="npy")
    path.unlink()
    with pytest.raises(FileNotFoundError, match=r"day_0_sparse\.npy"):
        open_data(tmp_path, CRITEO, format="npy")


def test_the_criteo_sample_holds_out_its_last_tenth(shared_data):
    path = shared_data / "criteo_kaggle_sample.tsv.gz"
    dataset = Dataset(DataConfig(format="criteo", path=str(path)), CRITEO)
    assert (dataset.rows("train"), dataset.rows("eval")) == (60_358, 6_707)
    with gzip.open(path, "rt") as file:
        lines = list(csv.reader(file, delimiter="\t"))[60_358:]
    labels, dense, bags = zip(*rows_of(dataset, "eval"), strict=True)
    assert list(labels) == [int(line[0]) for line in lines]
    expected = [[logged(float(x or 0)) for x in line[1:14]] for line in lines]
    np.testing.assert_allclose(dense, expected, rtol=1e-6)
    assert list(bags) == [[[row_of(x.lstrip("0"))] for x in line[14:]] for line in lines]


SPARK = {"format": "parquet", "label": "clicked", "dense": ["i0", "i12"], "ids": "modulo"}
TAOBAO = {"label": "clk", "dense": ["price"], "features": {"click_sequence": {"separator": "^"}}}


@pytest.mark.parametrize(
    ("name", "features", "settings", "rows", "rate"),
    [
        ("criteo_header_id_crlf.csv.gz", CRITEO, {}, 1999, 0.209),
        ("criteo_float_ints.csv.gz", CRITEO, {}, 200, 0.245),
        ("criteo_imputed.tsv.gz", CRITEO, {}, 2500, 0.222),
        ("criteo_spreadsheet_mangled.csv.gz", CRITEO, {"ids": "verbatim"}, 3000, 0.213),
        ("criteo_encoded_spark.parquet", ["c0", "c25"], SPARK, 2200, 0.026),
        ("torchrec_npy", CRITEO, {"format": "npy"}, 2000, 0.251),
        ("avazu_raw_crlf.csv.gz", ["id", "C20"], {"format": "csv", "label": "click"}, 499, 0.174),
        ("taobao_ad_sequences.csv.gz", ["click_sequence"], {"format": "csv"} | TAOBAO, 100, 0.04),
    ],
)
def test_real_files(shared_data, name, features, settings, rows, rate):
    found = read(shared_data / "readers" / name, features, **{"format": "criteo"} | settings)
    assert len(found) == rows
    assert np.mean([row[0] for row in found]) == pytest.approx(rate, abs=0.0006)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("criteo_unlabelled.csv.gz", "line 1: expected 40 columns .* found 39"),
        ("criteo_spreadsheet_mangled.csv.gz", r"line 12, column 'C1': '2\.42E\+05' looks like"),
    ],
)
def test_real_files_that_cannot_be_used(shared_data, name, message):
    with pytest.raises(ValueError, match=f"{name}, {message}"):
        read(shared_data / "readers" / name, CRITEO, format="criteo")


def test_movielens_lists(shared_data):
    path, names = shared_data / "movielens/ratings_with_lists.parquet", ["genres", "history"]
    rows = rows_of(open_data(path, names, format="parquet"), start=100_000)
    assert [row[2] for row in rows] == [
        [[row_of(str(x)) for x in row[name]] for name in names]
        for row in pq.read_table(path)[100_000:].to_pylist()
    ]
