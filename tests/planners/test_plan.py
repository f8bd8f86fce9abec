import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from planners import (
    Constraint,
    Costs,
    DoesNotFitError,
    Hardware,
    Profile,
    TableSpec,
    Training,
    load_plan,
    make_plan,
)
from planners.model.layouts import ShardLayout
from planners.spec import SHARDINGS

TRAINING = Training(batch_size=4096)
TABLES = [
    TableSpec(name="hot", rows=4_000_000, dim=64, ids_per_bag=40, skew=0.7),
    TableSpec(name="skewed", rows=20_000_000, dim=64, ids_per_bag=20, skew=1.1),
    TableSpec(name="flat", rows=50_000_000, dim=64),
    TableSpec(name="tiny", rows=100, dim=64),
]
TIGHT = Hardware(hbm="1.6GiB", host="64GiB")


def choices(plan):
    return {n: (t.sharding, t.ranks, t.placement, t.cache_fraction) for n, t in plan.tables.items()}


def check(plan):
    hardware = plan.hardware
    assert max(rank.hbm_bytes for rank in plan.ranks) <= hardware.hbm
    hosts = np.reshape([rank.host_bytes for rank in plan.ranks], (-1, hardware.local))
    assert hosts.sum(1).max() <= hardware.host
    stored = 0
    for t in plan.tables.values():
        layout = ShardLayout.of(t)
        copies = hardware.ranks if t.sharding == "data_parallel" else 1
        assert set(t.ranks) <= set(range(hardware.ranks))
        assert layout.accepts(t.ranks, hardware)
        assert t.table.dim % t.column_shards == 0
        assert layout.shard_rows(t.table.rows).sum() == t.table.rows * t.column_shards * copies
        assert (t.cache_fraction is not None) == (t.placement == "cached")
        stored += copies * t.table.rows * t.table.dim * 4
    assert sum(rank.weight_bytes + rank.host_bytes for rank in plan.ranks) == stored


@settings(max_examples=20)
@given(
    shapes=st.lists(
        st.tuples(
            st.sampled_from([1, 3, 1000, 70_001, 9_999_999]),
            st.sampled_from([3, 16, 256]),
            st.sampled_from([0, 1, 30]),
            st.sampled_from([None, 1.1]),
            st.sampled_from([None, None, "hbm", "uvm", "cached"]),
        ),
        min_size=1,
        max_size=5,
    ),
    topology=st.sampled_from([(1, 1), (2, 2), (3, 1), (4, 2), (16, 4)]),
    hbm=st.floats(0.05, 2),
    host=st.floats(0.3, 2),
)
@pytest.mark.slow
def test_no_plan_breaks_a_budget_or_loses_a_row(shapes, topology, hbm, host):
    tables = [
        TableSpec(name=f"t{i}", rows=rows, dim=dim, ids_per_bag=ids, skew=skew, row_states=1)
        for i, (rows, dim, ids, skew, _) in enumerate(shapes)
    ]
    pins = {f"t{i}": Constraint(placement=shape[-1]) for i, shape in enumerate(shapes)}
    (ranks, local), size = topology, sum(t.rows * t.dim * 4 for t in tables)
    fields = {"ranks": ranks, "ranks_per_host": local}
    fields |= {"hbm": int(hbm * size / ranks) + 2**22, "host": int(host * size * local / ranks)}
    training = Training(batch_size=16)
    try:
        plan = make_plan(tables, Hardware(**fields), training, constraints=pins)
    except DoesNotFitError as error:
        remedy = re.search(r"would fit with (.*?)(, or|\.$)", str(error))[1]
        fields |= dict(re.findall(r"(hbm|host): ([\d.]+ \w+)", remedy))
        plan = make_plan(tables, Hardware(**fields), training, constraints=pins)
    check(plan)
    assert all(pin.placement in (None, plan.tables[n].placement) for n, pin in pins.items())


