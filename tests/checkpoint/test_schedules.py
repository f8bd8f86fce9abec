"""A resumed run has the rates and the counts of one that never stopped."""

import json

import pytest
import torch
from torch.optim import lr_scheduler as lr

from sharded_tbe import checkpoint, optim
from tests.checkpoint.test_checkpoint import Trainer, assert_equal

SCHEDULES = {
    "step": lambda sgd: lr.StepLR(sgd, 2, 0.1),
    "milestones": lambda sgd: lr.MultiStepLR(sgd, [3, 6]),
    "cosine": lambda sgd: lr.CosineAnnealingLR(sgd, 10),
    "one cycle": lambda sgd: lr.OneCycleLR(sgd, [1.0, 2.0], total_steps=12),
    "plateau": lambda sgd: lr.ReduceLROnPlateau(sgd, patience=1),
    "sequence": lambda sgd: lr.SequentialLR(
        sgd, [lr.LinearLR(sgd, 0.1, total_iters=2), lr.MultiStepLR(sgd, [1, 4])], [2]
    ),
}


class Scheduled:
    def __init__(self, name):
        self.model = Trainer()
        linear, norm = self.model.dense
        groups = [{"params": linear.parameters()}, {"params": norm.parameters(), "lr": 0.5}]
        self.sgd = torch.optim.SGD(groups, lr=1.0, momentum=0.9)
        self.schedule = SCHEDULES[name](self.sgd)

    def settings(self, steps):
        seen = []
        for _ in range(steps):
            seen += [(group["lr"], group["momentum"]) for group in self.sgd.param_groups]
            self.sgd.step()
            self.schedule.step(*[1.0] * isinstance(self.schedule, lr.ReduceLROnPlateau))
        return seen


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedulers_state_in_extra_resumes_its_rates(name, tmp_path):
    first, second = Scheduled(name), Scheduled(name)
    first.settings(5)
    extra = {"step": 5, "schedule": first.schedule.state_dict()}
    checkpoint.save(tmp_path / "x", first.model, first.sgd, extra=extra)
    loaded = checkpoint.load(tmp_path / "x", second.model, second.sgd)
    second.schedule.load_state_dict(loaded["schedule"])
    assert loaded == extra
    assert second.settings(4) == first.settings(4)


def test_the_first_release_left_enough_in_its_json(tmp_path):
    first, second = Scheduled("milestones"), Scheduled("milestones")
    first.settings(5)
    checkpoint.save(tmp_path / "x", first.model, first.sgd)
    header = {"version": 1, "extra": first.schedule.state_dict(), "optimizer": True, "numbers": {}}
    (tmp_path / "x/checkpoint.json").write_text(json.dumps(header))
    second.schedule.load_state_dict(checkpoint.load(tmp_path / "x", second.model, second.sgd))
    assert second.settings(4) == first.settings(4)


def test_without_a_scheduler_the_new_rates_stay(tmp_path):
    first, second = Scheduled("step"), Trainer(fused=optim.Adam(0.7))
    checkpoint.save(tmp_path / "x", first.model, first.model.optimizer)
    second.optimizer.param_groups[0]["lr"] = 0.3
    checkpoint.load(tmp_path / "x", second, second.optimizer)
    assert (second.optimizer.param_groups[0]["lr"], second.tables.get_learning_rate()) == (0.3, 0.7)


COUNTER = optim.CounterRowwiseAdagrad(
    0.1, counter_halflife=20, learning_rate_mode="tail_id_lr_increase", max_counter_update_freq=50
)


@pytest.mark.parametrize("through", ["checkpoint", "state dict", "pickle"])
def test_counter_adagrad_resumes_exactly(through, device, tmp_path):
    first = Trainer(fused=COUNTER, device=device).run(range(6))
    second = Trainer(fused=COUNTER, device=device, seed=1)
    checkpoint.save(tmp_path / "x", first, first.optimizer)
    checkpoint.load(tmp_path / "x", second, second.optimizer)
    if through != "checkpoint":
        second.tables = Trainer(fused=COUNTER, device=device, seed=1).tables
        second.tables.load_state_dict(first.tables.state_dict())
    if through == "pickle":
        torch.save(first.tables, tmp_path / "whole.pt")
        second.tables = torch.load(tmp_path / "whole.pt", weights_only=False)
    assert_equal(second.run(range(6, 9)).snapshot(), first.run(range(6, 9)).snapshot())
