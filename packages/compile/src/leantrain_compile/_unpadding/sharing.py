"""Decide whether the rows of a batch may share their prefixes, and check before the first block that they do.

A shared token's gradient flows back through one of its copies. So the copies have to be the same function of
the weights: equal in all that the call says of them, and untouched by random numbers or by unknown code.
"""

import dataclasses
import warnings
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._common.device import module_of
from .._common.mask_functions import pattern_of, spans_that_look_ahead
from .._compat import assert_on_the_device, unwrapped
from .._hooks import foreign_hook
from .._tokens.identities import identities_of, with_columns, with_spans
from .._tokens.layout import Layout
from .._tokens.tolerances import tolerances_for
from .._tokens.tree import Tree
from .inventory import TESTED, Inventories, code_of

_IS_RANDOM = "the model draws random numbers, as for dropout or NEFTune"
_MAY_BE_RANDOM = "the model draws random numbers, as for dropout, or has changed so that it might"
_LOOKS_AHEAD = "its tokens see later ones"
_DIFFERS = "equal tokens reach the first block with different values"
# transformers and PEFT put such a hook on frozen embeddings, for the sake of checkpointing.
_HARMLESS_HOOKS = ("make_inputs_require_grad", "make_inputs_require_grads")


@dataclasses.dataclass(eq=False)
class Sharing:
    """Holds what is known of whether one model's rows may share tokens."""

    is_wanted: bool = True
    is_causal: bool = True
    # Under these facts about its untraced modules, the model has been seen to draw no random numbers.
    quiet_facts: set[Hashable] = dataclasses.field(default_factory=set)
    # For each kind of call on an accelerator, this tells whether shared tokens had equal values.
    were_equal: dict[Hashable, bool] = dataclasses.field(default_factory=dict)

    def prefixes_of(
        self,
        backbone: Any,
        given: dict[str, Any],
        layout: Layout,
        blocks: list[Any],
        inventories: Inventories,
    ) -> "Prefixes | str | None":
        """Return what a batch shares, or why it may not. With None it has nothing to share."""
        config = backbone.config
        identities = identities_of(given, layout.shape, config)
        if isinstance(identities, str):
            return identities
        # Only in whole blocks is it proved that a token's column counts for nothing.
        if "position_ids" not in given or layout.has_holes or not all(each._route.whole for each in blocks):
            identities = with_columns(identities)
        if (tree := Tree.of(layout, identities)) is None:
            return None
        if given.get("is_causal") is False:
            return _LOOKS_AHEAD
        if torch.is_grad_enabled() and keeps_outputs(backbone, given):
            return "it returns all hidden states, whose gradients would not be each row's own"
        if any(block._route.is_random_in(block, inventories) for block in blocks):
            return _IS_RANDOM
        untraced = list(untraced_modules(backbone, blocks, inventories))
        hook = foreign_hook((vars(module) for _, module in untraced[1:]), harmless=_HARMLESS_HOOKS)
        if hook and torch.is_grad_enabled():
            return f"the hook {hook} may add noise, or need each row's own gradient"
        facts = facts_of(untraced, config.get_text_config())
        tensors = [each for each in given.values() if isinstance(each, Tensor) and each.ndim > 1]
        kind = _Kind(facts, tuple(given), any(map(torch.is_floating_point, tensors)), hook is not None)
        prefixes = Prefixes(self, tree, identities, kind)
        if not facts <= self.quiet_facts:
            prefixes.give_up(_MAY_BE_RANDOM)
        return prefixes


class _Kind(NamedTuple):
    """Describes a call. Those of one kind are expected to treat their rows alike."""

    facts: frozenset[Hashable]
    arguments: tuple[str, ...]
    has_media: bool  # It has images, or any other floating-point input.
    has_a_hook: bool


