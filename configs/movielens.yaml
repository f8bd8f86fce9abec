# A DLRM with list features, on MovieLens ratings in Parquet. The columns are label (0 or 1),
# user_id, movie_id, genres (a list of names) and history (a list of earlier movie ids).
#   sharded-tbe train configs/movielens.yaml data.path=ratings_with_lists.parquet
output_dir: runs/movielens

data: {format: parquet, batch_size: 256, shuffle_rows: 100000}

embeddings: {dim: 16, init_scale: 0.01}
tables:
  user: {rows: 10000, features: [user_id]}
  movie: {rows: 100000, features: [movie_id, history], pooling: mean}   # two features, one table
  genre: {rows: 1000, dim: 8, features: [genres], pooling: mean}

model: {type: dlrm, top: [64, 32]}

optimizer:
  tables: {name: rowwise_adagrad, lr: 0.05}
  dense: {name: adam, lr: 0.002}
