"""What runs on stock TorchRec runs on ours, and a TorchRec that has changed is noticed."""

import copy
import logging
from dataclasses import replace

import pytest
import torch

pytest.importorskip("torchrec")

from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode
from torchrec.distributed.batched_embedding_kernel import BaseBatchedEmbeddingBag
from torchrec.distributed.embedding_lookup import GroupedPooledEmbeddingsLookup
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.model_tracker.types import DeltaTrackerConfig, TrackingMode
from torchrec.optim.keyed import CombinedOptimizer
from torchrec.optim.warmup import WarmupOptimizer, WarmupPolicy, WarmupStage

from sharded_tbe import checkpoint
from sharded_tbe.distributed import embedding_modules
from tests.distributed.support import (
    ADAGRAD,
    Run,
    Spec,
    assert_close,
    batches_of,
    local_parts,
    stock_run,
)
from tests.distributed.test_sharders import world  # noqa: F401

# ruff: noqa: F811
SPECS = [Spec("a", placement="cached"), Spec("b", placement="cached"), Spec("c", dim=8)]
ELEMENTWISE = ADAGRAD | {"optimizer": EmbOptimType.EXACT_ADAGRAD}


@pytest.mark.parametrize("mode", ["ID_ONLY", "MOMENTUM_LAST", "MOMENTUM_DIFF", "ROWWISE_ADAGRAD"])
def test_the_delta_tracker_gives_what_it_gives_on_stock(world, mode):
    params = ELEMENTWISE if mode == "MOMENTUM_LAST" else ADAGRAD
    specs, results = [replace(spec, dim=16) for spec in SPECS], []
    for run in Run(world, specs, params), stock_run(world, specs, params):
        for lookup in run.model.module.sparse._lookups:
            for module in lookup.modules():
                if hasattr(module, "momentum1_host"):  # The tracker looks only where CUDA has it.
                    module.momentum1_dev = module.momentum1_host
        config = DeltaTrackerConfig(tracking_mode=TrackingMode[mode])
        tracker = run.model.init_torchrec_delta_tracker(config)
        for batch in batches_of(world, specs):
            run.train([batch])
            tracker.step()
        results.append(
            {name: (rows.ids, rows.states) for name, rows in tracker.get_unique().items()}
        )
    assert len(results[0]) == 3
    assert_close(*results)


@pytest.mark.parametrize("read", ["state_dict", "state", "copy"])
def test_a_wrapped_optimizer_shows_the_state_of_cached_rows(world, read):
    results = []
    for run in Run(world, SPECS, ELEMENTWISE), stock_run(world, SPECS, ELEMENTWISE):
        warm_up = WarmupOptimizer(run.model.fused_optimizer, [WarmupStage(WarmupPolicy.NONE, 9)])
        outer = CombinedOptimizer([warm_up])
        run.train(batches_of(world, SPECS))
        states = outer.state_dict()["state"] if read == "state_dict" else outer.state
        named = {}
        for state in states.values():
            named |= copy.copy(state) if read == "copy" else dict(state)
        results.append(local_parts({key: named[key] for key in named if "momentum" in key}))
    assert len(results[0]) == 3
    assert_close(*results)


def test_a_scheduler_of_the_fused_optimizer_resumes(world, tmp_path):
    def build():
        run = Run(world, SPECS)
        return run, torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 0.5)

    def train(run, schedule):
        for batch in batches_of(world, SPECS):
            run.train([batch])
            schedule.step()
        return run.weights()

    (first, schedule), (second, resumed) = build(), build()
    train(first, schedule)
    checkpoint.save(tmp_path / "x", first.model, first.optimizer, extra=schedule.state_dict())
    resumed.load_state_dict(checkpoint.load(tmp_path / "x", second.model, second.optimizer))
    assert_close(train(second, resumed), train(first, schedule), 0)


@pytest.mark.parametrize(("mode", "decay"), [("NONE", 0), ("L2", 0.1)])
def test_a_later_weight_decay_needs_a_mode(world, mode, decay):
    run = Run(world, SPECS, ADAGRAD | {"weight_decay_mode": WeightDecayMode[mode]})
    run.model.fused_optimizer.update_hyper_parameters({"weight_decay": 0.1})
    assert {module.optimizer.weight_decay for module in embedding_modules(run.model)} == {decay}


def test_settings_that_only_tune_fbgemm_get_one_log_line(world, caplog):
    tuning = {"use_experimental_tbe": True, "cache_reserved_memory": 1e9, "uvm_host_mapped": False}
    with caplog.at_level(logging.WARNING, "sharded_tbe"):
        tuned, plain = Run(world, SPECS, ADAGRAD | tuning), Run(world, SPECS)
    (line,) = [each.getMessage() for each in caplog.records if each.name.startswith("sharded_tbe")]
    assert line.endswith("do nothing here: cache_reserved_memory, use_experimental_tbe")
    assert_close(*(run.train(batches_of(world, SPECS)) for run in (tuned, plain)), 0)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (ShardedEmbeddingBagCollection, "_create_lookups"),
        (ShardedEmbeddingBagCollection, "_update_output_dist"),
        (GroupedPooledEmbeddingsLookup, "_create_embedding_kernel"),
        (GroupedPooledEmbeddingsLookup, "prefetch"),
        (BaseBatchedEmbeddingBag, "named_parameters_by_table"),
    ],
)
def test_a_hook_that_torchrec_has_renamed_fails_the_build(world, monkeypatch, owner, name):
    monkeypatch.setattr(owner, f"{name}_v2", getattr(owner, name), raising=False)
    monkeypatch.delattr(owner, name)
    with pytest.raises(ImportError, match=f"has no {name}"):
        Run(world, SPECS)


def test_a_hook_that_torchrec_no_longer_calls_fails_the_build(world, monkeypatch):
    stock = GroupedPooledEmbeddingsLookup
    build = stock.__init__

    def without_the_hook(lookup, *arguments, **keywords):
        lookup.__dict__["_create_embedding_kernel"] = stock._create_embedding_kernel.__get__(lookup)
        build(lookup, *arguments, **keywords)

    monkeypatch.setattr(stock, "__init__", without_the_hook)
    with pytest.raises(ImportError, match="without _create_embedding_kernel"):
        Run(world, [Spec("a")])
