"""Run the user's step under given settings, on all ranks alike, and measure it."""

import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn

from .._blocks.block import (
    Attachment,
    attach,
    attachment_of,
    limit_chunks,
    recorded_by,
)
from .._budget.estimate import ModelFacts
from .._budget.profile import Profile, Settings
from .._budget.recorder import StepRecorder
from .._compat import compilation_suspended, graphs_compiled
from .._memory.peak import PeakMeter
from .._policy import Policy
from .._policy.operators import shapes_of
from .._predicting.meter import MetaMeter
from .groups import PlannedGroups

_Item = TypeVar("_Item")


def gather(item: _Item, group: "dist.ProcessGroup | None") -> list[_Item]:
    if not (dist.is_available() and dist.is_initialized()):
        return [item]
    items = [item] * dist.get_world_size(group)
    dist.all_gather_object(items, item, group)
    return items


class Runner:
    """Runs the user's step under settings for each block and the loss.

    All ranks get the profile of the one that took most, so they decide alike and their steps stay together.
    """

    def __init__(
        self,
        model: nn.Module,
        blocks: list[nn.Module],
        step: Callable[[], object],
        reset: Callable[[], None],
        group: "dist.ProcessGroup | None",
        meter: MetaMeter | None,
    ) -> None:
        self._meter = meter
        self.model = model
        self.blocks = blocks
        self.group = group
        self.peaks: dict[Settings, int] = {}
        self.is_compiled = False
        self.first_input: tuple[tuple[int, ...], int] = (), 0
        self._step = step
        self._reset = reset
        parameters = [
            *(parameter for block in blocks for parameter in block.parameters()),
            *model.parameters(),
        ]
        self.facts = ModelFacts.of(model, blocks, parameters[0].device if parameters else torch.device("cpu"))

    def measure(self, settings: Settings) -> Profile:
        """Run the step as training would."""
        profile = self.measure_in_groups(settings, [])
        if not self.peaks:
            attachments = filter(None, map(attachment_of, self.blocks))
            self.is_compiled = not any(gather(any(each.eager_calls for each in attachments), self.group))
        self.peaks[settings] = profile.peak
        return profile

    def measure_in_groups(self, settings: Settings, groups: Sequence[PlannedGroups]) -> Profile:
        graphs = graphs_compiled()
        profile = self._run(settings, groups)
        if any(gather(graphs_compiled() > graphs, self.group)):
            profile = self._run(settings, groups)  # Compiling has allocated memory too.
        return profile

    def has_other_ranks(self) -> bool:
        return dist.is_available() and dist.is_initialized() and dist.get_world_size(self.group) > 1

    def try_to_measure(self, settings: Settings) -> Profile | None:
        """Return None if the device runs out. With other ranks waiting in a collective, that has to raise."""
        try:
            return self.measure(settings)
        except torch.OutOfMemoryError:
            if self.has_other_ranks():
                raise
            return None

    def log(self, settings: Settings) -> Profile:
        """Run the step eagerly, to see the operators of each block."""
        return self._run(settings, logs=True)

    def _run(
        self, settings: Settings, groups: Sequence[PlannedGroups] = (), *, logs: bool = False
    ) -> Profile:
        self._reset()
        chunk_bytes = settings[-1] if isinstance(settings[-1], int) else None
        meter = self._meter or PeakMeter(self.facts.device)
        recorder: StepRecorder
        indices = {block: index for index, block in enumerate(self.blocks)}

        def begin_call(block: nn.Module, inputs: list[torch.Tensor]) -> None:
            if inputs and not self.first_input[1]:
                self.first_input = shapes_of(inputs)[0], inputs[0].numel() * inputs[0].itemsize
            index = indices[block]
            recorder.begin_call(index, block, inputs, settings[index], is_compiled=self.is_compiled)

        for block, policy in zip(self.blocks, settings, strict=False):
            new_log = (lambda: recorder.new_log()) if logs else None
            attachment = (
                Attachment(policy, planned=True, new_log=new_log) if isinstance(policy, Policy) else None
            )
            # With a size, even a block without a policy has the class and the graph that `apply` gives it.
            attach(block, attachment, sys.maxsize)
        limit_chunks(self.blocks, chunk_bytes)
        for each in groups:
            each.install()
        with compilation_suspended() if logs else nullcontext(), meter.running():
            recorder = StepRecorder(meter, self.facts.device)
            with recorded_by(begin_call, recorder.end_call):
                self._step()
        profiles = gather((recorder.profile(chunk_bytes), recorder.had_backward), self.group)
        if logs and not all(had_backward for _, had_backward in profiles):
            raise ValueError(
                "No backward pass went through these blocks. step must call them with gradients enabled, "
                "and then call backward()."
            )
        return max((profile for profile, _ in profiles), key=lambda profile: profile.peak)
