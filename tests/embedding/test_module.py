"""Construction, initialization, state dicts and the messages for mistakes."""

import copy
import io
import math

import pytest
import torch

from sharded_tbe import Cache, Table, TableBatchedEmbedding, optim
from tests.reference import check_training
from tests.support import (
    ADAM,
    PLACEMENTS,
    assert_close,
    assert_same,
    make_module,
    make_tables,
    random_batch,
    snapshot,
    train,
)


def initial(device, tables, **options):
    return snapshot(TableBatchedEmbedding(tables, device=device, **options))


def test_default_weights_are_uniform_within_the_usual_bound(device):
    weights = initial(device, [Table("t", 10_000, 16)], seed=0)["t.weight"] / math.sqrt(1 / 10_000)
    assert 0.999 < weights.abs().max() <= 1 + 1e-6
    assert_close(weights.histc(10, -1, 1) / 16_000, torch.ones(10), 0.02)
    assert len(weights.unique(dim=0)) == 10_000


def test_initial_weights_depend_on_seed_and_name_alone(device):
    first = initial(device, [Table("a", 50, 8), Table("b", 50, 8)], seed=3)
    moved = [Table("c", 9, 4), Table("b", 50, 8, "cached"), Table("a", 50, 8, "uvm")]
    moved = initial(device, moved, seed=3)
    assert_same({key: moved[key] for key in first}, first)
    other_seed = initial(device, [Table("a", 50, 8)], seed=4)
    assert not (first["a.weight"] == first["b.weight"]).any()
    assert not (first["a.weight"] == other_seed["a.weight"]).any()


def test_the_default_seed_is_torchs():
    with torch.random.fork_rng([]):
        torch.manual_seed(5)
        assert_same(initial("cpu", make_tables()), initial("cpu", make_tables(), seed=5))


@pytest.mark.parametrize("placement", ["hbm", "uvm", "cached"])
def test_the_users_own_initialization(device, placement):
    values = torch.arange(40.0).view(10, 4)
    table = Table("t", 10, 4, placement, init=lambda weights: weights.copy_(values))
    assert_same(initial(device, [table])["t.weight"], values)


def test_reset_parameters_over_a_warm_cache(device):
    tbe, fresh = make_module(device, "mixed", optim.SGD()), make_module(device, "hbm", optim.SGD())
    batches = [random_batch(seed, device) for seed in range(3)]
    train(tbe, batches)
    tbe.reset_parameters()
    assert_same(train(tbe, batches), train(fresh, batches))


def test_the_meta_device_allocates_nothing():
    tables = [Table("a", 2**36, 128), Table("b", 2**33, 128, "cached", cache_rows=100)]
    with torch.device("meta"):
        tbe = TableBatchedEmbedding(tables, device="meta")
    assert [w.shape for w in tbe.split_embedding_weights()] == [(2**36, 128), (2**33, 128)]
    assert all(w.is_meta for w in tbe.split_embedding_weights())
    memory = tbe.memory()
    assert (memory.host_bytes, memory.cache_slots) == (2**33 * 512, 100)
    assert memory.device_bytes - memory.cache_bytes == 2**36 * 512


@pytest.mark.parametrize("optimizer", [ADAM, None], ids=["fused", "sparse"])
def test_a_meta_module_is_built_through_its_parent(device, optimizer):
    tbe, direct = make_module("meta", "mixed", optimizer), make_module(device, "mixed", optimizer)
    assert tbe.memory() == direct.memory()
    torch.nn.Sequential(tbe).to_empty(device=device)
    assert tbe.device.type == device
    batches = [random_batch(seed, device) for seed in range(2)]
    assert_same(train(tbe, batches), train(direct, batches))


def test_moving_a_model_to_where_it_is_keeps_the_tables(device):
    tbe = make_module(device, "mixed")
    random_batch(0, device).train(tbe)
    before = snapshot(tbe)
    torch.nn.Sequential(tbe).to(device)
    assert_same(snapshot(tbe), before)
    check_training(tbe, [random_batch(1, device)])


def test_a_copy_trains_like_its_original_and_apart_from_it(device):
    tbe, batches = make_module("cpu", "mixed", ADAM), [random_batch(s, device) for s in range(3)]
    random_batch(9).train(tbe)
    before = snapshot(tbe)
    twin = copy.deepcopy(tbe.to(device))
    expected = train(twin, batches), snapshot(twin)
    assert_same(snapshot(tbe), before)
    assert_same((train(tbe, batches), snapshot(tbe)), expected)


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_saved_state_dict_resumes_in_any_placement(device, placement):
    batches = [random_batch(seed, device) for seed in range(6)]
    whole, file = make_module(device, "mixed", ADAM), io.BytesIO()
    train(whole, batches[:3])
    torch.save(whole.state_dict(), file)
    file.seek(0)
    state = torch.load(file, weights_only=True)
    names = ["weight", "exp_avg", "exp_avg_sq"]
    assert set(state) == {"step", *(f"t{i}.{name}" for i in range(3) for name in names)}
    resumed = make_module(device, placement, ADAM, seed=2)
    resumed.load_state_dict(state)
    assert resumed.step == 3
    assert_same(train(resumed, batches[3:]), train(whole, batches[3:]))
    assert_same(snapshot(resumed), snapshot(whole))


