import json

import pytest
import torch
from typer.testing import CliRunner

from sharded_tbe.bench.command import app
from sharded_tbe.bench.harness.workloads import workload
from sharded_tbe.bench.tables import sides
from sharded_tbe.bench.tables.results import Report, Result

SMALL = ["--max-rows=3000", "--batch-size=8", "--rounds=2", "--steps=2", "--warmup=2"]


@pytest.fixture
def bench(tmp_path):
    def run(*options, device="cpu"):
        path = tmp_path / "new" / "results.json"
        done = CliRunner().invoke(
            app, [*SMALL, f"--device={device}", f"--json={path}", *options], catch_exceptions=False
        )
        return done, {r.workload.name: r for r in Report.load(path).results}

    return run


@pytest.fixture
def fbgemm():
    pytest.importorskip("torchrec")


def assert_counts_the_fastest_mode(figures):
    assert list(figures.modes_ms) == ["pipeline", "lru", "lfu"]
    assert figures.modes_ms[figures.settings["cache"]] == min(figures.modes_ms.values())


def test_the_sides_agree_in_hbm(bench, fbgemm):
    done, results = bench("-w", "dcn,dcn-fp16,seq-d8,mixed-200,dcn-vbe,dcn-weighted")
    assert done.exit_code == 0, done.output
    assert len(results) == 6
    for result in results.values():
        ours, theirs = result.sides["ours"], result.sides["fbgemm"]
        assert set(result.differences) == {"outputs", "rows"}
        assert result.ratio == theirs.step_ms.median / ours.step_ms.median
        assert result.forward_ratio == theirs.forward_ms.median / ours.forward_ms.median
        assert f"{ours.step_ms.median:.3f}" in done.stdout
    assert "Over 6 workloads in HBM, step: geometric mean" in done.stdout


def test_dynamic_tables_agree_with_static_ones(bench, fbgemm, device):
    done, results = bench("-w", "dynamic", "--batch-size=4", "--warmup=8", device=device)
    assert done.exit_code == 0, done.output
    evicting, cached = results.values()
    assert list(evicting.sides) == ["ours", "fbgemm" if device == "cuda" else "static"]
    assert evicting.sides["ours"].keymap_per_step["evictions"] > 0
    assert cached.sides["ours"].keymap_per_step["evictions"] == 0
    assert (
        cached.ratio == cached.sides["static"].step_ms.median / cached.sides["ours"].step_ms.median
    )
    assert set(evicting.differences) == set(cached.differences) == {"outputs", "rows"}
    assert "Our key map, for each step" in done.stdout


def test_ids_that_are_turned_away_fail_the_run(bench):
    done, results = bench("-w", "dcn-dynamic", "--alone", "--batch-size=64")
    assert done.exit_code == 1 and "found no room" in results["dcn-dynamic"].error


def test_the_sides_agree_on_host_tables_when_fbgemm_is_reused(bench, fbgemm, device):
    done, results = bench("-w", "dcn-uvm,dcn-cache-5%,dcn-drift,dcn-miss-0", device=device)
    assert done.exit_code == 0, done.output
    _, small, drift, no_misses = (r.sides for r in results.values())
    assert small["fbgemm"].build_seconds == drift["fbgemm"].build_seconds
    assert small["ours"].cache_bytes < drift["ours"].cache_bytes
    assert drift["ours"].cache_per_step["requested_ids"] == 8 * 152
    assert drift["ours"].cache_per_step["unique_misses"] > 0
    assert no_misses["ours"].cache_per_step["unique_misses"] == 0
    if device == "cuda":
        for pair in (small, drift):
            assert_counts_the_fastest_mode(pair["fbgemm"])
            assert pair["ours"].cache_bytes < pair["fbgemm"].cache_bytes
            assert all(side.peak_hbm_bytes > side.cache_bytes for side in pair.values())


def test_options_reach_both_sides(bench, fbgemm):
    options = "--pooling=mean --dim=12 --ids-per-bag=3 --skew=0 --optimizer=sgd --id-type=int64"
    done, results = bench(*options.split())
    assert done.exit_code == 0, done.output
    chosen = results["dcn"].workload
    assert (chosen.pooling, chosen.skew, chosen.optimizer) == ("mean", 0, "sgd")
    assert (chosen.features[0].dim, chosen.id_type, results["dcn"].ids) == (12, "int64", 26 * 8 * 3)


