"""What only a GPU can show: no host synchronization, no recompilation, and huge tables."""

import gc

import pytest
import torch

from sharded_tbe import Cache, Table, TableBatchedEmbedding, optim
from sharded_tbe.kernels.launch import Launcher
from tests.support import (
    assert_close,
    assert_same,
    batch_of,
    make_module,
    random_batch,
    snapshot,
    train,
)

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("placement", ["hbm", "mixed"])
@pytest.mark.parametrize(
    "inputs",
    [{}, {"weighted": True}, {"sizes": [[3, 1], [0, 4], [2, 0]]}],
    ids=["plain", "weighted", "vbe"],
)
@pytest.mark.parametrize("dynamic", [None, {"admit_after": 2, "expire_after": 3}])
def test_a_step_never_waits_for_the_device(placement, inputs, dynamic):
    """Six steps, with their reports, are queued while the device is still asleep."""
    tbe = make_module("cuda", placement, stats_interval=2, dynamic=dynamic)
    batches = [random_batch(seed, "cuda", **inputs) for seed in range(6)]

    def steps():
        for i, batch in enumerate(batches):
            if i in (1, 2, 3):
                batches[i + 1].prefetch(tbe)
            tbe.set_learning_rate(0.1 / (i + 1))
            batch.forward(tbe).sum().backward()

    steps()
    steps()
    torch.cuda.synchronize()
    awake = torch.cuda.Event()
    torch.cuda._sleep(2_000_000_000)
    awake.record()
    torch.cuda.set_sync_debug_mode("error")
    try:
        steps()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not awake.query()


def compiled_variants():
    launchers = [each for each in gc.get_objects() if type(each) is Launcher]
    return sorted((each.name, sum(map(len, each.variants.values()))) for each in launchers)


@pytest.mark.parametrize("placement", ["hbm", "mixed"])
def test_new_batch_shapes_and_learning_rates_compile_nothing(placement):
    tbe = make_module("cuda", placement)
    train(tbe, [random_batch(seed, "cuda", size=7) for seed in range(3)], ahead=1)
    before = compiled_variants()
    for size in (1, 2, 16, 17, 64, 1000, 4096):
        tbe.set_learning_rate(1 if size == 2 else 0.1 / size)
        train(tbe, [random_batch(seed, "cuda", size=size) for seed in range(3)], ahead=1)
    for ids in (1, 16, 32, 5000):
        batch_of([[3] * ids, [], []], "cuda").train(tbe)
    assert any(count for _, count in before)
    assert compiled_variants() == before


@pytest.mark.parametrize("placement", ["hbm", "mixed"])
@pytest.mark.parametrize("ahead", [0, 1])
def test_batches_of_half_a_million_ids(placement, ahead):
    """At this size every kernel has many programs."""
    rows = (3_000_000, 100_000, 7)
    tbe = make_module("cuda", placement, rows=rows, cache=Cache(rows=200_000))
    twin = make_module("cpu", placement, rows=rows, cache=Cache(rows=200_000))
    twin.load_state_dict(tbe.state_dict())
    batches = [random_batch(seed, rows=rows, size=16384, longest=20) for seed in range(4)]
    actual = train(tbe, [batch.to("cuda") for batch in batches], ahead), snapshot(tbe)
    assert_close(actual, (train(twin, batches, ahead), snapshot(twin)))
    assert tbe.cache_stats() == twin.cache_stats()


