"""Set Dynamo up, and read what it has done."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NoReturn

import torch

from .._common.device import available_accelerator
from .._common.patching import replaced
from .._versions import torch_at_least
from .capabilities import SHARES_GRAPHS_BETWEEN_MODULES


def is_surely(condition: Any) -> bool:
    """Tell whether a condition on symbolic sizes is known to hold, without adding a guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return bool(statically_known_true(condition))


def keeps_empty_tensors_apart() -> bool:
    """Tell whether the compiler's merging of equal calls spares those of `torch.empty`, unlike 2.4's."""
    from torch._functorch.compile_utils import fx_graph_cse

    graph = torch.fx.Graph()
    graph.output([graph.call_function(torch.ops.aten.empty.memory_format, ([0],)) for _ in range(2)])
    return len(fx_graph_cse(graph).nodes) == len(graph.nodes)


def optimize(
    function: Callable[..., Any],
    backend: Callable[..., Any],
    *,
    fullgraph: bool,
    dynamic: bool | None,
    on_guard_failure: Callable[[str], None],
    around_tracing: Callable[[Any], Any],
) -> Callable[..., Any]:
    """Do what `torch.compile` does, pass on the reason for each recompile, and trace inside a context.

    Dynamo calls its callback only for a frame that has no graph yet, so other calls pay nothing for that.
    """
    import torch._dynamo

    decorate: Any = torch._dynamo.optimize(
        backend,
        nopython=fullgraph,
        dynamic=dynamic,
        guard_fail_fn=lambda failure: on_guard_failure(failure.reason),
    )
    if trace := getattr(decorate, "callback", None):  # There is none if Dynamo is switched off.

        @functools.wraps(trace)
        def callback(frame: Any, *args: Any, **kwargs: Any) -> Any:
            with around_tracing(frame.f_code), _saved_tensor_hooks_hidden():
                return trace(frame, *args, **kwargs)

        decorate.callback = callback
    compiled: Callable[..., Any] = decorate(function)
    return compiled


def _saved_tensor_hooks_hidden() -> Any:
    """Hide the fake tensors of a trace from an enclosing checkpoint, which would count them as saved."""
    # Workaround (drop with torch 2.5): Dynamo traces under the caller's saved-tensor hooks,
    # https://github.com/pytorch/pytorch/issues/113263.
    if SHARES_GRAPHS_BETWEEN_MODULES:
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor)


def make_transformers_traceable() -> None:
    """Make transformers' registries of attention functions attributes of their instances."""
    # Workaround (drop with torch 2.6): Dynamo cannot index a dict of the class through an instance, and would
    # break the graph at each attention layer, https://github.com/huggingface/transformers/issues/38271.
    if torch_at_least("2.6"):
        return
    registries = {
        "modeling_utils": "ALL_ATTENTION_FUNCTIONS",
        "masking_utils": "ALL_MASK_ATTENTION_FUNCTIONS",
    }
    for module, name in registries.items():
        registry: Any = getattr(sys.modules.get(f"transformers.{module}"), name, None)
        if hasattr(registry, "_global_mapping"):
            registry._global_mapping = registry._global_mapping


@contextmanager
def tracing_settings(most_graphs: int, *, shared: bool) -> Iterator[None]:
    """Apply the settings under which blocks are traced. Other compiled code is left alone."""
    import torch._dynamo
    from torch._dynamo.side_effects import SideEffects
    from torch.fx.experimental import _config as shapes

    wanted: list[tuple[Any, str, Any]] = [
        # transformers sets a global inside its checkpointed layers. Refused, the layer would run eagerly.
        (torch._dynamo.config, "skip_fwd_side_effects_in_bwd_under_checkpoint", True),
        # Workaround (drop with torch 2.10): 2.6 to 2.9 have the mechanism for that, but no switch,
        # https://github.com/pytorch/pytorch/pull/165775.
        (SideEffects, "should_allow_side_effects_under_checkpoint", _is_under_checkpoint),
        # Else a hook that is added inside a block after its first call never fires.
        (torch._dynamo.config, "skip_nnmodule_hook_guards", False),
        # Workaround (drop with torch 2.12): with these two shortcuts, a parameter that is frozen or unfrozen
        # after the first call may go unnoticed, https://github.com/pytorch/pytorch/issues/139476.
        (torch._dynamo.config, "skip_tensor_guards_with_matching_dict_tags", False),
        (torch._dynamo.config, "use_recursive_dict_tags_for_guards", False),
        # With dynamic shapes, an epsilon would become an input, at the price of tracing twice.
        (torch._dynamo.config, "specialize_float", True),
        # Else a first length that happens to equal another size is tied to it, and the next recompiles.
        (shapes, "use_duck_shape", False),
        (torch._dynamo.config, "cache_size_limit", most_graphs),
    ]
    if not SHARES_GRAPHS_BETWEEN_MODULES:
        # Workaround (drop with torch 2.5): by default each instance of a module gets its own graph,
        # https://github.com/pytorch/pytorch/issues/125652.
        wanted.append((torch._dynamo.config, "inline_inbuilt_nn_modules", shared))
    if not torch_at_least("2.8"):
        # Workaround (drop with torch 2.8): with dynamic shapes, each whole number in a module becomes a
        # variable, such as a head size, https://github.com/pytorch/pytorch/pull/155099.
        from torch._dynamo.variables.builder import VariableBuilder

        wanted.append(
            (VariableBuilder, "wrap_literal", _specializing_attributes(VariableBuilder.wrap_literal))
        )
    with ExitStack() as stack:
        stack.enter_context(_backward_traced_outside_autocast())
        stack.enter_context(_overwritten_inputs_read_once())
        for config, name, value in (each for each in wanted if hasattr(*each[:2])):
            if isinstance(config, type):
                stack.callback(setattr, config, name, getattr(config, name))
                setattr(config, name, value)
            else:
                stack.enter_context(config.patch(name, value))
        yield


