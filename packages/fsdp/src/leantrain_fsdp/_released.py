"""Let the pickles of earlier releases load."""

from ._common.old_names import alias
from ._reports.dry_run import dry_run
from ._reports.step_report import Collective, TraceReport, trace_report
from ._sharding.shard import shard
from ._sharding.training import clip_grad_norm_, no_sync, token_denominator
from ._sharding.units import ShardWarning
from ._storage.checkpoint import full_state_dict, load_checkpoint, save_checkpoint


def restore_old_names() -> None:
    alias("_checkpoint", full_state_dict, load_checkpoint, save_checkpoint)
    alias("_dry_run", dry_run)
    alias("_shard", shard)
    alias("_trace", Collective, TraceReport, trace_report)
    alias("_training", clip_grad_norm_, no_sync, token_denominator)
    alias("_units", ShardWarning)
