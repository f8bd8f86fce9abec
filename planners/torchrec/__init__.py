"""Plans a TorchRec model, as `EmbeddingShardingPlanner` does."""

from sharded_tbe._util.extras import require_torchrec

require_torchrec("planning a TorchRec model")

from planners.torchrec.planner import (  # noqa: E402
    ShardingPlanner,
    profile_features,
    to_sharding_plan,
)

__all__ = ["ShardingPlanner", "profile_features", "to_sharding_plan"]
