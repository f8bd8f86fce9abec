import errno
import json
import os
import resource

import pytest
import safetensors.torch
import torch

from sharded_tbe import errors
from sharded_tbe.serving import export_delta, export_tables, files
from sharded_tbe.serving.files import Snapshot
from sharded_tbe.serving.manifest import PART_VALUES
from tests.serving.oracle import random_weights, stored

WEIGHTS = random_weights({"user": (50, 8), "item/../x": (7, 3)})


def test_an_export_is_plain_safetensors(tmp_path):
    dense = {"w": torch.randn(3, 2).T, "n": torch.tensor(4)}
    dense["tied"] = dense["w"]
    path = export_tables(tmp_path / "e", WEIGHTS, "fp16", dense=dense)
    rows = safetensors.torch.load_file(path / "table-0000-00000.safetensors")["rows"]
    assert torch.equal(rows.view(torch.float16), WEIGHTS["user"].half())
    torch.testing.assert_close(safetensors.torch.load_file(path / "dense.safetensors"), dense)
    assert [file.name for file in tmp_path.iterdir()] == ["e"]


def test_a_large_table_is_cut_into_parts(tmp_path):
    rows = PART_VALUES // 4096 + 3
    weights = {"wide": torch.arange(rows).remainder(2000).float()[:, None].expand(-1, 4096)}
    path = export_tables(tmp_path / "e", weights, "fp16")
    assert [part.count for part in Snapshot(path).tables["wide"].parts] == [rows - 3, 3]
    assert torch.equal(stored(path)["wide"], weights["wide"])


def test_pruning_keeps_the_named_rows(tmp_path):
    keep = {"user": torch.tensor([40, 3, 3, -1, 9]), "item/../x": torch.arange(0)}
    path = export_tables(tmp_path / "e", WEIGHTS, "fp16", keep=keep)
    assert Snapshot(path).ids("user").tolist() == [3, 9, 40]
    tables = stored(path)
    assert torch.equal(tables["user"][[3, 9, 40]], WEIGHTS["user"][[3, 9, 40]].half().float())
    assert not tables["item/../x"].any()


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -7e4])
def test_a_failed_export_names_the_row_and_leaves_the_last_one(tmp_path, value):
    path = export_tables(tmp_path / "e", WEIGHTS)
    before, bad = stored(path), WEIGHTS["user"].clone()
    bad[17, 2] = value
    with pytest.raises(ValueError, match="table 'user': row 17 holds"):
        export_tables(path, {"user": bad})
    torch.testing.assert_close(stored(path), before, rtol=0, atol=0)
    assert os.listdir(tmp_path) == ["e"]


def test_a_write_that_fails_names_the_file_and_leaves_the_last_export(tmp_path):
    path = export_tables(tmp_path / "e", WEIGHTS)
    before, limits = stored(path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(OSError, match="table-0000-00000") as caught:
            export_tables(path, {"user": torch.ones(2**16, 32)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    torch.testing.assert_close(stored(path), before, rtol=0, atol=0)


def test_only_an_export_is_replaced(tmp_path):
    path = export_tables(tmp_path / "e", WEIGHTS)
    assert list(stored(export_tables(path, {"other": torch.ones(2, 2)}))) == ["other"]
    (path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match=r"notes\.txt"):
        export_tables(path, WEIGHTS)
    assert (path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int3"}, "precision must be one of"),
        ({"keep": {"usr": torch.arange(2)}}, "keep names table 'usr'"),
        ({"keep": {"user": torch.tensor([50])}}, "'user' has 50 rows, so no row 50"),
        ({"keep": {"user": torch.ones(50).bool()}}, "'user': row ids must be int32 or int64"),
        ({"features": {"a": "usr"}}, "features names table 'usr'"),
        ({"pooling": "max"}, "pooling must be one of"),
        ({"weights": {"user": torch.ones(4)}}, r"'user' must be \[rows, dim\]"),
        ({"weights": {}}, "at least one table"),
        ({"weights": {"user": [[1.0]]}}, "'user' must be a tensor, not a list"),
        ({"keep": {"user": [1]}}, "'user': row ids must be a tensor"),
        ({"dense": {"head._extra_state": {}}}, "'head._extra_state' is a dict"),
        ({"step": -1}, "step must be a whole number"),
    ],
)
def test_mistakes_are_named(tmp_path, options, message):
    with pytest.raises(errors.InvalidValueError, match=message):
        export_tables(tmp_path / "e", **{"weights": WEIGHTS, **options})


def test_a_delta_is_never_overwritten(tmp_path):
    path, changed = export_tables(tmp_path / "e", WEIGHTS), {"user": torch.tensor([1])}
    export_delta(tmp_path / "d", WEIGHTS, changed, after=path)
    with pytest.raises(FileExistsError, match="already followed"):
        export_delta(tmp_path / "d", WEIGHTS, changed, after=path)
    with pytest.raises(ValueError, match=r"'user' as \[50, 8\]"):
        export_delta(tmp_path / "d", {"user": torch.ones(50, 4)}, changed, after=path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m.update(format=3), "has format 3"),
        (lambda m: m.pop("tables"), "damaged: tables"),
        (lambda m: m["features"].append(["a", "gone"]), "'gone', which is not a table"),
        (lambda m: m["tables"].append(m["tables"][0]), "2 tables are named 'user'"),
        (lambda m: m["tables"][0].update(dim=9), "does not hold what manifest.json says"),
        (lambda m: m["tables"][0].update(rows=49), "does not hold what manifest.json says"),
    ],
)
def test_a_wrong_manifest_is_refused(tmp_path, edit, message):
    file = export_tables(tmp_path / "e", WEIGHTS) / "manifest.json"
    manifest = json.loads(file.read_text())
    edit(manifest)
    file.write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match=message):
        stored(file.parent)


