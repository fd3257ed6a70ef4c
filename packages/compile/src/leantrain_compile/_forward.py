"""Stand in for the `forward` of a compiled module, and for a compiled function.

Each call goes to the module's `Compiler`, unless it has to run eagerly.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ._compat import (
    GLOBAL_HOOK_TABLES,
    is_in_func_transform,
    is_view,
    remove_hooks,
    with_copies_of_tensors,
    write_count,
)
from ._compiler import Compiler
from ._hooks import foreign_hook
from ._kv_cache import holds_cache
from ._output_capture import OutputCapture
from ._report import BlockRuns
from ._stochastic_depth import bind_forwards

_HAS_CACHE = "it was given a key-value cache. That is meant for generate(); elsewhere, pass use_cache=False."


class CompiledForward:
    """Stands in for a module's `forward`, as an attribute of the instance.

    So the class stays as it is, and the module's own hooks (FSDP's among them) stay outside the graph. Unlike
    a closure, it follows the module into a copy.
    """

    def __init__(
        self, module: nn.Module, name: str, compiler: Compiler, replaced: Callable[..., Any] | None
    ) -> None:
        self._module = weakref.ref(module)  # A cycle would keep a deleted model's memory until a collection.
        self.name = name
        self.compiler = compiler
        self.replaced = replaced
        self.runs = BlockRuns()
        # This is made later, since the module of a copy is still empty here.
        self._capture: OutputCapture | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledForward, (self._module(), self.name, self.compiler, self.replaced)

    @staticmethod
    def of(module: nn.Module) -> "CompiledForward | None":
        return vars(module).get("_compiled_forward")

    def install(self) -> None:
        # Also under a name of its own, because accelerate and others wrap `forward` again.
        vars(self.module).update(forward=self, _compiled_forward=self)
        self.module.register_forward_pre_hook(_RefuseShallowCopies())

    def remove(self) -> None:
        """Give the module its earlier forward back.

        If others have wrapped it since, it stays in their hands and passes calls through.
        """
        attributes = vars(self.module)
        remove_hooks(self.module, _RefuseShallowCopies)
        del attributes["_compiled_forward"]
        if attributes.get("forward") is self:
            del attributes["forward"]
            if self.replaced is not None:
                attributes["forward"] = self.replaced

    @property
    def module(self) -> nn.Module:
        module = self._module()
        if module is None:
            raise RuntimeError(f"{self.name} was deleted. Keep the module, not only its forward.")
        return module

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.replaced or functools.partial(type(self.module).forward, self.module))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # On a GPU with short batches this Python can bound the step, so a usual call makes few others.
        module = self.module
        # Another compiled region takes this one in.
        if torch.compiler.is_compiling() or module.__dict__.get("_compiled_forward") is not self:
            return self._run_eagerly(args, kwargs)
        if holds_cache(args, kwargs):
            generating = self.compiler.cache_was_requested and not torch.is_grad_enabled()
            self.compiler.ran_eagerly(self.name, self.runs, _HAS_CACHE, expected=generating)
            return self._run_eagerly(args, kwargs)
        if any(GLOBAL_HOOK_TABLES) and (hook := foreign_hook()):
            reason = f"the hook {hook} is for all modules, and a graph would not notice it come or go."
            self.compiler.ran_eagerly(self.name, self.runs, reason, expected=False)
            return self._run_eagerly(args, kwargs)
        stand_in = _stand_in(args[0], module) if self.compiler.shared and args else None
        if stand_in is None:
            return self._run_compiled(module, args, kwargs)
        writes = write_count(stand_in)
        result = self._run_compiled(module, (stand_in, *args[1:]), kwargs)
        if write_count(stand_in) != writes:
            args[0].copy_(stand_in)
        return result

    def _run_eagerly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def _run_compiled(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (capture := self._capture) is None:
            capture = self._capture = OutputCapture(module)
            bind_forwards(module)
        function, owner = (type(module).forward, module) if self.replaced is None else (self.replaced, None)
        result = capture.call(self.compiler.run, self.name, self.runs, function, owner, args, kwargs)
        # torch takes each compiled call for a new step unless a backward is due, and then reuses the memory
        # of earlier results: of the block before in an evaluation, and of all in a checkpoint's second pass.
        return with_copies_of_tensors(result) if self.compiler.replays_cuda_graphs else result


class _RefuseShallowCopies:
    _leantrain_inert = True

    def __call__(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling():
            return
        forward = module.__dict__.get("_compiled_forward")
        if forward is not None and forward._module() is not module:
            raise RuntimeError(
                f"This is a shallow copy of the compiled {forward.name}, and would run the original. "
                "Use copy.deepcopy instead of copy.copy, and DistributedDataParallel instead of DataParallel."
            )


def _stand_in(hidden: object, block: nn.Module) -> Tensor | None:
    """Return a copy of a block's input that is like any other block's, or None if the input is already.

    The first block's input may be a view, or need no gradient. Either would give it a graph of its own.
    """
    if type(hidden) is not Tensor:
        return None
    lacks_gradient = not hidden.requires_grad and torch.is_grad_enabled() and hidden.is_floating_point()
    if not (lacks_gradient or is_view(hidden)) or torch.is_inference_mode_enabled() or is_in_func_transform():
        return None
    if lacks_gradient and any(parameter.requires_grad for parameter in block.parameters()):
        return hidden.detach().requires_grad_().clone()
    return hidden.clone() if is_view(hidden) else None


class CompiledFunction:
    def __init__(self, function: Callable[..., Any], compiler: Compiler) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.compiler = compiler
        self.runs = BlockRuns()
        self.name = getattr(function, "__name__", type(function).__name__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.function(*args, **kwargs)
        return self.compiler.run(self.name, self.runs, self.function, None, args, kwargs)
