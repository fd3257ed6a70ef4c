"""Let the pickles of earlier releases load."""

from ._blocks.apply import apply_policy, remove_policy
from ._blocks.block import Attachment, PolicyBlock
from ._blocks.report import policy_report
from ._common.joining import new_joined
from ._common.old_names import alias
from ._compiled.partition import partition
from ._planning.memory import measure_peak
from ._planning.plan import BlockPlan, Plan
from ._planning.planner import BudgetError, plan
from ._policy.decisions import Decision, PolicyReport
from ._policy.policy import Policy, PolicyWarning
from ._policy.rules import OpCall, Rule


def restore_old_names() -> None:
    alias("_apply", apply_policy, remove_policy)
    alias("_block", Attachment, _blank=lambda base: new_joined(base, PolicyBlock))
    alias("_explain", policy_report)
    alias("_memory", measure_peak)
    alias("_partition", partition)
    alias("_plan", BlockPlan, Plan)
    alias("_planner", BudgetError, plan)
    alias("_policy", Policy, PolicyWarning)
    alias("_report", Decision, PolicyReport)
    alias("_rules", OpCall, Rule)
    alias("_joining", new_joined)
