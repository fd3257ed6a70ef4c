"""Say that a budget cannot be met, and what would help this model."""

import torch
from torch import nn

from .._errors import BudgetError
from .._text import format_bytes, format_least
from .estimate import ModelFacts

# Accelerate, and with it `auto_find_batch_size`, tries a smaller batch after a RuntimeError with these words.
OUT_OF_MEMORY = "The batch is out of memory."


class DeviceIsFull(BudgetError, torch.OutOfMemoryError):
    """The device itself ran out under the leanest settings. Code that catches torch's error still does."""


def advice_for_a_batch(facts: ModelFacts, why_not_grouped: str = "") -> str:
    advice = "Use a smaller batch or shorter sequences."
    if why_not_grouped:
        advice = f"It cannot run in groups of rows, because {why_not_grouped}. {advice}"
    if facts.has_a_language_head and facts.usual_chunk_bytes is None:
        advice += " leantrain_head.chunk_head removes the logits, and under TRL chunk_trainer does."
    return advice


def advice_for_a_model(facts: ModelFacts, weights: int, optimizer_state: int) -> str:
    remedies = ["Raise the budget"]
    if 2 * facts.gradients > weights:
        remedies.append("train fewer parameters as with LoRA")
    if 4 * optimizer_state > weights:
        remedies.append("take an optimizer with less state")
    if not facts.is_sharded:
        remedies.append("shard the model")
    return ", or ".join(remedies) + "."


def plan_refusal(
    budget: int, smallest: int, place: str, kept: int, gradients: int, facts: ModelFacts
) -> BudgetError:
    rest = max(0, smallest - kept - gradients)
    return BudgetError(
        f"A budget of {format_bytes(budget)} is too small. The smallest that fits is "
        f"{format_least(smallest)}. That peak lies {place}: about {format_bytes(kept)} kept by blocks, "
        f"{format_bytes(gradients)} of their gradients, and {format_bytes(rest)} of working memory, the loss "
        f"and other gradients. {advice_for_a_batch(facts)}",
        smallest,
    )


def describe(contents: dict[str, int]) -> str:
    return ", ".join(f"{format_bytes(size)} of {name}" for name, size in contents.items() if size > 0)


def check_that_it_holds(model: nn.Module, blocks: list[nn.Module]) -> None:
    if not isinstance(model, nn.Module) or not set(blocks) <= set(model.modules()):
        raise ValueError("model must be the module that contains all of the blocks.")
