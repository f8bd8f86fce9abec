import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sharded_tbe.serving import Lookup, export_delta, export_tables
from sharded_tbe.serving.quantize import BITS
from tests.serving.oracle import random_request, random_weights

SHAPES = {"user": (200, 10), "item": (200, 32)}
EVERY_ROW = torch.arange(200).repeat(3), torch.arange(601)
FEATURES = {"a": "user", "b": "item", "c": "item"}


@pytest.mark.parametrize("precision", BITS)
@settings(max_examples=8)
@given(
    changes=st.lists(
        st.dictionaries(st.sampled_from(list(SHAPES)), st.integers(0, 300)), max_size=4
    ),
    pruned=st.lists(st.sampled_from(list(SHAPES))),
    cache_fraction=st.sampled_from([0.1, 1.0]),
)
def test_an_export_plus_its_deltas_is_a_fresh_export(
    where, precision, changes, pruned, cache_fraction
):
    weights, generator = random_weights(SHAPES), torch.Generator().manual_seed(1)
    options = {"keep": dict.fromkeys(pruned, torch.arange(1, 200, 3)), "features": FEATURES}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        newest = export_tables(folder / "first", weights, precision, **options)
        lookup = Lookup(newest, cache_fraction=cache_fraction, **where)
        for step, counts in enumerate(changes, 1):
            lookup(*EVERY_ROW)
            lookup(*random_request([200] * 3, 20, step))
            changed = {t: torch.randint(200, [n], generator=generator) for t, n in counts.items()}
            for table, ids in changed.items():
                weights[table][ids] += 1
            newest = export_delta(folder / "deltas", weights, changed, after=newest, step=step)
            lookup.apply_delta(newest)
            fresh = Lookup(
                export_tables(folder / "fresh", weights, precision, **options), where["device"]
            )
            assert torch.equal(lookup(*EVERY_ROW), fresh(*EVERY_ROW))
            assert lookup.step == step


@pytest.fixture
def chain(tmp_path):
    """An export and three deltas; every value in version n is n."""
    paths = []
    for step in range(4):
        weights = {name: torch.full(shape, float(step)) for name, shape in SHAPES.items()}
        options = {"dense": {"bias": torch.tensor(step)}, "step": step}
        if step:
            changed = dict.fromkeys(SHAPES, torch.arange(200))
            paths.append(
                export_delta(tmp_path / "deltas", weights, changed, after=paths[-1], **options)
            )
        else:
            paths.append(export_tables(tmp_path / "export", weights, features=FEATURES, **options))
    return paths


def version(lookup):
    (value,) = lookup(*EVERY_ROW).unique().tolist()
    return value


def test_catching_up_with_a_folder(chain, where):
    with torch.inference_mode():
        lookup = Lookup(chain[0], **where)
        assert version(lookup) == 0
    lookup.apply_delta(chain[1])
    assert [lookup.apply_deltas(chain[1].parent) for _ in range(2)] == [2, 0]
    assert version(lookup) == lookup.step == lookup.dense_state["bias"] == 3


def test_a_delta_out_of_order_is_refused(chain):
    lookup = Lookup(chain[0], "cpu")
    with pytest.raises(ValueError, match=r"out of order: it follows version 1 .* at version 0"):
        lookup.apply_delta(chain[2])
    lookup.apply_delta(chain[1])
    with pytest.raises(ValueError, match="out of order"):
        lookup.apply_delta(chain[1])
    shutil.rmtree(chain[2])
    with pytest.raises(ValueError, match="out of order"):
        lookup.apply_deltas(chain[3].parent)
    assert version(lookup) == 1


def test_a_delta_from_another_branch_is_refused(chain, tmp_path):
    lookup = Lookup(chain[0], "cpu")
    lookup.apply_delta(export_delta(tmp_path / "branch", {}, {}, after=chain[0], step=1))
    with pytest.raises(ValueError, match="out of order"):
        lookup.apply_delta(chain[2])


def test_a_delta_for_another_model_is_refused(chain, tmp_path):
    lookup = Lookup(export_tables(tmp_path / "other", random_weights(SHAPES)), "cpu")
    with pytest.raises(ValueError, match="for another model"):
        lookup.apply_delta(chain[1])
    with pytest.raises(ValueError, match="for another model"):
        lookup.apply_deltas(chain[1].parent)


def test_exports_and_deltas_are_not_confused(chain):
    with pytest.raises(ValueError, match="is a delta, not an export"):
        Lookup(chain[1], "cpu")
    with pytest.raises(ValueError, match="is an export, not a delta"):
        Lookup(chain[0], "cpu").apply_delta(chain[0])
    with pytest.raises(ValueError, match="not a folder of deltas"):
        Lookup(chain[0], "cpu").apply_deltas(chain[1])


def test_a_truncated_delta_changes_nothing(chain):
    lookup, file = Lookup(chain[0], "cpu"), chain[1] / "table-0001-00000.safetensors"
    whole = file.read_bytes()
    file.write_bytes(whole[:-1])
    with pytest.raises(ValueError, match=r"table-0001-00000\.safetensors is truncated"):
        lookup.apply_delta(chain[1])
    assert version(lookup) == lookup.dense_state["bias"] == 0
    file.write_bytes(whole)
    lookup.apply_delta(chain[1])
    assert version(lookup) == 1


def test_lookups_on_other_threads_see_whole_versions(chain, where):
    lookup = Lookup(chain[0], **where)
    with ThreadPoolExecutor(1) as pool:
        updating, seen = pool.submit(lookup.apply_deltas, chain[1].parent), []
        while not updating.done():
            seen.append(version(lookup))
    assert updating.result() == version(lookup) == 3
    assert seen == sorted(seen)
