"""Reach inside `FullyShardedDataParallel` and its flat parameters."""

import functools
import itertools
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._common.torch_internals import is_in_backward, never_compiled
from .fsdp2 import call_before


def widen_fsdp1_backward_hooks(wrapper: Any, others: Callable[[Any], list[Tensor]]) -> None:
    """Have a unit gather for backward at ``others(outputs)`` too."""
    from torch.distributed.fsdp._runtime_utils import _register_pre_backward_hooks

    def register(unit: nn.Module, args: tuple[Any, ...], outputs: object) -> None:
        if not is_in_backward() and (more := others(outputs)):
            _register_pre_backward_hooks(unit, unit, more, unit._handle)

    hook = never_compiled(register)
    vars(hook)["_leantrain_inert"] = True
    wrapper.register_forward_hook(hook, prepend=True)


def is_flat(parameter: Tensor) -> bool:
    return hasattr(parameter, "_shard_param_infos")


def places_in_the_shard(flat: Any) -> list[slice]:
    """Return where each of a flat parameter's pieces lies on this rank. That may be nowhere."""
    spans = [(each.offset_in_shard or 0, each.numel_in_shard or 0) for each in flat._shard_param_infos]
    return [slice(start, start + size) for start, size in spans]


def pieces_of(flat: Any, model: torch.nn.Module) -> dict[str, torch.Size]:
    """Return the shapes of a flat parameter's pieces, under their names in the model's state dict."""
    from torch.distributed.fsdp._common_utils import clean_tensor_name

    paths = {module: path for path, module in model.named_modules()}
    names = [clean_tensor_name(f"{paths[each.module]}.{each.param_name}") for each in flat._param_infos]
    return dict(zip(names, flat._shapes, strict=True))


class FlatUnit:
    """Reaches the flat parameter of one of FSDP1's wrappers."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = weakref.ref(wrapper)
        self._handle = wrapper._handle
        self._flat = self._handle.flat_param
        self.parameters: list[nn.Parameter] = list(self._flat._params or [self._flat])
        self._views: list[Tensor] = []  # These belong to the last forward pass.
        # Each of the last passes has the node that made its views here.
        self._splits: deque[Any] = deque(maxlen=64)
        self._was_hooked = False  # A frozen unit has no such node, so this tells of its last backward.
        call_before(self._handle, "_use_unsharded_grad_views", self._fold_reduced_gradient)

    @classmethod
    def of(cls, wrapper: Any) -> "list[FlatUnit]":
        return [] if wrapper._handle is None else [cls(wrapper)]

    def has_no_gradient(self) -> bool:
        """Tell whether earlier passes have left none, also in backward, where FSDP1 puts theirs aside."""
        return self._flat.grad is None and getattr(self._flat, "_saved_grad_shard", None) is None

    def holds_whole_gradient(self) -> bool:
        return self._flat.grad is not None and self._flat.grad.numel() > self._flat._sharded_size.numel()

    def before_each_pass(self, callback: Callable[[], None]) -> None:
        """Call back as the root begins a forward or a backward pass."""

        def prepare(_: object) -> None:
            if is_in_backward():
                self._hook_the_passes_of_this_backward()
            callback()

        call_before(self._handle, "_reset_flat_param_grad_info_if_needed", prepare)

    def on_gradients(self, callback: Callable[[list[bool]], None]) -> None:
        """Tell `callback`, in each backward, which pieces of the flat parameter this rank has used."""
        original = self._handle._get_unflat_views

        def views_of(*args: Any) -> Any:
            if args or self._handle._training_state.name != "FORWARD":
                return original(*args)
            self._views = views = list(original())
            if is_in_backward() and self._flat._post_backward_called:
                self._unhook()  # A reentrant checkpoint runs the unit once more, and FSDP1 is to hook that.
            if views[0].grad_fn is not None:
                edges = [view.grad_fn.next_functions[0] for view in views]
                split = edges[0][0]
                outputs = [output for _, output in edges]
                self._splits.append(split)
                split.register_prehook(lambda found: callback([found[i] is not None for i in outputs]))
            return iter(views)

        self._handle._get_unflat_views = views_of

    @torch.no_grad()
    def zero_gradients(self, chosen: list[bool]) -> None:
        if self._flat.grad is None or not self._handle._use_orig_params:
            return
        if all(parameter.grad is None for parameter in self.parameters):
            return  # FSDP1 drops the whole
        if not self.holds_whole_gradient():
            for place in itertools.compress(self._flat._shard_param_infos, chosen):
                if place.in_shard:
                    self._flat.grad.narrow(0, place.offset_in_shard, place.numel_in_shard).zero_()
            return
        views = self._handle._get_unflat_views(self._flat.grad[: self._flat._unpadded_unsharded_size.numel()])
        for parameter, view, is_chosen in zip(self.parameters, views, chosen, strict=True):
            if is_chosen:
                view.zero_()
            if parameter.grad is None:  # FSDP1 would zero the place that such a parameter has in a shard.
                parameter.grad = torch.empty_like(parameter)
                parameter.grad.data = view

    def free_whole_weights(self) -> None:
        whole = getattr(self._flat, "_full_param_padded", None)
        if whole is not None and whole.untyped_storage().size() and not is_in_backward():
            self._handle.reshard(True)
            self._handle._prefetched = False

    @torch.no_grad()
    def _fold_reduced_gradient(self, _: object) -> None:
        """Put what earlier passes have reduced into the whole gradient, where `zero_grad` reaches it."""
        if (
            self.holds_whole_gradient()
            and (part := vars(self._flat).pop("_saved_grad_shard", None)) is not None
        ):
            own = self._flat.grad[self._handle.rank * len(part) :][: len(part)]
            own.add_(part[: len(own)], alpha=self._handle.world_size)

    def _hook_the_passes_of_this_backward(self) -> None:
        # Workaround (no fix up to torch 2.16): FSDP1 hooks the first forward since the last backward. After
        # `retain_graph` there is none, and in mixed precision it may be one that this backward does not
        # reach. It then reads freed weights, or drops the gradients.
        from torch.distributed.fsdp._runtime_utils import _post_backward_hook

        flat = self._flat
        handle = self._handle
        flat._post_backward_called = False
        split = next(filter(torch._C._will_engine_execute_node, self._splits), None)
        if (split is not None or self._was_hooked) and not hasattr(flat, "_post_backward_hook_state"):
            handle._needs_pre_backward_unshard = True
            if handle._use_orig_params:
                flat._tensors[:] = self._views
        self._was_hooked = not flat.requires_grad and handle._needs_pre_backward_unshard
        if flat.requires_grad and split is not None:
            self._unhook()
            accumulator = split.next_functions[0][0]
            hook = functools.partial(_post_backward_hook, self._wrapper(), handle)
            flat._post_backward_hook_state = accumulator, accumulator.register_hook(hook)

    def _unhook(self) -> None:
        if (hook := vars(self._flat).pop("_post_backward_hook_state", None)) is not None:
            hook[-1].remove()
