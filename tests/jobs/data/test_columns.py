import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from sharded_tbe.jobs.data import hash_ids
from tests.jobs.data.support import ROWS, logged, read, row_of


@pytest.fixture
def parquet(tmp_path):
    def read_columns(settings=None, **columns):
        size = len(next(iter(columns.values())))
        path = tmp_path / "a.parquet"
        pq.write_table(pa.table({"label": [0] * size, "id": [1] * size} | columns), path)
        return read(path, ["id"], format="parquet", **(settings or {}))

    return read_columns


def bags(rows):
    return [row[2][0] for row in rows]


@given(st.lists(st.text(max_size=40)), st.integers(2, 2**40))
def test_the_hash_is_the_documented_one(texts, rows):
    assert hash_ids(texts, rows, "verbatim").tolist() == [row_of(text, rows) for text in texts]


@given(st.lists(st.integers(-(2**53), 2**53), min_size=1))
def test_a_whole_number_is_one_id_however_it_is_spelt(numbers):
    expected = [row_of(str(n)) for n in numbers]
    for spell in int, float, str, "{}.0".format, " {}.00 ".format:
        values = [spell(n) for n in numbers]
        assert hash_ids(values, ROWS).tolist() == expected
        assert hash_ids(values, ROWS, "modulo").tolist() == [n % ROWS for n in numbers]


def test_leading_zeros_spaces_and_unicode_forms_do_not_matter():
    found = hash_ids(["05db9164", "000", " a b\xa0", "\xe9", "e\u0301", "", None, " "], ROWS)
    expected = ["5db9164", "0", "a b", "e\u0301", "e\u0301", "", "", ""]
    assert found.tolist() == [row_of(text) for text in expected]


def test_missing_ids_and_tiny_tables():
    assert hash_ids([None, 0, 5], 2).tolist() == [0, 1, 1]
    assert hash_ids([None, 0, 5], 1).tolist() == [0, 0, 0]
    assert hash_ids([None, 0, 5], 3, "modulo").tolist() == [-1, 0, 2]
    assert hash_ids(np.array([2**64 - 1], np.uint64), 10, "modulo").tolist() == [5]


@pytest.mark.parametrize("spell", [int, "{:08x}".format, "user-{:020}".format])
def test_neighbouring_ids_spread_evenly(spell):
    rows = hash_ids([spell(i * 1024) for i in range(30_000)], 1025)
    assert chisquare(np.bincount(rows)[1:]).pvalue > 0.001


@pytest.mark.parametrize(
    "kind", ["int8", "uint64", "float32", "double", "string", "large_string", "binary", "category"]
)
def test_every_column_type_gives_the_same_ids(parquet, kind):
    text = pa.array(["7", None, "0", "7", "7", "100"] * 50)
    column = text.dictionary_encode() if kind == "category" else text.cast(kind)
    assert bags(parquet(id=column)) == [[row_of(x or "")] for x in text.to_pylist()]
    assert bags(parquet({"ids": "modulo"}, id=column)) == [[7], [], [0], [7], [7], [100]] * 50


@pytest.mark.parametrize("kind", [pa.list_(pa.int32()), pa.large_list(pa.string())])
def test_lists_drop_missing_ids_and_keep_their_ends(parquet, kind):
    column = pa.array([[1, 2, 3], None, [], [None, 4], [5, 6, None]] * 40).cast(kind)
    one, two, three, four, five, six = (row_of(str(i)) for i in range(1, 7))
    assert bags(parquet(id=column)) == [[one, two, three], [], [], [four], [five, six]] * 40
    short = parquet({"features": {"id": {"max_length": 2}}}, id=column)
    assert bags(short) == [[two, three], [], [], [four], [five, six]] * 40


def test_separated_text_is_a_list(parquet):
    rows = parquet({"features": {"id": {"separator": ","}}}, id=["a,3.0", "['a', '3']", None, "[]"])
    assert bags(rows) == [[row_of("a"), row_of("3")]] * 2 + [[], []]


def test_labels_and_dense_values(parquet):
    columns = {"label": [True, False, True, True], "x": [3.0, None, float("nan"), -2.0]}
    rows = parquet({"dense": ["x"]}, **columns)
    assert [row[0] for row in rows] == [1, 0, 1, 1]
    assert [row[1][0] for row in rows] == pytest.approx([logged(3), 0, 0, logged(-2)])
    rows = parquet({"dense": ["x"], "dense_transform": "none"}, x=[2**40 + 1, None])
    assert [row[1] for row in rows] == [[2**40], [0]]
    assert [row[0] for row in parquet(label=["TRUE", "false", "1.0"])] == [1, 0, 1]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"label": [1, -1]}, "row 2, column 'label': -1 is not a label"),
        ({"label": [1, None]}, "row 2, column 'label': a missing value is not a label"),
        ({"x": [1, 1e39]}, r"row 2, column 'x': 1e\+39 is out of float32's range"),
        ({"x": [[1], [2]]}, "column 'x': values of type list"),
        ({"id": [1.0, 2.0**60]}, "row 2, column 'id': .* too large for a float"),
        ({"id": [["a", "b"], ["c", "2.87E+05"]]}, "row 2, column 'id': .* spreadsheet"),
        ({"id": [[[1]], [[2]]]}, "column 'id': values of type list"),
        ({"id": [{"a": 1}, {"a": 2}]}, "column 'id': values of type struct"),
        ({"id": ["a", "b" * 70_000]}, "row 2, column 'id': .* longer than an id may be"),
    ],
)
def test_bad_values_are_named(parquet, columns, message):
    with pytest.raises(ValueError, match=f"a.parquet, {message}"):
        parquet({"dense": ["x"]}, **{"x": [0, 0]} | columns)


def test_a_bad_value_in_a_dictionary_is_named_by_its_row(parquet):
    with pytest.raises(ValueError, match="row 301, column 'id': 'x' is not a 64-bit integer"):
        parquet({"ids": "modulo"}, id=["1"] * 300 + ["x"])
