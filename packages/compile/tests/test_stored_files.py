"""Old checkpoints, and the compile cache."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from compile_models import Stack
from leantrain_compile import (
    CompileWarning,
    UnsupportedTorchError,
    _warm_start,
    clean_state_dict,
    has_capability,
    load_compile_cache,
    save_compile_cache,
)
from processes import Program

pytestmark = pytest.mark.version_sensitive
needs_artifacts = pytest.mark.skipif(not has_capability("cache_artifacts"), reason="needs torch 2.7")


def test_a_checkpoint_with_wrappers_in_mid_key_loads_strictly():
    plain, old = Stack(), Stack()
    expected = old.state_dict()
    old.layers[1] = torch.compile(checkpoint_wrapper(old.layers[1]))
    saved = nn.DataParallel(torch.compile(old), device_ids=None).cpu().state_dict()
    assert "module._orig_mod.layers.1._orig_mod.up.weight" in saved
    plain.load_state_dict(clean_state_dict(saved), strict=True)
    torch.testing.assert_close(plain.state_dict(), expected)


def test_only_whole_names_are_removed():
    keys = {"module.a": 1, "my_orig_mod.module.b": 2}
    assert clean_state_dict(keys) == keys
    assert clean_state_dict({"module.a": 1}, ddp=False) == {"module.a": 1}
    with pytest.raises(ValueError, match="would both become 'a'"):
        clean_state_dict({"a": 1, "_orig_mod.a": 2})


STEP = """
import sys, torch
from torch._dynamo.utils import counters
from leantrain_compile import compile_model, load_compile_cache, save_compile_cache

class Block(torch.nn.Linear):
    def forward(self, hidden):
        return hidden @ self.weight

action, path = sys.argv[1:]
if action == "load":
    assert load_compile_cache(path, trust=True)
model = torch.nn.Sequential(Block(4, 4), Block(4, 4))
compile_model(model)(torch.randn(3, 4)).sum().backward()
if action == "save":
    save_compile_cache(path)
print(counters["inductor"]["fxgraph_cache_hit"], counters["inductor"]["fxgraph_cache_miss"])
"""


@pytest.mark.slow
@needs_artifacts
def test_a_second_machine_starts_warm(tmp_path):
    def hits_and_misses(action):
        program = Program(STEP, action, tmp_path / "new" / "cache", TORCHINDUCTOR_CACHE_DIR=tmp_path / action)
        return program.output().split()[-2:]

    assert hits_and_misses("save") == ["0", "2"]
    assert hits_and_misses("load") == ["2", "0"]


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """A cache file, and the list of payloads that have reached torch."""
    loaded = []
    monkeypatch.setattr(torch.compiler, "save_cache_artifacts", lambda: (b"compiled\ncode", None))
    monkeypatch.setattr(
        torch.compiler, "load_cache_artifacts", lambda payload: loaded.append(payload) or True
    )
    save_compile_cache(tmp_path / "cache")
    return tmp_path / "cache", loaded


@needs_artifacts
def test_format_version_1(saved):
    path, loaded = saved
    header = {
        "format": "leantrain-compile-cache",
        "version": 1,
        "torch": torch.__version__,
        "sha256": "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad",
    }
    path.write_bytes(json.dumps(header).encode() + b"\nabc")
    assert load_compile_cache(path, trust=True)
    assert loaded == [b"abc"]


@needs_artifacts
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: b"", "not a compile cache"),
        (lambda content: b"[" * 5000, "not a compile cache"),
        (lambda content: b"\x80\x04\xff", "not a compile cache"),
        (lambda content: content[:-1], "cut short or damaged"),
        (lambda content: content.replace(b"\n", b"\r\n"), "binary file"),
        (lambda content: content.replace(b'"version": 1', b'"version": 2'), "format version 2"),
    ],
)
def test_a_damaged_file_never_reaches_torch(saved, damage, message):
    path, loaded = saved
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        load_compile_cache(path, trust=True)
    assert loaded == []


@needs_artifacts
def test_an_untrusted_foreign_or_oversized_file_never_reaches_torch(saved, monkeypatch):
    path, loaded = saved
    with pytest.raises(ValueError, match="pass trust=True"):
        load_compile_cache(path)
    monkeypatch.setattr(torch, "__version__", "9.0.0")
    with pytest.warns(CompileWarning, match=r"this is 9\.0\.0"):
        assert not load_compile_cache(path, trust=True)
    monkeypatch.setattr(_warm_start, "_MAX_FILE_BYTES", 10)
    with pytest.raises(ValueError, match="over the limit"):
        load_compile_cache(path, trust=True)
    assert loaded == []


@needs_artifacts
def test_a_failed_save_leaves_the_old_file(saved, monkeypatch):
    path, _ = saved
    before = path.read_bytes()
    monkeypatch.setattr(torch.compiler, "save_cache_artifacts", lambda: (b"newer", None))
    monkeypatch.setattr(Path, "replace", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        save_compile_cache(path)
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == {path: before}


def test_a_torch_without_artefacts_names_the_version_needed(monkeypatch, tmp_path):
    monkeypatch.delattr(torch.compiler, "save_cache_artifacts", raising=False)
    with pytest.raises(UnsupportedTorchError, match=r"save_compile_cache needs torch 2\.7"):
        save_compile_cache(tmp_path / "cache")