def test_each_table_gets_the_placement_that_suits_its_ids():
    plan = make_plan(TABLES, TIGHT, TRAINING)
    placements = {name: table.placement for name, table in plan.tables.items()}
    assert placements.pop("flat") != "hbm"
    assert placements == {"hot": "hbm", "skewed": "cached", "tiny": "hbm"}
    assert (plan.tables["flat"].cache_fraction or 0) < plan.tables["skewed"].cache_fraction / 10
    assert plan.ranks[0].hbm_bytes > 0.999 * TIGHT.hbm


def test_a_table_that_no_cache_helps_is_uvm_when_staging_is_cheap():
    slow_cpu = Hardware(hbm="4GiB", host="64GiB", costs=Costs(module_ms=2))
    plan = make_plan(TABLES[1:3], slow_cpu, TRAINING)
    assert [table.placement for table in plan.tables.values()] == ["cached", "uvm"]
    assert "seldom reused" in plan.tables["flat"].reason


def test_uvm_tables_share_one_capped_staging_area():
    tables = [TableSpec(name=f"t{i}", rows=40_000_000, dim=128) for i in range(6)]
    pins = {table.name: Constraint(placement="uvm") for table in tables[1:]}
    plan = make_plan(tables, Hardware(hbm="2GiB", host="1TiB"), TRAINING, constraints=pins)
    check(plan)
    cached = round((plan.tables["t0"].cache_fraction or 0) * 40_000_000)
    assert plan.ranks[0].cache_slots == 2**20 + cached


def test_tables_that_fit_stay_in_hbm_and_more_hbm_is_never_slower():
    plans = [make_plan(TABLES, Hardware(hbm=n * 2**30, host=2**40), TRAINING) for n in (1, 4, 20)]
    assert plans[0].step_ms > plans[1].step_ms > plans[2].step_ms
    assert {table.placement for table in plans[2].tables.values()} == {"hbm"}


