"""The parameter that TorchRec shows for each table, made to obey `requires_grad_`."""

from collections.abc import Callable, Set
from typing import Any, Self

import torch
from torchrec.distributed.composable.table_batched_embedding_slice import TableBatchedEmbeddingSlice


class FusedTableParameter(TableBatchedEmbeddingSlice):
    """A table that a fused optimizer trains.

    As under FBGEMM its `requires_grad` starts as False, which keeps it out of dense optimizers.
    Setting that freezes or thaws the table.
    """

    set_trained: Callable[[bool], None]

    @property
    def requires_grad(self) -> bool:
        return super().requires_grad

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self.requires_grad_(requires_grad)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.set_trained(requires_grad)
        return super().requires_grad_(requires_grad)


class DenseTableParameter(TableBatchedEmbeddingSlice):
    """A table of TorchRec's dense kernel, which has one gradient for all of its tables.

    A frozen one shows no gradient, so optimizers pass it by.
    """

    _is_frozen = False

    @classmethod
    def in_place_of(cls, stock: TableBatchedEmbeddingSlice) -> Self:
        span = stock._start_offset, stock._end_offset
        parameter = cls(stock._original_tensor, *span, *stock.shape)
        stock._original_tensor.register_hook(parameter._without_own_share)
        return parameter

    @property
    def requires_grad(self) -> bool:
        return super().requires_grad and not self._is_frozen

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self._is_frozen = not requires_grad

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    @property
    def grad(self) -> torch.Tensor | None:
        return None if self._is_frozen else super().grad

    @grad.setter
    def grad(self, gradient: torch.Tensor | None) -> None:
        TableBatchedEmbeddingSlice.grad.fset(self, gradient)

    def _without_own_share(self, gradient: torch.Tensor) -> torch.Tensor:
        """Nothing zeroes a frozen table's share, which would pile up until it is thawed."""
        if self._is_frozen:
            gradient = gradient.clone()
            gradient[self._start_offset : self._end_offset] = 0
        return gradient


def make_freezable(dense_kernel: Any, frozen: Set[str]) -> None:
    """Give a dense kernel parameters that can be frozen, before TorchRec registers them."""
    dense_kernel._param_per_table = {
        name: DenseTableParameter.in_place_of(stock).requires_grad_(name not in frozen)
        for name, stock in dense_kernel.named_parameters_by_table()
    }
