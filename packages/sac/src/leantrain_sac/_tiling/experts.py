"""Run a mixture's experts on one tile of (token, expert) pairs at a time.

The router has decided already. The pairs are sorted by expert, so a tile meets few experts and its GEMMs stay
tall. It runs on a replica that holds only those, so that its backward makes no gradient for the others.
"""

import dataclasses
import functools
import inspect
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _compat
from .._common.prediction import prediction_for, rounds_of
from .low_rank import LowRankSum, experts_inside, factors_of, is_a_wrapper
from .ops import ResultKind
from .pieces import WHOLE, Index, Piece, PiecewiseStage, Total, autocasting
from .probe import Effects, agree, check_the_modules, examining, leaves_behind, random_tensor
from .registry import (
    IN_PIECES,
    Expansion,
    Tileable,
    autocast_of,
    device_to_probe,
    finding_for,
    is_distributed,
    is_too_short,
    key_for,
    run_as_one_operator,
)
from .replicas import namespace_of, replica_of, state_of, tensor_at, tensor_names
from .trace import Unfit

_PAIRS_FOR_A_TOKEN = 4  # With more experts for each token than this, there are more tiles.
_FEWEST_PAIRS = 16
_REPEATS = 1000  # So many copies of one pair would exceed the capacity of its expert.
_MEETS = "lets its tokens meet, as experts with a capacity do"
_ROUTING = 3  # A stage's first tensors are the tokens, and each pair's expert and weight.


