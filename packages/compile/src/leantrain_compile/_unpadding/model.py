"""Make a model skip its padding, and take that off again."""

import inspect
from typing import Any, TypeVar

import torch
from torch import nn

from .._blocks import find_blocks
from .._compat import hooks_of, remove_hooks, unwrapped
from .._tokens.notes import NoteLabels, notes
from .blocks import attach, detach, saves_work
from .entry import Unpad, register
from .probe import Probe

_Model = TypeVar("_Model", bound=nn.Module)
_IN_GROUPS = "_leantrain_in_groups"  # leantrain-sac calls this; see docs/architecture.md.


def unpad_model(model: _Model, *, share_prefixes: bool = True) -> _Model:
    """Make a model of transformers compute each distinct token once, and no padding. Works in place.

    The model keeps its padded batch, and outputs mean nothing at padding. A loss may read real tokens, and
    the padding just before a row's first. This call runs the model on three short examples, so all ranks of a
    sharded model have to make it. Adapters may come before or after.

    Examples are found from ``attention_mask``, or in a batch without padding from ``position_ids`` or
    ``cu_seq_lens_q``; the latter two only in models that mix tokens by "sdpa" alone. The host reads these
    once, before the first block. A call that trains makes no cache unless it asks for one. With the whole
    model compiled, each block is a graph of its own. These batches run as they are, with a warning:

    - one with a mask of your own making, a cache, ``start_positions``, or labels that are predicted from
      padding;
    - one with neither labels nor a backward, unless the model returns only a score for each row;
    - one that is padded on the left or inside a row, in a model where that reaches real tokens;
    - any, while a hook of yours is on or inside a block, as for PEFT's ``adapter_names``;
    - any, once a block has changed so that it mixes tokens. Call this again.

    Args:
        model: a causal language model, a reward model or an encoder, with its weights.
        share_prefixes: compute a prefix that several examples have in common only once. That happens only in
            a causal model, and in a call that draws no random numbers. On a GPU, an assertion on the device
            ends the run if equal tokens ever reach the first block with different values.

    Returns:
        The same model.

    Raises:
        ValueError: padding affects this model's results, as with experts that have a capacity, or nothing can
            skip it. The model stays as it was.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"unpad_model takes a model, got {type(model).__name__}. For a trainer, call unpad_trainer."
        )
    if not any(_is_up_to_date(module) for module in model.modules()):
        _unpad_a_backbone(model)
    for module in model.modules():
        if hook := vars(module).get("_unpad"):
            hook.sharing.is_wanted = share_prefixes
    for hook in hooks_of(map(vars, model.modules())):
        if isinstance(hook, NoteLabels):
            hook.shares_prefixes = share_prefixes
    return model


def _unpad_a_backbone(model: nn.Module) -> None:
    backbones = _backbones_of(model)
    problems = []
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("unpad_model probes the model, so it comes after the weights are loaded.")
    register()
    for backbone in backbones:
        try:
            _unpad(repad_model(model), backbone)
        except ValueError as problem:
            problems.append(problem)
        else:
            return
    raise ValueError(f"{type(backbones[0]).__name__} cannot run without padding: {problems[0]}.")


def _is_up_to_date(module: nn.Module) -> bool:
    return "_unpad" in vars(module) and vars(module)["_unpad"].change_in_the_model() is None


def _unpad(model: nn.Module, backbone: Any) -> None:
    """Raise ValueError with the reason if the hooks cannot stay."""
    decoder = backbone.get_decoder() if backbone.get_decoder() in set(backbone.modules()) else backbone
    blocks = [unwrapped(block) for block in find_blocks(decoder)]
    inner = (_transformers_parts(model) or [model])[0]
    is_done = False
    try:
        probe = Probe(model if _is_sharded(model) else inner, backbone, blocks)
        routes = [probe.survey.route_of(block) for block in blocks]
        for block, route in zip(blocks, routes, strict=True):
            attach(block, route)
        parts = [block.get_submodule(path) for block in blocks for path in block._route.parts]
        if all(route.whole is None for route in routes) and not any(map(saves_work, parts)):
            raise ValueError("it has no repeated blocks with layers that treat each token alone")
        stacks = [
            each
            for each in decoder.modules()
            if isinstance(each, nn.ModuleList) and unwrapped(next(iter(each), each)) in blocks
        ]
        hook = vars(backbone)["_unpad"] = Unpad(
            _positional_names(backbone), blocks, stacks, probe.later_modules
        )
        vars(backbone)[_IN_GROUPS] = hook.in_groups
        backbone.register_forward_pre_hook(hook.enter, with_kwargs=True)
        backbone.register_forward_hook(hook.exit, prepend=True, always_call=True)
        # On both, since PEFT's wrapper skips the hooks of the model inside, which outlasts a merge.
        for owner in {model, inner}:
            owner.register_forward_pre_hook(NoteLabels(), with_kwargs=True, prepend=True)
        probe.find_the_limits(hook)
        is_done = True
    except (ValueError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise ValueError(f"the probe fails with {error!r:.200}") from error
    finally:
        if not is_done:
            repad_model(model)


def repad_model(model: _Model) -> _Model:
    """Undo `unpad_model`, and return the `model`. Any other is left alone."""
    for module in model.modules():
        remove_hooks(module, (NoteLabels, Unpad, HookOfAnOldPickle))
        for name in ("_unpad", _IN_GROUPS):
            vars(module).pop(name, None)
        detach(module)
        if vars(module).pop("_is_unpadded", False):  # This attribute marks the backbone in an old pickle.
            module.config.get_text_config()._attn_implementation = "sdpa"  # type: ignore[union-attr, operator]
    return model


class HookOfAnOldPickle:
    """Stands for the hooks of a model that an earlier release pickled, and migrates it when called."""

    def __call__(self, backbone: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        labels = notes.labels
        register()
        _unpad(repad_model(backbone), backbone)
        remove_hooks(backbone, NoteLabels)  # The model around it still has its own.
        notes.labels = labels
        return backbone._unpad.enter(backbone, args, kwargs)


def _is_sharded(model: nn.Module) -> bool:
    """Tell whether the outermost module has to be called, since it gathers weights."""
    has_shards = any(hasattr(parameter, "to_local") for parameter in model.parameters())
    return has_shards or hasattr(type(model), "reshard") or unwrapped(model) is not model


def _backbones_of(model: nn.Module) -> list[Any]:
    """Return the candidates: what gets all inputs, images included, and then the decoder alone."""
    parts = _transformers_parts(model)
    if not parts or getattr(parts[0].config, "is_encoder_decoder", False):
        name = type(model).__name__
        raise ValueError(f"unpad_model takes a decoder or an encoder of transformers, got {name}.")
    headless = [part for part in parts if part.get_output_embeddings() is None]
    likely = [part for part in (parts[0].base_model, parts[0].get_decoder()) if part in headless]
    return list(dict.fromkeys(likely)) or headless[:1] or parts[:1]


def _transformers_parts(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(type(module), "get_decoder")]


def _positional_names(module: nn.Module) -> list[str]:
    parameters = inspect.signature(type(module).forward).parameters.values()
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD][1:]
