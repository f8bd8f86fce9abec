"""The planner's predictions against the module itself."""

import itertools
from collections import deque

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from planners import Constraint, Hardware, Profile, TableSpec, Training, make_plan
from sharded_tbe import Cache, Table, TableBatchedEmbedding, optim

pytestmark = pytest.mark.slow
ROOMY = Hardware(hbm=2**50, host=2**50)
OPTIMIZERS = [optim.SGD, optim.Adagrad, optim.RowwiseAdagrad, optim.Adam, optim.PartialRowwiseAdam]


def module_of(plan, optimizer, **options):
    tables = [
        Table(n, t.table.rows, t.table.dim, t.placement, t.cache_fraction, frozen=t.table.frozen)
        for n, t in plan.tables.items()
    ]
    return TableBatchedEmbedding(tables, optimizer, **options)


@given(
    st.lists(
        st.tuples(
            st.integers(1, 10**8),
            st.integers(1, 300),
            st.sampled_from(["hbm", "uvm", 1e-4, 0.07, 1.0]),
            st.booleans(),
        ),
        min_size=1,
        max_size=5,
    ),
    st.sampled_from(OPTIMIZERS),
    st.sampled_from([torch.float32, torch.float16]),
)
def test_predicted_memory_is_the_modules(shapes, optimizer, dtype):
    states = list(optimizer.state.values())
    common = {
        "weight_bytes": dtype.itemsize,
        "row_states": states.count("row"),
        "element_states": states.count("element"),
    }
    tables, pins = [], {}
    for i, (rows, dim, place, frozen) in enumerate(shapes):
        tables.append(TableSpec(name=f"t{i}", rows=rows, dim=dim, frozen=frozen, **common))
        key = "placement" if isinstance(place, str) else "cache_fraction"
        pins[f"t{i}"] = Constraint(**{key: place})
    plan = make_plan(tables, ROOMY, Training(batch_size=8), constraints=pins)
    memory = module_of(plan, optimizer(), device="meta", weights_dtype=dtype).memory()
    [rank] = plan.ranks
    assert rank.cache_slots == memory.cache_slots
    # A step ranks each slot, and the planner rounds each table up to whole pages.
    assert 0 <= rank.cache_bytes - memory.cache_bytes - memory.cache_slots <= 4 * len(tables)
    # The module may pad a table to an aligned address.
    held = rank.hbm_bytes - rank.batch_bytes - rank.cache_slots
    assert held == pytest.approx(memory.device_bytes, abs=256 * len(tables))
    assert rank.host_bytes == pytest.approx(memory.host_bytes, abs=256 * len(tables))


def test_a_module_past_two_billion_rows_has_wider_slots():
    tables = [TableSpec(name="huge", rows=3 * 10**9, dim=4)]
    pins = {"huge": Constraint(cache_fraction=0.01)}
    plan = make_plan(tables, ROOMY, Training(batch_size=8), constraints=pins)
    memory = module_of(plan, optim.SGD(), device="meta").memory()
    assert plan.ranks[0].cache_bytes == memory.cache_bytes + memory.cache_slots


def misses_of(rows, batch_size, sample, warmup, later, fraction, **training):
    """Misses a batch over `later`: as planned from `sample`, and as the cache counts them."""
    training = Training(batch_size=batch_size, **training)
    profile = Profile.from_batches(rows, ((batch_size, batch) for batch in sample))
    plan = make_plan(
        [TableSpec(name=name, rows=count, dim=16) for name, count in rows.items()],
        ROOMY,
        training,
        profile=profile,
        constraints=dict.fromkeys(rows, Constraint(cache_fraction=fraction)),
    )
    module = module_of(plan, optim.SGD(), device="cpu", cache=Cache(policy=training.cache_policy))

    def tensors(batch):
        lengths = np.repeat([len(ids) // batch_size for ids in batch.values()], batch_size)
        offsets = torch.from_numpy(np.concatenate([[0], lengths.cumsum()]))
        return torch.from_numpy(np.concatenate(list(batch.values()))), offsets

    def train(batches):
        waiting = deque()
        for batch in map(tensors, batches):
            module.prefetch(*batch)
            waiting.append(batch)
            if len(waiting) > training.prefetch:
                module(*waiting.popleft()).sum().backward()
        for batch in waiting:
            module(*batch).sum().backward()

    train(warmup)
    module.reset_cache_stats()
    train(later)
    return plan.ranks[0].misses, module.cache_stats().unique_misses / len(later)


def zipf_batches(rows, ids, skew, count):
    random = np.random.default_rng(0)
    laws = {name: np.cumsum(np.arange(1.0, size + 1) ** -skew) for name, size in rows.items()}
    return [
        {
            name: np.searchsorted(law, random.random(ids[name]) * law[-1]) * 7919 % len(law)
            for name, law in laws.items()
        }
        for _ in range(count)
    ]


@pytest.mark.parametrize(
    ("skew", "fraction", "policy"),
    [
        (1.05, 0.015, "lfu"),
        (1.05, 0.15, "lfu"),
        (1.2, 0.03, "lfu"),
        (0, 0.2, "lfu"),
        (1.2, 0.05, "lru"),
    ],
)
def test_predicted_misses_on_later_batches(skew, fraction, policy):
    rows, ids = {"a": 200_000, "b": 100_000}, {"a": 512 * 12, "b": 512 * 4}
    batches = zipf_batches(rows, ids, skew, 300 if skew and fraction > 0.1 else 80)
    # The sample touches only a small part of the rows that the larger caches hold.
    predicted, counted = misses_of(
        rows, 512, batches[:8], batches[8:-30], batches[-30:], fraction, cache_policy=policy
    )
    assert predicted == pytest.approx(counted, rel=0.1)


@pytest.mark.parametrize(("skew", "fraction", "policy"), [(0, 0.2, "lfu"), (1.05, 0.05, "lru")])
def test_predicted_misses_count_the_rows_that_queued_batches_keep(skew, fraction, policy):
    rows, ids = {"a": 200_000, "b": 100_000}, {"a": 384 * 12, "b": 384 * 4}
    batches = zipf_batches(rows, ids, skew, 160)
    sample, warmup, later = batches[:32], batches[32:70], batches[70:]
    predicted, counted = misses_of(
        rows, 384, sample, warmup, later, fraction, cache_policy=policy, prefetch=11
    )
    assert predicted == pytest.approx(counted, rel=0.05)


def criteo_batches(shared_data, batch_size):
    from sharded_tbe.jobs.data import DataConfig, Dataset

    path = shared_data / "criteo_kaggle_sample.tsv.gz"
    rows = {f"C{i}": 100_000 for i in range(1, 27)}
    batches = Dataset(DataConfig(format="criteo", path=str(path)), rows).batches(
        "train", batch_size
    )
    whole = itertools.takewhile(lambda batch: batch.rows == batch_size, batches)
    return rows, [dict(zip(rows, b.indices.view(26, -1).numpy(), strict=True)) for b in whole]


@pytest.mark.parametrize("fraction", [0.02, 0.2])
def test_predicted_misses_on_criteo(shared_data, fraction):
    rows, batches = criteo_batches(shared_data, 1024)
    seen = 1024 * (len(batches) - 8)  # the file is too short to warm the larger caches fully
    predicted, counted = misses_of(
        rows, 1024, batches[:8], batches[:-16], batches[-16:], fraction, examples=seen
    )
    assert predicted == pytest.approx(counted, rel=0.1)
