import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sharded_tbe.jobs.data import DataConfig, Dataset
from sharded_tbe.jobs.data.synthetic import zipf


def generate(tables, rows, **settings):
    config = DataConfig(synthetic={"rows": rows}, eval_fraction=0, batch_size=rows, **settings)
    (batch,) = Dataset(config, tables).batches("train")
    return batch


@given(st.integers(1, 2**40), st.sampled_from([0, 0.5, 1, 1.05, 10]))
def test_ids_are_in_range(rows, skew):
    ids = zipf(np.array([0, 0.3, 1 - 2**-53]), rows, skew)
    assert ids.min() >= 0
    assert ids.max() < rows


@given(st.integers(1, 500))
def test_every_row_can_be_drawn(rows):
    assert sorted(zipf((np.arange(rows) + 0.5) / rows, rows, 0)) == list(range(rows))


@pytest.mark.parametrize("skew", [0.8, 1, 1.2])
def test_counts_fall_with_rank_as_the_skew_says(skew):
    batch = generate({"id": 10_000}, 10_000, features={"id": {"skew": skew, "ids_per_bag": 50}})
    assert batch.lengths.tolist() == [50] * 10_000
    counts = np.sort(np.bincount(batch.indices))[::-1][:100]
    slope = np.polyfit(np.log(np.arange(100) + 1.5), np.log(counts), 1)[0]
    assert slope == pytest.approx(-skew, abs=0.03)


def test_ids_and_dense_values_predict_the_clicks_of_later_rows():
    batch = generate({"user": 100, "item": 100}, 20_000)
    labels, users = batch.labels.numpy(), batch.indices[:20_000].numpy()
    seen, later = slice(0, 10_000), slice(10_000, None)
    rates = np.bincount(users[seen], labels[seen], 100) / (np.bincount(users[seen], None, 100) + 1)
    assert np.corrcoef(rates[users[later]], labels[later])[0, 1] > 0.3
    assert np.corrcoef(batch.dense[:, 0], labels)[0, 1] > 0.1


def test_the_seed_decides_the_data():
    ids = [generate({"id": 1000}, 50, seed=seed).indices.tolist() for seed in (0, 0, 1)]
    assert ids[0] == ids[1] != ids[2]
