"""Predict a holder's memory and time from what one row takes, and find the fastest groups of rows that fit.

Unlike the other options, this one needs no profile of the whole batch, which might never fit.
"""

import math

from .._common.device import is_accelerator
from .._common.prediction import predicted_device
from .._grouping.measuring import RowMemory
from .._grouping.replay import Groups
from .._policy import Policy
from .estimate import Estimate, ModelFacts
from .options import precautions
from .profile import RECOMPUTE_ALL

# Whatever its size, a group costs each block the host's time, as so many FLOPs of the device, and a pass over
# the block's weights, as so many tokens.
_HOST_FLOPS = {False: 5e7, True: 1e11}
_WEIGHT_TOKENS = {False: 32, True: 256}
_HOST_TIME_UNDER_A_POLICY = 3
WORTH_A_CHANGE = 0.25  # Groups must save so many forward passes to replace other options that fit.
_CLEAR_GAIN = 1.5  # Blocks inside a group are recomputed by choice only if that is so many times as fast.
_PASSES = 4  # These are two forward passes, and a backward that takes as long as both.
# A few additions in 16 bits lose next to nothing. For more, sums in fp32 may take this share of the room.
_MOST_16_BIT_SUMS = 4
_SHARE_FOR_FP32_SUMS = 0.25


class GroupModel:
    """Holds what is known of one call of a holder.

    A *room* is what is left for one group, beside gradients and beside all that the whole batch holds.
    """

    def __init__(self, row: RowMemory, rows: int, blocks: int, model: ModelFacts) -> None:
        self.row = row
        self.rows = rows
        self._blocks = blocks
        self._model = model
        # Each group makes a weight's gradient before that is added to the sum.
        self.fixed = row.fixed + min(model.largest_gradient, model.block_weights // 2)
        self._temporaries = 2 * row.largest + 2 * max(call.input for call in row.calls)

    def fastest(self, room: float, *, most_rows: int | None = None) -> Groups:
        """Return the fastest groups that fit, or else the leanest. `most_rows` fixes their size."""
        extra = self._model.gradients_in_fp32 - self._model.gradients
        for in_fp32 in (True, False) if 0 < extra <= _SHARE_FOR_FP32_SUMS * room else (False,):
            offers = [
                self._largest(room - in_fp32 * extra, count, most_rows) for count in range(self._blocks + 1)
            ]
            fitting = [each for each in offers if each.rows >= (most_rows or 1)]
            best = min(fitting, key=self._cautious_time, default=self.leanest(most_rows or 1))
            if not in_fp32 or best.count_for(self.rows) > _MOST_16_BIT_SUMS:
                return best._replace(sums_in_fp32=in_fp32)
        return best

    def leanest(self, rows: int = 1) -> Groups:
        *settings, _ = precautions(self.estimate(rows), 0)
        return Groups(rows, tuple(each if isinstance(each, Policy) else None for each in settings))

    def peak(self, groups: Groups) -> int:
        """Predict what a group takes at most. No credit is given for more than recomputing."""
        # An embedding's gradient may be far larger than a block's, but comes when the blocks have freed all.
        at_the_end = self.row.fixed + self._model.largest_gradient
        return max(self.fixed + groups.rows * self._for_each_row(groups.policies or ()), at_the_end)

    def added_passes(self, groups: Groups) -> float:
        """Predict the time that groups add to plain autograd's, in forward passes."""
        calls = self.row.calls
        share = sum((groups.policies or ())[call.block] is not None for call in calls) / len(calls)
        is_fast = is_accelerator(predicted_device(self._model.device))
        host = _HOST_FLOPS[is_fast] * len(calls) * (1 + (_HOST_TIME_UNDER_A_POLICY - 1) * share)
        for_each_group = host / max(1, self.row.flops) + _WEIGHT_TOKENS[is_fast] / self.row.tokens
        return (_PASSES + share) * (1 + for_each_group * groups.count_for(self.rows) / self.rows) - (
            _PASSES - 1
        )

    def estimate(self, rows: int, gradients: int = 0, peak_of_a_row: float = math.inf) -> Estimate:
        """Estimate the holder alone on so many rows, with every block recomputed.

        Without a measured peak, this is a bound.
        """
        row = self.row
        shape = (rows * row.shape[0], *row.shape[1:])
        # The gradients of the embeddings and of the first block come only after the blocks' peak.
        earlier = max(0, self._model.gradients - self._model.largest_gradient - self._model.block_weights)
        facts = self._model._replace(blocks=self._blocks, gradients=earlier)
        estimate = Estimate.of(facts, shape, rows * row.calls[0].input, gradients)
        inputs = sum(call.input for call in row.calls)
        working: float = row.outside + max(call.saved for call in row.calls) + self._temporaries
        working = min(working, max(0, peak_of_a_row - inputs))
        return estimate._replace(inputs=rows * inputs, working=row.fixed + int(rows * working), loss=0)

    def in_single_rows(self) -> Estimate:
        """Estimate the whole step, loss included, with one row in each group."""
        row = self.row
        whole = Estimate.of(self._model, (self.rows * row.shape[0], *row.shape[1:]), 0)
        return self.estimate(1, self._model.gradients + 2 * self.rows * row.kept)._replace(loss=whole.loss)

    def _cautious_time(self, groups: Groups) -> float:
        """The FLOPs of recomputing are certain, and the host's time that larger groups save is a guess."""
        return (_PASSES - 1 + self.added_passes(groups)) * (_CLEAR_GAIN if any(groups.policies or ()) else 1)

    def _for_each_row(self, policies: tuple[Policy | None, ...]) -> int:
        recomputed = [call for call in self.row.calls if policies[call.block] is not None]
        kept = sum(call.saved for call in self.row.calls if policies[call.block] is None)
        inputs = sum(call.input for call in recomputed)
        inside = inputs + max(kept, max((call.saved for call in recomputed), default=0))
        return self.row.outside + inside + self._temporaries

    def _largest(self, room: float, recomputed: int, most_rows: int | None) -> Groups:
        """Return the largest groups that fit if so many of the first blocks are recomputed."""
        groups = Groups(
            1, tuple(RECOMPUTE_ALL if index < recomputed else None for index in range(self._blocks))
        )
        fitting = min(
            (room - self.fixed) / self._for_each_row(groups.policies or ()), most_rows or -(-self.rows // 2)
        )
        if fitting < 1:
            return groups._replace(rows=0)
        # Groups of one size are as fast as the largest that fit, and take less.
        count = math.ceil(self.rows / int(fitting))
        return groups._replace(rows=int(fitting) if most_rows else math.ceil(self.rows / count))
