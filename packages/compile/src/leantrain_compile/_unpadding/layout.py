"""Work out where a batch's examples lie, and move tensors between its shape and one row."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._common.device import has_streams
from .._compat import assert_on_the_device


class Layout(NamedTuple):
    shape: tuple[int, int]  # of the batch as it was given
    real: Tensor | None  # the indices of the real tokens, unless all are real
    bounds: Tensor
    longest: int
    starts_late: bool = False  # a row has padding before a real token
    has_holes: bool = False  # and a real token before that

    @classmethod
    def of_mask(cls, mask: Tensor, device: torch.device) -> "Layout":
        real = mask.bool().cpu()
        lengths, openings = real.sum(1), real[:, 1:] & ~real[:, :-1]
        index = real.flatten().nonzero()[:, 0].to(device, non_blocking=has_streams(device))
        bounds = torch.cat([lengths.new_zeros(1), lengths[lengths > 0].cumsum(0)])
        has_holes = bool((openings.sum(1) + real[:, 0] > 1).any())
        shape = len(real), real.shape[1]
        return cls(
            shape, None if real.all() else index, bounds, int(lengths.max()), bool(openings.any()), has_holes
        )

    @classmethod
    def of_positions(cls, positions: Tensor, shape: tuple[int, int]) -> "Layout":
        """Begin an example wherever positions do not count on, as transformers does."""
        begins = torch.ones(shape, dtype=torch.bool)
        begins[:, 1:] = positions.cpu().diff() != 1
        bounds = torch.cat([begins.flatten().nonzero()[:, 0], torch.tensor([begins.numel()])])
        return cls.of_bounds(bounds, shape)

    @classmethod
    def of_bounds(cls, bounds: Tensor, shape: tuple[int, int], longest: int | None = None) -> "Layout":
        if bounds.is_cpu or longest is None:
            lengths = (bounds := bounds.cpu()).diff()
            if bounds[0] != 0 or bounds[-1] != shape[0] * shape[1] or lengths.min() < 0:
                raise ValueError(
                    f"cu_seq_lens_q must rise from 0 to the batch's {shape[0] * shape[1]} tokens; "
                    f"got {bounds.tolist()}."
                )
            longest = int(lengths.max())
        else:
            assert_on_the_device((bounds[-1] == shape[0] * shape[1]) & (bounds.diff().max() <= longest))
        return cls(shape, None, bounds, longest)

    @property
    def tokens(self) -> int:
        return self.shape[0] * self.shape[1] if self.real is None else len(self.real)

    def in_one_row(self, tensor: Tensor) -> Tensor:
        tokens = tensor.expand(self.shape[0], *tensor.shape[1:]).flatten(0, 1)
        return (tokens if self.real is None else tokens.index_select(0, self.real))[None]

    def as_given(self, output: Any, with_padding: Callable[[Tensor], Tensor]) -> Any:
        """Give each tensor of tokens in a model's output the batch's shape."""
        if isinstance(output, dict):
            for name in output:
                output[name] = self.as_given(output[name], with_padding)
        elif isinstance(output, tuple | list):
            return type(output)(self.as_given(each, with_padding) for each in output)
        elif isinstance(output, Tensor) and output.ndim > 2 and output.shape[:2] == (1, self.tokens):
            return with_padding(output.squeeze(0)).unflatten(0, self.shape)
        elif isinstance(output, Tensor) and output.shape[:1] == (self.tokens,):  # as a router's logits
            return with_padding(output)
        return output
