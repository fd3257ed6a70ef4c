"""The output folder holds one run's results, wherever its successor is killed."""

import contextlib
import itertools
from argparse import Namespace
from pathlib import Path

import pytest

from repository import ROOT

SHARDED = ["config.json", "model-00001-of-00002.safetensors", "model.safetensors.index.json", "merges.txt"]
WHOLE = ["config.json", "model.safetensors", "tokenizer.json"]
ADAPTERS = ["adapter_config.json", "adapter_model.safetensors", "tokenizer.json"]
LOGS = ["metrics.jsonl", "tensorboard/events"]


@pytest.fixture
def output(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "integration-tests/finetune")
    return __import__("output")


def write(folder, names, text):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def run(output, folder, text, model, logs=LOGS, resume=False, base="elsewhere"):
    options = Namespace(output=folder, resume=resume, adapters_only=model is ADAPTERS, model=base)
    output.change_places(folder)
    write((folders := output.begin(options)).own, logs, text)
    if model:
        write(folder / ".saving", model, text)
        output.finish(folders, folder / ".saving", options)
    return folders


def shown(folder):
    files = {file.relative_to(folder).as_posix(): file for file in folder.rglob("*") if file.is_file()}
    return {
        name: file.read_text()
        for name, file in files.items()
        if not name.startswith((".", "earlier-", "unf"))
    }


def aside(folder):
    return {
        "/".join(file.relative_to(folder).parts[1:])
        for file in folder.glob("earlier-*/**/*")
        if file.is_file()
    }


@pytest.mark.parametrize(("first", "second"), [(SHARDED, WHOLE), (WHOLE, ADAPTERS), (ADAPTERS, WHOLE)])
def test_a_run_that_is_killed_at_any_rename_mixes_and_loses_nothing(
    output, tmp_path, monkeypatch, first, second
):
    def mortal(rename):
        def call(*arguments):
            if next(renames) == last:
                raise KeyboardInterrupt
            return rename(*arguments)

        return call

    earlier = [*LOGS, "training.png", "checkpoint/checkpoint.json"]
    for last in range(25):
        write(folder := tmp_path / str(last), ["notes.txt"], "mine")
        run(output, folder, "first", first, earlier)
        with monkeypatch.context() as patches, contextlib.suppress(KeyboardInterrupt):
            renames = itertools.count()
            for name in ("rename", "replace"):
                patches.setattr(Path, name, mortal(getattr(Path, name)))
            run(output, folder, "second", second)
        assert not {"first", "second"} <= set(shown(folder).values())
        output.change_places(folder)
        results = shown(folder)
        assert results.pop("notes.txt") == "mine"
        if "first" in results.values():
            assert results == dict.fromkeys(first + earlier, "first")
        else:
            assert results == dict.fromkeys(second + LOGS, "second")
            assert aside(folder) >= {*earlier, *(first if ADAPTERS in (first, second) else ())}
    assert next(renames) < last


def test_a_stopped_successor_is_the_one_that_resumes(output, tmp_path):
    run(output, tmp_path, "first", WHOLE, [*LOGS, "checkpoint/a"])
    run(output, tmp_path, "failed", None)
    assert run(output, tmp_path, "", None, [], resume=True).resumed == tmp_path
    run(output, tmp_path, "second", None, [*LOGS, "checkpoint/b"])
    assert set(shown(tmp_path).values()) == {"first"}
    assert run(output, tmp_path, "second", WHOLE, resume=True).resumed == tmp_path / "unfinished"
    assert shown(tmp_path) == dict.fromkeys([*WHOLE, *LOGS, "checkpoint/b"], "second")


def test_a_run_without_a_model_moves_aside_whole_and_a_users_files_stay(output, tmp_path):
    write(tmp_path, ["vocab.json", "model-best.safetensors", "config.json"], "mine")
    run(output, tmp_path, "first", None, [*LOGS, "checkpoint/a"])
    assert run(output, tmp_path, "second", WHOLE).own == tmp_path
    assert aside(tmp_path) == {*LOGS, "checkpoint/a", "config.json"}
    write(tmp_path, ["model.safetensors.bak", "adapter_model.gguf", "unfinished/notes.txt"], "mine")
    assert list(shown(tmp_path).values()).count("mine") == 4
    run(output, tmp_path, "third", WHOLE)
    assert {"model.safetensors.bak", "adapter_model.gguf", "notes.txt"} < shown(tmp_path).keys()


def test_adapters_leave_the_model_that_they_adapt_in_its_place(output, tmp_path):
    run(output, tmp_path, "first", SHARDED)
    run(output, tmp_path, "second", ADAPTERS, base=tmp_path)
    assert shown(tmp_path) == dict.fromkeys(SHARDED, "first") | dict.fromkeys(ADAPTERS + LOGS, "second")
