"""Save and resume through torch.distributed.checkpoint, and export whole weights.

A checkpoint is a manifest and the folder of *shards* that it names.
"""

import contextlib
import os
import shutil
import uuid
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._compat import COMPILED_CHILD, EXTRA_STATE, reshard
from .._layout import layout_of, wrapper_of
from . import manifest
from .checksums import checksums_of
from .ranks import on_each_rank, on_first_rank, rank_and_count
from .values import as_json, in_one_piece, loadable

_EXACT_EXTRA = "extra.pt"  # This file is for what JSON would change, such as tuples and numbers as keys.

Folder = str | os.PathLike[str]


def save_checkpoint(
    folder: Folder, model: nn.Module, optimizer: torch.optim.Optimizer | None = None, extra: object = None
) -> None:
    """Save a `model` and its `optimizer`, with all that a scheduler has put into its groups.

    Args:
        folder: all ranks call this, on one that they share. Its last checkpoint stays whole until the new one
            is, and is then deleted.
        extra: such as the step, or a scheduler's `state_dict()`: tensors, what JSON holds, and Python's
            containers of those. `load_checkpoint` returns that of rank 0.

    Raises:
        TypeError: `extra` holds something that could not be loaded without running code.
    """
    from torch.distributed.checkpoint.filesystem import FileSystemWriter
    from torch.distributed.checkpoint.state_dict_saver import save

    from .optimizer_state import state_of

    folder = Path(folder)
    model = wrapper_of(model)
    state = {"model": _model_state(model)}
    if optimizer is not None:
        state["optimizer"] = state_of(model, optimizer)
    state = {name: loadable(_renamed(part, _plain_name), name) for name, part in state.items()}
    rest = state.get("optimizer", {"state": {}, "param_groups": []})
    for table in (state["model"], *rest["state"].values(), *rest["param_groups"]):
        table.update({name: in_one_piece(value) for name, value in table.items()})
    shards, readable = on_first_rank(lambda: _begin(folder, loadable(extra, "extra")))
    try:
        with _plain_errors():
            save(state, storage_writer=FileSystemWriter(folder / shards))
        files = checksums_of(folder / shards, _files_in(folder / shards))
        fields = {"shards": shards, "optimizer": optimizer is not None, "extra": readable, "files": files}
        on_first_rank(lambda: manifest.write(folder, fields))
    finally:
        if rank_and_count()[0] == 0:
            _clear_leftovers(folder)
    on_each_rank(lambda: None)  # Whatever comes next finds the folder tidy.


def _begin(folder: Path, extra: object) -> tuple[str, Any]:
    """Make a folder of shards. Return its name, and `extra` as JSON has it."""
    _clear_leftovers(folder)  # They go first, since they may be what fills the disk.
    (shards := folder / f"shards-{uuid.uuid4().hex}").mkdir(parents=True)
    readable, is_exact = as_json(extra)
    if not is_exact:
        with (shards / _EXACT_EXTRA).open("wb") as file:
            torch.save(extra, file)
            file.flush()
            os.fsync(file.fileno())
    return shards.name, readable


def _clear_leftovers(folder: Path) -> None:
    """Remove the shards that the manifest does not name. Those of a damaged one stay, for a rescue."""
    with contextlib.suppress(ValueError, OSError):
        current = manifest.read(folder)["shards"] if (folder / manifest.NAME).exists() else None
        for other in folder.iterdir():
            if other.name != current and manifest.SHARDS.fullmatch(other.name):
                shutil.rmtree(other, ignore_errors=True)


