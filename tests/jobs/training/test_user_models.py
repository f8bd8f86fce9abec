"""Users' models with unusual parameters, buffers and modes."""

import pytest
import torch
from torch import nn

from sharded_tbe.errors import InvalidValueError
from sharded_tbe.jobs.commands.train import train
from sharded_tbe.jobs.models import build_model
from tests.jobs.commands.test_train import CLOSE, OURS, assert_matches_torch, on, torchrun
from tests.jobs.support import saved_weights, small_job, write_config


class Plain(nn.Module):
    def __init__(self, dense_inputs, dims):
        super().__init__()
        self.hidden = nn.Linear(dense_inputs + sum(dims.values()), 4)
        self.norm = nn.Identity()
        self.out = nn.Linear(4, 1)

    def forward(self, dense, pooled):
        return self.out(self.norm(self.hidden(torch.cat([dense, pooled], 1))).tanh())[:, 0]


class Branching(Plain):
    """Which of its parameters and inputs get a gradient depends on a rank's rows."""

    def __init__(self, dense_inputs, dims):
        super().__init__(dense_inputs, dims)
        self.unused = nn.Parameter(torch.ones(1))
        self.for_rare_rows = nn.Parameter(torch.ones(1))

    def forward(self, dense, pooled):
        logits = super().forward(dense, pooled if len(pooled) else pooled.detach())
        is_rare = (dense[:, 0] * 1000).long() % 60 == 7
        return logits + is_rare * self.for_rare_rows if is_rare.any() else logits


class Remembering(Plain):
    """It checks that an unsaved buffer, which every rank writes, comes back as rank 0 left it."""

    def __init__(self, dense_inputs, dims):
        super().__init__(dense_inputs, dims)
        self.register_buffer("writer", torch.zeros(()), persistent=False)

    def forward(self, dense, pooled):
        if torch.distributed.is_initialized():
            assert self.writer == 0, "the buffer is not rank 0's"
            if self.training:
                self.writer.fill_(torch.distributed.get_rank())
        return super().forward(dense, pooled)


class BranchingAndRemembering(Remembering, Branching):
    pass


class Lazy(Plain):
    def __init__(self, dense_inputs, dims, spare=False):
        super().__init__(dense_inputs, dims)
        self.hidden = nn.LazyLinear(4)
        self.spare = nn.LazyLinear(1) if spare else None


class FixedNorm(Plain):
    def __init__(self, dense_inputs, dims):
        super().__init__(dense_inputs, dims)
        self.norm = nn.BatchNorm1d(4).eval()


class Masked(Plain):
    def __init__(self, dense_inputs, dims, spoils=False):
        super().__init__(dense_inputs, dims)
        self.spoils = spoils
        self.mask = nn.Parameter(torch.tensor([0, -torch.inf]), requires_grad=False)
        self.register_buffer("edges", torch.tensor([0, torch.nan]))
        self.register_buffer("graph", torch.eye(2).to_sparse(), persistent=False)
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, dense, pooled):
        if self.spoils:
            self.mean.fill_(torch.nan)
        return super().forward(dense, pooled)


class Mixing(Plain):
    def __init__(self, dense_inputs, dims):
        super().__init__(dense_inputs, dims)
        self.register_buffer("graph", torch.eye(sum(dims.values())).to_sparse(), persistent=False)

    def forward(self, dense, pooled):
        return super().forward(dense, torch.sparse.mm(self.graph, pooled.T).T)


def model(kind):
    return f"model={{type: '{__name__}:{kind.__name__}'}}"


@pytest.mark.slow
@pytest.mark.parametrize("accumulate", [1, 2])
def test_two_ranks_share_buffers_and_train_as_one_whatever_each_uses(tmp_path, accumulate):
    on(OURS[1])
    settings = (
        model(BranchingAndRemembering),
        f"train.accumulate={accumulate}",
        "optimizer.dense.name=adamw",
        "optimizer.dense.options.weight_decay=0.5",
    )
    done = torchrun(write_config(tmp_path / "two"), *settings)
    assert done.returncode == 0, done.stderr
    train(one := small_job(tmp_path / "one", *settings))
    weights = saved_weights(small_job(tmp_path / "two", *settings))
    torch.testing.assert_close(weights, saved_weights(one), **CLOSE)
    assert weights["dense.unused"] == 1 != weights["dense.for_rare_rows"]


def test_a_lazy_model_trains_and_resumes_as_plain_torch_does(tmp_path):
    train(small_job(tmp_path, model(Lazy), "train.max_steps=3"))
    train(job := small_job(tmp_path, model(Lazy)))
    assert_matches_torch(job)


def test_a_model_that_multiplies_by_a_sparse_buffer_is_planned_and_trained(tmp_path):
    train(job := small_job(tmp_path, model(Mixing)))
    assert_matches_torch(job)


def test_a_lazy_module_that_never_runs_is_named(tmp_path):
    with pytest.raises(InvalidValueError, match=r"spare\.weight of .*Lazy has no shape"):
        build_model(small_job(tmp_path, model(Lazy), "model.options={spare: true}"))


def test_an_evaluation_leaves_each_module_in_its_mode(tmp_path):
    train(job := small_job(tmp_path, model(FixedNorm), "train.eval_every=2"))
    assert_matches_torch(job)
    assert saved_weights(job)["dense.norm.num_batches_tracked"] == 0


def test_only_what_was_finite_at_the_start_can_diverge(tmp_path):
    settings = model(Masked), "planner.dense=1MiB"
    train(small_job(tmp_path / "a", *settings, "train.max_steps=3"))
    train(job := small_job(tmp_path / "a", *settings))
    assert saved_weights(job)["dense.mask"].tolist() == [0, -torch.inf]
    with pytest.raises(InvalidValueError, match="the dense model's mean is not finite"):
        train(small_job(tmp_path / "b", *settings, "model.options={spoils: true}"))
