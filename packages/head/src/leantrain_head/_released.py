"""Let the pickles of version 0.1.0 load. A pickle names the module in which a class then stood."""

import sys
from dataclasses import is_dataclass
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any

from ._deferred.logit_losses import chunked_cross_entropy, chunked_logprobs, distillation_loss
from ._deferred.tensor import linear_logits
from ._joining import new_joined
from ._loss.linear_losses import linear_cross_entropy, token_logprobs
from ._loss.objectives import TokenScores
from ._model.chunking import ChunkedModel, Chunking, chunk_head, unchunk_head
from ._model.mixin import ChunkedHeadMixin
from ._model.projection import DeferringProjection
from ._model.verify import HeadVerdict, verify_head
from ._whole import FullLogitsWarning


def restore_old_names() -> None:
    _alias("_chunk_head", ChunkedModel, Chunking, chunk_head, unchunk_head)
    _alias("_extension", _new_extended=new_joined)
    _alias("_logit_losses", chunked_cross_entropy, chunked_logprobs, distillation_loss, linear_logits)
    _alias("_losses", linear_cross_entropy, token_logprobs)
    _alias("_mixin", ChunkedHeadMixin)
    _alias("_objectives", TokenScores)
    _alias("_projection", DeferringProjection)
    _alias("_recipe", FullLogitsWarning)
    _alias("_verify", HeadVerdict, verify_head)


def _alias(old_module: str, *objects: Any, **renamed: Any) -> None:
    path = f"{__package__}.{old_module}"
    module = sys.modules.setdefault(path, module_from_spec(ModuleSpec(path, None)))
    vars(module).update({item.__name__: item for item in objects}, **renamed)
    # Data keeps its old name, by which `torch.load(weights_only=True)` finds it among allowed classes.
    for item in objects:
        if isinstance(item, type) and (is_dataclass(item) or issubclass(item, tuple)):
            item.__module__ = path
