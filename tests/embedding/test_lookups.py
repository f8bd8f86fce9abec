"""Outputs and trained weights against torch.nn.EmbeddingBag and the dense definition."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sharded_tbe import Cache, Table, TableBatchedEmbedding, optim
from tests.reference import Reference, check_training
from tests.support import (
    ADAGRAD,
    ADAM,
    DIMS,
    PLACEMENTS,
    ROWS,
    Batch,
    assert_close,
    assert_same,
    batch_of,
    make_module,
    make_tables,
    random_batch,
    snapshot,
    train,
)

SIZES = [[3, 1], [0, 4], [2, 0]]


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("pooling", ["sum", "mean"])
def test_50_steps_match_embedding_bag(device, placement, pooling):
    tbe = make_module(device, placement, optim.SGD(0.1), pooling=pooling)
    bags = torch.nn.ModuleList(
        torch.nn.EmbeddingBag.from_pretrained(
            weights.to("cpu", copy=True), freeze=False, mode=pooling, include_last_offset=True
        )
        for weights in tbe.split_embedding_weights()
    )
    optimizer = torch.optim.SGD(bags.parameters(), 0.1)
    for seed in range(50):
        batch = random_batch(seed)
        bounds = batch.offsets.unfold(0, 9, 8)
        expected = torch.cat(
            [
                bag(batch.indices[offsets[0] : offsets[-1]], offsets - offsets[0])
                for bag, offsets in zip(bags, bounds, strict=True)
            ],
            dim=1,
        )
        optimizer.zero_grad()
        expected.backward(batch.gradient(expected))
        optimizer.step()
        assert_close(batch.to(device).train(tbe), expected)
    assert_close(tbe.split_embedding_weights(), [bag.weight for bag in bags])


@pytest.mark.parametrize("placement", ["hbm", "mixed"])
@pytest.mark.parametrize("dim", [1, 8, 32, 48])
def test_no_pooling(device, placement, dim):
    tbe = make_module(device, placement, dims=[dim] * 3, pooling="none")
    check_training(tbe, [random_batch(seed, device) for seed in range(4)], pooling="none")


@pytest.mark.parametrize("placement", ["hbm", "mixed"])
@pytest.mark.parametrize("sizes", [None, SIZES], ids=["fixed", "vbe"])
def test_per_sample_weights_and_their_gradient(device, placement, sizes):
    tbe = make_module(device, placement)
    reference = Reference(tbe)
    for seed in range(4):
        batch = random_batch(seed, weighted=True, sizes=sizes)
        batch.indices[1] = -1
        ours = batch.to(device)
        batch.weights.requires_grad_()
        ours.weights.requires_grad_()
        assert_close(ours.train(tbe), reference.train(batch))
        assert_close(ours.weights.grad, batch.weights.grad)
    assert_close(snapshot(tbe), reference.state)


@pytest.mark.parametrize("placement", ["hbm", "mixed"])
@pytest.mark.parametrize("features", [[0, 0, 1, 2, 2], [2, 0, 1, 0], [1, 1]], ids=str)
def test_features_that_share_a_table_update_each_row_once(device, placement, features):
    tbe = make_module(device, placement, feature_table_map=features)
    rows = [ROWS[table] for table in features]
    batches = [random_batch(seed, device, rows=rows) for seed in range(5)]
    check_training(tbe, batches, feature_table_map=features)


@pytest.mark.parametrize("placement", ["hbm", "mixed"])
@pytest.mark.parametrize("pooling", ["sum", "mean"])
def test_variable_batch_sizes(device, placement, pooling):
    layouts = [SIZES, [[2], [5], [1]], [[0, 0], [1, 2], [0, 0]], [[0], [0], [0]], [[2, 2]] * 3]
    batches = [random_batch(seed, device, sizes=sizes) for seed, sizes in enumerate(layouts)]
    check_training(make_module(device, placement, pooling=pooling), batches, pooling=pooling)


@pytest.mark.parametrize("indices", [torch.int32, torch.int64])
@pytest.mark.parametrize("offsets", [torch.int32, torch.int64])
def test_integer_types_in_any_pairing(device, indices, offsets):
    batch = random_batch(0, device)
    batch = Batch(batch.indices.to(indices), batch.offsets.to(offsets))
    check_training(make_module(device, "mixed"), [batch] * 2)


def test_strided_inputs_and_gradients(device):
    tbe, plain = make_module(device, "mixed"), make_module(device, "mixed")
    batch = random_batch(0, device, weighted=True)
    strided = [x.repeat_interleave(2)[::2] for x in (batch.indices, batch.offsets, batch.weights)]
    gradient = batch.gradient(torch.empty(8, sum(DIMS), device=device))
    for layout in (gradient.t().contiguous().t(), gradient[:1].expand(8, -1)):
        output, expected = tbe(*strided), batch.forward(plain)
        assert_same(output, expected)
        output.backward(layout)
        expected.backward(layout.contiguous())
    assert_close(snapshot(tbe), snapshot(plain), 1e-6)


def test_the_output_may_be_changed_in_place(device):
    tbe, plain = make_module(device), make_module(device)
    batch = random_batch(0, device)
    batch.forward(tbe).relu_().sum().backward()
    batch.forward(plain).relu().sum().backward()
    assert_same(snapshot(tbe), snapshot(plain))


@pytest.mark.parametrize("dims", [(1, 2, 3), (130, 3, 33), (1280, 4096, 1)], ids=str)
@pytest.mark.parametrize("placement, optimizer", [("hbm", ADAGRAD), ("mixed", ADAM)])
def test_any_dim(device, dims, placement, optimizer):
    tbe = make_module(device, placement, optimizer, dims=dims)
    check_training(tbe, [random_batch(seed, device) for seed in range(3)])


def test_200_tables(device):
    rows, dims = [5 + t % 23 for t in range(200)], [DIMS[t % 3] for t in range(200)]
    tbe = make_module(device, "mixed", rows=rows, dims=dims)
    check_training(tbe, [random_batch(seed, device, rows=rows, size=3) for seed in range(2)])


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("pooling", ["sum", "mean", "none"])
def test_batches_with_no_ids(device, placement, pooling):
    tbe = make_module(
        device, placement, pooling=pooling, dims=[8] * 3 if pooling == "none" else DIMS
    )
    no_bags, empty_bags = batch_of([], device), batch_of([[]] * 6, device)
    no_bags.prefetch(tbe)
    empty_bags.prefetch(tbe)
    check_training(tbe, [no_bags, empty_bags, random_batch(0, device), no_bags], pooling=pooling)


@pytest.mark.parametrize("placement", ["hbm", "cached"])
def test_a_table_with_no_rows(device, placement):
    tbe = make_module(device, placement, rows=(5, 0, 5))
    check_training(tbe, [batch_of([[1, 4], [], [0]], device)] * 2)


@pytest.mark.parametrize("placement", ["hbm", "cached"])
@pytest.mark.parametrize("distinct", [1, 50_000], ids=["one id repeated", "one bag"])
def test_a_million_ids(device, placement, distinct):
    """Sums of these small whole numbers are exact in any order."""
    table = Table("t", 50_000, 4, placement, init=torch.nn.init.ones_)
    tbe = TableBatchedEmbedding([table], optim.SGD(1.0), device=device)
    indices = torch.arange(1_000_000, device=device) % distinct
    length = 1_000_000 if distinct > 1 else 10
    output = tbe(indices, torch.arange(0, 1_000_001, length, device=device))
    assert_same(output, torch.full((1_000_000 // length, 4), float(length)))
    output.sum().backward()
    expected = 1.0 - indices.bincount(minlength=50_000)[:, None].expand(-1, 4)
    assert_same(tbe.split_embedding_weights(), [expected])


@pytest.mark.parametrize("placement", ["hbm", "cached"])
def test_runs_of_every_length(device, placement):
    """Row r is used r times, so that runs start and end on both sides of every chunk boundary."""
    indices = torch.arange(300).repeat_interleave(torch.arange(300))
    indices = indices[torch.randperm(len(indices), generator=torch.Generator().manual_seed(0))]
    batch = Batch(indices, torch.arange(0, len(indices) + 1, 10)).to(device)
    check_training(make_module(device, placement, rows=[300], dims=[16]), [batch] * 2)


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_frozen_tables_are_read_but_not_trained(device, placement):
    tables = make_tables(placement)
    tables[1] = replace(tables[1], frozen=True)
    tbe = TableBatchedEmbedding(tables, ADAM, device=device)
    before = snapshot(tbe)
    check_training(tbe, [random_batch(seed, device) for seed in range(5)])
    assert_same(snapshot(tbe)["t1.weight"], before["t1.weight"])


def test_per_sample_weights_learn_over_frozen_tables(device):
    tbe = TableBatchedEmbedding([replace(t, frozen=True) for t in make_tables()], device=device)
    batch = random_batch(0, weighted=True)
    ours = batch.to(device)
    batch.weights.requires_grad_()
    ours.weights.requires_grad_()
    assert_close(ours.train(tbe), Reference(tbe).train(batch))
    assert_close(ours.weights.grad, batch.weights.grad)


@pytest.mark.parametrize("kind", ["plain", "weighted", "vbe"])
def test_keyed_jagged_tensor(device, kind):
    torchrec = pytest.importorskip("torchrec")
    sizes = SIZES if kind == "vbe" else None
    batch = random_batch(0, device, weighted=kind == "weighted", sizes=sizes)
    features = torchrec.KeyedJaggedTensor(
        ["a", "b", "c"],
        batch.indices,
        batch.weights,
        lengths=batch.offsets.diff(),
        stride_per_key_per_rank=sizes,
    )
    in_order = make_module(device, "cached")
    by_name = make_module(device, "cached", feature_names=["a", "b", "c"])
    reference = Reference(in_order)
    expected = reference.train(batch)
    for tbe, inputs in [(in_order, features), (by_name, features.permute([2, 0, 1]))]:
        tbe.prefetch(inputs)
        output = tbe(inputs)
        output.backward(batch.gradient(output))
        assert_close(output, expected)
        assert_close(snapshot(tbe), reference.state)
        assert tbe.cache_stats().calls == 1
    with pytest.raises(ValueError, match="'c'"):
        by_name(features.permute([0, 1]))


@pytest.mark.parametrize("placement", ["hbm", "mixed"])
def test_two_runs_with_one_seed_are_identical(device, placement):
    batches = [random_batch(seed, device, size=256, longest=12) for seed in range(4)]
    runs = []
    for _ in range(2):
        tbe = make_module(device, placement, weights_dtype=torch.bfloat16)
        runs.append((train(tbe, batches, ahead=1), snapshot(tbe)))
    assert_same(*runs)


@given(data=st.data())
def test_random_modules_match_the_definition(data):
    pooling = data.draw(st.sampled_from(["sum", "mean", "none"]))
    dim = st.just(data.draw(st.integers(1, 40))) if pooling == "none" else st.integers(1, 40)
    table = st.tuples(st.integers(1, 30), dim, st.sampled_from(["hbm", "uvm", "cached"]))
    shapes = data.draw(st.lists(table, min_size=1, max_size=4))
    features = data.draw(st.lists(st.integers(0, len(shapes) - 1), min_size=1, max_size=5))
    tbe = TableBatchedEmbedding(
        [Table(f"t{i}", *shape) for i, shape in enumerate(shapes)],
        data.draw(st.sampled_from([ADAGRAD, ADAM])),
        pooling,
        "cpu",
        feature_table_map=features,
        cache=Cache(rows=data.draw(st.integers(1, 20))),
        seed=0,
    )
    ranks = st.lists(st.integers(0, 3), min_size=2, max_size=2)
    layouts = st.lists(ranks, min_size=len(features), max_size=len(features))
    batches = [
        random_batch(
            seed,
            rows=[shapes[t][0] for t in features],
            size=data.draw(st.integers(0, 6)),
            weighted=pooling == "sum" and data.draw(st.booleans()),
            sizes=None if pooling == "none" else data.draw(st.none() | layouts),
        )
        for seed in range(3)
    ]
    check_training(tbe, batches, pooling=pooling, feature_table_map=features)
