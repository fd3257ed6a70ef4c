"""Prove that a module is tokenwise, by a trace in which the batch's rows and length are symbols.

So the proof holds at every size. Each tensor that has tokens has to keep exactly one entry for each, no
operator may act along their dimensions, and the module's Python may neither branch on a size nor use it as a
number.
"""

import functools
import math
import warnings
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, NoReturn, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import _compat
from .._tokens.attention import TracedMask
from .inventory import TESTED, Inventory, Read, code_of
from .replicas import Replicas, is_quantised
from .signature import SERVED_MASKS, Kind, Signature, Tokens, map_leaves

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# Operators are named without the underscores at either end.
_TAKE_A_SHAPE = {"view", "reshape", "unflatten", "expand", "broadcast_to", "empty", "zeros", "ones"}
_TAKE_A_SHAPE |= {"new_empty", "new_zeros", "new_ones"}
# These act on each element alone, although torch does not tag them so.
_ELEMENTWISE = {"clone", "to_copy", "copy", "fill", "zero", "masked_fill", "stack"}
_ELEMENTWISE |= {"native_dropout", "bernoulli", "uniform", "normal"}
_ELEMENTWISE |= {"gelu", "silu", "mish", "softplus", "hardswish", "hardtanh", "leaky_relu", "elu"}
# These would lose a token's entry if they acted along its dimension.
_OVER_FEATURES = {"mm", "addmm", "bmm", "baddbmm", "mv", "native_layer_norm", "fused_rms_norm"}
_LOOK_UP = {"embedding", "index", "index_select"}
_ROUTE = {"topk", "argmax", "max", "sort"}
_MOST_TRACES = 4096


class Mixing(NamedTuple):
    """Says why a module is not known to be tokenwise."""

    reason: str  # This completes a sentence that begins with the module's name.
    is_opaque: bool = False  # It runs code that cannot be traced.
    routes: bool = False  # It hands its tokens to experts, which a test on numbers can still clear.
    joins_rows: bool = False  # Even padding on the right may then reach a real token.


class Finding(NamedTuple):
    mixing: Mixing | None
    is_random: bool


class _Stop(BaseException):
    """Ends a trace. The module's own code must not catch it."""


_traces: dict[Hashable, list[tuple[dict[Read, Hashable], Finding]]] = {}


def mixing_in(inventory: Inventory, call: Signature) -> Mixing | None:
    """Return None if the inventory's first module is tokenwise when it is called so."""
    return finding_for(inventory, call).mixing


def finding_for(inventory: Inventory, call: Signature) -> Finding:
    known = inventory.findings.get(call)
    if known is None or not known[1]():
        guards, finding = _trace_for(inventory, call)
        known = inventory.findings[call] = finding, inventory.watch(guards)
    return cast(Finding, known[0])


def _trace_for(inventory: Inventory, call: Signature) -> tuple[dict[Read, Any], Finding]:
    if len(_traces) > _MOST_TRACES:
        _traces.clear()
    earlier = _traces.setdefault((inventory.structure, call), [])
    for guards, finding in earlier:
        if all(inventory.value_of(read) == value for read, value in guards.items()):
            return guards, finding
    with _compat.with_symbolic_sizes() as symbols, torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        finding, reads = _Trace(symbols).run(inventory, call)
    earlier.append(({read: inventory.value_of(read) for read in reads}, finding))
    return earlier[-1]


