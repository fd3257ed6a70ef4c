"""Stop a run, and go on later."""

import signal
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from options import RANK, RANKS, Options


class Checkpoints:
    def __init__(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer, options: Options) -> None:
        # 4-bit weights are made again from the original ones.
        adapters = torch.nn.ParameterList(optimizer.param_groups[0]["params"]) if options.qlora else None
        self._arguments = options.output / "checkpoint", adapters or model, optimizer
        self._metrics, self._steps = options.output / "metrics.jsonl", options.steps

    def save(self, step: int, batches_read: int) -> None:
        from leantrain_fsdp import save_checkpoint

        save_checkpoint(*self._arguments, {"step": step, "batches": batches_read})

    def start_anew(self) -> tuple[list[str], int, int]:
        """Like `load`. An earlier checkpoint moves aside, in case --resume was forgotten."""
        checkpoint = self._arguments[0]
        if RANK == 0 and checkpoint.exists():
            aside = Path(tempfile.mkdtemp(prefix="earlier-", dir=checkpoint.parent))
            for path in filter(Path.exists, (checkpoint, self._metrics)):
                path.rename(aside / path.name)
            print(f"Starting anew. The earlier run resumes with --resume --output {aside}", file=sys.stderr)
        return [], 0, 0

    def load(self) -> tuple[list[str], int, int]:
        """The metrics up to the checkpoint, its step, and how many batches it has seen."""
        from leantrain_fsdp import load_checkpoint

        try:
            lines = self._metrics.read_text().splitlines(keepends=True)
            position = load_checkpoint(*self._arguments)
        except (ValueError, OSError) as error:
            sys.exit(
                f"Cannot resume: {error}\nIt needs the --output of a run with --save-every or Ctrl-C, "
                "and that run's --model, --lora and --qlora."
            )
        if (step := position["step"]) > self._steps:
            sys.exit(
                f"Cannot resume: the checkpoint is of step {step}. Raise --steps, which counts all steps."
            )
        if RANK == 0:
            print(f"Resuming after step {step}.", file=sys.stderr)
        return lines[:step], step, position["batches"]


class Interruption:
    """Ctrl-C lets the step finish, so that weights and optimizer agree. A second one stops at once.

    torchrun kills its ranks 30 s after Ctrl-C. Creating `request` stops them too, and has no such limit.
    """

    def __init__(self, request: Path) -> None:
        self.seen, self._request = False, request
        signal.signal(signal.SIGINT, self._note)

    def _note(self, *_: object) -> None:
        self.seen = True
        signal.signal(signal.SIGINT, signal.default_int_handler)
        hurry = f" torchrun allows 30 s for that; to stop without a limit, create {self._request}." * (
            RANKS > 1
        )
        print(
            f"\nSaving a checkpoint after this step. Press Ctrl-C again to stop without one.{hurry}",
            file=sys.stderr,
        )

    def on_any_rank(self, device: torch.device) -> bool:
        if self._request.is_file():
            self._request.unlink(missing_ok=True)
            self.seen = True
        if RANKS == 1:
            return self.seen
        dist.all_reduce(count := torch.tensor(int(self.seen), device=device))
        return bool(count)
