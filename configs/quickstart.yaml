# A DLRM on generated clicks, with skewed ids and a planted signal. It needs no download or GPU.
#   sharded-tbe train configs/quickstart.yaml
output_dir: runs/quickstart

data:
  format: synthetic
  batch_size: 512
  synthetic: {rows: 120000, dense: 4, skew: 1.05}
  features:
    history: {ids_per_bag: 8}
    session: {skew: 0}            # uniform ids: no cache would help

embeddings: {dim: 16, init_scale: 0.05}
tables:
  city: {rows: 500}
  category: {rows: 2000}
  item: {rows: 1000000, features: [item, history], pooling: mean}
  user: {rows: 1000000}
  session: {rows: 200000, placement: uvm}

planner:
  hbm: 60MiB                      # far less than the tables, so the large ones go behind a cache

model: {type: dlrm, bottom: [32], top: [64, 32]}

optimizer:
  tables: {name: rowwise_adagrad, lr: 0.1}
  dense: {name: adam, lr: 0.005}

train: {log_every: 50, eval_every: 100}
checkpoint: {resume: false}       # every run starts afresh
