"""Make *deferred logits*: a tensor that holds no values.

It records row-wise operations, runs losses and reductions in chunks, and for anything else computes its
values, once, and from then on stands for them.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._checks import (
    check_chunk_bytes,
    check_head,
)
from .._chunked.chunks import formula_gradients, trainable_tensors
from .._chunked.formula import Formula
from .._compat import (
    become,
    compiled_if_dynamo_traces_subclasses,
    dynamo_is_inspecting,
    is_dtensor,
    is_fsdp_hook,
    is_inert_ddp_sink,
    is_observer_hook,
    keep_autograd_functions_out_of_graphs,
    never_compiled,
    runs_while_tracing,
    subclasses_disabled,
    tensor_without_storage,
    tree_leaves,
    tree_map_only,
)
from .checksum import Checksum
from .head_pass import HeadPass
from .rules import Operation, apply_rule, operation_name
from .source import PASSED_BY, LogitsSource

_METADATA = (
    *("size", "dim", "ndimension", "numel", "nelement", "len", "element_size", "get_device", "hash"),
    *("is_floating_point", "is_complex", "new_zeros", "new_ones", "new_empty", "new_full"),
)
_PROPERTIES_WITH_VALUES = (".T", ".mT", ".H", ".mH", ".data", ".real", ".__cuda_array_interface__")


class _OnLeavingTheGraph:
    """Turns traced logits into eager ones as their graph returns them.

    The NaN has no place in autograd and no true values, so an autograd function or C++ must never get it.
    Dynamo only records an assignment to a tensor's attribute, and carries it out once the graph has run.
    """

    @never_compiled
    def __set__(self, traced: Tensor, value: tuple[LogitsSource, list[Tensor]]) -> None:
        source, parents = value  # Dynamo fills the source in later.
        with subclasses_disabled(), torch.set_grad_enabled(bool(parents)):
            eager = _eager_logits(source, (traced.shape, traced.dtype, traced.device), parents)
            become(traced, eager)


class DeferredLogits(Tensor):
    """These are deferred logits as Dynamo can trace them: one NaN, expanded to the shape of the logits."""

    source: LogitsSource
    leaving_the_graph = _OnLeavingTheGraph()

    @classmethod
    @compiled_if_dynamo_traces_subclasses
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: tuple[type, ...],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return _dispatch(func, tuple(args), kwargs or {})

    @never_compiled
    def register_hook(self, hook: Callable[..., Any]) -> Any:
        """Dynamo would crash on torch's own method."""
        return Tensor.register_hook(self, hook)

    def pending_source(self) -> LogitsSource | None:
        """Return the source, as long as it is the whole truth about these logits."""
        return None if self.source.is_computed() else self.source

    def compute(self, reason: str) -> Tensor:
        return self.source.compute(reason)


class _EagerLogits(DeferredLogits):
    """Deferred logits outside a graph also serve C++ callers and autograd functions, by dispatch."""

    own_history: Any = None

    @classmethod
    @never_compiled
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: tuple[type, ...],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return _dispatch(func, tuple(args), kwargs or {})

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Callable[..., Any],
        types: tuple[type, ...],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        # Autograd is off at this depth, so these values must not be kept for later use.
        def values(logits: _EagerLogits) -> Tensor:
            source = logits.source
            return (
                source.compute("one of their views was written to")
                if source.is_computed()
                else source.checked_formula().evaluate()
            ).detach()

        args, kwargs = tree_map_only(cls, values, (args, kwargs or {}))
        return func(*args, **kwargs)

    @never_compiled
    def pending_source(self) -> LogitsSource | None:
        return None if self._has_foreign_history() else super().pending_source()

    @never_compiled
    def compute(self, reason: str) -> Tensor:
        if not self._has_foreign_history():
            return self.source.compute(reason)
        values = self.source.compute("an autograd function, such as a backward hook or DDP's, returned them")
        with subclasses_disabled():
            self.source.values = _WithHistoryOf.apply(self, [values.detach()])
            self.own_history = self.grad_fn
        return self.source.compute(reason)

    def _has_foreign_history(self) -> bool:
        """Tell whether another autograd function returned this tensor, and so must see its gradient."""
        with subclasses_disabled():
            history = self.grad_fn
        if history is not self.own_history and is_inert_ddp_sink(history):
            # It copied the logits with autograd off. Bypassing it only takes switching that on again.
            self.source.formula = self.source.formula.before_last_step()
            self.own_history = history
        return torch.is_grad_enabled() and history is not self.own_history


@compiled_if_dynamo_traces_subclasses
def linear_logits(
    hidden: Tensor, weight: Tensor, bias: Tensor | None = None, *, chunk_bytes: int | None = None
) -> Tensor:
    """Return ``F.linear(hidden, weight, bias)`` as logits without values, like those of a chunked model.

    `chunk_bytes` and the errors are those of `linear_cross_entropy`.
    """
    check_head(hidden, weight, bias)
    check_chunk_bytes(chunk_bytes)
    if is_dtensor(weight):
        raise TypeError("weight is a DTensor, which only linear_cross_entropy and token_logprobs take.")
    return defer_linear(hidden, weight, bias, HeadPass(chunk_bytes, for_loss=False, reported=[]))


