"""Give an existing model the chunked losses, whatever its own code does between head and loss.

The *owner* is the module, perhaps inside wrappers, whose forward calls the head. It keeps the `Chunking`.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

# Workaround (drop with torch 2.6): the code that Dynamo writes for `forward` assumes a global named torch.
import torch
from torch import Tensor, nn

from .. import _counting
from .._checks import check_chunk_bytes
from .._common.device import has_streams
from .._common.joining import Mixin, accelerate_calls_the_class, join, leave
from .._compat import runs_while_tracing
from .._deferred.head_pass import HeadPass
from .._tiling import byte_limit
from .bypass import stop_watching, watch_the_body
from .projection import DeferringProjection, call_deferring, find_projections, is_deferring, join_projections

_Model = TypeVar("_Model", bound=nn.Module)


@dataclass
class Chunking:
    """Holds the options of `chunk_head` on the model, and the reasons that it has warned of."""

    head_path: list[str]  # The head is looked up on every pass, because adapters replace the module.
    labels_position: int | None
    chunk_bytes: int | None
    reported: list[str] = field(default_factory=list)
    shift: int | None = 1  # `Expectation` explains this.

    def head_of(self, owner: nn.Module) -> nn.Module:
        for name in self.head_path:
            owner = getattr(owner, name)
        return owner


class ChunkedModel(Mixin):
    """This mixin makes each call of a model one `HeadPass`."""

    _chunking: Chunking | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._chunking is None:
            return super().forward(*args, **kwargs)
        return run_pass(self, super().forward, args, kwargs)

    def _leantrain_usual_chunk_bytes(self, device: torch.device) -> int | None:
        """Tell leantrain-sac what the head takes unless a budget says less; see docs/architecture.md."""
        return None if self._chunking is None else byte_limit(self._chunking.chunk_bytes, device)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._chunking is not None:
            watch_the_body(self)


def run_pass(owner: Any, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Call the owner's forward as one pass, unless the call is part of one."""
    chunking = owner._chunking
    _join_head(owner)
    if is_deferring(find_projections(chunking.head_of(owner))[0]):
        return forward(*args, **kwargs)
    position = chunking.labels_position
    labels = args[position] if position is not None and position < len(args) else kwargs.get("labels")
    for_loss = labels is not None or kwargs.get("shift_labels") is not None
    head_pass = HeadPass(chunking.chunk_bytes, for_loss=for_loss, reported=chunking.reported)
    shift = chunking.shift if head_pass.must_not_wait else None
    if shift is not None and isinstance(labels, Tensor) and labels.ndim and has_streams(labels.device):
        # unpad_model may have read the labels already. A stale copy would only make a wrong guess.
        head_pass.expectation = _counting.Expectation(getattr(labels, "_leantrain_on_host", labels), shift)
    head_pass.owner = owner
    output = call_deferring(chunking.head_of(owner), head_pass, forward, args, kwargs)
    if for_loss:
        if not head_pass.accounted_for:
            head_pass.fall_back("the model did not compute a loss by calling its head")
        head_pass.end_the_forward()
    if head_pass.expectation is not None:
        chunking.shift = head_pass.expectation.shift
    return output


