import json
from dataclasses import replace

import numpy as np
import pytest
import yaml
from typer.testing import CliRunner

from planners import Costs, Hardware
from planners.hardware import CPU_COSTS
from sharded_tbe.bench.command import app
from sharded_tbe.bench.planner.calibrate import RIGS, Probe, fit, probe_plans
from sharded_tbe.bench.planner.links import peers_by_link
from tests.distributed.launch import torchrun

pytestmark = pytest.mark.slow


def bench(*arguments, exit_code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


def test_the_planner_bench_reports_its_problem():
    assert "Planned 40 tables" in bench("planner", "--tables", 40, "--ranks", 16)


def probes(host="100GB"):
    hardware = Hardware(hbm=1, host=host)
    plans = [plan for rig in RIGS for _, plan in probe_plans(rig, 4_000_000, 1, hardware)]
    return [Probe("", plan, plan.step_ms) for plan in plans]


def test_calibration_recovers_the_constants_of_another_device():
    other = Costs(module_ms=0.5, id_ns=0.3, hbm_gb_s=900, host_page_ns=70, host_gb_s=25)
    other = other.model_copy(update={"keymap_ms": 0.8, "keymap_id_ns": 0.1})
    assert all(p.predicted_ms(Costs()) == pytest.approx(p.measured_ms) for p in probes())
    timed = [replace(probe, measured_ms=probe.predicted_ms(other)) for probe in probes()]
    fitted = fit(timed, Costs())
    for probe in timed:
        assert probe.predicted_ms(fitted) == pytest.approx(probe.measured_ms, rel=0.03)
    for name in "module_ms", "id_ns", "hbm_gb_s", "host_gb_s", "keymap_ms":
        assert getattr(fitted, name) == pytest.approx(getattr(other, name), rel=0.15)


def test_probes_that_all_take_the_same_time_give_bounded_constants():
    fitted = fit([replace(probe, measured_ms=0.9) for probe in probes()], Costs())
    for name, value in fitted:
        assert 0.099 <= value / getattr(Costs(), name) <= 10.1


def test_a_device_on_which_nothing_overlaps_gets_constants_that_jobs_accept():
    serial = Costs(overlap=0, contention=1)
    timed = [replace(probe, measured_ms=probe.predicted_ms(serial)) for probe in probes()]
    assert 0.8 < Costs(**fit(timed, Costs()).model_dump()).contention <= 1


def test_each_part_of_a_step_is_by_far_the_longest_in_some_probes():
    ranks = [probe.plan.ranks[0] for probe in probes()]
    parts = np.array([[rank.issue_ms, rank.lookup_ms, rank.transfer_ms] for rank in ranks])
    assert ((parts > 1.5 * np.median(parts, 1, keepdims=True)).sum(0) >= 3).all()
    assert max(rank.host_bytes for rank in ranks) > 3e9 * Costs().host_reach_gb


def test_probes_leave_half_of_a_small_host_free():
    assert 5e9 < max(probe.plan.ranks[0].host_bytes for probe in probes("12GB")) <= 6e9


def test_calibration_writes_costs_that_load(tmp_path):
    quick = "--rows", 2000, "--warmup", 1, "--rounds", 1, "--steps", 1
    bench("calibrate", "--device", "cpu", "--out", tmp_path / "costs.yaml", *quick)
    costs = yaml.safe_load((tmp_path / "costs.yaml").read_text())["planner"]["costs"]
    assert Costs(**costs).id_ns != CPU_COSTS.id_ns
    assert costs["float32_tflop_s"] > 0
    assert "intra_host_gb_s" not in costs, "one process cannot measure a link"


def test_calibration_under_torchrun_measures_the_all_to_all(tmp_path):
    options = "--device", "cpu", "--links-only", "--rounds", 1, "--out", tmp_path / "costs.yaml"
    done = torchrun(2, "-m", "sharded_tbe", "bench", "calibrate", *options)
    assert done.returncode == 0, done.stderr[-4000:]
    assert done.stdout == (tmp_path / "costs.yaml").read_text()
    costs = Costs(**yaml.safe_load(done.stdout)["planner"]["costs"])
    assert costs.model_fields_set == {"intra_host_gb_s"}
    # What the file leaves out stays as it is for the device.
    assert Hardware.detect(device="cpu", costs=costs).costs.id_ns == CPU_COSTS.id_ns
    with pytest.raises(ValueError, match="--links-only needs torchrun"):
        bench("calibrate", *options)


def test_each_link_is_measured_with_its_own_peers():
    assert peers_by_link(2, 6, 2) == {"intra_host_gb_s": [3], "inter_host_gb_s": [0, 1, 4, 5]}
    assert peers_by_link(0, 2, 1) == {"inter_host_gb_s": [1]}


def test_predictions_that_are_off_fail_the_check(tmp_path, device):
    (tmp_path / "costs.yaml").write_text("planner: {costs: {module_ms: 100000}}")
    options = ["--device", device, "--max-rows", 2000, "--batch-size", 16, "--warmup", 1]
    options += ["--rounds", 1, "--steps", 1, "--costs", tmp_path / "costs.yaml"]
    chosen = "-w", "seq-d32,dcn-adam,dcn-cached,dcn-dynamic", "--json", tmp_path / "rows.json"
    assert "0 of 4 predictions" in bench("predictions", *options, *chosen, exit_code=1)
    rows = json.loads((tmp_path / "rows.json").read_text())
    assert [row["measured_misses"] > 0 for row in rows] == [False, False, True, False]
    assert "1 of 1" in bench("predictions", *options, "-w", "seq-d8", "--tolerance", 10**12)
    with pytest.raises(ValueError, match="dcn-vbe: the planner cannot describe"):
        bench("predictions", *options, "-w", "dcn-vbe")


def test_plans_run_beside_the_stock_planners(tmp_path, device):
    pytest.importorskip("torchrec")
    (tmp_path / "costs.yaml").write_text("planner: {costs: {module_ms: 1000}}")
    rows, batch_size = (20_000, 16) if device == "cpu" else (300_000, 512)
    size = "--max-rows", rows, "--batch-size", batch_size, "--percent", 50, "--device", device
    files = "--costs", tmp_path / "costs.yaml", "--json", tmp_path / "plans.json"
    output = bench("plans", *size, *files, "--warmup", 2, "--rounds", 1, "--steps", 2)
    rows = json.loads((tmp_path / "plans.json").read_text())
    assert [row["planner"] for row in rows] == ["ours", "stock default", "stock dynamic"]
    assert "geometric mean" in output
    for row in rows:
        assert row["predicted_ms"] > 1000
        assert row["measured_misses"] > 0
        assert row["predicted_hbm_bytes"] <= row["budget_bytes"]
        if device == "cuda":
            assert row["measured_hbm_bytes"] == pytest.approx(row["predicted_hbm_bytes"], rel=0.1)
