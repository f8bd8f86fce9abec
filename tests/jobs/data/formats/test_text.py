import bz2
import csv
import gzip
import lzma

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sharded_tbe.jobs.data.formats.text import counting
from sharded_tbe.jobs.data.formats.text import file as text
from tests.jobs.data.support import CRITEO, open_data, read, row_of, rows_of

CLEAN = "label,price,user,city\n1,2.5,3,Oslo\n0,,17,\n1,-4,3,Århus\n"
EXPECTED = [
    (1, [2.5], [[row_of("3")], [row_of("Oslo")]]),
    (0, [0], [[row_of("17")], [0]]),
    (1, [-4], [[row_of("3")], [row_of("A\u030arhus")]]),
]
CRITEO_ROW = "\t".join(["1", *map(str, range(13)), *(f"{i:08x}" for i in range(26))]) + "\n"


@pytest.fixture(params=[1, 20, 2**20], ids="block{}".format)
def read_csv(request, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", request.param)

    def read_content(content, name="a.csv", **settings):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read(path, ["user", "city"], dense=["price"], dense_transform="none", **settings)

    return read_content


SAVED = {
    "clean": CLEAN,
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN[:-1],
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "float ids": CLEAN.replace(",3,", ",3.0,"),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n  \n"),
    "empty rows": CLEAN.replace("\n", "\n,,,\n,\n"),
    "header case": CLEAN.replace("label,price,user", "Label,PRICE,User"),
    "title": "sep=,\nClicks, by user\n\n" + CLEAN,
    "extra column": CLEAN.replace("\n", ',"two\nlines, ""quoted"""\n').replace('"two\n', '"', 1),
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "missing words": CLEAN.replace("0,,17,", "0,NA,17,null"),
    "reordered": 'city,user,price,label\n"Oslo","3",2.5,True\n"",17,,False\nÅrhus,3,-4,True\n',
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(read_csv, name):
    assert read_csv(SAVED[name]) == EXPECTED


def test_compression_encodings_and_decimal_commas(read_csv):
    for suffix, module in ("gz", gzip), ("bz2", bz2), ("xz", lzma):
        assert read_csv(module.compress(CLEAN.encode()), f"a.csv.{suffix}") == EXPECTED
    assert read_csv(pa.compress(CLEAN.encode(), "zstd", asbytes=True), "a.csv.zst") == EXPECTED
    assert read_csv(gzip.compress(CLEAN.encode()) + bytes(512), "a.csv.gz") == EXPECTED
    halves = (gzip.compress(half.encode()) for half in (CLEAN[:30], CLEAN[30:]))
    assert read_csv(b"".join(halves), "a.csv.gz") == EXPECTED
    for encoding in "utf-16", "cp1252":
        assert read_csv(CLEAN.encode(encoding), encoding=encoding) == EXPECTED
    assert read_csv(SAVED["semicolons"].replace(".", ","), decimal=",") == EXPECTED


def test_points_that_may_separate_thousands_need_a_setting(read_csv):
    content = CLEAN.replace("2.5", "3.125")
    with pytest.raises(ValueError, match=r"line 2, column 'price': the point in 3\.125 may"):
        read_csv(content)
    assert read_csv(content, decimal=",")[0][1] == [3125]
    assert read_csv(content, decimal=".")[0][1] == [3.125]
    assert read_csv(content.replace("-4", "0.125"))[0][1] == [3.125]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1,2,3", ": expected 4 columns, found 3"),
        ("1,2,3,4,5", ": expected 4 columns, found 5"),
        ("2,2,3,x", ", column 'label': '2' is not a label"),
        (",2,3,x", ", column 'label': a missing value is not a label"),
        ("label,price,user,city", ", column 'label': 'label' is not a label"),
        ("1,$2,3,x", r", column 'price': '\$2' is not a number"),
        ('1,"2,5",3,x', ", column 'price': '2,5' is not a number"),
        ("1,inf,3,x", ", column 'price': 'inf' is out of float32's range"),
        ("1,2,2.87E+05,x", ", column 'user': .* spreadsheet"),
        ("1,2,1\xa0024,x", ", column 'user': .* spreadsheet"),
        ('1,2,"1,024",x', ", column 'user': .* spreadsheet"),
        ('1,2,3,"x', ": a quote is not closed"),
        ('1,2,3,"x" y', ": a value has text or spaces outside its quotes"),
        ('1,2,3, "x"', ": a value has text or spaces outside its quotes"),
        ('1,2,3,"x\n0,2,3,y"', ": a quote here would make one row of 2 lines"),
        ("1,2,3,\udcc5", ": this is not utf-8 text. Set data.encoding"),
    ],
)
def test_a_bad_line_is_named(read_csv, line, message):
    content = f'{CLEAN}\n,,,\n1,2,3,"a\nb"\n{line}\n1,2,3,x\n'
    with pytest.raises(ValueError, match=f"a.csv, line 9{message}"):
        read_csv(content.encode(errors="surrogateescape"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("user", "users"), "line 1: there is no column 'user'. Did you mean 'users'"),
        (CLEAN.replace("price", "user,price"), "line 1: 2 columns are named 'user'"),
        (CLEAN.encode("utf-16"), "line 1: this is not utf-8 text"),
        (CLEAN.partition("\n")[0], "there are no rows in .*a.csv"),
        ("", "there are no rows in .*a.csv"),
    ],
)
def test_a_bad_file_is_named(read_csv, content, message):
    with pytest.raises(ValueError, match=message):
        read_csv(content)


