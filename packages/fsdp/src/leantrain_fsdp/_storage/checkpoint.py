"""Save and resume through torch.distributed.checkpoint, and export whole weights.

A checkpoint's *manifest* names its folder of *shards*. Replacing the manifest is what commits a save.
"""

import json
import os
import re
import shutil
import uuid
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._compat import COMPILED_CHILD
from .._layout import layout_of, reshard, wrapper_of

FORMAT, VERSION = "leantrain-fsdp-checkpoint", 1
_MANIFEST, _MOST_MANIFEST_BYTES = "checkpoint.json", 16 * 2**20
_SHARDS = re.compile(r"shards-[0-9a-f]{32}")

Folder = str | os.PathLike[str]


def save_checkpoint(
    folder: Folder, model: nn.Module, optimizer: torch.optim.Optimizer | None = None, extra: Any = None
) -> None:
    """Save a model and its optimizer.

    All ranks call this, on a folder that they share. Until it is done, the folder's last one stays whole.

    Args:
        extra: anything that JSON holds, such as the step. `load_checkpoint` returns that of rank 0.
    """
    from torch.distributed.checkpoint.filesystem import FileSystemWriter
    from torch.distributed.checkpoint.state_dict_saver import save

    folder = Path(folder)
    name = _on_first_rank(lambda: f"shards-{uuid.uuid4().hex}")
    manifest = {"format": FORMAT, "version": VERSION, "shards": name, "optimizer": optimizer is not None}
    text = _on_first_rank(lambda: _as_json(manifest | {"extra": extra}))
    has_not_stepped, model = optimizer is not None and not optimizer.state, wrapper_of(model)
    state = _stored_form(_model_state(model), model, optimizer)
    if optimizer is not None and has_not_stepped:
        # Workaround (no fix up to torch 2.16): torch has just taken an empty step, which Adam would count,
        # https://github.com/pytorch/pytorch/issues/164929.
        optimizer.state.clear()
        state["optimizer"]["state"] = {}
    with _in_one_process_too():
        save(state, storage_writer=FileSystemWriter(folder / name))

    def commit() -> None:
        with (folder / name / _MANIFEST).open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        (folder / name / _MANIFEST).replace(folder / _MANIFEST)
        for other in folder.iterdir():
            if other.name != name and _SHARDS.fullmatch(other.name):
                shutil.rmtree(other, ignore_errors=True)

    _on_first_rank(commit)


def load_checkpoint(folder: Folder, model: nn.Module, optimizer: torch.optim.Optimizer | None = None) -> Any:
    """Load in place, and return `extra`. The ranks and the mode may differ from those that saved.

    The model may also be a plain one, in a process without a group.
    """
    from torch.distributed.checkpoint.api import CheckpointException
    from torch.distributed.checkpoint.state_dict import (
        StateDictOptions,
        set_model_state_dict,
        set_optimizer_state_dict,
    )
    from torch.distributed.checkpoint.state_dict_loader import load

    from .safe_reading import SafePlanner, SafeReader

    manifest = _on_first_rank(lambda: _read_manifest(Path(folder)))
    if optimizer is not None and not manifest.get("optimizer"):
        raise ValueError(f"{folder} was saved without an optimizer. Load only the model.")
    reader, model = SafeReader(Path(folder) / manifest["shards"]), wrapper_of(model)
    own_state = _model_state(model)
    own_names = {_plain_name(name): name for name in own_state}
    reader.check(_renamed(own_state, _plain_name))
    with _without_training_state(optimizer):
        state = _stored_form(own_state, model, optimizer)
        if optimizer is not None:
            reader.narrow_to_stored(state["optimizer"]["state"])
        try:
            with _in_one_process_too():
                load(state, storage_reader=reader, planner=SafePlanner())
        except CheckpointException as error:
            cause = next(iter(error.failures.values()))[0]
            raise ValueError(f"{folder} is damaged, or of another kind of optimizer: {cause}") from None
        state = _renamed(state, lambda name: own_names.get(name, name))
        set_model_state_dict(model, state["model"])
        if optimizer is not None:
            set_optimizer_state_dict(
                model, optimizer, state["optimizer"], options=StateDictOptions(strict=False)
            )
    return manifest.get("extra")


