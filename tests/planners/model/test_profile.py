import tracemalloc

import numpy as np
import pytest

from planners import Profile


def skewed(count, rows=10**6, size=4096):
    random = np.random.default_rng(0)
    return ((rows ** random.random(2 * size)).astype(int) - 1 for _ in range(count))


@pytest.mark.parametrize("tracked_rows", [2**17, 2**12])
def test_distinct_rows_of_any_batch_size(tracked_rows):
    batches = list(skewed(24))
    sample = [(4096, {"a": ids}) for ids in batches[:16]]
    profile = Profile.from_batches({"a": 10**6}, sample, tracked_rows=tracked_rows)
    assert profile.tables["a"].ids_per_example == 2
    for count in (1, 8):
        unseen = len(np.unique(batches[-count:]))
        assert profile.distinct_rows("a", 4096 * count) == pytest.approx(unseen, rel=0.06)


def test_rows_that_the_sample_never_saw_still_miss():
    ids = np.random.default_rng(0).integers(10**7, size=20_000)
    profile = Profile.from_batches({"a": 10**7}, [(len(ids), {"a": ids})])
    # A cache of 50 times the rows seen holds a tenth of the table.
    assert profile.misses(10**6, 1000) == pytest.approx(900, rel=0.03)


def test_a_table_of_which_few_rows_are_used_needs_only_a_small_cache():
    ids = np.random.default_rng(0).integers(500, size=20_000) * 1000
    profile = Profile.from_batches({"a": 10**7}, [(len(ids), {"a": ids})])
    assert profile.misses(1000, 100) < 1 < 40 < profile.misses(250, 100)


def test_memory_does_not_grow_with_the_sample():
    def peak(count):
        random = np.random.default_rng(0)
        batches = ((20_000, {"a": random.integers(2**40, size=20_000)}) for _ in range(count))
        tracemalloc.start()
        Profile.from_batches({"a": 2**40}, batches, tracked_rows=1000)
        highest = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return highest

    assert peak(200) < 1.2 * peak(2)


def test_pruned_and_bad_ids_count_as_the_module_reads_them(tmp_path):
    batches = [(2, {"a": [-1, 0, 99, -7]}), (2, {"a": []})]
    profile = Profile.from_batches({"a": 10, "unused": 5}, batches)
    assert (profile.tables["a"].ids_per_example, profile.tables["a"].seen_rows) == (0.75, 1)
    assert profile.misses(1, 8, ["unused"]) == pytest.approx(0, abs=1e-6)
    profile.save(tmp_path / "new" / "profile.json")
    assert Profile.load(tmp_path / "new" / "profile.json") == profile


def test_bad_samples_and_files_are_named(tmp_path):
    with pytest.raises(ValueError, match="no examples"):
        Profile.from_batches({"a": 1}, [])
    with pytest.raises(ValueError, match="table 'b', which does not exist"):
        Profile.from_batches({"a": 1}, [(1, {"b": [0]})])
    (tmp_path / "p.json").write_text('{"version": 1, "examples": 3, "tab')
    with pytest.raises(ValueError, match=r"p\.json is not a valid profile"):
        Profile.load(tmp_path / "p.json")
