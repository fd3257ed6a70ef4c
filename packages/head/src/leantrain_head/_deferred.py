"""A tensor of logits that holds no values.

It records row-wise operations, runs losses and reductions in chunks, and for anything else computes
its values, once, and from then on stands for them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._chunks import formula_gradients, trainable_tensors
from ._compat import (
    compiled_if_dynamo_traces_subclasses,
    dynamo_is_inspecting,
    is_fsdp_hook,
    is_inert_ddp_sink,
    is_observer_hook,
    never_compiled,
    subclasses_disabled,
    tensor_without_storage,
    tree_map_only,
)
from ._recipe import Recipe
from ._rules import Operation, apply_rule, operation_name

_METADATA = (
    *("size", "dim", "ndimension", "numel", "nelement", "len", "element_size", "get_device", "hash"),
    *("is_floating_point", "is_complex", "new_zeros", "new_ones", "new_empty", "new_full"),
)
_PROPERTIES_WITH_VALUES = (".T", ".mT", ".H", ".mH", ".data", ".real", ".__cuda_array_interface__")


class DeferredLogits(Tensor):
    """The form that Dynamo can trace: one NaN, expanded to the shape of the logits."""

    recipe: Recipe

    @classmethod
    @compiled_if_dynamo_traces_subclasses
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _dispatch(func, tuple(args), kwargs or {})

    def pending_recipe(self) -> Recipe | None:
        """The recipe, as long as it is the whole truth about these logits."""
        return None if self.recipe.is_computed() else self.recipe

    def compute(self, reason: str) -> Tensor:
        return self.recipe.compute(reason)


class _EagerLogits(DeferredLogits):
    """Also right for code that bypasses ``__torch_function__``: C++ callers and autograd functions."""

    own_history: Any = None

    @classmethod
    @never_compiled
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _dispatch(func, tuple(args), kwargs or {})

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # Autograd is off at this depth, so these values must not be kept for later use.
        def values(logits: _EagerLogits) -> Tensor:
            recipe = logits.recipe
            return (
                recipe.compute("") if recipe.is_computed() else recipe.checked_formula().evaluate()
            ).detach()

        args, kwargs = tree_map_only(cls, values, (args, kwargs or {}))
        return func(*args, **kwargs)

    @never_compiled
    def pending_recipe(self) -> Recipe | None:
        return None if self._has_foreign_history() else super().pending_recipe()

    @never_compiled
    def compute(self, reason: str) -> Tensor:
        if not self._has_foreign_history():
            return self.recipe.compute(reason)
        values = self.recipe.compute("an autograd function, such as a backward hook or DDP's, returned them")
        with subclasses_disabled():
            self.recipe.values = _WithHistoryOf.apply(self, [values.detach()])
            self.own_history = self.grad_fn
        return self.recipe.compute(reason)

    def _has_foreign_history(self) -> bool:
        """An autograd function returned this tensor, so its gradient must pass through that function."""
        with subclasses_disabled():
            history = self.grad_fn
        if history is not self.own_history and is_inert_ddp_sink(history):
            # It copied the logits with autograd off. Bypassing it only takes switching that on again.
            self.recipe.formula, self.own_history = self.recipe.formula.before_last_step(), history
        return torch.is_grad_enabled() and history is not self.own_history


def defer(recipe: Recipe) -> DeferredLogits:
    formula = recipe.formula
    logits: DeferredLogits
    if torch.compiler.is_compiling():
        nan = torch.full((), float("nan"), dtype=formula.dtype, device=formula.device)
        logits = nan.expand(formula.shape).as_subclass(DeferredLogits)
        logits.recipe = recipe
        return logits
    with subclasses_disabled():
        sources = [*formula.inputs, *trainable_tensors([formula])] if formula.requires_grad else []
        eager: _EagerLogits = _Link.apply(recipe, *sources)
        eager.own_history = eager.grad_fn
    return eager


def _dispatch(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = operation_name(function)
    if name.startswith("."):
        reads_values = name in _PROPERTIES_WITH_VALUES or args[0].recipe.values is not None
        traced_form = type(args[0]) is DeferredLogits  # whose NaN is outside the autograd graph
        if name == ".requires_grad" and traced_form and not (reads_values or dynamo_is_inspecting()):
            return args[0].recipe.formula.requires_grad
    else:
        reads_values = name not in _METADATA
    if not reads_values or dynamo_is_inspecting():
        with subclasses_disabled():
            return function(*args, **kwargs)

    deferred = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, DeferredLogits)]
    if deferred and all([logits.pending_recipe() is not None for logits in deferred]):
        first, head_pass = deferred[0], deferred[0].recipe.head_pass
        if name == "register_hook" and (is_fsdp_hook(args[1]) or is_observer_hook(args[1])):
            if is_fsdp_hook(args[1]):
                head_pass.backward_hooks.append(args[1])
            with subclasses_disabled():
                return function(*args) if first.requires_grad else None
        recipes = tuple([_recipe_of(arg) for arg in args])
        result = apply_rule(Operation(name, function, recipes, {k: _recipe_of(v) for k, v in kwargs.items()}))
        if isinstance(result, Recipe):
            return first if result is first.recipe else defer(result)
        if result is not None:
            head_pass.accounted_for = True
            return head_pass.hand_out(result)

    reason = f"`{name}` was applied to them in a way that cannot be chunked"
    args, kwargs = tree_map_only(DeferredLogits, lambda logits: logits.compute(reason), (args, kwargs))
    return function(*args, **kwargs)


def _recipe_of(arg: Any) -> Any:
    return arg.recipe if isinstance(arg, DeferredLogits) else arg


class _Link(torch.autograd.Function):
    """Gives the tensor its true place in the autograd graph. Chunked losses bypass it."""

    @staticmethod
    def forward(ctx: Any, recipe: Recipe, *sources: Tensor) -> Tensor:
        ctx.recipe, ctx.source_count = recipe, len(sources)
        ctx.set_materialize_grads(False)
        formula = recipe.formula
        logits: _EagerLogits = tensor_without_storage(
            _EagerLogits, formula.shape, formula.dtype, formula.device
        )
        logits.recipe = recipe
        return logits

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor | None) -> Any:
        if upstream is None:
            return (None,) * (1 + ctx.source_count)
        formula = ctx.recipe.checked_formula()
        return None, *formula_gradients(formula, upstream, ctx.recipe.head_pass.chunk_bytes)


class _WithHistoryOf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, values: list[Tensor]) -> Tensor:
        return values[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream, None
