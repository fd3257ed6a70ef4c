"""Stand around a model and its blocks, and give each call the policy that its device has chosen."""

import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from types import NoneType
from typing import Any

import torch
from torch import nn

from .. import _compat
from .._blocks.block import Attachment, PolicyBlock, attach, follow, limit_chunks, warn
from .._budget.estimate import ModelFacts
from .._budget.options import chunk_for_a_room
from .._budget.profile import RECOMPUTE_ALL, tiles_of
from .._common.device import is_accelerator
from .._common.joining import leave
from .._eager.spares import SpareResults
from .._grouping.holder import GroupedRows, Holder, holders_in, modules_around
from .._policy import Policy
from .._policy.operators import tensors_in
from .._tiling.candidates import expect_tiles
from .batch import Batch
from .budget import BudgetSpec
from .device_budget import DeviceBudget, has_other_ranks
from .forward_pass import ForwardPass
from .retry import Buffers, Undo
from .steps import is_leanest
from .trainers import control_a_replaced_forward, give_back, take_over

IN_ONE_GRAPH = (
    "The whole model is compiled, so limit_memory recomputes every block and cannot check the budget. "
    "Compile the blocks one by one instead, as leantrain_compile.compile_model does."
)


class LimitedModel(GroupedRows):
    """This mixin hands each call of a model to its controller."""

    _budget_controller: "BudgetController | None" = None
    _terms: tuple[list[nn.Module], BudgetSpec] | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._budget_controller is None or isinstance(self, PolicyBlock):
            return super().forward(*args, **kwargs)
        if torch.compiler.is_compiling():
            _warn_of_one_graph()
            return super().forward(*args, **kwargs)
        return self._budget_controller.run_model(self, super().forward, args, kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._budget_controller is None and self._terms is not None:
            BudgetController(self, *self._terms)


@_compat.at_trace_time
def _warn_of_one_graph() -> bool:
    BudgetController.has_met_one_graph = True
    warn(IN_ONE_GRAPH)
    return True


class BudgetController:
    """Controls the blocks of one model. It refers to them weakly, so that `del model` frees the memory."""

    # Dynamo must not see a controller change, so this is noted for all of them.
    has_met_one_graph = False

    def __init__(self, model: nn.Module, blocks: list[nn.Module], spec: BudgetSpec) -> None:
        self.spec = spec
        self.devices: dict[torch.device, DeviceBudget] = {}
        self._model = weakref.ref(model)
        self._blocks = [weakref.ref(block) for block in blocks]
        self._indices = {id(block): index for index, block in enumerate(blocks)}
        self._homes: list[DeviceBudget] = []  # This is the device of each block.
        self._attachments: dict[Policy, Attachment] = {}
        self._at_rest = Attachment(RECOMPUTE_ALL, planned=True)
        self._around: list[weakref.ref[nn.Module]] = []
        self._compiled: set[int] = set()
        self._buffers: Buffers | None = None
        self._seen: dict[Hashable, set[object]] = {}
        self._chunk_bytes: int | None = None
        self._depth = 0
        self._evaluates = False
        self._has_trained = False
        # A copy of the model makes a controller of its own from these terms.
        vars(model)["_terms"] = blocks, spec
        for module in (model, *blocks):
            vars(module)["_budget_controller"] = self
        self._holders = {id(holder.module): holder for holder in holders_in(model, blocks)}
        for holder in self._holders.values():
            holder.join(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return NoneType, ()

    def blocks(self) -> list[nn.Module]:
        return [block for reference in self._blocks if (block := reference()) is not None]

    def model(self) -> nn.Module:
        model = self._model()  # It may have been a wrapper that the user has dropped.
        return nn.ModuleList(self.blocks()) if model is None else model

    def release(self) -> None:
        model = self.model()
        blocks = self.blocks()
        for device in self.devices.values():
            device.stop()
        give_back(modules_around(model, blocks))
        vars(model).pop("_terms", None)
        for module in (model, *blocks):
            vars(module).pop("_budget_controller", None)
        leave(model, LimitedModel)
        for holder in self._holders.values():
            holder.leave()
        for block in blocks:
            attach(block, None)

    def run_model(
        self, model: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        call = functools.partial(forward, *args, **kwargs)
        if (
            self._depth
            or model is not self._model()
            or self._is_in_the_backward_of_a_step()
            or _compat.is_in_a_checkpoint()
        ):
            return call()
        try:
            self._depth = 1
            batch = Batch(args, kwargs, self._seen)
            if torch.is_grad_enabled() and self._trains(batch):
                return self._train(call, batch)
            return self._evaluate(call, batch)
        except BaseException:
            self._abandon()
            raise
        finally:
            self._depth = 0

    def run_holder(
        self, module: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        holder = self._holders.get(id(module))
        is_a_replay = _compat.is_in_a_checkpoint() or (
            not self._depth and self._is_in_the_backward_of_a_step()
        )
        if holder is None or self._evaluates or is_a_replay:
            return forward(*args, **kwargs)
        if self._depth:
            return self._train_a_holder(holder, forward, args, kwargs)
        with self._outside_the_model(holder.indices[0], args, kwargs):
            return self._train_a_holder(holder, forward, args, kwargs)

    def run_block(
        self, block: nn.Module, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self._evaluates or (self._depth and not torch.is_grad_enabled()):
            return call(*args, **kwargs)
        if (index := self._indices.get(id(block))) is None:
            warn(
                "This is a replica of a block, as DataParallel makes, so limit_memory recomputes it and "
                "cannot check the budget. Start one process for each GPU, as torchrun does."
            )
            return call(*args, **kwargs)
        if _compat.is_in_a_checkpoint() or (not self._depth and self._is_in_the_backward_of_a_step()):
            # The model's own checkpoint recomputes this block, and must find the same saved tensors twice.
            return self._call_with(None, block, call, args, kwargs)
        if self._depth:
            return self._train_a_block(index, block, call, args, kwargs)
        with self._outside_the_model(index, args, kwargs):
            if torch.is_grad_enabled():
                return self._train_a_block(index, block, call, args, kwargs)
            return self._evaluate(functools.partial(call, *args, **kwargs), Batch(args, kwargs, self._seen))

    @contextmanager
    def _outside_the_model(self, block: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
        """Stand in for `run_model` where a trainer has replaced the model's forward, or calls only a part."""
        control_a_replaced_forward(self._model())
        try:
            current = self._homes[block].current if self._homes else None
            if torch.is_grad_enabled() and (current is None or current.is_over_at(block)):
                self._begin(Batch(args, kwargs, self._seen))
            yield
        except BaseException:
            self._abandon()
            raise

    def _is_in_the_backward_of_a_step(self) -> bool:
        """A reentrant checkpoint runs the model again there. A cached loss does so for a step of its own."""
        if not _compat.is_in_backward():
            return False
        now = _compat.current_backward()
        passes = (each for device in self.devices.values() for each in device.steps.passes)
        return any(each.began_in != now and (each.waits() or each.reached_in == now) for each in passes)

    def _trains(self, batch: Batch) -> bool:
        known = self._homes[0].accounting.memory.sample if self._homes else []
        if known and known[0].requires_grad:
            return True
        return any(each.requires_grad for each in itertools.chain(batch.tensors, self.model().parameters()))

    def _evaluate(self, call: Callable[[], Any], batch: Batch) -> Any:
        self._update(batch, trains=False)
        for device in self.devices.values():
            call = functools.partial(device.evaluate, call, batch, self.model)
            accounting = device.accounting
            if accounting.facts.usual_chunk_bytes is not None and self._chunk_bytes is None:
                room = accounting.budget.room(accounting.memory.counted)
                self._limit_chunks(chunk_for_a_room(room, accounting.facts))
        try:
            self._evaluates = True
            return call()
        finally:
            self._evaluates = False

    def _train(self, call: Callable[[], Any], batch: Batch) -> Any:
        passes = self._begin(batch)
        undo = None
        try:
            if self._buffers is not None:
                undo = Undo(self._buffers, list(self.devices), batch)
            return self._run_the_forward(call, passes)
        except torch.OutOfMemoryError as error:
            fullest = max(passes, key=self._fullness)
            device = self.devices[fullest.device]
            device.steps.drift.after_running_out()
            if (fullest.settings or fullest.grouped) and all(map(is_leanest, device.steps.passes)):
                raise device.accounting.device_is_full(error, fullest) from error
            if undo is None or not undo.is_complete():
                if fullest.is_planned():
                    device.accounting.ran_out(fullest.predicted_peak(), "Later steps recompute more.")
                raise
        # Out here the traceback is gone, and with it the memory of the pass that failed.
        self._abandon()
        undo.restore()
        passes = self._begin(batch, is_a_retry=True)
        try:
            outputs = self._run_the_forward(call, passes)
        except torch.OutOfMemoryError as error:
            device.steps.drift.after_running_out()
            raise device.accounting.device_is_full(error, device.current or fullest) from error
        peak = fullest.predicted_peak() if fullest.is_planned() else device.accounting.budget.size
        device.accounting.ran_out(peak, "This batch runs again with every block recomputed.")
        return outputs

    def _fullness(self, current: ForwardPass) -> float:
        accounting = self.devices[current.device].accounting
        return accounting.memory.level() / accounting.budget.size

    def _run_the_forward(self, call: Callable[[], Any], passes: list[ForwardPass]) -> Any:
        for device in self.devices.values():
            device.steps.in_forward = True
        outputs = call()
        for device, current in zip(self.devices.values(), passes, strict=True):
            current.chunk_bytes = self._chunk_bytes
            device.end(current, outputs)
        for device in self.devices.values():
            device.steps.settle()
        if not self._has_trained and not any(current.settings or current.grouped for current in passes):
            warn(
                "This pass called none of the blocks, or only inside a checkpoint of the model's own, so "
                "limit_memory has nothing to choose. Pass blocks that the model calls as `block(x)`, and not "
                "as `block.forward(x)`, and turn such checkpointing off."
            )
        self._has_trained = True
        return outputs

    def _abandon(self) -> None:
        for device in self.devices.values():
            current = device.current
            device.steps.abandon(None if current is None or current.has_ended else current)

    def _begin(self, batch: Batch, *, is_a_retry: bool = False) -> list[ForwardPass]:
        self._update(batch, trains=True)
        take_over(self._around)
        mode = getattr(self._blocks[0](), "training", None)
        return [
            device.begin(batch, mode, self.model, is_a_retry=is_a_retry) for device in self.devices.values()
        ]

    def _train_a_holder(
        self, holder: Holder, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        device = self._homes[holder.indices[0]]
        current = device.current
        assert current is not None
        if holder.indices[0] in current.ungrouped:
            return forward(*args, **kwargs)
        choice = device.groups.agree(current, holder, forward, args, kwargs)

        def whole() -> Any:
            device.without_groups(current)
            return forward(*args, **kwargs)

        if choice is None:
            return whole()
        current.first_block = holder.indices[0] if current.first_block is None else current.first_block
        outputs = device.groups.run(current, choice, whole, self._limit_chunks)
        current.why_not_grouped = holder.why_not()
        current.follow_the_graph(outputs, device.after_a_graph_is_freed)
        return outputs

    def _train_a_block(
        self,
        index: int,
        block: nn.Module,
        call: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        device = self._homes[index]
        current = device.current
        assert current is not None
        # A block whose parts skip tokens under unpad_model says which they keep, since its arguments do not.
        kept = vars(block).get("_leantrain_kept")
        inputs = tensors_in([*args, *kwargs.values(), kept]) if current.checks_calls else []
        is_compiled = bool(inputs) and (id(block) in self._compiled or _compat.is_compiled(block))
        policy = device.next_setting(current, index, inputs, is_compiled=is_compiled)
        if len(current.settings) == 1:
            wishes = (other.current.chunk_bytes for other in self.devices.values() if other.current)
            self._limit_chunks(min(filter(None, wishes), default=None))
        if (recorder := current.recorder) is None:
            outputs = self._call_with(self._attachment_for(policy), block, call, args, kwargs)
        else:
            spares = SpareResults() if current.keeps_while_it_can and not is_compiled else None
            if spares is not None:
                current.settings[-1] = None
            new_log = None if is_compiled else recorder.new_log
            attachment = (
                None if policy is None else Attachment(policy, planned=True, new_log=new_log, spares=spares)
            )
            recorder.begin_call(index, block, inputs, current.settings[-1], is_compiled=is_compiled)
            outputs = self._call_with(attachment, block, call, args, kwargs)
            waits_since = recorder.end_call(block, inputs, outputs)
            if spares is not None:
                device.steps.add_spares(spares, current, waits_since)
        current.follow_the_graph(outputs, device.after_a_graph_is_freed)
        return outputs

    def _call_with(
        self,
        attachment: Attachment | None,
        block: nn.Module,
        call: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        depth = self._depth
        try:
            self._depth = depth + 1
            follow(block, attachment)
            return call(*args, **kwargs)
        finally:
            self._depth = depth
            # Between calls a block recomputes everything, as its copies will. Evaluations keep its tiles.
            tiles = 0 if attachment is None else tiles_of(attachment.policy)
            follow(block, self._attachment_for(Policy(tiles=tiles)) if tiles else self._at_rest)

    def _attachment_for(self, policy: Policy | None) -> Attachment | None:
        if policy is None:
            return None
        if (attachment := self._attachments.get(policy)) is None:
            attachment = self._attachments[policy] = Attachment(policy, planned=True)
        return attachment

    def _limit_chunks(self, chunk_bytes: int | None) -> None:
        if chunk_bytes != self._chunk_bytes:
            limit_chunks(self.blocks(), chunk_bytes)
            self._chunk_bytes = chunk_bytes

    def _update(self, batch: Batch, *, trains: bool) -> None:
        """Look at the model again if that is due. It may have moved, or been wrapped by a trainer."""
        if self.devices and all(
            [device.is_up_to_date(batch, trains=trains) for device in self.devices.values()]
        ):
            return
        model = self.model()
        blocks = self.blocks()
        for block in blocks:
            expect_tiles(block)
        around = modules_around(model, blocks)
        self._around = [weakref.ref(module) for module in around]
        self._compiled = {id(part) for each in around if _compat.is_compiled(each) for part in each.modules()}
        used, homes = _devices_of(model, blocks, batch)
        for gone in self.devices.keys() - used:
            self.devices.pop(gone).stop()
        for device in used:
            facts = ModelFacts.of(
                model, [b for b, home in zip(blocks, homes, strict=True) if home == device], device
            )
            if device not in self.devices:
                self.devices[device] = DeviceBudget(self.spec, facts)
                self.devices[device].accounting.memory.add_batch(batch.tensors)
            self.devices[device].accounting.facts = facts
        self._homes = [self.devices[home] for home in homes]
        # Only an accelerator raises when it is full. And with other ranks, a second forward pass could hang.
        self._buffers = Buffers(model) if is_accelerator(used[0]) and not has_other_ranks() else None
        for budget in self.devices.values():
            budget.search(model, batch, trains=trains)


def _devices_of(
    model: nn.Module, blocks: list[nn.Module], batch: Batch
) -> tuple[list[torch.device], list[torch.device]]:
    """Return the devices that get a budget, and the one on which each block computes."""
    own = [[parameter.device for parameter in block.parameters()] for block in blocks]
    weights = dict.fromkeys((*itertools.chain(*own), *(parameter.device for parameter in model.parameters())))
    inputs = [tensor.device for tensor in batch.tensors]
    # Offloaded weights lie on the host between their turns, so there only the batch shows the accelerator.
    used = [*filter(is_accelerator, weights)] or [
        *filter(is_accelerator, inputs),
        *weights,
        torch.device("cpu"),
    ][:1]
    return used, [next((device for device in devices if device in used), used[0]) for devices in own]
