"""Reach inside torch.distributed.checkpoint."""

from typing import Any

import torch

from .._common.patching import replaced


def without_trial_steps() -> Any:
    """Return a context in which torch's helpers for state dicts leave an optimizer without state alone."""
    # Workaround (no fix up to torch 2.16): they take a step at a rate of 0, which Adam counts, LBFGS refuses
    # and a relative step ignores, https://github.com/pytorch/pytorch/issues/164929.
    from torch.distributed.checkpoint import state_dict

    return replaced(state_dict, "_init_optim_state", lambda optimizer: None)


EXTRA_STATE = "_extra_state"  # The names of what `get_extra_state` returns end with this.


# By module, all that torch's pickled metadata refers to.
METADATA_CLASSES = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("BytesStorageMetadata", "ChunkStorageMetadata", "TensorStorageMetadata"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
}
