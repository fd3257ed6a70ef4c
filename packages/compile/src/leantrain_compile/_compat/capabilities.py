"""List what only some versions of torch can do."""

from typing import NamedTuple

from .._versions import torch_at_least

# Before, a graph belongs to one instance of a module, unless an experimental switch is on.
SHARES_GRAPHS_BETWEEN_MODULES = torch_at_least("2.5")


class Capability(NamedTuple):
    api: str  # This has the form "module:attribute".
    since: str  # The version is only for messages. The probe decides.


CAPABILITIES = {
    "custom_op": Capability("torch.library:custom_op", "2.4"),
    "checkpoint_policy": Capability("torch.utils.checkpoint:CheckpointPolicy", "2.5"),
    "flex_attention": Capability("torch.nn.attention.flex_attention:flex_attention", "2.5"),
    "compiler_stance": Capability("torch.compiler:set_stance", "2.6"),
    "fully_shard": Capability("torch.distributed.fsdp:fully_shard", "2.6"),
    "checkpoint_side_effects": Capability(
        "torch._dynamo.config:skip_fwd_side_effects_in_bwd_under_checkpoint", "2.10"
    ),
    "cache_artifacts": Capability("torch.compiler:save_cache_artifacts", "2.7"),
    "nested_compile_region": Capability("torch.compiler:nested_compile_region", "2.8"),
    "custom_partitioner": Capability("torch._inductor.config:custom_partitioner_fn", "2.9"),
    "linear_cross_entropy": Capability("torch.nn.functional:linear_cross_entropy", "2.13"),
}
