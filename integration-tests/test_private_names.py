"""Private names of torch stand in `_compat` alone, and the installed torch has those that it should."""

import ast

import pytest

from leantrain_compile import torch_at_least
from private_names import lacking, own_words_in, words_in
from repository import SOURCES, modules_of

NOT_TORCHS = {
    *("_asdict", "_current_frames", "_fields", "_getframe", "_replace"),  # Python's
    *("_active_collector", "_can_record_outputs", "_global_mapping", "_init_weights"),  # transformers'
    *("_attn_implementation", "_attn_implementation_internal"),  # transformers'
    "_gradient_checkpointing_func",  # transformers' and diffusers'
    "_kernel_repo",  # of the library for kernels from the Hub
    *("_buffered_inputs", "_compute_loss", "_entropy_bonus_enabled", "_fused_forward"),  # TRL's
    *("_generate_and_score_completions", "_prepare_inputs"),  # TRL's too
    "_old_forward",  # accelerate's
    *(
        "_compiled_forward",
        "_budget_controller",
        "_is_unpadded",
        "_leantrain_on_host",
        "_layout",
        "_gradient_sync",
        "_leantrain_inert",
        "_leantrain_kept",
        "_leantrain_row",
        "_tiles_of",
        "_unpad",
        "_untiled",
        "_leantrain_in_groups",
        "_leantrain_chunk_bytes",
        "_leantrain_usual_chunk_bytes",
        "_leantrain_joined",
        "_policy_key",
        "_tokenwise_results",
        "_wrapper",
    ),  # our own
    "_ticket",  # our own too
    # Pieces of other names
    *("_B_", "_bias_", "_bias_None", "_constant", "_copy", "_hooks", "_ld_", "_like", "_rw_", "_rw_1"),
    "_reduced_precision_reduction_split_k",
}
# Users may copy this file alone.
OUTSIDE_COMPAT = {"_versions.py": {"_dynamo_marked_constant"}}

# `_compat` does without these, before the first version that has them or from the first that does not.
ARRIVED = {
    "_get_data_attr": "2.5",
    "torch._C._autograd._get_data_attr": "2.5",
    "torch._inductor.codegen.common.init_backend_registration": "2.5",
    "torch._C._autograd._get_current_graph_task_keep_graph": "2.5",
    "torch._functorch.partitioners.CheckpointPolicy": "2.5",
    "torch._dynamo.eval_frame._maybe_set_eval_frame": "2.5",
    "torch.fx.experimental._config.use_duck_shape": "2.5",
    "torch._dynamo.eval_frame._stance": "2.6",
    "torch._dynamo.eval_frame._stance.stance": "2.6",
    "torch._dynamo.side_effects.SideEffects.should_allow_side_effects_under_checkpoint": "2.6",
    "torch._inductor.custom_graph_pass.CustomGraphPass": "2.6",
    "torch._dynamo.config.skip_tensor_guards_with_matching_dict_tags": "2.7",
    "torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer": "2.8",
    "torch._inductor.codecache._precompile_header": "2.8",
    "torch._C._autograd._top_saved_tensors_default_hooks": "2.8",
    "torch._dynamo.config.use_recursive_dict_tags_for_guards": "2.9",
    "torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint": "2.10",
    "torch._inductor.config.aten_distributed_optimizations": "2.10",
    "torch.utils._python_dispatch.TorchDispatchMode.ignore_compile_internals": "2.9",
    "torch._functorch.config.backward_pass_autocast": "2.9",
    "torch._C._accelerator_getDeviceStats": "2.9",
    "_fsdp_param_groups": "2.12",
    "_grouped_mm": "2.8",
}
LEFT = {
    "torch._dynamo.config._experimental_support_context_fn_in_torch_utils_checkpoint": "2.5",
    "torch._dynamo.side_effects.SideEffects.should_allow_side_effects_under_checkpoint": "2.10",
}


def is_compat(file):
    return "_compat" in (file.stem, file.parent.name) or file.stem == "torch_internals"


def trees_of(package):
    return {file: ast.parse(file.read_text()) for file in modules_of(package)}


@pytest.mark.parametrize("package", SOURCES)
def test_they_stand_in_compat_alone(package):
    trees = trees_of(package)
    others = {
        file: tree for file, tree in trees.items() if file.name != "_released.py" and not is_compat(file)
    }
    own = set().union(*map(own_words_in, others.values()))
    for file, tree in others.items():
        assert words_in(tree) - own - NOT_TORCHS == OUTSIDE_COMPAT.get(file.name, set()), file


@pytest.mark.version_sensitive
def test_this_torch_lacks_only_those_that_compat_does_without():
    missing = set()
    for package in SOURCES:
        files = filter(is_compat, modules_of(package))
        tree = ast.Module([node for file in files for node in ast.parse(file.read_text()).body], [])
        missing |= lacking(tree, NOT_TORCHS | {word for word in own_words_in(tree) if word})
    expected = {name for name, version in ARRIVED.items() if not torch_at_least(version)}
    expected |= {name for name, version in LEFT.items() if torch_at_least(version)}
    assert missing <= expected, f"This torch lacks {sorted(missing - expected)}."


def test_a_missing_name_is_found_however_it_is_used():
    source = """
import torch
from torch._gone import helper

def use(tensor):
    from torch._dynamo import config
    torch._C._absent(tensor._version, tensor._no_such_field, config.verbose)
    return hasattr(config, "no_such_setting")
"""
    assert lacking(ast.parse(source), set()) == {
        "torch._gone.helper",
        "torch._C._absent",
        "_no_such_field",
        "torch._dynamo.config.no_such_setting",
    }
