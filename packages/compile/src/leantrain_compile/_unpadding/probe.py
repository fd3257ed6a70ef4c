"""Run a model on a few short examples: to survey its blocks, and to learn which tokens it may skip."""

import contextlib
import inspect
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._common.patching import replaced
from .._common.snapshot import Snapshot
from .._compat import forcing_eager, tree_leaves
from .._tokens.layout import Layout
from .._tokens.tolerances import distance, tolerances_for
from .batch import Batch
from .entry import Unpad
from .inventory import TESTED, Inventories
from .masks import deferring
from .report import PaddingReport
from .sharing import facts_of, random_state, untraced_modules
from .survey import Survey

# No model has 13 heads or 39 features, so a tensor's shape tells where its tokens are.
_RIGHT = ("1111111111111", "1110000000000", "1111111000000")
_LEFT = tuple(row[::-1] for row in _RIGHT)
_HOLES = ("1111111111111", "1100011000000", "1110000111000")
_SHAPE = len(_RIGHT), len(_RIGHT[0])
_FORK = 2  # The rows have other tokens from here on, when causality is tested.


class _Outputs(NamedTuple):
    hidden: Tensor
    for_rows: list[Tensor]  # These are the model's outputs that have one entry for each row, such as scores.
    has_tokens: bool  # It has other outputs too.


