"""Quality of click predictions."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics.functional.classification import binary_auroc

from sharded_tbe.jobs.divergence import diverged
from sharded_tbe.jobs.ranks import Ranks

Metrics = dict[str, float | None]


class ClickMetrics:
    """Exact metrics over all rows seen. It holds 5 bytes for each row in host memory."""

    def __init__(self) -> None:
        self._logits = [torch.empty(0)]
        self._labels = [torch.empty(0, dtype=torch.bool)]

    def update(self, logits: Tensor, labels: Tensor) -> None:
        self._logits.append(logits.detach().float().cpu())
        self._labels.append(labels.bool().cpu())

    def compute(self, ranks: Ranks | None = None) -> Metrics:
        """The metrics of every rank's rows together. Those that the rows leave undefined are None.

        Normalized entropy is the log loss over that of always predicting the click rate, and
        calibration is predicted clicks over real ones.
        """
        logits, labels = torch.cat(self._logits), torch.cat(self._labels)
        if ranks:
            logits, labels = torch.cat(ranks.gather(logits)), torch.cat(ranks.gather(labels))
        if not logits.isfinite().all():
            raise diverged("the model's predictions are not finite")
        rows, clicks = len(labels), int(labels.sum())
        auc = logloss = normalized_entropy = calibration = None
        if rows:
            logloss = float(F.binary_cross_entropy_with_logits(logits, labels.float()))
            if 0 < clicks < rows:
                predicted = logits.double().sigmoid()
                auc = float(binary_auroc(predicted, labels.long(), validate_args=False))
                normalized_entropy = logloss / _entropy(clicks / rows)
                calibration = float(predicted.sum()) / clicks
        return {
            "auc": auc,
            "logloss": logloss,
            "normalized_entropy": normalized_entropy,
            "calibration": calibration,
            "rows": rows,
        }


def _entropy(click_rate: float) -> float:
    """The log loss of always predicting `click_rate`."""
    return -(click_rate * math.log(click_rate) + (1 - click_rate) * math.log(1 - click_rate))
