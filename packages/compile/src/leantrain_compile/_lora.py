"""Add a LoRA adapter's product inside a GEMM.

PEFT writes that product out in full, scales it and adds it, and backward does the same for the input's
gradient. Those are passes over the widest tensors of a layer, for an update of rank 8. Here the scale goes to
the thin side, and the sums are the GEMMs' own.
"""

import sys
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ._common.joining import Mixin, join, leave, plain_class
from ._compat import (
    GLOBAL_HOOK_TABLES,
    autocast_disabled,
    children_of,
    has_hooks,
    is_in_forward_mode,
    is_in_func_transform,
    is_ordinary,
    is_under_a_dispatch_mode,
    own_parameters,
)
from ._hooks import foreign_hook

_Model = TypeVar("_Model", bound=nn.Module)


def fuse_lora(model: _Model) -> _Model:
    """Let PEFT's LoRA layers add their adapters inside the GEMMs. Results stay the same, to rounding.

    This serves linear layers, also in 4 bits. A call goes to PEFT's own code if it uses several adapters or
    none, DoRA or an adapter's bias, or if it is being compiled. Call this again after adapting more layers.

    Args:
        model: a model that has its adapters.

    Returns:
        The same model.

    Raises:
        ValueError: the model has no such layer.
    """
    served = {
        getattr(sys.modules.get(f"peft.tuners.lora.{module}"), name, None)
        for module, name in (("layer", "Linear"), ("bnb", "Linear4bit"))
    }
    layers = [module for module in model.modules() if plain_class(module) in served]
    if not layers:
        raise ValueError(
            f"{type(model).__name__} has no linear LoRA layer of PEFT. Call peft.get_peft_model first."
        )
    for layer in layers:
        join(layer, FusedLora, innermost=True)  # It replaces PEFT's forward, and must skip no other mixin.
        vars(layer)["_is_fused"] = True
    return model


def unfuse_lora(model: _Model) -> _Model:
    """Undo `fuse_lora`, and return the `model`."""
    for module in model.modules():
        if isinstance(module, FusedLora):
            vars(module).pop("_is_fused", None)
            leave(module, FusedLora)
    return model


class FusedLora(Mixin):
    _is_fused = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # Inductor folds the scale and the sum into the kernels beside them.
        is_plain = not torch.compiler.is_compiling() and self._is_fused and len(args) == 1 and not kwargs
        adapter = _only_adapter(self) if is_plain and _is_dense(args[0]) else None
        result = None if adapter is None else _adapted(self, adapter, args[0])
        return super().forward(*args, **kwargs) if result is None else result


def _is_dense(x: Any) -> bool:
    return is_ordinary(x) and not x.is_nested and x.layout is torch.strided and x.ndim > 1


def _only_adapter(layer: Any) -> str | None:
    """Name the layer's one active adapter, if that is plain LoRA and no hook watches all modules."""
    names = layer.active_adapters
    if len(names) != 1 or layer.disable_adapters or layer.merged or names[0] not in layer.scaling:
        return None
    name: str = names[0]
    is_variant = layer.use_dora.get(name) or name in vars(layer).get("lora_variant", ())
    return None if is_variant or (any(GLOBAL_HOOK_TABLES) and foreign_hook()) else name


def _weight_and_bias(module: Any) -> tuple[Any, Any]:
    """Return them if reading them is as good as calling the module. FSDP and offloading need the call."""
    if type(module) is not nn.Linear or "forward" in vars(module) or has_hooks(module):
        return None, None
    parameters = own_parameters(module)
    weight: Any = parameters.get("weight")
    return (weight, parameters["bias"]) if "bias" in parameters and is_ordinary(weight) else (None, None)


def _adapted(layer: Any, name: str, x: Tensor) -> Tensor | None:
    """Return the layer's result, or None if PEFT has to compute it."""
    parts = children_of(layer)
    b, second_bias = _weight_and_bias(parts["lora_B"][name])
    if b is None or second_bias is not None:
        return None
    base = parts["base_layer"]
    first = parts["lora_A"][name]
    dropout = parts["lora_dropout"][name]
    scale = layer.scaling[name]
    kind = x.device.type
    is_autocast = kind != "meta" and torch.is_autocast_enabled(kind) and x.dtype != torch.float64
    drops = type(dropout) is not nn.Identity and (type(dropout) is not nn.Dropout or dropout.training)

    weight, bias = _weight_and_bias(base)
    a, first_bias = _weight_and_bias(first)
    if not drops and first_bias is None and _suits_one_node(weight, bias, a):
        tensors = [x.flatten(0, -2), weight, bias, a, b]
        if is_autocast:
            dtype = torch.get_autocast_dtype(kind)
            tensors = [each if each is None else each.to(dtype) for each in tensors]
        if is_autocast or x.dtype == weight.dtype == b.dtype:
            out: Tensor = _AdaptedLinear.apply(*tensors, scale)
            return out.view(*x.shape[:-1], out.shape[1])

    result: Tensor = base(x)
    # Under autocast a cast to the adapter's dtype would only be undone, and backward would keep that copy.
    # Dropout still gets what PEFT gives it, since a GPU's mask may depend on the dtype.
    if not is_autocast or (drops and not hasattr(base.weight, "quant_state")):
        x = x.to(b.dtype)
    low = first(dropout(x)) * scale
    if torch.promote_types(result.dtype, low.dtype) != low.dtype:  # The sum needs the wider dtype.
        return (result + F.linear(low, b)).to(result.dtype)
    total = torch.addmm(result.flatten(0, -2).to(low.dtype), low.flatten(0, -2), b.T)
    return total.view(result.shape).to(result.dtype)


def _suits_one_node(weight: Tensor | None, bias: Tensor | None, a: Tensor | None) -> bool:
    """With a frozen adapter, as in a reference model, autograd's own nodes keep less than ours would."""
    if weight is None or a is None or is_in_func_transform() or is_in_forward_mode():
        return False
    return a.requires_grad and not weight.requires_grad and (bias is None or not bias.requires_grad)


def _add_product(total: Tensor, left: Tensor, right: Tensor, scale: float = 1) -> Tensor:
    """Add in place, unless a dispatch mode has seen `total`. A selective checkpoint may have cached it."""
    add = torch.addmm if is_under_a_dispatch_mode() else Tensor.addmm_
    return add(total, left, right, alpha=scale)


class _AdaptedLinear(torch.autograd.Function):
    """Computes ``linear(x, weight, bias) + scale * x @ a.T @ b.T``, for a frozen weight and bias."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float
    ) -> Tensor:
        low = F.linear(x, a)
        out = F.linear(x, weight, bias)
        ctx.save_for_backward(x, weight, a, b, low)
        ctx.scale = scale
        return _add_product(out, low, b.T, scale)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, a, b, low = ctx.saved_tensors
        needs_x, _, _, needs_a, needs_b, _ = ctx.needs_input_grad
        with autocast_disabled():
            if torch.is_grad_enabled():  # A second derivative has to see where `low` came from.
                low = F.linear(x, a)
            d_low = (d_out @ b).mul_(ctx.scale)
            d_x = _add_product(d_out @ weight, d_low, a) if needs_x else None
            d_a = d_low.T @ x if needs_a else None
            d_b = (d_out.T @ low).mul_(ctx.scale) if needs_b else None
        return d_x, None, None, d_a, d_b, None
