"""Shard a model so that checkpointing and torch.compile keep working, and see that they do."""

from . import _released
from ._reports.dry_run import dry_run
from ._reports.step_report import Collective, TraceReport, trace_report
from ._sharding.shard import shard
from ._sharding.training import clip_grad_norm_, no_sync, token_denominator
from ._sharding.units import ShardWarning
from ._storage.checkpoint import full_state_dict, load_checkpoint, save_checkpoint

__all__ = [
    "Collective",
    "ShardWarning",
    "TraceReport",
    "clip_grad_norm_",
    "dry_run",
    "full_state_dict",
    "load_checkpoint",
    "no_sync",
    "save_checkpoint",
    "shard",
    "token_denominator",
    "trace_report",
]
__version__ = "0.1.0"

_released.restore_old_names()
