"""Swap torch's attention operators for the kernel's, in the graphs that inductor compiles.

The swap follows the partitioner, so checkpointing policies see torch's operators.
"""

import functools
import hashlib
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from .._compat import CPU_ATTENTION, CPU_ATTENTION_BACKWARD, arguments_of, is_surely, with_graph_pass
from . import examples
from .kernel import LANES, attend, blank_results, by_token, differentiate, library, runs_here

_NAMESPACE = re.sub(r"\W", "_", __name__)


def with_attention(inductor: object, inputs: list[Any]) -> Any:
    """Return the inductor backend, made to use this attention where it applies."""
    if not runs_here() or not all(value.is_cpu for value in inputs if isinstance(value, Tensor)):
        return inductor
    _operators()  # A graph from a cache calls them by name, and meets no pass.
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    fingerprint = hashlib.sha256(_NAMESPACE.encode() + source).hexdigest()
    return with_graph_pass(inductor, _swap_attention, fingerprint)


@functools.cache
def _operators() -> tuple[Any, Any]:
    """Return the forward and backward operators, which are registered on first use."""
    forward = torch.library.custom_op(f"{_NAMESPACE}::attend", attend, mutates_args=())
    forward.register_fake(lambda query, key, value, scale: blank_results(query))
    backward = torch.library.custom_op(f"{_NAMESPACE}::differentiate", differentiate, mutates_args=())
    backward.register_fake(lambda d_out, query, key, value, *_: tuple(map(by_token, (query, key, value))))
    namespace = getattr(torch.ops, _NAMESPACE)
    return namespace.attend.default, namespace.differentiate.default


def _swap_attention(graph: Graph) -> None:
    inputs = ("query", "key", "value")
    forward, backward = _operators()
    swaps = {
        CPU_ATTENTION: (forward, (*inputs, "scale")),
        CPU_ATTENTION_BACKWARD: (backward, ("grad_out", *inputs, "out", "logsumexp", "scale")),
    }
    for node in graph.nodes:
        if node.op == "call_function" and node.target in swaps and _suits(given := arguments_of(node)):
            library()  # Only here are the user's options for inductor's compiler in force.
            node.target, names = swaps[node.target]
            node.args = tuple(given[name] for name in names)
            node.kwargs = {}
        elif getattr(node.target, "namespace", "") == examples.NAMESPACE and _fits(
            given := arguments_of(node)
        ):
            library()
            node.args = tuple((given | {"in_kernel": True}).values())
            node.kwargs = {}


def _suits(given: dict[str, Any]) -> bool:
    is_plain = given["is_causal"] is True and given["attn_mask"] is None and given["dropout_p"] == 0
    return is_plain and _fits(given)


def _fits(given: dict[str, Any]) -> bool:
    query, key, value = (given[name].meta["val"] for name in ("query", "key", "value"))
    return (
        not isinstance(given["scale"], Node)
        and query.dtype == key.dtype == value.dtype == torch.float32
        and is_surely(query.shape[-1] % LANES == 0)
        and is_surely(query.numel() * key.numel() > 0)
    )
