"""Keep what all tiled modules have in common: their switch, their findings, and their way into a graph."""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, UntypedStorage, nn

from .. import _compat
from .._common.joining import Mixin
from .._common.prediction import autocast_kind, prediction_for
from .ops import AnyStage, ResultKind, Tiled, ticket_for

TILES = 16  # Plans and limits take so many. More would save little, and cost the host time.
IN_PIECES = "pieces:"  # The keys of stages that cannot share a backward with others begin so.
_FEWEST_TOKENS_WITHOUT_GRADIENTS = 256
_MOST_FINDINGS = 1024


class Expansion(NamedTuple):
    """Says what a module would need without tiles, as multiples of its input's bytes."""

    saved: float
    largest: float
    for_each_key: float = 0  # Attention needs so much more for each token of a row.


class Fit(Protocol):
    """This is what a probe has found of a module that may be tiled."""

    @property
    def expansion(self) -> Expansion: ...


_Fit = TypeVar("_Fit", bound=Fit)
_StageMaker = Callable[[Any, int], AnyStage]  # It takes a module and its number of tiles.
_findings: dict[Hashable, Any] = {}
_makers: dict[str, _StageMaker] = {}  # Graphs refer to findings by these keys.
_latest: "WeakKeyDictionary[nn.Module, Fit | str]" = WeakKeyDictionary()
# Blocks share a graph, so the module that is running goes in as a tensor: its *handle*.
_modules: "WeakKeyDictionary[UntypedStorage, ref[nn.Module]]" = WeakKeyDictionary()


class Tileable(Mixin):
    """Each subclass runs one kind of module in tiles, while its block's policy asks for that."""

    _tiles = 0
    _handle: Tensor

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_handle" in state:
            self._prepare_for_tiles()

    def _prepare_for_tiles(self) -> None:
        with _compat.without_modes():
            handle = vars(self)["_handle"] = torch.empty(1, dtype=torch.uint8, device="cpu")
        _modules[handle.untyped_storage()] = ref(self)


def is_too_short(inputs: Tensor) -> bool:
    """Tell whether a call is like one of generation, which tiles would only slow down."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    return inputs.numel() < _FEWEST_TOKENS_WITHOUT_GRADIENTS * inputs.shape[-1]


def autocast_of(device: torch.device) -> torch.dtype | None:
    kind = autocast_kind(device)
    return torch.get_autocast_dtype(kind) if kind and torch.is_autocast_enabled(kind) else None


@_compat.at_trace_time
def is_distributed(kind: type) -> bool:
    return hasattr(kind, "placements")


def device_to_probe(device: torch.device) -> torch.device:
    """A prediction has no numbers to check, so what it finds must not serve a real step."""
    return device if prediction_for(device) is None else torch.device("meta")


def finding_for(
    module: nn.Module, situation: Hashable, examine: Callable[[], _Fit | str], *, keeps_a_fit: bool = False
) -> _Fit | None:
    """Examine a module once for each situation. Return None if it must not be tiled.

    A module that makes several calls `keeps_a_fit` as its latest finding, if any of them was one.
    """
    if situation not in _findings:
        if len(_findings) >= _MOST_FINDINGS:
            _findings.clear()
        _findings[situation] = examine()
    finding: _Fit | str = _findings[situation]
    if not (keeps_a_fit and isinstance(finding, str) and module in _latest):
        _latest[module] = finding
    return None if isinstance(finding, str) else finding


def key_for(description: object, maker: _StageMaker, prefix: str = "") -> str:
    key = prefix + hashlib.sha256(repr(description).encode()).hexdigest()[:16]
    _makers[key] = maker
    return key


def stage_for(module: Tileable, key: str) -> AnyStage:
    return _makers[key](module, module._tiles)


def findings_in(block: nn.Module) -> dict[str, Fit | str]:
    """Return, by path, what the latest call of each candidate found."""
    return {path: _latest[module] for path, module in block.named_modules() if module in _latest}


def expansion_of(block: nn.Module, length: int) -> float:
    """Estimate how many times the bytes of their inputs a block's tiled modules need without tiles."""
    found = [each.expansion for each in findings_in(block).values() if not isinstance(each, str)]
    saved = sum(each.saved + each.for_each_key * length for each in found)
    return saved + 2 * max((each.largest for each in found), default=0)


def run_as_one_operator(
    module: Tileable,
    key: str,
    result: ResultKind,
    inputs: Tensor,
    tensors: Sequence[Tensor],
    stage: AnyStage | None = None,
) -> Tensor:
    """Outside a graph, `stage` may take the place of the one that the key stands for."""
    needs = tuple([each.requires_grad for each in (inputs, *tensors)])
    if torch.compiler.is_compiling():
        ticket = TICKET(module._handle, key, module._tiles)
    else:
        with _compat.without_modes():
            ticket = ticket_for([stage or stage_for(module, key)], inputs)
    values: Tensor = Tiled.apply(ticket, result, needs, inputs, None, *tensors)
    return values


def _ticket(handle: Tensor, key: str, tiles: int) -> Tensor:
    return ticket_for([_makers[key](_modules[handle.untyped_storage()](), tiles)], handle)


TICKET = _compat.define_op(
    "ticket(Tensor handle, str key, int tiles) -> Tensor",
    _ticket,
    lambda handle, *_: torch.empty_like(handle),
)
