"""Choose what backward saves and what it recomputes: by rules, or from a memory budget."""

from . import _released
from ._blocks.apply import apply_policy, remove_policy
from ._blocks.report import policy_report
from ._compiled.partition import partition
from ._errors import BudgetError
from ._limiting.api import limit_memory, memory_report
from ._limiting.report import MemoryReport
from ._memory.peak import measure_peak
from ._planning.groups import RowGroups
from ._planning.plan import BlockPlan, Plan
from ._planning.planner import plan
from ._policy import Policy, PolicyWarning
from ._policy.decisions import PolicyReport
from ._predicting.prediction import predict_peak
from ._rules import OpCall, Rule
from ._stepping import step_in_backward

__all__ = [
    "BlockPlan",
    "BudgetError",
    "MemoryReport",
    "OpCall",
    "Plan",
    "Policy",
    "PolicyReport",
    "PolicyWarning",
    "RowGroups",
    "Rule",
    "apply_policy",
    "limit_memory",
    "measure_peak",
    "memory_report",
    "partition",
    "plan",
    "policy_report",
    "predict_peak",
    "remove_policy",
    "step_in_backward",
]
__version__ = "0.1.0"

_released.restore_old_names()