class _Trace(_compat.TorchDispatchMode):
    def __init__(self, symbols: _compat.Symbols) -> None:
        super().__init__()
        self._symbols = symbols
        self._shape = symbols.rows, symbols.length
        self._routes = False
        self._is_random = False
        self._mixing: Mixing | None = None

    def run(self, inventory: Inventory, call: Signature) -> tuple[Finding, set[Read]]:
        replicas = Replicas(inventory, self._stand_in)
        args, kwargs = map_leaves(self._fake, call, call)
        inputs = [each for each in _compat.tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        # Experts get the indices that a router has chosen.
        self._routes = any(each.dtype == torch.int64 and not _is_symbol(each.shape[-1]) for each in inputs)
        writes = list(map(_compat.write_count, inputs))
        try:
            with _SizesAsShapesOnly(self), self:
                results = replicas.modules[0](*args, **dict(kwargs))
            self._check_the_end(results, replicas)
            if writes != list(map(_compat.write_count, inputs)):
                self.stop("writes to its input")
        except _Stop:
            pass
        except Exception as error:
            self._mixing = self._mixing or Mixing(f"cannot be traced ({error!r:.100})", True, self._routes)
        return Finding(self._mixing, self._is_random), replicas.reads

    def stop(self, reason: str, *, is_opaque: bool = False, joins_rows: bool = False) -> NoReturn:
        self._mixing = self._mixing or Mixing(reason, is_opaque, self._routes and not joins_rows, joins_rows)
        raise _Stop

    def check_the_guards(self) -> None:
        if self._symbols.were_guarded():
            self.stop("depends on the batch's shape")

    def without_guards(self) -> Any:
        return self._symbols.without_guards()

    def _fake(self, description: Signature, _: object = None) -> Any:
        if isinstance(description, Tokens):
            leading = (math.prod(self._shape),) if description.is_flat else self._shape
            return torch.empty(*leading, *description.features, dtype=description.dtype, device="cpu")
        if description in SERVED_MASKS:
            return TracedMask(self._attend, is_causal=description is Kind.CAUSAL_MASK)
        return _Other() if description is Kind.OTHER else description

    def _stand_in(self, module: nn.Module) -> Callable[..., Any] | None:
        if TESTED in vars(module):
            return functools.partial(self._tested_results, vars(module)[TESTED])
        if is_quantised(module) or code_of(module)[1] is None:
            return lambda *_, **__: self.stop("runs code that cannot be traced", is_opaque=True)
        return None

    def _tested_results(self, results: Signature, tokens: Tensor, *_: object, **__: object) -> Any:
        if not self._leads_with_tokens(tokens):
            self.stop("hands on its tokens in another order")
        return map_leaves(self._fake, results, results)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
        self._is_random |= dropout > 0
        for each in (query, key, value):
            if each.ndim != 4 or not self._symbols.are_equal(each.shape[::2], self._shape):
                self.stop("attends to something else than its tokens")
        return value.new_empty(*self._shape, query.shape[1], value.shape[3])

    def _leads_with_tokens(self, tensor: Tensor) -> bool:
        are_equal = self._symbols.are_equal
        return are_equal(tensor.shape[:2], self._shape) or are_equal(
            tensor.shape[:1], [math.prod(self._shape)]
        )

    def _check_the_end(self, results: object, replicas: Replicas) -> None:
        self.check_the_guards()
        for each in results if type(results) is tuple else [results]:
            if each is not None and not (isinstance(each, Tensor) and self._leads_with_tokens(each)):
                self.stop("returns something else than its tokens")
        for item in _compat.tree_leaves([vars(replica) for replica in replicas.modules]):
            if _is_symbol(item) or (isinstance(item, Tensor) and _token_dims(item)):
                self.stop("keeps something of each call")

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = op.overloadpacket.__name__.strip("_")
        kwargs = kwargs or {}
        inputs = [each for each in _tensors_in((args, kwargs)) if _token_dims(each)]
        if inputs and op.namespace != "prim":
            self._check_the_operator(op, name, inputs, _compat.arguments_by_name(op, args, kwargs))
        self._is_random |= torch.Tag.nondeterministic_seeded in op.tags
        results = op(*args, **kwargs)
        for result in _tensors_in(results):
            if (inputs or _token_dims(result)) and 0 not in _constant_sizes(result):
                self._check_the_result(name, inputs, result, is_view=_is_view(op))
        self._routes |= bool(inputs) and name in _ROUTE and len(_tensors_in(results)) + (name == "argmax") > 1
        return results

    def _check_the_operator(
        self, op: Any, name: str, inputs: list[Tensor], arguments: dict[str, Any]
    ) -> None:
        if name in _ELEMENTWISE | _OVER_FEATURES | _TAKE_A_SHAPE or name.endswith("_like"):
            return
        if torch.Tag.pointwise in op.tags or (
            _is_view(op) and name not in ("as_strided", "unfold", "diagonal")
        ):
            return
        if name in _LOOK_UP and not _token_dims(next(iter(arguments.values()))):
            return
        dims = arguments.get("dim", arguments.get("dims"))
        dims = [dims] if isinstance(dims, int) else dims
        if dims and not any(dim % each.ndim in _token_dims(each) for dim in dims for each in inputs):
            return
        # A count of the tokens that have chosen an expert so far is how a capacity is enforced.
        joins_rows = "batch_norm" in name or (self._routes and name == "cumsum")
        joins_rows |= name in ("mean", "sum") and not dims and inputs[0].is_floating_point()
        self.stop(f"mixes tokens in {name}", is_opaque=op.namespace != "aten", joins_rows=joins_rows)

    def _check_the_result(self, name: str, inputs: list[Tensor], result: Tensor, *, is_view: bool) -> None:
        if not inputs and name not in _TAKE_A_SHAPE:
            self.stop(f"numbers its tokens by {name}")
        if not self._symbols.is_multiple_of_the_tokens(result.shape):
            self.stop(f"mixes tokens in {name}")
        # A view that moves the step from one token to the next has cut across them.
        if inputs and is_view and not self._symbols.are_equal(self._steps(inputs[0]), self._steps(result)):
            self.stop(f"mixes tokens in {name}")

    def _steps(self, tensor: Tensor) -> list[Any]:
        return [
            step
            for size, step in zip(tensor.shape, tensor.stride(), strict=True)
            if self._symbols.has_length(size)
        ]


class _SizesAsShapesOnly(TorchFunctionMode):
    """Tells the module's own use of a size from torch's, which branches on sizes only to pick a layout."""

    def __init__(self, trace: _Trace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self._trace.check_the_guards()
        name = getattr(function, "__name__", "")
        if name == "data_ptr":
            self._trace.stop("runs code that cannot be traced", is_opaque=True)
        if name not in _TAKE_A_SHAPE and _has_symbols((args, list((kwargs or {}).values()))):
            self._trace.stop(f"gives the batch's shape to {name}")
        with self._trace.without_guards():
            return function(*args, **(kwargs or {}))


class _Other:
    """Stands for an argument that may only be handed on."""

    def __bool__(self) -> NoReturn:
        raise TypeError("it reads an argument that is not its tokens")

    def __eq__(self, other: object) -> bool:
        return bool(self)

    __hash__ = object.__hash__


def _is_view(op: Any) -> bool:
    return bool(op.is_view) or op.name().endswith("unsafe_view")


def _is_symbol(item: object) -> bool:
    return isinstance(item, _SYMBOLIC)


def _has_symbols(item: object) -> bool:
    if isinstance(item, slice):
        item = item.start, item.stop, item.step
    return any(map(_has_symbols, item)) if isinstance(item, tuple | list) else _is_symbol(item)


def _token_dims(tensor: Tensor) -> list[int]:
    return [dim for dim, size in enumerate(tensor.shape) if _compat.is_variable(size)]


def _constant_sizes(tensor: Tensor) -> list[int]:
    return [int(size) for size in tensor.shape if not _compat.is_variable(size)]


def _tensors_in(tree: object) -> list[Tensor]:
    return [each for each in _compat.tree_leaves(tree) if isinstance(each, Tensor)]
