"""Let the pickles of earlier releases load."""

from ._common.joining import new_joined
from ._common.old_names import alias
from ._deferred.logit_losses import chunked_cross_entropy, chunked_logprobs, distillation_loss
from ._loss.linear_losses import linear_cross_entropy, token_logprobs
from ._loss.objectives import TokenScores
from ._model.chunking import ChunkedModel, Chunking
from ._model.mixin import ChunkedHeadMixin
from ._model.projection import DeferringProjection
from ._model.verify import HeadVerdict


def restore_old_names() -> None:
    alias("_chunk_head", ChunkedModel, Chunking)
    alias("_extension", _new_extended=new_joined)
    alias("_joining", new_joined)
    alias("_mixin", ChunkedHeadMixin)
    alias("_objectives", TokenScores)
    alias("_projection", DeferringProjection)
    alias("_verify", HeadVerdict)
    # A pickled model may hold its loss function as an attribute.
    alias("_logit_losses", chunked_cross_entropy, chunked_logprobs, distillation_loss)
    alias("_losses", linear_cross_entropy, token_logprobs)
