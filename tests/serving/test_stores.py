"""The GPU's store under Triton's interpreter, its cache, and both stores against FBGEMM."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from sharded_tbe.serving import Lookup, export_tables
from sharded_tbe.serving.files import Snapshot
from sharded_tbe.serving.quantize import BITS
from sharded_tbe.serving.stores import admission, cpu
from tests.serving.oracle import pooled, random_request, random_weights, stored


@pytest.mark.slow
def test_the_kernels_pass_under_the_interpreter():
    names = "mixed_widths or admitted or bad_ids or bad_offsets or log_follows or catching_up"
    names += " or without_a_row"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-m", "not gpu", "-k", names, Path(__file__).parent],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout[-3000:]


@pytest.mark.parametrize("precision", BITS)
def test_mixed_widths_poolings_and_pruning(tmp_path, where, precision):
    weights = random_weights({"a": (30, 70), "b": (9, 3), "c": (5, 3), "empty": (0, 3)})
    modes, keep = {"b": "mean"}, {"b": torch.arange(1, 9, 2)}
    path = export_tables(tmp_path / "e", weights, precision, keep=keep, pooling=modes)
    tables = list(stored(path).values())
    indices, offsets = random_request([30, 9, 5, 0], 3, longest=6)
    scales = torch.linspace(-1, 1, len(indices))
    expected = pooled(tables, ["sum", "mean", "sum", "sum"], indices, offsets, scales)
    lookup = Lookup(path, **where)
    torch.testing.assert_close(lookup(indices, offsets, scales).cpu(), expected)
    request = random_request([9, 5], 3, seed=1)
    sequences = Lookup(path, features=["b", "c"], pooling="none", **where)
    torch.testing.assert_close(
        sequences(*request).cpu(), pooled(tables[1:3], ["none"] * 2, *request)
    )
    assert lookup.bounds_errors() == sequences.bounds_errors() == {}


@pytest.mark.parametrize("precision", ["fp16", "int4"])
def test_the_cpus_blocks_change_no_result(tmp_path, precision, monkeypatch):
    weights = random_weights(dict.fromkeys("abcde", (20, 4)))
    path = export_tables(tmp_path / "e", weights, precision, pooling={"c": "mean"})
    request = random_request([20] * 5, 6, longest=5)
    scales = torch.linspace(-1, 1, len(request[0]))
    monkeypatch.setattr(cpu, "_BLOCK_VALUES", 2 * 6 * 4)  # Two features at a time.
    monkeypatch.setattr(cpu, "_WIDENED_VALUES", 3 * 4)  # Fewer rows than some bags have.
    modes = ["mean" if name == "c" else "sum" for name in weights]
    expected = pooled(list(stored(path).values()), modes, *request, scales)
    torch.testing.assert_close(Lookup(path, "cpu")(*request, scales), expected)


def test_large_requests_are_admitted_at_once_and_small_ones_together(tmp_path, where, monkeypatch):
    if where.get("placement") != "cached":
        pytest.skip("needs a cache")
    monkeypatch.setattr(admission, "LARGE_REQUEST_IDS", 8)
    monkeypatch.setattr(admission, "MOST_WAITING_REQUESTS", 2)
    path = export_tables(tmp_path / "e", random_weights({"a": (100, 8)}))
    lookup, table = Lookup(path, cache_fraction=0.1, **where), stored(path)["a"]

    def host_reads(*requests):
        lookup.reset_cache_stats()
        for ids in map(torch.tensor, requests):
            torch.testing.assert_close(lookup(ids, torch.arange(len(ids) + 1)).cpu(), table[ids])
        return lookup.cache_stats().conflict_misses

    assert host_reads([*range(8)]) == 0
    assert host_reads([50], [50], [50], [50]) == 2
    assert host_reads([*range(60, 90)]) == 20  # There are ten slots.


@pytest.mark.parametrize("precision", BITS)
def test_lookups_equal_fbgemms(tmp_path, where, precision):
    fbgemm = pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_inference")
    weights = random_weights({"a": (300, 16), "b": (40, 128)})
    export = Snapshot(export_tables(tmp_path / "e", weights, precision))
    kind = fbgemm.SparseType(precision), fbgemm.EmbeddingLocation.HOST
    peer = fbgemm.IntNBitTableBatchedEmbeddingBagsCodegen(
        [(name, *rows.shape, *kind) for name, rows in weights.items()],
        device="cpu",
        output_dtype=fbgemm.SparseType.FP32,
    )
    peer.initialize_weights()
    for name, (rows, _) in zip(weights, peer.split_embedding_weights(False), strict=True):
        ((_, packed),) = export.parts(name)
        rows[:, : packed.size(1)] = packed
    request = random_request([300, 40], 50, longest=9)
    output = Lookup(export.path, **where)(*request).cpu()
    torch.testing.assert_close(output, peer(*request), rtol=1e-5, atol=1e-5)
