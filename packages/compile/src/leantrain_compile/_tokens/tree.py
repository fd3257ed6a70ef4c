"""Lay out a batch so that each distinct prefix lies in the row once.

The examples are sorted, so that each has its longest common prefix with the one before it. It adds only the
rest of its tokens to the row. Those are its queries, and its keys are all of its tokens, wherever they lie.
"""

import functools
import itertools
import operator
from dataclasses import dataclass

import torch
from torch import Tensor

from .layout import Layout

# Sharing fewer of the tokens, such as the first of each row, would not pay for gathering the keys.
_LEAST_SHARED = 1 / 32


@dataclass(kw_only=True)
class Tree(Layout):
    """Its `bounds` divide the row into the examples' queries. An example that repeats another has none."""

    unshared: Layout
    tokens_of_unshared: Tensor  # Each token of the unshared row has its token of this row here.
    keys: Tensor  # These are the tokens of each example, end to end.
    key_bounds: Tensor
    most_keys: int

    @classmethod
    def of(cls, unshared: Layout, identities: Tensor) -> "Tree | None":
        """Return None if too little is shared."""
        places = unshared.served[0]
        flat = identities.flatten()[places].tolist()
        first_lead = unshared.tokens - unshared.leads
        spans = itertools.pairwise(unshared.bounds.tolist())
        examples = sorted(
            (start >= first_lead, flat[start:end], start) for start, end in spans if start < end
        )
        commons = [0] + [_common_length(a[1], b[1]) * (a[0] == b[0]) for a, b in itertools.pairwise(examples)]
        if not _LEAST_SHARED * len(flat) <= sum(commons) < len(flat) - unshared.shape[0]:
            return None

        kept: list[int] = []
        path: list[int] = []
        keys: list[int] = []
        tokens = [0] * len(flat)
        bounds = [0]
        key_bounds = [0]
        leads = 0
        for (is_lead, example, start), common in zip(examples, commons, strict=True):
            end = start + len(example)
            path[common:] = range(len(kept), len(kept) + len(example) - common)
            kept += range(start + common, end)
            tokens[start:end] = path
            if common < len(example):
                keys += path
                bounds.append(len(kept))
                key_bounds.append(len(keys))
                leads += is_lead
        tensor = functools.partial(torch.tensor, device="cpu")
        return cls(
            unshared.shape,
            unshared.device,
            tensor(bounds),
            max(map(operator.sub, bounds[1:], bounds)),
            places[tensor(kept)],
            leads,
            unshared.has_holes,
            unshared=unshared,
            tokens_of_unshared=tensor(tokens),
            keys=tensor(keys),
            key_bounds=tensor(key_bounds),
            most_keys=max(map(operator.sub, key_bounds[1:], key_bounds)),
        )

    @property
    def served(self) -> tuple[Tensor, Tensor]:
        return self.unshared.served[0], self.tokens_of_unshared

    @property
    def lead_places(self) -> Tensor:
        return self.unshared.lead_places

    @property
    def crosses_columns(self) -> bool:
        copies, originals = self.copies % self.shape[1]
        return not copies.equal(originals)

    @functools.cached_property
    def copies(self) -> Tensor:
        """Hold, on the host, the places that are not kept but shared, above the places that they copy."""
        assert self.places is not None
        places, tokens = self.served
        pairs = torch.stack([places, self.places[tokens]])
        return pairs[:, pairs[0] != pairs[1]]

    @functools.cached_property
    def _sources_or_zero(self) -> Tensor:
        places, tokens = self.served
        return self.sent(torch.full((self.slots,), self.tokens, device="cpu").index_copy_(0, places, tokens))

    def spread(self, tokens: Tensor) -> Tensor:
        """Its backward sums the gradients of a token's copies."""
        with_zero = torch.cat([tokens, tokens.new_zeros(1, *tokens.shape[1:])])
        return with_zero.index_select(0, self._sources_or_zero.to(tokens.device))


def _common_length(first: list[int], second: list[int]) -> int:
    differences = itertools.compress(itertools.count(), map(operator.ne, first, second))
    return next(differences, min(len(first), len(second)))
