"""Compute an LM head and its losses without the full logits."""

from . import _released
from ._deferred.logit_losses import chunked_cross_entropy, chunked_logprobs, distillation_loss
from ._deferred.tensor import linear_logits
from ._loss.linear_losses import linear_cross_entropy, token_logprobs
from ._loss.objectives import TokenScores
from ._model.chunking import chunk_head, unchunk_head
from ._model.mixin import ChunkedHeadMixin
from ._model.verify import HeadVerdict, verify_head
from ._trainers.trainer import chunk_trainer, unchunk_trainer
from ._whole import FullLogitsWarning

__all__ = [
    "ChunkedHeadMixin",
    "FullLogitsWarning",
    "HeadVerdict",
    "TokenScores",
    "chunk_head",
    "chunk_trainer",
    "chunked_cross_entropy",
    "chunked_logprobs",
    "distillation_loss",
    "linear_cross_entropy",
    "linear_logits",
    "token_logprobs",
    "unchunk_head",
    "unchunk_trainer",
    "verify_head",
]
__version__ = "0.1.0"

_released.restore_old_names()