def _specializing_attributes(wrap_literal: Any) -> Any:
    """Make constants of a block's whole numbers, but not of those that it is called with."""

    def wrap(builder: Any, value: Any) -> Any:
        is_argument = builder.source.name().startswith(("L['args']", "L['kwargs']"))
        with torch._dynamo.config.patch(specialize_int=not is_argument):
            return wrap_literal(builder, value)

    return wrap


def _overwritten_inputs_read_once() -> Any:
    """Have the partitioner save what forward computes from a buffer that it then overwrites."""
    # Workaround (no fix up to torch 2.16): backward would compute that again from the new values,
    # https://github.com/pytorch/pytorch/pull/197039.
    from torch._functorch import partitioners

    original = partitioners.has_recomputable_ops
    levels = getattr(partitioners, "CheckpointPolicy", None)

    def mark_and_look(joint: torch.fx.GraphModule) -> bool:
        writers = torch.ops.aten.copy_.default, torch.ops.aten.set_.source_Tensor
        writes = [node for node in joint.graph.nodes if node.target in writers]
        readers = [user for write in writes for user in write.args[0].users if user is not write]
        for node in readers:
            if getattr(node.target, "is_view", False):
                readers += node.users
            elif levels is not None and node.op == "call_function" and node not in writes:
                node.meta.setdefault("recompute", levels.MUST_SAVE)
        return original(joint)

    return replaced(partitioners, "has_recomputable_ops", mark_and_look)


def _backward_traced_outside_autocast() -> Any:
    """Trace backward as torch recommends running it. By default an fp32 region's would be autocast."""
    from torch._functorch import config

    if hasattr(config, "backward_pass_autocast"):
        is_default = config.backward_pass_autocast == "same_as_forward"
        return config.patch(backward_pass_autocast="off") if is_default else nullcontext()
    # Workaround (drop with torch 2.9): there is no such setting, https://github.com/pytorch/pytorch/issues/153044.
    original = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    @functools.wraps(original, updated=())
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for device in filter(torch.is_autocast_enabled, ("cpu", available_accelerator() or "cpu")):
                stack.enter_context(torch.autocast(device, enabled=False))
            return original(*args, **kwargs)

    return replaced(torch.autograd, "_engine_run_backward", run_backward)


def _is_under_checkpoint(side_effects: Any) -> bool:
    graph = side_effects.output_graph_weakref()
    return bool(graph and graph.current_tx.output.current_tracer.under_activation_checkpoint)


class DynamoLog:
    """Reads Dynamo's process-wide records as the difference across one trace."""

    def __init__(self) -> None:
        from torch._dynamo import utils

        self._utils = utils
        self._frames = utils.counters["frames"]["total"]
        self._located = len(utils.graph_break_reasons)
        self._messages = self._all_messages()

    def _all_messages(self) -> dict[str, int]:
        return {**self._utils.counters["unimplemented"], **self._utils.counters["graph_break"]}

    def traced_anything(self) -> bool:
        return bool(self._utils.counters["frames"]["total"] != self._frames)

    def graph_breaks(self) -> list[tuple[str, str | None]]:
        """Return each new reason, with its place in the user's code if Dynamo kept that."""
        found: dict[str, str | None] = {}
        for entry in self._utils.graph_break_reasons[self._located :]:
            frame = entry.user_stack[-1] if entry.user_stack else None
            found.setdefault(entry.reason, None if frame is None else f"{frame.filename}:{frame.lineno}")
        for message, count in self._all_messages().items():
            if count != self._messages.get(message, 0):
                found.setdefault(message, None)
        # DDP splits graphs at its buckets, and files that among the breaks.
        return [(reason, place) for reason, place in found.items() if "DDPOptimizer" not in reason]


def eager_is_forced() -> bool:
    """Tell whether the caller is inside ``torch.compiler.set_stance("force_eager")``."""
    from torch._dynamo import eval_frame

    return bool(hasattr(eval_frame, "_stance") and eval_frame._stance.stance == "force_eager")


def forcing_eager() -> Any:
    """Return a context in which compiled code runs eagerly, where torch has one."""
    return torch.compiler.set_stance("force_eager") if torch_at_least("2.6") else nullcontext()


def reads_weights(graph: torch.fx.GraphModule, inputs: list[Any]) -> bool:
    # By name too, because DDP and FSDP hand over plain tensors.
    named = any(
        "parameters" in node.name or node.op in ("call_module", "get_attr") for node in graph.graph.nodes
    )
    return named or any(isinstance(value, torch.nn.Parameter) for value in inputs)


def writes_through_data(graph: torch.fx.GraphModule) -> bool:
    """Tell whether traced code assigns to a tensor's `.data`, or changes that in place."""
    # Dynamo traces a read of `.data` as `detach` in torch 2.4, and an assignment as `set_` before 2.16.
    read = "_get_data_attr" if hasattr(torch._C._autograd, "_get_data_attr") else "detach"
    graphs = [part.graph for part in graph.modules() if isinstance(part, torch.fx.GraphModule)]
    for node in (node for each in graphs for node in each.nodes):
        name = str(getattr(node.target, "__name__", node.target)).removesuffix(".default")
        if name in ("set_", "shallow_copy_data_") or (name == read and node.meta["example_value"]._version):
            return True
    return False


def leave_the_frame_eager() -> NoReturn:
    from torch._dynamo.exc import SkipFrame

    raise SkipFrame
