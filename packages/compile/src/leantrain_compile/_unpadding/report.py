"""Count the tokens that a model has received and computed."""

import copy
from collections import Counter
from dataclasses import dataclass, field

from torch import nn


@dataclass
class PaddingReport:
    """What `unpad_model` has saved so far. Generation is not counted. Print it to read it.

    Attributes:
        batches: the calls of the model.
        received: their tokens, padding included.
        real: those of them that are no padding.
        computed: those that went through the blocks' MLPs.
        padded: how many batches kept their padding, for each reason.
        unshared: how many batches were kept from sharing prefixes, for each reason.
    """

    batches: int = 0
    received: int = 0
    real: int = 0
    computed: int = 0
    padded: Counter[str] = field(default_factory=Counter)
    unshared: Counter[str] = field(default_factory=Counter)

    def __str__(self) -> str:
        if not self.batches:
            return "The model has not run since unpad_model, except to generate."
        lines = [
            f"{_batches(self.batches)}: {self.received:,} tokens received, {self.real:,} real, "
            f"{self.computed:,} computed."
        ]
        for outcome, reasons in (("ran padded", self.padded), ("shared no prefixes", self.unshared)):
            lines += [f"{_batches(count)} {outcome}, because {why}." for why, count in reasons.most_common()]
        return "\n".join(lines)


def padding_report(model: nn.Module) -> PaddingReport:
    """Return the `PaddingReport` of a `model`: how many tokens it has computed, and why not fewer.

    Raises:
        ValueError: `unpad_model` has not been called on the model.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"padding_report takes a model, such as trainer.model; got {type(model).__name__}.")
    for module in model.modules():
        if hook := vars(module).get("_unpad"):
            report: PaddingReport = copy.deepcopy(hook.report)
            return report
    raise ValueError(f"This {type(model).__name__} computes all its tokens. Call unpad_model on it first.")


def _batches(count: int) -> str:
    return f"{count:,} {'batch' if count == 1 else 'batches'}"
