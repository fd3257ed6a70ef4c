"""Let the pickles of earlier releases load."""

from ._blocks.block import Attachment, PolicyBlock
from ._common.joining import new_joined
from ._common.old_names import alias
from ._errors import BudgetError
from ._limiting.controller import LimitedModel
from ._limiting.trainers import CallDirectly, ControlledForward
from ._planning.peak_check import PeakCheck
from ._planning.plan import BlockPlan, Plan
from ._policy.decisions import Decision, PolicyReport


def restore_old_names() -> None:
    alias("_block", Attachment, _blank=lambda base: new_joined(base, PolicyBlock))
    alias("_joining", new_joined)
    alias("_limiting.model", LimitedModel)
    alias("_limiting.takeover", _CallDirectly=CallDirectly, _GovernedForward=ControlledForward)
    alias("_plan", BlockPlan, Plan)
    alias("_planner", BudgetError)
    alias("_planning.audit", Auditor=PeakCheck)
    alias("_report", Decision, PolicyReport)
