"""The dense model's part of a step: replayed, compiled or eager, and on several ranks."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from sharded_tbe.jobs.commands.train import train
from sharded_tbe.jobs.config.optimizers import DenseOptimizerConfig
from sharded_tbe.jobs.training import replay
from sharded_tbe.jobs.training.dense import DenseTrainer
from tests.jobs.commands.test_train import CLOSE, OURS, assert_matches_torch, on, torchrun
from tests.jobs.support import records, saved_weights, small_job, write_config
from tests.support import assert_close, assert_same


class Net(nn.Module):
    """It has dropout, a buffer, an unused parameter, sparse gradients and an in-place change."""

    calls = 0

    def __init__(self, dense_inputs, dims, waits=None):
        super().__init__()
        self.waits = waits
        self.unused = nn.Parameter(torch.ones(1))
        self.signs = nn.Embedding(2, 1, sparse=waits == "sparse")
        self.layers = nn.Sequential(
            nn.Dropout(0.2), nn.Linear(dense_inputs + sum(dims.values()), 1)
        )
        self.register_buffer("batches", torch.zeros(()))

    def forward(self, dense, pooled):
        Net.calls += 1
        if self.waits == "item":
            dense.sum().item()
        elif self.waits == "event":
            torch.cuda.current_stream().record_event().synchronize()
        if self.waits == "assigns":
            self.batches = self.batches.clone()
        self.batches += self.training
        inputs = torch.cat([dense, pooled.mul_(2)], 1)
        return self.layers(inputs) + self.signs((dense[:, 0] > 0).long())


NET = f"model.type={__name__}:Net"


def trained(folder, *overrides):
    job = small_job(folder, "train.eval_every=7", "data.batch_size=16", *overrides)
    train(job)
    return saved_weights(job), [line["logloss"] for line in records(job, "eval")]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings",
    [
        ("engine=local", NET),
        ("engine=local", NET, "train.accumulate=3", "optimizer.dense.name=adagrad"),
        ("engine=local", "model.type=dcn", "train.precision=bfloat16"),
        ("engine=torchrec", NET, "optimizer.dense={name: sgd, options: {momentum: 0.9}}"),
    ],
)
def test_replayed_steps_equal_eager_ones_and_resume_to_the_same_bits(tmp_path, capsys, settings):
    on(settings[0].removeprefix("engine="))
    common = *settings, "device=cuda", "optimizer.schedule.final_factor=0.5"
    Net.calls = 0
    eager = trained(tmp_path / "eager", *common, "train.graph=false")
    eager_calls, Net.calls = Net.calls, 0
    assert_same(trained(tmp_path / "whole", *common, "train.graph=true"), eager)
    assert Net.calls <= eager_calls / 4
    trained(tmp_path / "parts", *common, "train.graph=true", "train.max_steps=7")
    assert_same(trained(tmp_path / "parts", *common, "train.graph=true"), eager)
    assert "No CUDA graph" not in capsys.readouterr().out


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("settings", "line"),
    [
        (("train.graph=auto",), "dense model: set train.graph=true"),
        (("model.options={waits: item}",), "dense model: it could not be captured (called a sync"),
        (("model.options={waits: event}",), "dense model: it could not be captured ("),
        (("optimizer.dense.options={foreach: true}",), "dense optimizer: its options"),
    ],
)
def test_what_cannot_be_captured_runs_eagerly_and_says_why(tmp_path, capsys, settings, line):
    common = NET, "device=cuda", "train.epochs=1"
    result = trained(tmp_path / "a", *common, "train.graph=true", *settings)
    assert capsys.readouterr().out.count(f"No CUDA graph for the {line}") == 1
    assert_same(result, trained(tmp_path / "b", *common, *settings, "train.graph=false"))


def test_a_graph_that_is_asked_for_on_a_cpu_draws_a_line(tmp_path, capsys):
    train(small_job(tmp_path / "a", "train.max_steps=1"))
    assert "CUDA graph" not in capsys.readouterr().out
    train(small_job(tmp_path / "b", "train.max_steps=1", "train.graph=true"))
    assert "CUDA graphs need a GPU" in capsys.readouterr().out


def test_a_model_that_replaces_a_buffer_is_not_captured(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(DenseTrainer, "_choose_graphs", lambda self: True)
    weights, _ = trained(tmp_path, NET, "model.options={waits: assigns}", "train.max_steps=5")
    assert weights["dense.batches"] == 5
    output = capsys.readouterr().out
    for what in "dense model", "evaluation":
        assert f"{what}: it could not be captured (the model assigns to its buffer" in output


def test_the_number_of_graphs_is_bounded(monkeypatch):
    graphs, reasons = [], []

    def capture(work):
        graphs.append(SimpleNamespace(replay=lambda: "replayed"))
        return graphs[-1]

    monkeypatch.setattr(replay, "capture", capture)
    function = replay.Replayed(lambda _: "eager", reasons.append, lambda: None)
    for _ in range(replay.WARM_UP_CALLS + 1):
        results = [function(torch.zeros(size)) for size in range(replay.MAX_GRAPHS + 2)]
    assert results == ["replayed"] * replay.MAX_GRAPHS + ["eager"] * 2
    assert (len(graphs), len(reasons)) == (replay.MAX_GRAPHS, 1)


@pytest.mark.slow
def test_a_compiled_job_trains_as_plain_torch_does(tmp_path, device):
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters["stats"]
    before = counters["unique_graphs"]
    job = small_job(tmp_path, f"device={device}", "train.compile=true", "train.eval_every=3")
    train(job)
    assert_matches_torch(job)
    assert counters["unique_graphs"] == before + 1


def test_sparse_gradients_train_as_dense_ones_do(tmp_path):
    common = NET, "train.epochs=1", "optimizer.dense.name=adagrad"
    sparse = trained(tmp_path / "a", *common, "model.options={waits: sparse}")
    torch.testing.assert_close(sparse, trained(tmp_path / "b", *common), **CLOSE)


@pytest.mark.slow
def test_two_ranks_train_a_model_with_a_buffer_and_an_unused_parameter(tmp_path):
    on(OURS[1])
    settings = NET, "train.accumulate=2"
    done = torchrun(write_config(tmp_path), *settings)
    assert done.returncode == 0, done.stderr
    weights = saved_weights(small_job(tmp_path, *settings))
    assert (weights["dense.batches"], weights["dense.unused"]) == (20, 1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sgd", {"momentum": 0.9, "weight_decay": 0.1}),
        ("adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.2}),
        ("adam", {"amsgrad": True}),
        ("adamw", {"maximize": True}),
    ],
)
def test_a_fused_optimizer_equals_the_plain_one(name, options):
    def run(device):
        parameter = nn.Parameter(torch.linspace(-1, 1, 100, device=device))
        optimizer = DenseOptimizerConfig(name=name, lr=0.1, options=options).build([parameter])
        assert bool(optimizer.defaults["fused"]) == (device == "cuda")
        for step in range(5):
            parameter.grad = (parameter.detach() + step).cos()
            optimizer.step()
        return parameter

    assert_close(run("cuda"), run("cpu"))
