"""Read, merge and convert files of either format, ours and TunableOp's."""

from pathlib import Path

from .._candidates import vendor
from .._formats.machine import Machine
from .._formats.results import Result, ResultsFile, is_results_file, parse_results
from .._formats.rows import read_rows
from .._formats.tunableop import TunableOpEntry, TunableOpFile, entry_for, parse_tunableop
from .._gemm import DEFAULT

Content = list[Result] | TunableOpFile


def read_any(path: Path) -> Content:
    rows = read_rows(path)
    return parse_results(path, rows) if not rows or is_results_file(rows) else parse_tunableop(path, rows)


def merge(contents: list[Content], output: Path) -> int:
    """Add to `output`, and return its number of rows. Of two results for one shape the later holds."""
    if output.exists():
        contents = [read_any(output), *contents]
    theirs = [content for content in contents if isinstance(content, TunableOpFile)]
    ours = [result for content in contents if isinstance(content, list) for result in content]
    if theirs and ours:
        raise ValueError(
            "These files are of two formats. `tune` takes TunableOp's, and `export` writes them."
        )
    if not theirs:
        (file := ResultsFile(output)).add(ours)
        return len(file.results)
    merged = TunableOpFile()
    for content in theirs:
        for key, value in content.validators.items():
            if merged.validators.setdefault(key, value) != value:
                raise ValueError(
                    f"These files cannot be merged: {key} is {merged.validators[key]} and {value}."
                )
        merged.entries += content.entries
        merged.unknown += [line for line in content.unknown if line not in merged.unknown]
    best: dict[object, TunableOpEntry] = {}
    for entry in merged.entries:
        best[entry[:2]] = max(entry, best.get(entry[:2], entry), key=_information_in)
    merged.entries = list(best.values())
    merged.write(output)
    return len(merged.entries)


def _information_in(entry: TunableOpEntry) -> int:
    return {None: 0, "Default": 1}.get(entry.solution, 2)


def as_tunableop(results: list[Result], *, untuned: bool) -> TunableOpFile:
    """Convert results to TunableOp's format. Where one of our own kernels won, TunableOp gets its default."""
    if untuned:
        return TunableOpFile(entries=list(dict.fromkeys(entry_for(result.problem) for result in results)))
    tuned = [result for result in results if result.choice]
    machines = {result.machine for result in tuned}
    if len(machines) != 1:
        raise ValueError(
            f"TunableOp's results are for one machine, and this file has results for {len(machines)}. "
            "Export the shapes with --untuned, or tune them into a new file."
        )
    entries = {entry[:2]: entry for entry in map(_as_entry, tuned)}
    return TunableOpFile(_validators(machines.pop()), list(entries.values()))


def _as_entry(result: Result) -> TunableOpEntry:
    if result.choice == vendor.TUNABLEOP and (entry := vendor.entry_in(result.note)):
        return entry._replace(milliseconds=result.milliseconds(result.choice))
    return entry_for(result.problem, "Default", result.milliseconds(DEFAULT))


def _validators(machine: Machine) -> dict[str, str]:
    version = ".".join(machine.keys().get("torch", "").partition("+")[0].split(".")[:3])
    if machine.keys().get("hip") and not machine.validators():
        raise ValueError(
            "These results do not name the versions of ROCm's libraries, which TunableOp checks. Tune their "
            "shapes into a new file, or export them with --untuned."
        )
    return machine.validators() | {"PT_VERSION": version}
