"""Say whether a batch's padding would reach a real token, or be read by a loss."""

from dataclasses import dataclass
from typing import Any

import torch

from .._tokens.layout import Layout
from .._tokens.notes import notes, on_the_host
from .sharing import keeps_outputs

PAD_ON_THE_RIGHT = "Pad on the right, and make the labels -100 where attention_mask is 0"


@dataclass
class Limits:
    """Holds what the probe has found of the padding that a model ignores."""

    may_start_late: bool = True  # Padding on the left does not reach real tokens.
    has_exact_leads: bool = True
    may_have_holes: bool = True
    pools: bool = False  # The model returns only scores for each row, as a reward model does.
    was_read: bool = False  # A loss has read the padding.

    def why_padding_matters(
        self, backbone: Any, given: dict[str, Any], layout: Layout, *, is_for_scores: bool
    ) -> str | None:
        if layout.places is None:
            return None
        if self.was_read:
            return "a loss has read the padding of an earlier one"
        if (layout.leads and not self.may_start_late) or (layout.has_holes and not self.may_have_holes):
            return "in this model, padding reaches the tokens that follow it. Pad on the right"
        if is_for_scores and not keeps_outputs(backbone, given):
            return _why_the_pooling_reads_padding(backbone, given, layout)
        if targets := [name for name in notes.for_rows if name not in given]:
            return f"the model's loss for its {targets[0]} may read every place of a row"
        labels = {name: each for name, each in notes.labels.items() if each.shape == layout.shape}
        for name, each in zip(labels, on_the_host(*labels.values()), strict=True):
            is_read = each >= 0
            # Most models predict a label from the place before it, and some from its own.
            if name == "labels":
                is_read[:, :-1] |= each[:, 1:] >= 0
            if (is_read & layout.is_wrong(has_exact_leads=self.has_exact_leads)).any():
                return f"it has labels that are predicted from padding. {PAD_ON_THE_RIGHT}"
        # Without labels, only backward can show what the loss reads.
        if not labels and not (backbone.training and torch.is_grad_enabled()):
            return "outside training only labels show which outputs are read. Pass labels for its tokens"
        if not labels and (layout.has_holes or (layout.leads and not self.has_exact_leads)):
            return "a loss may predict a token from the padding before it. Pass labels, or pad on the right"
        return None


def _why_the_pooling_reads_padding(backbone: Any, given: dict[str, Any], layout: Layout) -> str | None:
    """transformers scores a row by its last token that is not `pad_token_id`, whatever the mask says."""
    pad = getattr(backbone.config.get_text_config(), "pad_token_id", None)
    if "input_ids" in given and pad is not None:
        is_text = on_the_host(given["input_ids"])[0] != pad
        if is_text.any(1).all() and not (is_text & layout.is_wrong(has_exact_leads=False)).any():
            return None
    return "its scores may be taken from padding. Pad input_ids with the config's pad_token_id"
