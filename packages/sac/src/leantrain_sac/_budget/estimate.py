"""Estimate a step's memory from the size of its batch alone, for as long as there is no profile.

The estimates are rough, and serve only to tell a roomy budget from a tight one.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._common.prediction import predicted_device
from .._memory.persistent import gradient_bytes, weights_of
from .._tiling.attention import is_eager_attention
from .._tiling.scans import may_scan

# These are multiples of the inputs and outputs of a block's linear layers. With every block recomputed, a ViT
# works in 1.1 of them, a Llama in 1.5 and GPT-2 in 2.3. Precautions cost little on many tokens, and on few
# they cost the host's time, so there the estimate is a closer one.
_WORKING_ON_FEW_TOKENS = 1.8
_WORKING = 3.5
_MANY_TOKENS = 2048
_KEPT_BY_PLAIN_AUTOGRAD = 6
_WIDTHS_OF_OTHER_LAYERS = 8  # This stands for a convolution or a stack of experts, in inputs of the block.
_FEWEST_WIDTHS = 8
# Eager attention keeps about so many bytes for each pair of tokens: two copies in fp32 for each of 16 heads.
_BYTES_PER_SCORE = 128
_COPIES_OF_THE_SCORES = 5  # Its backward works in so many.
_WIDTHS_OF_A_SCAN = 100  # Qwen3.5 needs about 50 without its kernels, and Mamba 160.
_COPIES_OF_THE_LOGITS = 4
_FIRST_LAYERS = 8  # A model's first layers may make its hidden states so many times as large as its input.


class ModelFacts(NamedTuple):
    """Holds what the options need to know of a model, on one device."""

    device: torch.device
    blocks: int
    block_weights: int  # These are the bytes of the largest block's parameters.
    linear_features: int  # This is the most that a block's linear layers have, inputs and outputs together.
    other_layers: int
    width: int  # This is the commonest size of the blocks' weights, which is that of the hidden states.
    itemsize: int
    gradients: int
    gradients_in_fp32: int
    largest_gradient: int
    classes: int
    has_a_language_head: bool
    usual_chunk_bytes: int | None  # A chunked head takes so much by itself. Any other has None.
    is_sharded: bool
    heads_with_scores: int = 0  # A block makes a square of scores for so many heads.
    has_scans: bool = False

    @classmethod
    def of(cls, model: nn.Module, blocks: Sequence[nn.Module], device: torch.device) -> "ModelFacts":
        inside = {parameter for block in blocks for parameter in weights_of(block)}
        # The tallest matrix outside the blocks is the vocabulary's, if the model has one.
        heights = [len(each) for each in weights_of(model) if each.ndim == 2 and each not in inside]
        kinds = {kind for module in model.modules() for kind in type(module).__mro__}
        # docs/architecture.md describes this method, by which leantrain-head offers its chunks.
        heads = [getattr(module, "_leantrain_usual_chunk_bytes", None) for module in model.modules()]
        sizes = Counter(size for weight in inside for size in weight.shape if size > 1)
        trained = [weight for weight in weights_of(model) if gradient_bytes([weight], device)]
        return cls(
            device,
            len(blocks),
            max((sum(p.numel() * p.itemsize for p in weights_of(block)) for block in blocks), default=0),
            max(map(_linear_features, blocks), default=0),
            max((sum(each.ndim > 2 for each in weights_of(block)) for block in blocks), default=0),
            max(sizes, key=lambda size: (sizes[size], size), default=1),
            max((weight.itemsize for weight in inside if weight.is_floating_point()), default=4),
            gradient_bytes(trained, device),
            sum(gradient_bytes([weight], device) * max(1, 4 // weight.itemsize) for weight in trained),
            max((weight.numel() * weight.itemsize for weight in trained), default=0),
            max(heights, default=0),
            any(name.rpartition(".")[2] == "lm_head" for name, _ in model.named_modules()),
            next((usual(device) for usual in heads if usual is not None), None),
            any("fsdp" in kind.__module__ for kind in kinds),
            max(
                (_heads_with_scores(each, device) for block in blocks for each in block.modules()), default=0
            ),
            any(may_scan(each) for block in blocks for each in block.modules()),
        )


def _heads_with_scores(module: nn.Module, device: torch.device) -> int:
    # torch's lean kernel for a CPU needs values as wide as the keys.
    has_two_widths = getattr(module, "qk_head_dim", 0) > getattr(module, "v_head_dim", math.inf)
    if is_eager_attention(module) or (has_two_widths and predicted_device(device).type == "cpu"):
        return int(getattr(getattr(module, "config", None), "num_attention_heads", 1))
    return 0


def _linear_features(block: nn.Module) -> int:
    features = 0
    for module in block.modules():
        own = [each for each in module.parameters(recurse=False) if not nn.parameter.is_lazy(each)]
        # A quantised or flattened weight has another shape than its layer.
        if isinstance(module, nn.Linear):
            features += module.in_features + module.out_features
        else:
            features += sum(sum(weight.shape) for weight in own if weight.ndim == 2)
    return features


class Estimate(NamedTuple):
    """Holds the parts of a step's peak in bytes, with every block recomputed. Options lower them."""

    model: ModelFacts
    tokens: int
    length: int
    hidden: int  # This is the size of one block's input.
    linear: int  # This is the size of the inputs and outputs of one block's layers.
    gradients: int  # These exist while all inputs are kept.
    inputs: int
    working: int
    loss: int
    scores_and_scans: int = 0  # Tiles leave next to nothing of this part of `working`.

    @classmethod
    def of(cls, model: ModelFacts, shape: tuple[int, ...], size: int, gradients: int = 0) -> "Estimate":
        """Estimate from the shape and the bytes of the first block's input."""
        tokens = math.prod(shape[:-1])
        logits = tokens * model.classes * torch.float32.itemsize
        chunk = model.usual_chunk_bytes
        loss = _COPIES_OF_THE_LOGITS * logits if chunk is None else min(chunk, _COPIES_OF_THE_LOGITS * logits)
        length = shape[-2] if len(shape) == 3 else 1
        widths = model.linear_features / max((*shape[-1:], 1)) if len(shape) < 4 else 0
        linear = int(size * max(_FEWEST_WIDTHS, widths + _WIDTHS_OF_OTHER_LAYERS * model.other_layers))
        working = int(linear * (_WORKING if tokens >= _MANY_TOKENS else _WORKING_ON_FEW_TOKENS))
        more = _COPIES_OF_THE_SCORES * torch.float32.itemsize * model.heads_with_scores * tokens * length
        more += _WIDTHS_OF_A_SCAN * size * model.has_scans
        return cls(
            model, tokens, length, size, linear, gradients, model.blocks * size, working + more, loss, more
        )

    def peak_in_the_blocks(self) -> int:
        # Backward frees the inputs as it makes the gradients.
        return max(self.gradients + self.inputs, self.model.gradients) + self.working

    def peak_in_the_loss(self) -> int:
        return self.gradients + self.inputs + self.loss

    def peak(self) -> int:
        return max(self.peak_in_the_blocks(), self.peak_in_the_loss())

    def with_peaks(self, in_the_blocks: int, in_the_loss: int) -> "Estimate":
        """Return an estimate with these peaks, which a profile of a smaller batch has predicted."""
        working = in_the_blocks - self.peak_in_the_blocks() + self.working
        return self._replace(working=working, loss=in_the_loss - self.peak_in_the_loss() + self.loss)

    def beside_activations(self) -> int:
        """Return the gradients, and the copy of each weight that autocast may keep."""
        return self.model.gradients + self.model.blocks * self.model.block_weights

    def plain_activations(self) -> int:
        return (
            self.model.blocks
            * (_KEPT_BY_PLAIN_AUTOGRAD * self.linear + max(self.scores(), self.scores_and_scans))
            + self.loss
        )

    def scores(self) -> int:
        """Return what one block keeps if its attention is eager."""
        return _BYTES_PER_SCORE * self.tokens * self.length


def guess_the_peak(facts: ModelFacts, main: Tensor) -> int:
    """Guess generously what a batch with this largest input takes, with every block recomputed."""
    tokens = main.numel()
    if main.is_floating_point():
        tokens = max(_FIRST_LAYERS * tokens // facts.width, math.prod(main.shape[:-1]) * (main.ndim <= 3))
    shape = (len(main), tokens // max(1, len(main)), facts.width)
    estimate = Estimate.of(facts, shape, math.prod(shape) * facts.itemsize)
    # A GPU that runs out of memory in eager attention gets a second try, but a host kills the process.
    return estimate.peak() + (estimate.scores() if facts.device.type == "cpu" else 0)
