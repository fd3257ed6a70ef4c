"""Other ways to get the mean cross-entropy of a linear head. Each takes hidden, weight and target."""

import functools
import importlib.util
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


def eager(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), target)


def chunk_list(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    chunks = [F.linear(part, weight) for part in hidden.chunk(8)]
    pairs = zip(chunks, target.chunk(8), strict=True)
    total = sum(F.cross_entropy(logits.float(), part, reduction="sum") for logits, part in pairs)
    return total / (target != -100).sum()


def torch_chunked(rows: int) -> Loss:
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=rows, chunking_method=None)
    return functools.partial(F.linear_cross_entropy, options=options)


def trl_kernel(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """As `add_fused_lm_head` calls it on a GPU."""
    from trl.kernels import ChunkedLogProbFunction

    counted = target != -100
    tile_columns, outputs = 32768, ("log_probs",)
    arguments = hidden[counted], weight, None, target[counted], 1.0, tile_columns, None, 1.0, outputs
    return -ChunkedLogProbFunction.apply(*arguments)[0].mean()


def installed_peers(device: torch.device) -> dict[str, Loss]:
    peers = {"eager": eager, "a list of 8 logit chunks": chunk_list, "`torch.compile`": torch.compile(eager)}
    if hasattr(F, "linear_cross_entropy"):
        for rows in (1024, 2048, 4096) if device.type == "cuda" else (128, 256, 512, 1024):
            peers[f"`F.linear_cross_entropy`, {rows} rows"] = torch_chunked(rows)
    if importlib.util.find_spec("trl"):
        peers["TRL's kernel" if device.type == "cuda" else "TRL's CPU path"] = trl_kernel
    if device.type == "cuda" and importlib.util.find_spec("liger_kernel"):
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss as Liger

        for name, loss in (("Liger", Liger()), ("Liger, fp32 accumulator", Liger(accum_dtype=torch.float32))):
            peers[name] = lambda hidden, weight, target, loss=loss: loss(weight, hidden, target)
    if device.type == "cuda" and importlib.util.find_spec("cut_cross_entropy"):
        from cut_cross_entropy import linear_cross_entropy as cut

        peers["Cut Cross-Entropy (drops small gradients)"] = cut
        peers["Cut Cross-Entropy, unfiltered"] = functools.partial(cut, filter_eps=None)
    return peers
