# DLRM-DCNv2 on the Avazu click log: a CSV file with a header, and no dense features.
#   sharded-tbe train configs/avazu.yaml data.path=train.csv
output_dir: runs/avazu

data: {format: csv, label: click, batch_size: 128}

embeddings: {dim: 16, init_scale: 0.01}
tables:                           # each is named after its column; other columns are not read
  C1: {rows: 1000}
  banner_pos: {rows: 1000}
  site_id: {rows: 20000}
  site_domain: {rows: 40000}
  site_category: {rows: 1000}
  app_id: {rows: 40000}
  app_domain: {rows: 4000}
  app_category: {rows: 1000}
  device_id: {rows: 1000000}
  device_model: {rows: 40000}
  device_type: {rows: 1000}
  device_conn_type: {rows: 1000}
  C14: {rows: 20000}
  C15: {rows: 1000}
  C16: {rows: 1000}
  C17: {rows: 4000}
  C18: {rows: 1000}
  C19: {rows: 1000}
  C20: {rows: 2000}
  C21: {rows: 1000}

model: {type: dcn, cross_layers: 2, cross_rank: 32, top: [128, 64]}

optimizer:
  tables: {name: rowwise_adagrad, lr: 0.02}
  dense: {name: adam, lr: 0.001}

checkpoint: {every: 10000}
