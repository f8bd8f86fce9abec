"""Time a compiled bfloat16 DLRM-DCNv2 step behind the cache, beside the same step in HBM."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from sharded_tbe.bench.harness.batches import Inputs, draw
from sharded_tbe.bench.harness.dense import DCN_V2, DENSE_INPUTS
from sharded_tbe.bench.harness.timing import DrawnBatches, Timing
from sharded_tbe.bench.harness.workloads import Workload
from sharded_tbe.bench.tables.results import Result, per_step
from sharded_tbe.bench.tables.sides import LEARNING_RATE, Ours, time_sides
from sharded_tbe.jobs.training.dense import COMPILER_OPTIONS
from sharded_tbe.jobs.training.replay import Replayed
from sharded_tbe.models.building import build


class WholeStep(Ours):
    """Our module under a dense model, which on a GPU is compiled and replayed as in a job."""

    def __init__(self, name: str, workload: Workload, device: torch.device) -> None:
        self.name = name
        super().__init__(workload, device)
        torch.manual_seed(0)
        dims = {f"t{number}": feature.dim for number, feature in enumerate(workload.features)}
        self._model = build(DCN_V2, DENSE_INPUTS, dims).to(device)
        self._optimizer = torch.optim.SGD(self._model.parameters(), LEARNING_RATE)
        self._dense = torch.rand(workload.batch_size, DENSE_INPUTS, device=device)
        self._labels = (self._dense[:, 0] < 0.25).float()
        self._train_dense: Callable[[Tensor], Tensor] = partial(self._dense_step, self._loss)
        if device.type == "cuda":
            loss = torch.compile(self._loss, dynamic=False, options=COMPILER_OPTIONS)  # type: ignore
            self._train_dense = Replayed(partial(self._dense_step, loss), _refuse, lambda: None)

    @property
    def prefetch_depth(self) -> int:
        return 1 if self.workload.placement == "hbm" else self.workload.prefetch

    def step(self, batch: Inputs, gradient: Tensor | None) -> Tensor:
        """The dense model gives the gradient."""
        output = self.forward(batch)
        with torch.autograd.set_multithreading_enabled(False):
            output.backward(self._train_dense(output.detach()))
        return output.detach()

    def _loss(self, pooled: Tensor) -> Tensor:
        with torch.autocast(self.device.type, torch.bfloat16):
            logits = self._model(self._dense, pooled)
        return F.binary_cross_entropy_with_logits(logits.float(), self._labels)

    def _dense_step(self, loss: Callable[[Tensor], Tensor], pooled: Tensor) -> Tensor:
        pooled = pooled.detach().requires_grad_()
        loss(pooled).backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        assert pooled.grad is not None
        return pooled.grad


def _refuse(reason: str) -> None:
    raise RuntimeError(f"the dense model could not be captured: {reason}")


def measure_compiled(workload: Workload, timing: Timing) -> Result:
    """Placement changes no bit, so the last outputs must be equal."""
    device, steps = timing.device, timing.steps
    drawn = DrawnBatches(draw(workload, device), workload.warmup, timing)
    ours = WholeStep("ours", workload, device)
    sides = [ours]
    if not timing.alone:
        sides.append(WholeStep("hbm", replace(workload, placement="hbm"), device))

    def train(side: WholeStep, batches: Sequence[Inputs]) -> Tensor:
        return side.train(batches, gradient=None)

    result = Result(workload=workload, ids=len(drawn.last.indices))
    result.sides, stats = time_sides(sides, drawn, train, timing)
    result.sides["ours"].cache_per_step = per_step([stats], steps * timing.rounds)
    for peer in sides[1:]:
        result.check("outputs", train(ours, [drawn.last]), train(peer, [drawn.last]), tolerance=0)
    result.compare()
    return result
