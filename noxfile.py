"""Every task of the project. `nox --list` names them; arguments after `--` go to the task's command."""

import shutil
import sys
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.sessions = ["lint", "types", "tests"]
nox.options.reuse_venv = "yes"

DEFAULT_TORCH = "torch==2.13.0"
TORCH_VERSIONS = [f"2.{minor}" for minor in range(4, 17)]
ENDS = [TORCH_VERSIONS[0], TORCH_VERSIONS[-1]]
NIGHTLY_INDEX = "https://download.pytorch.org/whl/nightly/cpu"
# Later releases refuse these versions of torch, or hold code that their Dynamo cannot trace.
LIBRARIES_BEFORE_2_7 = ["transformers==4.51.3", "peft==0.15.2", "numpy<2", "bitsandbytes>=0.48"]
# The interpreter of an older Triton reads an array of one element as a number, which NumPy 2.4 refuses.
NUMPY_FOR_OLDER_TRITON = "numpy<2.4"
# Its trainers read the logits. The tests find it in a folder of the environment, beside the present release.
OLD_TRL = "trl==0.26.2"
NO_TESTS = 5  # pytest's exit code
BENCHMARKS = {
    "headline": "integration-tests/benchmarks/headline.py",
    "compile": "packages/compile/benchmarks/cold_start.py",
    "fsdp": "packages/fsdp/benchmarks/two_ranks.py",
    "gemm": "packages/gemm/benchmarks/shapes.py",
    "head": "packages/head/benchmarks/losses.py",
    "traffic": "packages/head/benchmarks/traffic.py",
    "trl": "packages/head/benchmarks/trainers.py",
    "host": "integration-tests/benchmarks/host.py",
    "long": "integration-tests/benchmarks/long_sequences.py",
    "groups": "integration-tests/benchmarks/row_groups.py",
    "prefixes": "integration-tests/benchmarks/post_training.py",
    "limit": "packages/sac/benchmarks/ragged.py",
    "recipe": "integration-tests/benchmarks/recipe.py",
    "sac": "packages/sac/benchmarks/budgets.py",
    "saving": "packages/fsdp/benchmarks/saving.py",
}
BENCHMARK_NEEDS = {
    "groups": ["embeddings"],
    "head": ["trainers"],
    "prefixes": ["trainers"],
    "recipe": ["trainers"],
    "traffic": ["triton"],
    "trl": ["trainers"],
}

PYPROJECT = nox.project.load_toml("pyproject.toml")
PACKAGES = sorted(path.parent for path in Path("packages").glob("*/pyproject.toml"))


