"""Let the pickles of earlier releases load."""

from ._common.joining import new_joined
from ._common.old_names import alias
from ._deferred.logit_losses import chunked_cross_entropy, chunked_logprobs, distillation_loss
from ._deferred.tensor import linear_logits
from ._loss.linear_losses import linear_cross_entropy, token_logprobs
from ._loss.objectives import TokenScores
from ._model.chunking import ChunkedModel, Chunking, chunk_head, unchunk_head
from ._model.mixin import ChunkedHeadMixin
from ._model.projection import DeferringProjection
from ._model.verify import HeadVerdict, verify_head
from ._whole import FullLogitsWarning


def restore_old_names() -> None:
    alias("_chunk_head", ChunkedModel, Chunking, chunk_head, unchunk_head)
    alias("_extension", _new_extended=new_joined)
    alias("_logit_losses", chunked_cross_entropy, chunked_logprobs, distillation_loss, linear_logits)
    alias("_losses", linear_cross_entropy, token_logprobs)
    alias("_mixin", ChunkedHeadMixin)
    alias("_objectives", TokenScores)
    alias("_projection", DeferringProjection)
    alias("_recipe", FullLogitsWarning)
    alias("_verify", HeadVerdict, verify_head)
    alias("_joining", new_joined)
