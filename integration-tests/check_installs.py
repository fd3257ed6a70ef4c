"""Install each package alone and the bundle, and run each README's example outside the checkout.

It needs an environment of its own, with only torch and build. The git URL names the last commit.
"""

import re
import sys
import tempfile
from pathlib import Path

from repository import ROOT, SOURCES, run_python

# The bundle's own example downloads a model, so it runs those of its packages.
PROJECTS = {name: (source.parents[1], [name]) for name, source in SOURCES.items()}
PROJECTS["leantrain"] = ROOT, list(SOURCES)
PRESENT = "import importlib.util, sys; print(*filter(importlib.util.find_spec, sys.argv[1:]))"


def example_of(package: str) -> str:
    readme = SOURCES[package].parents[1] / "README.md"
    return "\n".join(re.findall(r"^```python\n(.*?)^```", readme.read_text(), re.DOTALL | re.MULTILINE))


def check(project: str, requirement: object, folder: Path) -> None:
    packages = PROJECTS[project][1]
    run_python(folder, "-m", "pip", "install", requirement)
    assert run_python(folder, "-c", PRESENT, *SOURCES, "numpy", "triton").split() == packages
    for package in packages:
        (folder / "example.py").write_text(example_of(package))
        run_python(folder, "example.py")
    assert Path(sys.executable).with_name("leantrain-gemm").exists() == ("leantrain_gemm" in packages)
    run_python(folder, "-m", "pip", "uninstall", "--yes", project)
    print(f"{project} works from {requirement}", flush=True)


def main() -> None:
    for project in sys.argv[1:] or PROJECTS:
        with tempfile.TemporaryDirectory() as name:
            folder, source = Path(name), PROJECTS[project][0]
            run_python(folder, "-m", "build", "--outdir", folder, source)  # the wheel, through the sdist
            check(project, next(folder.glob("*.whl")), folder)
            check(project, f"git+{ROOT.as_uri()}#subdirectory={source.relative_to(ROOT)}", folder)


if __name__ == "__main__":
    main()
