"""Warn once when training *bypasses* a chunked head: it runs the model's body, and uses the weight itself.

A call of the body outside any pass starts a *suspicion*. It is borne out in backward if the head's weight was
read meanwhile or gets a gradient of its own, and no chunked loss has run.
"""

import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._common.joining import Mixin, join, leave
from .._compat import is_in_backward, remove_forward_hooks, tree_leaves
from .._whole import FullLogitsWarning, chunked_losses
from .projection import find_projections, is_deferring

_REASON = "the head was bypassed"
# Hooks are copied and pickled with a module, so they cannot hold its owner.
_owners: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[Any]]" = weakref.WeakKeyDictionary()
# The keys are projections.
_suspicions: "weakref.WeakKeyDictionary[nn.Module, _Suspicion]" = weakref.WeakKeyDictionary()


def watch_the_body(owner: Any) -> None:
    """Hook the owner's largest part that can be called, the head aside."""
    head = owner._chunking.head_path[0]
    parts = [
        part for name, part in owner.named_children() if name != head and not isinstance(part, nn.ModuleList)
    ]
    if parts:
        body = max(parts, key=lambda part: sum(parameter.numel() for parameter in part.parameters()))
        remove_forward_hooks(body, _after_the_body)
        body.register_forward_hook(_after_the_body)
        _owners[body] = weakref.ref(owner)


def stop_watching(module: nn.Module) -> None:
    remove_forward_hooks(module, _after_the_body)
    if module in _suspicions:
        _suspicions[module].end()


class _ReadsWatched(Mixin):
    """This mixin tells a projection's suspicion that someone has read its weight."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        may_train = name == "weight" and not torch.compiler.is_compiling() and torch.is_grad_enabled()
        if may_train and self in _suspicions:
            _suspicions[self].was_read = True
        return super().__getattr__(name)


class _Suspicion:
    def __init__(self, owner: Any, projection: nn.Module) -> None:
        self.was_read = False
        self._losses = chunked_losses()
        self._projection = weakref.ref(projection)
        self._reported = owner._chunking.reported
        trained = [parameter for parameter in projection.parameters() if parameter.requires_grad]
        everywhere = [id(parameter) for _, parameter in owner.named_parameters(remove_duplicate=False)]
        # A tied weight gets a gradient from the embedding as well.
        self._hooks = [each.register_hook(self.judge(everywhere.count(id(each)) == 1)) for each in trained]
        join(projection, _ReadsWatched)
        _suspicions[projection] = self

    def judge(self, is_proof: bool) -> Callable[[Tensor], None]:
        def hook(_: Tensor) -> None:
            is_borne_out = (is_proof or self.was_read) and chunked_losses() == self._losses
            if is_borne_out and _REASON not in self._reported:
                self._reported.append(_REASON)
                warnings.warn(
                    "chunk_head does nothing here: this step trains on the head's weight without calling the "
                    "model's own forward. Under TRL, call chunk_trainer(trainer). In code of your own, call "
                    "the model and use its logits, or give the weight to linear_cross_entropy.",
                    FullLogitsWarning,
                    stacklevel=2,
                )
            if is_borne_out or chunked_losses() != self._losses or not self._hooks:
                self.end()

        return torch.utils.hooks.unserializable_hook(hook)  # type: ignore[no-any-return]

    def end(self) -> None:
        projection = self._projection()
        if projection is not None and _suspicions.get(projection) is self:
            del _suspicions[projection]
            leave(projection, _ReadsWatched)
        for hook in self._hooks:
            hook.remove()


def _after_the_body(body: nn.Module, args: Any, output: Any) -> None:
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return
    owner = _owners[body]() if body in _owners else None
    if owner is None or owner._chunking is None or _REASON in owner._chunking.reported or is_in_backward():
        return
    projection = find_projections(owner._chunking.head_of(owner))[0]
    if not is_deferring(projection):
        stop_watching(projection)
        judge = _Suspicion(owner, projection).judge(is_proof=False)
        results = [each for each in tree_leaves(output) if isinstance(each, Tensor) and each.requires_grad]
        for result in results[:1]:
            result.register_hook(judge)
