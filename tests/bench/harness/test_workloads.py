import pytest

from sharded_tbe.bench.harness.workloads import GROUPS, WORKLOADS, select, workload


def test_every_named_workload_is_valid_and_in_one_group():
    grouped = [name for group in GROUPS.values() for name in group]
    assert len(grouped) == len(set(grouped))
    assert set(WORKLOADS) <= set(grouped)
    for chosen in select(GROUPS):
        chosen.validate()


def test_both_sides_of_every_hbm_workload_fit_one_80_gb_gpu():
    for chosen in select(["hbm"]):
        copies = 3 if chosen.optimizer == "adam" else 1
        size = sum(f.rows * f.dim for f in chosen.features) * chosen.itemsize * copies
        assert 2 * size < 60e9, chosen.name


def test_names_groups_and_lists_mix_without_repeats():
    names = [w.name for w in select(["dcn-miss-7, models", "dlrm", "dcn-cache-2.5%"])]
    assert names == ["dcn-miss-7", "dlrm", "dlrm-cached", "dcn-cache-2.5%"]
    assert workload("dcn-miss-7").misses == 7
    assert workload("dcn-cache-2.5%").cache_fraction == 0.025


def test_capping_rows_keeps_the_same_tables_on_the_host():
    cached = workload("dcn-cached")
    capped = cached.adjusted(max_rows=100, skew=0, dim=None)
    assert capped.placements == cached.placements
    assert capped.placements.count("cached") == 6
    assert (max(f.rows for f in capped.features), capped.skew, capped.features[0].dim) == (
        100,
        0,
        128,
    )


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("dcn-cahced", "did you mean 'dcn-cached'"),
        ("", "no workload is named ''"),
        ("dcn-miss-257", "from 0 to 256"),
        ("dcn-cache-0%", "above 0%"),
    ],
)
def test_a_bad_name_is_refused(name, message):
    with pytest.raises(ValueError, match=message):
        select([name])


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("mixed-200", {"pooling": "none"}, "needs pooling"),
        ("dcn-vbe", {"pooling": "none"}, "needs pooling"),
        ("dcn-weighted", {"pooling": "mean"}, "per-sample weights"),
        ("dcn", {"skew": float("nan")}, "skew"),
        ("dcn", {"dim": 5000}, "dim"),
        ("dcn", {"batch_size": 10**9}, "number of ids"),
        ("dlrm", {"dtype": "bf16"}, "bf16"),
    ],
)
def test_an_impossible_combination_is_refused(name, change, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        workload(name).adjusted(**change).validate()
