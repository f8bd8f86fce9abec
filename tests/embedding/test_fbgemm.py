"""Outputs, weights and optimizer state against FBGEMM's SplitTableBatchedEmbeddingBagsCodegen."""

from dataclasses import asdict

import pytest

from sharded_tbe import optim
from tests.support import (
    OPTIMIZERS,
    PLACEMENTS,
    ROWS,
    assert_close,
    batch_of,
    make_module,
    random_batch,
)

fbgemm = pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_training")

KINDS = {
    optim.SGD: "EXACT_SGD",
    optim.Adagrad: "EXACT_ADAGRAD",
    optim.RowwiseAdagrad: "EXACT_ROWWISE_ADAGRAD",
    optim.CounterRowwiseAdagrad: "EXACT_ROWWISE_ADAGRAD",
    optim.Adam: "ADAM",
    optim.PartialRowwiseAdam: "PARTIAL_ROWWISE_ADAM",
    optim.LAMB: "LAMB",
    optim.PartialRowwiseLAMB: "PARTIAL_ROWWISE_LAMB",
    optim.LARS: "LARS_SGD",
}
DECAY_MODES = {"l2": "L2", "decoupled": "DECOUPLE"}


def optimizer_arguments(optimizer):
    arguments = asdict(optimizer)
    arguments["learning_rate"] = arguments.pop("lr")
    arguments["optimizer"] = fbgemm.OptimType[KINDS[type(optimizer)]]
    arguments["gradient_clipping"] = optimizer.max_gradient is not None
    arguments["max_gradient"] = optimizer.max_gradient or 1.0
    mode = DECAY_MODES.get(arguments.pop("weight_decay_mode", None), "NONE")
    if isinstance(optimizer, optim.CounterRowwiseAdagrad):
        arguments["counter_based_regularization"] = fbgemm.CounterBasedRegularizationDefinition(
            counter_weight_decay_mode=fbgemm.CounterWeightDecayMode[mode],
            counter_halflife=arguments.pop("counter_halflife"),
            adjustment_iter=arguments.pop("adjustment_iter"),
            adjustment_ub=arguments.pop("adjustment_ub"),
            learning_rate_mode=fbgemm.LearningRateMode[arguments.pop("learning_rate_mode").upper()],
            tail_id_threshold=fbgemm.TailIdThreshold(
                arguments.pop("tail_id_threshold"), arguments.pop("tail_id_threshold_is_ratio")
            ),
            max_counter_update_freq=arguments.pop("max_counter_update_freq"),
        )
        mode = "COUNTER"
    return arguments | {"weight_decay_mode": fbgemm.WeightDecayMode[mode]}


def peer_of(tbe, pooling="sum", **options):
    """FBGEMM's module with the same weights and optimizer, all in the device's own memory."""
    where = ("DEVICE", "CUDA") if tbe.device.type == "cuda" else ("HOST", "CPU")
    where = fbgemm.EmbeddingLocation[where[0]], fbgemm.ComputeDevice[where[1]]
    peer = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(table.rows, table.dim, *where) for table in tbe.tables],
        pooling_mode=fbgemm.PoolingMode[pooling.upper()],
        device=tbe.device,
        uvm_host_mapped=True,
        **optimizer_arguments(tbe.optimizer),
        **options,
    )
    for theirs, ours in zip(
        peer.split_embedding_weights(), tbe.split_embedding_weights(), strict=True
    ):
        theirs.copy_(ours)
    return peer


def check_against_peer(tbe, batches, **options):
    peer = peer_of(tbe, **options)

    def call_peer(indices, offsets, weights, sizes):
        return peer(indices, offsets, weights, batch_size_per_feature_per_rank=sizes)

    for batch in batches:
        ours, theirs = batch.to(tbe.device), batch.to(tbe.device)
        if batch.weights is not None:
            ours.weights.requires_grad_()
            theirs.weights.requires_grad_()
        assert_close(ours.train(tbe), theirs.train(call_peer))
        if batch.weights is not None:
            assert_close(ours.weights.grad, theirs.weights.grad)
    assert_close(tbe.split_embedding_weights(), peer.split_embedding_weights())
    if tbe.optimizer.state:
        assert_close(tbe.split_optimizer_states(), peer.split_optimizer_states())


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("pooling", ["sum", "mean"])
def test_50_steps_in_every_placement(device, placement, pooling):
    tbe = make_module(device, placement, pooling=pooling)
    check_against_peer(tbe, map(random_batch, range(50)), pooling=pooling)


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name != "ftrl"])
def test_every_optimizer_with_mixed_dims(device, name):
    optimizer = OPTIMIZERS[name]
    if device == "cpu" and not KINDS[type(optimizer)].startswith("EXACT"):
        pytest.skip("FBGEMM has this optimizer only on CUDA")
    if device == "cpu" and name.startswith(("rowwise", "counter increase", "counter decrease")):
        pytest.skip("on the CPU, FBGEMM ignores rowwise decay, max_norm and the largest count")
    tbe = make_module(device, "mixed", optimizer, dims=(12, 64, 16))
    check_against_peer(tbe, map(random_batch, range(12)))


@pytest.mark.parametrize("sizes", [None, [[3, 1], [2, 4], [2, 5]]], ids=["fixed", "vbe"])
def test_per_sample_weights_and_variable_batch_sizes(device, sizes):
    batches = [random_batch(seed, weighted=True, sizes=sizes) for seed in range(4)]
    check_against_peer(make_module(device, "mixed"), batches)


def test_features_that_share_a_table(device):
    features = [0, 0, 1, 2, 2]
    batches = [random_batch(seed, rows=[ROWS[t] for t in features]) for seed in range(4)]
    tbe = make_module(device, "mixed", feature_table_map=features)
    check_against_peer(tbe, batches, feature_table_map=features)


def test_bad_ids(device):
    check_against_peer(make_module(device, "mixed"), [batch_of([[5, 97], [-2], [7, 7]])] * 2)


@pytest.mark.gpu
def test_no_pooling():
    tbe = make_module("cuda", "mixed", pooling="none", dims=[8] * 3)
    check_against_peer(tbe, map(random_batch, range(4)), pooling="none")
