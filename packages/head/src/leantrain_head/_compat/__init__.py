"""Hold every private name of torch and every difference between its versions, by subject."""

from torch.utils._pytree import tree_leaves, tree_map_only

from .._common.torch_internals import (
    before_optimizer_steps,
    define_op,
    has_hooks,
    is_in_backward,
    is_ordinary,
    never_compiled,
    subclasses_disabled,
)
from .dynamo import (
    DYNAMO_TRACES_TENSOR_SUBCLASSES,
    assert_in_graph,
    compilation_suspended,
    compiled_if_dynamo_traces_subclasses,
    dynamo_is_inspecting,
    is_traced,
    keep_autograd_functions_out_of_graphs,
    runs_while_tracing,
)
from .modules import (
    is_fsdp_hook,
    is_fsdp_unit,
    is_inert_ddp_sink,
    is_observer_hook,
    process_group_named,
    remove_forward_hooks,
)
from .tensors import (
    become,
    inner_tensors,
    is_dtensor,
    mixed_gemm,
    peak_bytes,
    tensor_without_storage,
    write_count,
)

__all__ = [
    "DYNAMO_TRACES_TENSOR_SUBCLASSES",
    "assert_in_graph",
    "become",
    "before_optimizer_steps",
    "compilation_suspended",
    "compiled_if_dynamo_traces_subclasses",
    "define_op",
    "dynamo_is_inspecting",
    "has_hooks",
    "inner_tensors",
    "is_dtensor",
    "is_fsdp_hook",
    "is_fsdp_unit",
    "is_in_backward",
    "is_inert_ddp_sink",
    "is_observer_hook",
    "is_ordinary",
    "is_traced",
    "keep_autograd_functions_out_of_graphs",
    "mixed_gemm",
    "never_compiled",
    "peak_bytes",
    "process_group_named",
    "remove_forward_hooks",
    "runs_while_tracing",
    "subclasses_disabled",
    "tensor_without_storage",
    "tree_leaves",
    "tree_map_only",
    "write_count",
]
