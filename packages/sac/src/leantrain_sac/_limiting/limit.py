"""Run the passes of one model: choose their rungs, decide which steps to watch, and learn from those."""

import functools
import itertools
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.hooks import RemovableHandle

from .. import _compat
from .._blocks.block import Attachment, follow, warn
from .._eager.call_log import CallLog
from .._policy.operators import tensors_in
from .account import Account
from .budget import BudgetSpec
from .forecast import FLOOR, LADDER, PLAIN, RECOMPUTE_ALL, Batch, Choice, Experience
from .recording import Recording
from .report import MemoryReport
from .retry import Undo, buffers_of
from .takeover import modules_around, take_over
from .watch import Watch

_MOST_GENERATIONS = 3
_MOST_CHOICES = 4096
_LARGER_EVALUATION = 1.25


class Pass:
    """Holds one forward of the model. It *waits* for as long as a backward through it may come."""

    def __init__(self, batch: Batch, shape: tuple[int, ...], residents: int, *, is_safest: bool) -> None:
        self.batch, self.shape, self.residents, self.is_safest = batch, shape, residents, is_safest
        self.choice: Choice | None = None
        self.recording: Recording | None = None
        self.rungs: list[int] = []
        self.first_block: nn.Module | None = None
        self.in_graph: Callable[[], object] | None = None  # returns None once the graph has gone
        self.had_backward = False

    def waits(self) -> bool:
        return not self.had_backward and self.in_graph is not None and self.in_graph() is not None

    def held(self) -> int:
        return (
            0 if self.choice is None else self.choice.basis.held + self.choice.basis.kept(self.choice.rungs)
        )

    def on_backward(self, _: Any) -> None:
        self.had_backward = not _compat.backward_keeps_the_graph()


