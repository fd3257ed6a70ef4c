"""Work inside AOTAutograd's tracing and its partitioner."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.traceback import has_preserved_node_meta
from torch.utils._pytree import tree_leaves

from .dynamo import _torch_levels


def is_in_graph_region() -> bool:
    """Tell whether the checkpoint that is running is a node of a graph."""
    return has_preserved_node_meta()


def is_tracing() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def graph_being_traced() -> Graph | None:
    mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    return None if mode is None else mode.tracer.graph


def size_hint(size: Any) -> int:
    """Return a symbolic size as it was in the traced call. One that depends on data counts as 1,024."""
    hint = size if isinstance(size, int) else size.node.hint
    return 1024 if hint is None else int(hint)


def fake_clone(example: Any) -> Any:
    with example.fake_mode:
        return example.clone()


def tag_for_torch(node: Node, *, saves: bool, binding: bool) -> None:
    """Write a verdict as torch's own tag, which survives the passes that replace a node."""
    if _torch_levels() is None:
        node.meta["recompute"] = int(not saves)
    else:
        level = f"{'MUST' if binding else 'PREFER'}_{'SAVE' if saves else 'RECOMPUTE'}"
        node.meta["recompute"] = _torch_levels()[level]


def torch_verdict(node: Node) -> tuple[bool, bool, str] | None:
    """Return whether torch's tag saves the node, whether it binds, and its name."""
    tag = node.meta.get("recompute")
    if _torch_levels() is None or not isinstance(tag, _torch_levels()):
        return (False, False, "a checkpoint") if tag else None
    return "RECOMPUTE" not in tag.name, tag.name.startswith("MUST"), tag.name.lower()


def is_bound_to_recompute(node: Node) -> bool:
    """Tell whether an inner checkpoint must recompute the node, as with a sharded weight's gather."""
    return (torch_verdict(node) or ())[:2] == (False, True)


def can_replay_random(node: Node) -> bool:
    """Tell whether torch would restore the generator for a random node that is recomputed."""
    # Workaround (no fix up to torch 2.16): torch does so only for nodes that were tagged before the cut,
    # https://github.com/pytorch/pytorch/issues/190758.
    verdict = torch_verdict(node)
    # On other devices, such as MPS, the operator by which torch restores it raises.
    results = [each for each in tree_leaves(node.meta.get("val")) if isinstance(each, Tensor)]
    is_supported = all(each.device.type in ("cpu", "cuda", "hpu", "xpu") for each in results)
    return is_supported and verdict is not None and not verdict[0]


def mark_random_replay(node: Node, replays: bool) -> None:
    if not replays and torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
        node.meta.pop("recompute", None)


def torch_partition(joint: GraphModule, inputs: object, **options: Any) -> tuple[GraphModule, GraphModule]:
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    return min_cut_rematerialization_partition(joint, inputs, **options)


@functools.cache
def install_cut(choose: Callable[..., list[Node]]) -> None:
    """Put `choose` in front of the step in which torch's partitioner picks the values to save.

    Every backend and version goes through that step, whereas the setting for a custom partitioner is
    inductor's alone, and recent. `choose` hands graphs without a policy on to torch.
    """
    from torch._functorch import partitioners

    original = partitioners.choose_saved_values_set

    @functools.wraps(original)
    def choose_saved_values_set(graph: Graph, nodes: Any, *args: Any, **kwargs: Any) -> list[Node]:
        in_backward = set(nodes.required_bw_nodes) - set(nodes.required_fw_nodes)
        for node in graph.nodes:
            if node in in_backward:
                in_backward.update(node.users)
        in_backward.difference_update(graph.find_nodes(op="output"))
        return choose(
            graph, set(nodes.required_fw_nodes), in_backward, lambda: original(graph, nodes, *args, **kwargs)
        )

    partitioners.choose_saved_values_set = choose_saved_values_set  # type: ignore[assignment]
