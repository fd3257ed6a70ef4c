"""Gate code on torch's version, and compile a model the best way that each torch allows."""

from . import _released
from ._blocks import find_blocks
from ._capabilities import capabilities, has_capability, requires_capability
from ._compiler import CompileError, CompileWarning
from ._lora import fuse_lora, unfuse_lora
from ._model import compile_loss, compile_model, compile_report, uncompile_model
from ._report import CompileReport
from ._state_dict import clean_state_dict
from ._toolchain import MissingCompilerError
from ._unpadding.model import repad_model, unpad_model
from ._unpadding.report import PaddingReport, padding_report
from ._unpadding.trainer import repad_trainer, unpad_trainer
from ._versions import (
    UnsupportedTorchError,
    Version,
    parse_version,
    requires_torch,
    select_by_version,
    torch_at_least,
)
from ._warm_start import load_compile_cache, save_compile_cache

__all__ = [
    "CompileError",
    "CompileReport",
    "CompileWarning",
    "MissingCompilerError",
    "PaddingReport",
    "UnsupportedTorchError",
    "Version",
    "capabilities",
    "clean_state_dict",
    "compile_loss",
    "compile_model",
    "compile_report",
    "find_blocks",
    "fuse_lora",
    "has_capability",
    "load_compile_cache",
    "padding_report",
    "parse_version",
    "repad_model",
    "repad_trainer",
    "requires_capability",
    "requires_torch",
    "save_compile_cache",
    "select_by_version",
    "torch_at_least",
    "uncompile_model",
    "unfuse_lora",
    "unpad_model",
    "unpad_trainer",
]
__version__ = "0.1.0"

_released.restore_old_names()
