"""What the planner is told of a job."""

from pathlib import Path

import pytest
import torch
from torch import nn

from sharded_tbe.jobs.loading import job_as_yaml, load_job
from sharded_tbe.jobs.models import build_model
from sharded_tbe.jobs.plan import plan_job
from sharded_tbe.jobs.planning.dense import measure_dense

CONFIGS = Path(__file__).resolve().parents[3] / "configs"
CPU = torch.device("cpu")


def job_of(tmp_path, tables="{a: {rows: 10}}", *overrides):
    path = tmp_path / "job.yaml"
    path.write_text(
        f"data: {{format: synthetic}}\nplanner: {{sample_batches: 0}}\ntables: {tables}"
    )
    return load_job(path, list(overrides))


class Wide(nn.Module):
    """A user's model with one hidden layer, which may read a value of its input."""

    def __init__(self, dense_inputs, dims, width, reads_values=False):
        super().__init__()
        self.reads_values = reads_values
        self.first, self.last = nn.Linear(sum(dims.values()), width), nn.Linear(width, 1)

    def forward(self, dense, pooled):
        hidden = self.first(pooled)
        if self.reads_values:
            hidden = hidden / (1 + hidden.abs().max().item())
        return self.last(hidden)


def wide_job(tmp_path, options):
    model = f"model.type={__name__}:Wide", f"model.options={options}"
    return job_of(tmp_path, "{a: {rows: 10}}", *model)


def test_a_model_larger_than_any_machine_is_measured(tmp_path):
    width = 10**11
    size = measure_dense(wide_job(tmp_path, f"{{width: {width}}}"), may_allocate=False)
    assert size.parameter_bytes == 4 * (18 * width + 1)
    assert size.flops == 3 * 2 * 17 * width
    assert size.activation_bytes == 4 * (16 + width)
    built_in = job_of(tmp_path, "{a: {rows: 10}}", "model.top=[1000000,1000000]")
    with pytest.raises(ValueError, match=r"the dense model 1\d\.\d TiB"):
        plan_job(built_in, 1, CPU)


@pytest.mark.parametrize("reads_values", [False, True])
def test_shapes_alone_give_the_size_of_the_real_model(tmp_path, reads_values):
    job = wide_job(tmp_path, f"{{width: 1100000, reads_values: {reads_values}}}")
    assert measure_dense(job, may_allocate=False) == measure_dense(job, may_allocate=True)


@pytest.mark.parametrize("config", sorted(path.stem for path in CONFIGS.glob("*.yaml")))
def test_every_shipped_job_is_planned_with_its_model(config):
    budgets = "planner.sample_batches=0", "planner.hbm=72GiB", "planner.host=1TiB"
    job = load_job(CONFIGS / f"{config}.yaml", list(budgets))
    plan = plan_job(job, 2, torch.device("cuda"))
    parameters = sum(each.nbytes for each in build_model(job).parameters())
    assert plan.training.dense.gradient_bytes == parameters
    assert plan.ranks[0].dense_bytes > 3 * parameters
    assert 0 < plan.examples_per_s < 1e3 * job.data.batch_size / plan.step_ms


def test_too_many_tables_are_refused_before_the_model_is_built(tmp_path, monkeypatch):
    monkeypatch.setattr("planners.model.problem.MAX_TABLES", 1)
    job = job_of(tmp_path, "{a: {rows: 10}, b: {rows: 10}}", "model.type=nowhere:Model")
    with pytest.raises(ValueError, match="1 to 1 tables, not 2"):
        plan_job(job, 1, CPU)


def test_a_stated_speed_of_the_dense_model_sets_the_examples_a_second(tmp_path):
    job = job_of(tmp_path, "{a: {rows: 10}}", "planner.dense_examples_per_s=10240")
    plan = plan_job(job, 1, CPU)
    assert plan.dense_ms == pytest.approx(100)
    assert plan.examples_per_s == pytest.approx(1024e3 / (100 + plan.step_ms))
    assert plan_job(job, 3, CPU).examples_per_step == 1024, "padding is no example"


def test_a_dynamic_table_has_its_key_map_and_its_own_ids(tmp_path):
    tables = "{a: {capacity: 100000, admit_after: 2, admission_counters: 50}, b: {rows: 100000}}"
    plan = plan_job(job_of(tmp_path, tables, "planner.sample_batches=2"), 1, CPU)
    assert plan.ranks[0].keymap_bytes == 28 * 100_000 + 8 * 50
    a, b = plan.tables.values()
    assert a.distinct_rows == pytest.approx(b.distinct_rows, rel=0.2)


def test_a_sequence_has_a_vector_for_each_position(tmp_path):
    tables = "{item: {rows: 1000, features: [item, history]}}"
    history = "data.features.history={sequence: true, max_length: 20, ids_per_bag: 20}"
    job = job_of(tmp_path, tables, history, "model.type=din", "planner.tables.item.ids_per_bag=3")
    plan = plan_job(job, 1, CPU)
    assert plan.tables["item"].ids == pytest.approx(1024 * 2 * 3)
    assert plan.ranks[0].batch_bytes > 2 * 1024 * 21 * 16 * 4


def test_each_learning_rate_is_another_module_to_queue(tmp_path):
    def issue_ms(tables):
        return plan_job(job_of(tmp_path, tables), 1, CPU).ranks[0].issue_ms

    one = issue_ms("{a: {rows: 10}, b: {rows: 10}}")
    assert issue_ms("{a: {rows: 10}, b: {rows: 10, lr: 0.123}}") == 2 * one


@pytest.mark.parametrize(
    ("stated", "depth"),
    [
        ([], 11),
        (["train.prefetch=1"], 1),
        (["train.prefetch=3"], 3),
        (["train.deep_prefetch=false"], 1),
    ],
)
def test_a_stated_prefetch_is_kept_also_in_the_resolved_config(tmp_path, stated, depth):
    job = job_of(
        tmp_path,
        "{a: {rows: 50000000, dim: 128}}",
        *("data.batch_size=8192", "planner.hbm=4GiB", "planner.host=64GiB"),
        "planner.tables.a={ids_per_bag: 100, skew: 1.05}",
        *stated,
    )
    resolved = tmp_path / "resolved.yaml"
    resolved.write_text(job_as_yaml(job))
    for each in job, load_job(resolved):
        assert plan_job(each, 1, torch.device("cuda")).training.prefetch == depth
