import io
import re

import pytest
from rich.console import Console

from planners import Hardware, TableSpec, Training, make_plan, print_plan
from planners.model.problem import Problem
from planners.report import write_report
from planners.report.charts import budget_sweep

NAMES = ["<script>x</script>", "[red]$\\frac$", "_用户"]
TABLES = [TableSpec(name=name, rows=10**7, dim=32, ids_per_bag=9, skew=1.1) for name in NAMES]
ARGUMENTS = TABLES, Hardware(hbm="1GiB", host="8GiB"), Training(batch_size=4096)


def test_the_report_stands_alone_and_names_stay_text(tmp_path):
    write_report(make_plan(*ARGUMENTS), tmp_path / "plan.html")
    page = (tmp_path / "plan.html").read_text()
    assert page.count("<svg") == 3
    assert "<script" not in page
    assert "<td>&lt;script&gt;x&lt;/script&gt;</td>" in page
    assert all(page.count(name) == 2 for name in NAMES[1:])  # in the table, and in the legend
    assert not re.search(r'(src|href)="[^#]|url\([^#]', page)


def test_the_budget_chart_runs_from_this_plan_to_all_in_hbm():
    plan = make_plan(*ARGUMENTS)
    steps = budget_sweep(plan, Problem(*ARGUMENTS))
    roomy = make_plan(TABLES, Hardware(hbm="1TiB", host=0), ARGUMENTS[2])
    assert steps[2**30] == pytest.approx(plan.step_ms, rel=1e-4)
    assert steps[min(steps)] > plan.step_ms > steps[max(steps)] == roomy.step_ms


def test_the_printed_plan_has_each_reason_and_no_markup():
    plan, console = make_plan(*ARGUMENTS), Console(file=io.StringIO(), width=200)
    print_plan(plan, console)
    lines = console.file.getvalue().splitlines()
    for name, table in plan.tables.items():
        assert any(line.startswith(name) and table.reason in line for line in lines)
