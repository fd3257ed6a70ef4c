"""Apply `unpad_model` to all models of a trainer."""

import warnings
from typing import Any, TypeVar

from torch import nn

from .model import repad_model, unpad_model
from .regrouping import Regrouping

_Trainer = TypeVar("_Trainer")
_OTHER_MODELS = (
    "ref_model",
    "reward_funcs",
    "reward_model",
    "value_model",
    "teacher_model",
    "teacher_models",
)


def unpad_trainer(trainer: _Trainer, *, share_prefixes: bool = True) -> _Trainer:
    """Call `unpad_model` on a trainer's model, and on its reference and reward models. Works in place.

    Under GRPO and RLOO, the answers to one prompt also come into the same micro-batches, wherever that
    changes no optimizer step.

    Args:
        trainer: a trainer of transformers or TRL that is built and not yet training.
        share_prefixes: as for `unpad_model`.

    Returns:
        The same trainer.

    Raises:
        ValueError: `unpad_model` refuses the model that trains. Nothing is changed then. Any other model that
            it refuses keeps its padding, with a warning.
    """
    model, *others = _models_of(trainer).items()
    if getattr(trainer, "model_init", None) is not None:
        raise ValueError("This trainer makes a new model for each run. Call unpad_model in its model_init.")
    unpad_model(model[1], share_prefixes=share_prefixes)
    for name, other in others:
        try:
            unpad_model(other, share_prefixes=share_prefixes)
        except ValueError as refusal:
            warnings.warn(f"unpad_trainer left trainer.{name} as it was. {refusal}", stacklevel=2)
    Regrouping.remove_from(trainer)
    if share_prefixes:
        Regrouping.add_to(trainer)
    return trainer


def repad_trainer(trainer: _Trainer) -> _Trainer:
    """Undo `unpad_trainer`, and with it any `unpad_model` of its models. Return the `trainer`."""
    for model in _models_of(trainer).values():
        repad_model(model)
    Regrouping.remove_from(trainer)
    return trainer


def _models_of(trainer: Any) -> dict[str, nn.Module]:
    if not (
        hasattr(trainer, "training_step") and isinstance(getattr(trainer, "model", None), nn.Module)
    ) or isinstance(trainer, nn.Module):
        raise TypeError(
            f"trainer must be a built transformers or TRL trainer, got {type(trainer).__name__}. For a "
            "model, call unpad_model."
        )
    found: dict[str, Any] = {"model": trainer.model}
    for name in _OTHER_MODELS:
        item = getattr(trainer, name, None)
        if isinstance(item, list | dict):
            members = item.items() if isinstance(item, dict) else enumerate(item)
            found |= {f"{name}[{key!r}]": each for key, each in members}
        else:
            found[name] = item
    return {name: each for name, each in found.items() if isinstance(each, nn.Module)}
