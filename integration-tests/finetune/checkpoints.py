"""Stop a run, and go on later."""

import contextlib
import json
import signal
import sys
from collections.abc import Iterator
from typing import NoReturn

import torch
import torch.distributed as dist

from data import Examples
from options import RANKS, Options, notify
from output import Folders

# The options with which a resumed run would leave the path of an unbroken one.
_DECISIVE = (
    "lr schedule warmup weight_decay seed batch_size pack max_length holdout lora_dropout bf16 bf16_weights"
)
_OF_THE_FIRST_RELEASE = {
    "--pack": None,
    "--holdout": 0,
    "--schedule": "constant",
    "the run's unit": "--steps",
}


class Checkpoints:
    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        examples: Examples,
        folders: Folders,
        options: Options,
    ) -> None:
        # 4-bit weights are made again from the original ones.
        self._model = torch.nn.ParameterList(optimizer.param_groups[0]["params"]) if options.qlora else model
        self._optimizer = optimizer
        self._options = options
        self._folders = folders
        self._data = f"{len(examples)} examples of {examples.lengths.sum()} tokens"

    def _settings(self) -> dict[str, object]:
        options = self._options
        settings = {f"--{name.replace('_', '-')}": getattr(options, name) for name in _DECISIVE.split()}
        settings |= {"--data": self._data, "the run's unit": "--epochs" if options.epochs else "--steps"}
        settings["--accumulate times the ranks"] = options.accumulate * RANKS
        if options.schedule != "constant" or 0 < options.warmup < 1:
            settings["the schedule's length"] = options.epochs or options.steps
        return settings

    def save(self, step: int, batches_read: int) -> None:
        from leantrain_fsdp import save_checkpoint

        extra = {"step": step, "batches": batches_read, "alpha": self._options.lora_alpha}
        save_checkpoint(
            self._folders.own / "checkpoint",
            self._model,
            self._optimizer,
            extra | {"settings": self._settings()},
        )

    def load(self) -> tuple[list[str], int, int]:
        """Return the metrics up to the checkpoint, its step, and how many batches it has seen."""
        from leantrain_fsdp import load_checkpoint

        options = self._options
        try:
            extra = load_checkpoint(self._folders.resumed / "checkpoint", self._model, self._optimizer)
        except (ValueError, OSError) as error:
            sys.exit(
                f"Cannot resume: {error}\nIt needs the --output of a run with --save-every or Ctrl-C, "
                "and that run's --model, --lora, --lora-targets and --qlora."
            )
        if (step := extra["step"]) > options.steps and not options.epochs:
            sys.exit(
                f"Cannot resume: the checkpoint is of step {step}. Raise --steps, which counts all steps."
            )
        if (alpha := extra.get("alpha", options.lora and 2 * options.lora)) != options.lora_alpha:
            sys.exit(f"Cannot resume: the adapters were trained with --lora-alpha {alpha:g}. Pass that.")
        notify(f"Resuming after step {step}.")
        before = extra.get(
            "settings", _OF_THE_FIRST_RELEASE | {"--lr": self._optimizer.param_groups[0]["lr"]}
        )
        options.lr = options.lr if options.is_lr_given else before["--lr"]
        for name, value in self._settings().items():
            if before.get(name, value) != value:
                notify(f"{name} was {before[name]}, and is now {value}. The run goes on with that.")
        metrics = self._folders.resumed / "metrics.jsonl"
        lines = metrics.read_text().splitlines(keepends=True) if metrics.exists() else []
        history = [line for line in lines if line.endswith("\n") and json.loads(line)["step"] <= step]
        return history, step, extra["batches"]


class Interruption:
    """Ctrl-C or SIGTERM lets the step finish, so that weights and optimizer agree. Ctrl-C then stops at once.

    torchrun kills its ranks 30 s after either. Creating the file `stop` stops them too, without that limit.
    """

    def __init__(self, options: Options) -> None:
        self._signal = 0
        self._request = options.output / "stop"
        self._options = options
        for number in () if options.stock else (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._note)

    def _note(self, number: int, _: object) -> None:
        self._signal = number
        signal.signal(signal.SIGINT, signal.default_int_handler)
        hurry = f" torchrun allows 30 s for that; to stop without a limit, create {self._request}." * (
            RANKS > 1
        )
        notify(f"\nSaving a checkpoint after this step. Press Ctrl-C to stop without one.{hurry}")

    def on_any_rank(self) -> bool:
        if self._request.is_file() and not self._options.stock:
            self._request.unlink(missing_ok=True)
            self._signal = signal.SIGINT
        if RANKS > 1:
            dist.all_reduce(
                number := torch.tensor(int(self._signal), device=self._options.device), dist.ReduceOp.MAX
            )
            self._signal = int(number)
        return bool(self._signal)

    @contextlib.contextmanager
    def saving_if_it_breaks_the_step(self, checkpoints: Checkpoints, *before: int) -> Iterator[None]:
        """A signal also ends the C++ compiler, and with it the step. `before` is the position until then."""
        try:
            yield
        except Exception:
            if RANKS > 1 or not self._signal:
                raise
            checkpoints.save(*before)
            self.exit(before[0])

    def exit(self, step: int) -> NoReturn:
        notify(f"Stopped after step {step}. To go on, add --resume to the same command.")
        sys.exit(128 + self._signal)
