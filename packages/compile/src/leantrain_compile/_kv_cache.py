"""Keep transformers' key-value cache out of compiled code.

Each layer reads the cache at its own index, so with a cache each layer compiles a graph of its own.
"""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ._compiler import Compiler

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")


def holds_cache(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    for item in (*args, *kwargs.values()):
        kind: type = type(item)
        if kind is not torch.Tensor and _is_a_cache(kind):
            return True
    return False


@functools.lru_cache(256)
def _is_a_cache(kind: type) -> bool:
    return hasattr(kind, "get_seq_length")


class NoCacheForTraining:
    """This pre-hook gives a call that trains or computes a loss no cache, unless it asks for one."""

    def __init__(self, positional: list[str], compilers: list[Compiler]) -> None:
        self.positional = positional
        self.compilers = compilers

    @classmethod
    def install(cls, module: nn.Module, compilers: list[Compiler]) -> None:
        config = getattr(module, "config", None)
        config = config.get_text_config(decoder=True) if hasattr(config, "get_text_config") else config  # type: ignore[union-attr]
        if not hasattr(config, "use_cache"):
            return
        parameters = inspect.signature(module.forward).parameters
        passes_on = "labels" in parameters and any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        if "use_cache" in parameters or passes_on:
            positional = [name for name, p in parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
            module.register_forward_pre_hook(cls(positional, compilers), with_kwargs=True)

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = {**dict(zip(self.positional, args, strict=False)), **kwargs}
        trains = given.get("labels") is not None or (module.training and torch.is_grad_enabled())
        asks = any(given.get(name) is not None for name in ("use_cache", *_CACHE_ARGUMENTS))
        if not torch.compiler.is_compiling():
            for compiler in self.compilers:
                compiler.cache_was_requested = asks
        if asks or not trains or "use_cache" in self.positional[: len(args)]:
            return None
        return args, {**kwargs, "use_cache": False}
