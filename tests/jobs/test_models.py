import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from sharded_tbe.checkpoint import TableShard
from sharded_tbe.jobs.config.job import ModelConfig
from sharded_tbe.jobs.models import build_model
from sharded_tbe.jobs.training import seeding
from sharded_tbe.jobs.training.seeding import initialize
from sharded_tbe.models.builtin import DCN, DLRM
from tests.jobs.support import small_job


def test_dlrm_sees_every_pair_once():
    model = DLRM(3, [4, 4, 4], ModelConfig())
    dense, pooled = torch.randn(5, 3), torch.randn(5, 12)
    vectors = [model.bottom(dense), *pooled.split(4, 1)]
    products = [(vectors[i] * vectors[j]).sum(1) for i in range(4) for j in range(i)]
    expected = model.top(torch.cat([vectors[0], torch.stack(products, 1)], 1))
    torch.testing.assert_close(model(dense, pooled), expected)


def test_dcn_matches_torchrecs_cross_network():
    crossnet = pytest.importorskip("torchrec.modules.crossnet")
    model = DCN(3, [4, 2], ModelConfig(cross_layers=2, cross_rank=3))
    peer = crossnet.LowRankCrossNet(10, num_layers=2, low_rank=3)
    for i, (down, up) in enumerate(model.cross):
        peer.V_kernels[i], peer.W_kernels[i], peer.bias[i] = down.weight, up.weight, up.bias
    dense, pooled = torch.randn(5, 3), torch.randn(5, 6)
    expected = model.top(peer(torch.cat([model.bottom(dense), pooled], 1)))
    torch.testing.assert_close(model(dense, pooled), expected)


@pytest.mark.parametrize("kind", [DLRM, DCN])
@given(st.integers(0, 2), st.lists(st.integers(1, 5), min_size=1, max_size=4), st.integers(0, 3))
def test_any_shape_gives_every_parameter_a_gradient(kind, inputs, dims, rows):
    model = kind(inputs, dims, ModelConfig())
    pooled = torch.randn(rows, sum(dims), requires_grad=True)
    logits = model(torch.randn(rows, inputs), pooled)
    assert logits.shape == (rows,)
    logits.sum().backward()
    assert all(p.grad is not None for p in [pooled, *model.parameters()])


def test_a_model_depends_on_the_jobs_seed_alone(tmp_path):
    def weights(seed):
        torch.rand(1)
        return nn.utils.parameters_to_vector(build_model(small_job(tmp_path, seed)).parameters())

    assert torch.equal(weights("seed=1"), weights("seed=1"))
    assert not torch.equal(weights("seed=1"), weights("seed=2"))


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("no_such_module:Net", "No module named 'no_such_module'"),
        ("torch.nn:Nope", "no attribute 'Nope'"),
        ("torch.nn:ReLU", "positional arguments"),
        ("operator:is_", "not a torch.nn.Module"),
    ],
)
def test_a_bad_import_path_is_named(tmp_path, path, message):
    with pytest.raises(ValueError, match=f"model.type: .*{path}.*{message}"):
        build_model(small_job(tmp_path, f"model.type={path}"))


@given(st.lists(st.integers(0, 50), max_size=4), st.integers(0, 4))
def test_initial_weights_do_not_depend_on_sharding(tmp_path, monkeypatch, cuts, column):
    monkeypatch.setattr(seeding, "BLOCK_VALUES", 28)
    job = small_job(tmp_path)
    whole, pieces = torch.zeros(50, 4), torch.zeros(50, 4)
    initialize(job, [TableShard("tags", 50, 4, whole)])
    for top, bottom in itertools.pairwise([0, *sorted(cuts), 50]):
        for left, right in ((0, column), (column, 4)):
            initialize(job, [TableShard("tags", 50, 4, pieces[top:bottom, left:right], top, left)])
    assert torch.equal(pieces, whole)
    assert len(whole.unique()) == 200 and 0.09 < whole.abs().max() <= 0.1
