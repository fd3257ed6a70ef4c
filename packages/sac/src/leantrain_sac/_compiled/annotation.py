"""Write a policy's verdicts, as *annotations*, on the nodes of the graph that autograd traces.

A *region* is the nodes of one call of a block.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from .. import _compat
from .._compat import OpOverload, TorchDispatchMode
from .._policy.operators import UNKNOWN, draws_random_numbers, tensors_in, traits_of, why_never_repeated
from .._policy.verdicts import RuleMatcher, Verdict
from .._rules import OpCall

_META_KEY = f"{__name__}.annotation"
_region_numbers = itertools.count()


class Annotation(NamedTuple):
    verdict: Verdict
    op: str
    module: str
    region: int  # Each call of a block has its own.
    policy_key: str
    is_result: bool  # This is false for the inner nodes of an op that the compiler takes apart.


def annotation_of(node: Node) -> Annotation | None:
    annotation: Annotation | None = node.meta.get(_META_KEY)
    return annotation


class Annotator(TorchDispatchMode):
    """Writes the verdict on each operator of a block onto the nodes that tracing makes for it."""

    supports_higher_order_operators = True

    def __init__(
        self, matcher: RuleMatcher, key: str, module_path: Callable[[], str], done: Callable[[], None]
    ):
        super().__init__()
        self._matcher = matcher
        self._key = key
        self._module_path = module_path
        self._done = done
        self._region = next(_region_numbers)
        # These hide the enclosing checkpoint's own hooks, so it never runs the block a second time.
        self._hooks = torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __enter__(self) -> "Annotator":
        self._hooks.__enter__()
        super().__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        self._hooks.__exit__(*error)
        if error[0] is None and _compat.graph_being_traced() is not None:
            self._done()

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        graph = _compat.graph_being_traced()
        if graph is None or (isinstance(op, OpOverload) and traits_of(op).is_view):
            return op(*args, **kwargs)
        known = len(graph.nodes)
        result = op(*args, **kwargs)
        module = self._module_path()
        verdict = self._matcher.indexed.default
        if is_filler := self._is_filler(op, kwargs):
            verdict = Verdict(False, True, "a copy that changes nothing")
        elif isinstance(op, OpOverload):
            verdict = self._matcher.verdict(str(op), module, OpCall(op, module, args, kwargs))
            traits = traits_of(op)
            reason = None if traits.is_known or verdict.vouches else UNKNOWN
            if "dropout_p" in traits.arguments and torch.Tag.nondeterministic_seeded not in op.tags:
                reason = (
                    "the compiler cannot draw its dropout again"
                    if draws_random_numbers(traits, args, kwargs)
                    else reason
                )
            if reason := reason or why_never_repeated(traits, tensors_in(args), tensors_in(result)):
                verdict = Verdict(True, True, reason)
        for node in itertools.islice(reversed(graph.nodes), len(graph.nodes) - known):
            if node.op == "call_function" and not _compat.is_bound_to_recompute(node):
                node.meta[_META_KEY] = Annotation(
                    verdict, str(op), module, self._region, self._key, not (is_filler or _is_read(node))
                )
                _compat.tag_for_torch(node, saves=verdict.saves, binding=verdict.binding)
        return result

    def _is_filler(self, op: OpOverload, kwargs: dict[str, Any]) -> bool:
        """Tell whether an operator is a copy that only tracing makes, as for a dropout of 0."""
        is_copy = op is torch.ops.aten.clone.default and kwargs.get("memory_format") is None
        return is_copy and not any(
            name.startswith("aten.clone") for r in self._matcher.indexed.rules for name in r.op
        )


def _is_read(node: Node) -> bool:
    """Tell whether another node reads more of this one than its sizes."""
    return any(not str(user.target).startswith("aten.sym_") for user in node.users)
