"""Read the *traits* of an operator: what has to be known before it may run a second time."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._compat import UNTAGGED_VIEW, OpOverload, schema_of, shortest_call_of

_OVERWRITERS = "bernoulli_ copy_ exponential_ fill_ normal_ random_ uniform_ zero_"
# torch's own operators, which the tests sweep, and the stateless kernels of libraries that models call.
_KNOWN_NAMESPACES = re.compile(
    "aten|prims?|inductor|mkldnn|profiler|torch_attn|torch_nn|torchvision|transformers|bitsandbytes|.*flash_attn.*"
    "|.*_attention_examples"  # This operator comes from leantrain-compile's unpad_model.
)
# `isinstance(item, Tensor)` is slow to say no.
NEVER_TENSORS = frozenset((int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout))
_INDICES = (torch.int64, torch.int32)
_CONTAINERS = (list, tuple, dict)


@dataclass(frozen=True, slots=True)
class OpTraits:
    op: OpOverload
    call: Callable[..., Any]
    name: str
    arguments: tuple[str, ...]
    is_view: bool
    writes: tuple[str, ...]  # These are names of arguments.
    overwrites: bool  # It writes without reading what was there.
    is_seeded: bool
    is_known: bool  # It is known to do nothing but what its schema and tags say.
    is_own: bool
    is_collective: bool
    has_hidden_state: bool
    is_uninitialised: bool
    makes_buffer: bool  # A hand-written kernel may then fill such a buffer.
    may_route: bool


_traits: dict[int, OpTraits] = {}  # The keys are identities, because operators hash slowly.
# These are pure. Each has the Python behind it, and a last argument that tells whether it is cheap.
own_operators: dict[OpOverload, Callable[..., Any]] = {}


def traits_of(op: OpOverload) -> OpTraits:
    traits = _traits.get(id(op))
    if traits is None:
        traits = _traits[id(op)] = _read_traits(op)
    return traits


def _read_traits(op: OpOverload) -> OpTraits:
    schema = schema_of(op)
    namespace, name = schema.name.split("::")
    arguments = tuple(argument.name for argument in schema.arguments)
    writes = [a.name for a in schema.arguments if a.alias_info is not None and a.alias_info.is_write]
    # Workaround (no fix up to torch 2.16): these kinds write without saying so in their schemas,
    # https://github.com/pytorch/pytorch/issues/73050.
    if namespace == "c10d":
        writes = list(arguments)
    elif "batch_norm" in name and "training" in arguments and not writes:
        writes = [argument for argument in arguments if argument.startswith("running_")]
    elif name.startswith("rrelu_with_noise") and "backward" not in name and "functional" not in name:
        writes = list({*writes, "noise"})
    is_known = bool(_KNOWN_NAMESPACES.fullmatch(namespace)) or "c10d" in namespace or op in own_operators
    may_draw = not is_known or (namespace != "aten" and "dropout_p" in arguments)
    only_reshapes = torch.Tag.inplace_view in op.tags and not name.startswith("resize")
    return OpTraits(
        op=op,
        call=own_operators.get(op) or shortest_call_of(op),
        name=str(op),
        arguments=arguments,
        is_view=op.is_view or only_reshapes or name == UNTAGGED_VIEW or namespace == "prim",
        writes=tuple(writes),
        overwrites=name in _OVERWRITERS.split() or writes == ["out"],
        is_seeded=may_draw or torch.Tag.nondeterministic_seeded in op.tags,
        is_known=is_known,
        is_own=op in own_operators,
        is_collective="c10d" in namespace,
        has_hidden_state=name.endswith(("cudnn_rnn", "miopen_rnn", "init_dropout_state")),
        is_uninitialised="empty" in name or name.startswith("resize"),
        makes_buffer=name == "clone" or any(word in name for word in ("zeros", "ones", "full")),
        may_route=not any(word in name for word in ("pool", "attention", "norm", "_like", "new_", "_copy")),
    )


def argument(traits: OpTraits, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    position = traits.arguments.index(name) if name in traits.arguments else len(args)
    return args[position] if position < len(args) else kwargs.get(name)


def draws_random_numbers(traits: OpTraits, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    # Attention counts as random even without dropout.
    has_dropout = "dropout_p" not in traits.arguments or argument(traits, "dropout_p", args, kwargs)
    return traits.is_seeded and bool(has_dropout)


def why_never_repeated(traits: OpTraits, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> str | None:
    """Say why an operation is saved under any policy, or return None."""
    if traits.is_collective:
        return "a collective runs once"
    if traits.has_hidden_state:
        return "it keeps its dropout's state outside the generator"
    # Indices made from real numbers: on a tie, or after one differently rounded bit, they would change.
    for output in outputs:
        if output.dtype in _INDICES and traits.may_route and any(t.is_floating_point() for t in inputs):
            return "routing is decided once"
    return None


UNKNOWN = "a custom operator may have effects of its own"


def last_nodes(inputs: object, outputs: object) -> list[Any]:
    """Return the nodes at which the backward of a call begins."""
    passed_on = {None, *(tensor.grad_fn for tensor in tensors_in(inputs))}
    return list({tensor.grad_fn for tensor in tensors_in(outputs)} - passed_on)


def shapes_of(tensors: Sequence[Tensor]) -> tuple[tuple[int, ...], ...]:
    """Return their shapes. A nested tensor has none, and stands as a vector of its elements."""
    return tuple([(tensor.numel(),) if tensor.is_nested else tuple(tensor.shape) for tensor in tensors])


def tensors_in(tree: object) -> list[Tensor]:
    if not isinstance(tree, _CONTAINERS):
        return [tree] if isinstance(tree, Tensor) else []
    found = []
    for item in tree.values() if isinstance(tree, dict) else tree:
        if type(item) is Tensor:
            found.append(item)
        elif type(item) not in NEVER_TENSORS:
            found += tensors_in(item)
    return found
