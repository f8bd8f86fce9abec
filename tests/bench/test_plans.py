import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from planners import Costs, Hardware
from sharded_tbe.bench.command import app
from sharded_tbe.bench.plan_calibrate import PROBES, Probe, fit, probe_plan


def bench(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def test_the_planner_bench_reports_its_problem():
    assert "Planned 40 tables" in bench("planner", "--tables", 40, "--ranks", 16)


def test_calibration_recovers_the_times_of_another_device():
    other = Costs(module_ms=0.1, id_ns=0.3, hbm_gb_s=900, host_row_ns=30, host_gb_s=20, overlap=0.9)
    plans = [probe_plan(shape, 4_000_000, 1, Hardware(hbm=1, host=1))[1] for shape in PROBES]
    probes = [Probe("", plan, 0) for plan in plans]
    probes = [replace(probe, measured_ms=probe.predicted_ms(other)) for probe in probes]
    assert all(p.predicted_ms(Costs()) == pytest.approx(p.plan.step_ms) for p in probes)
    fitted = fit(probes, Costs())
    for probe in probes:
        assert probe.predicted_ms(fitted) == pytest.approx(probe.measured_ms, rel=0.03)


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
