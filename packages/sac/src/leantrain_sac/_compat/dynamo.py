"""Work with Dynamo, and around the differences between its versions."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar
from weakref import ref

import torch

from .._common.patching import replaced

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _torch_levels() -> Any:
    from torch.utils import checkpoint  # This is slow to import on older releases.

    return getattr(checkpoint, "CheckpointPolicy", None)  # This exists from torch 2.5.


UNPACKING_KEEPS_HOOKS = torch.__version__ >= "2.5"


@contextmanager
def compilation_suspended() -> Iterator[None]:
    """Let compiled functions run as plain Python meanwhile."""
    if hasattr(torch.compiler, "set_stance"):  # This exists from torch 2.6, and acts as soon as it is made.
        context = torch.compiler.set_stance("force_eager")
    else:
        from torch._dynamo import eval_frame

        switch = "_maybe_set_eval_frame" if hasattr(eval_frame, "_maybe_set_eval_frame") else "set_eval_frame"
        context = replaced(eval_frame, switch, lambda callback: None)
    with context:
        yield


def compiled_code_suspended() -> AbstractContextManager[None]:
    """Do the same without importing the compiler. Until that has happened, nothing is compiled."""
    return compilation_suspended() if "torch._dynamo" in sys.modules else nullcontext()


def graphs_compiled() -> int:
    utils = sys.modules.get("torch._dynamo.utils")
    return 0 if utils is None else int(utils.counters["stats"]["unique_graphs"])


def allow_checkpoint_contexts() -> None:
    """Let compiled checkpoints have a `context_fn`."""
    # Workaround (drop with torch 2.5): that is refused without an experimental switch,
    # https://github.com/pytorch/pytorch/pull/105489.
    if _torch_levels() is None:
        from torch._dynamo import config

        config._experimental_support_context_fn_in_torch_utils_checkpoint = True  # type: ignore[attr-defined]


def after_a_change_of_class() -> None:
    # Workaround (drop with torch 2.5): Dynamo does not guard on a module's class, and would run old graphs.
    if _torch_levels() is None:
        torch.compiler.reset()


def dynamo_follows_calls() -> bool:
    # Workaround (drop with torch 2.5): Dynamo goes straight to `forward`, past a module's own `__call__`.
    return _torch_levels() is not None


def at_trace_time(function: _Function) -> _Function:
    """Do what `torch.compiler.assume_constant_result` does, without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


_being_traced: "list[ref[torch.nn.Module]]" = []


def unguarded(module: torch.nn.Module) -> torch.nn.Module | None:
    """Return what stands for a module as an argument `at_trace_time`, until the next such call.

    Dynamo would guard on the identity of the module itself, and so compile each block anew.
    """
    if not torch.compiler.is_compiling():
        return module
    from torch._dynamo.comptime import comptime

    comptime(_note_the_module)
    return None


def _note_the_module(context: Any) -> None:
    variable = context.get_local("module")._i_will_not_complain_if_bc_breaks_VariableTracker()
    # The second form is that of torch 2.4.
    module = variable.value if hasattr(variable, "value") else variable.module
    _being_traced[:] = [ref(module)]


def module_behind(stand_in: torch.nn.Module | None) -> torch.nn.Module:
    return _being_traced[0]() if stand_in is None else stand_in  # type: ignore[return-value]


_SIDE_EFFECTS = "skip_fwd_side_effects_in_bwd_under_checkpoint"  # This exists from torch 2.10.


_settings_before: list[bool] = []


@at_trace_time
def begin_region() -> bool:
    """Let the next checkpoint have side effects, such as filling a cache: a policy runs Python once."""
    from torch._dynamo import config

    if not _settings_before and hasattr(config, _SIDE_EFFECTS):
        _settings_before.append(getattr(config, _SIDE_EFFECTS))
        setattr(config, _SIDE_EFFECTS, True)
    return True


@at_trace_time
def region_began() -> bool:
    """Give the user's own checkpoints their setting back, now that Dynamo has read ours."""
    from torch._dynamo import config

    if _settings_before:
        setattr(config, _SIDE_EFFECTS, _settings_before.pop())
    return True
