"""Chunk the models of a trainer, or refuse by name what would go another way."""

import sys
from typing import Any, TypeVar

from torch import nn

from .._checks import check_chunk_bytes
from .._model.chunking import chunked_part, join_owner, owner_and_head, unchunk_head
from .fused_call import FusedCall
from .instance_forward import add_entrance, functions_of, is_entrance, is_trls, remove_entrance

_Trainer = TypeVar("_Trainer")
# Their losses take the fused call, or in older releases the logits.
_SERVED = ("SFTTrainer", "DPOTrainer", "KTOTrainer", "GRPOTrainer", "RLOOTrainer")
_HAVE_THEIR_OWN_LOSS = ("trl", "liger_kernel", "unsloth", "unsloth_zoo", "cut_cross_entropy")


def chunk_trainer(trainer: _Trainer, *, chunk_bytes: int | None = None) -> _Trainer:
    """Make a trainer's losses and metrics run without the full logits, exact for the model's own head.

    It changes the trainer's model and its reference model in place. A second call only applies the options
    that it is given. It is tested with TRL 0.26 and from 1.20.

    TRL takes every head for one linear layer, and guesses its scale from the config. Where that is wrong,
    this follows the model's own forward, and warns. The values of ``precompute_ref_log_probs`` are still
    TRL's. WPO's weights cost one more GEMM, an entropy bonus up to two, and whole-model compile one.

    Args:
        trainer: a ``transformers.Trainer``, or TRL's for SFT, DPO, KTO, GRPO or RLOO, before it trains.
        chunk_bytes: the most memory for logits. By default 48 MiB on a CPU and 1 GiB elsewhere.

    Returns:
        The same trainer.

    Raises:
        NotImplementedError: for TRL's other trainers, Liger's fused loss, ``chunked_nll``,
            ``cast_lm_head_to_fp32``, vLLM's sampling mask, ``model_init`` and ZeRO stage 3. Nothing has
            changed then.
    """
    check_chunk_bytes(chunk_bytes)
    models = _models_of(trainer)
    _check_the_trainer(trainer)
    found = [
        (chunked, None) if (chunked := chunked_part(model)) else owner_and_head(model) for model in models
    ]
    for owner, _ in found:
        _check_the_forward(owner)
    for owner, head in found:
        join_owner(owner, head, chunk_bytes)
        add_entrance(owner)
    return trainer


def unchunk_trainer(trainer: _Trainer) -> _Trainer:
    """Undo `chunk_trainer`, and with it any `chunk_head` of its models. Return the `trainer`."""
    for model in _models_of(trainer):
        for module in unchunk_head(model).modules():
            remove_entrance(module)
    return trainer


def _models_of(trainer: Any) -> list[nn.Module]:
    if "transformers" not in map(_library_of, type(trainer).__mro__) or not hasattr(trainer, "training_step"):
        raise TypeError(
            f"trainer must be a built transformers or TRL trainer, got {type(trainer).__name__}. For a "
            "model, as under Lightning or in a loop of your own, call chunk_head."
        )
    return [model for model in (trainer.model, getattr(trainer, "ref_model", None)) if model is not None]


def _check_the_trainer(trainer: Any) -> None:
    args = trainer.args
    trls = [each for each in type(trainer).__mro__ if _library_of(each) == "trl"]
    if trls and trls[0].__name__ not in _SERVED:
        raise NotImplementedError(
            f"chunk_trainer does not serve TRL's {trls[0].__name__}, only {', '.join(_SERVED)}. If its loss "
            "reads a language model's logits, call chunk_head on the model before you build it."
        )
    liger = getattr(args, "liger_kernel_config", None) or {}
    obstacles = {
        "`model_init`, which makes a new model for each run; call chunk_head in it": trainer.model_init,
        "`use_liger_kernel`, which brings a loss of its own; turn it off": (
            getattr(args, "use_liger_kernel", False) and liger.get("fused_linear_cross_entropy", True)
        ),
        "`use_liger_loss`; turn it off": getattr(args, "use_liger_loss", False),
        "`cast_lm_head_to_fp32`, which replaces the head's forward; turn it off": (
            getattr(args, "cast_lm_head_to_fp32", False)
        ),
        "vLLM's sampling mask; sample without `top_k`, `top_p` and `min_p`": (
            getattr(getattr(trainer, "vllm_generation", None), "return_sampling_mask", False)
        ),
        "DeepSpeed's ZeRO stage 3, which frees the head's weight before the loss; use FSDP": (
            getattr(getattr(trainer.accelerator.state, "deepspeed_plugin", None), "zero_stage", 0) == 3
        ),
    }
    for obstacle, applies in obstacles.items():
        if applies:
            raise NotImplementedError(f"chunk_trainer does not work with {obstacle}.")


def _check_the_forward(owner: nn.Module) -> None:
    functions = list(functions_of(owner))
    if hasattr(vars(owner).get("forward"), "replaced") and not any(map(is_entrance, functions)):
        raise RuntimeError("The whole model was compiled, which hides its forward. Call chunk_trainer first.")
    for function in functions:
        library = function.__globals__.get("__name__", "").partition(".")[0]
        version = getattr(sys.modules.get(library), "__version__", "")
        if is_trls(function):
            if unknown := FusedCall(function).unknown_parts():
                raise NotImplementedError(
                    f"chunk_trainer does not know the fused head of TRL {version}, which differs in "
                    f"{', '.join(unknown)}. Upgrade leantrain-head, or install TRL 1.20."
                )
        elif library in _HAVE_THEIR_OWN_LOSS:
            raise NotImplementedError(
                f"{library} {version} has replaced the model's forward by `{function.__code__.co_name}`, "
                "which makes the loss its own way. Turn that option off (in an SFTConfig, set "
                "loss_type='nll'), or install TRL 1.20."
            )


def _library_of(cls: type) -> str:
    return cls.__module__.partition(".")[0]
