"""Torch's fused Adagrad kernel on a GPU, which the `torch.optim` of torch 2.11 refuses to call."""

from typing import Any

import torch


class FusedAdagrad(torch.optim.Adagrad):
    """`torch.optim.Adagrad(fused=True)`, whose learning rate may be a tensor on the GPU."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        native: Any = torch
        for group in self.param_groups:
            options = {k: group[k] for k in ("lr", "lr_decay", "weight_decay", "eps", "maximize")}
            trained = [each for each in group["params"] if each.grad is not None]
            for dtype in {each.dtype for each in trained}:
                parameters = [each for each in trained if each.dtype == dtype]
                gradients = [each.grad for each in parameters]
                sums = [self.state[each]["sum"] for each in parameters]
                steps = [self.state[each]["step"] for each in parameters]
                native._foreach_add_(steps, 1)
                native._fused_adagrad_(parameters, gradients, sums, steps, **options)