def group(*names: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(PYPROJECT, *names)


def install(session: nox.Session, *requirements: str) -> None:
    session.install(*requirements, "--editable", ".")


def install_for_this_gpu(session: nox.Session, *requirements: str) -> None:
    """Install the default torch in a build that can use the GPU. PyPI's can only with NVIDIA on Linux."""
    if shutil.which("rocm-smi") or (sys.platform == "win32" and shutil.which("nvidia-smi")):
        uv = [sys.executable, "-m", "uv", "pip", "install", "--torch-backend=auto"]
        session.run_install(*uv, DEFAULT_TORCH, external=True)
    install(session, DEFAULT_TORCH, *requirements)


def gpu_peers() -> tuple[str, ...]:
    return group("gpu-peers") if shutil.which("nvidia-smi") or shutil.which("rocm-smi") else ()


def install_for_version(session: nox.Session, version: str) -> None:
    libraries = LIBRARIES_BEFORE_2_7 if version in ("2.4", "2.5", "2.6") else group("recipe")
    install(session, f"torch=={version}.*", *libraries, NUMPY_FOR_OLDER_TRITON, *group("test"))


def pytest(
    session: nox.Session, *arguments: str, simulated: bool = False, may_be_empty: bool = False
) -> None:
    # One process for each core, so one thread for each process.
    parallel = ["--numprocesses=auto", "--maxprocesses=8", "--dist=worksteal"]
    # No bytecode is installed, and without a cache of it each subprocess would compile torch's source again.
    variables = {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": None}
    command = ["python", *["packages/simulated_device"] * simulated, "-m", "pytest", *parallel, *arguments]
    session.run(*command, *session.posargs, env=variables, success_codes=[0, *[NO_TESTS] * may_be_empty])


@nox.session
def finetune(session: nox.Session) -> None:
    """Fine-tune a model with the recipe."""
    install_for_this_gpu(session, *group("recipe"))
    session.run("python", "integration-tests/finetune", *session.posargs)


@nox.session
def hardware(session: nox.Session) -> None:
    """Check and measure everything on this machine's GPU, and write a report."""
    install_for_this_gpu(session, *group("test", "recipe", "trainers"), *gpu_peers())
    session.run("python", "integration-tests/hardware", *session.posargs)


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests on the default torch, and then on a simulated device. `-- --thorough` adds repeats."""
    # Most of the libraries' files are never imported, so compiling them all would be wasted.
    install(session, "--no-compile", DEFAULT_TORCH, *group("test", "recipe", "trainers", "triton", "plot"))
    old_trl = Path(session.virtualenv.location, "old-trl")
    if not old_trl.exists():
        session.install("--no-deps", "--no-compile", f"--target={old_trl}", OLD_TRL)
    # The user's arguments may select tests of only one of the two runs.
    for simulated in (False, True):
        pytest(session, simulated=simulated, may_be_empty=bool(session.posargs))


@nox.session(venv_backend="uv|virtualenv")
@nox.parametrize("version", TORCH_VERSIONS, ids=TORCH_VERSIONS)
def torch(session: nox.Session, version: str) -> None:
    """Run the version-sensitive tests on one torch, with the Triton that it brings."""
    install_for_version(session, version)
    version_tests(session)


@nox.session(venv_backend="uv|virtualenv")
@nox.parametrize("version", ENDS, ids=ENDS)
def soak(session: nox.Session, version: str) -> None:
    """Train three small models for 100 steps of varying lengths, on the oldest or the newest torch."""
    install_for_version(session, version)
    pytest(session, "integration-tests/test_long_runs.py", "--thorough")


@nox.session(venv_backend="uv|virtualenv", reuse_venv=False)
def nightly(session: nox.Session) -> None:
    """Run the version-sensitive tests on the latest nightly build of torch."""
    session.install("--pre", "torch", "--index-url", NIGHTLY_INDEX)
    install(session, *group("test", "recipe", "triton"))
    version_tests(session)


def version_tests(session: nox.Session) -> None:
    session.run("python", "-m", "leantrain_compile")
    pytest(session, "-m", "version_sensitive")


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff on all code."""
    session.install(*group("lint"))
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")


@nox.session
def types(session: nox.Session) -> None:
    """Run mypy on the source."""
    session.install(DEFAULT_TORCH, *group("types", "recipe", "plot"))
    session.run("mypy", *session.posargs)


@nox.session
def build(session: nox.Session) -> None:
    """Build the sdist and the wheel of the bundle and of each package, into dist/."""
    session.install("build")
    shutil.rmtree("dist", ignore_errors=True)
    for project in (Path(), *PACKAGES):
        session.run("python", "-m", "build", "--outdir", "dist", str(project))


@nox.session(reuse_venv=False)
def installs(session: nox.Session) -> None:
    """Install each package alone and the bundle, from wheels and from git, and run each README's example."""
    session.install(DEFAULT_TORCH, "build")
    session.run("python", "integration-tests/check_installs.py", *session.posargs)


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual into dist/manual."""
    install(session, DEFAULT_TORCH, *group("docs"))
    session.run("sphinx-build", "--fail-on-warning", "--keep-going", "docs", "dist/manual", *session.posargs)


@nox.session
@nox.parametrize("name", list(BENCHMARKS), ids=list(BENCHMARKS))
def bench(session: nox.Session, name: str) -> None:
    """Measure one package, or all together, beside the peers. Run nothing else meanwhile."""
    install_for_this_gpu(session, *group("recipe", *BENCHMARK_NEEDS.get(name, ())), *gpu_peers())
    session.run("python", BENCHMARKS[name], *session.posargs)


@nox.session
def architectures(session: nox.Session) -> None:
    """Check chunk_head on every causal LM of transformers, and write the table in the docs."""
    install(session, DEFAULT_TORCH, *group("recipe"))
    script = "packages/head/benchmarks/architectures.py"
    session.run("python", script, "--output", "docs/head-architectures.md", *session.posargs)