def load_checkpoint(folder: Folder, model: nn.Module, optimizer: torch.optim.Optimizer | None = None) -> Any:
    """Load a `model` and its `optimizer` from a `folder`, in place, and return the saved ``extra``.

    The ranks and the mode may differ from those that saved. The model may also be a plain one, in a process
    without a group.

    Raises:
        FileNotFoundError: the folder holds no finished checkpoint.
        ValueError: it is damaged, or of another model or optimizer. Nothing has changed then.
    """
    from torch.distributed.checkpoint.state_dict import set_model_state_dict
    from torch.distributed.checkpoint.state_dict_loader import load

    from . import optimizer_state
    from .safe_reading import SafePlanner, SafeReader
    from .stored_tree import StoredTree

    fields = on_first_rank(lambda: manifest.read(Path(folder)))
    if optimizer is not None and not fields.get("optimizer"):
        raise ValueError(f"{folder} was saved without an optimizer. Load only the model.")
    shards = Path(folder) / fields["shards"]
    files = fields.get("files", {})
    model = wrapper_of(model)
    _verify(shards, files)
    reader = SafeReader(shards)
    own_state = _model_state(model)
    own_names = {_plain_name(name): name for name in own_state}
    weights = _renamed(own_state, _plain_name)
    weights = {name: value for name, value in weights.items() if not name.endswith(EXTRA_STATE)}
    reader.check(weights)
    extra = fields.get("extra")
    if _EXACT_EXTRA in files:
        extra = torch.load(shards / _EXACT_EXTRA, "cpu", weights_only=True)

    def read(state: dict[str, Any]) -> dict[str, Any]:
        try:
            with _plain_errors():
                load(state, storage_reader=reader, planner=SafePlanner())
        except Exception as error:
            raise ValueError(f"{folder} cannot be read: {error}. Restore it from a copy.") from None
        return state

    def read_as_stored(chosen: Callable[[Any], bool]) -> dict[str, Any]:
        tree = StoredTree(reader.read_metadata(), weights, chosen)
        return tree.nested(read(tree.flat)) if tree.flat else {}

    def with_own_names(state: object) -> Any:
        return _renamed(state, lambda name: own_names.get(name, name))

    if optimizer is not None:
        stored: dict[str, Any] = {"state": {}} | read_as_stored(lambda path: path[0] == "optimizer")
        own_groups = _renamed(optimizer_state.state_of(model, optimizer)["param_groups"], _plain_name)
        optimizer_state.check_fit(stored, own_groups, optimizer)
    extra_states = read_as_stored(lambda path: path[0] == "model" and path[1].endswith(EXTRA_STATE))
    set_model_state_dict(model, own_state | with_own_names(read({"model": weights})["model"] | extra_states))
    if optimizer is not None:
        optimizer_state.restore(model, optimizer, with_own_names(stored))
    return extra


def _files_in(shards: Path) -> list[str]:
    names: list[str] = on_first_rank(lambda: [path.name for path in shards.iterdir()])
    return names


def _verify(shards: Path, expected: dict[str, str]) -> None:
    found = checksums_of(shards, expected.keys() & _files_in(shards) if expected else ())
    for name, checksum in expected.items():
        if found.get(name) != checksum:
            is_short = int(found.get(name, "0").split()[0]) < int(checksum.split()[0])
            fault = "is missing or cut short" if is_short else "differs from its checksum"
            raise ValueError(
                f"The checkpoint in {shards} is damaged: {name} {fault}. Restore it from a copy."
            )


def full_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """Return a sharded `model`'s whole weights, for export.

    All ranks call this. Rank 0 gets CPU tensors under the plain model's names, and the others {}.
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


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """Raise a rank's own error in place of torch's summary of them, which `except Exception` would miss."""
    from torch.distributed.checkpoint.api import CheckpointException

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is .*unavailable or uninitialized")
        try:
            yield
        except CheckpointException as error:
            raise next(iter(error.failures.values()))[0] from None


def _model_state(model: nn.Module) -> dict[str, Any]:
    from torch.distributed.checkpoint.state_dict import get_model_state_dict

    reshard(model)
    return get_model_state_dict(model)


def _plain_name(name: str) -> str:
    """Drop what `torch.compile` adds to a name."""
    # Workaround (no fix up to torch 2.16): torch leaves it in under FSDP1.
    return name.replace(f"{COMPILED_CHILD}.", "")


def _renamed(state: Any, rename: Callable[[str], str]) -> Any:
    if type(state) in (dict, OrderedDict):
        return {_renamed(key, rename): _renamed(value, rename) for key, value in state.items()}
    if isinstance(state, list):
        return [_renamed(item, rename) for item in state]
    return rename(state) if isinstance(state, str) else state