def call_in_pass(owner: Any, head_pass: HeadPass, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    _join_head(owner)
    head_pass.owner = owner
    return call_deferring(owner._chunking.head_of(owner), head_pass, forward, args, kwargs)


@runs_while_tracing
def _join_head(owner: Any) -> None:
    join_projections(owner._chunking.head_of(owner))


def chunk_head(model: _Model, *, head: nn.Module | None = None, chunk_bytes: int | None = None) -> _Model:
    """Make ``model(..., labels=y).loss`` run without the full logits, in place.

    The model's own code runs as before, on *deferred* logits: they record what is done to them, and the loss
    replays that in chunks. A second call only applies the options that it is given. Adapters may come before
    or after. Under TRL, call `chunk_trainer` instead.

    Slices, masks, arithmetic, and softmax, gather, argmax, top-k or sums over the vocabulary keep the logits
    deferred. Without labels, logits that fit one chunk are computed at once, as in generation. These compute
    all logits, with one `FullLogitsWarning`:

    - any operation across tokens, such as a cross-entropy over ``logits.transpose(1, 2)``;
    - a hook or `retain_grad` on the logits, a backward hook on the head, or a second derivative;
    - a tensor-parallel head, or DDP with ``static_graph=True`` and a loss outside the model.

    Reading the logits after the weights have changed raises. A write through ``.data`` to a few elements may
    go unseen. Under whole-model compile, a head that is not linear takes 8 chunks whatever `chunk_bytes`
    says, and a hook or an `autograd.Function` on the logits is a graph break.

    Args:
        model: a transformers model, also inside PEFT, DDP or `torch.compile`; or any module, with `head`.
        head: the submodule that makes the logits. By default ``model.get_output_embeddings()``.
        chunk_bytes: the most memory for logits. By default 48 MiB on a CPU and 1 GiB elsewhere.

    Returns:
        The same model.

    Raises:
        ValueError: the model names no head.
        RuntimeError: its `forward` was replaced before, as by `Accelerator.prepare`.
    """
    check_chunk_bytes(chunk_bytes)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}.")
    owner: nn.Module | None = chunked_part(model)
    if owner is None:
        owner, head = owner_and_head(model, head)
        if "forward" in vars(owner) and not accelerate_calls_the_class(owner):
            raise RuntimeError(
                f"The forward of this {type(owner).__name__} was replaced on the instance, which would hide "
                "the chunking. Call chunk_head first, before compile_model, Accelerator.prepare or other "
                "patches. If a trainer holds the model, call chunk_trainer(trainer)."
            )
    join_owner(owner, head, chunk_bytes)
    return model


def owner_and_head(model: nn.Module, head: nn.Module | None = None) -> tuple[nn.Module, nn.Module]:
    # Wrappers forward `get_output_embeddings` to the model inside, so only the class is asked.
    owner = next((part for part in model.modules() if hasattr(type(part), "get_output_embeddings")), None)
    if head is None and owner is not None:
        head = owner.get_output_embeddings()  # type: ignore[operator]
    if not isinstance(head, nn.Module):
        raise ValueError(
            f"{type(model).__name__} does not name its head through get_output_embeddings(). "
            "Pass the module that makes the logits: chunk_head(model, head=model.lm_head)."
        )
    return (model if owner is None or head not in owner.modules() else owner), head


def join_owner(owner: nn.Module, head: nn.Module | None, chunk_bytes: int | None) -> None:
    """Chunk the owner. If it is chunked, change only the options that are given."""
    path = None if head is None else _path_to(head, owner)
    chunking = vars(owner).get("_chunking") or Chunking([], _labels_position(owner), None)
    chunking.head_path = path or chunking.head_path
    chunking.chunk_bytes = chunk_bytes or chunking.chunk_bytes
    join(owner, ChunkedModel)
    vars(owner)["_chunking"] = chunking
    _join_head(owner)
    watch_the_body(owner)


def unchunk_head(model: _Model) -> _Model:
    """Undo `chunk_head`, and return the `model`. One that is not chunked is left alone."""
    for module in model.modules():
        stop_watching(module)
        for mixin, state in ((ChunkedModel, "_chunking"), (DeferringProjection, "_head_pass")):
            if isinstance(module, mixin):
                vars(module).pop(state, None)
                leave(module, mixin)
    return model


def chunked_part(model: nn.Module) -> ChunkedModel | None:
    """Return the module that `chunk_head` joined, which may lie inside wrappers such as PEFT's."""
    parts = (part for part in model.modules() if isinstance(part, ChunkedModel))
    return next((part for part in parts if part._chunking is not None), None)


def _path_to(head: nn.Module, owner: nn.Module) -> list[str]:
    for name, module in owner.named_modules():
        if module is head and name:
            return str(name).split(".")
    raise ValueError(f"head must be a submodule of the model, and this {type(head).__name__} is not.")


def _labels_position(model: nn.Module) -> int | None:
    parameters = inspect.signature(model.forward).parameters.values()
    positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return positional.index("labels") if "labels" in positional else None
