"""Small trained jobs, and their predictions in plain torch."""

import csv
import random

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import nn

from sharded_tbe import checkpoint
from sharded_tbe.jobs.commands.export import export
from sharded_tbe.jobs.commands.train import train
from sharded_tbe.jobs.data import Dataset
from sharded_tbe.jobs.loading import load_job
from sharded_tbe.jobs.models import build_model
from sharded_tbe.jobs.training.retention import latest_checkpoint

SHOP = """
device: cpu
data:
  format: csv
  label: bought
  dense: [price, age]
  batch_size: 50
  features:
    basket: {column: seen, separator: "|", max_length: 3}
    country: {missing: [], ids: verbatim}
    shelf: {ids: modulo, missing: [NA, -1]}
embeddings: {dim: 8, init_scale: 0.3}
tables:
  user: {rows: 300}
  item: {rows: 200, features: [item, basket], pooling: mean}
  country: {rows: 20, dim: 4}
  shelf: {rows: 7}
planner: {sample_batches: 0}
model: {bottom: [8], top: [16]}
optimizer: {tables: {lr: 0.1}, dense: {lr: 0.01}}
train: {tensorboard: false}
export: {precision: fp16}
"""


class Scaled(nn.Module):
    """A user's model, which differs between training and evaluation."""

    def __init__(self, dense_inputs, dims, scale=1.0, offset=0.0):
        super().__init__()
        self.scale, self.offset = scale, offset
        width = dense_inputs + sum(dims.values())
        self.layers = nn.Sequential(nn.BatchNorm1d(width), nn.Dropout(0.5), nn.Linear(width, 1))

    def forward(self, dense, pooled):
        return self.layers(torch.cat([dense, pooled], 1)) * self.scale + self.offset


def shop_rows(count=500, seed=0):
    """Columns of text as a CSV has them, with missing words and lists."""
    rng = random.Random(seed)

    def sometimes(value):
        return rng.choice(["", "NA", "NULL"]) if rng.random() < 0.2 else str(value)

    def row(number):
        item = rng.randrange(40)
        return {
            "order": f"{number:05d}",
            "bought": str(int(rng.random() < 0.2 + 0.6 * (item % 2))),
            "price": sometimes(rng.randrange(10_000) / 100),
            "age": sometimes(rng.randrange(90)),
            "user": sometimes(f"u{rng.randrange(60)}"),
            "item": sometimes(item),
            "seen": "|".join(sometimes(rng.randrange(40)) for _ in range(rng.randrange(6))),
            "country": rng.choice(["NA", "DE", " FR", ""]),
            "shelf": rng.choice(["-1", "NA", "3", "12", "40"]),
        }

    return pa.Table.from_pylist([row(number) for number in range(count)]).to_pydict()


def write_csv(path, columns, encoding="utf-8", **dialect):
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return path


def shop_job(folder, *overrides):
    config, data = folder / "job.yaml", folder / "shop.csv"
    if not config.exists():
        config.write_text(SHOP)
        write_csv(data, shop_rows())
    return load_job(config, [f"output_dir={folder / 'run'}", f"data.path={data}", *overrides])


def trained_export(job):
    train(job)
    return export(job)["path"]


@torch.no_grad()
def predict_in_torch(job, splits=("train", "eval")):
    """The checkpoint's unquantized predictions for the job's rows, in the files' order."""
    reader = checkpoint.Reader(latest_checkpoint(job))
    tables = {name: reader.rows(name) for name in job.tables}
    model = build_model(job).eval()
    model.load_state_dict({k.removeprefix("dense."): v for k, v in reader.dense().items()})
    dataset = Dataset(job.data.model_copy(update={"shuffle_rows": 0}), job.feature_rows)
    parts = []
    for batch in (batch for split in splits for batch in dataset.batches(split, 4096)):
        pooled = []
        for number, name in enumerate(job.features.values()):
            offsets = batch.offsets[number * batch.rows : (number + 1) * batch.rows + 1]
            ids, mode = batch.indices[offsets[0] : offsets[-1]], job.tables[name].pooling
            pooled.append(F.embedding_bag(ids, tables[name], offsets[:-1] - offsets[0], mode=mode))
        parts.append(model(batch.dense, torch.cat(pooled, 1)).sigmoid().flatten().numpy())
    return np.concatenate(parts)
