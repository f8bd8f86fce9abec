"""Plans where embedding tables live, from a sample of their ids.

`planners.torchrec` does the same for a TorchRec model.
"""

from planners.explain import print_plan
from planners.hardware import Costs, Hardware
from planners.plan import Plan, TablePlan, load_plan, make_plan
from planners.problem import RankEstimate
from planners.profile import Profile
from planners.shortfall import DoesNotFitError
from planners.spec import Constraint, TableSpec, Training

__all__ = [
    "Constraint",
    "Costs",
    "DoesNotFitError",
    "Hardware",
    "Plan",
    "Profile",
    "RankEstimate",
    "TablePlan",
    "TableSpec",
    "Training",
    "load_plan",
    "make_plan",
    "print_plan",
]
