"""Shard a model so that checkpointing and torch.compile keep working, and see that they do."""

from ._checkpoint import full_state_dict, load_checkpoint, save_checkpoint
from ._dry_run import dry_run
from ._shard import shard
from ._trace import Collective, TraceReport, trace_report
from ._training import clip_grad_norm_, no_sync, token_denominator
from ._units import ShardWarning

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
