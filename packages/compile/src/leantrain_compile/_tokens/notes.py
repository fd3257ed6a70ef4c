"""Pass on what the model knows of a call and its backbone does not, and read the device once for both."""

import threading
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import never_traced

LABELS = ("labels", "shift_labels")


class _Notes(threading.local):
    """Holds what is known of the present call. DataParallel runs its replicas in threads."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.labels: dict[str, Tensor] = {}
        self.has_come_through_the_model = False
        self.for_rows: list[str] = []  # These arguments have a whole number for each row, as targets may.
        self.wanted: list[Tensor] = []  # These come along with the next read.
        self.copies: list[tuple[Tensor, Tensor]] = []  # Each tensor stands beside its copy on the host.


notes = _Notes()


class NoteLabels:
    """This pre-hook stands on the model, since its backbone sees no labels."""

    shares_prefixes = True

    @never_traced
    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        notes.clear()
        notes.has_come_through_the_model = True
        notes.labels = {name: kwargs[name] for name in LABELS if isinstance(kwargs.get(name), Tensor)}
        notes.for_rows = [
            name
            for name, each in kwargs.items()
            if isinstance(each, Tensor)
            and each.ndim == 1
            and not each.is_floating_point()
            and name != "logits_to_keep"
        ]
        given = dict(zip(("input_ids",), args, strict=False)) | kwargs
        will_be_read = source_of_the_layout(given) is not None or (
            self.shares_prefixes and has_several_examples(given)
        )
        labels = [each for each in notes.labels.values() if not each.is_floating_point()]
        if labels and will_be_read:
            expect_a_read_of(given)
            for each, copy in zip(labels, on_the_host(*labels), strict=True):
                if copy is not each:
                    vars(each)["_leantrain_on_host"] = copy  # This spares chunk_head a read of its own.


def source_of_the_layout(given: dict[str, Any]) -> Tensor | None:
    source = given.get("attention_mask")
    if source is None and given.get("cu_seq_lens_q") is None:
        source = given.get("position_ids")
    return source if isinstance(source, Tensor) and source.ndim == 2 else None


def has_several_examples(given: dict[str, Any]) -> bool:
    """Tell, without a read, whether a batch may have prefixes to share."""
    inputs = next(
        (given[name] for name in ("input_ids", "inputs_embeds") if given.get(name) is not None), None
    )
    may_be_packed = given.get("attention_mask") is None and given.get("position_ids") is not None
    return isinstance(inputs, Tensor) and (len(inputs) > 1 or may_be_packed)


def is_for_each_token(name: str) -> bool:
    """Tell whether an argument of this name has a number for each token, which says what the token is."""
    return name in ("input_ids", "position_ids") or name.endswith("token_type_ids")


def expect_a_read_of(given: dict[str, Any]) -> None:
    items = [each for name, each in given.items() if is_for_each_token(name) or name == "cu_seq_lens_q"]
    notes.wanted = [each for each in (source_of_the_layout(given), *items) if isinstance(each, Tensor)]


def on_the_host(*tensors: Tensor) -> list[Tensor]:
    """Copy tensors of integers in one transfer, since each transfer makes the host wait for the device."""
    copies = {id(tensor): copy for tensor, copy in notes.copies}
    if not all(tensor.is_cpu or id(tensor) in copies for tensor in tensors):
        asked = {id(tensor): tensor for tensor in (*tensors, *notes.wanted)}
        remote = [tensor for tensor in asked.values() if not tensor.is_cpu and id(tensor) not in copies]
        joined = torch.cat([tensor.flatten().to(remote[0].device, torch.int64) for tensor in remote]).cpu()
        for tensor, piece in zip(remote, joined.split([tensor.numel() for tensor in remote]), strict=True):
            copies[id(tensor)] = piece.view(tensor.shape)
            notes.copies.append((tensor, copies[id(tensor)]))
    return [copies.get(id(tensor), tensor) for tensor in tensors]
