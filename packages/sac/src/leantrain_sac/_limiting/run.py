"""Begin each pass on one device: count what is there, choose the rungs, and decide whether to watch."""

import time
from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._offloading.link import link_for
from .._policy.operators import tensors_in
from .._watching.watch import Watch
from .._weak import weakly
from .account import Account
from .between_steps import Evaluations, OptimizerSteps
from .budget import BudgetSpec
from .forecast import MOST_GENERATIONS, OFFLOADED, TILED, Batch, Choice, Experience, Shapes, all_covered
from .inputs import Inputs
from .passes import Pass, waiting_on
from .retry import Buffers, Undo
from .steps import Steps

_LONG, _MANY_TOKENS = 1024, 4096  # below both, tiles are too small to be worth their launches
_MOST_WORKING_WIDTHS = 128  # of a recomputed block. A Llama's has about 30.


class Run:
    """Holds all that a limit knows of its device."""

    def __init__(self, budget: BudgetSpec, device: torch.device) -> None:
        self.device, self._experience = device, Experience()
        self.account = Account(budget, device, self._experience.forget)
        self.steps = Steps(self.account, self._experience)
        self.after_a_graph_has_gone = weakly(self.steps.after_a_graph_has_gone)
        self._evaluations, self._optimizers = Evaluations(self.steps), OptimizerSteps(self.steps)
        self._buffers: Buffers | None = None  # unless a failed forward must not run again
        self._is_ready_to_train, self._last_number = False, -1
        self._has_tiled = False  # then a batch that is a little shorter may need tiles too

    def stop(self) -> None:
        self._optimizers.interrupt()
        self._optimizers.remove()
        self.steps.stop_watching()

    def is_up_to_date(self, inputs: Inputs, *, trains: bool) -> bool:
        """End what is over before another pass, and tell whether the last census still holds."""
        steps, residents = self.steps, self.account.residents
        self._optimizers.interrupt()
        # A loop that keeps each graph until the next exists would otherwise be one endless step.
        steps.settle(now=trains and not all(map(Pass.waits, steps.passes)))
        residents.catch_up()
        residents.note_batch(inputs.tensors)
        is_recent = time.monotonic() < residents.next_census and (self._is_ready_to_train or not trains)
        return bool(steps.passes) or (is_recent and residents.is_unchanged())

    def take_census(self, model: nn.Module, *, trains: bool, on_suspicion: bool = False) -> None:
        residents = self.account.residents
        before, self._is_ready_to_train = residents.level(), False
        # Amid another model's step, a census would take its activations for residents.
        levels = [each.level for each in self._of_other_models(waiting_on(self.device))]
        residents.take_census(model, min(levels, default=None))
        self.account.after_a_census(trains=trains)
        in_vain = on_suspicion and abs(residents.level() - before) < residents.gauge.noise
        self.steps.lookout.after_a_census(residents.level(), was_in_vain=in_vain)
        alone = not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1)
        self._buffers = Buffers(model) if alone and residents.gauge.is_exact else None
        self._is_ready_to_train = trains

    def evaluate(self, forward: Callable[[], Any], inputs: Inputs, model: Callable[[], nn.Module]) -> Any:
        if self.steps.passes:  # as DPO's reference, which is a part of the step
            return forward()
        peak = self._evaluations.forecast(inputs)
        if not Watch.current and self.steps.lookout.suspects_a_change(peak, self.account.residents.level()):
            self.take_census(model(), trains=False, on_suspicion=True)
            peak = self._evaluations.forecast(inputs)
        return (
            forward()
            if Watch.current or peak <= self.account.budget
            else self._evaluations.watch(forward, inputs)
        )

    def begin(self, inputs: Inputs, modes: Hashable, model: Callable[[], nn.Module]) -> Pass:
        account, steps, waiting = self.account, self.steps, waiting_on(self.device)
        gradients, gauge = account.residents.gradients_now(), account.residents.gauge
        place = sum(map(Pass.waits, steps.passes))
        family = modes, place, torch.is_autocast_enabled(self.device.type), account.residents.trained
        current = Pass(Batch.of(inputs, family, gradients > 0), inputs.shape, self.device)
        current.is_alone = not (steps.passes or Watch.current or self._of_other_models(waiting))
        current.reading = gauge.read() if gauge.is_exact else None
        self._prepare(current, waiting, gradients)
        revision = account.revision
        if steps.lookout.finds_more_residents(current):
            self.take_census(model(), trains=True, on_suspicion=True)
        if revision != account.revision:
            self._prepare(current, waiting, gradients)
        for each in waiting:
            if each.recording is not None:
                each.recording.is_followed = True
        self._last_number = current.number
        steps.add(current, watched=self._is_worth_watching(current))
        return current

    def _of_other_models(self, waiting: list[Pass]) -> list[Pass]:
        """Return the passes that have begun since our last one. Older ones belong to no step any more."""
        return [each for each in waiting if each.number > self._last_number]

    def _prepare(self, current: Pass, waiting: list[Pass], gradients: int) -> None:
        if current.reading is not None and self.account.residents.gauge.is_exact:
            current.level = current.reading.allocated
        elif Watch.current is not None and Watch.current.device == self.device:
            current.level = Watch.current.level()
        else:
            current.level = self.account.residents.level(gradients)
            if waiting:
                others = [each.level for each in self._of_other_models(waiting)]
                current.level = min(others, default=current.level) + sum(map(Pass.held, waiting))
        current.residents = current.level - gradients
        current.choice = self._choose(current, ())

    def forward(self, current: Pass, forward: Callable[[], Any]) -> Any:
        self.steps.in_forward = True
        try:
            outputs = forward()
        except BaseException:
            current.fail()
            raise
        else:
            self.account.residents.note_batch(tensors_in(outputs))
            current.follow_the_graph(outputs, self.after_a_graph_has_gone)
            self.steps.lookout.after_forward(current, outputs)
        finally:
            self.steps.in_forward, current.has_ended = False, True
            self.steps.settle()
        return outputs

    def size_up(self, current: Pass, hidden: Tensor, blocks: int) -> None:
        """Decide at the first block whether the pass may go below the floor, and whether it starts there."""
        if hidden.is_nested or hidden.ndim < 2 or not hidden.is_floating_point():
            return
        if self._has_tiled or hidden.shape[-2] >= _LONG or hidden.numel() >= _MANY_TOKENS * hidden.shape[-1]:
            current.lowest = OFFLOADED if link_for(self.device) is not None else TILED
            if (
                self._room(current)
                < (blocks + _MOST_WORKING_WIDTHS) * hidden.nbytes + self.account.residents.gradients
            ):
                current.safest = current.lowest

    def next_rung(self, current: Pass, block: int, inputs: Shapes) -> int:
        if not current.rungs:
            current.first_block = block
            # Only now is it known whether the blocks get more than the shapes showed, such as a mask.
            if current.choice is not None and not all_covered(inputs, current.choice.basis.first_inputs):
                current.choice = self._choose(current, inputs)
                if current.choice is None and current.recording is None:
                    self.account.watch_next(MOST_GENERATIONS)
            is_roomy = current.choice is not None and 2 * current.choice.peak < self._room(current)
            current.checks_calls = current.recording is not None or not is_roomy
        rung = current.next_rung(block, inputs)
        if rung is None:
            rung, current.choice = current.safest, None
            self.account.watch_next()
        current.rungs.append(rung)
        self._has_tiled |= rung >= TILED
        return rung

    def undo_for(self, current: Pass, arguments: list[Any], inputs: Inputs) -> Undo | None:
        """Return what lets the pass run again, if a safer choice exists and no other rank would wait."""
        if self._buffers is None or current.choice is None:
            return None
        return Undo(self._buffers, self.device, arguments, inputs.tensors)

    def _room(self, current: Pass) -> int:
        return 0 if self.steps.in_lockstep else self.account.room(current.residents)

    def _choose(self, current: Pass, first_inputs: Shapes) -> Choice | None:
        return self._experience.choose(current.batch, first_inputs, self._room(current))

    def _is_worth_watching(self, current: Pass) -> bool:
        if current.choice is None or self.account.watches_due:
            return True
        room = self.account.room(current.residents)
        return self._experience.would_learn(current.batch, current.choice, room)
