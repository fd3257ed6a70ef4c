"""Run a holder in groups, and in backward run each group again with the gradients of its rows."""

from collections.abc import MutableMapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor

from .. import _compat
from .._common.prediction import rounds_of
from .._policy import Policy
from .._weak import weakly
from .gradients import Link, link_for
from .probe import Split
from .rows import Unsplittable, count_rows, even_groups, inputs_for, rows_of
from .states import Autocasts, ModuleStates, RandomStates, random_states_preserved, saving_nothing
from .trees import Tree, filled
from .trials import HolderCall, blocks_following, home_of, run

_INNER_GRADIENT = (
    "This batch ran in groups of rows, so the gradient of an output from inside the model, such as an early "
    "hidden state, is not known. Ask for that of an input such as inputs_embeds, or raise the memory budget."
)


class Groups(NamedTuple):
    """Says how a holder runs."""

    rows: int  # No group has more.
    policies: tuple[Policy | None, ...] | None = None  # Without these, its blocks keep the ones they have.
    sums_in_fp32: bool = False  # Gradients of 16-bit parameters are added up so, in twice their memory.

    def count_for(self, rows: int) -> int:
        return -(-rows // self.rows)


class GroupedCall:
    """Holds what backward needs of one call.

    Args:
        split: without one, the only group is the whole batch.
        count: the number of groups. FSDP gathers the weights for each, so a rank with too few rows for that
            many repeats its last group for nothing.
        around_a_group: returns a context for one group's forward and backward, during backward.
    """

    def __init__(
        self,
        call: HolderCall,
        split: Split | None,
        groups: Groups,
        count: int,
        around_a_group: Any = nullcontext,
    ) -> None:
        tensors = call.arguments.tensors
        self._input_dims = (None,) * len(tensors) if split is None else split.inputs
        self._output_dims = () if split is None else split.outputs
        self._inner = () if split is None else split.inner
        self._watched: list[ref[Tensor]] = []
        self._last_backward: int | None = None
        self._total = 1 if split is None else count_rows(tensors, split.inputs)
        self._rows = list(even_groups(self._total, min(count, self._total)))
        self._distinct = len(self._rows)
        self._rows += self._rows[-1:] * (count - len(self._rows))
        self._rows = list(rounds_of(self._rows, next(call.module.parameters(), tensors[0]).device))
        self._groups = groups
        self._forward = call.forward
        self._skeleton = call.arguments.skeleton
        self._around = call.around
        self._around_a_group = around_a_group
        self._devices = call.devices
        self._autocasts = Autocasts(call.devices)
        self._random: list[RandomStates] = []
        self._units = _compat.fsdp_units_in(call.module)
        self._outputs: list[Tensor] = []
        self._trains: list[bool] = []

    def run(self, call: HolderCall, arguments: Sequence[object]) -> Any:
        """Return what the holder would. `arguments` are the caller's own, which it may have meant to fill."""
        with blocks_following(call, self._groups.policies):
            skeleton = self._run_each_group(call)
            self._states = ModuleStates(call.module)
        # FSDP2 adds up the gradients of several backward passes by itself, and keeps only their shards.
        self._link: Link | None = None if self._units else link_for(call.module)
        link = torch.empty(0, device="cpu", requires_grad=True) if self._link is None else self._link.tensor
        inputs = call.arguments.tensors
        outputs = _Replayed.apply(self, link, *inputs) if any(self._trains) else self.take_the_outputs()
        self._watch([outputs[index] for index in self._inner if outputs[index].requires_grad])
        later_arguments, place, result = filled(skeleton, [*inputs, *outputs])
        for argument, later in zip(arguments, later_arguments, strict=True):
            if isinstance(argument, MutableMapping | list) and repr(Tree(argument).skeleton) != repr(
                Tree(later).skeleton
            ):
                argument.clear()
                (argument.extend if isinstance(argument, list) else argument.update)(later)
        return result if place is None else arguments[place]

    def _watch(self, inner: list[Tensor]) -> None:
        """To autograd all outputs are siblings, so an inner one's gradient lacks the later ones' share."""
        self._watched = list(map(ref, inner))
        for output in inner:
            output.register_hook(weakly(self._expect_a_replay))

    def _expect_a_replay(self, _: Tensor) -> None:
        def check(backward: int = _compat.current_backward()) -> None:
            if self._last_backward != backward:
                raise RuntimeError(_INNER_GRADIENT)

        _compat.after_this_backward(check)

    def take_the_outputs(self) -> list[Tensor]:
        outputs = self._outputs
        self._outputs = []
        return outputs

    def _run_each_group(self, call: HolderCall) -> object:
        skeleton = None
        for rows in self._rows:
            self._random.append(RandomStates(self._devices))
            inputs = inputs_for(call.arguments.tensors, self._input_dims, rows, self._total)
            with self._around(rows, self._total), saving_nothing():
                results = run(self._forward, self._skeleton, inputs)
            if len(self._random) <= self._distinct:
                self._collect(results.tensors[len(inputs) :], rows)
            skeleton = skeleton or results.skeleton
            del results
        return skeleton

    def _collect(self, outputs: list[Tensor], rows: range) -> None:
        if len(rows) == self._total:
            self._output_dims = (None,) * len(outputs)
            self._outputs = [output.detach() for output in outputs]
            self._trains = [output.requires_grad for output in outputs]
            return
        if len(outputs) != len(self._output_dims) or not all(map(_compat.is_ordinary, outputs)):
            raise Unsplittable("returns other things than it did for a few rows")
        if rows.start == 0:
            self._trains = [False] * len(outputs)
            for output, dim in zip(outputs, self._output_dims, strict=True):
                shape = [
                    size * self._total // len(rows) if d == dim else size
                    for d, size in enumerate(output.shape)
                ]
                self._outputs.append(output.new_empty(shape))
        for index, (output, dim) in enumerate(zip(outputs, self._output_dims, strict=True)):
            place = rows_of(self._outputs[index], dim, rows, self._total)
            if place.shape != output.shape:
                raise Unsplittable("returns tensors whose shapes depend on the values of its rows")
            place.copy_(output.detach())
            self._trains[index] |= output.requires_grad

    def backward(self, inputs: Sequence[Tensor], upstream: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Return the gradients of the inputs. Those of the parameters wait in their sums."""
        self._last_backward = _compat.current_backward()
        watched = [tensor for reference in self._watched if (tensor := reference()) is not None]
        if any(
            tensor.retains_grad or not all(map(_only_checks, _compat.gradient_hooks(tensor)))
            for tensor in watched
        ):
            raise RuntimeError(_INNER_GRADIENT)
        is_differentiable = torch.is_grad_enabled()
        substitute = None
        if self._link is not None:
            substitute = self._link.sums.begin(in_fp32=self._groups.sums_in_fp32)
        elif is_differentiable or not _compat.is_a_full_backward():
            raise RuntimeError(
                "This batch ran in groups of rows under FSDP2, which allows only a plain backward(). "
                "Raise the memory budget, or use a smaller batch."
            )
        gradients: list[Tensor | None] = [None] * len(inputs)
        with self._states.installed(substitute), random_states_preserved(self._devices), torch.enable_grad():
            for number, (rows, random) in enumerate(zip(self._rows, self._random, strict=True)):
                random.restore()
                with self._around_a_group():
                    found = self._replay(inputs, upstream, rows, number < self._distinct, is_differentiable)
                    self._add(gradients, found, inputs, rows)
                    del found
        return gradients

    def _replay(
        self,
        tensors: Sequence[Tensor],
        upstream: Sequence[Tensor | None],
        rows: range,
        counts: bool,
        is_differentiable: bool,
    ) -> Sequence[Tensor | None]:
        if is_differentiable:
            views = (
                rows_of(t, dim, rows, self._total) for t, dim in zip(tensors, self._input_dims, strict=True)
            )
            inputs = [view.view_as(view) for view in views]
        else:
            inputs = inputs_for(tensors, self._input_dims, rows, self._total)
        with (
            self._around(rows, self._total),
            self._autocasts.restored(),
            _compat.as_a_new_forward(self._units),
        ):
            results = run(self._forward, self._skeleton, inputs).tensors[len(inputs) :]
        roots = [
            index for index, each in enumerate(results) if each.requires_grad and upstream[index] is not None
        ]
        outputs = [results[index] for index in roots]
        given = [rows_of(upstream[i], self._output_dims[i], rows, self._total) for i in roots]  # type: ignore[arg-type]
        del results
        if is_differentiable and self._link is not None:
            return self._link.sums.differentiate(outputs, given, inputs)
        torch.autograd.backward(outputs, given if counts else list(map(torch.zeros_like, given)))
        return [each.grad for each in inputs]

    def _add(
        self,
        gradients: list[Tensor | None],
        found: Sequence[Tensor | None],
        inputs: Sequence[Tensor],
        rows: range,
    ) -> None:
        for index, gradient in enumerate(found):
            if gradient is not None:
                total = gradients[index]
                total = gradients[index] = torch.zeros_like(inputs[index]) if total is None else total
                rows_of(total, self._input_dims[index], rows, self._total).add_(gradient)


def _only_checks(hook: object) -> bool:
    """Tell whether a hook is one of torch's or of our packages', which need no whole gradient."""
    home = home_of(hook)
    return "leantrain" in home or home.startswith(("torch.", __name__.rsplit(".", 2)[0]))


class _Replayed(torch.autograd.Function):
    """Ties the outputs that the groups have made to the inputs, and through a link to the parameters."""

    @staticmethod
    def forward(ctx: Any, grouped: GroupedCall, link: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.grouped = grouped
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        outputs = grouped.take_the_outputs()
        ctx.mark_non_differentiable(
            *(each for each, t in zip(outputs, grouped._trains, strict=True) if not t)
        )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.grouped.backward(ctx.saved_tensors, upstream)