def test_a_truncated_archive_is_named(read_csv):
    with pytest.raises(ValueError, match=r"a\.csv\.gz cannot be read: Truncated compressed stream"):
        read_csv(gzip.compress(CLEAN.encode())[:-9], "a.csv.gz")


@given(
    values=st.lists(st.text('ab ,;"\né', max_size=6).map("<{}>".format), min_size=1, max_size=12),
    block=st.integers(1, 40),
    encoding=st.sampled_from(["utf-8", "utf-16"]),
    start=st.integers(0, 12),
)
def test_whatever_the_csv_module_writes_is_read_from_any_row(
    tmp_path, monkeypatch, values, block, encoding, start
):
    monkeypatch.setattr(text, "BLOCK_BYTES", block)
    with gzip.open(tmp_path / "a.gz", "wt", newline="", encoding=encoding) as file:
        csv.writer(file).writerows([("id", "label"), *((value, 1) for value in values)])
    dataset = open_data(tmp_path / "a.gz", ["id"], ids="verbatim", encoding=encoding)
    assert rows_of(dataset, start=start) == [(1, [], [[row_of(x)]]) for x in values[start:]]


def test_stray_quotes_are_text_or_enclose_a_value_as_the_setting_says(read_csv):
    content = 'label,price,user,city\n1,2,3,"harry\n0,2,3,a\n1,2,3,27"\n'
    cities = [row[2][1] for row in read_csv(content, quotes=False)]
    assert cities == [[row_of('"harry')], [row_of("a")], [row_of('27"')]]
    assert [row[2][1] for row in read_csv(content, quotes=True)] == [
        [row_of("harry\n0,2,3,a\n1,2,3,27")]
    ]


def test_quotes_in_an_unused_column_need_not_be_well_formed(read_csv):
    assert read_csv(CLEAN.replace("\n", ',"best" 27" screen\n')) == EXPECTED


def test_a_long_quoted_value_after_a_padded_label(read_csv):
    content = f'label,price,user,city,note\n 1,2.5,3,Oslo,"{"x" * 200_000}"\n'
    assert read_csv(content) == EXPECTED[:1]


def test_a_partition_column_of_text_files(tmp_path):
    (tmp_path / "label=1/day=3").mkdir(parents=True)
    (tmp_path / "label=1/day=3/part-0.csv").write_text("id\n7\n\n8\n")
    assert read(tmp_path, ["id", "day"], ids="modulo") == [(1, [], [[n], [3]]) for n in (7, 8)]


@given(
    values=st.lists(st.sampled_from(["a", "b,c", "d\ne", '"', "\r\n<"]), min_size=1, max_size=20),
    block=st.integers(1, 30),
    ranks=st.integers(1, 4),
    ending=st.sampled_from(["\n", "\r\n", "\r", "\r\r\n"]),
)
def test_ranks_count_and_read_a_file_in_shares(tmp_path, monkeypatch, values, block, ranks, ending):
    monkeypatch.setattr(text, "BLOCK_BYTES", block)
    with (tmp_path / "a.csv").open("w", newline="") as file:
        rows = [(value, i, 1) for i, value in enumerate(values)]
        writer = csv.writer(file, lineterminator=ending, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows([("note", "id", "label"), *rows])
    dataset = open_data(tmp_path, ["id"], ids="modulo")
    files = dataset._source.text_files
    with dataset:
        shares = [counting.count_share(files, 1, rank, ranks) for rank in range(ranks)]
    counting.join_shares(files, shares)
    assert files[0].extents is not None or any("\n" in value for value in values)
    for rank in range(ranks):
        found = rows_of(dataset, "train", ranks, rank=rank, world_size=ranks)
        assert [row[2] for row in found] == [[[i]] for i in range(rank, len(values), ranks)]


@pytest.mark.parametrize("content", ["1,1\n", "1,1\n1,2,3,4\n", "1,1\n1,2\n\n\n\n\n", ""])
@pytest.mark.parametrize("ranks", [1, 3])
def test_a_file_that_changes_after_its_count_is_named(tmp_path, content, ranks):
    (tmp_path / "a.csv").write_text("label,id\n1,1\n1,2\n1,3\n")
    dataset = open_data(tmp_path, ["id"])
    assert dataset.rows("train") == 3
    (tmp_path / "a.csv").write_text(f"label,id\n{content}")
    with pytest.raises(ValueError, match=r"a\.csv, from line 2: the file has changed"):
        rows_of(dataset, "train", 3, rank=ranks - 1, world_size=ranks)


def test_criteo_needs_no_header_but_may_have_one(tmp_path):
    header = ["Id", "Label", *(f"i{i}" for i in range(1, 14)), *CRITEO]
    (tmp_path / "bare").write_text(CRITEO_ROW)
    (tmp_path / "named").write_text(",".join(header) + "\n9," + CRITEO_ROW.replace("\t", ","))
    expected = [(1, list(range(13)), [[row_of(f"{i:x}")] for i in range(26)])]
    for name in "bare", "named":
        assert read(tmp_path / name, CRITEO, format="criteo", dense_transform="none") == expected


@pytest.mark.parametrize("line", [1, 3])
@pytest.mark.parametrize(("row", "found"), [(CRITEO_ROW[2:], 39), ("0\t" + CRITEO_ROW, 41)])
def test_criteo_with_a_wrong_column_count(tmp_path, line, row, found):
    (tmp_path / "day_0").write_text(CRITEO_ROW * (line - 1) + row)
    with pytest.raises(ValueError, match=f"day_0, line {line}: expected 40 columns .* {found}$"):
        read(tmp_path / "day_0", CRITEO, format="criteo")
