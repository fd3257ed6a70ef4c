"""Reach the state of tensors, and make some that have no values."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.utils import _python_dispatch, _pytree


def map_tensors(change: Callable[[torch.Tensor], Any], tree: object) -> Any:
    return (
        change(tree) if isinstance(tree, torch.Tensor) else _pytree.tree_map_only(torch.Tensor, change, tree)
    )


tree_leaves = _pytree.tree_leaves


TorchDispatchMode = _python_dispatch.TorchDispatchMode


never_traced = _disable_dynamo


assert_on_the_device = torch._assert_async  # The host does not wait for this check.


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def arguments_by_name(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    schema = op._schema.arguments
    given = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
    return {each.name: given.get(each.name, each.default_value) for each in schema}


class Symbols:
    """Holds two symbolic sizes. Where code needs their values, they act as if they were very large."""

    def __init__(self, mode: Any) -> None:
        from torch.fx.experimental.symbolic_shapes import DimDynamic, StatelessSymbolicContext

        context: Any = StatelessSymbolicContext([DimDynamic.DYNAMIC] * 2)
        like = torch.empty(1009, 2**21 + 7, device="meta")
        self.rows, self.length = mode.from_tensor(like, symbolic_context=context).shape
        self._environment = mode.shape_env

    def were_guarded(self) -> bool:
        """Tell whether code has branched on a size, or taken its value."""
        return bool(self._environment.guards)

    def without_guards(self) -> Any:
        return self._environment.suppress_guards()

    def are_equal(self, sizes: Any, others: Any) -> bool:
        return list(map(_expression_of, sizes)) == list(map(_expression_of, others))

    def has_length(self, size: object) -> bool:
        return is_variable(size) and _expression_of(self.length) in _expression_of(size).free_symbols

    def is_multiple_of_the_tokens(self, shape: Any) -> bool:
        tokens = _expression_of(self.rows) * _expression_of(self.length)
        return bool((math.prod(map(_expression_of, shape)) / tokens).is_Integer)


def is_variable(size: object) -> bool:
    return isinstance(size, torch.SymInt) and bool(size.node.expr.free_symbols)


def _expression_of(size: object) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size


@contextmanager
def with_symbolic_sizes() -> Iterator[Symbols]:
    """Make fake tensors meanwhile, unseen by the caller's modes and by autocast."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    with _python_dispatch._disable_current_modes(), torch._C._DisableAutocast(), torch.inference_mode(False):
        mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
        symbols = Symbols(mode)
        # torch logs each operator that fails, and here a failure is an answer.
        logger = logging.getLogger("torch._subclasses.fake_tensor")
        was_disabled = logger.disabled
        logger.disabled = True
        try:
            with mode:
                yield symbols
        finally:
            logger.disabled = was_disabled


def is_in_forward_mode() -> bool:
    """Tell whether tensors may carry the tangents of forward-mode differentiation."""
    return bool(torch.autograd.forward_ad._current_level >= 0)


def is_under_a_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0
