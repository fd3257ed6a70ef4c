"""Parse the command line, and run one of `run`, `tune`, `show`, `merge` and `export`."""

import argparse
import runpy
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch

from .._formats.tunableop import TunableOpFile
from .._gemm import DEFAULT
from .._runtime.switch import log_shown, tuning, tuning_report
from .._settings import settings
from .._tuning.report import TuningReport
from .._tuning.tuner import ResultUsage
from . import conversion, offline


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "leantrain-gemm", description="Tune matrix products, and work with the results."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    parsers = {}
    for command in (run, tune, show, merge, export):
        parsers[command] = commands.add_parser(
            command.__name__, help=command.__doc__, description=command.__doc__
        )
        parsers[command].set_defaults(command=command)
    add = parsers[run].add_argument
    add("--results", type=Path, help="the results file (default: gemm_results.csv)")
    add("--record", action="store_true", help="only write down new shapes, for `tune`")
    add("script", type=Path)
    add("arguments", nargs=argparse.REMAINDER, help="for the script")
    for command in (tune, show, merge, export):
        parsers[command].add_argument("files", nargs="+", type=Path, metavar="FILE")
    parsers[tune].add_argument("-o", "--output", type=Path, help="default: the first file, if it is ours")
    parsers[tune].add_argument("--devices", nargs="+", metavar="DEVICE", help="default: all GPUs, or the CPU")
    for command in (merge, export):
        parsers[command].add_argument("-o", "--output", type=Path, required=True)
    parsers[export].add_argument("--untuned", action="store_true", help="only the shapes")
    return parser


def run(options: argparse.Namespace) -> None:
    """Run an unchanged Python script with tuning."""
    if not options.script.exists():
        raise ValueError(f"There is no script {options.script}.")
    if options.record:
        settings.tune = False
        settings.record = True
    sys.argv = [str(options.script), *options.arguments]
    sys.path.insert(0, str(options.script.absolute().parent))
    with tuning(options.results):
        options.in_script = True
        runpy.run_path(str(options.script), run_name="__main__")
    print(f"leantrain-gemm: {tuning_report().summary}", file=sys.stderr)


def tune(options: argparse.Namespace) -> None:
    """Tune the shapes in results files, or in TunableOp's files."""
    contents = [conversion.read_any(path) for path in options.files]
    output = options.output or (
        Path(settings.file) if isinstance(contents[0], TunableOpFile) else options.files[0]
    )
    devices = options.devices or [f"cuda:{index}" for index in range(torch.cuda.device_count())] or ["cpu"]
    for name in set(devices) - {"cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))}:
        raise ValueError(f"There is no device {name} here. Name them as in cpu or cuda:0.")
    if not settings.tune:
        raise ValueError("LEANTRAIN_GEMM_TUNE forbids tuning. Unset it.")
    jobs = offline.jobs_in(contents)
    with log_shown():
        for done, result in enumerate(offline.tune(jobs, contents, output, devices), 1):
            gain = result.milliseconds(DEFAULT) / result.milliseconds(result.choice)
            outcome = f"{result.choice}, {gain:.2f}x" if result.choice else "not tuned"
            print(f"[{done}/{len(jobs)}] {result.problem}: {outcome}", flush=True)
    print(f"The results are in {output}." if jobs else "These files have no shapes to tune.")


def show(options: argparse.Namespace) -> None:
    """List the choices, with their speed-ups and the time that one call of each saves."""
    for path in options.files:
        content = conversion.read_any(path)
        if isinstance(content, TunableOpFile):
            print(", ".join(["TunableOp", *(f"{key} {value}" for key, value in content.validators.items())]))
            for entry in content.entries:
                time = "" if entry.milliseconds is None else f", {entry.milliseconds:.4g} ms"
                print(f"{entry.problem or entry.params}: {entry.solution or 'not tuned'}{time}")
            continue
        usages = defaultdict(list)
        for result in content:
            usages[result.machine].append(ResultUsage(result, calls=1))
        for machine, own in usages.items():
            print(
                ", ".join(f"{key} {value}" for key, value in machine.keys().items()),
                TuningReport.of(own),
                sep="\n",
            )
        if not content:
            print(f"{path} has no results.")


def merge(options: argparse.Namespace) -> None:
    """Add files of one format to another."""
    rows = conversion.merge([conversion.read_any(path) for path in options.files], options.output)
    print(f"{options.output} has {rows} shapes.")


def export(options: argparse.Namespace) -> None:
    """Write results files in TunableOp's format."""
    contents = [conversion.read_any(path) for path in options.files]
    if any(isinstance(content, TunableOpFile) for content in contents):
        raise ValueError("A file is in TunableOp's format already. Use `merge` on those.")
    results = [result for content in contents if isinstance(content, list) for result in content]
    rows = conversion.merge([conversion.as_tunableop(results, untuned=options.untuned)], options.output)
    print(f"{options.output} has {rows} shapes.")


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    try:
        options.command(options)
    except (ValueError, OSError) as error:
        if "in_script" in options:  # The script's own errors keep their tracebacks.
            raise
        sys.exit(f"leantrain-gemm: {error}")
