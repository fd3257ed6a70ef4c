"""Check and measure leantrain on this machine's GPU, and write report.md and report.json.

It runs from the checkout, on random weights and without a network. Send us both files.
"""

import argparse
import os
import signal
import sys
import time
from pathlib import Path

from attempts import Attempt, describe_machine
from parts import GROUPS, PARTS, Part
from report import Report


def parse_options() -> argparse.Namespace:
    listing = "\n".join(f"  {part.group:8}{part.name:10}{part.title}" for part in PARTS)
    parser = argparse.ArgumentParser(
        "python integration-tests/hardware",
        description=__doc__,
        epilog=f"groups and parts:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", type=str.lower, metavar="PART", help="or a group; by default all")
    parser.add_argument(
        "--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses on a simulated GPU"
    )
    parser.add_argument("--output", type=Path, default=Path("output/hardware"), metavar="DIR")
    parser.add_argument("--minutes", type=float, default=7.8, help="after which a part is stopped")
    options = parser.parse_intermixed_args()
    known = [*GROUPS, *(part.name for part in PARTS)]
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"there is no part {unknown[0]!r}. Choose from {', '.join(known)}.")
    if not options.minutes > 0:
        parser.error("--minutes must be above 0.")
    return options


def run(parts: list[Part], report: Report, seconds: float) -> None:
    """A GPU runs one part at a time. A rehearsal's times mean nothing, so it uses every core."""
    at_once = min(4, os.cpu_count() or 1) if report.is_rehearsal else 1
    waiting, running = list(parts), []
    try:
        while waiting or running:
            if waiting and len(running) < at_once:
                running.append(Attempt(waiting.pop(0), report.machine, seconds))
            time.sleep(0.25)
            for attempt in list(running):
                report.record(attempt.part, outcome := attempt.outcome())
                if outcome["status"] != "running":
                    running.remove(attempt)
                    print(f"{attempt.part.name:10}{outcome['status']:10}{outcome['summary']}", flush=True)
    finally:
        for attempt in running:
            attempt.stop("interrupted")
            report.record(attempt.part, attempt.outcome())


def main() -> None:
    options = parse_options()
    parts = [part for part in PARTS if not options.names or {part.name, part.group} & set(options.names)]
    machine = describe_machine(options.device)
    if options.device == "cuda" and not machine["gpus"]:
        sys.exit(
            f"torch {machine['versions']['torch']} sees no GPU here. Install its build for CUDA or ROCm, "
            "or pass --device cpu to rehearse."
        )
    try:
        report = Report(options.output, machine)
    except OSError as error:
        sys.exit(f"Cannot write the report: {error}. Pass another --output.")
    print(f"{report.title}. The report grows in {report.page}", flush=True)
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) != signal.SIG_IGN:  # as under nohup
            signal.signal(ending, signal.default_int_handler)
    run(parts, report, 60 * options.minutes)
    statuses = {part.name: report.outcomes[part.name]["status"] for part in parts}
    if failed := [name for name, status in statuses.items() if status not in ("passed", "skipped")]:
        sys.exit(f"These did not pass: {', '.join(failed)}. {report.page} says why.")
    if "passed" not in statuses.values():
        sys.exit("Every part was skipped, so nothing was checked.")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        print("\nStopped. The report holds what had run.", file=sys.stderr)
        sys.exit(130)
