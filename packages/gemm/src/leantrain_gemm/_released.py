"""Let the pickles of version 0.1.0 load. A pickle names the module in which a class then stood."""

import sys
from dataclasses import is_dataclass
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any

from ._candidates.registry import register_candidate, unregister_candidate
from ._formats.tunableop import TunableOpEntry, TunableOpFile, read_tunableop
from ._runtime.switch import disable, enable, tune_pending, tuning, tuning_report
from ._tuning.report import ReportLine, TuningReport


def restore_old_names() -> None:
    _alias("_candidates", register_candidate, unregister_candidate)
    _alias("_report", TuningReport, Line=ReportLine)
    _alias("_switch", disable, enable, tune_pending, tuning, tuning_report)
    _alias("_tunableop", TunableOpEntry, TunableOpFile, read_tunableop)


def _alias(old_module: str, *objects: Any, **renamed: Any) -> None:
    path = f"{__package__}.{old_module}"
    module = sys.modules.setdefault(path, module_from_spec(ModuleSpec(path, None)))
    vars(module).update({item.__name__: item for item in objects}, **renamed)
    # Data keeps its old name, by which `torch.load(weights_only=True)` finds it among allowed classes.
    for item in objects:
        if isinstance(item, type) and (is_dataclass(item) or issubclass(item, tuple)):
            item.__module__ = path
