"""The command that reports on a machine loses and hides nothing. `.ci/run` rehearses its real parts."""

import json
import os
import re
import runpy
import signal
import sys
import threading
import time

import pytest

from repository import ROOT

FOLDER = ROOT / "integration-tests/hardware"
VERSIONS = {"host": "2 cores", "versions": {"torch": "2.13"}}
MACHINES = {
    "cpu": {"gpus": [], "bf16": False, **VERSIONS},
    "cuda": {"gpus": [{"name": "Pretended", "bytes": 2**30}], "bf16": True, **VERSIONS},
}
TABLE = "print('Text', '| Setup | tokens/s |', '| --- | --- |', '| a, b | 1,200 |', '| c | NaN |', sep='\\n')"
PROGRAMS = {
    "fine": TABLE,
    "crash": f"{TABLE}; import os, sys; print('last words', file=sys.stderr); os.abort()",
    "hang": f"{TABLE}; import os, time; os.fork() or print(os.getpid()); time.sleep(600)",
}


@pytest.fixture
def parts(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return __import__("parts")


@pytest.fixture
def hardware(parts, monkeypatch, tmp_path):
    """Runs it on made-up parts, and returns the exit status or message, the outcomes and the page."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["hardware", "--output", str(tmp_path), *arguments])
        try:
            runpy.run_path(str(FOLDER), run_name="__main__")
        except SystemExit as error:
            status = error.code
        else:
            status = 0
        data = json.loads((tmp_path / "report.json").read_text())
        return status, data["parts"], (tmp_path / "report.md").read_text()

    real, handler = parts.PARTS[:], signal.getsignal(signal.SIGTERM)
    parts.PARTS[:] = [parts.Part("fast", name, name, ["-c", code], []) for name, code in PROGRAMS.items()]
    parts.PARTS.append(parts.Part("long", "needy", "", [], [], needs=("no_such_library",)))
    monkeypatch.setattr("attempts.describe_machine", MACHINES.get)
    yield run
    parts.PARTS[:] = real
    signal.signal(signal.SIGTERM, handler)


def test_a_crash_or_a_hang_loses_nothing_else(hardware):
    psutil = pytest.importorskip("psutil")
    status, outcomes, page = hardware("--minutes=0.04")
    assert "did not pass: crash, hang" in status
    assert [each["status"] for each in outcomes.values()] == ["passed", "failed", "timed out", "skipped"]
    table = {"columns": ["Setup", "tokens/s"], "rows": [["a, b", 1200], ["c", "NaN"]]}
    assert [outcomes[name]["tables"] for name in PROGRAMS] == [[table]] * 3
    for text in ("# leantrain on 1 x Pretended", "torch 2.13", "last words", "pip install no_such_library"):
        assert text in page
    left_behind = int(outcomes["hang"]["text"].split()[-1])
    assert not psutil.pid_exists(left_behind) or psutil.Process(left_behind).status() == "zombie"


def test_tests_are_counted_as_they_end(hardware, parts, tmp_path):
    (tmp_path / "test_some.py").write_text(
        "import os, pytest\n"
        "def test_good(): assert True\n"
        "def test_skip(): pytest.skip('needs two')\n"
        "def test_bad(): assert 1 == 2\n"
        "def test_crash(): os.abort()\n"
    )
    parts.PARTS.append(parts.Part("correct", "some", "", [str(tmp_path / "test_some.py")], [], (), False))
    status, outcomes, page = hardware("correct")
    assert "did not pass: some" in status
    assert outcomes["some"]["summary"] == "1 failed, 1 passed, 1 skipped"
    for text in ("1 skipped: needs two.", "assert 1 == 2", "in test_crash"):
        assert text in page


def test_the_report_grows_while_a_part_runs_and_outlasts_an_interrupt(hardware, tmp_path):
    def interrupt_once_reported():
        page = tmp_path / "report.md"
        while not (page.exists() and "1,200" in page.read_text()):
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=interrupt_once_reported, daemon=True).start()
    status, outcomes, _ = hardware("hang")
    assert (status, outcomes["hang"]["status"]) == (130, "interrupted")


def test_parts_add_up_in_one_report_but_never_with_a_rehearsal(hardware, tmp_path):
    assert "nothing was checked" in hardware("needy")[0]
    status, outcomes, page = hardware("fine")
    assert (status, list(outcomes)) == (0, ["needy", "fine"])
    _, rehearsed, rehearsal = hardware("fine", "--device=cpu")
    assert list(rehearsed) == ["fine"]
    assert rehearsal.startswith("# A rehearsal on the simulated device\n\n**No GPU took part.**")
    assert [file.read_text() for file in tmp_path.glob("report-*.md")] == [page]


@pytest.mark.parametrize("damage", [lambda text: text[:50], lambda text: text.replace('"status"', '"x"')])
def test_a_damaged_report_is_put_aside(hardware, tmp_path, damage):
    hardware("needy")
    (file := tmp_path / "report.json").write_text(damaged := damage(file.read_text()))
    assert list(hardware("fine")[1]) == ["fine"]
    assert [file.read_text() for file in tmp_path.glob("report-*.json")] == [damaged]


def test_a_report_of_format_1_opens_whole(parts, tmp_path):
    stored = json.loads((ROOT / "integration-tests/released/ca9562f/report.json").read_text())
    (tmp_path / "report.json").write_text(json.dumps(stored))
    report = __import__("report").Report(tmp_path, stored["machine"])
    assert report.outcomes == stored["parts"] != {}
    assert json.loads((tmp_path / "report.json").read_text()) == stored


def test_no_gpu_or_no_such_part(hardware, monkeypatch, capsys):
    before = hardware("fine")[1:]
    monkeypatch.setitem(MACHINES, "cuda", MACHINES["cpu"])
    status, *after = hardware()
    assert "pass --device cpu" in status
    assert tuple(after) == before
    assert hardware("fien")[0] == 2
    assert "there is no part 'fien'" in capsys.readouterr().err


def test_every_file_with_tests_for_a_gpu_is_in_a_part(parts):
    files = [*ROOT.glob("packages/*/tests/**/test_*.py"), *ROOT.glob("integration-tests/test_*.py")]
    sign = re.compile(r'mark\.accelerator|needs_cuda|"needs a GPU"')
    for_a_gpu = {
        file.relative_to(ROOT).as_posix()
        for file in files
        if file != ROOT / __file__ and sign.search(file.read_text())
    }
    assert len(for_a_gpu) > 5
    assert for_a_gpu <= {argument for part in parts.PARTS for argument in part.arguments}
