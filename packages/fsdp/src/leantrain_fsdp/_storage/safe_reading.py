"""Read torch's distributed checkpoints without running code from a file.

Workaround (no fix up to torch 2.16): torch unpickles the metadata and every value that is not a tensor,
https://github.com/pytorch/pytorch/issues/189308.
"""

import io
import pickle
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata

from .._compat import EXTRA_STATE, METADATA_CLASSES

_MOST_METADATA_BYTES = 2**31


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name.endswith("Path"):
            return Path
        if name not in METADATA_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return super().find_class(module, name)


class SafeReader(FileSystemReader):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        try:
            if (path := folder / ".metadata").stat().st_size > _MOST_METADATA_BYTES:
                raise ValueError("it is larger than 2 GiB")
            self._stored: Metadata = _Unpickler(io.BytesIO(path.read_bytes())).load()
            ends: dict[str, int] = {}
            for piece in self._stored.storage_data.values():
                ends[piece.relative_path] = max(piece.offset + piece.length, ends.get(piece.relative_path, 0))
            for name, end in ends.items():
                if Path(name).name != name or (folder / name).stat().st_size < end:
                    raise ValueError(f"{name} is cut short")
        except Exception as error:
            raise ValueError(
                f"The checkpoint in {folder} is damaged: {error}. Restore it from a copy."
            ) from None

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._stored

    def check(self, model_state: dict[str, Any]) -> None:
        """Refuse a checkpoint whose names or shapes are not the model's, before anything is overwritten."""
        entries = self._stored.state_dict_metadata.items()
        stored = {
            key[len("model.") :]: entry
            for key, entry in entries
            if key.startswith("model.") and EXTRA_STATE not in key
        }
        for name, tensor in model_state.items():
            if isinstance(tensor, torch.Tensor) and getattr(stored.get(name), "size", None) != tensor.size():
                raise ValueError(
                    f"The checkpoint has no {name} of shape {list(tensor.size())}. Is it of this model?"
                )
        if extra := [
            name for name, entry in stored.items() if name not in model_state and hasattr(entry, "size")
        ]:
            raise ValueError(f"The model has no {extra[0]}, and the checkpoint does. Is it of this model?")


class SafePlanner(DefaultLoadPlanner):
    def load_bytes(self, read_item: Any, value: io.BytesIO) -> None:
        torch.save(torch.load(value, weights_only=True), checked := io.BytesIO())
        super().load_bytes(read_item, io.BytesIO(checked.getvalue()))
