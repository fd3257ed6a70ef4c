"""Find, check, remember and use the fastest GEMM on CUDA, ROCm and CPU."""

from . import _released
from ._candidates.registry import register_candidate, unregister_candidate
from ._formats.tunableop import TunableOpEntry, TunableOpFile, read_tunableop
from ._gemm import Gemm
from ._problem import Problem
from ._runtime.switch import disable, enable, tune_pending, tuning, tuning_report
from ._settings import GemmWarning, settings
from ._tuning.report import TuningReport

__all__ = [
    "Gemm",
    "GemmWarning",
    "Problem",
    "TunableOpEntry",
    "TunableOpFile",
    "TuningReport",
    "disable",
    "enable",
    "read_tunableop",
    "register_candidate",
    "settings",
    "tune_pending",
    "tuning",
    "tuning_report",
    "unregister_candidate",
]
__version__ = "0.1.0"

_released.restore_old_names()
