import re
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sharded_tbe.jobs.commands.export import export
from sharded_tbe.jobs.commands.train import train
from sharded_tbe.jobs.config.changes import saved_data, shaping_settings
from sharded_tbe.jobs.export.contents import SavedVersion
from sharded_tbe.jobs.export.settings import checked_training_data
from sharded_tbe.jobs.loading import load_job
from sharded_tbe.serving.files import Snapshot
from tests.serving.jobs import shop_job, shop_rows, write_csv


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    train(shop_job(folder))
    return folder


def manifest_of(job):
    return Snapshot(export(job)["path"]).manifest


@pytest.mark.parametrize(
    "override",
    [
        "data.dense=[age,price]",
        "data.label=age",
        "data.missing=[NA]",
        "data.decimal=,",
        "data.features.user.column=item",
        "data.features.basket.column=item",
        "data.features.basket.separator=;",
        "data.features.basket.max_length=2",
        "data.features.shelf.missing=[]",
    ],
)
def test_inputs_that_were_not_trained_are_refused(folder, override):
    key = re.escape(override.partition("=")[0])
    with pytest.raises(ValueError, match=f"another model: {key} was"):
        export(shop_job(folder, override))


def test_a_format_that_implies_other_inputs_is_refused(folder):
    for overrides in ["data.format=npy"], ["data.format=synthetic", "data.path=null"]:
        with pytest.raises(ValueError, match=r"another model: data\.format and data\.path give it"):
            export(shop_job(folder, *overrides))


def test_other_files_may_be_scored_and_the_export_keeps_what_was_trained(folder, tmp_path):
    trained, rows = manifest_of(shop_job(folder)), shop_rows(100, seed=1)
    text = write_csv(tmp_path / "other.csv", rows, "utf-16")
    numbers = dict.fromkeys(["price", "age"], np.arange(100))
    pq.write_table(pa.table(rows | numbers), tmp_path / "other.parquet")
    for overrides in (
        [f"data.path={text}", "data.encoding=utf-16", "data.batch_size=7"],
        [f"data.path={tmp_path / 'other.parquet'}", "data.format=parquet"],
    ):
        manifest = manifest_of(shop_job(folder, *overrides))
        assert (manifest.recipe, manifest.training_files) == (
            trained.recipe,
            trained.training_files,
        )
    assert "NULL" in trained.recipe.sparse[0].missing


def test_the_recipe_outlives_the_files_that_decided_it(tmp_path):
    (tmp_path / "days").mkdir()
    for part, width in ("labels", 1), ("dense", 13), ("sparse", 26):
        np.save(tmp_path / f"days/day_{part}.npy", np.ones((20, width), np.int32))
    config = tmp_path / "job.yaml"
    config.write_text(
        f"{{device: cpu, output_dir: {tmp_path}/run, tables: {{C1: {{rows: 9}}}},"
        f" data: {{format: criteo, path: {tmp_path}/days}}, export: {{eval_rows: 0}},"
        " planner: {sample_batches: 0}, train: {tensorboard: false}}"
    )
    train(load_job(config))
    (tmp_path / "days").rename(tmp_path / "gone")
    recipe = manifest_of(load_job(config)).recipe
    assert (recipe.dense.transform, recipe.sparse[0].ids) == ("none", "modulo")


def test_the_data_section_is_rebuilt_from_a_checkpoints_settings(tmp_path):
    job = shop_job(tmp_path, "data.features={a.b: {missing: [0]}}", "data.synthetic.dense=2")
    assert saved_data(shaping_settings(job)) == job.data


def small_job(folder, data):
    (folder / "job.yaml").write_text(
        f"{{device: cpu, output_dir: {folder}/run, tables: {{C1: {{rows: 9}}, C2: {{rows: 9}}}},"
        f" data: {data}, export: {{eval_rows: 0, delta_every: 1}},"
        " planner: {sample_batches: 0}, train: {tensorboard: false}}"
    )
    return load_job(folder / "job.yaml")


def write_days(folder, kind):
    """Data in which C2 holds lists, and so does C1 of the multi-hot `npy` files."""
    folder.mkdir()
    if kind == "parquet":
        for day, lists in enumerate([[None] * 20, [[1, 2]] * 20]):
            table = pa.table({"label": [0, 1] * 10, "c1": [3] * 20, "c2": lists})
            pq.write_table(table, folder / f"{day}.parquet")
    else:
        for part, width in ("labels", 1), ("dense", 13):
            np.save(folder / f"day_{part}.npy", np.ones((20, width), np.int32))
        ids = {str(number): np.ones((20, number + 1), np.int32) for number in range(2)}
        np.savez(folder / "day_sparse_multi_hot.npz", **ids)
    return f"{{format: {kind}, path: {folder}}}"


def list_columns(manifest):
    return [feature.list_column for feature in manifest.recipe.sparse]


@pytest.mark.parametrize("kind", ["parquet", "npy", "synthetic"])
def test_exports_and_deltas_record_which_columns_held_lists(tmp_path, kind):
    data = "{synthetic: {rows: 40}, features: {C2: {ids_per_bag: 2}}}"
    job = small_job(tmp_path, data if kind == "synthetic" else write_days(tmp_path / "days", kind))
    train(job)
    shutil.rmtree(tmp_path / "days", ignore_errors=True)
    delta = Snapshot(max((tmp_path / "run/deltas").iterdir())).manifest
    assert list_columns(manifest_of(job)) == list_columns(delta) == [kind == "npy", True]


def test_the_files_tell_of_lists_if_a_checkpoint_does_not(tmp_path):
    job = small_job(tmp_path, write_days(tmp_path / "days", "parquet"))
    settings, saved = shaping_settings(job), SavedVersion.start()
    assert checked_training_data(job, tmp_path, settings, saved).list_features == ["C2"]
    (tmp_path / "days").rename(tmp_path / "moved")
    with pytest.warns(UserWarning, match="does not record which columns held lists"):
        assert checked_training_data(job, tmp_path, settings, saved).list_features is None
    moved = small_job(tmp_path, f"{{format: parquet, path: {tmp_path}/moved}}")
    assert checked_training_data(moved, tmp_path, settings, saved).list_features == ["C2"]
