"""Run transformers' eager attention on a few queries of one key head at a time.

Each model has its own function for that, with its sinks or its soft cap. It stays as it is, and only sees
smaller tensors. A tile's scores are a fixed share of the queries' bytes, so memory grows in step with length.
"""

import dataclasses
import functools
import inspect
import math
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _compat
from .._common.prediction import rounds_of
from .masks import LazyMask
from .ops import ResultKind
from .pieces import WHOLE, Index, Piece, PiecewiseStage, Total, autocasting
from .probe import Effects, agree, examining, leaves_behind, random_tensor, stand_in
from .registry import (
    IN_PIECES,
    TILES,
    Expansion,
    Tileable,
    autocast_of,
    device_to_probe,
    finding_for,
    is_distributed,
    key_for,
    run_as_one_operator,
    stage_for,
)
from .replicas import OWN_STATE, state_of
from .trace import Unfit

_FUNCTION = "eager_attention_forward"
_CAPTURING = "transformers.utils.output_capturing"
_SCORES_FOR_QUERIES = 0.5  # With the usual number of tiles, a tile's scores are this share of all queries.
_FEWEST_QUERIES = 64
_MOST_QUERIES_IN_A_WINDOW = 512
_PROBED_LENGTH = 2 * _FEWEST_QUERIES + 7
_ALL = slice(None)
_PLAIN = (type(None), bool, int, float, str)


class TiledAttention(Tileable):
    """This mixin marks an attention module. The function that it calls is wrapped, and looks for the mark."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs)

    def _prepare_for_tiles(self) -> None:
        super()._prepare_for_tiles()
        namespace = _namespace_of(self)
        assert namespace is not None
        if not hasattr(namespace[_FUNCTION], "_tiles_of") or namespace[_FUNCTION]._tiles_of != __name__:
            namespace[_FUNCTION] = _wrapped(namespace[_FUNCTION])


def is_eager_attention(module: nn.Module) -> bool:
    is_eager = getattr(getattr(module, "config", None), "_attn_implementation", None) == "eager"
    return is_eager and _namespace_of(module) is not None


def _namespace_of(module: nn.Module) -> dict[str, Any] | None:
    """Return the globals in which a module's forward finds its eager attention."""
    for kind in type(module).__mro__:
        forward = inspect.unwrap(vars(kind).get("forward", _namespace_of))
        if _FUNCTION in getattr(getattr(forward, "__code__", None), "co_names", ()):
            return forward.__globals__ if _FUNCTION in forward.__globals__ else None
    return None


