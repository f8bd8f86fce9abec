"""Quality of click predictions."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import MeanMetric
from torchmetrics.functional.classification import binary_auroc

from sharded_tbe.jobs.ranks import Ranks


class ClickMetrics:
    """Exact metrics over all rows seen. It holds 5 bytes a row in host memory."""

    def __init__(self) -> None:
        self._logits = [torch.empty(0)]
        self._labels = [torch.empty(0, dtype=torch.bool)]

    def update(self, logits: Tensor, labels: Tensor) -> None:
        self._logits.append(logits.detach().float().cpu())
        self._labels.append(labels.bool().cpu())

    def compute(self, ranks: Ranks | None = None) -> dict[str, float | None]:
        """The metrics of every rank's rows together. Those that the rows leave undefined are None.

        Normalized entropy is the log loss over that of always predicting the click rate, and
        calibration is predicted clicks over real ones.
        """
        mine = torch.cat(self._logits), torch.cat(self._labels)
        parts = ranks.gather(mine) if ranks else [mine]
        logits, labels = (torch.cat(column) for column in zip(*parts, strict=True))
        if not logits.isfinite().all():
            raise ValueError("the model's predictions are not finite; try lower learning rates")
        rows, clicks = len(labels), int(labels.sum())
        auc = logloss = entropy = calibration = None
        if rows:
            mean = MeanMetric(sync_on_compute=False)
            mean.update(
                F.binary_cross_entropy_with_logits(logits, labels.float(), reduction="none")
            )
            logloss = float(mean.compute())
            if 0 < clicks < rows:
                predicted, rate = logits.double().sigmoid(), clicks / rows
                auc = float(binary_auroc(predicted, labels.long(), validate_args=False))
                entropy = -logloss / (rate * math.log(rate) + (1 - rate) * math.log(1 - rate))
                calibration = float(predicted.sum()) / clicks
        return {
            "auc": auc,
            "logloss": logloss,
            "normalized_entropy": entropy,
            "calibration": calibration,
            "rows": rows,
        }