def test_many_tables_are_balanced_and_the_plan_repeats():
    random = np.random.default_rng(1)
    tables = [
        TableSpec(name=f"t{i}", rows=int(10 ** random.uniform(3, 8)), dim=128, skew=1.05)
        for i in range(120)
    ]
    size = sum(t.rows * t.dim * 4 for t in tables)
    hardware = Hardware(hbm=size // 32, host=size, ranks=16, ranks_per_host=8)
    plan = make_plan(tables, hardware, Training(batch_size=512))
    check(plan)
    assert plan.step_ms < 1.15 * np.mean([rank.step_ms for rank in plan.ranks])
    assert plan == make_plan(tables, hardware, Training(batch_size=512))


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_a_pinned_sharding_is_kept_and_survives_a_file(sharding, tmp_path):
    tables = [TableSpec(name=name, rows=10_000, dim=256) for name in ("a: #1", "2024", "no")]
    hardware = Hardware(hbm="1GiB", host="1GiB", ranks=4, ranks_per_host=2)
    pins = {
        "a: #1": Constraint(sharding=sharding),
        "2024": Constraint(ranks=(3,), cache_fraction=1e-5),
        "no": Constraint(sharding="column_wise", ranks=(2, 0), placement="uvm"),
    }
    plan = make_plan(tables, hardware, TRAINING, constraints=pins)
    check(plan)
    assert plan.tables["a: #1"].sharding == sharding
    assert choices(plan)["2024"] == ("table_wise", (3,), "cached", 1e-5)
    assert choices(plan)["no"] == ("column_wise", (2, 0), "uvm", None)
    plan.save(tmp_path / "plan.yaml")
    again = make_plan(tables, hardware, TRAINING, constraints=load_plan(tmp_path / "plan.yaml", 4))
    assert choices(again) == choices(plan)
    assert again.ranks == plan.ranks


def test_a_plan_that_fills_its_budget_loads_and_takes_edits(tmp_path):
    plan, path = make_plan(TABLES, TIGHT, TRAINING), tmp_path / "plan.yaml"
    plan.save(path)
    assert make_plan(TABLES, TIGHT, TRAINING, constraints=load_plan(path)).ranks == plan.ranks
    text = re.sub(r", cache_fraction: [^}\n]*|\n +cache_fraction: .*", "", path.read_text())
    path.write_text(text.replace("placement: hbm", "placement: cached"), "utf-16")
    edited = make_plan(TABLES, TIGHT, TRAINING, constraints=load_plan(path))
    check(edited)
    assert edited.tables["hot"].placement == "cached"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version: 2\ntables: {}", "plan.yaml is not a valid plan: version"),
        ("version: 1\ntables: {a: {placment: hbm}}", "tables.a.placment"),
        (
            "version: 1\ntables: {a: {placement: gpu}}",
            "tables.a.placement: 'gpu' is not one of hbm, uvm",
        ),
        ("version: 1\ntables: {a: {placement: hbm, cache_fraction: 0.1}}", "needs placement"),
        ("version: 1\ntables:\n  a: {}\n  a: {}", "(?s)the key 'a' appears twice.*line 4"),
        ("version: 1\nranks: 8\ntables: {}", "for 8 ranks, not 2"),
        ("version: 1\ntables: [", "line 2"),
        ("", "not a valid plan"),
    ],
)
def test_a_bad_plan_file_is_named(tmp_path, text, message):
    (tmp_path / "plan.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        load_plan(tmp_path / "plan.yaml", ranks=2)


@pytest.mark.parametrize(
    ("pins", "message"),
    [
        ({"skewd": Constraint()}, "'skewd', which does not exist; did you mean 'skewed'"),
        ({"hot": Constraint(ranks=(2,))}, "'hot' is pinned to ranks .2., but the ranks are 0 to 1"),
        ({"hot": Constraint(sharding="row_wise", ranks=(1,))}, "'hot' .* cannot be laid out"),
        ({"hot": Constraint(sharding="data_parallel", placement="uvm")}, "cannot be laid out"),
    ],
)
def test_a_bad_constraint_names_its_table(pins, message):
    with pytest.raises(ValueError, match=message):
        make_plan(TABLES, Hardware(hbm=2**40, host=2**40, ranks=2), TRAINING, constraints=pins)


def test_a_profile_of_other_tables_is_refused():
    profile = Profile.from_batches({"tiny": 99}, [(1, {"tiny": [5]})])
    with pytest.raises(ValueError, match="'tiny' has 100 rows, but had 99 in the profile"):
        make_plan(TABLES, TIGHT, TRAINING, profile=profile)


@pytest.mark.parametrize(
    ("budgets", "pins", "short"),
    [
        ({"hbm": "100MiB", "host": "64GiB"}, {}, ["HBM"]),
        ({"hbm": "2GiB", "host": "64GiB"}, {"flat": Constraint(placement="hbm")}, ["HBM"]),
        ({"hbm": "2GiB", "host": "8GiB"}, {}, ["Host memory"]),
        ({"hbm": 1, "host": 1}, {"flat": Constraint(placement="uvm")}, ["HBM", "Host memory"]),
    ],
)
def test_when_nothing_fits_the_message_gives_the_least_that_would(budgets, pins, short):
    with pytest.raises(DoesNotFitError) as error:
        make_plan(TABLES, Hardware(**budgets), TRAINING, constraints=pins)
    message = str(error.value)
    assert re.findall(r"(HBM|Host memory) is short by \d", message) == short
    assert "'flat' 11.9 GiB" in message
    for remedy in message.splitlines()[-1].split(", or "):
        more = dict(re.findall(r"(hbm|host): ([\d.]+ \w+)", remedy))
        ranks = int(re.search(r"(\d+) ranks", remedy)[1]) if not more else 1
        enough = Hardware(**budgets | more, ranks=ranks, ranks_per_host=1)
        check(make_plan(TABLES, enough, TRAINING, constraints=pins))
        for name in more:
            less = enough.model_copy(update={name: int(getattr(enough, name) * 0.98)})
            with pytest.raises(DoesNotFitError):
                make_plan(TABLES, less, TRAINING, constraints=pins)


def test_a_table_too_large_for_the_host_is_not_blamed_on_hbm_alone():
    huge = [TableSpec(name="huge", rows=10**10, dim=64, skew=1.05)]
    with pytest.raises(DoesNotFitError, match=r"Host memory is short by 2\.\d+ TiB"):
        make_plan(huge, Hardware(hbm=2**30, host=2**36), TRAINING)