@pytest.mark.parametrize(
    "key, value",
    [("t1.weight", torch.zeros(1, 12)), ("t1.sum", None), ("t7.weight", torch.ones(1))],
)
def test_a_state_dict_that_does_not_fit_is_refused_by_key(key, value):
    tbe = make_module("cpu", "mixed")
    state = {k: v for k, v in (snapshot(tbe) | {key: value}).items() if v is not None}
    with pytest.raises(RuntimeError, match=key):
        tbe.load_state_dict(state)


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda: Table("", 1, 1), "name"),
        (lambda: Table("user", -1, 4), "'user'.*rows"),
        (lambda: Table("user", 1e6, 4), "'user'.*rows"),
        (lambda: Table("user", 5, 0), "'user'.*dim"),
        (lambda: Table("user", 5, 4097), "'user'.*dim.*4,096"),
        (lambda: Table("user", 5, 4, "gpu"), "'user'.*placement.*'cached'.*'gpu'"),
        (lambda: Table("user", 5, 4, "cached", 10), "'user'.*cache_fraction"),
        (lambda: Table("user", 5, 4, "cached", math.nan), "'user'.*cache_fraction"),
        (lambda: Table("user", 5, 4, "cached", 0.5, cache_rows=2), "'user'.*not both"),
        (lambda: Cache(policy="fifo"), "policy.*'lfu'"),
        (lambda: Cache(rows=0), "rows"),
        (lambda: Cache(rows=5, bytes=500), "not both"),
        (lambda: TableBatchedEmbedding([], device="cpu"), "table"),
        (lambda: TableBatchedEmbedding([Table("user", 5, 4)] * 2, device="cpu"), "'user'"),
        (lambda: make_module("cpu", pooling="max"), "pooling.*'max'"),
        (lambda: make_module("cpu", pooling="none"), "dim"),
        (lambda: make_module("cpu", bounds_check="off"), "bounds_check.*'off'"),
        (lambda: make_module("cpu", weights_dtype=torch.int8), "weights_dtype"),
        (lambda: make_module("cpu", output_dtype=torch.float64), "output_dtype"),
        (lambda: make_module("cpu", feature_table_map=[0, 3]), "feature_table_map"),
        (lambda: make_module("cpu", feature_table_map=[0, -1]), "feature_table_map"),
        (lambda: make_module("cpu", feature_names=["a"]), "feature_names"),
        (lambda: make_module("cpu", accumulate=0), "accumulate"),
        (lambda: make_module("cpu", stats_interval=-1), "stats_interval"),
        (lambda: make_module("cpu", "hbm", None, accumulate=2), "accumulate"),
        (lambda: make_module("cpu", "cached", cache=Cache(bytes=100)), "too small.*'t0'"),
    ],
)
def test_bad_settings_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


IDS, OFFSETS = torch.tensor([1, 2, 3]), torch.tensor([0, 1, 2, 3])


@pytest.mark.parametrize(
    "arguments, message",
    [
        ((IDS.float(), OFFSETS), "indices"),
        ((IDS[None], OFFSETS), "indices"),
        ((IDS.to("meta"), OFFSETS), "indices"),
        ((IDS, OFFSETS.float()), "offsets"),
        ((IDS, OFFSETS[:-1]), "offsets"),
        ((IDS, OFFSETS[:0]), "offsets"),
        ((IDS, OFFSETS, torch.ones(2)), "per_sample_weights"),
        ((IDS, OFFSETS, IDS), "per_sample_weights"),
        ((IDS, OFFSETS, None, [[1], [2]]), "batch_size_per_feature_per_rank"),
        ((IDS, OFFSETS, None, [[1], [1, 0], [1]]), "batch_size_per_feature_per_rank"),
        ((IDS, OFFSETS, None, [[-1], [2], [2]]), "batch_size_per_feature_per_rank"),
        ((IDS, OFFSETS, None, [[1], [1], [2]]), "offsets"),
    ],
)
def test_bad_inputs_are_named(arguments, message):
    tbe = make_module("cpu", "mixed")
    with pytest.raises(ValueError, match=message):
        tbe(*arguments)
    check_training(tbe, [random_batch(0)])


def test_arguments_of_the_wrong_type_are_named():
    with pytest.raises(TypeError, match="optimizer"):
        make_module("cpu", "hbm", "adam")
    with pytest.raises(TypeError, match="offsets"):
        make_module("cpu")(IDS)


def test_a_meta_module_says_how_to_build_it():
    with pytest.raises(RuntimeError, match="to_empty"):
        make_module("meta")(IDS.to("meta"), OFFSETS.to("meta"))


@pytest.mark.parametrize("placement", ["hbm", "uvm"])
def test_tables_that_cannot_fit_are_named(device, placement):
    table = Table("enormous", 2**40, 4096, placement)
    with pytest.raises((MemoryError, OSError), match="enormous"):
        TableBatchedEmbedding([table], device=device, cache=Cache(staging_rows=0))
