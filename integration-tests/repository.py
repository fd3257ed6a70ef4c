"""Where things are, and a way to run Python outside the checkout."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = {path.name: path for path in sorted(ROOT.glob("packages/*/src/leantrain_*"))}


def run_python(folder, *arguments, **options):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=folder, capture_output=True, text=True, **options
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def modules_of(package):
    """Its Python files at any depth, with the common ones, and without the kernels that it links to."""
    files = {*SOURCES[package].rglob("*.py"), *SOURCES[package].glob("_common/*.py")}
    return sorted(file for file in files if "_kernels" not in file.parts)


def kernels_of(package):
    return sorted(SOURCES[package].glob("_kernels/*.py"))