def test_a_manifest_with_sorted_keys_saved_on_windows_reads_the_same(tmp_path):
    file = export_tables(tmp_path / "e", WEIGHTS) / "manifest.json"
    before = Snapshot(file.parent).manifest
    text = json.dumps(json.loads(file.read_text()), sort_keys=True, indent=4)
    file.write_text(text, "utf-8-sig", newline="\r\n")
    assert Snapshot(file.parent).manifest == before
    assert list(Snapshot(file.parent).features) == list(WEIGHTS)


@pytest.mark.parametrize("name", ["manifest.json", "dense.safetensors", "table-1-1.safetensors"])
@pytest.mark.parametrize("content", ["another tool's", '{"name": "site"}'])
def test_another_tools_file_of_one_of_our_names_is_not_replaced(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(errors.ExistingFileError, match="will not replace"):
        export_tables(tmp_path, WEIGHTS)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {name: content}


def test_a_file_that_the_manifest_does_not_list_is_not_deleted(tmp_path):
    path = export_tables(tmp_path / "e", WEIGHTS)
    (path / "table-0007-00000.safetensors").write_text("mine")
    with pytest.raises(errors.ExistingFileError, match="table-0007-00000"):
        export_tables(path, WEIGHTS)


def test_an_export_does_not_replace_a_delta(tmp_path):
    delta = export_delta(tmp_path, {}, {}, after=export_tables(tmp_path / "e", WEIGHTS))
    with pytest.raises(errors.ExistingFileError, match="with an export: it is a delta"):
        export_tables(delta, WEIGHTS)


def test_a_second_export_at_once_is_refused_and_the_first_ends_whole(tmp_path):
    path = export_tables(tmp_path / "e", {"user": torch.zeros(4, 2)})

    def chunks():
        yield torch.arange(2), torch.ones(2, 2)
        with pytest.raises(errors.ExistingFileError, match="another process is writing it"):
            export_tables(path, WEIGHTS)
        assert stored(path)["user"].eq(0).all()
        yield torch.arange(2, 4), torch.ones(2, 2)

    files.write(path, Snapshot(path).manifest, [chunks()], {})
    assert stored(path)["user"].eq(1).all()
    assert os.listdir(tmp_path) == ["e"]


def test_an_export_that_a_crash_left_between_two_renames_is_read(tmp_path):
    path = export_tables(tmp_path / "e", WEIGHTS)
    before = stored(path)
    (tmp_path / ".e.partial").mkdir()
    path.rename(tmp_path / ".e.partial" / "old")
    torch.testing.assert_close(stored(path), before, rtol=0, atol=0)


@pytest.mark.parametrize("table", list(WEIGHTS))
def test_a_reader_tells_a_replaced_export_from_a_damaged_one(tmp_path, table):
    opened = Snapshot(export_tables(tmp_path / "e", WEIGHTS))
    export_tables(tmp_path / "e", {"user": torch.ones(50, 8)})
    with pytest.raises(errors.InvalidValueError, match="was replaced while it was read"):
        opened.ids(table)


def test_a_missing_part_is_named(tmp_path):
    path = export_tables(tmp_path / "e", WEIGHTS)
    (path / "table-0001-00000.safetensors").unlink()
    with pytest.raises(errors.MissingFileError, match=r"table-0001-00000\.safetensors is missing"):
        stored(path)


def test_a_message_stays_short_whatever_the_names_and_the_manifest_hold(tmp_path):
    many = {f"table{number}": torch.ones(1, 1) for number in range(2000)}
    with pytest.raises(errors.InvalidValueError, match="keep names table 'x'") as names:
        export_tables(tmp_path / "e", many, keep={"x": torch.arange(1)})
    (tmp_path / "manifest.json").write_text(json.dumps({"format": "x" * 10**6}))
    with pytest.raises(errors.InvalidValueError, match=r"manifest\.json has format") as content:
        Snapshot(tmp_path)
    assert len(str(names.value)) < 2000 and len(str(content.value)) < 2000
