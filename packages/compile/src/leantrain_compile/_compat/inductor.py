"""Set up backends, and inductor's compiler for C++."""

import copy
import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any

import torch

from .._versions import torch_at_least


def resolve_backend(
    backend: object, mode: str | None, options: dict[str, Any] | None, dynamic: bool | None
) -> Any:
    """Return the callable that `torch.compile` would hand to Dynamo."""
    if isinstance(backend, str) and backend not in torch.compiler.list_backends(exclude_tags=()):
        raise ValueError(
            f"backend {backend!r} is unknown. Use 'inductor', 'aot_eager', 'eager', another of "
            "torch.compiler.list_backends(), or a function of a graph and its inputs."
        )
    if not (isinstance(backend, str) or callable(backend)):
        raise TypeError(f"backend must be a name or a function, got {type(backend).__name__}.")
    if backend == "inductor":
        if torch_at_least("2.5") and not torch_at_least("2.7"):
            # Workaround (drop with torch 2.7): kernels for exactly one CPU thread overwrite where they should
            # add, as in `index_add`, https://github.com/pytorch/pytorch/pull/147961.
            options = {"cpp.dynamic_threads": True, **(options or {})}
        if not torch_at_least("2.5") and torch.backends.cpu.get_cpu_capability() == "AVX512":
            # Workaround (drop with torch 2.5): AVX-512 kernels lose an embedding's gradient at some widths.
            options = {"cpp.simdlen": 256, **(options or {})}
        return torch._TorchCompileInductorWrapper(mode, options, dynamic)
    return torch._TorchCompileWrapper(backend, mode, options, dynamic)


def uses_cuda_graphs(backend: object) -> bool:
    return bool(getattr(backend, "config", {}).get("triton.cudagraphs")) or (
        getattr(backend, "compiler_name", None) == "cudagraphs"
    )


def with_copies_of_tensors(tree: object) -> Any:
    from torch.utils._pytree import tree_map_only

    return tree_map_only(torch.Tensor, torch.Tensor.clone, tree)


def with_graph_pass(inductor: Any, change: Callable[[torch.fx.Graph], None], fingerprint: str) -> Any:
    """Return the inductor backend, with `change` run on each forward and backward graph.

    Not where the user has taken that place, nor before torch 2.6, where a pass turns the caches off.
    """
    from torch._inductor import config

    name = "post_grad_custom_post_pass"
    if name in inductor.config or getattr(config, name) or not find_spec("torch._inductor.custom_graph_pass"):
        return inductor
    from torch._inductor.custom_graph_pass import CustomGraphPass

    class Pass(CustomGraphPass):
        def __call__(self, graph: torch.fx.Graph) -> None:
            change(graph)

        def uuid(self) -> str:
            return fingerprint

    extended = copy.copy(inductor)
    extended.config = inductor.config | {name: Pass()}
    return extended


def build_library(source: str) -> ctypes.CDLL:
    """Compile and load C++ source, with inductor's compiler, flags and cache."""
    from torch._inductor.codecache import CppCodeCache

    library: Any = CppCodeCache.load(source)
    return library  # type: ignore[no-any-return]


def inductor_has_a_backend(device_type: str) -> bool:
    from torch._inductor.codegen import common

    getattr(common, "init_backend_registration", int)()  # This exists from torch 2.5.
    return common.get_scheduling_for_device(device_type) is not None


def cpp_compiler_names() -> list[str]:
    """Return the commands that inductor would try for CPU kernels."""
    if sys.platform == "win32":
        return [os.environ.get("CXX", "cl")]
    from torch._inductor import config

    names = config.cpp.cxx
    return [name for name in ([names] if isinstance(names, str) else names) if name]


@contextmanager
def cpp_toolchain_warming() -> Iterator[None]:
    """Warm up the C++ toolchain in a thread.

    Before its first CPU kernel, inductor probes the vector instructions and precompiles its headers. That is
    a third of a cold start and needs no graph, so it runs beside the tracing.
    """
    from torch._inductor import codecache

    def warm() -> None:
        with suppress(Exception):  # The real build meets the same fault, and reports it.
            # Asking for a kernel prepares everything; only using the answer would build it.
            codecache.CppPythonBindingsCodeCache.load_pybinding_async([], 'extern "C" void kernel() {}')

    with ThreadPoolExecutor(1) as thread:
        if hasattr(codecache, "_precompile_header"):
            thread.submit(warm)
        yield