class Prefixes:
    """Follows what one batch shares. Until the first block runs, that may still become less or nothing."""

    def __init__(self, sharing: Sharing, tree: Tree, identities: Tensor, kind: _Kind) -> None:
        self.tree: Tree | None = tree
        self.reason: str | None = None  # This says why nothing is shared after all.
        self.is_settled = False
        self._sharing = sharing
        self._identities = identities
        self._kind = kind
        self._device = tree.device
        self._known_masks: set[int] = set()
        self._random_state = random_state(tree.device)

    def give_up(self, reason: str) -> None:
        self.tree = None
        self.reason = reason

    def of_some_rows(self, rows: range, unshared: Layout) -> "Prefixes | None":
        identities = self._identities[rows.start : rows.stop]
        tree = self.tree and Tree.of(unshared, identities)
        return None if tree is None else Prefixes(self._sharing, tree, identities, self._kind)

    def note_a_mask(self, mask: object, function: object) -> None:
        self._known_masks.add(id(mask))
        pattern = pattern_of(function)
        if self.tree is None or self.is_settled or (pattern and pattern.is_causal):
            return
        if (all_spans := spans_that_look_ahead(function)) is None:
            self.give_up(_LOOKS_AHEAD)
            return
        self._identities = with_columns(self._identities)
        for spans in all_spans:
            self._identities = with_spans(self._identities, spans.cpu())
        self.tree = Tree.of(self.tree.unshared, self._identities)

    def settle(self, inputs: list[Tensor]) -> None:
        """Check the tensors that the first block gets."""
        self.is_settled = True
        if self.tree is None:
            return
        rows, length = self.tree.shape
        masks = {id(each) for each in inputs if each.shape[-2:] == (length, length) and each.ndim == 4}
        # The probe has shown that the model is causal only on text without token types.
        is_plain_text = not (
            self._kind.has_media or any("token_type" in name for name in self._kind.arguments)
        )
        if random_state(self._device) != self._random_state:
            self.give_up(_IS_RANDOM)
        elif not (is_plain_text or masks <= self._known_masks):
            self.give_up("the model makes a mask of its own, which may let its tokens see later ones")
        elif tokens := [
            e for e in inputs if e.shape[:2] in ((rows, length), (1, length)) and id(e) not in masks
        ]:
            self._compare_the_copies(tokens, self.tree)

    def _compare_the_copies(self, inputs: list[Tensor], tree: Tree) -> None:
        """On an accelerator the host waits for this only once for each kind of call."""
        are_equal = torch.stack([_agrees_on_copies(each, tree).to(self._device) for each in inputs]).all()
        # A vision tower may round each row differently, and a model with images reads the device anyway.
        is_steady = not (are_equal.is_cpu or self._kind.has_media or self._kind.has_a_hook)
        key = self._kind, tree.crosses_columns
        is_equal = self._sharing.were_equal.get(key) if is_steady else None
        if is_equal:
            assert_on_the_device(
                are_equal, f"unpad_model has shared prefixes, but {_DIFFERS}. Pass share_prefixes=False."
            )
        elif is_equal is None:
            is_equal = bool(are_equal)
            if is_steady:
                self._sharing.were_equal[key] = is_equal
        if not is_equal:
            self.give_up(_DIFFERS)

    def end(self) -> None:
        if random_state(self._device) == self._random_state:
            self._sharing.quiet_facts |= self._kind.facts
        elif self.tree is not None:
            self._sharing.quiet_facts.clear()
            warnings.warn(
                "Random numbers were drawn while this batch ran, so rows with a common prefix may have "
                "shared their noise. unpad_model shares no more until a batch has run without any.",
                stacklevel=2,
            )


def keeps_outputs(backbone: Any, given: dict[str, Any]) -> bool:
    default = getattr(backbone.config.get_text_config(), "output_hidden_states", False)
    return bool(given.get("output_hidden_states", default))


def untraced_modules(
    backbone: nn.Module, blocks: list[Any], inventories: Inventories
) -> Iterator[tuple[str, nn.Module]]:
    """Yield, each with its own name, the modules of which no trace tells whether they draw random numbers."""
    traced = {each for block in blocks for each, _ in block._route.traced_in(block)}
    waiting = [("", backbone)]
    while waiting:
        name, module = waiting.pop()
        if module in traced:
            tested = [each for each in inventories[module].modules if TESTED in vars(each)]
            yield from (
                (path.rpartition(".")[2], each) for part in tested for path, each in part.named_modules()
            )
        else:
            yield name, module
            waiting += module.named_children()


def facts_of(modules: list[tuple[str, nn.Module]], config: object) -> frozenset[Hashable]:
    """Return what decides whether these modules draw random numbers: classes, modes, and rates above 0."""
    facts: set[Hashable] = {(modules[0][1].training, rate) for rate in _rates_of(config)}
    for name, module in modules:
        if unwrapped(module) is module:
            fact = name, code_of(module)[0].__name__, module.training
            facts.update((*fact, rate) for rate in ("", *_rates_of(module)))
    return frozenset(facts)


def random_state(device: torch.device) -> list[bytes]:
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(module_of(device.type).get_rng_state(device))
    return [bytes(state.tolist()) for state in states]


def _rates_of(owner: object) -> list[str]:
    return [name for name, value in vars(owner).items() if type(value) is float and value]


def _agrees_on_copies(tensor: Tensor, tree: Tree) -> Tensor:
    places = tree.sent(tree.copies % (len(tensor) * tensor.shape[1])).to(tensor.device)
    copies, originals = tensor.detach().reshape(len(tensor) * tensor.shape[1], -1)[places]
    if not tensor.is_floating_point():
        return torch.all(copies == originals)
    # The same image may be rounded differently in another row.
    errors, sizes = (
        torch.linalg.vector_norm(each, dim=1, dtype=torch.promote_types(each.dtype, torch.float32))
        for each in (copies.sub_(originals), originals)
    )
    return torch.all(errors <= tolerances_for(tensor)[1] * sizes)
