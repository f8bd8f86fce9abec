# MLPerf's DLRM-DCNv2 at full size: 204 million rows, 97 GiB of weights, 214 ids an example.
#   sharded-tbe plan configs/mlperf_dcnv2.yaml planner.device=cuda planner.hbm=72GiB planner.host=200GiB
#   torchrun --nproc-per-node 8 -m sharded_tbe train configs/mlperf_dcnv2.yaml
# The data is generated, in MLPerf's shape. For real data, replace the whole `data` section with
#   data: {format: npy, path: DIR, batch_size: 65536}
# where DIR holds MLPerf's day_N_dense.npy, day_N_labels.npy and day_N_sparse_multi_hot.npz.
output_dir: runs/mlperf_dcnv2

data:
  format: synthetic
  batch_size: 65536
  synthetic: {rows: 100000000, dense: 13, skew: 1.05}
  eval_fraction: 0.01
  features:
    C1: {ids_per_bag: 3}
    C2: {ids_per_bag: 2}
    C4: {ids_per_bag: 2}
    C5: {ids_per_bag: 6}
    C10: {ids_per_bag: 7}
    C11: {ids_per_bag: 3}
    C12: {ids_per_bag: 8}
    C14: {ids_per_bag: 6}
    C15: {ids_per_bag: 9}
    C16: {ids_per_bag: 5}
    C20: {ids_per_bag: 12}
    C21: {ids_per_bag: 100}
    C22: {ids_per_bag: 27}
    C23: {ids_per_bag: 10}
    C24: {ids_per_bag: 3}

embeddings: {dim: 128}
tables:
  C1: {rows: 40000000}
  C2: {rows: 39060}
  C3: {rows: 17295}
  C4: {rows: 7424}
  C5: {rows: 20265}
  C6: {rows: 3}
  C7: {rows: 7122}
  C8: {rows: 1543}
  C9: {rows: 63}
  C10: {rows: 40000000}
  C11: {rows: 3067956}
  C12: {rows: 405282}
  C13: {rows: 10}
  C14: {rows: 2209}
  C15: {rows: 11938}
  C16: {rows: 155}
  C17: {rows: 4}
  C18: {rows: 976}
  C19: {rows: 14}
  C20: {rows: 40000000}
  C21: {rows: 40000000}
  C22: {rows: 40000000}
  C23: {rows: 590152}
  C24: {rows: 12973}
  C25: {rows: 108}
  C26: {rows: 36}

planner: {sample_batches: 2}

model:
  type: dcn
  bottom: [512, 256]
  cross_layers: 3
  cross_rank: 512
  top: [1024, 1024, 512, 256]

optimizer:
  tables: {name: rowwise_adagrad, lr: 0.004}   # MLPerf's Adagrad would double the memory
  dense: {name: adagrad, lr: 0.004}

train: {precision: tf32, compile: true, eval_every: 500}
checkpoint: {every: 500}