class TiledExperts(Tileable):
    """This mixin tiles calls like `experts(tokens, chosen experts, their weights)`."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self._tiles or not _is_routed(given := (*args, *kwargs.values())) or is_too_short(given[0]):
            return super().forward(*args, **kwargs)
        tokens, chosen, weights = given
        module = _compat.unguarded(self)
        names = _tensor_names(module)
        stacks = [tensor_at(experts_inside(self), name) for name in names]
        if (
            any([is_distributed(type(each)) for each in (tokens, *stacks)])
            or (factors := factors_of(self)) is None
        ):
            return super().forward(*args, **kwargs)
        found = _look_up(
            module,
            tuple(kwargs),
            tuple([name for name, _, _ in factors]),
            operator.index(tokens.shape[1]),
            operator.index(chosen.shape[1]),
            (tokens.dtype, chosen.dtype, weights.dtype),
            tokens.device,
            autocast_of(tokens.device),
            tuple([(each.dtype, each.requires_grad) for each in stacks]),
        )
        if found is None:
            return super().forward(*args, **kwargs)
        key, result, reached = found
        stacks = [each if flag else each.detach() for each, flag in zip(stacks, reached, strict=True)]
        thin = [each for _, left, right in factors for each in (left, right)]
        return run_as_one_operator(
            self, key, result, tokens, [chosen.reshape(-1, 1), weights.reshape(-1, 1), *stacks, *thin]
        )


def may_be_experts(module: nn.Module) -> bool:
    """Tell whether a module has a stack or a list of weights, and takes three arguments."""
    experts = experts_inside(module)
    has_stacks = any(each.ndim == 3 for each in experts.parameters(recurse=False))
    has_lists = isinstance(experts, nn.ModuleList) or any(
        isinstance(each, nn.ModuleList) for each in experts.children()
    )
    if "forward" in vars(module) or not (has_stacks or has_lists):
        return False
    parameters = inspect.signature(experts.forward).parameters.values()
    return [each.kind for each in parameters] == [inspect.Parameter.POSITIONAL_OR_KEYWORD] * _ROUTING


def _is_routed(args: tuple[Any, ...]) -> bool:
    if len(args) != _ROUTING or not all([isinstance(each, Tensor) and each.ndim == 2 for each in args]):
        return False
    tokens, chosen, weights = args
    has_kinds = (
        tokens.is_floating_point()
        and weights.is_floating_point()
        and chosen.dtype in (torch.int32, torch.int64)
    )
    return bool(has_kinds and chosen.shape == weights.shape and tokens.shape[0] == chosen.shape[0] > 0)


class _Call(NamedTuple):
    keywords: tuple[str, ...]  # The last arguments are passed by these names.
    adapted: tuple[str, ...]  # These weights have factors of LoRA.
    width: int
    top_k: int
    dtypes: tuple[torch.dtype, ...]
    device: torch.device
    autocast: torch.dtype | None
    kinds: tuple[tuple[torch.dtype, bool], ...]  # Each weight has its dtype, and whether it is trained.


class _Finding(NamedTuple):
    result: ResultKind
    reached: tuple[bool, ...]
    experts: int  # This is 0 if a replica cannot hold only some of them.
    expansion: Expansion


@dataclasses.dataclass
class _Stage(PiecewiseStage):
    replica: nn.Module  # The replica lacks its tensors.
    names: tuple[str, ...]
    call: _Call
    experts: int
    tiles: int
    results_overlap = True

    def __post_init__(self) -> None:
        self.autocast = self.call.autocast

    def pieces(self, tensors: Sequence[Tensor], needs: Sequence[bool]) -> Iterator[Piece]:
        tokens, chosen, _, *stacks = tensors
        top_k = len(chosen) // len(tokens)
        size = max(_FEWEST_PAIRS, -(-len(chosen) // (self.tiles * max(1, top_k // _PAIRS_FOR_A_TOKEN))))
        experts, order = chosen[:, 0].sort(stable=True)
        starts = range(0, len(chosen), size)
        # Knowing a tile's experts takes the host one read, which a GPU is spared while they are frozen.
        trains = any(needs[_ROUTING : _ROUTING + len(self.names)])
        spans = self._spans(experts, starts) if trains or chosen.is_cpu else None
        for number, start in enumerate(rounds_of(starts, tokens.device)):
            pairs = order[start : start + size]
            rows = pairs // top_k
            span = spans and spans[number]
            reads: list[Index] = [(span,) if span and self._is_a_stack(each) else WHOLE for each in stacks]
            yield Piece(functools.partial(self.run, span or None), [rows, pairs, pairs, *reads], rows)

    def total_for(self, position: int, tensor: Tensor) -> Total:
        if _ROUTING <= position < _ROUTING + len(self.names) and self._is_a_stack(tensor):
            return _TotalByExpert(tensor)
        return Total(tensor, tensor.shape, overlaps=position != _ROUTING - 1)

    def run(
        self, span: slice | None, tokens: Tensor, chosen: Tensor, weights: Tensor, *stacks: Tensor
    ) -> Tensor:
        """Call a replica that holds the experts of `span`, or else all."""
        bound: dict[str, Any] = dict(zip(self.names, stacks, strict=False))
        thin = iter(stacks[len(self.names) :])
        for name in self.call.adapted:
            bound[name] = LowRankSum(bound[name], next(thin), next(thin))
        replica = replica_of(self.replica, bound)
        if span is not None:
            vars(replica)["num_experts"] = span.stop - span.start
            chosen = chosen - span.start
        given = tokens, chosen, weights
        positional = _ROUTING - len(self.call.keywords)
        result: Tensor = replica.forward(
            *given[:positional], **dict(zip(self.call.keywords, given[positional:], strict=True))
        )
        return result

    def _is_a_stack(self, tensor: Tensor) -> bool:
        return tensor.ndim > 1 and len(tensor) == self.experts

    def _spans(self, experts: Tensor, starts: range) -> list[slice] | None:
        """Return the experts that each tile meets."""
        if not self.experts:
            return None
        if prediction_for(experts.device) is not None or experts.is_meta:
            return [slice(0, min(self.experts, self.experts // len(starts) + 2))] * len(starts)
        lasts = torch.cat([experts[starts.step - 1 : -1 : starts.step], experts[-1:]])
        first, last = torch.stack([experts[:: starts.step], lasts]).tolist()
        # Some routers have further numbers, for experts that do nothing.
        if first[0] < 0 or last[-1] >= self.experts:
            return None
        return [slice(start, end + 1) for start, end in zip(first, last, strict=True)]


class _TotalByExpert(Total):
    """Tiles come in the order of their experts. So only the last expert so far needs its sum in fp32."""

    def __init__(self, like: Tensor) -> None:
        super().__init__(like, like.shape, overlaps=False)
        self._last: tuple[int, Tensor] | None = None

    def add(self, index: Index, values: Tensor) -> None:
        precise = torch.promote_types(values.dtype, torch.float32)
        if isinstance(index, Tensor) or not index:
            self._sum = self._sum.to(precise).add_(values)
            return
        span = index[0]
        first = values[0].to(precise, copy=True)
        if self._last is not None and self._last[0] == span.start:
            first += self._last[1]
        self._sum[span] = values
        self._sum[span.start] = first
        self._last = span.stop - 1, first if len(values) == 1 else values[-1].to(precise, copy=True)


@_compat.at_trace_time
def _tensor_names(unguarded: nn.Module | None) -> tuple[str, ...]:
    return tensor_names(experts_inside(_compat.module_behind(unguarded)))


@_compat.at_trace_time
def _look_up(unguarded: nn.Module | None, *fields: Any) -> tuple[str, ResultKind, tuple[bool, ...]] | None:
    module = _compat.module_behind(unguarded)
    experts = experts_inside(module)
    names = tensor_names(experts)
    call = _Call(*fields)
    checked = call._replace(device=device_to_probe(call.device), adapted=())
    inner = [
        each for each in module.modules() if each is not module and (is_a_wrapper(each) or each is experts)
    ]
    is_hooked = any(map(_compat.has_hooks, inner))
    situation = state_of(experts), tuple(tensor_at(experts, name).shape for name in names), checked, is_hooked
    finding = finding_for(
        module,
        situation,
        lambda: examining(functools.partial(_examine, experts, names, checked, is_hooked=is_hooked)),
    )
    if finding is None:
        return None

    def make(module: nn.Module, tiles: int) -> _Stage:
        return _Stage(
            replica_of(experts_inside(module), dict.fromkeys(names)), names, call, finding.experts, tiles
        )

    return key_for((names, call, finding), make, IN_PIECES), finding.result, finding.reached


def _examine(experts: nn.Module, names: tuple[str, ...], call: _Call, *, is_hooked: bool) -> _Finding:
    """Compare the experts with their tiled self. Random weights would take too much memory, so use theirs."""
    check_the_modules(experts)
    if is_hooked:
        raise Unfit("has hooks inside, which would see tiles")
    if any(
        "capacity" in name and value
        for name, value in vars(experts).items()
        if isinstance(value, int | float)
    ):
        raise Unfit("has a capacity")
    real = [tensor_at(experts, name).detach() for name in names]
    real = [torch.empty_like(each, device="meta") for each in real] if call.device.type == "meta" else real
    stacks = [each.requires_grad_(is_trained) for each, (_, is_trained) in zip(real, call.kinds, strict=True)]
    lists = [each for each in experts.modules() if isinstance(each, nn.ModuleList)]
    count = max([*map(len, lists), *(len(each) for each in stacks if each.ndim == 3)])
    stage = _Stage(replica_of(experts, dict.fromkeys(names)), names, call, count, 3)
    if call.device.type == "meta":
        return _predicted(stage, stacks)

    # Each expert gets pairs, and so many that each tile meets several.
    length = max(count, 3 * _FEWEST_PAIRS // call.top_k + 1)
    tokens = random_tensor((length, call.width), call.dtypes[0], call.device).requires_grad_()
    places = torch.arange(length, device=call.device)[:, None] + torch.arange(call.top_k, device=call.device)
    chosen = (places % count).to(call.dtypes[1])
    weights = random_tensor(chosen.shape, call.dtypes[2], call.device).sigmoid().requires_grad_()
    with Effects(), autocasting(call.device, call.autocast):
        expected = stage.run(None, tokens, chosen, weights, *stacks)
    if not isinstance(expected, Tensor) or expected.shape[:-1] != (length,):
        raise Unfit("does not return one row for each token")
    leaves = leaves_behind([expected])
    if leaves - {tokens, weights, *stacks} or not {tokens, weights} <= leaves:
        raise Unfit("trains a tensor that is not its own")
    if not expected.any():
        raise Unfit("returns only zeros, which would hide what it mixes")

    pairs = [tokens, chosen.view(-1, 1), weights.view(-1, 1), *stacks]
    if not agree(lambda: stage.forward(pairs), expected, call.autocast):
        stage.experts = 0  # The module may know their number by another name.
        if not agree(lambda: stage.forward(pairs), expected, call.autocast):
            raise Unfit(_MEETS)
    # transformers' own experts have no capacity, and the long trial may take more than a short step does.
    copies = (
        _REPEATS // 16 if namespace_of(experts).get("__name__", "").startswith("transformers.") else _REPEATS
    )
    with torch.no_grad(), Effects() as of_repeats, autocasting(call.device, call.autocast):
        repeats = stage.run(None, *(each[:1].repeat(copies, 1) for each in pairs[:_ROUTING]), *stacks)
    with torch.no_grad(), autocasting(call.device, call.autocast):
        alone = stage.run(None, *(each[:1] for each in pairs[:_ROUTING]), *stacks)
    if not all(
        agree(each, alone[0], call.autocast) for each in (repeats[0], repeats[copies // 2], repeats[-1])
    ):
        raise Unfit(_MEETS)
    unit = copies * call.width * call.dtypes[0].itemsize / call.top_k
    expansion = Expansion(sum(of_repeats.sizes) / unit, max(of_repeats.sizes) / unit)
    reached = tuple(each in leaves for each in stacks)
    return _Finding((expected.shape[1], expected.dtype, False), reached, stage.experts, expansion)


def _predicted(stage: _Stage, stacks: list[Tensor]) -> _Finding:
    """Take the experts for ordinary ones. A real device examines them again."""
    call = stage.call
    features = sum(sum(each.shape[1:]) for each in stacks if each.ndim == 3) / call.width
    expansion = Expansion(2 * call.top_k * features, call.top_k * features / 2)
    trained = tuple(is_trained for _, is_trained in call.kinds)
    return _Finding(
        (call.width, call.dtypes[0], False),
        trained,
        stage.experts * hasattr(stage.replica, "num_experts"),
        expansion,
    )
