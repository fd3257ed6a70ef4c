"""Let the pickles of version 0.1.0 load. A pickle names the module in which a class then stood."""

import sys
from dataclasses import is_dataclass
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any

from ._blocks.apply import apply_policy, remove_policy
from ._blocks.block import Attachment, PolicyBlock
from ._blocks.report import policy_report
from ._compiled.partition import partition
from ._joining import new_joined
from ._planning.memory import measure_peak
from ._planning.plan import BlockPlan, Plan
from ._planning.planner import BudgetError, plan
from ._policy.decisions import Decision, PolicyReport
from ._policy.policy import Policy, PolicyWarning
from ._policy.rules import OpCall, Rule


def restore_old_names() -> None:
    _alias("_apply", apply_policy, remove_policy)
    _alias("_block", Attachment, _blank=lambda base: new_joined(base, PolicyBlock))
    _alias("_explain", policy_report)
    _alias("_memory", measure_peak)
    _alias("_partition", partition)
    _alias("_plan", BlockPlan, Plan)
    _alias("_planner", BudgetError, plan)
    _alias("_policy", Policy, PolicyWarning)
    _alias("_report", Decision, PolicyReport)
    _alias("_rules", OpCall, Rule)


def _alias(old_module: str, *objects: Any, **renamed: Any) -> None:
    path = f"{__package__}.{old_module}"
    module = sys.modules.setdefault(path, module_from_spec(ModuleSpec(path, None)))
    vars(module).update({item.__name__: item for item in objects}, **renamed)
    # Data keeps its old name, by which `torch.load(weights_only=True)` finds it among allowed classes.
    for item in objects:
        if isinstance(item, type) and (is_dataclass(item) or issubclass(item, tuple)):
            item.__module__ = path
