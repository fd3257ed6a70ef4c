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
_WEIGHTS = ("model.safetensors", "model-?????-of-?????.safetensors")
_WEIGHTS += ("pytorch_model.bin", "pytorch_model-?????-of-?????.bin")
_MODEL = ("config.json", "generation_config.json", *_WEIGHTS)
_MODEL += ("model.safetensors.index.json", "pytorch_model.bin.index.json")
_ADAPTERS = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
_TOKENIZER = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json")
_TOKENIZER += ("added_tokens.json", "vocab.json", "merges.txt", "chat_template.jinja", "chat_template.json")
_TOKENIZER += ("additional_chat_templates",)
# The successor's folder has these names in turn: as it trains, as the earlier run leaves, and as it moves in.
_UNFINISHED = "unfinished"
_COMPLETE = ".complete"
_ARRIVING = ".arriving"
# These files mark a successor that goes on from the folder's checkpoint, or that adapts the folder's model.
_CONTINUES = ".continues"
_ADAPTS = ".adapts"
_BIN = ".superseded"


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
    is_taken = _found(output, *_WEIGHTS, *_ADAPTERS) or (unfinished / "checkpoint").exists()
    own = unfinished if is_taken else output
    if resumes and (own == output or (own / "checkpoint").exists()):
        return Folders(own, own)
    if earlier := _found(own, *_PROGRESS):
        aside = _move_aside(earlier, output)
        if (aside / "checkpoint").exists():
            notify(f"Starting anew. The earlier run resumes with --resume --output {aside}")
    if own == unfinished:
        own.mkdir(exist_ok=True)
        (own / _CONTINUES).unlink(missing_ok=True)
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
        if leftovers := _found(
            folders.own, *_MODEL, *_ADAPTERS, *_TOKENIZER
        ):  # of a run that was killed here
            _move_aside(leftovers, output)
        _move(list(saved.iterdir()), folders.own)
        saved = folders.own
    saved.rename(output / _COMPLETE)
    change_places(output)


def change_places(output: Path) -> None:
    """Let a complete successor, if there is one, take the earlier run's place."""
    if (successor := output / _COMPLETE).exists():
        names = {path.name for path in successor.iterdir()}
        model = _found(output, *_ADAPTERS)
        if _ADAPTS not in names and _found(output, *_WEIGHTS, *_ADAPTERS):
            # The weights go last, so that a run that completes this still knows the rest for a model's.
            model = _found(output, *_TOKENIZER, *_MODEL, *_ADAPTERS)
            model.sort(key=lambda path: path.suffix in (".safetensors", ".bin"))
        progress = [
            each for each in _found(output, *_PROGRESS) if _CONTINUES not in names or each.name in names
        ]
        # A model supersedes a model, adapters supersede adapters, and a run its own beginning. The rest is
        # kept.
        other_kind = _WEIGHTS if "adapter_config.json" in names else _ADAPTERS
        supersedes = _ADAPTS in names or not _found(output, *other_kind)
        dropped = progress * (_CONTINUES in names) + model * supersedes
        in_the_way = [output / name for name in sorted(names) if (output / name).exists()]
        if kept := [path for path in dict.fromkeys([*progress, *model, *in_the_way]) if path not in dropped]:
            notify(f"What the earlier run left has moved to {_move_aside(kept, output)}")
        (successor / _BIN).mkdir(exist_ok=True)
        _move(dropped, successor / _BIN)
        successor.rename(output / _ARRIVING)
    if (successor := output / _ARRIVING).exists():
        _move([path for path in successor.iterdir() if path.name not in (_CONTINUES, _ADAPTS, _BIN)], output)
        shutil.rmtree(successor)


def _found(folder: Path, *patterns: str) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern)]


def _move(paths: list[Path], folder: Path) -> None:
    for path in paths:
        path.replace(folder / path.name)


def _move_aside(paths: list[Path], output: Path) -> Path:
    _move(paths, aside := Path(tempfile.mkdtemp(prefix="earlier-", dir=output)))
    return aside
