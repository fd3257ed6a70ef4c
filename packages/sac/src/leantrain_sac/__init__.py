"""Choose what backward saves and what it recomputes: by rules, or from a memory budget."""

from ._apply import apply_policy, remove_policy
from ._explain import policy_report
from ._memory import measure_peak
from ._partition import partition
from ._plan import BlockPlan, Plan
from ._planner import BudgetError, plan
from ._policy import Policy, PolicyWarning
from ._report import PolicyReport
from ._rules import OpCall, Rule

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
