"""Train pipelines, prefetching and gradient accumulation."""

import pytest
import torch
from torchrec.distributed import train_pipeline as stock_pipelines

from sharded_tbe import checkpoint
from sharded_tbe.distributed import PrefetchPipeline, embedding_modules
from tests.distributed.cases.registry import NCCL, case
from tests.distributed.support import (
    ADAGRAD,
    ADAM,
    SGD,
    Run,
    Spec,
    assert_close,
    batch_of,
    batches_of,
    stock_run,
    three,
)

# Two groups in the row-wise lookup, a rank without a table-wise shard, and a dense table.
MIXED = [
    *three("row_wise"),
    Spec("d", "row_wise", "cached", pooling="mean"),
    Spec("e", "table_wise", "cached", home=1),
    Spec("f", "data_parallel"),
]


def drain(pipeline, batches, between=lambda: None):
    outputs, iterator = [], iter(batches)
    for _ in batches:
        outputs.append(pipeline.progress(iterator))
        between()
    return outputs, iterator


def prepared_batches(run):
    """How many batches each module's cache has seen. A wasted prefetch would count."""
    return {module.cache_stats().calls for module in embedding_modules(run.model)}


@case("PrefetchTrainPipelineSparseDist", ranks=(1, 2), backends=NCCL)
@case("TrainPipelineBase", "TrainPipelineSparseDist", "PrefetchPipeline", ranks=(1, 2))
def pipeline(world, name):
    kind = PrefetchPipeline if name == "PrefetchPipeline" else getattr(stock_pipelines, name)
    for specs in MIXED, three("row_wise", pooling="none"):
        batches = batches_of(world, specs, steps=5)
        plain, piped = Run(world, specs), Run(world, specs)
        expected = plain.train(batches)
        outputs, _ = drain(kind(piped.model, piped.optimizer, world.device), batches)
        counts = prepared_batches(piped)
        assert_close((outputs, piped.weights()), (expected, plain.weights()), 1e-6)
        assert counts == {5}


@case(ranks=(1, 2))
def deep_pipeline(world):
    """The queue is longer than the data at the end, and not at the start."""
    batches = batches_of(world, MIXED, steps=9)
    plain, piped = Run(world, MIXED), Run(world, MIXED)
    expected = plain.train(batches)
    pipeline = PrefetchPipeline(piped.model, piped.optimizer, world.device, prefetch=4)
    prepared = []
    outputs, _ = drain(pipeline, batches, lambda: prepared.append(prepared_batches(piped)))
    assert_close((outputs, piped.weights()), (expected, plain.weights()), 1e-6)
    assert prepared == [{min(count, 9)} for count in range(5, 14)]


@case()
def prefetch_between_forward_and_backward(world):
    """The order of TorchRec's prefetch pipeline, which itself runs only on CUDA."""
    specs = MIXED[:5]
    batches = batches_of(world, specs, steps=4)
    plain, run = Run(world, specs), Run(world, specs)
    sparse, head = run.model.module.sparse, run.model.module.head

    def prefetch(batch):
        context = sparse.create_context()
        features = sparse.input_dist(context, batch.to(world.device).features).wait().wait()
        sparse.prefetch(features, None, context)
        return context, features

    for each in plain, run:
        each.dense.param_groups[0]["lr"] = 0.0
    plain.train(batches)
    ready = prefetch(batches[0])
    for following in [*batches[1:], None]:
        loss, _ = head(sparse.compute_and_output_dist(*ready))
        ready = following and prefetch(following)
        loss.backward()
    assert prepared_batches(run) == {4}
    assert_close(run.weights(), plain.weights(), 1e-6)


@case(ranks=(1, 2))
def pipeline_runs_ahead_and_lets_the_model_evaluate_between_steps(world):
    batches, held_out = batches_of(world, MIXED, steps=4), batch_of(MIXED, 7 + world.rank)
    plain, piped = Run(world, MIXED), Run(world, MIXED)
    trainer = PrefetchPipeline(piped.model, piped.optimizer, world.device)
    evaluator = PrefetchPipeline(piped.model, piped.optimizer, world.device)
    scores, expected, seen = [], [], []

    @torch.no_grad()
    def evaluate():
        seen.append(prepared_batches(piped))
        piped.model.eval()
        scores.append(piped.model(held_out.to(world.device))[1])
        scores.append(evaluator.progress(iter([held_out])))
        piped.model.train()

    for batch in batches:
        plain.train([batch])
        with torch.no_grad():
            expected += [plain.model(held_out.to(world.device))[1]] * 2
    _, iterator = drain(trainer, batches, evaluate)
    with pytest.raises(StopIteration):
        trainer.progress(iterator)
    drain(trainer, batches[:1])  # a second epoch
    plain.train(batches[:1])
    assert seen[0] == {4 if world.device.type == "cuda" else 2}  # A GPU has queued them all.
    assert_close((scores, piped.weights()), (expected, plain.weights()), 1e-6)


@case()
def pipeline_runs_stock_sharders(world):
    specs = three("row_wise")
    batches = batches_of(world, specs)
    plain, piped = stock_run(world, specs), stock_run(world, specs)
    outputs, _ = drain(PrefetchPipeline(piped.model, piped.optimizer, world.device), batches)
    assert_close((outputs, piped.weights()), (plain.train(batches), plain.weights()))


@case("adagrad", "adam")
def accumulation_equals_one_large_batch(world, optimizer):
    params = {"adagrad": ADAGRAD, "adam": ADAM}[optimizer]
    seeds = [10 * step + world.rank for step in range(3)]
    sizes = [9, 9, 6]  # the last window is partial
    large = Run(world, MIXED, params)
    large.train(batch_of(MIXED, s, 9, part=slice(n)) for s, n in zip(seeds, sizes, strict=True))
    micro = [batch_of(MIXED, s, 9, part=slice(at, at + 3)) for s in seeds for at in (0, 3, 6)]
    run = Run(world, MIXED, params | {"accumulate": 3})
    pipeline = PrefetchPipeline(run.model, run.optimizer, world.device)
    drain(pipeline, micro[:-1])
    with pytest.raises(ValueError, match=r"2 micro-batches.*apply_gradients"):
        checkpoint.save(world.path("early"), run.model)
    with pytest.raises(ValueError, match="apply_gradients"):
        run.model.state_dict()
    pipeline.apply_gradients()
    assert_close((run.weights(), run.fused_state()), (large.weights(), large.fused_state()))
    assert {module.step for module in embedding_modules(run.model)} == {3}


@case()
def a_pipeline_reset_drops_queued_batches_and_the_window(world):
    batches = batches_of(world, MIXED, steps=5)
    runs = [Run(world, MIXED, accumulate=2) for _ in range(2)]
    fresh, used = (PrefetchPipeline(run.model, run.optimizer, world.device) for run in runs)
    used.progress(iter(batches[1:]))
    used.reset()
    results = [drain(each, batches[:2])[0] for each in (fresh, used)]
    assert_close((results[0], runs[0].weights()), (results[1], runs[1].weights()))


@case()
def a_load_drops_held_gradients_and_warm_rows(world):
    specs = three("column_wise")
    batches = batches_of(world, specs, steps=4)
    fresh, used = (Run(world, specs, SGD, accumulate=2) for _ in range(2))
    used.train(batches[:3])
    used.model.load_state_dict(fresh.model.state_dict())
    assert_close((used.train(batches), used.weights()), (fresh.train(batches), fresh.weights()), 0)
