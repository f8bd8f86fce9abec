"""A small job, and the same training in plain torch."""

import json

import torch
import torch.nn.functional as F
import yaml

from sharded_tbe import checkpoint
from sharded_tbe.jobs.data import Dataset
from sharded_tbe.jobs.loading import load_job
from sharded_tbe.jobs.models import build_model
from sharded_tbe.jobs.training.retention import latest_checkpoint
from sharded_tbe.jobs.training.seeding import initialize

# 577 training rows: 9 batches of 64 and one of a single row, which leaves a second rank none.
SMALL = """
device: cpu
data:
  batch_size: 64
  shuffle_rows: 200
  synthetic: {rows: 642, dense: 3}
  features: {history: {ids_per_bag: 3}, tags: {ids_per_bag: 2}}
embeddings: {dim: 8, init_scale: 0.1}
tables:
  item: {rows: 3000, features: [item, history], pooling: mean, placement: cached,
         cache_fraction: 0.05}
  user: {rows: 2000, placement: uvm}
  tags: {rows: 50, dim: 4, placement: hbm}
planner: {sample_batches: 0}
model: {bottom: [8], top: [16]}
optimizer:
  tables: {name: adagrad, lr: 0.1, options: {eps: 0.001}}
  dense: {name: adam, lr: 0.01, options: {eps: 0.001}}
  schedule: {warmup_steps: 4, decay_start: 8, decay_steps: 16}
train: {epochs: 2, tensorboard: false}
"""


def write_config(folder):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "job.yaml"
    path.write_text(SMALL + yaml.safe_dump({"output_dir": str(folder / "out")}))
    return path


def small_job(folder, *overrides):
    return load_job(write_config(folder), overrides)


def saved_weights(job):
    reader = checkpoint.Reader(latest_checkpoint(job))
    return {name: reader.rows(name) for name in job.tables} | reader.dense()


def records(job, split):
    lines = map(json.loads, (job.output_dir / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["split"] == split]


def train_in_torch(job):
    """The weights that SMALL should end with, and its held-out logits and labels."""
    tables = {name: torch.empty(table.rows, table.dim) for name, table in job.tables.items()}
    initialize(job, [checkpoint.TableShard(name, *w.shape, w) for name, w in tables.items()])
    model, dataset = build_model(job), Dataset(job.data, job.feature_rows)
    trained = [w.requires_grad_() for name, w in tables.items() if not job.tables[name].frozen]
    optimizers = [
        torch.optim.Adagrad(trained, 0.1, eps=0.001),
        torch.optim.Adam(model.parameters(), 0.01, eps=0.001),
    ]
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(o, lambda done: min((done + 1) / 4, 1, (24 - done) / 16))
        for o in optimizers
    ]

    def logits(batch):
        size, pooled = len(batch.labels), []
        for number, name in enumerate(job.features.values()):
            offsets = batch.offsets[number * size : (number + 1) * size + 1]
            ids, mode = batch.indices[offsets[0] : offsets[-1]], job.tables[name].pooling
            pooled.append(F.embedding_bag(ids, tables[name], offsets[:-1] - offsets[0], mode=mode))
        return model(batch.dense, torch.cat(pooled, 1))

    for epoch in range(job.train.epochs):
        for batch in dataset.batches("train", epoch=epoch):
            loss = F.binary_cross_entropy_with_logits(logits(batch), batch.labels, reduction="sum")
            (loss / job.data.batch_size).backward()
            for optimizer, schedule in zip(optimizers, schedules, strict=True):
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
    (held_out,) = dataset.batches("eval", 1000)
    weights = {name: weights.detach() for name, weights in tables.items()}
    weights |= model.state_dict(prefix="dense.")
    return weights, logits(held_out).detach(), held_out.labels
