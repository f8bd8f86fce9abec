import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sharded_tbe.jobs import metrics as metrics_module
from sharded_tbe.jobs.metrics import ClickMetrics


def compute(logits, labels):
    metrics = ClickMetrics()
    for part in (slice(2), slice(2, None)):
        metrics.update(torch.tensor(logits[part]), torch.tensor(labels[part]))
    return metrics.compute()


@given(
    st.lists(st.tuples(st.integers(-20, 20), st.integers(0, 1)), max_size=30), st.integers(1, 40)
)
def test_metrics_match_their_definitions(monkeypatch, rows, chunk):
    monkeypatch.setattr(metrics_module, "CHUNK_ROWS", chunk)
    rows = [*rows, (0, 0), (1, 1)]
    clicked, others = ([logit for logit, label in rows if label == y] for y in (1, 0))
    wins = sum((a > b) + (a == b) / 2 for a in clicked for b in others)
    loss = sum(math.log1p(math.exp(-x if y else x)) for x, y in rows) / len(rows)
    rate = len(clicked) / len(rows)
    baseline = -sum(math.log(rate if y else 1 - rate) for _, y in rows) / len(rows)
    expected = {
        "auc": wins / len(clicked) / len(others),
        "logloss": loss,
        "normalized_entropy": loss / baseline,
        "calibration": sum(1 / (1 + math.exp(-x)) for x, _ in rows) / len(clicked),
        "rows": len(rows),
    }
    assert compute(*zip(*rows, strict=True)) == pytest.approx(expected, rel=1e-5)


def test_undefined_metrics_are_none():
    assert set(compute([], []).values()) == {None, 0}
    one_class = compute([0.0] * 3, [0] * 3)
    assert one_class["logloss"] == pytest.approx(math.log(2))
    assert one_class["auc"] is one_class["normalized_entropy"] is one_class["calibration"] is None


def test_predictions_must_be_finite():
    with pytest.raises(ValueError, match="not finite"):
        compute([0.0, math.nan], [0, 1])
