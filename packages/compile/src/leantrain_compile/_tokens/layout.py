"""Work out which tokens of a batch are kept, and move tensors between the batch's shape and one row."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .._common.device import has_streams
from .._compat import assert_on_the_device


class Indices(NamedTuple):
    """Holds what a part needs of a layout. These are tensors alone, so that one graph serves all batches."""

    kept: Tensor  # Each token of the row has its place in the flattened batch here.
    sources: Tensor  # Each place of the batch has its token of the row here. Padding borrows one.


@dataclass
class Layout:
    """Says where a batch's examples lie.

    The row holds the real tokens in their order, and then the *leads*. A lead is the padding just before a
    row's first real token, from which a loss may predict that token.
    """

    shape: tuple[int, int]
    device: torch.device
    bounds: Tensor  # These divide the row into examples. Each lead counts as one.
    longest: int
    places: Tensor | None = None  # `Indices.kept` on the host, unless nothing is padded
    leads: int = 0
    has_holes: bool = False  # A row has padding between two real tokens.

    @classmethod
    def of_mask(cls, real: Tensor, device: torch.device) -> "Layout":
        shape = (real.shape[0], real.shape[1])
        lengths = real.sum(1)
        has_begun = real.cumsum(1) > 0
        is_lead = ~has_begun & real.roll(-1, 1)
        is_lead[:, -1] = False
        leads = is_lead.flatten().nonzero()[:, 0]
        places = None if real.all() else torch.cat([real.flatten().nonzero()[:, 0], leads])
        bounds = torch.cat([lengths.new_zeros(1), lengths[lengths > 0], torch.ones_like(leads)]).cumsum(0)
        has_holes = bool((has_begun[:, :-1] & ~real[:, :-1] & real[:, 1:]).any())
        return cls(shape, device, bounds, int(lengths.max()), places, len(leads), has_holes)

    @classmethod
    def of_positions(cls, positions: Tensor, shape: tuple[int, int], device: torch.device) -> "Layout":
        """Begin an example wherever positions do not count on, as transformers does."""
        begins = torch.ones(shape, dtype=torch.bool, device="cpu")
        begins[:, 1:] = positions.diff() != 1
        end = torch.tensor([begins.numel()], device="cpu")
        return cls.of_bounds(torch.cat([begins.flatten().nonzero()[:, 0], end]), shape, device)

    @classmethod
    def of_bounds(
        cls, bounds: Tensor, shape: tuple[int, int], device: torch.device, longest: int | None = None
    ) -> "Layout":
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
        return cls(shape, device, bounds, longest)

    def of_some_rows(self, rows: range) -> "Layout":
        shape = (len(rows), self.shape[1])
        if self.places is None:
            bounds = self.bounds.cpu() - rows.start * shape[1]
            return self.of_bounds(bounds[(bounds >= 0) & (bounds <= shape[0] * shape[1])], shape, self.device)
        real = torch.zeros(self.slots, dtype=torch.bool, device="cpu")
        real[self.places[: self.tokens - self.leads]] = True
        return self.of_mask(real.view(self.shape)[rows.start : rows.stop], self.device)

    @property
    def slots(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def tokens(self) -> int:
        return self.slots if self.places is None else len(self.places)

    @property
    def is_packed(self) -> bool:
        """Tell whether a row of the batch holds several examples."""
        return self.places is None and len(self.bounds) > self.shape[0] + 1

    @property
    def served(self) -> tuple[Tensor, Tensor]:
        """Return, on the host, the places whose outputs are computed, and the token of the row for each."""
        tokens = torch.arange(self.tokens, device="cpu")
        return tokens if self.places is None else self.places, tokens

    @property
    def lead_places(self) -> Tensor:
        return self.served[0][self.tokens - self.leads :]

    def is_wrong(self, *, has_exact_leads: bool) -> Tensor:
        """Mark, on the host and in the batch's shape, the places whose outputs are not the padded batch's."""
        marks = torch.ones(self.slots, dtype=torch.bool, device="cpu").index_fill_(0, self.served[0], False)
        return marks.index_fill_(0, self.lead_places, not has_exact_leads).view(self.shape)

    @functools.cached_property
    def kept(self) -> Tensor:
        assert self.places is not None
        return self.sent(self.places)

    @functools.cached_property
    def indices(self) -> Indices:
        sources = torch.zeros(self.slots, dtype=torch.int64, device="cpu").index_copy_(0, *self.served)
        sources = sources.view(self.shape)
        # A hybrid zeroes its padding before a projection and a convolution. So padding on the left borrows
        # from the row's lead, which was zeroed too. All other padding borrows from the first token.
        rows = self.lead_places // self.shape[1]
        columns = self.lead_places % self.shape[1]
        borrowed = torch.arange(self.shape[1], device="cpu").clamp(min=columns[:, None])
        sources[rows] = sources[rows].gather(1, borrowed)
        return Indices(self.kept, self.sent(sources))

    @functools.cached_property
    def bounds_on_the_device(self) -> Tensor:
        return self.sent(self.bounds.int())

    def sent(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, non_blocking=has_streams(self.device))

    def spread(self, tokens: Tensor) -> Tensor:
        """Put the row's tokens in their places of the flattened batch, between zeros."""
        zeros = tokens.new_zeros(self.slots, *tokens.shape[1:])
        return zeros.index_copy_(0, self.kept.to(tokens.device), tokens)

    def narrow(self, tensor: Tensor, *, is_flat: bool) -> Tensor:
        """Return the kept tokens of a tensor that is (rows or 1, length, ...), or else flat."""
        if self.places is None and (is_flat or self.shape[0] == 1):
            return tensor
        row = tensor if is_flat else tensor.expand(self.shape[0], *tensor.shape[1:]).flatten(0, 1)[None]
        # Dynamo would compile again for a view.
        return (
            row.clone()
            if self.places is None
            else row.index_select(0 if is_flat else 1, self.kept.to(row.device))
        )

    def widen(self, tensor: Tensor) -> Tensor:
        """Undo `narrow`, with zeros for the padding. Any other tensor is returned as it is."""
        is_row = tensor.shape[:2] == (1, self.tokens)
        if tensor.shape[:2] == self.shape or not (is_row or tensor.shape[:1] == (self.tokens,)):
            return tensor
        tokens = tensor.squeeze(0) if is_row else tensor
        if self.places is not None:
            tokens = self.spread(tokens)
        return tokens.unflatten(0, self.shape) if is_row else tokens
