"""Jobs start under other launchers than torchrun, and with any names for their tables."""

import os
import socket
import subprocess
import sys

import pytest
import torch
import yaml

from sharded_tbe._util.launchers import find_launch, launched_ranks, launched_ranks_per_host
from sharded_tbe.jobs.commands.train import train
from sharded_tbe.jobs.loading import load_job
from tests.jobs.commands.test_train import CLOSE, assert_matches_torch, on
from tests.jobs.support import saved_weights, small_job, write_config


def srun(rank, ranks, nodes=1):
    return {
        "SLURM_PROCID": rank,
        "SLURM_LOCALID": rank % (ranks // nodes),
        "SLURM_STEP_NUM_TASKS": ranks,
        "SLURM_STEP_NUM_NODES": nodes,
        "SLURM_STEP_TASKS_PER_NODE": f"{ranks // nodes}(x{nodes})",
        "SLURM_STEP_NODELIST": "gpu[07-09,12],cpu3",
    }


def mpirun(rank, ranks, nodes=1):
    local = ranks // nodes
    values = {"RANK": rank, "SIZE": ranks, "LOCAL_RANK": rank % local, "LOCAL_SIZE": local}
    return {f"OMPI_COMM_WORLD_{name}": value for name, value in values.items()}


@pytest.mark.parametrize(("launcher", "first_host"), [(srun, "gpu07"), (mpirun, None)])
def test_a_launchers_variables_give_the_ranks_and_hosts(monkeypatch, launcher, first_host):
    for name, value in launcher(6, 8, nodes=2).items():
        monkeypatch.setenv(name, str(value))
    launch = find_launch()
    assert (launch.rank, launch.size, launch.local_rank) == (6, 8, 2)
    assert (launch.first_host, launched_ranks(), launched_ranks_per_host(8)) == (first_host, 8, 4)


def test_the_one_process_of_a_batch_script_is_on_its_own(monkeypatch):
    for name in "SLURM_PROCID", "SLURM_LOCALID":
        monkeypatch.setenv(name, "0")
    monkeypatch.setenv("SLURM_NTASKS", "8")
    assert (find_launch(), launched_ranks()) == (None, 1)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [srun, mpirun])
def test_two_ranks_train_as_plain_torch_does(tmp_path, launcher):
    pytest.importorskip("torchrec")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        _, port = probe.getsockname()
    command = [sys.executable, "-m", "sharded_tbe", "train", write_config(tmp_path)]
    variables = [launcher(rank, 2) | {"MASTER_PORT": port} for rank in range(2)]
    ranks = [
        subprocess.Popen(command, env=os.environ | {k: str(v) for k, v in each.items()})
        for each in variables
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    job = small_job(tmp_path)
    assert_matches_torch(job)
    assert '"ranks": 2' in (job.output_dir / "metrics.json").read_text()


@pytest.mark.parametrize("engine", ["torchrec", "fbgemm"])
def test_any_column_name_can_be_a_tables(tmp_path, engine):
    names = [
        "items",
        "type",
        "training",
        "weight",
        "user.id",
        "a b@0:4",
        "商品",
        "7",
        "embedding_bags",
    ]
    config = {
        "device": "cpu",
        "data": {"batch_size": 32, "synthetic": {"rows": 200, "dense": 1}},
        "tables": {name: {"rows": 50, "dim": 4} for name in names},
        "optimizer": {"tables": {"name": "rowwise_adagrad", "options": {"eps": 0.001}}},
    }
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(config))

    def job(folder, *overrides):
        return load_job(tmp_path / "job.yaml", [f"output_dir={tmp_path / folder}", *overrides])

    train(job("whole"))
    train(job("moved", on(engine), "train.max_steps=3"))
    assert train(job("moved"))["resumed_from"] == 3
    torch.testing.assert_close(saved_weights(job("moved")), saved_weights(job("whole")), **CLOSE)
