"""Choose what backward saves and what it recomputes: by rules, or from a memory budget."""

from . import _released
from ._blocks.apply import apply_policy, remove_policy
from ._blocks.report import policy_report
from ._compiled.partition import partition
from ._planning.memory import measure_peak
from ._planning.plan import BlockPlan, Plan
from ._planning.planner import BudgetError, plan
from ._policy.decisions import PolicyReport
from ._policy.policy import Policy, PolicyWarning
from ._policy.rules import OpCall, Rule

__all__ = [
    "BlockPlan",
    "BudgetError",
    "OpCall",
    "Plan",
    "Policy",
    "PolicyReport",
    "PolicyWarning",
    "Rule",
    "apply_policy",
    "measure_peak",
    "partition",
    "plan",
    "policy_report",
    "remove_policy",
]
__version__ = "0.1.0"

_released.restore_old_names()
