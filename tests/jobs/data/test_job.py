import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sharded_tbe.jobs.config.job import Job
from sharded_tbe.jobs.data.corrections import READING
from sharded_tbe.jobs.data.formats.text.file import TextFile
from sharded_tbe.jobs.data.job import JobData
from tests.jobs.data.support import rows_of


def open_job(folder, **data):
    data = {"format": "csv", "path": str(folder / "data"), "eval_fraction": 0} | data
    return JobData(Job(data=data, tables={"id": {"rows": 99}}, output_dir=folder / "out"))


def test_rows_are_counted_again_only_if_the_file_or_a_setting_changes(tmp_path, monkeypatch):
    counted, count_blocks = [], TextFile.count_blocks
    monkeypatch.setattr(
        TextFile, "count_blocks", lambda *args: counted.append(1) or count_blocks(*args)
    )

    def counts(**data):
        counted.clear()
        dataset = open_job(tmp_path, **data)
        dataset.count_together(None)
        dataset.save_counts()
        return len(rows_of(dataset, start=1)) + 1, bool(counted)

    path = tmp_path / "data"
    path.write_text("label,id\n1,2\n0,3\nNA,NA\n")
    assert [counts(), counts()] == [(2, True), (2, False)]
    path.write_text("label,id\n1,2\n0,3\n1,456\n")
    os.utime(path, (1, 1))
    assert [counts(), counts(), counts(missing=[])] == [(3, True), (3, False), (3, True)]
    (tmp_path / "out/.row_counts.json").write_text("{")
    assert counts(missing=[]) == (3, True)


@pytest.mark.parametrize(
    ("values", "settings", "reason"),
    [
        ("a", {}, None),
        ("true", {}, None),
        ("True", {"ids": "verbatim"}, None),
        ("a", {"missing": ["?"]}, None),
        ("True", {}, "True and False in 'id' are now"),
        ("a|None", {"features": {"id": {"separator": "|"}}}, "dropped from the lists of 'id'"),
        ("-1.0", {"missing": [-1]}, "any spelling of a number"),
    ],
)
def test_a_checkpoint_of_the_first_release_hears_if_its_rows_differ(
    tmp_path, values, settings, reason
):
    (tmp_path / "data").write_text(f"label,id\n1,{values}\n")
    dataset = open_job(tmp_path, **settings)
    warning = dataset.reading_warning(Path("step-1"), reading=1)
    assert warning is None if reason is None else reason in warning
    assert dataset.reading_warning(Path("step-1"), READING) is None


def test_parquet_files_that_the_first_release_left_out_are_a_difference(tmp_path):
    (tmp_path / "data").mkdir()
    for name, differs in ("a.parquet", False), ("000000_0", True):
        pq.write_table(pa.table({"label": [1], "id": [2]}), tmp_path / "data" / name)
        warning = open_job(tmp_path, format="parquet").reading_warning(Path("step-1"), reading=1)
        assert (warning is not None) == differs
