"""Write every kind of file that the installed release saves, and the values that it gets from them.

    python -m tests.release.write_fixtures tests/release/fixtures/NAME

Run it once, with the code of a release that changes a format. Never edit or rewrite its output.
"""

import json
import random
import shutil
import sys
import tempfile
from pathlib import Path

import safetensors.torch
import torch

from planners import Profile, load_plan
from sharded_tbe import Cache, Table, TableBatchedEmbedding, optim
from sharded_tbe.serving import Lookup
from tests.release.support import (
    LAST_STEP,
    SAVED_STEP,
    answers,
    checkpoint_of,
    command,
    train_module,
    weights_in,
    write_checksums,
)

JOB = """\
device: cpu
data:
  format: csv
  path: clicks.csv
  label: clicked
  dense: [price]
  batch_size: 8
embeddings: {dim: 4}
tables:
  user: {rows: 24, placement: cached, cache_fraction: 0.25}
  item: {rows: 32, dim: 8}
model: {type: dcn, bottom: [], top: [4], cross_layers: 1, cross_rank: 2}
optimizer:
  tables: {name: partial_rowwise_adam, lr: 0.05}
  dense: {name: adam, lr: 0.01}
train: {tensorboard: false}
"""
JOBS = {
    "one-rank": JOB + "output_dir: one-rank\nexport: {delta_every: 2}\n",
    "two-ranks": JOB
    + "output_dir: two-ranks\nplanner:\n  tables:\n    user: {sharding: row_wise}\n"
    + "    item: {sharding: column_wise, ranks: [0, 1], min_columns: 4}\n",
}


def write_clicks(path):
    rng = random.Random(0)
    lines = [
        f"{rng.randrange(2)},{rng.randrange(100)},u{rng.randrange(30)},{rng.randrange(40)}\n"
        for _ in range(100)
    ]
    path.write_text("".join(["clicked,price,user,item\n", *lines]))


def modules():
    tables = [Table("user", 20, 4, "cached", 0.3), Table("item", 20, 8, "uvm", frozen=True)]
    options = {"device": "cpu", "feature_table_map": [0, 1, 0], "seed": 3}
    yield (
        "adam",
        TableBatchedEmbedding(
            tables,
            optim.Adam(0.05),
            "mean",
            weights_dtype=torch.float16,
            cache=Cache(policy="lru"),
            accumulate=2,
            **options,
        ),
    )
    counter = optim.CounterRowwiseAdagrad(0.1, learning_rate_mode="tail_id_lr_increase")
    yield "counter", TableBatchedEmbedding(tables, counter, **options)
    yield "unfused", TableBatchedEmbedding(tables, None, **options)


def write(out, scratch):
    def expect(name, tensors):
        copies = {key: value.contiguous().clone() for key, value in tensors.items()}
        safetensors.torch.save_file(copies, out / "expected" / f"{name}.safetensors")

    def keep(path):
        copy = shutil.copytree if path.is_dir() else shutil.copy
        (out / path.relative_to(scratch)).parent.mkdir(parents=True, exist_ok=True)
        copy(path, out / path.relative_to(scratch))

    (out / "expected").mkdir(parents=True)
    write_clicks(scratch / "clicks.csv")
    keep(scratch / "clicks.csv")
    for ranks, name in (0, "one-rank"), (2, "two-ranks"):
        config, folder = f"{name}.yaml", scratch / name
        (scratch / config).write_text(JOBS[name])
        keep(scratch / config)
        command("train", config, f"train.max_steps={SAVED_STEP}", ranks=ranks, cwd=scratch)
        keep(checkpoint_of(folder, SAVED_STEP))
        expect(f"{name}-saved", weights_in(checkpoint_of(folder, SAVED_STEP)))
        command("export", config, cwd=scratch)
        command("train", config, f"train.max_steps={LAST_STEP}", ranks=ranks, cwd=scratch)
        expect(f"{name}-resumed", weights_in(checkpoint_of(folder, LAST_STEP)))

    folder = scratch / "one-rank"
    lookup = Lookup(folder / "export", "cpu")
    expect("export", answers(lookup))
    lookup.apply_deltas(folder / "deltas")
    expect("deltas", answers(lookup))
    keep(folder / "export")
    keep(folder / "deltas")

    command("plan", "two-ranks.yaml", "planner.ranks=2", "output_dir=planned", cwd=scratch)
    keep(scratch / "planned" / "plan.yaml")
    keep(scratch / "planned" / "profile.json")
    pins = load_plan(out / "planned" / "plan.yaml")
    planned = {
        "plan": {name: pin.model_dump(mode="json") for name, pin in pins.items()},
        "profile": Profile.load(out / "planned" / "profile.json").model_dump(mode="json"),
    }
    (out / "expected" / "planned.json").write_text(json.dumps(planned) + "\n")

    for name, tbe in modules():
        train_module(tbe, range(SAVED_STEP))
        torch.save(tbe, out / f"module-{name}.pt")
        expect(f"module-{name}", train_module(tbe, range(SAVED_STEP, LAST_STEP)))

    write_checksums(out)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write(Path(sys.argv[1]).absolute(), Path(folder))
