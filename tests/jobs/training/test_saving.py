"""A job never loses its last good checkpoint, nor anything that it did not write."""

import shutil
from types import SimpleNamespace

import pytest

from sharded_tbe.checkpoint import Reader
from sharded_tbe.jobs.commands.export import export_command
from sharded_tbe.jobs.commands.plan import plan_command
from sharded_tbe.jobs.commands.train import train
from sharded_tbe.jobs.training import saving
from sharded_tbe.jobs.training.retention import latest_checkpoint
from tests.jobs.support import small_job
from tests.jobs.training.test_resume import folders

SHORT = "train.max_steps=3", "checkpoint.every=1", "train.tensorboard=true"


@pytest.mark.parametrize(("room", "warns"), [(2.5, True), (3.5, False)])
def test_checkpoints_that_will_not_fit_are_reported_first(
    tmp_path, monkeypatch, capsys, room, warns
):
    sample = small_job(tmp_path / "sample", "train.max_steps=1", "tables.user.rows=50000")
    train(sample)
    size = sum(file.stat().st_size for file in latest_checkpoint(sample).iterdir())
    disk = SimpleNamespace(disk_usage=lambda _: SimpleNamespace(free=room * size))
    monkeypatch.setattr(saving, "shutil", disk)
    capsys.readouterr()
    train(small_job(tmp_path, *SHORT, "tables.user.rows=50000"))
    before_training, _, _ = capsys.readouterr().out.partition("step 1 train")
    assert ("checkpoints will not fit. It needs room for 3" in before_training) == warns


def test_a_save_that_outlasts_the_grace_period_is_reported_once(tmp_path, monkeypatch, capsys):
    train(small_job(tmp_path / "quick", *SHORT))
    assert "torchrun kills" not in capsys.readouterr().out
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "0")
    train(small_job(tmp_path, *SHORT))
    assert capsys.readouterr().out.count("torchrun kills a job 0 s after a signal") == 1


def test_rows_that_diverge_before_the_loss_does_are_not_saved(tmp_path):
    common = "embeddings.dtype=float16", "optimizer.tables={name: sgd}", "checkpoint.keep=1"
    train(small_job(tmp_path, *common, "train.max_steps=2"))
    wild = "optimizer.tables.lr=1e12", "checkpoint.resume=true", "checkpoint.every=1"
    job = small_job(tmp_path, *common, *wild)
    with pytest.raises(ValueError, match=r"weights of table .* not finite at step 3"):
        train(job)
    assert folders(job) == ["step-00000002"]
    assert Reader(latest_checkpoint(job)).rows("user").isfinite().all()


@pytest.mark.parametrize(
    "name",
    [
        "checkpoints/step-100/model.pt",
        "checkpoints/step-00000001/notes.txt",
        "checkpoints/notes.txt",
        "tensorboard/events.out.tfevents.1.host",
        "metrics.json",
        "metrics.jsonl",
        "plan.yaml",
        "export.json",
        "export/manifest.json",
    ],
)
def test_another_tools_file_is_kept(tmp_path, name):
    job = small_job(tmp_path, *SHORT, "checkpoint.resume=false", "checkpoint.keep=1")
    file = job.output_dir / name
    file.parent.mkdir(parents=True)
    file.write_text("another tool's")
    try:
        for command in train, plan_command, export_command:
            command(job)
    except FileExistsError as error:
        assert file.parent.name in str(error)
    assert file.read_text() == "another tool's"


def test_links_are_never_followed_to_delete_or_overwrite(tmp_path):
    other = small_job(tmp_path / "other", *SHORT)
    train(other)
    files = {file: file.read_bytes() for file in other.output_dir.rglob("*") if file.is_file()}
    job = small_job(tmp_path, "train.max_steps=6", "checkpoint.every=1", "checkpoint.keep=1")
    (job.output_dir / "checkpoints").mkdir(parents=True)
    for name in "checkpoints/step-00000003", "metrics.json", "metrics.jsonl", "tensorboard":
        (job.output_dir / name).symlink_to(other.output_dir / name)
    (job.output_dir / "checkpoints/.step-00000004.partial").symlink_to(other.output_dir)
    assert train(job)["resumed_from"] == 3
    assert train(small_job(tmp_path, *SHORT, "checkpoint.resume=false"))["resumed_from"] is None
    assert {file: file.read_bytes() for file in files} == files


def test_a_checkpoints_folder_that_is_a_link_to_another_disk_is_used(tmp_path):
    job = small_job(tmp_path, *SHORT)
    (tmp_path / "disk").mkdir()
    job.output_dir.mkdir()
    (job.output_dir / "checkpoints").symlink_to(tmp_path / "disk")
    train(job)
    shutil.rmtree(job.output_dir)
    assert sorted(path.name for path in (tmp_path / "disk").iterdir())[-1] == "step-00000003"
