"""Freezing, loss scaling, replicas and FSDP, on several ranks."""

import dataclasses
import inspect
import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchrec.distributed import model_parallel

from sharded_tbe import Table, TableBatchedEmbedding, checkpoint
from sharded_tbe.distributed import embedding_modules, get_sharders
from tests.distributed import support
from tests.distributed.cases.registry import GLOO, case
from tests.distributed.support import (
    ADAGRAD,
    LR,
    Run,
    Spec,
    assert_close,
    batches_of,
    collection,
    stock_run,
    three,
)

MIXED = [
    Spec("a", "row_wise", "cached"),
    Spec("b", "column_wise"),
    Spec("c", "row_wise", "cached"),
    Spec("d", "data_parallel"),
    Spec("e", "data_parallel"),
]


def changed_tables(run, batches):
    before = run.weights()
    run.train(batches)
    after = run.weights()
    return {key.split(".")[-2] for key, at in after if not after[key, at].equal(before[key, at])}


@case()
def tables_freeze_and_thaw_after_sharding(world):
    run, batches = Run(world, MIXED), batches_of(world, MIXED, steps=2)
    tables, changed = run.model.module.sparse.embedding_bags, []
    for name in "abd":
        tables[name].weight.requires_grad = False
    changed.append(changed_tables(run, batches))
    run.model.module.sparse.requires_grad_(False)
    changed.append(changed_tables(run, batches))
    run.model.requires_grad_(True)
    changed.append(changed_tables(run, batches))
    assert changed == [{"c", "e", "head"}, {"head"}, {*"abcde", "head"}]


@case()
def freezing_early_or_late_trains_the_rest_alike(world):
    sparse, batches = collection(MIXED), batches_of(world, MIXED)
    for name in "ad":
        sparse.embedding_bags[name].requires_grad_(False)
    early, late = Run(world, MIXED, sparse=sparse), Run(world, MIXED)
    for name in "ad":
        late.model.module.sparse.embedding_bags[name].requires_grad_(False)
    changed = [changed_tables(run, batches) for run in (early, late)]
    assert_close(early.weights(), late.weights())
    assert changed == [{"b", "c", "e", "head"}] * 2


@case()
def an_overflow_on_one_rank_skips_the_step_on_all(world):
    # Rank 1 has no shard of `b`, whose gradient overflows, and none at all of its sharding type.
    specs = [Spec("a", "row_wise", "cached"), Spec("b", home=0)]
    scaler = torch.amp.GradScaler(world.device.type)
    run, plain = Run(world, specs, grad_scaler=scaler), Run(world, specs)
    batches, scales = batches_of(world, specs, steps=3), []
    sgd = torch.optim.SGD(run.model.module.head.parameters(), LR)
    for step, batch in enumerate(batches):
        pooled = run.model.module.sparse(batch.to(world.device).features)
        loss = pooled["f_a"].sum() + pooled["f_b"].sum() * (torch.inf if step == 1 else 1)
        scaler.scale(loss + run.model.module.head.scale.sum() * 0).backward()
        scaler.step(sgd)
        scaler.update()
        scales.append(scaler.get_scale())
    for batch in batches[::2]:
        plain.model.module.sparse(batch.to(world.device).features).values().sum().backward()
    assert_close((run.weights(), run.fused_state()), (plain.weights(), plain.fused_state()))
    assert scales == [65536, 32768, 32768]


@case(backends=GLOO)
def only_tables_that_nothing_synchronizes_are_reported(world):
    class Replica(nn.Module):
        def __init__(self):
            super().__init__()
            self.tables = TableBatchedEmbedding([Table("t", 9, 4)], device="cpu")
            self.head = nn.Linear(4, 1)

        def forward(self):
            return self.head(self.tables(torch.tensor([1]), torch.arange(2))).sum()

    def warnings_of(work):
        with warnings.catch_warnings(record=True, action="always") as said:
            work()
        return sum("get_sharders" in str(each.message) for each in said)

    mesh = init_device_mesh("cpu", (world.size,))
    frozen = Replica()
    frozen.tables.requires_grad_(False)
    models = nn.parallel.DistributedDataParallel(Replica()), fully_shard(Replica(), mesh=mesh)
    counts = [warnings_of(lambda model=model: model().backward()) for model in (*models, frozen)]
    counts.append(warnings_of(lambda: Run(world, MIXED).train(batches_of(world, MIXED))))
    assert counts == [1, 1, 0, 0]


