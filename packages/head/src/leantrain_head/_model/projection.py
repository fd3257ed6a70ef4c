"""Make the *projections* of a head, its layers as wide as the vocabulary, return deferred logits.

Everything around them (adapters, hooks, the model's own code) runs unchanged.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .._chunked.formula import Formula, Node
from .._chunked.layer_state import LayerAsItWas
from .._common.joining import Mixin, join
from .._compat import (
    compiled_if_dynamo_traces_subclasses,
    is_dtensor,
    is_fsdp_unit,
    is_ordinary,
    runs_while_tracing,
)
from .._deferred.checksum import Checksum
from .._deferred.head_pass import HeadPass
from .._deferred.source import LogitsSource
from .._deferred.tensor import defer, defer_linear
from .._tiling import byte_limit
from .probe import why_not_row_wise


class DeferringProjection(Mixin):
    """This mixin makes a projection return deferred logits while a pass of its model is under way."""

    _head_pass: HeadPass | None = None
    _next_class: ClassVar[type[nn.Module]]  # This mixin calls the `forward` of that class.

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__bases__[0] is DeferringProjection:
            cls._next_class = cls.__bases__[1]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._head_pass is None or len(args) != 1 or kwargs or not isinstance(args[0], Tensor):
            return super().forward(*args, **kwargs)
        self._head_pass.keep_to_the_budget(args[0].device)
        return _project(self, args[0], self._head_pass)

    def _whole_logits(self, hidden: Tensor) -> Any:
        return super().forward(hidden)


def call_deferring(
    head: nn.Module,
    head_pass: HeadPass,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Call `function`, with the projections of `head` deferring their logits meanwhile."""
    projections = find_projections(head)
    _set_pass(projections, head_pass)
    try:
        return function(*args, **kwargs)
    finally:
        _set_pass(projections, None)


def is_deferring(projection: nn.Module) -> bool:
    return getattr(projection, "_head_pass", None) is not None


def _set_pass(projections: list[nn.Module], head_pass: HeadPass | None) -> None:
    for projection in projections:
        projection._head_pass = head_pass  # type: ignore[assignment]


def join_projections(head: nn.Module) -> None:
    """Join the head's projections, before every pass: adapters and resized embeddings bring new layers.

    In compiled code, call it while tracing and before Dynamo has seen `head`, whose class may change.
    """
    for projection in find_projections(head):
        join(projection, DeferringProjection)
        vars(projection).setdefault("_head_pass", None)  # Otherwise Dynamo would guard on its absence.


def find_projections(head: nn.Module) -> list[nn.Module]:
    """Return the innermost layers of the head's output width, or the head if none declares it."""
    classes = _width(head)
    if classes == 0:
        own = [matrix.shape[0] for matrix in head.parameters(recurse=False) if matrix.ndim == 2]
        classes = max(own + [_width(module) for module in head.modules()])
    return (_layers_of_width(head, classes) if classes else []) or [head]


def _width(module: nn.Module) -> int:
    width = getattr(module, "out_features", 0)
    return width if isinstance(width, int) else 0


def _layers_of_width(module: nn.Module, classes: int) -> list[nn.Module]:
    inner = [layer for child in module.children() for layer in _layers_of_width(child, classes)]
    # A layer with weights of its own projects by itself, whatever it also delegates.
    projects = not inner or len(list(module.parameters(recurse=False))) > 0
    return [module] if _width(module) == classes and projects else inner


@compiled_if_dynamo_traces_subclasses
def _project(layer: DeferringProjection, hidden: Tensor, head_pass: HeadPass) -> Any:
    if not head_pass.for_loss and _fits_one_chunk(layer, hidden, head_pass):
        return layer._whole_logits(hidden)
    if isinstance(layer, nn.Linear) and type(layer)._next_class.forward is nn.Linear.forward:
        weight: Tensor = layer.weight
        bias: Tensor | None = layer.bias
        if is_ordinary(weight) and is_ordinary(hidden):
            if is_fsdp_unit(layer):  # FSDP frees the gathered weights as soon as this call returns.
                weight = weight.clone()
                bias = None if bias is None else bias.clone()
            return defer_linear(hidden, weight, bias, head_pass)
    state = [*layer.parameters(), *layer.buffers()]
    if is_fsdp_unit(layer) or any([is_dtensor(tensor) for tensor in (hidden, *state)]):
        obstacle: str | None = "the head is sharded by itself; see linear_cross_entropy for DTensor weights"
    else:
        obstacle = _why_not_chunkable(layer, hidden.ndim, int(hidden.shape[-1]), hidden.dtype, hidden.device)
    if obstacle is not None:
        head_pass.fall_back(obstacle)
        return layer._whole_logits(hidden)
    formula = Formula.call("module", _call_without_hooks, [layer, Formula.of(hidden)])
    if not torch.compiler.is_compiling():  # A graph holds the layer as it was traced.
        as_it_was = LayerAsItWas(layer, layer._whole_logits, formula.classes)
        formula.root = Node(
            "module", LayerAsItWas.__call__, [as_it_was, Node("input")], autocast=formula.root.autocast
        )
    return defer(LogitsSource(formula, [Checksum(tensor) for tensor in (hidden, *state)], head_pass))


def _fits_one_chunk(layer: nn.Module, hidden: Tensor, head_pass: HeadPass) -> bool:
    """Tell whether the logits are so small that deferring saves nothing, as in each step of `generate`."""
    classes = _width(layer) or max([0, *[max(tensor.shape, default=0) for tensor in layer.parameters()]])
    size = hidden.numel() // hidden.shape[-1] * classes * hidden.element_size()
    return size <= byte_limit(head_pass.chunk_bytes, hidden.device)


def _call_without_hooks(layer: DeferringProjection, hidden: Tensor) -> Tensor:
    logits: Tensor = layer._whole_logits(hidden)
    return logits


@runs_while_tracing
def _why_not_chunkable(
    layer: DeferringProjection, ndim: int, width: int, dtype: torch.dtype, device: torch.device
) -> str | None:
    # On every pass, because training mode and requires_grad change the answer.
    return why_not_row_wise(layer, layer._whole_logits, (*[2] * max(1, ndim - 1), width), dtype, device)
