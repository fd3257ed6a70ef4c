"""Read and write a checkpoint's *manifest*, which names its folder of shards and holds their checksums."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

FORMAT = "leantrain-fsdp-checkpoint"
VERSION = 1
NAME = "checkpoint.json"
MOST_BYTES = 16 * 2**20
SHARDS = re.compile(r"shards-[0-9a-f]{32}")


def write(folder: Path, fields: dict[str, Any]) -> None:
    """Replace the manifest atomically, which is what commits a save."""
    manifest = {"format": FORMAT, "version": VERSION, **fields}
    text = json.dumps(manifest | {"checksum": _checksum(manifest)}, indent=2) + "\n"
    if len(text) > MOST_BYTES:
        raise ValueError("extra takes more than 16 MiB as JSON. Store large things in a file of their own.")
    with (draft := folder / fields["shards"] / NAME).open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(folder / NAME)


def read(folder: Path) -> dict[str, Any]:
    path = folder / NAME
    if not path.is_file():
        raise FileNotFoundError(f"{folder} holds no finished checkpoint: {NAME} is missing.")
    try:
        with path.open("rb") as file:
            manifest = json.loads(file.read(MOST_BYTES))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON of up to 16 MiB ({error}). Restore it from a copy.") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError(f"{path} was not written by save_checkpoint. Pass the folder that was.")
    if manifest.get("version") != VERSION:
        raise ValueError(
            f"{path} has version {manifest.get('version')!r}; this release reads {VERSION}. Upgrade."
        )
    if not SHARDS.fullmatch(name := str(manifest.get("shards"))) or not (folder / name).is_dir():
        raise ValueError(f"{path} names the shards {name!r}, which are missing. Copy the whole folder.")
    if {"files", "checksum"} & manifest.keys() and manifest.pop("checksum", None) != _checksum(manifest):
        raise ValueError(f"{path} is damaged or was edited: its checksum differs. Restore it from a copy.")
    return manifest


def _checksum(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(json.loads(json.dumps(manifest)), sort_keys=True).encode()).hexdigest()
