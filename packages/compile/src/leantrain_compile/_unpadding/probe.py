"""Run a model on a few short examples: to survey its blocks, and to learn which padding it ignores."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import forcing_eager
from .batch import Batch
from .entry import Unpad
from .inventory import Inventories
from .layout import Layout
from .masks import deferring
from .survey import Survey, distance, tolerances_for

# No model has 13 heads or 39 features, so a tensor's shape tells where its tokens are.
_RIGHT = ("1111111111111", "1110000000000", "1111111000000")
_LEFT = tuple(row[::-1] for row in _RIGHT)
_HOLES = ("1111111111111", "1100011000000", "1110000111000")


class Probe:
    """Runs the model as it is when it is made, and compares with that later."""

    def __init__(self, model: nn.Module, backbone: Any, blocks: list[nn.Module]) -> None:
        self._model = model
        self._backbone = backbone
        self._device = backbone.get_input_embeddings().weight.device
        shape = len(_RIGHT), len(_RIGHT[0])
        # Rare tokens have extreme embeddings in some models, and special ones come first or last.
        eighth = max(1, backbone.config.get_text_config().vocab_size // 8)
        source = torch.Generator().manual_seed(0)
        self._ids = torch.randint(eighth, 3 * eighth, shape, generator=source, device="cpu").to(self._device)
        self._expected = {rows: self._hidden(self._ids, rows) for rows in (_RIGHT, _LEFT, _HOLES)}

        self.survey = Survey(blocks, shape)
        real = _mask_of(_RIGHT)
        deferring.batch = Batch(
            Layout.of_mask(real, self._device, with_leads=False), real, Inventories(), is_probe=True
        )
        try:
            with self.survey.watching(inside=False), self._noting_later_modules(blocks):
                self._hidden(self._ids, _RIGHT)
            if not self.survey.has_only_whole_blocks:
                with self.survey.watching(inside=True):
                    self._hidden(self._ids, _RIGHT)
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
        """Tell the model's new hook what padding may be skipped. Raise ValueError if none may."""
        hook.is_probing = True
        try:
            if not self._is_exact(_RIGHT, _mask_of(_RIGHT))[0]:
                raise ValueError("its padding reaches real tokens, even on the right")
            if not hook.has_skipped:
                raise ValueError("its attention_mask does not reach it as one number for each token")
            real = _mask_of(_LEFT)
            hook.may_start_late, hook.has_exact_leads = self._is_exact(_LEFT, real, ~real & real.roll(-1, 1))
            hook.may_have_holes = self._is_exact(_HOLES, _mask_of(_HOLES))[0]
        finally:
            hook.is_probing = False

    def _is_exact(self, rows: tuple[str, ...], *places: Tensor) -> list[bool]:
        """For each set of places, tell whether the outputs there are those of the padded batch.

        Skipped padding borrows the values of the first token. So changing that token shows even a weak leak,
        in the other rows.
        """
        other_ids = self._ids.clone()
        other_ids[0, 0] += 1
        expected = self._expected[rows]
        actual = self._hidden(self._ids, rows)
        other = self._hidden(other_ids, rows)
        near, same = tolerances_for(expected)
        return [
            distance(actual[each], expected[each]) <= near
            and distance(other[1:][each[1:]], actual[1:][each[1:]]) <= same
            for each in places
        ]

    def _hidden(self, ids: Tensor, rows: tuple[str, ...]) -> Tensor:
        """Call the whole model, since a sharded one gathers its weights there."""
        found: list[Tensor] = []
        hook = self._backbone.register_forward_hook(lambda _, __, output: found.append(output[0]))
        with hook, _evaluating(self._model):
            self._model(
                input_ids=ids, attention_mask=_mask_of(rows).to(self._device, torch.int64), use_cache=False
            )
        return found[0].cpu()


def _mask_of(rows: tuple[str, ...]) -> Tensor:
    return torch.tensor([[mark == "1" for mark in row] for row in rows], device="cpu")


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad(), forcing_eager(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "unpad_model")
            for module in modes:
                # Else bitsandbytes repacks its weights on some CPUs, into a form that has no backward.
                module.training = hasattr(module, "quant_state")
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode
            if hasattr(module, "reshard"):  # FSDP2's root stays gathered for a backward
                module.reshard()  # type: ignore[operator]