def _wrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def attention(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if isinstance(module, TiledAttention) and module._tiles:
            options = dict(kwargs)
            given = (*args, options.pop("attention_mask")) if "attention_mask" in options else args
            if len(given) == 4 and (values := _in_tiles(module, options, *given)) is not None:
                return values, None
        return function(module, *args, **kwargs)

    vars(attention).update(_tiles_of=__name__, _untiled=getattr(function, "_untiled", function))
    return attention


def _in_tiles(
    module: Any, options: dict[str, Any], query: Tensor, key: Tensor, value: Tensor, mask: Any
) -> Tensor | None:
    """Return None if the call has to run as it is."""
    wants_weights = options.get("output_attentions", getattr(module.config, "output_attentions", False))
    if (
        wants_weights
        or _are_weights_collected()
        or query.ndim != 4
        or query.shape[2] != key.shape[2]
        or not query.numel()
    ):
        return None
    if mask is not None and not (
        isinstance(mask, Tensor) and mask.ndim == 4 and mask.shape[2:] == (query.shape[2],) * 2
    ):
        return None
    if not torch.compiler.is_compiling() and query.shape[2] <= _FEWEST_QUERIES:
        return None
    unguarded = _compat.unguarded(module)
    names = _tensor_names(unguarded)
    own = [getattr(module, name) for name in names]
    if any([is_distributed(type(each)) for each in (query, *own)]):
        return None
    described = tuple([(name, _described(item, names, own)) for name, item in options.items()])
    sizes = tuple([operator.index(each) for each in (*query.shape[1::2], key.shape[1], value.shape[3])])
    found = _look_up(
        unguarded,
        described,
        sizes,
        (query.dtype, key.dtype, value.dtype),
        None if mask is None else mask.dtype,
        query.device,
        autocast_of(query.device),
        tuple([(each.dtype, each.requires_grad) for each in own]),
    )
    if found is None:
        return None
    ticket_key, result, reached = found
    tensors = [
        key,
        value,
        *[each if flag else each.detach() for each, flag in zip(own, reached, strict=True)],
    ]
    stage = None
    if type(mask) is LazyMask and mask.whole is None:
        stage = stage_for(module, ticket_key)
        stage.lazy_mask = mask  # type: ignore[union-attr]
    elif mask is not None:
        tensors.append(mask.built() if type(mask) is LazyMask else mask)
    return run_as_one_operator(module, ticket_key, result, query.transpose(1, 2), tensors, stage)


def _are_weights_collected() -> bool:
    """Some models do not pass `output_attentions` on, and leave it to transformers' hooks."""
    if torch.compiler.is_compiling() or (capturing := sys.modules.get(_CAPTURING)) is None:
        return False
    return any("attentions" in name for name in capturing._active_collector.get() or ())


def _described(item: object, names: tuple[str, ...], own: list[Tensor]) -> tuple[str, Any]:
    if isinstance(item, _PLAIN) and not isinstance(item, Tensor):
        return "value", item
    for name, tensor in zip(names, own, strict=True):
        if item is tensor:
            return "own", name
    return "unread", None


class _Unread:
    """Stands for an argument, such as the positions, that the function gets but must leave alone."""

    def __bool__(self) -> bool:
        raise Unfit("reads an argument that tiles do not divide")


class _Call(NamedTuple):
    options: tuple[tuple[str, tuple[str, Any]], ...]
    sizes: tuple[int, ...]  # These are the heads, their width, the key heads, and the values' width.
    dtypes: tuple[torch.dtype, ...]
    mask_dtype: torch.dtype | None
    device: torch.device
    autocast: torch.dtype | None
    kinds: tuple[
        tuple[torch.dtype, bool], ...
    ]  # Each of the module's own tensors has its dtype, and whether it is trained.


class _Finding(NamedTuple):
    result: ResultKind
    reached: tuple[bool, ...]
    splits_heads: bool
    trims_keys: bool
    expansion: Expansion


@dataclasses.dataclass
class _Stage(PiecewiseStage):
    """Its tensors are queries as (rows, length, heads, width), keys, values, the module's own, a mask."""

    function: Callable[..., Any]
    kind: type[nn.Module]
    state: dict[str, Any]
    names: tuple[str, ...]
    call: _Call
    tiles: int
    splits_heads: bool = True
    trims_keys: bool = True
    lazy_mask: Any = None

    @classmethod
    def of(cls, module: nn.Module, names: tuple[str, ...], call: _Call, tiles: int) -> "_Stage":
        namespace = _namespace_of(module)
        assert namespace is not None
        state = {name: item for name, item in vars(module).items() if name not in (*OWN_STATE, *names)}
        # The function has no business with the projections, and fails in the probe if it reaches for one.
        return cls(
            namespace[_FUNCTION]._untiled, type(module), state | _compat.without_members(), names, call, tiles
        )

    def __post_init__(self) -> None:
        self.autocast = self.call.autocast

    def pieces(self, tensors: Sequence[Tensor], needs: Sequence[bool]) -> Iterator[Piece]:
        query, key, _, *others = tensors
        _, length, heads, width = query.shape
        parts = key.shape[1] if self.splits_heads else 1
        window = self.lazy_mask.window if self.lazy_mask is not None and self.trims_keys else None
        size = max(_FEWEST_QUERIES, int(_SCORES_FOR_QUERIES * width * parts * TILES / self.tiles))
        if window is not None and window < length:
            size = max(size, min(math.isqrt(size * length) - window, _MOST_QUERIES_IN_A_WINDOW))
        # The last queries see the most keys. So later tiles reuse their memory, and a prediction meets them.
        for end in rounds_of(range(length, 0, -size), query.device):
            queries = slice(max(0, end - size), end)
            keys = slice(0, length) if window is None else slice(max(0, queries.start - window + 1), end)
            mask = None if self.lazy_mask is None else self.lazy_mask.part(queries, keys)
            for part in rounds_of(range(parts), query.device):
                of_queries, of_keys = (
                    slice(part * each // parts, (part + 1) * each // parts) for each in (heads, key.shape[1])
                )
                own: list[Index] = [
                    (of_queries,) if each.shape[:1] == (heads,) else WHOLE
                    for each in others[: len(self.names)]
                ]
                masks = [
                    (_ALL, of_queries if each.shape[1] > 1 else _ALL, queries)
                    for each in others[len(self.names) :]
                ]
                place = _ALL, queries, of_queries
                yield Piece(
                    functools.partial(self.run, mask),
                    [place, *[(_ALL, of_keys, keys)] * 2, *own, *masks],
                    place,
                )

    def total_for(self, position: int, tensor: Tensor) -> Total:
        return Total(tensor, tensor.shape, overlaps=position > 0)

    def run(self, mask: Tensor | None, query: Tensor, key: Tensor, value: Tensor, *others: Tensor) -> Tensor:
        own = dict(zip(self.names, others, strict=False))
        replica = object.__new__(self.kind)
        vars(replica).update(self.state, **own)
        options = {
            name: item if how == "value" else own[item] if how == "own" else _Unread()
            for name, (how, item) in self.call.options
        }
        mask = others[-1] if len(others) > len(own) else mask
        result: Tensor = self.function(replica, query.transpose(1, 2), key, value, mask, **options)[0]
        return result


@_compat.at_trace_time
def _tensor_names(unguarded: nn.Module | None) -> tuple[str, ...]:
    module = _compat.module_behind(unguarded)
    return tuple(
        name for name, _ in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    )


@_compat.at_trace_time
def _look_up(unguarded: nn.Module | None, *fields: Any) -> tuple[str, ResultKind, tuple[bool, ...]] | None:
    module = _compat.module_behind(unguarded)
    names = _tensor_names(module)
    call = _Call(*fields)
    checked = call._replace(device=device_to_probe(call.device))
    is_hooked = any(
        not _only_records(hook) for table in _compat.hook_tables(vars(module)) for hook in table.values()
    )
    situation = state_of(module)[0], checked, is_hooked
    finding = finding_for(
        module,
        situation,
        lambda: examining(functools.partial(_examine, module, names, checked, is_hooked=is_hooked)),
    )
    if finding is None:
        return None

    def make(module: nn.Module, tiles: int) -> _Stage:
        stage = _Stage.of(module, names, call, tiles)
        return dataclasses.replace(stage, splits_heads=finding.splits_heads, trims_keys=finding.trims_keys)

    return key_for((names, call, finding), make, IN_PIECES), finding.result, finding.reached


def _only_records(hook: object) -> bool:
    """transformers' own hooks read the weights of attention only under `output_attentions`."""
    return _compat.is_inert(hook) or getattr(hook, "__module__", None) == _CAPTURING


class _ProbedMask(NamedTuple):
    whole: Tensor
    window: int

    def part(self, queries: slice, keys: slice) -> Tensor:
        return self.whole[:, :, queries, keys]


def _examine(module: nn.Module, names: tuple[str, ...], call: _Call, *, is_hooked: bool) -> _Finding:
    """Find the smallest tiles in which the function gives what it gives as a whole."""
    if is_hooked:
        raise Unfit("has hooks, which may read the weights of its attention")
    heads, width, key_heads, value_width = call.sizes
    shapes = (
        (2, _PROBED_LENGTH, heads, width),
        (2, key_heads, _PROBED_LENGTH, width),
        (2, key_heads, _PROBED_LENGTH, value_width),
    )
    inputs = [
        random_tensor(shape, dtype, call.device, seed).requires_grad_()
        for seed, (shape, dtype) in enumerate(zip(shapes, call.dtypes, strict=True))
    ]
    own = [
        stand_in(getattr(module, name), kind, call.device)
        for name, kind in zip(names, call.kinds, strict=True)
    ]
    mask = None
    if call.mask_dtype is not None:
        hidden = ~torch.ones(
            2, 1, _PROBED_LENGTH, _PROBED_LENGTH, dtype=torch.bool, device=call.device
        ).tril().triu(-4)
        mask = hidden.to(call.mask_dtype) * torch.finfo(call.mask_dtype).min
    stage = _Stage.of(module, names, call, TILES * _PROBED_LENGTH * width)
    stage.lazy_mask = None if mask is None else _ProbedMask(mask, 5)
    with Effects() as effects, autocasting(call.device, call.autocast):
        expected = stage.run(mask, *inputs, *own)
    if expected.shape[:-1] != inputs[0].shape[:-1]:
        raise Unfit("does not return one row for each token")
    leaves = leaves_behind([expected])
    if leaves - {*inputs, *own}:
        raise Unfit("trains a tensor that is not its own")
    scores = [size for size in effects.sizes if size >= 2 * heads * _PROBED_LENGTH**2]
    width_of_the_model = getattr(module.config, "hidden_size", heads * width)
    for_each_key = (sum(scores) + 2 * max(scores, default=0)) / (
        2 * _PROBED_LENGTH**2 * width_of_the_model * min(each.itemsize for each in call.dtypes)
    )
    result = expected.shape[-1], expected.dtype, False
    for splits_heads, trims_keys in ((True, True), (False, True), (False, False)):
        attempt = dataclasses.replace(stage, splits_heads=splits_heads, trims_keys=trims_keys)
        if expected.is_meta or agree(
            functools.partial(attempt.forward, [*inputs, *own]), expected, call.autocast
        ):
            return _Finding(
                result,
                tuple(each in leaves for each in own),
                splits_heads,
                trims_keys,
                Expansion(0, 0, for_each_key),
            )
    raise Unfit("attends differently in tiles")
