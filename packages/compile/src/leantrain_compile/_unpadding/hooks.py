"""Lay the backbone's inputs end to end, and give its outputs their shape back."""

import functools
import math
import threading
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._common.device import has_streams
from .._compat import never_traced
from . import attention
from .kernels import choose_attention_kernels
from .layout import Layout

_BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
_OF_TOKENS = ("input_ids", "inputs_embeds", "position_ids", "token_type_ids")
_READS_PADDING = "Pad on the right, and make the labels -100 where attention_mask is 0."


class _Call(threading.local):
    """Passes notes between the hooks of one call. DataParallel runs its replicas in threads."""

    labels: Any = None
    layout: Layout | None = None


_call = _Call()


class NoteLabels:
    """This pre-hook stands on the model, since its backbone sees no labels."""

    @never_traced
    def __call__(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        _call.labels = kwargs.get("labels")


@dataclass
class Unpad:
    """This pre-hook stands on the backbone. The probe sets its last fields."""

    repad: "Repad"
    positional: list[str]
    window: int | None  # the shortest reach of a layer's attention
    stretched_from: int | None  # the length beyond which rotary frequencies depend on the last position
    knows_the_window: bool = True  # attention is told of it, and not only through the mask
    may_start_late: bool = True  # a token's position is its column, also after padding

    def __setstate__(self, state: dict[str, Any]) -> None:
        attention.register()
        vars(self).update(state)

    @never_traced
    def __call__(self, backbone: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        labels, _call.labels, _call.layout = _call.labels, None, None
        given = dict(zip(self.positional, args, strict=False)) | kwargs
        given = {name: value for name, value in given.items() if value is not None}
        inputs = given.get("input_ids", given.get("inputs_embeds"))
        learns = labels is not None or (backbone.training and torch.is_grad_enabled())
        is_one_row = "attention_mask" not in given and "position_ids" in given
        config = backbone.config.get_text_config()
        caches = given.get("use_cache", not (learns or is_one_row) and getattr(config, "use_cache", False))
        generates = "past_key_values" in given or (caches and not learns and not torch.is_grad_enabled())
        if generates or inputs is None or not inputs.numel():
            _raise_if(self.repad.take_finding())
            return None
        on_host = _read_together(self.repad.take_finding(), given, labels)
        _raise_if(on_host.pop("finding", None))
        shape, device = (inputs.shape[0], inputs.shape[1]), inputs.device
        if not (reason := _unfit_mode(config, given, caches) or self._unfit_argument(given, shape)):
            layout = _layout_of(given | on_host, shape, device)
            reason = self._unfit_layout(layout, given | on_host, on_host.get("labels"))
        if reason:
            warnings.warn(f"unpad_model left a batch as it was, because {reason}.", stacklevel=2)
            return None
        choose_attention_kernels(device)
        if "position_ids" not in given:
            given["position_ids"] = torch.arange(shape[1], device=device)[None]
        changed = {name: layout.in_one_row(given[name]) for name in _OF_TOKENS if name in given}
        mask = attention.as_mask(layout.bounds.to(device, non_blocking=has_streams(device)), layout.longest)
        _call.layout = layout
        others = {name: value for name, value in given.items() if name not in _BOUNDS}
        return (), others | changed | {"attention_mask": mask, "use_cache": False}

    def _unfit_argument(self, given: dict[str, Any], shape: tuple[int, int]) -> str | None:
        if getattr(given.get("attention_mask", torch.empty(shape, device="meta")), "shape", None) != shape:
            return "its attention_mask is not one number for each token"
        for name, value in given.items():
            if name in _OF_TOKENS and value.shape[:2] in (shape, (1, shape[1])):
                continue
            # Models hand their backbone all that they get, such as what only the loss reads.
            is_passed_on = name == "labels" or name not in (*self.positional, *_OF_TOKENS)
            if isinstance(value, Tensor) and value.ndim and name != "attention_mask" and not is_passed_on:
                return f"it has a tensor `{name}` that cannot be laid end to end"
        return None

    def _unfit_layout(self, layout: Layout, given: dict[str, Any], labels: Any) -> str | None:
        if not layout.longest:
            return "it is all padding"
        if layout.starts_late and not self.may_start_late and "position_ids" not in given:
            return "this model counts positions from its mask. Pad on the right"
        # Such a model may also read a token's place in the row, as Llama 4 does.
        if self.window and layout.tokens > self.window and not self.knows_the_window:
            return f"this model's masks alone limit attention to {self.window} tokens, and the batch has more"
        if self.window and layout.shape[1] > self.window and layout.has_holes:
            return "it has padding inside an example, which counts towards the sliding window"
        if layout.real is None:
            return None
        if self.stretched_from and layout.shape[1] > max(self.stretched_from, layout.longest):
            return "this model's rotary frequencies depend on the padded length. Pad to the longest example"
        has_labels = getattr(labels, "shape", None) == layout.shape
        if has_labels and ((labels[:, 1:] >= 0) & (given["attention_mask"][:, :-1] == 0)).any():
            return f"it has labels that are predicted from padding. {_READS_PADDING[:-1]}"
        return None


def _unfit_mode(config: Any, given: dict[str, Any], caches: bool) -> str | None:
    if caches:
        return "it asks for a cache, as by default outside model.train(). Pass use_cache=False"
    if config._attn_implementation != attention.NAME:
        return "the model's attention has been changed since. Call repad_model, and then unpad_model again"
    return None if given.get("is_causal", getattr(config, "is_causal", True)) else "it is not causal"


def _read_together(finding: Tensor | None, given: dict[str, Any], labels: Any) -> dict[str, Tensor]:
    """Copy all that the host needs of a batch in one transfer, since each makes it wait for the device."""
    wanted = {"finding": finding}
    if isinstance(mask := given.get("attention_mask"), Tensor):
        wanted |= {"attention_mask": mask.bool(), "labels": labels} if mask.ndim == 2 else {}
    elif "cu_seq_lens_q" not in given:
        wanted["position_ids"] = given.get("position_ids")
    tensors = {name: tensor for name, tensor in wanted.items() if isinstance(tensor, Tensor)}
    remote = {name: tensor for name, tensor in tensors.items() if not tensor.is_cpu}
    if remote:
        device = next(iter(remote.values())).device
        joined = torch.cat([tensor.flatten().to(device, torch.int64) for tensor in remote.values()]).cpu()
        pieces = joined.split([tensor.numel() for tensor in remote.values()])
        tensors |= {name: piece.view(remote[name].shape) for name, piece in zip(remote, pieces, strict=True)}
    return tensors


def _layout_of(given: dict[str, Any], shape: tuple[int, int], device: torch.device) -> Layout:
    if "attention_mask" in given:
        return Layout.of_mask(given["attention_mask"], device)
    if "cu_seq_lens_q" in given:
        return Layout.of_bounds(given["cu_seq_lens_q"], shape, given.get("max_length_q"))
    return Layout.of_positions(given.get("position_ids", torch.arange(shape[1])[None]), shape)


class Repad:
    """This hook follows the backbone. It also finds out if a loss reads the zeros that stand for padding."""

    def __init__(self) -> None:
        self._finding: Tensor | None = None  # of a backward on a GPU. The next batch reads it.

    @never_traced
    def __call__(self, backbone: nn.Module, args: Any, output: Any) -> Any:
        layout, _call.layout = _call.layout, None
        if layout is None:
            return None
        return layout.as_given(output, functools.partial(self._with_padding, layout, backbone.training))

    def _with_padding(self, layout: Layout, trains: bool, tokens: Tensor) -> Tensor:
        if layout.real is None:
            return tokens
        real = layout.real.to(tokens.device)
        padded = tokens.new_zeros(math.prod(layout.shape), *tokens.shape[1:]).index_copy_(0, real, tokens)
        if trains and torch.is_grad_enabled() and padded.is_floating_point():
            padded.requires_grad_()  # a frozen backbone is checked too
        if padded.requires_grad:
            padded.register_hook(functools.partial(self._inspect, real))
        return padded

    def _inspect(self, real: Tensor, gradient: Tensor) -> None:
        is_read = torch.linalg.vector_norm(gradient.reshape(len(gradient), -1), torch.inf, 1) > 0
        finding = is_read.index_fill_(0, real, False).any()
        self._finding = finding if self._finding is None else finding | self._finding.to(finding.device)
        if gradient.is_cpu:
            _raise_if(self.take_finding())

    def take_finding(self) -> Tensor | None:
        finding = self._finding
        self._finding = None
        return finding


def _raise_if(padding_was_read: Tensor | None) -> None:
    if padding_was_read:
        raise RuntimeError(
            f"A loss has read the outputs at padding, which unpad_model skips. {_READS_PADDING}"
        )
