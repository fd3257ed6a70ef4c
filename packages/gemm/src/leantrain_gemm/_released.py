"""Let the pickles of earlier releases load."""

from ._candidates.registry import register_candidate, unregister_candidate
from ._common.old_names import alias
from ._formats.tunableop import TunableOpEntry, TunableOpFile, read_tunableop
from ._runtime.switch import disable, enable, tune_pending, tuning, tuning_report
from ._tuning.report import ReportLine, TuningReport


def restore_old_names() -> None:
    alias("_candidates", register_candidate, unregister_candidate)
    alias("_report", TuningReport, Line=ReportLine)
    alias("_switch", disable, enable, tune_pending, tuning, tuning_report)
    alias("_tunableop", TunableOpEntry, TunableOpFile, read_tunableop)
