import pytest
import torch

from sharded_tbe.bench.serving.load import Load, measure_load, show_load


@pytest.mark.slow
def test_both_servers_are_timed_in_both_encodings_and_agree(device, capsys):
    pytest.importorskip("torchrec")
    load = Load(clients=3, rows=5, seconds=0.4, rounds=1, max_table_rows=300, dim=8, hidden=(8,))
    report = measure_load(torch.device(device), load)
    assert [result["encoding"] for result in report["results"]] == ["json", "binary"]
    for result in report["results"]:
        ours, *plain = result["sides"].values()
        best = max(side["requests_per_second"] for side in plain)
        assert result["ratio"] == ours["requests_per_second"] / best
        assert all(0 < side["p50_ms"] <= side["p99_ms"] for side in (ours, *plain))
        # FBGEMM's CUDA kernels scale each value in fp16.
        assert result["largest_difference"] < (1e-4 if device == "cuda" else 1e-5)
    show_load(report)
    assert "plain in threads" in capsys.readouterr().out
