"""Find out whether a model gives examples that lie end to end the outputs that they get alone."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import forcing_eager
from .attention import windows_seen
from .hooks import Unpad

_LENGTHS = (11, 3, 7)
# How far outputs may be from those in a padded batch, and how far they may move with the other examples.
_TOLERANCES = {4: (3e-3, 1e-4), 2: (0.1, 0.03)}


class Probe:
    """Runs the model as it is when it is made, and compares with that later."""

    def __init__(self, model: nn.Module, backbone: Any) -> None:
        self._model, self._backbone = model, backbone
        # Rare tokens have extreme embeddings in some models, and special ones come first or last.
        eighth = max(1, backbone.config.get_text_config().vocab_size // 8)
        shape, source = (len(_LENGTHS), max(_LENGTHS)), torch.Generator().manual_seed(0)
        ids = torch.randint(eighth, 3 * eighth, shape, generator=source, device="cpu")
        self._ids = ids.to(backbone.get_input_embeddings().weight.device)
        self._real = (torch.arange(max(_LENGTHS)) < torch.tensor(_LENGTHS)[:, None]).to(self._ids.device)
        self._expected = self._padded(self._real), self._padded(self._real.flip(1))

    def problem(self, hook: Unpad) -> str | None:
        """Say why the model, which now has the hooks, cannot keep them. Else tell the hook its limits."""
        near, same = _TOLERANCES[min(4, self._expected[0].element_size())]
        windows_seen.append(windows := set[int]())
        try:
            first = self._end_to_end(0, 1, 2)
            with self._backbone.get_input_embeddings().register_forward_hook(_spoil_the_others):
                second = self._end_to_end(1, 0, 2)
        finally:
            windows_seen.pop()
        if not _distance(first[-_LENGTHS[2] :], second[-_LENGTHS[2] :]) <= same:
            return "an example reaches the next outside attention, as by a convolution or a recurrent state"
        if not _distance(first, self._expected[0]) <= near:
            return "its outputs then differ from those in a padded batch"
        if not windows:
            return "its attention does not get the examples' bounds"
        hook.knows_the_window = hook.window in windows
        hook.may_start_late = _distance(self._padded(self._real.flip(1)), self._expected[1]) <= near
        return None

    def _padded(self, real: Tensor) -> Tensor:
        return self._hidden(input_ids=self._ids, attention_mask=real.long())[real]

    def _end_to_end(self, *rows: int) -> Tensor:
        ids = torch.cat([self._ids[row, : _LENGTHS[row]] for row in rows])
        positions = torch.cat([torch.arange(_LENGTHS[row], device=ids.device) for row in rows])
        return self._hidden(input_ids=ids[None], position_ids=positions[None])[0]

    def _hidden(self, **inputs: Tensor) -> Tensor:
        """Call the whole model, since a sharded one gathers its weights there."""
        found: list[Tensor] = []
        hook = self._backbone.register_forward_hook(lambda _, __, output: found.append(output[0]))
        with hook, _evaluating(self._model):
            self._model(**inputs, use_cache=False)
        return found[0]


def _spoil_the_others(_: nn.Module, __: Any, embedded: Tensor) -> Tensor:
    """Make NaN of all but the last example. That gets through any weight, even one that starts at zero."""
    spoilt = embedded.clone()
    spoilt[:, : -_LENGTHS[2]] = torch.nan
    return spoilt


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


def _distance(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).float().norm() / expected.float().norm())
