"""Provide the collectives and the compiler's settings that traced sharding needs."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from .basics import too_old_for


def require_traced_sharding() -> None:
    from torch._dynamo import utils

    if not hasattr(utils, "_disable_side_effect_safety_checks_for_current_subtracer"):
        raise too_old_for('"traced"', "2.8")


def all_gather(tensor: Tensor, ranks: int, group: str) -> Tensor:
    return _waited(torch.ops._c10d_functional.all_gather_into_tensor(tensor, ranks, group))


def reduce_scatter_sum(tensor: Tensor, ranks: int, group: str) -> Tensor:
    return _waited(torch.ops._c10d_functional.reduce_scatter_tensor(tensor, "sum", ranks, group))


def all_reduce(tensor: Tensor, group: str) -> Tensor:
    return _waited(torch.ops._c10d_functional.all_reduce(tensor, "sum", group))


def _waited(tensor: Tensor) -> Tensor:
    ready: Tensor = torch.ops._c10d_functional.wait_tensor(tensor)
    return ready


def set_for_a_while(store: dict[str, Any], name: str, value: object) -> None:
    """Write an entry that the caller will restore, in a way that Dynamo allows inside a checkpoint."""
    # Workaround (no fix up to torch 2.16): by default Dynamo refuses any write inside a checkpoint, even one
    # that is undone before the checkpoint ends, https://github.com/pytorch/pytorch/issues/124866.
    if torch.compiler.is_compiling():
        torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(_set, store, name, value)
    else:
        store[name] = value


def _set(store: dict[str, Any], name: str, value: object) -> None:
    store[name] = value


@functools.cache
def repair_random_replay() -> None:
    """Have the partitioner save a DTensor's mesh after all tensors, also when it replays a random op."""
    # Workaround (no fix up to torch 2.16): from 2.12 backward expects the mesh after all tensors. To replay a
    # random op, which attention counts as, torch then appends a tensor, and fails at the first call.
    partitioners: Any = importlib.import_module("torch._functorch.partitioners")
    is_opaque = getattr(partitioners, "is_opaque_node", None)
    original = partitioners.functionalize_rng_ops
    if is_opaque is None:
        return

    @functools.wraps(original)
    def functionalize_rng_ops(*args: Any, **kwargs: Any) -> Any:
        forward, backward = original(*args, **kwargs)
        inputs = backward.graph.find_nodes(op="placeholder")
        output = forward.graph.output_node()
        results = list(output.args[0])
        end = -sum(map(partitioners.is_sym_node, inputs)) or None
        for node in filter(is_opaque, inputs):
            next(later for later in inputs if "tangent" in later.name).prepend(node)
            index = max(i for i, result in enumerate(results) if getattr(result, "name", None) == node.name)
            results[index:end] = *results[index + 1 : end], results[index]
        output.args = (tuple(results),)
        forward.recompile()
        backward.recompile()
        return forward, backward

    partitioners.functionalize_rng_ops = functionalize_rng_ops


def overlap_settings(device: torch.device) -> Any:
    """Return the settings of inductor's pass that moves collectives ahead of the compute that hides them."""
    from torch._inductor import config

    settings = getattr(config, "aten_distributed_optimizations", None)
    if not hasattr(settings, "compute_estimator") or (device.type == "cpu" and torch.__version__ < "2.16"):
        raise RuntimeError(f"overlap=True needs torch 2.10, and on a CPU 2.16; found {torch.__version__}.")
    return settings
