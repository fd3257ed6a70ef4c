"""Compile a model or a loss, take that off again, and report on it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar, cast

from torch import nn

from ._blocks import Blocks, find_blocks
from ._common.blocks import structure
from ._compat import SHARES_GRAPHS_BETWEEN_MODULES, remove_hooks
from ._compiler import Compiler, Options
from ._forward import CompiledForward, CompiledFunction
from ._kv_cache import NoCacheForTraining
from ._report import CompileReport
from ._stochastic_depth import draw_factors_inside, draw_factors_outside
from ._toolchain import check_toolchain

_Model = TypeVar("_Model", bound=nn.Module)
_Loss = TypeVar("_Loss", bound=Callable[..., Any])


def compile_model(
    model: _Model,
    blocks: Blocks | None = None,
    *,
    backend: object = "inductor",
    whole_model: bool | None = None,
    dynamic: bool | None = True,
    fullgraph: bool = False,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    max_recompiles: int = 7,
    strict: bool = False,
    cpu_attention: bool = True,
) -> _Model:
    """Compile the model's repeated blocks in place, with one graph for all that are alike.

    Compilation happens on the first call, and changes Dynamo's settings only meanwhile. Blocks that are
    compiled already stay as they are. `backend`, `dynamic`, `fullgraph`, `mode` and `options` are those of
    `torch.compile`. With CUDA graphs, blocks' results are copied, and stochastic depth shares no graph.

    A block runs eagerly if it writes through ``.data``, is given a key-value cache, or while a hook of yours
    is on all modules. Blocks with parametrized layers share no graph. After a graph break, the pieces share
    one limit on graphs with other models of the class.

    Args:
        model: any module. Its copies are compiled too.
        blocks: instances, classes or a predicate. By default, what `find_blocks` finds.
        whole_model: compile the model as one piece instead. By default, only on torch 2.4 without `blocks`.
        max_recompiles: how often each kind of block may recompile, under each of its policies. One more gives
            a `CompileWarning`, as does a block that falls back to eager mode.
        strict: raise `CompileError` instead of that warning.
        cpu_attention: run causal attention in this package's kernel, which skips the masked half. That needs
            inductor without a ``post_grad_custom_post_pass``, Linux with AVX2, fp32, no mask or dropout, and
            a head size that 16 divides.

    Returns:
        The same model.

    Raises:
        MissingCompilerError: inductor cannot build kernels here.
        ValueError: there are no blocks.
    """
    if whole_model and blocks is not None:
        raise ValueError("blocks and whole_model=True contradict each other; pass one of them.")
    chosen = find_blocks(model, blocks)
    if not chosen and not whole_model and (blocks is not None or CompiledForward.of(model) is None):
        problem = "has no repeated blocks" if blocks is None else "has no module that matches `blocks`"
        raise ValueError(
            f"{type(model).__name__} {problem}. Pass blocks= with instances, classes or a predicate, or "
            "whole_model=True."
        )
    if whole_model or (whole_model is None and blocks is None and not SHARES_GRAPHS_BETWEEN_MODULES):
        chosen = [model]
    settings = Options(backend, mode, options, fullgraph, dynamic, max_recompiles, strict, cpu_attention)
    _compile(model, chosen, settings)
    return model


def compile_loss(
    loss: _Loss,
    *,
    backend: object = "inductor",
    dynamic: bool | None = True,
    fullgraph: bool = False,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    max_recompiles: int = 7,
    strict: bool = False,
    cpu_attention: bool = True,
) -> _Loss:
    """Compile a `loss` on its own, for all lengths. Return the same module, or a new function.

    `backend`, `dynamic`, `fullgraph`, `mode`, `options`, `max_recompiles`, `strict`, `cpu_attention` and the
    errors are those of `compile_model`.
    """
    settings = Options(backend, mode, options, fullgraph, dynamic, max_recompiles, strict, cpu_attention)
    if isinstance(loss, nn.Module):
        _compile(loss, [loss], settings)
    elif not callable(loss):
        raise TypeError(f"loss must be a function or an nn.Module, got {type(loss).__name__}.")
    elif not isinstance(loss, CompiledFunction):
        if backend == "inductor":
            check_toolchain(set())
        return cast(_Loss, CompiledFunction(loss, Compiler(settings, shared=False)))
    return loss


def uncompile_model(model: _Model) -> _Model:
    """Undo `compile_model`, and return the `model`. One that is not compiled is left alone."""
    for module in model.modules():
        remove_hooks(module, NoCacheForTraining)
        draw_factors_inside(module)
        if (forward := CompiledForward.of(module)) is not None:
            forward.remove()
    return model


def compile_report(model: nn.Module | Callable[..., Any]) -> CompileReport:
    """Return the `CompileReport` of a `model` or a loss since it was compiled.

    Raises:
        ValueError: neither `compile_model` nor `compile_loss` has compiled it.
    """
    parts: list[CompiledForward | CompiledFunction] = [model] if isinstance(model, CompiledFunction) else []
    if isinstance(model, nn.Module):
        parts += filter(None, map(CompiledForward.of, model.modules()))
    if not parts:
        raise ValueError(
            "Nothing here was compiled by compile_model or compile_loss; call one of them first."
        )
    compilers = list(dict.fromkeys(part.compiler for part in parts))
    return CompileReport(
        graphs=sum(compiler.graphs for compiler in compilers),
        compile_seconds=sum(compiler.seconds for compiler in compilers),
        blocks={part.name: replace(part.runs) for part in parts},
        graph_breaks=[event for compiler in compilers for event in compiler.graph_breaks],
        recompiles=[event for compiler in compilers for event in compiler.recompiles],
    )


def _compile(model: nn.Module, chosen: list[nn.Module], options: Options) -> None:
    if options.backend == "inductor":
        check_toolchain({parameter.device.type for parameter in model.parameters()})
    compiled = [module for module in model.modules() if CompiledForward.of(module) is not None]
    covered = {part for module in compiled for part in module.modules()}
    groups: dict[object, list[nn.Module]] = {}
    for module in chosen:
        if covered.isdisjoint(module.modules()):
            groups.setdefault(structure(module), []).append(module)
    # Everything that can fail comes before the first change.
    compilers = [Compiler(options, shared=len(group) > 1) for group in groups.values()]

    names = {module: name or type(module).__name__ for name, module in model.named_modules()}
    covered.update(part for module in chosen for part in module.modules() if part is not model)
    for compiler, group in zip(compilers, groups.values(), strict=True):
        if not compiler.replays_cuda_graphs:  # A CUDA graph cannot run the layers' Python.
            draw_factors_outside(group)
        for module in group:
            CompiledForward(module, names[module], compiler, vars(module).get("forward")).install()
    forwards = filter(None, map(CompiledForward.of, model.modules()))
    all_compilers = list(dict.fromkeys(forward.compiler for forward in forwards))
    for module in model.modules():
        if module not in covered:
            remove_hooks(module, NoCacheForTraining)
            NoCacheForTraining.install(module, all_compilers)
