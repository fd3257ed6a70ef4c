"""An LM head and its losses without the full logits."""

from ._chunk_head import chunk_head, unchunk_head
from ._logit_losses import chunked_cross_entropy, chunked_logprobs, distillation_loss, linear_logits
from ._losses import linear_cross_entropy, token_logprobs
from ._mixin import ChunkedHeadMixin
from ._objectives import TokenScores
from ._recipe import FullLogitsWarning
from ._verify import HeadVerdict, verify_head

__all__ = [
    "ChunkedHeadMixin",
    "FullLogitsWarning",
    "HeadVerdict",
    "TokenScores",
    "chunk_head",
    "chunked_cross_entropy",
    "chunked_logprobs",
    "distillation_loss",
    "linear_cross_entropy",
    "linear_logits",
    "token_logprobs",
    "unchunk_head",
    "verify_head",
]
