"""Each package stands alone: in its imports, in what importing it does, and when it is vendored."""

import ast
import shutil
import sys

import pytest

import leantrain_head
from repository import ROOT, SOURCES, kernels_of, modules_of, run_python

REQUIRED = {"torch", "typing_extensions"}
# Extras, and the only files that may import them.
OPTIONAL = {
    "triton": {"triton_tiles.py", "triton_gemm.py", *(path.name for path in ROOT.glob("kernels/*.py"))},
    "transformers": {"fused_call.py", "attention.py", "masks.py"},
    "matplotlib": {"drawing.py", "plan.py", "report.py"},
    "safetensors": {"weights.py"},
}


def absolute_imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", SOURCES)
def test_a_package_imports_neither_another_nor_itself_by_name(package):
    for file in (*modules_of(package), *kernels_of(package)):
        allowed = REQUIRED | {extra for extra, files in OPTIONAL.items() if file.name in files}
        imported = {name.split(".")[0] for name in absolute_imports(file)}
        assert imported - sys.stdlib_module_names <= allowed, file


@pytest.mark.parametrize("package", SOURCES)
def test_its_tests_and_benchmarks_import_no_other_package(package):
    project = SOURCES[package].parents[1]
    for file in (*project.glob("tests/**/*.py"), *project.glob("benchmarks/**/*.py")):
        assert {name.split(".")[0] for name in absolute_imports(file)} & SOURCES.keys() <= {package}, file


IMPORT = """
import importlib, os, sys, warnings, torch

def state():
    return (
        dict(os.environ), list(warnings.filters), torch.get_rng_state().tolist(), torch.cuda.is_initialized(),
        dict(vars(torch.nn.Module)), dict(vars(torch.nn.functional)), torch.get_float32_matmul_precision(),
    )

before, loaded = state(), set(sys.modules)
importlib.import_module(sys.argv[1])
assert state() == before
print(*set(sys.modules) - loaded)
"""


@pytest.mark.version_sensitive
@pytest.mark.parametrize("package", SOURCES)
def test_importing_changes_nothing(package, tmp_path):
    loaded = set(run_python(tmp_path, "-c", IMPORT, package).split())
    assert loaded & {*SOURCES, "torch._dynamo", "triton", "transformers"} == {package}
    assert list(tmp_path.iterdir()) == []


VENDORED = """
import torch
from first import lean_compile, lean_head
from second import lean_head as other_head

graphs = []
def backend(graph, inputs):
    graphs.append(graph.code + "".join(part.code for part in graph.children()))
    return graph.forward

hidden, weight, target = torch.randn(9, 4, requires_grad=True), torch.randn(11, 4), torch.arange(9)
expected = torch.nn.functional.cross_entropy(hidden @ weight.T, target)
for copy in (lean_head, other_head):
    loss = lean_compile.compile_loss(copy.linear_cross_entropy, backend=backend, fullgraph=True)
    torch.testing.assert_close(loss(hidden, weight, target), expected)
assert "first__lean_head" in graphs[0] and "second__lean_head" in graphs[1], graphs

import importlib, os, torch.distributed as dist, torch.nn as nn
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=0, world_size=1)
for framework in ("first", "second"):
    compiling, fsdp, gemm, sac = (
        importlib.import_module(f"{framework}.lean_{name}") for name in ("compile", "fsdp", "gemm", "sac")
    )
    versions = {package.__version__ for package in (compiling, fsdp, gemm, sac, lean_head)}
    assert versions == {sys.argv[1]}
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2)))
    expected = torch.autograd.grad(model(hidden).sum(), hidden)
    blocks = list(sac.apply_policy(model, sac.Policy(must_recompute=["aten.tanh"])))
    compiling.compile_model(model, backend="aot_eager", whole_model=False, strict=True)
    if torch.__version__ >= "2.9":
        fsdp.shard(model, blocks)
    gemm.enable(f"{framework}.csv")  # the first stays enabled
    hidden.grad = None
    model(hidden).sum().backward()
    torch.testing.assert_close((hidden.grad,), expected)
    rows = sac.policy_report(model, blocks, lambda: model(hidden).sum().backward()).blocks[0]
    assert ("aten.tanh", False) in [(row.op, row.saved) for row in rows], rows
    assert gemm.tuning_report().lines
"""


@pytest.mark.slow
@pytest.mark.version_sensitive
def test_two_vendored_copies_each_run_their_own_ops(tmp_path):
    for framework in ("first", "second"):
        for name, source in SOURCES.items():
            shutil.copytree(source, tmp_path / framework / name.replace("leantrain", "lean"))
    hide_the_originals = f"import sys; sys.modules.update(dict.fromkeys({list(SOURCES)}))"
    program = hide_the_originals + VENDORED + "print(len(graphs))"
    printed = run_python(tmp_path, "-c", program, leantrain_head.__version__)
    assert printed.splitlines()[-1] == "2"  # some releases of gloo print too
