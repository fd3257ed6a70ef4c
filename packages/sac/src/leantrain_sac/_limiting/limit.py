"""Run the passes of one model, and each call of its blocks on the rung that was chosen for it."""

import functools
import itertools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn

from .. import _compat
from .._blocks.block import Attachment, follow, warn
from .._common.device import is_accelerator
from .._policy.operators import tensors_in
from .budget import BudgetSpec
from .forecast import FLOOR, LADDER, TILED
from .inputs import Inputs
from .passes import Pass
from .run import Run
from .takeover import govern_a_replaced_forward, modules_around, take_over


class Limit:
    """Governs the blocks of one model. It refers to them weakly, so that `del model` frees the memory."""

    def __init__(self, model: nn.Module, blocks: list[nn.Module], budget: BudgetSpec) -> None:
        self.budget = budget
        self.run: Run | None = None
        self._model, self._blocks = weakref.ref(model), [weakref.ref(block) for block in blocks]
        self._ladder = [None if policy is None else Attachment(policy, planned=True) for policy in LADDER]
        self._around: list[weakref.ref[nn.Module]] = []
        self._own, self._compiled = set(map(id, blocks)), set[int]()
        self._seen: dict[Hashable, set[Any]] = {}
        self._depth, self._evaluates, self._has_trained = 0, False, False

    def blocks(self) -> list[nn.Module]:
        return [block for reference in self._blocks if (block := reference()) is not None]

    def model(self) -> nn.Module:
        model = self._model()  # which may have been a wrapper that the user has dropped
        return nn.ModuleList(self.blocks()) if model is None else model

    def run_model(
        self, model: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        if self._depth or _compat.is_in_backward() or model is not self._model():
            return forward(*args, **kwargs)
        self._depth += 1
        try:
            call, inputs = functools.partial(forward, *args, **kwargs), Inputs(args, kwargs, self._seen)
            if torch.is_grad_enabled() and self._trains(inputs):
                return self._train(call, inputs, [*args, *kwargs.values()])
            return self._evaluate(call, inputs)
        finally:
            self._depth -= 1

    def _trains(self, inputs: Inputs) -> bool:
        known = self.run.account.residents.sample if self.run is not None else []
        if known and known[0].requires_grad:
            return True
        return any(each.requires_grad for each in itertools.chain(inputs.tensors, self.model().parameters()))

    def _evaluate(self, call: Callable[[], Any], inputs: Inputs) -> Any:
        self._evaluates = True
        try:
            return self._run_on(inputs, trains=False).evaluate(call, inputs, self._take_stock)
        finally:
            self._evaluates = False

    def _train(self, call: Callable[[], Any], inputs: Inputs, arguments: list[Any]) -> Any:
        run, current = self._begin(inputs)
        undo, forecast = None, current.forecast()
        try:
            undo = run.undo_for(current, arguments, inputs)
            outputs = run.forward(current, call)
        except torch.OutOfMemoryError as error:
            if all(map(Pass.went_lowest, (*run.steps.passes, current))):
                run.steps.lookout.after_running_out()
                raise run.account.out_of_memory(error, current.shape) from error
            if undo is None or not undo.is_complete() or min(current.rungs, default=FLOOR) >= current.safest:
                raise
        else:
            if not current.rungs and not self._has_trained:
                warn(
                    "This pass called none of the blocks, so limit_memory has nothing to choose. Pass blocks "
                    "that the model calls as `block(x)`, and not as `block.forward(x)`."
                )
            self._has_trained = True
            return outputs
        # Out here the traceback, and with it the failed pass's memory, is gone.
        undo.restore()
        run.steps.lookout.after_running_out()
        run.account.ran_out(forecast, "This batch runs again with every block recomputed.")
        return self._train(call, inputs, arguments)

    def run_block(self, block: nn.Module, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if _compat.is_in_backward():
            raise RuntimeError(
                f"A {type(block).__name__} under limit_memory ran again in backward, inside a checkpoint of "
                "the model's own. Turn that checkpointing off: limit_memory recomputes what it has to."
            )
        if self._evaluates or (self._depth and not torch.is_grad_enabled()):
            return call(*args, **kwargs)
        if id(block) not in self._own:
            warn(
                "This is a replica of a block, as DataParallel makes, so limit_memory recomputes it and "
                "cannot check the budget. Start one process for each GPU, as torchrun does."
            )
            return call(*args, **kwargs)
        run, inputs = self.run, []
        current = run.steps.passes[-1] if run is not None and run.steps.passes else None
        if not self._depth:  # a trainer has replaced the model's forward, or calls only a part of the model
            govern_a_replaced_forward(self._model())
            if not torch.is_grad_enabled():
                return self._evaluate(lambda: call(*args, **kwargs), Inputs(args, kwargs, self._seen))
            if current is None or current.is_over_at(id(block)):
                run, current = self._begin(Inputs(args, kwargs, self._seen))
        assert run is not None
        assert current is not None
        if current.checks_calls:
            inputs = tensors_in([*args, *kwargs.values()])
        if inputs and not current.rungs:
            run.size_up(current, inputs[0], len(self._blocks))
        shapes = (
            tuple([(each.numel(),) if each.is_nested else each.shape for each in inputs]) if inputs else ()
        )
        rung, recording = run.next_rung(current, id(block), shapes), current.recording
        attachment = self._ladder[rung]
        if recording is not None:
            is_compiled = _compat.is_compiled(block) or id(block) in self._compiled
            logged = recording.begin_call(block, inputs, shapes, rung, is_compiled=is_compiled)
            attachment = logged or attachment
        follow(block, attachment)
        self._depth += 1
        try:
            outputs = call(*args, **kwargs)
        finally:
            self._depth -= 1
            follow(block, self._ladder[TILED if rung >= TILED else FLOOR])  # for evaluations too
        if recording is not None:
            recording.end_call(block, inputs, outputs)
        current.follow_the_graph(outputs, run.after_a_graph_has_gone)
        return outputs

    def _begin(self, inputs: Inputs) -> tuple[Run, Pass]:
        run = self._run_on(inputs, trains=True)
        take_over(self._around)
        return run, run.begin(inputs, getattr(self._blocks[0](), "training", None), self._take_stock)

    def _run_on(self, inputs: Inputs, *, trains: bool) -> Run:
        """Return the run on the model's device, after a census if one is due."""
        if self.run is not None and self.run.is_up_to_date(inputs, trains=trains):
            return self.run
        device = self._device_of(inputs)
        if self.run is None or self.run.device != device:
            self.stop()
            self.run = Run(self.budget, device)
            self.run.account.residents.note_batch(inputs.tensors)
        self.run.take_census(self._take_stock(), trains=trains)
        return self.run

    def _device_of(self, inputs: Inputs) -> torch.device:
        """Return where the blocks compute. Weights that are offloaded lie elsewhere between their turns."""
        weights = [parameter for block in self.blocks() for parameter in block.parameters()]
        devices = dict.fromkeys(
            each.device for each in (*weights, *inputs.tensors, *self.model().parameters())
        )
        accelerators = list(filter(is_accelerator, devices))
        if len(accelerators) > 1:
            warn(
                f"This model spans {len(accelerators)} devices, and limit_memory keeps only "
                f"{accelerators[0]} within the budget."
            )
        return next(iter([*accelerators, *devices]), torch.device("cpu"))

    def _take_stock(self) -> nn.Module:
        """Return the model, and note what trainers and compilers have put around its blocks."""
        model = self.model()
        around = modules_around(model, self.blocks())
        self._around = [weakref.ref(module) for module in around]
        self._compiled = {id(part) for each in around if _compat.is_compiled(each) for part in each.modules()}
        return model

    def stop(self) -> None:
        if self.run is not None:
            self.run.stop()
