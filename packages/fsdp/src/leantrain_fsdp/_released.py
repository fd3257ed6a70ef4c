"""Let the pickles of earlier releases load."""

from ._common.old_names import alias
from ._reports.step_report import Collective, TraceReport


def restore_old_names() -> None:
    alias("_trace", Collective, TraceReport)