@case(backends=GLOO)
def fsdp_layers_and_their_optimizer_resume(world):
    mesh = init_device_mesh("cpu", (world.size,))

    def build(seed):
        torch.manual_seed(seed)
        layers = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 1))
        frozen = TableBatchedEmbedding([Table("t", 9, 4, frozen=True)], device="cpu")
        model = nn.ModuleDict({"tables": frozen, "layers": fully_shard(layers, mesh=mesh)})
        return model, torch.optim.Adam(model.parameters(), LR)

    def train(model, adam):
        for step in range(2):
            pooled = model["tables"](torch.tensor([step + world.rank]), torch.arange(2))
            model["layers"](pooled).sin().sum().backward()
            adam.step()
            adam.zero_grad()
        return {f"layers.{k}": v.full_tensor() for k, v in model["layers"].state_dict().items()}

    first, second = build(0), build(1)
    saved = train(*first)
    checkpoint.save(world.path("x"), *first)
    checkpoint.load(world.path("x"), *second)
    assert_close(train(*second), train(*first), 0)
    assert_close(checkpoint.Reader(world.path("x")).dense(), saved, 0)


def dmp_collection(world):
    """`DMPCollection` without the assertion that keeps it from the CPU, for two replicas."""
    scope = dict(vars(model_parallel))
    source = inspect.getsource(model_parallel.DMPCollection)
    exec(compile(source, "DMPCollection", "exec", optimize=1), scope)

    def build(module, env, device, plan, sharders):
        with mock.patch.dict(os.environ, LOCAL_WORLD_SIZE="1" if world.cuda else "4"):
            scope["get_local_size"] = lambda: len(set(world.devices))
            if not world.cuda:  # It gives every placement a device index, which CPU tensors lack.
                scope["_remote_device"] = lambda text: model_parallel._remote_device(text[:-2])
            return scope["DMPCollection"](
                module, device, plan, 4, 2, dist.group.WORLD, sharders=sharders
            )

    return build


@case("row_wise", ranks=(4,))
@case("table_wise", "column_wise", ranks=(4,), backends=GLOO)
def replicas_of_shards_match_torchrec(world, sharding):
    specs, batches = three(sharding), batches_of(world, three(sharding), steps=4)
    one_replica = dataclasses.replace(world, devices=world.devices[:2])
    with (
        mock.patch.object(support, "DistributedModelParallel", dmp_collection(world)),
        mock.patch.object(support, "plan_of", lambda _, s, f=support.plan_of: f(one_replica, s)),
    ):
        runs = Run(world, specs, ADAGRAD, sharders=get_sharders), stock_run(world, specs)
    results = []
    for run in runs:
        outputs = []
        for pair in batches[:2], batches[2:]:
            outputs += run.train(pair)
            run.model.sync()
        results.append((outputs, run.weights(), run.fused_state()))
    checkpoint.save(world.path("x"), runs[0].model)
    modules = embedding_modules(runs[0].model)
    sums = [None] * 4
    dist.all_gather_object(
        sums, [view.sum().item() for m in modules for view in m.split_embedding_weights()]
    )
    assert_close(*results)
    assert sums[0] == sums[1] != sums[2] == sums[3]
    saved = checkpoint.Reader(world.path("x"))
    whole = {f"sparse.embedding_bags.{name}.weight": saved.rows(name) for name in saved.tables}
    support.assert_parts_of(results[0][1], whole | saved.dense(), 0)


@case(backends=GLOO)
def a_rank_with_another_path_fails_the_save(world):
    with pytest.raises(OSError, match="All ranks must share the path"):
        checkpoint.save(world.path(f"rank{world.rank}"), Run(world, MIXED).model)
    assert not world.path("rank0").exists()
