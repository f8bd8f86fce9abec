"""A folder of deltas keeps those of every job that has trained in it."""

import json
import shutil

import pytest
import torch

from sharded_tbe.jobs.commands.train import train
from sharded_tbe.serving import Lookup, Predictor, export_delta, export_tables
from tests.serving.jobs import shop_job, trained_export

OF_A_SHORT_RUN = "export.delta_every=2", "checkpoint.resume=false", "train.max_steps=2"


def new_model(folder, name, deltas):
    """An export, and then its deltas."""
    paths = [export_tables(folder / name, {"user": torch.zeros(3, 4)})]
    for step in range(deltas):
        paths.append(export_delta(folder / "deltas", {}, {}, after=paths[-1], step=step + 1))
    return paths


@pytest.mark.parametrize("kind", [Lookup, Predictor])
def test_a_job_that_starts_afresh_is_heard_of(tmp_path, kind):
    job = shop_job(tmp_path, "export.delta_every=2", "checkpoint.resume=false")
    deltas = job.output_dir / "deltas"
    old = kind(trained_export(job), "cpu")
    assert old.apply_deltas(deltas) == 0
    new = kind(trained_export(shop_job(tmp_path, *OF_A_SHORT_RUN)), "cpu")
    with pytest.raises(ValueError, match="training has started afresh"):
        old.apply_deltas(deltas)
    train(shop_job(tmp_path, "export.delta_every=2", "train.max_steps=4"))
    assert (new.apply_deltas(deltas), new.step, old.step) == (1, 4, 9)


def test_the_order_of_models_survives_copying(tmp_path):
    old, new = new_model(tmp_path, "old", 3), new_model(tmp_path, "new", 1)
    for delta in [*new[1:], *old[1:]]:
        shutil.copytree(delta, tmp_path / "copy" / delta.name, copy_function=shutil.copy)
    with pytest.raises(ValueError, match=f"{new[1].name} is for another model, and newer"):
        Lookup(old[0], "cpu").apply_deltas(tmp_path / "copy")
    assert Lookup(new[0], "cpu").apply_deltas(tmp_path / "copy") == 1


def test_a_delta_of_format_1_is_older_than_any_of_format_2(tmp_path):
    new, old = new_model(tmp_path, "new", 1), new_model(tmp_path, "old", 1)
    file = old[1] / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 1, "written_at": None}))
    with pytest.raises(ValueError, match="afresh"):
        Lookup(old[0], "cpu").apply_deltas(tmp_path / "deltas")
    assert Lookup(new[0], "cpu").apply_deltas(tmp_path / "deltas") == 1


def test_a_damaged_delta_is_not_taken_for_a_restart(tmp_path):
    old, new = new_model(tmp_path, "old", 1), new_model(tmp_path, "new", 2)
    lookup = Lookup(new[0], "cpu")
    for delta in old[1], new[2]:
        (delta / "manifest.json").write_text("{")
    with pytest.raises(ValueError, match=f"{new[2].name}/manifest.json is damaged"):
        lookup.apply_deltas(tmp_path / "deltas")
    assert lookup.step == 1
