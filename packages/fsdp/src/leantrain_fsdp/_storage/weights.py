"""Give a model that was built on the meta device its weights, one unit at a time.

The *source* is a safetensors file or folder, or a state dict. Its *catalogue* has each tensor's shape and a
way to read it.
"""

import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _compat
from .._common.prediction import prediction_for
from .._compat import CHECKPOINTED_CHILD, COMPILED_CHILD
from .._layout import replace_tensors

Source = str | os.PathLike[str] | Mapping[str, Tensor]
_INDEX = "model.safetensors.index.json"
_MOST_INDEX_BYTES = 100 * 2**20
_ADAPTER = re.compile(r"lora_(embedding_)?[AB]\.")
# What wrappers and PEFT add to a name.
_ADDED = {COMPILED_CHILD, CHECKPOINTED_CHILD, "base_layer", "original_module", "modules_to_save"}


class _StoredTensor(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], Tensor]


class WeightLoader:
    """Fills a model's tensors from a source of weights.

    Making one checks the names and shapes, and changes nothing.
    """

    def __init__(self, model: nn.Module, source: Source | None, device: torch.device) -> None:
        self.model = model
        self.device = device
        stored = {} if source is None else _catalogue(source)
        named = [
            *model.named_parameters(remove_duplicate=False),
            *model.named_buffers(remove_duplicate=False),
        ]
        self.found: dict[Tensor, _StoredTensor] = {}
        for name, tensor in named:
            entry = next((stored[key] for key in _keys_for(name) if key in stored), None)
            if entry is not None and entry.shape != tuple(tensor.shape):
                raise ValueError(
                    f"{name} has the shape {list(tensor.shape)}, and in weights {list(entry.shape)}."
                )
            if entry is not None:
                self.found.setdefault(tensor, entry)
        missing = {tensor: name for name, tensor in reversed(named) if tensor not in self.found}
        adapters = {
            p for layer in _adapter_layers(model) for n, p in layer.named_parameters() if _ADAPTER.match(n)
        }
        lacking = [n for t, n in missing.items() if isinstance(t, nn.Parameter) and t not in adapters]
        if source is None and any(tensor.is_meta for tensor in model.parameters()):
            raise ValueError("The model is on the meta device. Pass weights=, such as a safetensors folder.")
        if source is not None and lacking:
            raise ValueError(
                f"weights lacks {len(lacking)} parameters, such as {lacking[-1]}. Is it for this model?"
            )
        self.buffers = self._initialised(
            [t for t in missing if t.is_meta and not isinstance(t, nn.Parameter)], missing
        )
        self.adapters = {adapter for adapter in adapters if adapter.is_meta and adapter in missing}

    def make_buffers(self) -> None:
        held = {
            buffer: self.found.pop(buffer).read() for buffer in self.model.buffers() if buffer in self.found
        }
        made = {buffer: buffer for buffer in self.model.buffers()} | self.buffers | held
        replace_tensors(self.model, {old: new.to(self.device, old.dtype) for old, new in made.items()})

    def replaces(self, parameter: Tensor) -> bool:
        return parameter in self.found or parameter in self.adapters

    def fill(self, unit: nn.Module) -> None:
        made: dict[Tensor, Tensor] = {}
        for old in unit.parameters():
            if self.replaces(old):
                content = torch.empty(old.shape, dtype=old.dtype, device=self.device)
                if old in self.found:
                    content.copy_(self.found.pop(old).read())
                made[old] = nn.Parameter(content, old.requires_grad)
        fresh = [layer for layer in _adapter_layers(unit) if not self.adapters.isdisjoint(layer.parameters())]
        replace_tensors(unit, made)
        for layer in fresh:
            for name in layer.r:
                layer.reset_lora_parameters(name, True)

    def _initialised(self, buffers: list[Tensor], names: dict[Tensor, str]) -> dict[Tensor, Tensor]:
        """Make buffers that no file holds, such as rotary frequencies, with the model's initialisers."""
        from_zeros = self._initialised_from(0, buffers)
        from_ones = self._initialised_from(1, buffers)
        for buffer, content in from_zeros.items():
            if content.is_meta or not content.equal(from_ones[buffer]):
                raise ValueError(
                    f"The buffer {names[buffer]} is on the meta device, and neither in weights nor set by "
                    "its module's reset_parameters(). Assign its values before calling shard."
                )
        return from_zeros

    def _initialised_from(self, filler: int, buffers: list[Tensor]) -> dict[Tensor, Tensor]:
        made = {b: torch.full(b.shape, filler, dtype=b.dtype, device=self.device) for b in buffers}
        for path, module in self.model.named_modules():
            store = _compat.tensor_stores(module)[1]
            own = {name: buffer for name, buffer in store.items() if buffer in made}
            store.update({name: made[buffer] for name, buffer in own.items()})
            try:
                if own:
                    _initialise(self.model, path)
                made.update({buffer: store[name] for name, buffer in own.items()})
            finally:
                store.update(own)
        return made


