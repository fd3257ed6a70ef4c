"""Make a model skip its padding, and take that off again."""

import inspect
from typing import Any, TypeVar

from torch import nn

from .._compat import remove_hooks, remove_pre_hooks
from . import attention
from .hooks import NoteLabels, Repad, Unpad
from .probe import Probe

_Model = TypeVar("_Model", bound=nn.Module)


def unpad_model(model: _Model) -> _Model:
    """Make a causal language model of transformers compute nothing for padding. Works in place.

    Each batch's examples are laid end to end, and attention keeps within each. Outputs keep their shape, and
    mean nothing at padding. A batch that is end to end already is told apart by its `position_ids`.

    Raises:
        ValueError: if a probe finds that this model's examples would affect one another. It stays as it was.
    """
    backbone = _backbone_of(model)
    config, name = backbone.config, type(backbone).__name__
    if vars(backbone).get("_is_unpadded"):
        return model
    if config._attn_implementation not in ("sdpa", attention.NAME):
        raise ValueError(
            f"{name} cannot run without padding: its attention is {config._attn_implementation!r}. "
            'Load it with attn_implementation="sdpa", if it has that.'
        )
    if any(parameter.is_meta for parameter in backbone.parameters()):
        raise ValueError("unpad_model probes the model, so it comes after the weights are loaded.")
    attention.register()
    parameters = inspect.signature(type(backbone).forward).parameters.values()
    positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD][1:]
    windows = [getattr(config, each, None) for each in ("sliding_window", "attention_chunk_size")]
    hook = Unpad(Repad(), positional, min(filter(None, windows), default=None))
    probe, problem = Probe(model, backbone), "the probe was interrupted"
    try:
        config._attn_implementation, vars(backbone)["_is_unpadded"] = attention.NAME, True
        backbone.register_forward_pre_hook(hook, with_kwargs=True)
        backbone.register_forward_hook(hook.repad, prepend=True)
        model.register_forward_pre_hook(NoteLabels(), with_kwargs=True, prepend=True)
        problem = probe.problem(hook) or ""
    except Exception as error:
        problem = f"it then fails with {type(error).__name__}: {str(error).partition(chr(10))[0].rstrip('.')}"
    finally:
        if problem:
            repad_model(model)
    if problem:
        raise ValueError(f"{name} cannot run without padding: {problem}.")
    return model


def repad_model(model: _Model) -> _Model:
    """Undo `unpad_model`. Any other model is left alone."""
    for module in model.modules():
        remove_pre_hooks(module, NoteLabels)
        if vars(module).pop("_is_unpadded", False):
            remove_pre_hooks(module, Unpad)
            remove_hooks(module, Repad)
            module.config._attn_implementation = "sdpa"  # type: ignore[union-attr]
    return model


def _backbone_of(model: nn.Module) -> Any:
    owners: list[Any] = [module for module in model.modules() if hasattr(type(module), "get_decoder")]
    if not owners or getattr(owners[0].config, "is_encoder_decoder", False):
        raise ValueError(
            f"unpad_model takes a causal language model of transformers, got {type(model).__name__}."
        )
    backbone = owners[0].get_decoder()
    if not hasattr(backbone, "get_input_embeddings"):  # a model may have a head of that name
        backbone = owners[0].base_model
    return backbone
