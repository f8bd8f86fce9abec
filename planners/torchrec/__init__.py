"""Plans a TorchRec model, as `EmbeddingShardingPlanner` does."""

from sharded_tbe._util.extras import require_torchrec

require_torchrec("planning a TorchRec model")

from planners.torchrec.conversion import to_sharding_plan  # noqa: E402
from planners.torchrec.features import profile_features  # noqa: E402
from planners.torchrec.planner import ShardingPlanner  # noqa: E402

__all__ = ["ShardingPlanner", "profile_features", "to_sharding_plan"]
