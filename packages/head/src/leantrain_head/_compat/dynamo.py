"""Work with Dynamo, and around the differences between its versions."""

import functools
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensor

from .._common.prediction import prediction_for
from .._common.torch_internals import never_compiled

_Function = TypeVar("_Function", bound=Callable[..., Any])


# Workaround (drop with torch 2.12): Dynamo crashes, or loses attributes, when traced code makes a tensor
# subclass.
DYNAMO_TRACES_TENSOR_SUBCLASSES = tuple(int(part) for part in torch.__version__.split(".")[:2]) >= (2, 12)


def compiled_if_dynamo_traces_subclasses(function: _Function) -> _Function:
    return function if DYNAMO_TRACES_TENSOR_SUBCLASSES else never_compiled(function)


def runs_while_tracing(function: _Function) -> _Function:
    """Have Dynamo run the function while it traces, or break the graph there on older releases."""
    if not DYNAMO_TRACES_TENSOR_SUBCLASSES:
        return never_compiled(function)
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def compilation_suspended() -> Any:
    """Run compiled modules eagerly, where torch has a switch for that (from 2.6)."""
    return (
        torch.compiler.set_stance("force_eager") if hasattr(torch.compiler, "set_stance") else nullcontext()
    )


def dynamo_is_inspecting() -> bool:
    """Tell whether the compiler itself, and not the code that it traces, is asking a real tensor."""
    return not torch.compiler.is_dynamo_compiling() and TracingContext.try_get() is not None


def is_traced(tensor: Tensor) -> bool:
    """Tell whether the tensor's values cannot be read."""
    if torch.compiler.is_compiling():
        return True
    return (tensor.is_meta or isinstance(tensor, FakeTensor)) and prediction_for(tensor.device) is None


@functools.cache
def keep_autograd_functions_out_of_graphs(kind: type[Tensor]) -> None:
    """Have Dynamo break the graph at an autograd function that gets a tensor of this class."""
    # Workaround (no fix up to torch 2.16): Dynamo goes by the tensor's own `requires_grad` and not by what
    # its class says, and would then differentiate the function's forward in place of running its backward.
    from torch._dynamo.exc import Unsupported
    from torch._dynamo.variables.misc import AutogradFunctionVariable

    original = AutogradFunctionVariable.call_apply

    def call_apply(variable: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
        for each in (*args, *kwargs.values()):
            with suppress(NotImplementedError):  # Dynamo does not know the type of everything.
                if issubclass(each.python_type(), kind):
                    raise Unsupported("An autograd function on deferred logits has to run outside the graph.")
        return original(variable, tracer, args, kwargs)

    AutogradFunctionVariable.call_apply = call_apply  # type: ignore[method-assign, assignment]


def assert_in_graph(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)
