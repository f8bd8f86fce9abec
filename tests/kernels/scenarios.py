"""Short training runs that between them reach every kernel and each of its variants.

`python -m tests.kernels.scenarios FILE` saves the results of them all on the CPU.
"""

import sys
from dataclasses import asdict, replace
from functools import partial

import torch

from sharded_tbe import Cache, TableBatchedEmbedding, optim
from sharded_tbe.kernels.lookup.forward import forward_triton
from tests.support import (
    ADAGRAD,
    ADAM,
    DIMS,
    OPTIMIZERS,
    Batch,
    batch_of,
    make_module,
    make_tables,
    random_batch,
    snapshot,
    train,
)

ROWS = (23, 40, 3)
SMALL = Cache(rows=8, staging_rows=4)
ROOMY = Cache(rows=24)  # in wide tables, enough for LFU to steer its victims


def waves(weights):
    weights.copy_(torch.arange(weights.numel()).view(weights.shape).cos())


def random_batches(count=3, **options):
    return [random_batch(seed, rows=ROWS, **{"size": 3} | options) for seed in range(count)]


def run(device, batches, placement="mixed", optimizer=ADAGRAD, dims=DIMS, **options):
    tables = [replace(table, init=waves) for table in make_tables(placement, ROWS, dims)]
    tables[0] = replace(tables[0], frozen=options.pop("frozen", False))
    live = options.pop("live", False)
    warm, options = options.pop("warm", None), {"cache": SMALL, "seed": 0} | options
    tbe = TableBatchedEmbedding(tables, optimizer, device=device, **options)
    if live:
        tbe._runtime.capturing.begin_training()
    if warm:
        tbe.warm_cache(warm)
    batches = [batch.to(device) for batch in batches]
    learned = [batch.weights.requires_grad_() for batch in batches if batch.weights is not None]
    outputs = train(tbe, batches[:-1], ahead=1)
    tbe.split_embedding_weights()[0].neg_()
    outputs.append(batches[-1].train(tbe))
    with torch.no_grad():
        outputs.append(batches[0].forward(tbe))
    tbe.apply_gradients()
    gradients = [tensor.grad.to_dense() for tensor in [*learned, *tbe.parameters()]]
    counts = asdict(tbe.cache_stats()), tbe.bounds_errors()
    return {"values": (outputs, gradients, snapshot(tbe)), "counts": counts}


def scenario(batches, *arguments, **options):
    names = ("placement", "optimizer")
    return partial(run, batches=batches, **dict(zip(names, arguments, strict=False)), **options)


LONG_RUNS = batch_of([[1] * 15 + [2]] * 9 + [[3]] * 9 + [[0, 1]] * 4 + [[0]] * 5)
BAD_IDS = batch_of([[23, -1], [-7], [2**40], [39, -1], [3], []])
BAD_OFFSETS = Batch(torch.full((6,), 2), torch.tensor([-4, -1, 1, 3, 5, 9, 2**40]))
PADDED = Batch(torch.tensor([2, 1, 0, -1, -1]), torch.tensor([0, 1, 2, 3]))
UNORDERED = Batch(torch.tensor([22, 39, 2] * 2), torch.tensor([1, -4, 3, 2, 99, 5, 4]))
EMPTY = [batch_of([[]] * 3), batch_of([]), *random_batches(1)]
SIZES = [[2, 1], [0, 3], [1, 0]]
NARROW = [replace(b, indices=b.indices.int(), offsets=b.offsets.int()) for b in random_batches(2)]

SCENARIOS = {
    "hbm": scenario(random_batches(), "hbm"),
    "lfu": scenario(random_batches(5)),
    "lru": scenario(random_batches(5), "cached", ADAM, cache=Cache(rows=14, policy="lru")),
    "counts decay": scenario(random_batches(8, size=3), "cached", cache=Cache(rows=1)),
    "many pages": scenario(random_batches(8, size=2), "cached", dims=(1024,) * 3, cache=ROOMY),
    "warmed": scenario(random_batches(2), warm={"t0": torch.arange(23).flip(0)}),
    "uvm in place": scenario(random_batches(2), "uvm", ADAM, cache=Cache(staging_rows=0)),
    "mean, int32": scenario(NARROW, pooling="mean"),
    "weighted": scenario(random_batches(2, weighted=True)),
    "vbe": scenario(random_batches(2, sizes=SIZES, weighted=True)),
    "shared table": scenario(random_batches(2), feature_table_map=[1, 1, 2]),
    "no pooling": scenario(random_batches(2), pooling="none", dims=(8, 8, 8)),
    "no pooling, wide": scenario(random_batches(2), "hbm", pooling="none", dims=(48, 48, 48)),
    "odd dims": scenario(random_batches(2), "cached", ADAM, dims=(130, 3, 1)),
    "long runs": scenario([LONG_RUNS], "hbm"),
    "bad ids": scenario([BAD_IDS] * 2),
    "bad offsets": scenario([BAD_OFFSETS] * 2),
    "padded": scenario([PADDED] * 2, pooling="mean"),
    "fp16, live numbers": scenario(
        random_batches(2), "hbm", ADAM, weights_dtype=torch.float16, live=True
    ),
    "empty": scenario(EMPTY),
    "frozen": scenario(random_batches(2), frozen=True),
    "accumulate": scenario(random_batches(), accumulate=2),
    "sparse gradients": scenario(random_batches(2), "mixed", None),
    "fp16": scenario(random_batches(2), weights_dtype=torch.float16, output_dtype=torch.float16),
    "bf16": scenario(random_batches(2), weights_dtype=torch.bfloat16, output_dtype=torch.bfloat16),
    "checked": scenario([BAD_IDS, LONG_RUNS], "mixed", optim.SGD(), check_accesses=True),
} | {
    name: scenario(random_batches(3, size=2, longest=2), "hbm", o) for name, o in OPTIMIZERS.items()
}


def unordered_offsets(device):
    """Which ids such bags hold is not defined, but no access may be out of range."""
    checked = {"optimizer": optim.SGD(), "check_accesses": True}
    return run(device, [UNORDERED], **checked)["counts"][1]


def overrun(device):
    """Returns the complaint about an output with room for one bag in two, and what follows it."""
    tbe = make_module(device, "mixed", optim.SGD(), check_accesses=True)
    batch, memory = batch_of([[1]] * 6, device), torch.zeros(2, sum(DIMS), device=device)
    ids = tbe._runtime.parser.parse(batch.indices, batch.offsets, None, None).ids
    try:
        forward_triton(tbe._runtime.storage.buffers, ids, None, memory[0], faults=None)
    except IndexError as error:
        return str(error), memory[1]
    return "", memory[1]


PROBES = {"unordered offsets": unordered_offsets, "overrun": overrun}

if __name__ == "__main__":
    torch.save({name: run("cpu") for name, run in (SCENARIOS | PROBES).items()}, sys.argv[1])
