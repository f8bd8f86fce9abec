"""Dense models: `model(dense [B, inputs], pooled [B, sum of dims])` gives logits `[B]`."""

from sharded_tbe.jobs.models.building import build_model

__all__ = ["build_model"]
