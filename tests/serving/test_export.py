import errno
import json
import os
import resource

import pytest
import safetensors.torch
import torch

from sharded_tbe.serving import export_delta, export_tables, files
from sharded_tbe.serving.files import Snapshot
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
    rows = files.PART_VALUES // 4096 + 3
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
        ({"keep": {"usr": torch.arange(2)}}, "keep names 'usr'"),
        ({"keep": {"user": torch.tensor([50])}}, "'user' has 50 rows, so no row 50"),
        ({"keep": {"user": torch.ones(50).bool()}}, "'user': row ids must be int32 or int64"),
        ({"features": {"a": "usr"}}, "features names 'usr'"),
        ({"pooling": "max"}, "pooling must be one of"),
        ({"weights": {"user": torch.ones(4)}}, r"'user' must be \[rows, dim\]"),
        ({"weights": {}}, "at least one table"),
    ],
)
def test_mistakes_are_named(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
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
        (lambda m: m.update(format=2), "has format 2"),
        (lambda m: m.pop("tables"), "damaged: tables"),
        (lambda m: m["features"].append(["a", "gone"]), "'gone', which is not a table"),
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
