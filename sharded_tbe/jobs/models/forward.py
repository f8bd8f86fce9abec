"""The one forward pass of a dense model, for training, evaluation, exports and planning."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from sharded_tbe.jobs.config.job import Job
from sharded_tbe.models.building import checked_logits

TRIAL_ROWS = 16


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put `model` in eval mode, and then give each of its modules the mode that it had."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        model.train()  # A model may override this to undo more of `eval` than the flags.
        for module, was_training in modes:
            module.training = was_training


class DenseForward:
    """Turns a batch and the sums of its bags' rows into logits.

    Tables only sum, so that one module and one cache serve tables of both poolings. The features
    of `pooling: mean` are divided by the lengths of their bags here.
    """

    def __init__(self, job: Job, device: torch.device, *, autocast: bool = False) -> None:
        self._config = job.model
        self._autocast = autocast
        is_mean = [job.tables[table].pooling == "mean" for table in job.features.values()]
        self._any_mean = any(is_mean)
        self._is_mean = torch.tensor(is_mean, device=device)[:, None]  # [features, 1]
        dims = torch.tensor(list(job.feature_dims.values()))
        self._feature_of_column = torch.repeat_interleave(dims).to(device)

    def __call__(self, model: nn.Module, dense: Tensor, lengths: Tensor, sums: Tensor) -> Tensor:
        """A float32 logit for each row of `dense`. Further rows of `sums` are padding."""
        pooled = self._pool(lengths, sums)
        if len(dense) < len(pooled):
            pooled = pooled[: len(dense)]
        return self.run_model(model, dense, pooled)

    def run_model(self, model: nn.Module, dense: Tensor, pooled: Tensor) -> Tensor:
        """Float32 logits for inputs that are already pooled, and have no padding."""
        if not self._config.is_built_in:
            pooled = pooled.clone()  # Autograd would not let the model change a leaf in place.
        with torch.autocast(dense.device.type, torch.bfloat16, enabled=self._autocast):
            logits = model(dense, pooled)
        return checked_logits(logits, len(dense), self._config.type)

    def _pool(self, lengths: Tensor, sums: Tensor) -> Tensor:
        if not self._any_mean:
            return sums
        lengths = lengths.view(len(self._is_mean), -1).clamp(min=1)
        divisors = torch.where(self._is_mean, lengths, 1)  # [features, B]
        return sums / divisors.T[:, self._feature_of_column]


def trial_forward(job: Job, model: nn.Module) -> None:
    """Run `model` on the CPU, on `TRIAL_ROWS` rows of zeros."""
    dense = torch.zeros(TRIAL_ROWS, job.data.num_dense)
    pooled = torch.zeros(TRIAL_ROWS, sum(job.feature_dims.values()))
    pooled.requires_grad_(torch.is_grad_enabled())
    DenseForward(job, torch.device("cpu")).run_model(model, dense, pooled)