def defer_linear(hidden: Tensor, weight: Tensor, bias: Tensor | None, head_pass: HeadPass) -> Tensor:
    formula = Formula.call("linear", F.linear, [Formula.of(hidden), weight, bias])
    checksums = [
        *[Checksum(tensor) for tensor in (hidden, bias) if tensor is not None],
        head_pass.guard(weight),
    ]
    return defer(LogitsSource(formula, checksums, head_pass))


def defer(source: LogitsSource) -> DeferredLogits:
    _prepare_dynamo()
    formula = source.formula
    with subclasses_disabled():
        parents = [*formula.inputs, *trainable_tensors([formula])] if formula.requires_grad else []
    logits: DeferredLogits
    if torch.compiler.is_compiling():
        nan = torch.full((), float("nan"), dtype=formula.dtype, device=formula.device)
        logits = nan.expand(formula.shape).as_subclass(DeferredLogits)
        logits.source = source
        logits.leaving_the_graph = source, parents
        return logits
    return _eager_logits(source, (formula.shape, formula.dtype, formula.device), parents)


@runs_while_tracing
def _prepare_dynamo() -> None:
    keep_autograd_functions_out_of_graphs(DeferredLogits)


def _eager_logits(source: LogitsSource, kind: tuple[Any, ...], parents: list[Tensor]) -> "_EagerLogits":
    with subclasses_disabled():
        logits: _EagerLogits = _PlaceInGraph.apply(source, kind, *parents)
        logits.own_history = logits.grad_fn
    return logits


def _dispatch(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = operation_name(function)
    if name.startswith("."):
        reads_values = name in _PROPERTIES_WITH_VALUES or args[0].source.values is not None
        traced_form = type(args[0]) is DeferredLogits  # Its NaN is outside the autograd graph.
        if name == ".requires_grad" and traced_form and not (reads_values or dynamo_is_inspecting()):
            return args[0].source.formula.requires_grad
    else:
        reads_values = name not in _METADATA
    if not reads_values or dynamo_is_inspecting():
        with subclasses_disabled():
            return function(*args, **kwargs)

    if name in ("grad", "backward"):
        wanted = kwargs.get("inputs") or (args[1] if name == "grad" else ())
        asked = [each.source for each in tree_leaves(wanted) if isinstance(each, DeferredLogits)]
        if any([source.hooks.is_passed and not source.has_values() for source in asked]):
            raise RuntimeError(PASSED_BY)
    listed = args[0] if args and isinstance(args[0], (list, tuple)) else ()
    deferred = [arg for arg in (*args, *listed, *kwargs.values()) if isinstance(arg, DeferredLogits)]
    if deferred and all([logits.pending_source() is not None for logits in deferred]):
        first = deferred[0]
        head_pass = deferred[0].source.head_pass
        if name == "register_hook" and _is_machinery(args[1]):
            if is_fsdp_hook(args[1]):
                head_pass.backward_hooks.append(args[1])
            with subclasses_disabled():
                return function(*args) if first.requires_grad else None
        sources = tuple([_source_of(arg) for arg in args])
        result = apply_rule(Operation(name, function, sources, {k: _source_of(v) for k, v in kwargs.items()}))
        if result is first.source:
            return first
        if isinstance(result, LogitsSource):
            return _derived(result, deferred)
        if isinstance(result, list):
            return tuple([_derived(part, deferred) for part in result])
        if result is not None:
            head_pass.accounted_for = True
            return result if isinstance(result, tuple) else first.source.hand_out(result)

    if name in ("register_hook", "retain_grad") and not (args[1:] and _is_machinery(args[1])):
        args[0].source.hooks.is_hooked = True
    reason = f"`{name}` was applied to them in a way that cannot be chunked"
    args, kwargs = tree_map_only(DeferredLogits, lambda logits: logits.compute(reason), (args, kwargs))
    return function(*args, **kwargs)


def _is_machinery(hook: Callable[..., Any]) -> bool:
    return is_fsdp_hook(hook) or is_observer_hook(hook)


def _derived(source: LogitsSource, parents: list[DeferredLogits]) -> DeferredLogits:
    source.earlier_hooks = [watch for p in parents for watch in (*p.source.earlier_hooks, p.source.hooks)]
    return defer(source)


def _source_of(arg: object) -> Any:
    if isinstance(arg, (list, tuple)) and any([isinstance(item, DeferredLogits) for item in arg]):
        return [_source_of(item) for item in arg]
    return arg.source if isinstance(arg, DeferredLogits) else arg


class _PlaceInGraph(torch.autograd.Function):
    """Gives the tensor its true place in the autograd graph. Chunked losses bypass it."""

    @staticmethod
    def forward(ctx: Any, source: LogitsSource, kind: tuple[Any, ...], *parents: Tensor) -> Tensor:
        ctx.source = source
        ctx.parent_count = len(parents)
        ctx.set_materialize_grads(False)
        logits: _EagerLogits = tensor_without_storage(_EagerLogits, *kind)
        logits.source = source
        return logits

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> Any:
        if upstream is None:
            return (None,) * (2 + ctx.parent_count)
        if ctx.source.writes_known < len(ctx.source.writes):
            raise RuntimeError("A view of logits that backward needs was modified in place. Modify a clone.")
        formula = ctx.source.checked_formula()
        return None, None, *formula_gradients(formula, upstream, ctx.source.head_pass.chunk_bytes)


class _WithHistoryOf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, logits: Tensor, values: list[Tensor]) -> Tensor:
        return values[0]

    @staticmethod
    def backward(ctx: object, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream, None
