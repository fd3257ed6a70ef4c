"""Make the meta device stand for another one."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .. import _compat
from .._common.device import Event, Stream, available_accelerator
from .._common.patching import replaced
from .._common.prediction import announced
from .._memory.storages import bytes_on
from .._offloading import offloader
from .._offloading.copy_stream import CopyStream, copy_streams
from .._policy.operators import tensors_in
from .autocast import autocast_of
from .kernels import kernels_of
from .meter import META, MetaMeter

_BYTES_A_SECOND = 2.5e10  # This is the speed of copies over PCIe 4.


def device_to_predict_for(model: nn.Module, device: torch.device | str | None) -> torch.device | None:
    """Return the device for which a model on the meta device stands, and None for a real model."""
    are_meta = {parameter.is_meta for parameter in model.parameters()}
    if True not in are_meta:
        if device is not None:
            raise ValueError(
                "device is for a model on the meta device. A real model is measured where it is."
            )
        return None
    if False in are_meta:
        name = next(name for name, parameter in model.named_parameters() if not parameter.is_meta)
        raise ValueError(
            f"Only a part of this model is on the meta device, and {name} is not. "
            'Call model.to("meta") for a prediction, or load all weights.'
        )
    device = torch.device(device or available_accelerator() or "cpu")
    if device.type == "meta":
        raise ValueError('device must be one to predict for, such as "cuda" or "cpu".')
    return device


@contextmanager
def predicting(model: nn.Module, device: torch.device) -> Iterator[MetaMeter]:
    """Run steps of this model meanwhile as they would on `device`, with its compiled blocks in eager mode."""
    meter = MetaMeter(device)
    with ExitStack() as contexts:
        contexts.enter_context(announced(meter))
        contexts.enter_context(_compat.compiled_code_suspended())
        if device.type not in ("cpu", "mps"):
            stream = copy_streams[META] = _PredictedCopies()
            contexts.callback(copy_streams.pop, META)
            contexts.callback(offloader.offloaders.pop, stream, None)
        for context in (kernels_of(device), meter, autocast_of(device)):
            contexts.enter_context(context)
        for module in model.modules():
            # bitsandbytes packs such a weight when it reaches a real device.
            for name, weight in list(module.named_parameters(recurse=False)):
                if getattr(weight, "bnb_quantized", True) is False:
                    contexts.callback(setattr, module, name, weight)
                    setattr(module, name, _packed(weight))
        yield meter


def weight_bytes(model: nn.Module) -> int:
    """Return the memory of the weights and buffers, with the scales of those in 4 bits."""
    states = [getattr(parameter, "quant_state", None) for parameter in model.parameters()]
    states += [getattr(state, "state2", None) for state in states]
    scales = tensors_in([vars(state) for state in states if state is not None])
    return bytes_on(META, [*model.parameters(), *model.buffers(), *scales])


def _packed(weight: Any) -> Any:
    options = {
        name: getattr(weight, name)
        for name in ("blocksize", "compress_statistics", "quant_type", "quant_storage")
    }
    functional = sys.modules["bitsandbytes.functional"]
    with replaced(functional, "name2qmap", {}):  # That cache must not keep a meta tensor.
        data, state = functional.quantize_4bit(weight.data, **options)
    return type(weight)(data, False, state, bnb_quantized=True, **options)


class _PredictedCopies(CopyStream):
    """Stands for the copies between the host and an accelerator, and holds memory as long as they would."""

    def __init__(self) -> None:
        self.device = META
        self._seconds_per_byte = 1 / _BYTES_A_SECOND

    def compute_stream(self) -> Stream:
        return None

    def host_memory(self, size: int) -> Tensor:
        return self.device_memory(size, None)  # The offloader hides this allocation from the meter.

    def device_memory(self, size: int, compute: Stream) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=META)

    def copy(self, pairs: Sequence[tuple[Tensor, Tensor]], compute: Stream) -> Event:
        return None


def predict_peak(
    model: nn.Module, step: Callable[[], object], device: torch.device | str | None = None
) -> int:
    """Return a prediction of ``measure_peak(step)``, under the policies that the blocks have.

    Args:
        model: on the meta device.
        step: runs forward and backward, on a batch on the meta device.
        device: the kind to predict for, such as "cuda". By default this machine's accelerator, or its CPU.

    Raises:
        ValueError: the model has real weights.
    """
    if (target := device_to_predict_for(model, device)) is None:
        raise ValueError("predict_peak takes a model on the meta device. measure_peak measures a real one.")
    gradients = {parameter: parameter.grad for parameter in model.parameters()}
    try:
        with predicting(model, target) as meter, meter.running():
            step()
    finally:
        # A later prediction would take these for gradients that every step finds.
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
    return meter.intervals[0].peak
