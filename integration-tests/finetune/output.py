"""Keep the output folder to one run's results, and replace them only by complete ones.

While the folder holds a model, a run writes to `unfinished/` inside it. Once that run has saved its own
model, the two change places by renames, which the next run completes if this one is killed among them.
"""

import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from options import RANK, RANKS, Options, notify

_PROGRESS = ("checkpoint", "metrics.jsonl", "tensorboard", "training.png")
_MODEL = ("config.json", "generation_config.json", "model.safetensors*", "model-?????-of-?????.safetensors")
_MODEL += ("pytorch_model.bin*", "pytorch_model-?????-of-?????.bin")
_ADAPTERS = ("adapter_config.json", "adapter_model.*")
_TOKENIZER = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json")
_TOKENIZER += (
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.j*",
    "additional_chat_templates",
)
# The successor's folder has these names in turn: as it trains, as the earlier run leaves, and as it moves in.
_UNFINISHED, _COMPLETE, _ARRIVING = "unfinished", ".complete", ".arriving"
# These files mark a successor that goes on from the folder's checkpoint, or that adapts the folder's model.
_CONTINUES, _ADAPTS = ".continues", ".adapts"


class Folders(NamedTuple):
    own: Path  # in which this run writes
    resumed: Path  # whose checkpoint and metrics --resume reads


def begin(options: Options) -> Folders:
    folders = [_begin(options.output, options.resume) if RANK == 0 else None]
    if RANKS > 1:
        dist.broadcast_object_list(folders)
    return folders[0]


def _begin(output: Path, resumes: bool) -> Folders:
    unfinished = output / _UNFINISHED
    own = (
        unfinished if _found(output, *_MODEL, *_ADAPTERS) or (unfinished / "checkpoint").exists() else output
    )
    if resumes and (own == output or (own / "checkpoint").exists()):
        return Folders(own, own)
    if earlier := _found(own, *_PROGRESS):
        aside = _move_aside(earlier, output)
        if (aside / "checkpoint").exists():
            notify(f"Starting anew. The earlier run resumes with --resume --output {aside}")
    if own == unfinished:
        shutil.rmtree(own, ignore_errors=True)
        own.mkdir()
        notify(f"{output} keeps its model until this run is complete. Meanwhile the logs are in {own}")
    if resumes:
        (own / _CONTINUES).touch()
        for board in _found(output, "tensorboard"):
            shutil.copytree(board, own / board.name)
    return Folders(own, output)


def finish(folders: Folders, saved: Path, options: Options) -> None:
    """Make the run's logs, and the files in `saved`, the output folder's results."""
    output = options.output
    if options.adapters_only and output.resolve() == Path(options.model).resolve():
        (saved / _ADAPTS).touch()
    if folders.own == output:
        (saved / _CONTINUES).touch()
    else:
        _move(list(saved.iterdir()), folders.own)
        saved = folders.own
    saved.rename(output / _COMPLETE)
    change_places(output)


def change_places(output: Path) -> None:
    """Let a complete successor, if there is one, take the earlier run's place."""
    if (successor := output / _COMPLETE).exists():
        names = {path.name for path in successor.iterdir()}
        model = _found(output, *_ADAPTERS, *(() if _ADAPTS in names else _MODEL))
        model = _found(output, *_TOKENIZER) + model if model or _ADAPTS in names else []
        progress = [
            path for path in _found(output, *_PROGRESS) if _CONTINUES not in names or path.name in names
        ]
        # A model supersedes a model and adapters supersede adapters, and a run its own beginning. All else is
        # kept.
        supersedes = (
            not _found(output, *(_MODEL if "adapter_config.json" in names else _ADAPTERS)) or _ADAPTS in names
        )
        dropped = model * supersedes + progress * (_CONTINUES in names)
        kept = {*model, *progress, *filter(Path.exists, (output / name for name in names))} - {*dropped}
        if kept:
            notify(f"What the earlier run left has moved to {_move_aside(sorted(kept), output)}")
        (bin := successor / ".superseded").mkdir(exist_ok=True)
        _move(dropped, bin)
        successor.rename(output / _ARRIVING)
    if (successor := output / _ARRIVING).exists():
        _move([path for path in successor.iterdir() if not path.name.startswith(".")], output)
        shutil.rmtree(successor)


def _found(folder: Path, *patterns: str) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern)]


def _move(paths: list[Path], folder: Path) -> None:
    for path in paths:
        path.replace(folder / path.name)


def _move_aside(paths: list[Path], output: Path) -> Path:
    _move(paths, aside := Path(tempfile.mkdtemp(prefix="earlier-", dir=output)))
    return aside
