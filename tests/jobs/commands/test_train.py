import json
import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from sharded_tbe import TableBatchedEmbedding
from sharded_tbe.jobs.commands.train import train
from sharded_tbe.jobs.loading import load_job
from tests.jobs.support import records, saved_weights, small_job, train_in_torch, write_config

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
OURS = ["local", "torchrec"]


def on(engine):
    if engine != "local":
        pytest.importorskip("torchrec")
    return f"engine={engine}"


def torchrun(config, *overrides):
    launch = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launch, "--nproc-per-node=2", "-m", "sharded_tbe", "train", config, *overrides]
    return subprocess.run(
        [sys.executable, "-m", *map(str, command)], capture_output=True, text=True, timeout=600
    )


def assert_matches_torch(job):
    weights, logits, labels = train_in_torch(job)
    torch.testing.assert_close(saved_weights(job), weights, **CLOSE)
    results = json.loads((job.output_dir / "metrics.json").read_text())
    loss = F.binary_cross_entropy_with_logits(logits, labels).item()
    auc = (logits[labels == 1, None] > logits[labels == 0]).float().mean().item()
    assert (results["step"], results["rows"]) == (20, 65)
    assert results["logloss"] == pytest.approx(loss, abs=1e-4)
    assert results["auc"] == pytest.approx(auc, abs=2e-3)


@pytest.mark.parametrize("engine", [*OURS, "fbgemm"])
def test_every_engine_trains_as_plain_torch_does(tmp_path, engine, device):
    job = small_job(tmp_path, on(engine), f"device={device}", "train.eval_every=3")
    train(job)
    assert_matches_torch(job)


@pytest.mark.slow
def test_a_job_moves_to_two_ranks_and_still_trains_as_plain_torch_does(tmp_path):
    pytest.importorskip("torchrec")
    train(small_job(tmp_path, "train.max_steps=3"))
    # TorchRec returns features rank by rank, so `tags` comes before `user`.
    pins = (
        "planner.tables.item.sharding=row_wise",
        "planner.tables.user={sharding: table_wise, ranks: [1]}",
        "planner.tables.tags={sharding: table_wise, ranks: [0]}",
    )
    done = torchrun(write_config(tmp_path), *pins, "train.eval_every=7")
    assert done.returncode == 0, done.stderr
    job = small_job(tmp_path)
    results = json.loads((job.output_dir / "metrics.json").read_text())
    assert (results["engine"], results["ranks"], results["resumed_from"]) == ("torchrec", 2, 3)
    assert_matches_torch(job)


@pytest.mark.slow
def test_an_interleaved_job_on_processes_resumes_on_two_ranks(tmp_path):
    pytest.importorskip("torchrec")
    reading = "data.interleave=4", "data.processes=1"
    train(small_job(tmp_path, *reading, "train.max_steps=3"))
    done = torchrun(write_config(tmp_path), *reading)
    assert done.returncode == 0, done.stderr
    assert_matches_torch(small_job(tmp_path, *reading))


@pytest.mark.parametrize("engine", OURS)
def test_a_frozen_table(tmp_path, engine):
    job = small_job(tmp_path, on(engine), "tables.user.frozen=true")
    train(job)
    assert_matches_torch(job)


@pytest.mark.parametrize("engine", OURS)
def test_accumulation_equals_a_large_batch(tmp_path, engine, device):
    # 577 rows make 37 batches of 16, so the last window is partial.
    common = on(engine), f"device={device}", "train.epochs=1"
    small = small_job(tmp_path / "a", *common, "data.batch_size=16", "train.accumulate=4")
    large = small_job(tmp_path / "b", *common)
    assert train(small)["step"] == train(large)["step"] == 10
    torch.testing.assert_close(saved_weights(small), saved_weights(large), **CLOSE)


@pytest.mark.parametrize("engine", OURS)
def test_the_next_batch_is_prefetched_by_default_and_used(tmp_path, engine, monkeypatch):
    calls = []
    for name in ("prefetch", "forward"):
        real = getattr(TableBatchedEmbedding, name)

        def spy(self, indices, *args, name=name, real=real, **kw):
            if any(table.name.startswith("item") for table in self.tables):
                calls.append((name, indices))
            return real(self, indices, *args, **kw)

        monkeypatch.setattr(TableBatchedEmbedding, name, spy)
    train(small_job(tmp_path, on(engine), "data.eval_fraction=0", "train.epochs=1"))
    assert [name for name, _ in calls] == ["prefetch", *["prefetch", "forward"] * 10, "forward"]
    memory = [[ids.data_ptr() for name, ids in calls if name == n] for n in ("prefetch", "forward")]
    assert memory[0] == memory[1]


