"""Plans for GPUs that this machine need not have."""

import pytest

from sharded_tbe.errors import CapacityError, InvalidValueError
from sharded_tbe.server.sharding.budgets import (
    Budgets,
    Footprint,
    ShardSize,
    affordable_cache_fraction,
)
from sharded_tbe.server.sharding.messages import Memory
from sharded_tbe.server.sharding.planning import Choices, place_tables
from sharded_tbe.serving.manifest import Manifest, Part, StoredTable, Version

GB = 10**9
ROW_BYTES = 128  # An fp16 row of dim 64.
FREE = Choices(sharding=None, placement=None, cache_fraction=0.2)


def manifest(rows=None, **gigabytes):
    tables = []
    for name, size in gigabytes.items():
        part = Part(first=0, count=int(size * GB) // ROW_BYTES, crc32=0)
        tables.append(StoredTable(name=name, rows=rows or part.count, dim=64, parts=[part]))
    features = [(name, name) for name in gigabytes]
    return Manifest(version=Version.start(), precision="fp16", features=features, tables=tables)


def gpus(*places, hbm=None, host=None):
    """Each place is a host and a GPU's number. A GPU has 10 GB, and a host 100."""
    holders = [
        Memory(host=name, device=f"cuda:{number}", device_bytes=10 * GB, host_bytes=100 * GB)
        for name, number in places or [("a", 0)]
    ]
    return Budgets(holders, hbm, host)


def placements(placed):
    return {name: table.placement for name, table in placed.items()}


def test_one_gpu_caches_only_what_does_not_fit():
    assert placements(place_tables(manifest(a=1, b=7), gpus(), FREE)) == {"a": "hbm", "b": "hbm"}
    placed = place_tables(manifest(a=0.1, b=30), gpus(), FREE)
    assert placements(placed) == {"a": "hbm", "b": "cached"}


def test_an_open_export_pushes_the_next_into_host_memory():
    budgets = gpus()
    budgets.take(0, {0: Footprint(device=7 * GB)})
    assert placements(place_tables(manifest(a=7), budgets, FREE)) == {"a": "cached"}
    with pytest.raises(CapacityError, match="HBM is short"):
        place_tables(manifest(a=7), budgets, FREE._replace(placement="hbm"))
    budgets.give_back(0)
    assert placements(place_tables(manifest(a=7), budgets, FREE)) == {"a": "hbm"}


def test_an_export_goes_to_the_gpu_that_has_room():
    budgets = gpus(("a", 0), ("a", 1))
    budgets.take(0, {0: Footprint(device=8 * GB)})
    placed = place_tables(manifest(a=8), budgets, FREE)["a"]
    assert (placed.placement, list(placed.shards)) == ("hbm", [1])


def test_equal_tables_are_spread_evenly():
    budgets = gpus(("a", 0), ("a", 1), ("b", 0), ("b", 1))
    placed = place_tables(manifest(**dict.fromkeys("abcdefgh", 0.5)), budgets, FREE)
    holders = sorted(holder for table in placed.values() for holder in table.shards)
    assert holders == [0, 0, 1, 1, 2, 2, 3, 3]


def test_a_table_too_large_for_one_host_is_split_among_unequal_hosts():
    budgets = gpus(("a", 0), ("a", 1), ("b", 0), host=40 * GB)
    placed = place_tables(manifest(a=54), budgets, FREE)["a"]
    assert (placed.sharding, placed.placement) == ("row_wise", "cached")
    assert [span.size * ROW_BYTES for span in placed.shards.values()] == [18 * GB] * 3
    with pytest.raises(CapacityError, match="Host memory is short"):
        place_tables(manifest(a=66), budgets, FREE)


def test_a_remapping_counts():
    in_hbm = FREE._replace(placement="hbm")
    assert place_tables(manifest(rows=1_900_000_000, a=1), gpus(), in_hbm)
    with pytest.raises(CapacityError):
        place_tables(manifest(rows=2_100_000_000, a=1), gpus(), in_hbm)


def test_a_gpu_named_twice_has_one_budget():
    assert gpus(("a", 0), ("a", 0), ("b", 0), hbm=GB).device_limits == [GB // 2, GB // 2, GB]


def test_a_footprint_counts_rows_indexes_remappings_and_slots():
    shards = [
        ShardSize(stored_rows=100, ids=100, row_bytes=64, placement="hbm"),
        ShardSize(stored_rows=1000, ids=5000, row_bytes=16, placement="cached"),
        ShardSize(stored_rows=64, ids=64, row_bytes=32, placement="uvm"),
    ]
    slots = (100 + 2) * (32 + 15)
    device = 100 * 64 + 5000 * 4 + (1000 + 64) * 4 + slots
    assert Footprint.of(shards, 0.1) == (device, 1000 * 16 + 64 * 32)
    assert affordable_cache_fraction(shards, device) == 0.1


def test_budgets_refuse_what_overruns_a_device_or_a_host():
    budgets = gpus(("a", 0), ("a", 1), hbm=100, host=100)
    budgets.take(0, {0: Footprint(60, 30), 1: Footprint(10, 30)})
    with pytest.raises(CapacityError, match=r"41 B of device 0 \(cuda:0 on a\).* 40 B left"):
        budgets.take(1, {0: Footprint(41, 0)})
    with pytest.raises(CapacityError, match="host a"):
        budgets.take(1, {0: Footprint(0, 21), 1: Footprint(0, 20)})
    budgets.take(1, {0: Footprint(40, 20), 1: Footprint(90, 20)})
    assert (budgets.device_room(0), budgets.device_room(1), budgets.host_room("a")) == (0, 0, 0)


def test_gpus_and_cpus_do_not_mix():
    cpu = Memory(host="a", device="cpu", device_bytes=GB, host_bytes=GB)
    with pytest.raises(InvalidValueError, match="all GPUs or all CPUs, not cuda:0, cpu"):
        Budgets([*gpus().holders, cpu], None, None)
