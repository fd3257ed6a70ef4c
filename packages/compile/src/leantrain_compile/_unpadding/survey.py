"""Watch one padded call of a model, and find what is tokenwise in each of its blocks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import tree_leaves
from .._tokens.tolerances import distance, tolerances_for
from .blocks import Route, modules_outside
from .inventory import TESTED, Inventory
from .signature import Signature, Tokens, describe, describe_call, has_a_served_mask, leaves_of, map_leaves
from .trace import Mixing, mixing_in

_REPEATS = 1000  # So many copies of one token would exceed the capacity of its experts.
_CAPACITY = Mixing(
    "routes a token by what the others have chosen, as experts with a capacity do", joins_rows=True
)


class Survey:
    """Judges each module as its call ends, since a sharded one has its weights only then."""

    def __init__(self, blocks: list[nn.Module], shape: tuple[int, int]) -> None:
        self._blocks = blocks
        self._shape = shape
        self._calls: dict[nn.Module, Signature] = {}
        self._mixing: dict[nn.Module, Mixing | None] = {}
        self._tested: dict[Any, bool] = {}
        self._judged: set[nn.Module] = set()
        self._is_testing = False

    @contextmanager
    def watching(self, *, inside: bool) -> Iterator[None]:
        """Judge the blocks alone, or also the modules `inside` those that are not tokenwise as they are."""
        self._judged = {
            each
            for block in self._blocks
            if inside and not self._is_tokenwise(block)
            for each in block.modules()
        }
        self._calls.clear()
        with ExitStack() as hooks:
            for module in {each for block in self._blocks for each in block.modules()}:
                hooks.enter_context(module.register_forward_pre_hook(self._before, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self._after, with_kwargs=True, prepend=True))
            yield

    @property
    def has_begun(self) -> bool:
        return bool(self._calls)

    @property
    def has_only_whole_blocks(self) -> bool:
        return all(map(self._is_tokenwise, self._blocks))

    def route_of(self, block: nn.Module) -> Route:
        """Raises ValueError if a module lets the rows of a batch meet."""
        if self._is_tokenwise(block):
            return Route(self._calls[block], dict(self._parts_of_a_whole(block)), [])
        parts = dict(self._parts_in(block))
        return Route(None, parts, modules_outside(block, parts))

    def _is_tokenwise(self, module: nn.Module) -> bool:
        return module in self._mixing and self._mixing[module] is None

    def _parts_in(self, module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Signature]]:
        if (mixing := self._mixing.get(module)) and mixing.joins_rows:
            raise ValueError(f"its {type(module).__name__} {mixing.reason}, so padding counts")
        for name, child in module.named_children():
            if self._is_tokenwise(child):
                yield prefix + name, self._calls[child]
            else:
                yield from self._parts_in(child, f"{prefix}{name}.")

    def _parts_of_a_whole(self, module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Signature]]:
        """Yield the candidates for a batch whose mask we cannot serve. They are traced when one comes."""
        for name, child in module.named_children():
            if (call := self._calls.get(child)) is not None and _takes_tokens_alone(call):
                yield prefix + name, call
            else:
                yield from self._parts_of_a_whole(child, f"{prefix}{name}.")

    def _before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._is_testing:
            call = describe_call(args, kwargs, self._shape)
            # A module that is called in two ways is left alone.
            self._calls[module] = call if self._calls.get(module, call) == call else None

    def _after(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], results: object
    ) -> None:
        if self._is_testing:
            return
        self._mixing.pop(module, None)
        call = self._calls[module]
        if module in self._blocks:
            if has_a_served_mask(call):
                self._mixing[module] = _mixing_in_either_mode(module, call)
        elif module in self._judged and call is not None and _takes_tokens_alone(call):
            self._mixing[module] = self._judge(module, call, args, results)

    def _judge(
        self, module: nn.Module, call: Signature, args: tuple[Any, ...], results: object
    ) -> Mixing | None:
        """Numbers decide only where no trace can: for experts, and for a layer with its own kernel."""
        mixing = _mixing_in_either_mode(module, call)
        described = describe(results, self._shape)
        is_a_layer = next(module.children(), None) is None
        if mixing is None or not (mixing.routes or (mixing.is_opaque and is_a_layer)):
            return mixing
        if not all(each is None or isinstance(each, Tokens) for each in leaves_of(described)):
            return mixing
        kind = Inventory(module).structure, call, described
        if kind not in self._tested:
            self._is_testing = True
            try:
                self._tested[kind] = self._passes_on_numbers(module, args, results)
            finally:
                self._is_testing = False
        if not self._tested[kind]:
            return _CAPACITY if mixing.routes else mixing
        vars(module)[TESTED] = described
        return None

    def _passes_on_numbers(self, module: nn.Module, args: tuple[Any, ...], results: object) -> bool:
        """Call a module on the same tokens in one row and backwards, and then on one of them many times."""
        slots = self._shape[0] * self._shape[1]
        order = torch.cat([torch.arange(slots).flip(0), torch.zeros(_REPEATS, dtype=torch.int64)])

        def reorder(description: Signature, item: Any) -> Any:
            if not isinstance(description, Tokens):
                return item
            return item[order] if description.is_flat else item.flatten(0, 1)[order][None]

        expected = map_leaves(reorder, describe(results, self._shape), results)
        try:
            actual = module.forward(*map_leaves(reorder, describe(args, self._shape), args))
        except torch.OutOfMemoryError:
            raise
        except Exception:
            return False
        for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
            if isinstance(wanted, Tensor):
                if got.shape != wanted.shape:
                    return False
                got = got.reshape(len(order), -1)
                wanted = wanted.reshape(len(order), -1)
                tolerance = tolerances_for(wanted)[0]
                # The repeats are compared within one call, where rounding cannot tip a router's choice.
                repeats = got[slots - 1].expand(_REPEATS, -1)
                if (
                    not max(distance(got[:slots], wanted[:slots]), distance(got[slots:], repeats))
                    <= tolerance
                ):
                    return False
        return True


def _takes_tokens_alone(call: Any) -> bool:
    args, kwargs = call
    is_flat = {each.is_flat if isinstance(each, Tokens) else None for each in args}
    return not kwargs and is_flat in ({True}, {False})


def _mixing_in_either_mode(module: nn.Module, call: Signature) -> Mixing | None:
    inventory = Inventory(module)
    modes = [each.training for each in inventory.modules]
    try:
        for each in inventory.modules:
            each.training = True
        in_training = mixing_in(inventory, call)
    finally:
        for each, mode in zip(inventory.modules, modes, strict=True):
            each.training = mode
    return in_training or mixing_in(inventory, call)