def test_prefetch_and_placement_change_no_bit(tmp_path, device):
    hbm = "tables.item.placement=hbm", "tables.item.cache_fraction=null"
    variants = [["train.prefetch=3"], ["train.prefetch=0"], [*hbm, "tables.user.placement=hbm"]]
    jobs = [small_job(tmp_path / str(i), f"device={device}", *v) for i, v in enumerate(variants)]
    for job in jobs:
        train(job)
        torch.testing.assert_close(saved_weights(job), saved_weights(jobs[0]), atol=0, rtol=0)


def test_autocast_is_near_float32_but_not_equal(tmp_path, device):
    losses = [
        train(small_job(tmp_path / name, f"device={device}", f"train.precision={name}"))["logloss"]
        for name in ("float32", "bfloat16")
    ]
    assert 0 < abs(losses[0] - losses[1]) < 0.02


def test_reports(tmp_path, capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    reports = "train.log_every=5", "train.eval_every=10", "train.tensorboard=true"
    train(small_job(tmp_path, *reports, "train.max_steps=5"))
    # Reports that no checkpoint covers, as a killed job leaves them.
    train(small_job(tmp_path, *reports, "train.max_steps=13", "checkpoint.at_end=false"))
    job = small_job(tmp_path, *reports)
    results = train(job)
    training, evaluations = records(job, "train"), records(job, "eval")
    assert [line["step"] for line in training] == [5, 10, 15, 20]
    assert [line["step"] for line in evaluations] == [5, 10, 20]
    assert evaluations[-1]["auc"] == results["auc"]
    # item, history and user look up 5 ids a row outside HBM; a batch ahead may count early.
    assert sum(line["cache_requested_ids"] for line in training) == pytest.approx(
        2 * 577 * 5, abs=2 * 64 * 5
    )
    assert all(0 < line["cache_hit_rate"] < 1 < line["rows_per_second"] for line in training)
    assert all(0 < line["data_wait"] < 1 for line in training)
    board = EventAccumulator(str(job.output_dir / "tensorboard")).Reload()
    for key, lines in (("train/loss", training), ("eval/auc", evaluations)):
        expected = [(line["step"], pytest.approx(line[key.split("/")[1]])) for line in lines]
        assert [(event.step, event.value) for event in board.Scalars(key)] == expected
    assert re.search(r"step 20 train: loss .* rows/s, cache hits", capsys.readouterr().out)


USERS_MODEL = """
import torch

class Net(torch.nn.Linear):
    def __init__(self, dense_inputs, dims, outputs):
        assert dims == {"item": 8, "history": 8, "user": 8, "tags": 4}
        super().__init__(dense_inputs + sum(dims.values()), outputs)

    def forward(self, dense, pooled):
        inputs = torch.cat([dense, pooled], 1)
        return super().forward(torch.nn.functional.dropout(inputs, 0.2, self.training))
"""


def test_a_users_model_with_dropout_trains_and_resumes(tmp_path, monkeypatch):
    (tmp_path / "users_model.py").write_text(USERS_MODEL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    model = "model.type=users_model:Net", "model.options.outputs=1"
    whole, parts = small_job(tmp_path / "a", *model), small_job(tmp_path / "b", *model)
    train(small_job(tmp_path / "b", *model, "train.max_steps=4"))
    assert train(parts)["logloss"] == train(whole)["logloss"] < 0.69
    with pytest.raises(ValueError, match=r"one logit for each .* 16 rows, not shape \[16, 2\]"):
        train(small_job(tmp_path / "c", model[0], "model.options.outputs=2"))


@pytest.mark.parametrize(
    "override",
    [
        "train.accumulate=2",
        "tables.tags.dim=6",
        "tables.tags.frozen=true",
        "embeddings.dtype=bfloat16",
        "optimizer.tables.name=adam",
    ],
)
def test_fbgemm_names_what_it_cannot_do(tmp_path, override):
    with pytest.raises(ValueError, match=f"{override.split('=')[0]}: engine fbgemm"):
        train(small_job(tmp_path, on("fbgemm"), override))


@pytest.mark.slow
def test_criteo_sample(tmp_path, shared_data):
    path = f"data.path={shared_data / 'criteo_kaggle_sample.tsv.gz'}"
    common = path, "device=cpu", f"output_dir={tmp_path}", "checkpoint.at_end=false"
    ours = train(load_job("configs/criteo.yaml", common))
    assert ours["rows"] == 6707 and ours["auc"] >= 0.76
    theirs = train(load_job("configs/criteo.yaml", [*common, on("fbgemm")]))
    assert theirs["resumed_from"] is None and abs(ours["auc"] - theirs["auc"]) <= 0.002


@pytest.mark.parametrize(
    ("config", "file", "least"),
    [
        ("avazu", "avazu_sample.csv.gz", 0.66),
        ("movielens", "movielens/ratings_with_lists.parquet", 0.7),
    ],
)
@pytest.mark.slow
def test_other_samples(tmp_path, shared_data, config, file, least):
    overrides = f"data.path={shared_data / file}", f"output_dir={tmp_path}", "device=cpu"
    assert train(load_job(f"configs/{config}.yaml", overrides))["auc"] > least