class Limit:
    """Governs the blocks of one model."""

    def __init__(self, model: nn.Module, blocks: list[nn.Module], budget: BudgetSpec) -> None:
        self.model, self.blocks, self.budget = model, blocks, budget
        self.account: Account | None = None
        self._experience, self._choices = Experience(), dict[Any, Choice | None]()
        self._ladder = [None if policy is None else Attachment(policy, planned=True) for policy in LADDER]
        self._around: list[nn.Module] = []
        self._open: Pass | None = None
        self._in_model = self._in_lockstep = self._was_watched = self._evaluates = False
        self._step: list[Pass] = []  # those since the last moment at which none waited
        self._left_waiting: list[Pass] = []
        self._watch: Watch | None = None
        self._watches_due = self._largest_evaluation = 0
        self._optimizers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._hook: RemovableHandle | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy starts afresh. The model comes as state, because it holds this object.
        return Limit, (None, [], self.budget), {"model": self.model, "blocks": self.blocks}

    def release(self) -> None:
        self._stop_watching()
        if self._hook is not None:
            self._hook.remove()

    def report(self) -> MemoryReport:
        self._settle()
        if self.account is None:
            raise ValueError("The model has not run under its limit yet. Ask for the report after a step.")
        return self.account.report()

    def run_model(self, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if self._in_model or _compat.is_in_backward():
            return forward(*args, **kwargs)
        inputs = itertools.chain(self.model.parameters(), tensors_in((args, kwargs)))
        if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)):
            self._evaluates = True
            try:
                return self._evaluate(forward, args, kwargs)
            finally:
                self._evaluates = False
        current = self._begin(args, kwargs, is_safest=False)
        assert self.account is not None
        undo = None
        if self._can_retry and current.choice is not None:
            undo = Undo(self._buffers, self.account.residents.device, [*args, *kwargs.values()])
        try:
            return self._run_pass(current, forward, args, kwargs)
        except torch.cuda.OutOfMemoryError as error:
            if undo is None or all(rung == FLOOR for rung in current.rungs):
                error.args = (f"{error}\n{self.account.advice()}",)
                raise
        # Out here the traceback, and with it the failed pass's memory, is gone.
        warn("Out of memory, so this batch runs again with every block recomputed.")
        undo.restore()
        self._experience.forget()
        self.account.residents.next_census = 0
        return self._run_pass(self._begin(args, kwargs, is_safest=True), forward, args, kwargs)

    def _run_pass(self, current: Pass, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        assert self.account is not None
        self._in_model = True
        try:
            outputs = forward(*args, **kwargs)
        except BaseException:
            current.recording, current.in_graph = None, None
            raise
        else:
            self.account.residents.note_batch(tensors_in(outputs))
            if current.recording is not None:
                current.recording.end_pass()
        finally:
            self._in_model, self._open = False, None
            self._settle()
        return outputs

    def _evaluate(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run a pass without gradients. Nothing is to choose, but a larger one than before is checked."""
        tensors = tensors_in((args, kwargs))
        elements = sum(tensor.numel() for tensor in tensors)
        self._settle()
        if Watch.current or self._step or elements <= _LARGER_EVALUATION * self._largest_evaluation:
            return forward(*args, **kwargs)
        account = self._up_to_date(tensors, trains=False)
        residents = account.residents
        gradients = residents.gradients * residents.have_gradients()
        watch = self._start_watching(residents.read(0, gradients)[0] + gradients)
        try:
            outputs = forward(*args, **kwargs)
        finally:
            self._stop_watching()
        account.residents.note_batch(tensors_in(outputs))
        account.judge(watch.stretches, _largest_shape(tensors), was_safest=True, trains=False)
        self._largest_evaluation = elements
        return outputs

    def run_block(self, block: nn.Module, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if _compat.is_in_backward():
            raise RuntimeError(
                f"A {type(block).__name__} under limit_memory ran again in backward, inside a checkpoint of "
                "the model's own. Turn that checkpointing off: limit_memory recomputes what it has to."
            )
        if self._evaluates or not torch.is_grad_enabled():
            return call(*args, **kwargs)
        current = self._open
        # Some trainers call a part of the model. Then a pass ends where its first block comes again.
        if current is None or (not self._in_model and (block is current.first_block or current.had_backward)):
            current = self._begin(args, kwargs, is_safest=False)
        inputs = tensors_in((args, kwargs))
        size = sum(tensor.numel() * tensor.itemsize for tensor in inputs)
        current.rungs.append(rung := self._rung_of_next_call(current, block, size))
        attachment, recording = self._ladder[rung], current.recording
        if recording is not None:
            attachment = self._recorded(recording, block, inputs, size, rung)
        follow(block, attachment)
        try:
            outputs = call(*args, **kwargs)
        finally:
            follow(block, self._ladder[FLOOR])
        if recording is not None:
            assert self.account is not None
            self.account.residents.ledger.note(self.account.residents.ledger.storages(tensors_in(outputs)))
            recording.end_call(inputs, outputs)
        if current.in_graph is None:
            self._follow_the_graph(current, outputs)
        return outputs

    def _rung_of_next_call(self, current: Pass, block: nn.Module, size: int) -> int:
        if current.first_block is None:
            current.first_block = block
            # Only now is it known whether the blocks get more than the shapes showed, such as a mask.
            if current.choice is not None and size > current.choice.basis.calls[0].input_bytes:
                current.choice = self._choose(current, size)
                if current.choice is None and current.recording is None:
                    self._watches_due = _MOST_GENERATIONS
        if current.choice is None:
            return FLOOR
        index, calls = len(current.rungs), current.choice.basis.calls
        if (
            index < len(calls)
            and self.blocks[calls[index].block] is block
            and size <= calls[index].input_bytes
        ):
            return current.choice.rungs[index]
        current.choice, self._watches_due = None, max(self._watches_due, 1)
        return FLOOR

    def _recorded(self, recording: Recording, block: nn.Module, inputs: Any, size: int, rung: int) -> Any:
        """Begin a watched call, and return its attachment. A log tells what the other rungs would keep."""
        assert self.account is not None
        call = recording.begin_call(self.blocks.index(block), block, inputs, size, rung)
        call.is_compiled = _compat.is_compiled(block) or block in self._compiled
        recording.watch.sees_compiled_code |= call.is_compiled
        if rung != FLOOR or any(other.log and other.kind == call.kind for other in recording.calls):
            return self._ladder[rung]
        device = self.account.residents.device

        def new_log() -> CallLog:
            call.log = CallLog(device)
            return call.log

        return Attachment(RECOMPUTE_ALL, planned=True, new_log=new_log)

    def _follow_the_graph(self, current: Pass, outputs: Any) -> None:
        node = next((tensor.grad_fn for tensor in tensors_in(outputs) if tensor.grad_fn is not None), None)
        if node is not None:
            node.register_prehook(hook := functools.partial(Pass.on_backward, current))
            current.in_graph = weakref.ref(hook, lambda _: self._abandon())

    def _begin(self, args: Any, kwargs: dict[str, Any], *, is_safest: bool) -> Pass:
        self._open = None
        # A loop that keeps each graph until the next exists would otherwise be one endless step.
        self._settle(now=not all(each.waits() for each in self._step))
        tensors = tensors_in((args, kwargs))
        account = self._up_to_date(tensors, trains=True)
        residents, waiting = account.residents, [each for each in self._step if each.waits()]
        take_over(self._around)
        has_gradients = residents.have_gradients()
        gradients = residents.gradients * has_gradients
        held = sum(each.held() for each in (*waiting, *self._left_waiting) if each.waits())
        level, high_water = residents.read(held, gradients)
        if self._watch is not None:
            level = self._watch.level() - gradients
        if account.was_surprised(high_water):
            self._watches_due = max(self._watches_due, 1)
        device, flags = residents.device.type, [item for item in kwargs.items() if type(item[1]) is bool]
        modes = self.blocks[0].training, torch.is_autocast_enabled(device), len(waiting), residents.trained
        family = *modes, *flags, *((tensor.ndim, tensor.dtype) for tensor in tensors)
        sizes = *(size for tensor in tensors for size in tensor.shape), int(has_gradients)
        batch = Batch(family, sizes, sum(tensor.numel() for tensor in tensors))
        current = self._open = Pass(batch, _largest_shape(tensors), level, is_safest=is_safest)
        current.choice = self._choose(current, 0)
        if self._watch is None and Watch.current is None and self._is_worth_watching(current):
            self._start_watching(level + gradients)
        if self._watch is not None:
            current.recording = Recording(self._watch, batch, level)
            for each in waiting:
                if each.recording is not None:
                    each.recording.is_followed = True
        self._step.append(current)
        return current

    def _choose(self, current: Pass, first_input_bytes: int) -> Choice | None:
        assert self.account is not None
        if current.is_safest:
            return None
        room = 0 if self._in_lockstep else self.account.room(current.residents)
        key = current.batch, first_input_bytes, room
        if key not in self._choices:
            if len(self._choices) >= _MOST_CHOICES:
                self._choices.clear()
            self._choices[key] = self._experience.choose(*key)
        return self._choices[key]

    def _is_worth_watching(self, current: Pass) -> bool:
        assert self.account is not None
        if current.choice is None or self._watches_due:
            return True
        rungs, peak, basis = current.choice
        if max(rungs) == PLAIN and peak < 0.9 * self.account.room(current.residents):
            return False
        if not basis.is_near(current.batch):
            return max(rungs) > PLAIN or basis.rungs != rungs
        return basis.rungs != rungs and basis.generation < _MOST_GENERATIONS

    def _up_to_date(self, inputs: list[torch.Tensor], *, trains: bool) -> Account:
        """Return the account of the model's device, after a census if one is due."""
        account = self.account
        if account is not None:
            residents = account.residents
            if self._was_watched:
                self._was_watched = False
                residents.count_survivors()
            residents.note_batch(inputs)
            is_due = time.monotonic() >= residents.next_census or residents.trained != residents.which_train()
            if self._step or not (
                is_due or any(p.device != residents.device for p in residents.parameters[:1])
            ):
                return account
        owned = [*self.blocks[0].parameters(), *self.model.parameters(), *inputs]
        if account is None or account.residents.device != owned[0].device:
            account = self.account = Account(self.budget, owned[0].device)
            account.residents.note_batch(inputs)
            self._experience.forget()
        self._around, self._buffers = modules_around(self.model, self.blocks), buffers_of(self.model)
        self._compiled = {part for m in self._around if _compat.is_compiled(m) for part in m.modules()}
        alone = not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1)
        self._can_retry = alone and _can_run_out(owned[0].device)
        self._hook = self._hook or _compat.after_optimizer_steps(_weakly(self._after_optimizer_step))
        self._choices.clear()
        account.take_census(self.model, trains=trains)
        if not trains:
            account.residents.next_census = 0  # training has more to check
        self._watches_due = max(self._watches_due, 1)
        return account

    def _after_optimizer_step(self, optimizer: Any, *_: Any) -> None:
        if self.account is not None and self._optimizers.get(optimizer) != len(optimizer.state):
            self._optimizers[optimizer], self.account.residents.next_census = len(optimizer.state), 0
        self._settle(now=any(each.recording and each.recording.had_backward for each in self._step))

    def _start_watching(self, level: int) -> Watch:
        assert self.account is not None
        residents = self.account.residents
        residents.note_gradients()
        offset = level - residents.ledger.total
        self._watch = Watch(residents.ledger, lambda: residents.ledger.total + offset)
        self._watch.start(self._after_backward)
        return self._watch

    def _stop_watching(self) -> None:
        if self._watch is not None and self._watch.can_stop():
            self._watch.stop()
            self._watch, self._was_watched = None, True

    def _after_backward(self, succeeded: bool) -> None:
        if self._watch is not None and not self._watch.is_on_its_thread():
            warn("Forward and backward ran on different threads, where limit_memory cannot watch a step.")
            succeeded = False
        if not succeeded:
            self._stop_watching()  # such a step shows only a part of its memory
        self._settle()

    def _abandon(self) -> None:
        """Stop watching a step whose graph has gone without a backward pass."""
        if self._watch is None or self._in_model or not self._watch.is_on_its_thread():
            return
        if not any(each.waits() or (each.recording and each.recording.had_backward) for each in self._step):
            self._stop_watching()

    def _settle(self, *, now: bool = False) -> None:
        """End the step, `now` or if none of its passes waits any more, and learn from it."""
        # Passes from before the first that had a backward may never get one, as a trial call's kept output.
        first = next((index for index, each in enumerate(self._step) if each.had_backward), 0)
        if self._in_model or not self._step or (not now and any(each.waits() for each in self._step[first:])):
            return
        assert self.account is not None
        step, watch, self._step, self._open = self._step, self._watch, [], None
        self._stop_watching()
        self._left_waiting = [each for each in (*self._left_waiting, *step) if each.waits()]
        stretches = watch.stretches if watch is not None and self._watch is None else []
        for each in step:
            forecast = each.residents + each.choice.peak if each.choice is not None else 0
            peak = max((stretch.peak for stretch in stretches), default=forecast)
            self.account.count(each.shape, each.rungs, peak, watched=bool(stretches))
        if stretches and step[0].recording is not None and any(each.rungs for each in step):
            safest = all(rung == FLOOR for each in step for rung in each.rungs)
            shape = max(step, key=lambda each: each.batch.elements).shape
            self.account.judge(stretches, shape, was_safest=safest, trains=True)
            self._watches_due = max(0, self._watches_due - 1)
        # Only after the judging: a batch that does not fit must stay unknown, to be refused again.
        for each in step:
            if stretches and each.recording is not None:
                self._learn(each, each.recording)

    def _learn(self, done: Pass, recording: Recording) -> None:
        observation = recording.observation(None if done.choice is None else done.choice.basis)
        if observation is not None:
            self._experience.add(observation)
            self._choices.clear()
        if recording.has_collectives and not self._in_lockstep:
            self._in_lockstep = True
            warn(
                "These blocks run collectives inside their forward, so all ranks must choose alike, and "
                'limit_memory recomputes every block. With shard(mode="fsdp2") each rank adapts.'
            )


def _can_run_out(device: torch.device) -> bool:
    """Tell whether a full device raises an error. A full host has the process killed."""
    return device.type == "cuda"


def _largest_shape(tensors: list[torch.Tensor]) -> tuple[int, ...]:
    return tuple(max(tensors, key=torch.Tensor.numel).shape) if tensors else ()


def _weakly(method: Callable[..., None]) -> Callable[..., None]:
    reference = weakref.WeakMethod(method)
    return lambda *args: None if (live := reference()) is None else live(*args)
