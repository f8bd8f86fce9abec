"""Quality of click predictions."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sharded_tbe.jobs.divergence import diverged
from sharded_tbe.jobs.ranks import Ranks

Metrics = dict[str, float | None]

# Logits leave their device, and go to other ranks, this many at a time.
CHUNK_ROWS = 2**19


@dataclass
class _Sums:
    """Sums over some rows."""

    rows: int = 0
    clicks: int = 0
    loss: float = 0.0
    predicted_clicks: float = 0.0
    not_finite: int = 0


class ClickMetrics:
    """Exact metrics over all rows seen.

    A rank keeps only the logits of its own rows: 4 bytes each, and twice that while it sorts them.
    The host waits for the device once in `CHUNK_ROWS` rows.
    """

    def __init__(self) -> None:
        self._sums = _Sums()
        self._clicked: list[np.ndarray] = []
        self._others: list[np.ndarray] = []
        self._pending: list[tuple[Tensor, Tensor]] = []
        self._pending_rows = 0

    def update(self, logits: Tensor, labels: Tensor) -> None:
        self._pending.append((logits.detach().to(torch.float32, copy=True), labels.bool()))
        self._pending_rows += len(logits)
        if self._pending_rows >= CHUNK_ROWS:
            self._absorb_pending()

    def compute(self, ranks: Ranks | None = None) -> Metrics:
        """The metrics of every rank's rows together. Those that the rows leave undefined are None.

        Normalized entropy is the log loss over that of always predicting the click rate, and
        calibration is predicted clicks over real ones.
        """
        self._absorb_pending()
        ranks = ranks or Ranks(torch.device("cpu"))
        shares = ranks.gather(self._sums)
        if any(share.not_finite for share in shares):
            raise diverged("the model's predictions are not finite")
        rows, clicks = sum(share.rows for share in shares), sum(share.clicks for share in shares)
        auc = logloss = normalized_entropy = calibration = None
        if rows:
            logloss = sum(share.loss for share in shares) / rows
            if 0 < clicks < rows:
                most_clicks = max(share.clicks for share in shares)
                auc = self._ordered_pairs(ranks, most_clicks) / (clicks * (rows - clicks))
                normalized_entropy = logloss / _entropy(clicks / rows)
                calibration = sum(share.predicted_clicks for share in shares) / clicks
        return {
            "auc": auc,
            "logloss": logloss,
            "normalized_entropy": normalized_entropy,
            "calibration": calibration,
            "rows": rows,
        }

    def _absorb_pending(self) -> None:
        if not self._pending:
            return
        logits, labels = (torch.cat(parts).cpu() for parts in zip(*self._pending, strict=True))
        self._pending, self._pending_rows = [], 0
        exact, sums = logits.double(), self._sums
        sums.rows += len(labels)
        sums.clicks += int(labels.sum())
        sums.loss += float(torch.nn.functional.softplus(torch.where(labels, -exact, exact)).sum())
        sums.predicted_clicks += float(exact.sigmoid().sum())
        sums.not_finite += len(labels) - int(logits.isfinite().sum())
        self._clicked.append(logits[labels].numpy())
        self._others.append(logits[~labels].numpy())

    def _ordered_pairs(self, ranks: Ranks, most_clicks: int) -> float:
        """The pairs of a clicked row and another in which the first has the higher logit.

        A tie counts half. Each rank compares every rank's clicked rows with its own other rows.
        """
        clicked, others = _sort_into_one(self._clicked), _sort_into_one(self._others)
        twice_the_pairs = 0
        for start in range(0, most_clicks, CHUNK_ROWS):
            for chunk in ranks.gather(clicked[start : start + CHUNK_ROWS]):
                twice_the_pairs += int(others.searchsorted(chunk, "left").sum())
                twice_the_pairs += int(others.searchsorted(chunk, "right").sum())
        return sum(ranks.gather(twice_the_pairs)) / 2


def _sort_into_one(parts: list[np.ndarray]) -> np.ndarray:
    """Replace `parts` with one sorted array, and return that."""
    parts[:] = [np.concatenate([np.empty(0, np.float32), *parts])]
    parts[0].sort()
    return parts[0]


def _entropy(click_rate: float) -> float:
    """The log loss of always predicting `click_rate`."""
    return -(click_rate * math.log(click_rate) + (1 - click_rate) * math.log(1 - click_rate))
