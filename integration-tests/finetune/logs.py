"""Write each step's metrics to metrics.jsonl, TensorBoard and the progress bar."""

import json
from importlib.util import find_spec
from pathlib import Path

from tqdm import tqdm

from options import RANK


class Log:
    """Only rank 0 writes. `history` is the lines of the steps before a checkpoint."""

    def __init__(self, history: list[str], done: int, last: int, folder: Path) -> None:
        self._path = folder / "metrics.jsonl"
        self._board = None
        self._progress = tqdm(total=last, initial=done, unit="step", disable=RANK > 0)
        if RANK == 0:
            (draft := self._path.with_suffix(".draft")).write_text("".join(history))
            draft.replace(self._path)
        if RANK == 0 and find_spec("tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(folder / "tensorboard", purge_step=done and done + 1)

    def write(self, metrics: dict[str, float]) -> None:
        if RANK > 0:
            return
        with self._path.open("a") as file:
            file.write(json.dumps(metrics) + "\n")
        self._progress.set_postfix(
            {name: metrics[name] for name in ("loss", "tokens_per_second")}, refresh=False
        )
        self._progress.update()
        for name in () if self._board is None else sorted(metrics.keys() - {"step"}, reverse=True):
            step = metrics["step"] - name.endswith("_before")
            self._board.add_scalar(name.removesuffix("_before"), metrics[name], step)

    def close(self) -> None:
        self._progress.close()
        if self._board is not None:
            self._board.close()