class Probe:
    """Runs the model as it is when it is made, and compares with that later."""

    def __init__(self, model: nn.Module, backbone: Any, blocks: list[nn.Module]) -> None:
        self._model = model
        self._backbone = backbone
        self._device = backbone.get_input_embeddings().weight.device
        self._config = backbone.config.get_text_config()
        configs = {id(each.config): each.config for each in model.modules() if hasattr(each, "config")}
        self._flash_configs = [
            each for each in configs.values() if "flash" in str(getattr(each, "_attn_implementation", ""))
        ]
        # Rare tokens have extreme embeddings in some models, and special ones come first or last.
        eighth = max(1, self._config.vocab_size // 8)
        source = torch.Generator().manual_seed(0)
        self._ids = torch.randint(eighth, 3 * eighth, _SHAPE, generator=source, device="cpu")
        self._pad = getattr(self._config, "pad_token_id", None)
        self._expected = {rows: self._outputs(self._padded(rows), rows) for rows in (_RIGHT, _LEFT, _HOLES)}
        forked = self._padded(_RIGHT) + (torch.arange(_SHAPE[1], device="cpu") >= _FORK)
        self._forked = self._outputs(forked, _RIGHT).hidden

        self.survey = Survey(blocks, _SHAPE)
        real = _mask_of(_RIGHT)
        layout = Layout.of_mask(real, self._device)
        deferring.batch = Batch(layout, real, Inventories(), has_whole_blocks=True, is_probe=True)
        try:
            with self.survey.watching(inside=False), self._noting_later_modules(blocks):
                self._outputs(self._ids, _RIGHT)
            if not self.survey.has_only_whole_blocks:
                with self.survey.watching(inside=True):
                    self._outputs(self._ids, _RIGHT)
        finally:
            deferring.batch = None

    def _noting_later_modules(self, blocks: list[nn.Module]) -> ExitStack:
        inside = {each for block in blocks for each in block.modules()}
        hooks = ExitStack()
        self.later_modules: list[nn.Module] = []

        def note(module: nn.Module, _: Any) -> None:
            if self.survey.has_begun:
                self.later_modules.append(module)

        for module in set(self._backbone.modules()) - inside:
            hooks.enter_context(module.register_forward_pre_hook(note))
        return hooks

    def find_the_limits(self, hook: Unpad) -> None:
        """Tell the model's new hook what may be skipped. Raise ValueError if no padding may."""
        limits = hook.limits
        hook.is_probing = True
        try:
            if not self._is_exact(_RIGHT, _mask_of(_RIGHT))[0]:
                raise ValueError("its padding reaches real tokens, even on the right")
            if hook.report.computed == hook.report.received:
                raise ValueError("its attention_mask does not reach it as one number for each token")
            real = _mask_of(_LEFT)
            leads = ~real & real.roll(-1, 1)
            limits.may_start_late, has_exact_leads = self._is_exact(_LEFT, real, leads)
            # Eager attention lets a lead see its whole row, skipped padding included.
            one, other = (self._outputs(ids, _LEFT).hidden[leads] for ids in (self._ids, self._ids + real))
            has_exact_leads &= self._are_the_same(other, one)
            # Flash attention gives padding zeros, where the eager one that stands in for it mixes all values.
            limits.has_exact_leads = has_exact_leads or bool(self._flash_configs)
            limits.may_have_holes = self._is_exact(_HOLES, _mask_of(_HOLES))[0]
            limits.pools = not self._expected[_RIGHT].has_tokens
            is_causal = self._are_the_same(self._forked[:, :_FORK], self._expected[_RIGHT].hidden[:, :_FORK])
            # An encoder takes its scores from the first place of a row.
            limits.may_start_late &= is_causal or not self._expected[_RIGHT].for_rows
            hook.sharing.is_causal = is_causal
            for trains in (False, True) * is_causal:
                self._listen_for_random_numbers(hook, trains=trains)
        finally:
            hook.is_probing = False
            hook.report = PaddingReport()

    def _is_exact(self, rows: tuple[str, ...], *places: Tensor) -> list[bool]:
        """For each set of places, tell whether the outputs there are those of the padded batch.

        Skipped padding borrows the values of the first token, or of its row's lead. So changing those shows
        even a weak leak.
        """
        real = _mask_of(rows)
        expected = self._expected[rows]
        actual = self._outputs(self._padded(rows), rows)
        other_ids = self._ids + ~real
        other_ids[0, 0] += 1
        one, other = (self._outputs(ids, rows).hidden[1:][real[1:]] for ids in (self._ids, other_ids))
        near = tolerances_for(expected.hidden)[0]
        # Holes are rare, so for them a false alarm costs little.
        leaks = not self._are_the_same(other, one, is_strict=rows is _HOLES)
        pairs = zip(actual.for_rows, expected.for_rows, strict=True)
        scores_agree = all(distance(*pair) <= near for pair in pairs)
        return [
            not leaks and scores_agree and distance(actual.hidden[each], expected.hidden[each]) <= near
            for each in places
        ]

    def _are_the_same(self, actual: Tensor, expected: Tensor, *, is_strict: bool = False) -> bool:
        """Compare the same tokens beside other ones. Only experts then round them differently."""
        has_experts = not is_strict and any(TESTED in vars(module) for module in self._backbone.modules())
        return distance(actual, expected) <= tolerances_for(expected if has_experts else expected.float())[1]

    def _listen_for_random_numbers(self, hook: Unpad, *, trains: bool) -> None:
        """Learn this before the first batch, so that it too may share its prefixes."""
        snapshot = Snapshot(self._backbone, checks_weights=False)
        before = random_state(self._device)
        try:
            # A model that cannot train on these inputs shows it on its first batch instead.
            with contextlib.suppress(ValueError, TypeError), self._probing(trains=trains):
                modules = list(untraced_modules(self._backbone, hook.blocks, hook.inventories))
                facts = facts_of(modules, self._config)
                self._call(self._ids, _RIGHT, with_types=trains)
                if random_state(self._device) == before:
                    hook.sharing.quiet_facts |= facts
        finally:
            snapshot.restore()

    def _padded(self, rows: tuple[str, ...]) -> Tensor:
        pad = self._pad if isinstance(self._pad, int) and 0 <= self._pad < self._config.vocab_size - 1 else 0
        return self._ids.where(_mask_of(rows), pad)

    def _outputs(self, ids: Tensor, rows: tuple[str, ...]) -> _Outputs:
        found: list[Tensor] = []
        hook = self._backbone.register_forward_hook(lambda _, __, output: found.append(output[0]))
        with hook, self._probing(trains=False):
            output = self._call(ids, rows)
        tensors = [each for each in tree_leaves(output) if isinstance(each, Tensor) and each.ndim]
        for_rows = [each.cpu() for each in tensors if len(each) == _SHAPE[0] and _SHAPE[1] not in each.shape]
        return _Outputs(found[0].cpu(), for_rows, len(for_rows) < len(tensors) or not tensors)

    def _call(self, ids: Tensor, rows: tuple[str, ...], *, with_types: bool = False) -> object:
        """Call the whole model, since a sharded one gathers its weights there."""
        inputs = {"input_ids": ids, "attention_mask": _mask_of(rows).long()}
        if with_types and "token_type_ids" in inspect.signature(type(self._backbone).forward).parameters:
            inputs["token_type_ids"] = torch.zeros_like(ids)  # Some models with images do not train without.
        return self._model(**{name: each.to(self._device) for name, each in inputs.items()}, use_cache=False)

    @contextmanager
    def _probing(self, *, trains: bool) -> Iterator[None]:
        modes = {module: module.training for module in self._model.modules()}
        try:
            with torch.no_grad(), forcing_eager(), warnings.catch_warnings(), ExitStack() as settings:
                warnings.simplefilter("ignore")
                # Flash attention needs a GPU and 16 bits, which a trainer may provide only later.
                for config in self._flash_configs:
                    settings.enter_context(replaced(config, "_attn_implementation_internal", "eager"))
                if self._pad is None and hasattr(self._config, "pad_token_id"):  # A reward model needs one.
                    settings.enter_context(replaced(self._config, "pad_token_id", 0))
                for module in modes:
                    # Else bitsandbytes repacks its weights on some CPUs, into a form that has no backward.
                    module.training = trains or hasattr(module, "quant_state")
                yield
        finally:
            for module, mode in modes.items():
                module.training = mode
                if hasattr(module, "reshard"):  # FSDP2's root stays gathered for a backward
                    module.reshard()  # type: ignore[operator]


def _mask_of(rows: tuple[str, ...]) -> Tensor:
    return torch.tensor([[mark == "1" for mark in row] for row in rows], device="cpu")