def full_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """Gather the weights for export.

    All ranks call this. Rank 0 gets whole CPU tensors under the plain model's names, and the others {}.
    """
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    model = wrapper_of(model)
    reshard(model)
    layout = layout_of(model)
    # Workaround (drop with torch 2.16): from a CPU, FSDP1 would "offload" into the very storage that it then
    # frees, https://github.com/pytorch/pytorch/issues/188989.
    offloads = layout.mode != "fsdp1" or layout.device.type != "cpu"
    options = StateDictOptions(full_state_dict=True, cpu_offload=offloads)
    state: dict[str, Any] = get_model_state_dict(model, options=options)
    return _renamed(state, _plain_name) if dist.get_rank() == 0 else {}


@contextmanager
def _in_one_process_too() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is .*unavailable or uninitialized")
        yield


def _model_state(model: nn.Module) -> dict[str, Any]:
    from torch.distributed.checkpoint.state_dict import get_model_state_dict

    reshard(model)
    return get_model_state_dict(model)


def _stored_form(weights: dict[str, Any], model: nn.Module, optimizer: torch.optim.Optimizer | None) -> Any:
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    state = {"model": weights}
    if optimizer is not None:
        state["optimizer"] = get_optimizer_state_dict(model, optimizer)
    return _renamed(state, _plain_name)


@contextmanager
def _without_training_state(optimizer: torch.optim.Optimizer | None) -> Iterator[None]:
    """Hide the optimizer's state and the gradients, so that torch lays out a whole state to load into."""
    # Workaround (no fix up to torch 2.16): torch lays it out only if it finds neither state nor gradients,
    # https://github.com/pytorch/pytorch/issues/140898.
    if optimizer is None:
        yield
        return
    gradients = {
        parameter: parameter.grad for group in optimizer.param_groups for parameter in group["params"]
    }
    state, optimizer.state = optimizer.state, defaultdict(dict)
    optimizer.zero_grad()
    try:
        yield
    except BaseException:
        optimizer.state = state
        raise
    finally:
        for parameter, gradient in gradients.items():
            parameter.grad = gradient


def _plain_name(name: str) -> str:
    """Drop what `torch.compile` adds to a name."""
    # Workaround (no fix up to torch 2.16): torch leaves it in under FSDP1.
    return name.replace(f"{COMPILED_CHILD}.", "")


def _renamed(state: Any, rename: Callable[[str], str]) -> Any:
    if isinstance(state, dict):
        return {_renamed(key, rename): _renamed(value, rename) for key, value in state.items()}
    if isinstance(state, list):
        return [_renamed(item, rename) for item in state]
    return rename(state) if isinstance(state, str) else state


def _as_json(manifest: dict[str, Any]) -> str:
    try:
        text = json.dumps(manifest, indent=2) + "\n"
    except TypeError as error:
        raise TypeError(f"extra must hold only what JSON does: {error}.") from None
    if len(text) > _MOST_MANIFEST_BYTES:
        raise ValueError("extra takes more than 16 MiB as JSON. Store large things in a file of their own.")
    return text


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / _MANIFEST
    if not path.is_file():
        raise FileNotFoundError(f"{folder} holds no finished checkpoint: {_MANIFEST} is missing.")
    try:
        with path.open("rb") as file:
            manifest = json.loads(file.read(_MOST_MANIFEST_BYTES))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON of up to 16 MiB ({error}). Restore it from a copy.") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError(f"{path} was not written by save_checkpoint. Pass the folder that was.")
    if manifest.get("version") != VERSION:
        raise ValueError(
            f"{path} has version {manifest.get('version')!r}; this release reads {VERSION}. Upgrade."
        )
    if not _SHARDS.fullmatch(name := str(manifest.get("shards"))) or not (folder / name).is_dir():
        raise ValueError(f"{path} names the shards {name!r}, which are missing. Copy the whole folder.")
    return manifest


def _on_first_rank(function: Callable[[], Any]) -> Any:
    """Run `function` on rank 0, and give all ranks its result or its error."""
    if not dist.is_initialized():
        return function()
    outcome: list[Any] = [None]
    if dist.get_rank() == 0:
        try:
            outcome[0] = function()
        except Exception as error:
            outcome[0] = error
    dist.broadcast_object_list(outcome, 0)
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]
