"""Keep report.json and report.md up to date. Parts that ran earlier on the same machine and code stay."""

import json
import time
from collections import Counter
from pathlib import Path

from attempts import Machine, Outcome
from parts import GROUPS, PARTS, Part

FORMAT = 1
MAX_BYTES = 64 * 2**20
REHEARSAL = (
    "**No GPU took part.** This only shows that the parts run. The models are toys, only a sample of the "
    "tests ran, and no figure below says anything about speed or memory."
)


class Report:
    def __init__(self, folder: Path, machine: Machine) -> None:
        self.machine, self.is_rehearsal = machine, not machine["gpus"]
        self.page, self._data = folder / "report.md", folder / "report.json"
        gpus = Counter(f"{gpu['name']} ({gpu['bytes'] / 2**30:.0f} GiB)" for gpu in machine["gpus"])
        names = ", ".join(f"{count} x {name}" for name, count in gpus.items())
        self.title = "A rehearsal on the simulated device" if self.is_rehearsal else f"leantrain on {names}"
        folder.mkdir(parents=True, exist_ok=True)
        self.outcomes = self._earlier_outcomes()
        self._write()

    def record(self, part: Part, outcome: Outcome) -> None:
        if self.outcomes.get(part.name) != outcome:
            self.outcomes[part.name] = outcome
            self._write()

    def _earlier_outcomes(self) -> dict[str, Outcome]:
        """Any other report in the folder, also one that cannot be read, is kept under a dated name."""
        try:
            with self._data.open("rb") as file:
                earlier = json.loads(file.read(MAX_BYTES))
            if (earlier["format"], earlier["machine"]) == (FORMAT, self.machine):
                self._page_of(earlier["parts"])  # raises if they are damaged
                return earlier["parts"]
        except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            pass
        stem = f"report-{time.strftime('%Y%m%d-%H%M%S')}"
        for file in filter(Path.exists, (self._data, self.page)):
            moved = file.rename(file.with_stem(stem))
            print(f"{file} is damaged, or not of this machine and code. It is now {moved}")
        return {}

    def _write(self) -> None:
        data = {
            "format": FORMAT,
            "rehearsal": self.is_rehearsal,
            "machine": self.machine,
            "parts": self.outcomes,
        }
        for file, text in (
            (self._data, json.dumps(data, indent=1)),
            (self.page, self._page_of(self.outcomes)),
        ):
            (draft := file.with_name(f".{file.name}")).write_text(text + "\n", encoding="utf-8")
            draft.replace(file)

    def _page_of(self, outcomes: dict[str, Outcome]) -> str:
        versions = ", ".join(f"{name} {version}" for name, version in self.machine["versions"].items())
        rows = ["| Part | | Outcome | | Seconds |", "| --- " * 5 + "|"]
        for part in PARTS:
            outcome = outcomes.get(part.name, {"status": "not run", "summary": ""})
            cells = (
                f"`{part.name}`",
                part.title,
                outcome["status"],
                outcome["summary"],
                outcome.get("seconds", ""),
            )
            rows.append(f"| {' | '.join(map(str, cells))} |")
        pieces = [f"# {self.title}", REHEARSAL * self.is_rehearsal, f"{self.machine['host']}. {versions}."]
        pieces.append("\n".join(rows))
        for group in GROUPS:
            details = {
                p: _details(outcomes[p.name]) for p in PARTS if p.group == group and p.name in outcomes
            }
            pieces += [f"## {group.title()}"] * any(details.values())
            for part, texts in details.items():
                heading = f"Rehearsal of `{part.name}`, at toy sizes" if self.is_rehearsal else part.title
                pieces += [f"### {heading}", *texts] if texts else []
        return "\n\n".join(filter(None, pieces))


def _details(outcome: Outcome) -> list[str]:
    tests = outcome.get("tests", [])
    skips = Counter(test["detail"] for test in tests if test["status"] == "skipped")
    failures = [test for test in tests if test["status"] == "failed"]
    texts = [outcome.get("text", "").strip(), *(f"{count} skipped: {why}." for why, count in skips.items())]
    texts += [f"`{test['test']}` failed:\n\n{_quoted(test['detail'])}" for test in failures]
    is_explained = failures and outcome.get("exit_code") == 1  # which is pytest's for failed tests
    if outcome["status"] not in ("passed", "skipped", "running") and not is_explained:
        texts += [f"The end of the log, with exit code {outcome['exit_code']}:", _quoted(outcome["log"])]
    return list(filter(None, texts))


def _quoted(log: str) -> str:
    return "\n".join(f"    {line}" for line in log.splitlines()[-60:])