@pytest.mark.parametrize("policy", ["lfu", "lru"])
@pytest.mark.parametrize("slots", [1500, 12_000])
def test_recurring_batch_sizes_replay_graphs_with_the_same_results(policy, slots):
    """A growing size, a steady one and one too small for a graph take turns."""
    options = {"rows": (60_000, 9000, 7), "cache": Cache(rows=slots, policy=policy)}
    tbe, twin = make_module("cuda", "cached", **options), make_module("cpu", "cached", **options)
    hbm = make_module("cuda", "hbm", rows=options["rows"])
    batches = [
        random_batch(seed, rows=options["rows"], size=(900 + seed // 30 * 150, 400, 5)[seed % 3])
        for seed in range(60)
    ]
    on_gpu = [batch.to("cuda") for batch in batches]
    assert_same((train(tbe, on_gpu, ahead=1), snapshot(tbe)), (train(hbm, on_gpu), snapshot(hbm)))
    train(twin, batches, ahead=1)
    assert tbe.cache_stats() == twin.cache_stats()
    batches = tbe._runtime.batches
    assert batches.cache.lists.replay.graph and len(batches.preparer.sizes.graphed) >= 2


@pytest.mark.parametrize(
    "placement, ahead, pooling", [("hbm", 0, "sum"), ("hbm", 2, "mean"), ("cached", 7, "sum")]
)
def test_graphs_of_the_key_map_change_no_bit(placement, ahead, pooling, monkeypatch):
    """Ids are evicted in every step, and evaluations rewind the batches that are prefetched."""
    batches = [random_batch(seed, "cuda", rows=(3000, 2000, 300), size=400) for seed in range(36)]

    def run():
        dynamic = {"admit_after": 2, "expire_after": 9}
        options = {"rows": (9000, 9000, 300), "dynamic": dynamic, "pooling": pooling}
        tbe, outputs = make_module("cuda", placement, **options), []
        for step, batch in enumerate(batches):
            for later in batches[step + 1 : step + 1 + ahead]:
                later.prefetch(tbe)
            outputs.append(batch.train(tbe))
            if step % 10 == 9:
                with torch.no_grad():
                    outputs.append(batches[0].forward(tbe))
        graphed = tbe._runtime.keymap.placer.sizes.graphed.values()
        return (outputs, snapshot(tbe)), tbe.cache_stats().dynamic, any(x.trays for x in graphed)

    actual, counts, has_graphs = run()
    monkeypatch.setenv("SHARDED_TBE_GRAPHS", "never")
    expected, expected_counts, _ = run()
    assert has_graphs and counts == expected_counts and counts["t1"].evictions > 0
    assert_same(actual, expected)


def test_forward_and_backward_on_a_stream_of_the_callers():
    batches = [random_batch(seed, "cuda") for seed in range(20)]
    tbe, hbm = make_module("cuda", "mixed"), make_module("cuda", "hbm")
    expected = train(hbm, batches), snapshot(hbm)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        assert_same((train(tbe, batches, ahead=2), snapshot(tbe)), expected)


def test_inputs_on_the_wrong_device_are_named():
    with pytest.raises(ValueError, match=r"indices.*cpu"):
        random_batch(0).forward(make_module("cuda"))


def untouched(weights):
    """An `init` that leaves memory as it is."""


@pytest.mark.parametrize(
    "shapes",
    [
        [(2**24 + 9, 128, "hbm")],
        [(2**24 + 9, 128, "cached")],
        [(2**31 + 9, 1, "hbm"), (100, 1, "hbm"), (100, 1, "cached")],
    ],
    ids=["2**31 elements", "2**31 cached elements", "2**31 rows"],
)
def test_huge_tables(shapes):
    tables = [Table(f"t{i}", *shape, init=untouched) for i, shape in enumerate(shapes)]
    tbe = TableBatchedEmbedding(
        tables, optim.SGD(1.0), device="cuda", weights_dtype=torch.float16, cache=Cache(rows=4)
    )
    ids = [[table.rows - 1, 8, table.rows - 2] for table in tables]
    for weights, rows in zip(tbe.split_embedding_weights(), ids, strict=True):
        for value, row in zip((10, 20, 30), rows, strict=True):
            weights[row] = value
    batch = batch_of([[row] for rows in ids for row in rows], "cuda")
    for expected in ([10, 20, 30], [9, 19, 29]):
        output = batch.forward(tbe)
        assert_same(output, torch.tensor(expected)[:, None].float().expand_as(output))
        output.sum().backward()
    for weights, rows in zip(tbe.split_embedding_weights(), ids, strict=True):
        assert [weights[row].unique().tolist() for row in rows] == [[8], [18], [28]]
    del tbe, weights, output
    torch.cuda.empty_cache()
