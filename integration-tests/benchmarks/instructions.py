"""Make ragged instruction data of real text, from the docstrings of Python's standard library."""

import ast
import json
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

_KINDS = {ast.FunctionDef: "function", ast.ClassDef: "class"}


def instructions() -> Iterator[dict[str, str]]:
    """Yield rows in Alpaca's layout, for all public functions and classes that have a docstring."""
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        for node in ast.parse(path.read_bytes()).body:
            if type(node) in _KINDS and node.name[0] != "_" and (text := ast.get_docstring(node)):
                question = f"Describe the {_KINDS[type(node)]} {path.stem}.{node.name} of Python's library."
                yield {"instruction": question, "output": text}


def write(path: Path) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in instructions()))
    return path


if __name__ == "__main__":
    write(Path(sys.argv[1]))
