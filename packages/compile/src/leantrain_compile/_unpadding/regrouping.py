"""Bring the answers to one prompt together again, after GRPO or RLOO has shuffled them over micro-batches.

Rows move only between micro-batches of one optimizer step, whose loss is a sum over the rows.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._common.patching import replaced

_ROW = "_leantrain_row"
_TRAINERS = ("trl.trainer.grpo_trainer", "trl.trainer.rloo_trainer")
_METHODS = ("_prepare_inputs", "compute_loss", "_compute_loss")
# GRPO's "bnpo" is missing here, since it divides by the tokens of each micro-batch.
_SUMS_OVER_ROWS = ("grpo", "sapo", "dr_grpo", "dapo", "cispo", "vespo", "luspo")


class Regrouping:
    """Stands in for a trainer's `_prepare_inputs`, which generates several micro-batches at once."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    @classmethod
    def add_to(cls, trainer: Any) -> None:
        # Nothing is known of a subclass's own loss.
        homes = {getattr(getattr(trainer, name, None), "__module__", None) for name in _METHODS}
        if homes.issubset(_TRAINERS) and "_prepare_inputs" not in vars(trainer):
            trainer._prepare_inputs = cls(trainer)

    @classmethod
    def remove_from(cls, trainer: Any) -> None:
        if isinstance(vars(trainer).get("_prepare_inputs"), cls):
            del trainer._prepare_inputs

    def __call__(self, inputs: Any) -> Any:
        trainer = self._trainer
        prepare = functools.partial(type(trainer)._prepare_inputs, trainer, inputs)
        # So many micro-batches in a row always belong to one step, also at the end of an epoch.
        together = math.gcd(trainer.args.steps_per_generation, trainer.args.gradient_accumulation_steps)
        if together == 1 or not trainer.model.training or _depends_on_the_grouping(trainer):
            return prepare()
        generations: list[dict[str, Any]] = []
        generate = functools.partial(_numbered, trainer._generate_and_score_completions, generations)
        with replaced(trainer, "_generate_and_score_completions", generate):
            batch = prepare()
        if generations:
            _regroup(
                trainer._buffered_inputs,
                generations[0],
                together,
                getattr(trainer, "pad_to_multiple_of", None),
            )
        return batch


def _depends_on_the_grouping(trainer: Any) -> bool:
    """Tell whether the loss takes a mean, a quantile or the experts' balance over each micro-batch."""
    return bool(
        getattr(trainer, "loss_type", "grpo") not in _SUMS_OVER_ROWS
        or getattr(trainer, "top_entropy_quantile", 1) < 1
        or getattr(trainer, "_entropy_bonus_enabled", False)
        or getattr(trainer, "aux_loss_enabled", False)
    )


def _numbered(
    generate: Callable[[Any], dict[str, Any]], generations: list[dict[str, Any]], inputs: Any
) -> dict[str, Any]:
    """Generate, and let each row carry its number through the shuffle. A prompt's answers come in a run."""
    rows = generate(inputs)
    count = len(rows["completion_mask"])
    # The patches of images lie end to end, and cannot be picked by their row.
    if not all(len(each) == count for each in rows.values() if _has_rows(each)):
        return rows
    generations.append(rows)
    return rows | {_ROW: list(range(count))}


def _regroup(
    batches: list[dict[str, Any]], rows: dict[str, Any], together: int, multiple: int | None
) -> None:
    """Fill the micro-batches anew, in place."""
    # TRL cuts off the columns that are padding in all answers of a micro-batch. This shows from which fields.
    trimmed = {
        name
        for batch in batches
        for name, each in rows.items()
        if isinstance(each, Tensor) and each.shape[1:] != batch[name].shape[1:]
    }
    used = rows["completion_mask"].cpu().bool()
    for start in range(0, len(batches), together):
        step = batches[start : start + together]
        order = iter(sorted(row for batch in step for row in batch[_ROW]))
        for batch in step:
            chosen = [next(order) for _ in batch.pop(_ROW)]
            columns = max(used[chosen].any(0).nonzero()[:, 0].tolist(), default=0) + 1
            columns += -columns % (multiple or 1)
            for name, each in rows.items():
                if _has_rows(each):
                    picked = each[chosen] if isinstance(each, Tensor) else [each[row] for row in chosen]
                    batch[name] = picked[:, :columns] if name in trimmed else picked  # type: ignore[call-overload]


def _has_rows(item: object) -> bool:
    return isinstance(item, list) or (isinstance(item, Tensor) and item.ndim > 0)
