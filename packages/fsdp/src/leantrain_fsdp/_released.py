"""Let the pickles of version 0.1.0 load. A pickle names the module in which a class then stood."""

import sys
from dataclasses import is_dataclass
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any

from ._reports.dry_run import dry_run
from ._reports.step_report import Collective, TraceReport, trace_report
from ._sharding.shard import shard
from ._sharding.training import clip_grad_norm_, no_sync, token_denominator
from ._sharding.units import ShardWarning
from ._storage.checkpoint import full_state_dict, load_checkpoint, save_checkpoint


def restore_old_names() -> None:
    _alias("_checkpoint", full_state_dict, load_checkpoint, save_checkpoint)
    _alias("_dry_run", dry_run)
    _alias("_shard", shard)
    _alias("_trace", Collective, TraceReport, trace_report)
    _alias("_training", clip_grad_norm_, no_sync, token_denominator)
    _alias("_units", ShardWarning)


def _alias(old_module: str, *objects: Any, **renamed: Any) -> None:
    path = f"{__package__}.{old_module}"
    module = sys.modules.setdefault(path, module_from_spec(ModuleSpec(path, None)))
    vars(module).update({item.__name__: item for item in objects}, **renamed)
    # Data keeps its old name, by which `torch.load(weights_only=True)` finds it among allowed classes.
    for item in objects:
        if isinstance(item, type) and (is_dataclass(item) or issubclass(item, tuple)):
            item.__module__ = path
