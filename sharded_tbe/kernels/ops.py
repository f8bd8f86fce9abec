"""The list of operations, and the choice between each one's Triton form and its torch twin."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from sharded_tbe._util.compat import INTERPRETED
from sharded_tbe.kernels.cache import assign, order, scan, select, touch, transfer
from sharded_tbe.kernels.keymap import choose, index, notice, renew
from sharded_tbe.kernels.keymap.choose import Replacement
from sharded_tbe.kernels.keymap.noticed import Noticed, forget_torch, forget_triton
from sharded_tbe.kernels.lookup import backward, forward, linearize, runs, weight_grad


class Ops(NamedTuple):
    """One form of every operation. The two forms of each have the same signature."""

    linearize: Callable[..., None]
    find_runs: Callable[..., None]
    forward: Callable[..., None]
    backward: Callable[..., None]
    weight_grad: Callable[..., None]
    touch: Callable[..., None]
    foresee: Callable[..., None]
    halve_history: Callable[..., None]
    scan_slots: Callable[..., None]
    pair: Callable[..., select.Pairs]
    order_pairs: Callable[..., select.Pairs]
    assign: Callable[..., assign.Moves]
    transfer: Callable[..., None]


TRITON_OPS = Ops(
    linearize=linearize.linearize_triton,
    find_runs=runs.find_runs_triton,
    forward=forward.forward_triton,
    backward=backward.backward_triton,
    weight_grad=weight_grad.weight_grad_triton,
    touch=touch.touch_triton,
    foresee=touch.foresee_triton,
    halve_history=touch.halve_history_triton,
    scan_slots=scan.scan_slots_triton,
    pair=select.pair_triton,
    order_pairs=order.order_pairs_triton,
    assign=assign.assign_triton,
    transfer=transfer.transfer_triton,
)
TORCH_OPS = Ops(
    linearize=linearize.linearize_torch,
    find_runs=runs.find_runs_torch,
    forward=forward.forward_torch,
    backward=backward.backward_torch,
    weight_grad=weight_grad.weight_grad_torch,
    touch=touch.touch_torch,
    foresee=touch.foresee_torch,
    halve_history=touch.halve_history_torch,
    scan_slots=scan.scan_slots_torch,
    pair=select.pair_torch,
    order_pairs=order.order_pairs_torch,
    assign=assign.assign_torch,
    transfer=transfer.transfer_torch,
)


class MapOps(NamedTuple):
    """The same for the key map. Its two forms agree on the map, but not on the order of chains."""

    find: Callable[..., torch.Tensor]
    notice: Callable[..., Noticed]
    choose: Callable[..., Replacement]
    unlink: Callable[..., None]
    link: Callable[..., None]
    renew: Callable[..., None]
    forget: Callable[..., None]


TRITON_MAP_OPS = MapOps(
    find=index.find_triton,
    notice=notice.notice_triton,
    choose=choose.choose_triton,
    unlink=index.unlink_triton,
    link=index.link_triton,
    renew=renew.renew_triton,
    forget=forget_triton,
)
TORCH_MAP_OPS = MapOps(
    find=index.find_torch,
    notice=notice.notice_torch,
    choose=choose.choose_torch,
    unlink=index.unlink_torch,
    link=index.link_torch,
    renew=renew.renew_torch,
    forget=forget_torch,
)


def ops_for(device: torch.device) -> Ops:
    """Triton's on a GPU. Under `TRITON_INTERPRET=1` the CPU gets Triton's too."""
    return TRITON_OPS if device.type == "cuda" or INTERPRETED else TORCH_OPS


def map_ops_for(device: torch.device) -> MapOps:
    return TRITON_MAP_OPS if ops_for(device) is TRITON_OPS else TORCH_MAP_OPS
