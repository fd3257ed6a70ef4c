import datetime
import importlib.metadata
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from leantrain_compile import (
    UnsupportedTorchError,
    capabilities,
    has_capability,
    parse_version,
    requires_capability,
    requires_torch,
    select_by_version,
    torch_at_least,
)
from leantrain_compile._compat import CAPABILITIES

pytestmark = pytest.mark.version_sensitive


@pytest.fixture
def pretend(monkeypatch):
    return lambda version: monkeypatch.setattr(torch, "__version__", version)


@pytest.mark.parametrize(
    ("found", "passes"), [("2.8.1", False), ("2.9.0", True), ("2.10.0", True), ("2.2.9", False)]
)
def test_a_gate_compares_numbers(pretend, found, passes):
    pretend(found)
    assert torch_at_least("2.9") is passes


@pytest.mark.parametrize(
    ("text", "numbers", "prerelease"),
    [
        ("2.5.1+cu124", (2, 5, 1), False),
        ("2.5.0.dev20240617+cu121", (2, 5, 0), True),
        ("2.8.0+rocm6.4", (2, 8, 0), False),
        ("2.4.0a0+f70bd71a48.nv24.06", (2, 4, 0), True),
        ("2.5.0a0+git1a2b", (2, 5, 0), True),
        ("2.0.0.nv23.05", (2, 0, 0), False),
        ("2.4.1.post300", (2, 4, 1), False),
        ("6.4.43482-0f2d60242", (6, 4, 43482), False),
        ("6.2.41133-dd7f95766", (6, 2, 41133), False),
        ("6.3.42131-a1b2c3d4e", (6, 3, 42131), False),
        ("2.9.0rc1", (2, 9, 0), True),
        (" v2.6\n", (2, 6, 0), False),
    ],
)
def test_every_kind_of_build(text, numbers, prerelease):
    assert parse_version(text)[:4] == (*numbers, prerelease)


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.tuples(*[st.integers(0, 99999)] * 3),
    st.sampled_from(["", "a0", "rc2", ".dev20250101", ".post1", ".nv23.05"]),
    st.from_regex(r"(\+[a-z0-9]{1,9}(\.[a-z0-9]{1,9}){0,2})?", fullmatch=True),
)
def test_no_suffix_changes_the_numbers(numbers, public, local):
    assert parse_version(".".join(map(str, numbers)) + public + local)[:3] == numbers


@pytest.mark.parametrize("text", ["", "unknown", "2", "two.five", "2.5 or so", None, 2.5])
def test_text_with_no_version_raises(pretend, text):
    with pytest.raises(ValueError, match="not a version"):
        torch_at_least(text)
    pretend(text if text != 2.5 else "")
    with pytest.raises(ValueError, match="not a version"):
        torch_at_least("2.5")


@pytest.mark.parametrize(
    ("found", "passes"),
    [
        ("2.4.0.dev20240620", False),
        ("2.5.0.dev20240616+cu121", False),
        ("2.5.0.dev20240617+cu121", True),
        ("2.5.0a0+git1a2b", True),
        ("2.5.0", True),
        ("2.6.0.dev20240101", True),
    ],
)
def test_nightlies_by_date(pretend, found, passes):
    pretend(found)
    assert torch_at_least("2.5", nightly="2024-06-17") is passes
    assert torch_at_least("2.5", nightly=datetime.date(2024, 6, 17)) is passes
    assert torch_at_least("2.5.0.dev20240617") is passes
    assert torch_at_least("2.5") is not found.startswith("2.4")


def test_the_loaded_module_counts_and_not_the_metadata(pretend, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "1.0.0")
    pretend("3.1.0")
    assert torch_at_least("3.1")


def test_the_decorator_refuses_at_the_call(pretend):
    pretend("2.4.1")
    assert requires_torch("2.4")(abs) is abs

    @requires_torch("2.6")
    def function(): ...

    @requires_torch("2.6")
    class Class: ...

    for refusing in (function, Class):
        with pytest.raises(UnsupportedTorchError, match=rf"{refusing.__name__} needs torch 2.6, found 2.4.1"):
            refusing()


def test_selection_takes_the_latest_version_reached(pretend):
    choices = {"2.10": "newest", "2.4": "oldest", "2.9": "middle"}
    for found, chosen in (("2.8.1", "oldest"), ("2.9.0a0", "middle"), ("2.11.0", "newest")):
        pretend(found)
        assert select_by_version(choices) == chosen
    pretend("2.3.0")
    with pytest.raises(UnsupportedTorchError, match=r"needs torch 2\.4, found 2\.3\.0"):
        select_by_version(choices)


def test_gates_do_not_break_a_graph():
    chosen = select_by_version({"2.0": torch.sin, "99.0": torch.cos})

    def function(x):
        return chosen(x) + (1 if torch_at_least("2.4") and has_capability("custom_op") else 2)

    x = torch.randn(3)
    torch.testing.assert_close(torch.compile(function, backend="eager", fullgraph=True)(x), x.sin() + 1)


def test_a_new_version_without_the_api(pretend, monkeypatch):
    monkeypatch.delattr(torch.compiler, "set_stance", raising=False)
    pretend("9.0.0")
    assert not has_capability("compiler_stance")
    with pytest.raises(UnsupportedTorchError, match=r"torch\.compiler\.set_stance, found 9\.0\.0"):
        requires_capability("compiler_stance")(lambda: None)()
    with pytest.raises(ValueError, match="choose from"):
        has_capability("teleportation")


def test_compiling_a_gate_leaves_the_callers_name_for_it_alone():
    torch.compile(lambda x: x + torch_at_least("2.0"), backend="eager", fullgraph=True)(torch.ones(1))
    assert torch_at_least("2.0") is True


def test_each_capability_arrives_in_the_version_that_messages_name():
    assert capabilities() == {name: torch_at_least(entry.since) for name, entry in CAPABILITIES.items()}


@pytest.mark.slow
def test_the_command_describes_the_installation():
    output = subprocess.check_output([sys.executable, "-m", "leantrain_compile"], text=True)
    for expected in (torch.__version__, "C++ compiler", "Triton", *CAPABILITIES):
        assert expected in output
