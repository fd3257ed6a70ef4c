"""Run a part in processes of its own, and read its *outcome* while it runs.

An outcome is what report.json holds for a part. Benchmarks print Markdown, whose tables become data.
"""

import contextlib
import importlib.util
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from parts import Part

ROOT = Path(__file__).resolve().parents[2]
Outcome = Machine = dict[str, Any]
_BYTES_FOR_A_WORKER = 10 * 2**30


def python(is_rehearsal: bool) -> list[str]:
    return [sys.executable, *[str(ROOT / "packages/simulated_device")] * is_rehearsal]


def environment(is_rehearsal: bool) -> dict[str, str]:
    """The checkout's packages come before any that are installed."""
    paths = [*sorted(ROOT.glob("packages/*/src")), ROOT / "packages", ROOT / "integration-tests"]
    paths += filter(None, [os.environ.get("PYTHONPATH")])
    variables = {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
    }
    if is_rehearsal:
        variables["OMP_NUM_THREADS"] = "1"
    return {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")} | variables


def describe_machine(device: str) -> Machine:
    command = [*python(device == "cpu"), Path(__file__).with_name("machine.py")]
    result = subprocess.run(
        command, cwd=ROOT, env=environment(device == "cpu"), capture_output=True, text=True
    )
    if result.returncode:
        sys.exit(f"{result.stderr}\nThis Python needs a torch that works. `nox -s hardware` installs one.")
    return json.loads(result.stdout.splitlines()[-1])


def reason_to_skip(part: Part, machine: Machine) -> str | None:
    needed = (*part.needs, *(("pytest", "hypothesis") if part.is_tests else ()))
    if missing := [module for module in needed if not importlib.util.find_spec(module)]:
        return f"needs `pip install {' '.join(missing)}`"
    if machine["gpus"] and not machine["bf16"] and (part.name == "bf16" or not part.is_tests):
        return "needs a GPU with bf16"
    return None


def command_of(part: Part, machine: Machine) -> list[str]:
    arguments = part.arguments if machine["gpus"] else [*part.arguments, *part.rehearsal]
    if not part.is_tests:
        return arguments
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-p", "hardware.tally"]
    options += ["-o", "faulthandler_timeout=200"]  # so that the log shows where a test hangs
    if machine["gpus"] and part.shares_the_gpu and importlib.util.find_spec("xdist"):
        workers = min(8, (os.cpu_count() or 1) // 2, machine["gpus"][0]["bytes"] // _BYTES_FOR_A_WORKER)
        options += [f"--numprocesses={workers}", "--dist=worksteal"] * (workers > 1)
    return ["-m", "pytest", *options, *arguments]


class Attempt:
    def __init__(self, part: Part, machine: Machine, seconds: float) -> None:
        self.part, self._arguments = part, command_of(part, machine)
        self._start, self._seconds = time.monotonic(), seconds
        self._skipped, self._stopped = reason_to_skip(part, machine), ""
        if self._skipped:
            return
        self._folder = tempfile.TemporaryDirectory()
        self._stdout, self._stderr, self._tally = (Path(self._folder.name, name) for name in "abc")
        self._tally.touch()
        variables = environment(not machine["gpus"]) | {"LEANTRAIN_TALLY": str(self._tally)}
        with self._stdout.open("w") as stdout, self._stderr.open("w") as stderr:
            self._process = subprocess.Popen(
                [*python(not machine["gpus"]), *self._arguments], cwd=ROOT, env=variables,
                stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, start_new_session=True,
            )  # fmt: skip

    def stop(self, status: str) -> None:
        """Also ends the ranks and workers that the part has left behind."""
        if not self._skipped:
            self._stopped = status
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def outcome(self) -> Outcome:
        if self._skipped:
            return {"status": "skipped", "summary": self._skipped}
        seconds, code = time.monotonic() - self._start, self._process.poll()
        if not self._stopped and (code is not None or seconds > self._seconds):
            self.stop("timed out" if code is None else "failed" if code else "passed")
        status = self._stopped or "running"
        printed, errors = (path.read_text(errors="replace") for path in (self._stdout, self._stderr))
        tests = [json.loads(line) for line in self._tally.read_text().split("\n")[:-1]]
        counts = Counter(test["status"] for test in tests)
        outcome = {
            "status": "skipped" if status == "passed" and set(counts) == {"skipped"} else status,
            "summary": ", ".join(f"{counts[each]} {each}" for each in sorted(counts)),
            "command": ["python", *self._arguments],
        }
        if status == "timed out":
            outcome["summary"] = f"stopped after {self._seconds / 60:g} minutes. {outcome['summary']}".strip()
        if outcome["status"] == "skipped":
            outcome["summary"] = "; ".join(sorted({test["detail"] for test in tests}))
        outcome |= {"tests": tests} if self.part.is_tests else {"text": printed, "tables": tables_in(printed)}
        if self._stopped:
            log = printed * self.part.is_tests + errors
            outcome |= {
                "seconds": round(seconds),
                "exit_code": self._process.returncode,
                "log": log[-50_000:],
            }
        return outcome


def tables_in(markdown: str) -> list[dict[str, Any]]:
    """A cell that is one number becomes one."""

    def value_of(cell: str) -> str | float:
        try:
            return json.loads(cell.replace(",", ""), parse_constant=str)
        except ValueError:
            return cell.strip()

    tables = []
    for is_table, lines in itertools.groupby(markdown.splitlines(), lambda line: line.startswith("|")):
        if is_table:
            header, *rows = ([value_of(cell) for cell in line.split("|")[1:-1]] for line in lines)
            tables.append({"columns": header, "rows": rows[1:]})
    return tables
