"""Wheels that are built through their sdists hold all that the checkout does."""

import importlib
import zipfile

import pytest

from repository import ROOT, SOURCES, kernels_of, modules_of, run_python

PROJECTS = {"leantrain": (ROOT, list(SOURCES))} | {
    name: (source.parents[1], [name]) for name, source in SOURCES.items()
}


def expected_files(package):
    source = SOURCES[package]
    files = [*modules_of(package), *kernels_of(package), *source.rglob("*.cpp"), source / "py.typed"]
    return {f"{package}/{file.relative_to(source).as_posix()}": file.read_bytes() for file in files}


@pytest.mark.parametrize("project", PROJECTS)
def test_the_wheel(project, tmp_path):
    folder, packages = PROJECTS[project]
    run_python(tmp_path, "-m", "build", "--no-isolation", "--outdir", tmp_path, folder)
    with zipfile.ZipFile(next(tmp_path.glob(f"{project}-*.whl"))) as wheel:
        files = {name: wheel.read(name) for name in wheel.namelist()}
    code = {name: content for name, content in files.items() if ".dist-info/" not in name}
    assert code == {
        name: content for package in packages for name, content in expected_files(package).items()
    }

    about = {name.rpartition("/")[2]: content for name, content in files.items() if name not in code}
    assert about["LICENSE"] == (ROOT / "LICENSE").read_bytes()
    for package in packages:
        assert f"Version: {importlib.import_module(package).__version__}\n" in about["METADATA"].decode()
    required = [line for line in about["METADATA"].decode().splitlines() if line.startswith("Requires-Dist")]
    assert [line.split()[1] for line in required if "extra" not in line] == [
        "torch>=2.4",
        "typing-extensions>=4.8",
    ]
