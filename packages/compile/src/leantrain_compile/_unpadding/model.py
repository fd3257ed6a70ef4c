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
    if any(vars(module).get("_is_unpadded") for module in model.modules()):
        return model
    backbones, problems = _backbones_of(model), []
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("unpad_model probes the model, so it comes after the weights are loaded.")
    attention.register()
    for backbone in backbones:
        if (problem := _unpad(model, backbone)) is None:
            return model
        problems.append(problem)
    raise ValueError(f"{type(backbones[0]).__name__} cannot run without padding: {problems[0]}.")


def _unpad(model: nn.Module, backbone: Any) -> str | None:
    """Put the hooks on, or say why they cannot stay."""
    config = backbone.config.get_text_config()
    if config._attn_implementation not in ("sdpa", attention.NAME):
        return f'its attention is "{config._attn_implementation}", and not "sdpa"'
    hook = Unpad(Repad(), _positional_names(backbone), _window_of(config), _stretched_from(config))
    problem: str | None = "the probe was interrupted"
    try:
        probe = Probe(model, backbone)
        config._attn_implementation, vars(backbone)["_is_unpadded"] = attention.NAME, True
        backbone.register_forward_pre_hook(hook, with_kwargs=True)
        backbone.register_forward_hook(hook.repad, prepend=True)
        # On both, since PEFT's wrapper skips the hooks of the model inside, which outlasts a merge.
        for owner in {model, _transformers_parts(model)[0]}:
            owner.register_forward_pre_hook(NoteLabels(), with_kwargs=True, prepend=True)
        problem = probe.problem(hook)
    except Exception as error:
        problem = f"the probe fails with {error!r:.200}"
    finally:
        if problem is not None:
            repad_model(model)
    return problem


def repad_model(model: _Model) -> _Model:
    """Undo `unpad_model`. Any other model is left alone."""
    for module in model.modules():
        remove_pre_hooks(module, NoteLabels)
        if vars(module).pop("_is_unpadded", False):
            remove_pre_hooks(module, Unpad)
            remove_hooks(module, Repad)
            module.config.get_text_config()._attn_implementation = "sdpa"  # type: ignore[union-attr, operator]
    return model


def _backbones_of(model: nn.Module) -> list[Any]:
    """Return the candidates: the decoder, and then what may make its masks, as beside a vision tower."""
    parts = _transformers_parts(model)
    if not parts or getattr(parts[0].config, "is_encoder_decoder", False):
        name = type(model).__name__
        raise ValueError(f"unpad_model takes a causal language model of transformers, got {name}.")
    headless = [part for part in parts if part.get_output_embeddings() is None]
    likely = [part for part in (parts[0].get_decoder(), parts[0].base_model) if part in headless]
    return list(dict.fromkeys(likely)) or headless[:1] or parts[:1]


def _transformers_parts(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(type(module), "get_decoder")]


def _window_of(config: Any) -> int | None:
    if set(getattr(config, "layer_types", None) or ()) == {"full_attention"}:
        return None
    windows = [getattr(config, each, None) for each in ("sliding_window", "attention_chunk_size")]
    return min(filter(None, windows), default=None)


def _stretched_from(config: Any) -> int | None:
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    if not any(kind in str(rope) for kind in ("'dynamic'", "'longrope'")):
        return None
    name = "original_max_position_embeddings"
    length: int = rope.get(name) or getattr(config, name, None) or config.max_position_embeddings
    return length


def _positional_names(module: nn.Module) -> list[str]:
    parameters = inspect.signature(type(module).forward).parameters.values()
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD][1:]
