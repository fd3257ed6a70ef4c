"""Describe what one sweep over a linear head is asked to compute."""

from typing import NamedTuple

import torch


class Settings(NamedTuple):
    """Holds the non-tensor arguments of a sweep.

    Logits are ``softcap * tanh(scale * (x @ W.T + b) / softcap)``.
    """

    dtype: torch.dtype  # Plain PyTorch would have run the GEMMs in this dtype.
    ignore_index: int = -100
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    scale: float = 1.0
    softcap: float | None = None
    entropy: bool = False
    predict: bool = False
    chunk_bytes: int | None = None
    group: str | None = None  # This names the process group that shards the vocabulary.
    only_reports: bool = (
        False  # Entropy and the smoothed term are for metrics, and will hardly get a gradient.
    )


def suits_exponentials(settings: Settings) -> bool:
    """Tell whether a tile's gradient follows from its exponentials, without the logits themselves."""
    return settings.only_reports or not (settings.entropy or (settings.label_smoothing and settings.softcap))


SETTINGS_SCHEMA = (
    "ScalarType dtype, int ignore_index, float label_smoothing, float z_loss, float scale, float? softcap, "
    "bool entropy, bool predict, int? chunk_bytes, str? group, bool only_reports"
)