def leave_the_meta_device_in_a_dry_run(model: nn.Module) -> None:
    """A dry run needs no weights, and the tensors that it makes take no memory."""
    if prediction_for(torch.device("cpu")) is not None:
        made = {
            old: torch.empty_like(old, device="cpu")
            for old in (*model.parameters(), *model.buffers())
            if old.is_meta
        }
        made |= {old: nn.Parameter(made[old], old.requires_grad) for old in model.parameters() if old.is_meta}
        replace_tensors(model, made)


def _initialise(model: nn.Module, path: str) -> None:
    module: Any = model.get_submodule(path)
    parts = path.split(".")
    parents: list[Any] = [model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts), -1, -1)]
    # The models of transformers have this method.
    owner = next((parent for parent in parents if hasattr(parent, "_init_weights")), None)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
        elif owner is not None:
            owner._init_weights(module)


def _adapter_layers(model: nn.Module) -> list[Any]:
    return [part for part in model.modules() if hasattr(type(part), "reset_lora_parameters")]


def _keys_for(name: str) -> list[str]:
    parts = name.split(".")
    copies = {index + 1 for index, part in enumerate(parts) if part == "modules_to_save"}
    plain = ".".join(part for index, part in enumerate(parts) if part not in _ADDED and index not in copies)
    base = plain.removeprefix("base_model.model.")
    return [name, plain, base, base.partition(".")[2]]  # The last name is for files that hold only the trunk.


def _catalogue(source: Source) -> dict[str, _StoredTensor]:
    if isinstance(source, Mapping):
        return {name: _StoredTensor(tuple(tensor.shape), tensor.detach) for name, tensor in source.items()}
    try:
        from safetensors import SafetensorError, safe_open
    except ImportError as error:
        raise ImportError("Reading weights from files needs safetensors: pip install safetensors") from error

    def stored(file: Path, name: str, shape: list[int]) -> _StoredTensor:
        def read() -> Tensor:
            # The file is opened anew, so that the pages of earlier blocks are unmapped.
            with safe_open(file, "pt") as opened:
                tensor: Tensor = opened.get_tensor(name)
                return tensor

        return _StoredTensor(tuple(shape), read)

    entries: dict[str, _StoredTensor] = {}
    for file in _files(Path(source)):
        try:
            with safe_open(file, "pt") as opened:
                names = opened.keys()
                entries |= {name: stored(file, name, opened.get_slice(name).get_shape()) for name in names}
        except (SafetensorError, OSError) as error:
            raise ValueError(
                f"{file} is not a readable safetensors file ({error}). Fetch it again."
            ) from None
    return entries


def _files(path: Path) -> list[Path]:
    if (path / _INDEX).is_file():
        try:
            with (path / _INDEX).open("rb") as index:
                names = json.loads(index.read(_MOST_INDEX_BYTES))["weight_map"].values()
            return sorted({path / Path(name).name for name in names})
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise ValueError(
                f"{path / _INDEX} is not JSON of up to 100 MiB with a weight_map. Fetch it again."
            ) from None
    files = [path] if path.is_file() else [file for file in [path / "model.safetensors"] if file.is_file()]
    if not files:
        raise FileNotFoundError(
            f"{path} is neither a safetensors file nor a folder that save_pretrained wrote."
        )
    return files
