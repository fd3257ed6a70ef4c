"""Give each token of a batch an *identity*: one number for all that the call says about it.

Two tokens are shared if their identities are equal, and so are those of all tokens before them.
"""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from .notes import LABELS, is_for_each_token, on_the_host

# These say where examples end, or which outputs are wanted.
_WITHOUT_EFFECT = {*LABELS, "attention_mask", "cu_seq_lens_q", "cu_seq_lens_k", "seq_idx", "cache_position"}
_WITHOUT_EFFECT |= {"logits_to_keep"}


def identities_of(given: dict[str, Any], shape: tuple[int, int], config: object) -> Tensor | str:
    """Return the identities on the host, apart from the tokens' columns, or else why there are none."""
    for_tokens = []
    for_rows = {}
    for name, item in sorted(given.items()):
        if name in _WITHOUT_EFFECT or isinstance(item, int | float | str) or getattr(item, "ndim", 1) == 0:
            continue
        if not isinstance(item, Tensor):
            return f"its {name} may differ from row to row"
        if item.requires_grad and torch.is_grad_enabled():
            return f"each row of its {name} needs a gradient of its own"
        if name == "inputs_embeds":
            for_tokens.append(_hash_of(item.flatten(2)))
        elif is_for_each_token(name) and item.shape[-2:] in (shape, (1, shape[1])):
            for_tokens.append(item)
        elif item.numel():
            for_rows[name] = _hash_of(item.reshape(len(item), -1))
    copies = on_the_host(*for_tokens, *for_rows.values())
    # A model with images may have several positions for a token.
    planes = [plane for each in copies[: len(for_tokens)] for plane in each.reshape(-1, *each.shape[-2:])]
    for name, entries in zip(for_rows, copies[len(for_tokens) :], strict=True):
        placeholder = getattr(config, "video_token_id" if "video" in name else "image_token_id", None)
        if (counts := _entries_for_each_row(len(entries), given, shape[0], placeholder)) is None:
            return "it is not clear which of its images or other inputs belong to which row"
        planes.append(
            torch.stack([(each * _factors(len(each))).sum() for each in entries.split(counts)])[:, None]
        )
    pairs = zip(planes, _factors(len(planes) + 2)[2:], strict=True)
    return sum(
        (plane.long() * factor for plane, factor in pairs),
        torch.zeros(shape, dtype=torch.int64, device="cpu"),
    )


def with_columns(identities: Tensor) -> Tensor:
    """Tell tokens apart that stand in different columns."""
    return identities + torch.arange(identities.shape[1], device="cpu") * _factors(1)


def with_spans(identities: Tensor, spans: Tensor) -> Tensor:
    """Make the tokens of a span depend on all of it, since they see one another. Others have a span of -1."""
    slots = spans.long() + 1
    weighted = identities * _factors(identities.shape[1])
    sums = identities.new_zeros(len(identities), int(slots.max()) + 1).scatter_add_(1, slots, weighted)
    return identities + sums.gather(1, slots) * (slots > 0) * _factors(2)[1]


def _entries_for_each_row(
    entries: int, given: dict[str, Any], rows: int, placeholder: int | None
) -> list[int] | None:
    """Deal out images, or their patches, in step with the tokens that stand for them, or else evenly."""
    shares = [1] * rows
    if placeholder is not None and "input_ids" in given:
        placeholders = (on_the_host(given["input_ids"])[0] == placeholder).sum(1).tolist()
        shares = placeholders if any(placeholders) else shares
    if all(end * entries % sum(shares) == 0 for end in itertools.accumulate(shares)):
        return [share * entries // sum(shares) for share in shares]
    return [1] * rows if entries == rows else None


def _hash_of(tensor: Tensor) -> Tensor:
    """Hash the bits along the last dimension, on the tensor's device."""
    tensor = tensor.detach()
    if tensor.is_floating_point():
        tensor = tensor.to(torch.promote_types(tensor.dtype, torch.float32)).contiguous().view(torch.int32)
    return (tensor * _factors(tensor.shape[-1]).to(tensor.device)).sum(-1)


@functools.lru_cache(16)
def _factors(count: int) -> Tensor:
    """Return the first of one sequence of odd random numbers. Products with them wrap around."""
    source = torch.Generator().manual_seed(0)
    with torch.inference_mode(False):
        return 2 * torch.randint(2**62, (count,), generator=source, device="cpu") + 1
