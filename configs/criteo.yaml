# A DLRM on the Criteo Kaggle click log, or a sample of it. The last tenth of the rows is held out.
#   sharded-tbe train configs/criteo.yaml data.path=train.txt
output_dir: runs/criteo

data: {format: criteo, batch_size: 256}

# Ids are hashed into their table. The largest tables are pinned outside device memory, to show
# all three placements; leave `placement` out and the planner chooses.
embeddings: {dim: 16, init_scale: 0.01}
tables:
  C1: {rows: 10000}
  C2: {rows: 10000}
  C3: {rows: 500000, placement: cached, cache_fraction: 0.02}
  C4: {rows: 500000, placement: cached, cache_fraction: 0.02}
  C5: {rows: 10000}
  C6: {rows: 1000}
  C7: {rows: 100000}
  C8: {rows: 10000}
  C9: {rows: 1000}
  C10: {rows: 200000}
  C11: {rows: 100000}
  C12: {rows: 500000, placement: cached, cache_fraction: 0.02}
  C13: {rows: 100000}
  C14: {rows: 1000}
  C15: {rows: 100000}
  C16: {rows: 500000, placement: cached, cache_fraction: 0.02}
  C17: {rows: 1000}
  C18: {rows: 100000}
  C19: {rows: 10000}
  C20: {rows: 1000}
  C21: {rows: 500000, placement: uvm}
  C22: {rows: 1000}
  C23: {rows: 1000}
  C24: {rows: 200000}
  C25: {rows: 1000}
  C26: {rows: 200000}

model: {type: dlrm, bottom: [64], top: [128, 64]}

optimizer:
  tables: {name: rowwise_adagrad, lr: 0.05, options: {eps: 0.001}}
  dense: {name: adam, lr: 0.002}

checkpoint: {every: 10000}
