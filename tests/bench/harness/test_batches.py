from dataclasses import replace
from itertools import islice

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sharded_tbe.bench.harness.batches import draw, output_gradient
from sharded_tbe.bench.harness.workloads import Feature, Workload, workload
from sharded_tbe.bench.tables.measure import traffic
from sharded_tbe.bench.tables.sides import Ours

CPU = torch.device("cpu")
ONE_TABLE = Workload(features=(Feature(10**7, 8, 10, large=True),), batch_size=2000)


def test_dcn_has_the_documented_ids_and_distinct_rows(device):
    dcn = workload("dcn")
    batch = next(draw(dcn, torch.device(device)))
    distinct = [len(ids.unique()) for ids in batch.split(dcn)]
    assert len(batch.indices) == 1_753_088
    assert sum(distinct) == pytest.approx(474_000, rel=0.01)
    large = sum(n for n, f in zip(distinct, dcn.features, strict=True) if f.large)
    assert large == pytest.approx(389_000, rel=0.01)


@given(
    st.builds(
        Workload,
        features=st.lists(
            st.builds(Feature, st.integers(1, 10**7), st.just(4), st.integers(1, 5), st.booleans()),
            min_size=1,
            max_size=5,
        ).map(tuple),
        batch_size=st.integers(1, 9),
        skew=st.sampled_from([0, 0.5, 1, 1.05, 10]),
        ragged=st.booleans(),
        variable_batch=st.booleans(),
        lifetime=st.none() | st.integers(1, 3),
        misses=st.none() | st.integers(0, 256),
    )
)
def test_batches_are_well_formed_and_seeded(chosen):
    for batch, again in islice(zip(draw(chosen, CPU), draw(chosen, CPU), strict=True), 4):
        assert torch.equal(batch.indices, again.indices)
        assert len(batch.offsets) == sum(chosen.batch_sizes) + 1
        assert batch.offsets[-1] == len(batch.indices)
        for feature, ids in zip(chosen.features, batch.split(chosen), strict=True):
            assert ((ids >= 0) & (ids < feature.rows)).all()


@pytest.mark.parametrize("skew", [0, 1, 1.2])
def test_row_frequencies_follow_the_skew(skew):
    chosen = Workload(features=(Feature(10, 4, 100),), batch_size=2000, skew=skew)
    counts = next(draw(chosen, CPU)).indices.bincount().sort(descending=True).values
    mass = (torch.arange(1, 11)[:, None] + torch.linspace(0, 1, 1000)).pow(-skew).mean(1)
    torch.testing.assert_close(counts / counts.sum(), mass / mass.sum(), atol=0.005, rtol=0)


def test_drift_replaces_the_hot_set_evenly_over_a_lifetime():
    def hottest(batch):
        rows, counts = batch.indices.unique(return_counts=True)
        return set(rows[counts.topk(50).indices].tolist())

    def kept(chosen):
        first, half, whole = map(hottest, islice(draw(chosen, CPU), 0, 21, 10))
        return len(first & half) / 50, len(first & whole) / 50

    assert min(kept(ONE_TABLE)) > 0.8
    assert kept(replace(ONE_TABLE, lifetime=20)) == (pytest.approx(0.5, abs=0.15), 0)


@pytest.mark.parametrize("misses", [0, 16, 256])
def test_forced_misses_are_the_share_of_rows_never_seen(misses):
    seen, shares = set(), []
    for batch in islice(draw(replace(ONE_TABLE, misses=misses, warmup=4), CPU), 6):
        rows = set(batch.indices.tolist())
        shares.append(len(rows - seen) / len(rows))
        seen |= rows
    assert shares == pytest.approx([1, 1, 1, *[misses / 256] * 3], abs=0.003)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("warmup", [2, 3, 4])
def test_no_row_misses_after_a_short_warm_up_of_a_cache_that_barely_holds_two_batches(warmup, seed):
    chosen = workload("dcn-miss-0").adjusted(max_rows=3000, batch_size=8, warmup=warmup)
    side, batches = Ours(chosen, CPU), list(islice(draw(chosen, CPU, seed), warmup + 2))
    gradient = output_gradient(chosen, batches[0])
    side.train(batches[:warmup], gradient)
    side.module.reset_cache_stats()
    side.train(batches[warmup:], gradient)
    assert side.module.cache_stats().unique_misses == 0


def test_forced_misses_use_up_the_large_tables_at_one_pace():
    large = [f for f in workload("dcn-miss-256").features if f.large]
    paces = [f.ids_per_bag / f.rows for f in large]
    assert max(paces) / min(paces) < 1.05


@pytest.mark.parametrize(("pooling", "output"), [("sum", 2 * 8 * 4), ("none", 6 * 8 * 4)])
def test_bytes_are_counted_for_the_pooling_mode(pooling, output):
    chosen = Workload(features=(Feature(1, 8, 3),), batch_size=2, pooling=pooling, dtype="fp16")
    batch = next(draw(chosen, CPU))
    assert output_gradient(chosen, batch).nbytes == output
    inputs, row, state = (6 + 3) * 4, 8 * 2, 4
    assert traffic(chosen, batch, [batch.indices.unique()]) == (
        inputs + 6 * row + output,
        inputs + output + 2 * (row + state),
    )
