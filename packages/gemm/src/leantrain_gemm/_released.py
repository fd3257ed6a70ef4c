"""Let the pickles of earlier releases load."""

from ._common.old_names import alias
from ._formats.tunableop import TunableOpEntry, TunableOpFile
from ._tuning.report import ReportLine, TuningReport


def restore_old_names() -> None:
    alias("_report", TuningReport, Line=ReportLine)
    alias("_tunableop", TunableOpEntry, TunableOpFile)
