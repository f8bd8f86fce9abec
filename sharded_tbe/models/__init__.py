"""Dense models: `model(dense [B, inputs], pooled [B, sum of dims])` gives logits `[B]`.

Jobs and serving build them alike, from a `ModelDescription`.
"""
