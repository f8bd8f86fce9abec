"""Optimizers that are fused into the backward pass. Those that FBGEMM has use its formulas."""

from sharded_tbe.optim.adagrad import Adagrad, CounterRowwiseAdagrad, RowwiseAdagrad
from sharded_tbe.optim.adam import LAMB, Adam, PartialRowwiseAdam, PartialRowwiseLAMB
from sharded_tbe.optim.base import Optimizer
from sharded_tbe.optim.ftrl import FTRL
from sharded_tbe.optim.sgd import LARS, SGD

__all__ = [
    "FTRL",
    "LAMB",
    "LARS",
    "SGD",
    "Adagrad",
    "Adam",
    "CounterRowwiseAdagrad",
    "Optimizer",
    "PartialRowwiseAdam",
    "PartialRowwiseLAMB",
    "RowwiseAdagrad",
]

_BUILT_IN = (
    SGD,
    Adagrad,
    RowwiseAdagrad,
    CounterRowwiseAdagrad,
    Adam,
    PartialRowwiseAdam,
    LAMB,
    PartialRowwiseLAMB,
    LARS,
    FTRL,
)
BY_CONFIG_NAME: dict[str, type[Optimizer]] = {str(kind.config_name): kind for kind in _BUILT_IN}
BY_FBGEMM_NAME: dict[str, type[Optimizer]] = {
    **{kind.fbgemm_name: kind for kind in _BUILT_IN if kind.fbgemm_name},
    # FBGEMM runs these two as their exact forms.
    "SGD": SGD,
    "ROWWISE_ADAGRAD": RowwiseAdagrad,
}
