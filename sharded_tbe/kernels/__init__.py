"""Each operation twice: in Triton for CUDA, and in plain torch for the CPU and for reading."""

import torch

from sharded_tbe.kernels.cache import assign, transfer
from sharded_tbe.kernels.cache import score as policy
from sharded_tbe.kernels.cache import select as selection
from sharded_tbe.kernels.launch import INTERPRETED
from sharded_tbe.kernels.lookup import backward, forward, prepare
from sharded_tbe.kernels.lookup import weight_grad as scale_grad

__all__: list[str] = []


class Kernels:
    """The operations for one device. Under `TRITON_INTERPRET=1` the CPU gets Triton's too."""

    def __init__(self, device: torch.device) -> None:
        triton = device.type == "cuda" or INTERPRETED
        self.linearize = prepare.linearize_triton if triton else prepare.linearize_torch
        self.group = prepare.group_triton if triton else prepare.group_torch
        self.forward = forward.forward_triton if triton else forward.forward_torch
        self.backward = backward.backward_triton if triton else backward.backward_torch
        self.scale_grad = scale_grad.scale_grad_triton if triton else scale_grad.scale_grad_torch
        self.touch = policy.touch_triton if triton else policy.touch_torch
        self.survey = policy.survey_triton if triton else policy.survey_torch
        self.halve = policy.halve_triton if triton else policy.halve_torch
        self.pair = selection.pair_triton if triton else selection.pair_torch
        self.order = assign.order_triton if triton else assign.order_torch
        self.assign = assign.assign_triton if triton else assign.assign_torch
        self.transfer = transfer.transfer_triton if triton else transfer.transfer_torch
