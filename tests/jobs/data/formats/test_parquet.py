import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.jobs.data.support import open_data, read, row_of, rows_of


def write(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"label": [1]} | columns), path)


def ids(path, names, **settings):
    return [row[2] for row in read(path, names, format="parquet", **settings)]


def test_a_folder_is_read_whatever_its_files_are_named(tmp_path):
    for number, name in enumerate(["a/part-0.snappy.parquet", "b/000000_0", "c/part.0.parq"]):
        write(tmp_path / name, id=[number])
    for name in "_SUCCESS", "_temporary/0/part-1.parquet":
        write(tmp_path / name, id=[99])
    (tmp_path / "README.md").write_text("Clicks")
    for pattern in tmp_path, tmp_path / "*", tmp_path / "**":
        with pytest.warns(UserWarning, match=r"not parquet files: \S+README\.md$"):
            assert ids(pattern, ["id"], ids="modulo") == [[[0]], [[1]], [[2]]]
    assert ids(tmp_path / "_temp*", ["id"], ids="modulo") == [[[99]]]


def test_partition_columns_are_features_and_labels(tmp_path):
    table = pa.table({"label": [0, 1, 1], "id": [7, 8, 9], "_site": ["a/b c", None, "12"]})
    pq.write_to_dataset(table, tmp_path, partition_cols=["label", "_site"])
    assert sorted(read(tmp_path, ["id", "_site"], format="parquet")) == sorted(
        (row["label"], [], [[row_of(str(row["id"]))], [row_of(row["_site"] or "")]])
        for row in table.to_pylist()
    )


def test_a_files_own_column_wins_over_its_folder(tmp_path):
    write(tmp_path / "id=5/a.parquet", id=[6])
    assert ids(tmp_path, ["id"], ids="modulo") == [[[6]]]


def test_the_working_directory_gives_no_columns(tmp_path, monkeypatch):
    write(tmp_path / "id=5/a.parquet", user=[6])
    monkeypatch.chdir(tmp_path / "id=5")
    with pytest.raises(ValueError, match="there is no column 'id'"):
        ids("a.parquet", ["user", "id"])


def test_a_star_matches_a_users_file_whose_name_starts_with_an_underscore(tmp_path):
    write(tmp_path / "_a.parquet", id=[6])
    assert ids(tmp_path / "*", ["id"], ids="modulo") == [[[6]]]


def test_categories_whose_codes_are_narrow_differ_between_row_groups(tmp_path):
    category = pa.dictionary(pa.int8(), pa.string())
    schema = pa.schema({"label": pa.int8(), "id": category, "tags": pa.list_(category)})
    texts = [f"category {i}" for i in range(200)]
    with pq.ParquetWriter(tmp_path / "a.parquet", schema) as writer:
        for part in texts[:100], texts[100:]:
            writer.write_table(pa.table([[1] * 100, part, [[x] for x in part]], schema=schema))
    assert ids(tmp_path, ["id", "tags"]) == [[[row_of(text)]] * 2 for text in texts]


def test_a_table_with_a_log_draws_a_warning(tmp_path):
    write(tmp_path / "a.parquet", id=[6])
    (tmp_path / "_delta_log").mkdir()
    with pytest.warns(UserWarning, match="is a Delta Lake table"):
        ids(tmp_path, ["id"])


def test_only_the_users_own_missing_words_apply(tmp_path):
    write(tmp_path / "a.parquet", country=["NA"], history=[[5, 0, 0]])
    names, five, zero = ["country", "history"], row_of("5"), row_of("0")
    assert ids(tmp_path, names) == [[[row_of("NA")], [five, zero, zero]]]
    assert ids(tmp_path, names, missing=["NA"]) == [[[0], [five, zero, zero]]]
    features = {"history": {"missing": [0]}}
    assert ids(tmp_path, names, features=features) == [[[row_of("NA")], [five]]]


def test_an_interleaved_rank_decodes_only_its_own_row_groups(tmp_path, monkeypatch):
    table = pa.table({"label": [1] * 80, "id": range(80)})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=10)
    decoded, iter_batches = [], pq.ParquetFile.iter_batches

    def spy(self, size, groups, columns):
        decoded.extend(groups)
        return iter_batches(self, size, groups, columns)

    monkeypatch.setattr(pq.ParquetFile, "iter_batches", spy)
    dataset = open_data(tmp_path, ["id"], format="parquet", ids="modulo", interleave=4)
    rows = rows_of(dataset, "train", 8, rank=1, world_size=4)
    assert [row[2][0][0] for row in rows] == [*range(10, 20), *range(50, 60)]
    assert sorted(decoded) == [1, 5]
    with pytest.raises(ValueError, match="interleave is 4, which 3 ranks cannot share"):
        dataset.batches("train", world_size=3)
