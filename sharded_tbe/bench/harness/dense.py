"""The dense model that benchmarks train."""

from sharded_tbe.models.description import ModelDescription

# This is MLPerf's DLRM-DCNv2.
DCN_V2 = ModelDescription(
    type="dcn",
    bottom=[512, 256],
    top=[1024, 1024, 512, 256],
    cross_layers=3,
    cross_rank=512,
    options={},
)
DENSE_INPUTS = 13
