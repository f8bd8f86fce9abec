"""Measures how fast this device trains a dense model, in each precision."""

from typing import get_args

import torch
from torch.utils.flop_counter import FlopCounterMode

from planners.spec import Precision
from sharded_tbe.bench.harness.dense import DCN_V2, DENSE_INPUTS
from sharded_tbe.bench.harness.timing import StepTime, Timing, clock
from sharded_tbe.models.building import build

_FEATURES, _DIM = 26, 128
# At this batch a GPU does not wait for its host.
_BATCH_SIZE = {"cuda": 16384, "cpu": 64}
_MOST_STEPS = 10


def measure_dense_speeds(timing: Timing) -> dict[str, float]:
    """The `Costs` of the dense model. It runs eagerly, without its optimizer."""
    device, steps = timing.device, min(timing.steps, _MOST_STEPS)
    dims = {f"t{table}": _DIM for table in range(_FEATURES)}
    model = build(DCN_V2, DENSE_INPUTS, dims).to(device)
    dense = torch.rand(_BATCH_SIZE[device.type], DENSE_INPUTS, device=device)
    pooled = torch.rand(len(dense), _FEATURES * _DIM, device=device, requires_grad=True)

    def train(count: int, autocast: bool) -> None:
        for _ in range(count):
            with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
                loss = model(dense, pooled).float().mean()
            torch.autograd.grad(loss, [pooled, *model.parameters()])

    def tflop_s(precision: Precision) -> float:
        torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
        autocast = precision == "bfloat16"
        train(1, autocast)
        rounds = [
            clock(lambda: train(steps, autocast), steps, device) for _ in range(timing.rounds)
        ]
        return float(f"{flops / StepTime.of(rounds).median / 1e9:.3g}")

    # As in a job's plan, a step counts as three forward passes.
    with FlopCounterMode(display=False) as counter:
        model(dense, pooled)
    flops = 3 * counter.get_total_flops()
    before = torch.get_float32_matmul_precision()
    try:
        return {f"{precision}_tflop_s": tflop_s(precision) for precision in get_args(Precision)}
    finally:
        torch.set_float32_matmul_precision(before)
