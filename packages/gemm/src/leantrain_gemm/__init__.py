"""Find, check, remember and use the fastest GEMM on CUDA, ROCm and CPU."""

from ._candidates import register_candidate, unregister_candidate
from ._gemm import Gemm
from ._problem import Problem
from ._report import TuningReport
from ._settings import GemmWarning, settings
from ._switch import disable, enable, tune_pending, tuning, tuning_report
from ._tunableop import TunableOpEntry, TunableOpFile, read_tunableop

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
