"""The source is laid out as docs/architecture.md says."""

import ast
import graphlib
import re
from collections import Counter

import pytest

from repository import ROOT, SOURCES, modules_of

each_package = pytest.mark.parametrize("package", SOURCES)


def imports_in(package):
    """For each module, as a path in the package, the modules of the package that it imports."""
    root, graph = SOURCES[package], {}
    for file in modules_of(package):
        targets = set()
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                path = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
                targets |= {path, *(path / alias.name for alias in node.names)}
        found = (target.with_suffix(".py") for target in targets)
        graph[file.relative_to(root)] = {target.relative_to(root) for target in found if target.exists()}
    return graph


def documented_folders(package):
    """From the top down, as in the package's diagram."""
    page = (ROOT / "docs/architecture.md").read_text()
    diagram = re.search(rf"^### {package.removeprefix('leantrain_')}\n.*?```text(.*?)```", page, re.S | re.M)
    return list(dict.fromkeys(re.findall(r"\b(_\w+)/", diagram[1])))


@each_package
def test_no_module_is_part_of_a_cycle(package):
    graph = imports_in(package)
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= set(graph)


@each_package
def test_a_folder_imports_only_from_those_below_it(package):
    folders, graph = documented_folders(package), imports_in(package)
    folders += ["_compat", "_common"]
    assert set(folders) - {"_kernels", "_compat"} == {m.parts[0] for m in graph if m.parts[1:]} - {"_compat"}

    def reached_from(module):
        return {module}.union(*map(reached_from, graph.get(module, ())))

    for module in graph:
        if module.parts[0] in folders:
            above = folders[: folders.index(module.parts[0])]
            assert not [target for target in reached_from(module) if target.parts[0] in above], module


@each_package
def test_folders_are_small_and_modules_say_what_they_are_for(package):
    files = modules_of(package)
    assert max(Counter(file.parent for file in files if not file.stem.endswith("__")).values()) <= 16
    assert [file for file in files if not (file.parent / "__init__.py").exists()] == []
    assert [file for file in files if not ast.get_docstring(ast.parse(file.read_text()))] == []


@each_package
def test_tests_mirror_the_folders(package):
    tests = SOURCES[package].parents[1] / "tests"
    folders = {file.parent.name for file in modules_of(package) if file.parent != SOURCES[package]}
    assert {f"_{file.parent.name}" for file in tests.glob("*/test_*.py")} == folders - {"_common", "_compat"}


@each_package
def test_only_that_code_changes_the_class_of_a_module(package):
    changing = [file.name for file in modules_of(package) if "module.__class__ =" in file.read_text()]
    assert changing == ["joining.py"]


@each_package
def test_each_workaround_says_when_it_can_go(package):
    labels = re.findall(r"Workaround[^:]*:", "".join(file.read_text() for file in modules_of(package)))
    assert [
        text for text in labels if not re.search(r"\((drop with|no fix up to) torch 2\.\d+\)", text)
    ] == []


def test_what_the_benchmarks_import_of_the_packages_exists():
    """Most benchmarks are too slow for any test, so a private name that moves would break them unseen."""
    for file in (*ROOT.glob("packages/*/benchmarks/*.py"), *ROOT.glob("integration-tests/benchmarks/*.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("leantrain_"):
                exec(ast.unparse(node), {})