def test_a_side_that_skips_a_timed_step_fails_the_run(bench, fbgemm, monkeypatch):
    def train(self, batches, gradient):
        return sides.Side.train(self, batches[-1:], gradient)

    monkeypatch.setattr(sides.Ours, "train", train)
    done, results = bench()
    assert done.exit_code == 1
    assert "differ" in results["dcn"].error
    assert "dcn FAILED" in done.stdout


def test_nan_is_a_difference():
    result = Result(workload=workload("dcn"))
    result.check("rows", torch.tensor([float("nan")]), torch.ones(1), 0.1)
    result.check("rows", torch.ones(1), torch.ones(1), 0.1)
    assert "rows differ" in result.error


def test_one_failure_does_not_lose_the_others(bench, fbgemm):
    done, results = bench("-w", "dcn-adam", "-w", "seq-d8")
    assert done.exit_code == 1
    assert "--alone" in results["dcn-adam"].error
    assert results["seq-d8"].ratio > 0


def test_alone_with_a_profile_as_json_on_standard_output():
    options = [
        *SMALL,
        "--device=cpu",
        "-w",
        "dcn-adam",
        "--dim=3",
        "--alone",
        "--profile",
        "--json=-",
    ]
    done = CliRunner().invoke(app, options, catch_exceptions=False)
    [result] = json.loads(done.stdout)["results"]
    assert (list(result["sides"]), result["ratio"], result["error"]) == (["ours"], None, None)
    assert result["sides"]["ours"]["kernels"][0]["name"] in done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("mode", sides.CACHE_MODES, ids=lambda mode: mode.name)
def test_each_of_fbgemms_cache_modes_has_its_size_and_agrees(bench, fbgemm, monkeypatch, mode):
    monkeypatch.setattr("sharded_tbe.bench.tables.fbgemm.CACHE_MODES", [mode])
    done, results = bench("-w", "dcn-cache-20%,dcn-cached", device="cuda")
    assert done.exit_code == 0, done.output
    for result in results.values():
        slots, rows = sides.cache_sets(result.workload) * 32, 6 * 3000
        bookkeeping = {"pipeline": 20 * slots, "lru": 16 * slots, "lfu": 8 * (slots + rows + 1)}
        expected = 512 * slots + 4 * rows + bookkeeping[mode.name]
        assert result.sides["fbgemm"].cache_bytes == expected


def test_a_whole_model_agrees_with_stock_torchrec(bench, fbgemm, device):
    done, results = bench("-w", "models", "--dim=8", device=device)
    assert done.exit_code == 0, done.output
    if device == "cuda":
        assert_counts_the_fastest_mode(results["dlrm-cached"].sides["fbgemm"])
    else:
        assert all(r.differences["predictions"] < 1e-3 for r in results.values())
    assert results["dlrm-cached"].sides["ours"].cache_per_step["unique_ids"] > 0
    assert "A whole step behind the cache" in done.stdout


def test_a_whole_step_behind_the_cache_equals_one_in_hbm(bench):
    done, results = bench("-w", "compiled", "--dim=8", "--prefetch=3")
    assert done.exit_code == 0, done.output
    result = results["dlrm-compiled"]
    assert result.differences == {"outputs": 0} and result.workload.prefetch == 3
    assert result.sides["ours"].cache_per_step["unique_misses"] > 0
    assert result.sides["hbm"].cache_bytes == 0


def test_the_figure_shows_the_measured_times(bench, tmp_path):
    _, results = bench("-w", "dcn-cache-5%,dcn-cache-20%", "--alone")
    picture = tmp_path / "cache.svg"
    arguments = ["figure", str(tmp_path / "new" / "results.json"), str(picture)]
    CliRunner().invoke(app, arguments, catch_exceptions=False)
    for result in results.values():
        assert f"<!-- {result.sides['ours'].step_ms.median:.1f} -->" in picture.read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not the output of"),
        ('{"format_version": 2, "machine": {}}', "format_version"),
        ('\ufeff{"machine": {}}', "under two cache sizes"),
    ],
)
def test_the_figure_refuses_other_files(tmp_path, text, message):
    path = tmp_path / "results.json"
    path.write_text(text, "utf-8")
    with pytest.raises(ValueError, match=f"results.json.*{message}"):
        CliRunner().invoke(app, ["figure", str(path), "x.svg"], catch_exceptions=False)
