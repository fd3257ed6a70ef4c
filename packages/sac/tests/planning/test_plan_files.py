"""How a plan prints, draws, saves and loads."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

from leantrain_sac import BlockPlan, Plan, Policy, Rule, plan
from sac_models import Residual, Router, backward_ops, stack, step_of

BY_HAND = {
    "format": "leantrain-sac-plan",
    "version": 1,
    "policies": {"gemms": {"must_save": ["aten.mm"]}, "up": {"must_save": [{"op": "mm", "module": "mlp"}]}},
    "blocks": [{"policy": "gemms"}, {"policy": "up"}, {"policy": None}],
}


@pytest.fixture(scope="module")
def found():
    model = stack(4, 32)
    return plan(model, model, step_of(model, torch.randn(512, 32)), "1.9 MiB")


def test_it_prints_as_a_table(found):
    lines = str(found).splitlines()
    assert lines[0].startswith("budget 1.90 MiB, predicted peak ")
    assert lines[1].split() == ["block", "class", "policy", "keeps", "adds"]
    assert lines[2].split()[:3] == ["0", "Residual", "p1"]
    assert lines[6].startswith("p1: Policy(")


def test_it_draws_the_frontier_and_the_timeline(found, tmp_path):
    pytest.importorskip("matplotlib")
    frontier, timeline = found.draw(tmp_path / "plan.png").axes
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")
    times = list(frontier.lines[0].get_ydata())
    assert times == sorted(times, reverse=True)
    assert times[0] > times[-1] == 0
    assert max(timeline.lines[1].get_ydata()) == found.predicted_peak / 2**20


def test_it_saves_and_loads_whole(found, tmp_path):
    rule = Rule(["mm", "addmm"], module="mlp.*", occurrence=[0, 2])
    policy = Policy(
        prefer_save=[rule], must_recompute=["gelu"], default="must_save", strict=True, offload=True, tiles=4
    )
    for original in (found, Plan((BlockPlan(policy), BlockPlan(None)))):
        original.save(tmp_path / "plan.json")
        assert Plan.load(tmp_path / "plan.json") == original
    assert [path.name for path in tmp_path.iterdir()] == ["plan.json"]


def test_a_failed_save_leaves_the_old_file(found, tmp_path, monkeypatch):
    (path := tmp_path / "plan.json").write_text("old")
    with pytest.raises(ValueError, match="predicate cannot be saved"):
        Plan((BlockPlan(Policy(must_save=[lambda call: True])),)).save(path)
    monkeypatch.setattr("os.fsync", lambda _: (_ for _ in ()).throw(OSError("disk full")))
    with pytest.raises(OSError, match="disk full"):
        found.save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_file_of_version_1_opens():
    loaded = Plan.load(Path(__file__).with_name("plan_version_1.json"))
    assert loaded.blocks[0] == BlockPlan(Policy(), "Residual", 8256, 16384, 65536, 0.002)
    assert loaded.blocks[1].policy == Policy(must_save=[Rule("aten.mm", module="mlp.0", occurrence=0)])
    assert (loaded.budget, loaded.predicted_peak, loaded.measured_peak) == (2000000, 1900000, 1900100)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_plan_from_another_tuner(encoding, tmp_path):
    (tmp_path / "plan.json").write_text(json.dumps(BY_HAND, indent=1), encoding=encoding, newline="\r\n")
    model, x = stack(), torch.randn(8, 16, requires_grad=True)
    plain = backward_ops(model, x)
    replayed = backward_ops(Plan.load(tmp_path / "plan.json").apply(model), x) - plain
    assert (replayed["mm"], replayed["gelu"]) == (1, 2)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (stack(3, 32), "for 4 blocks, but got 3"),
        (nn.Sequential(*stack(3, 32), Residual(16)), "block 3 has parameters"),
        (nn.Sequential(*stack(3, 32), Router(32)), "block 3 has class_name Router"),
    ],
)
def test_another_model_is_refused_and_left_alone(found, model, message):
    with pytest.raises(ValueError, match=message):
        found.apply(model)
    assert type(model[0]) is Residual


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "Expecting value"),
        ("[1]", 'lacks "format"'),
        pytest.param("[" * 100_000, "recursion|Expecting value", id="deep"),
        pytest.param(" " * (17 << 20), "larger than 16 MiB", id="large"),
        ('{"format": 1, "format": 2}', "appears twice"),
        ({"version": 5}, "version is 5"),
        ({"row_groups": [{"class_name": "Model", "block": 0, "rows": 0}]}, "rows. from 1"),
        ({"row_groups": [{"class_name": "Model", "block": 99, "rows": 2}]}, "block. from 0"),
        ({"chunk_bytes": 5}, "at least 1024"),
        ({"budgte": 1}, "'budgte' in the plan is not one of"),
        ({"budget": "much"}, "must be of type int"),
        ({"blocks": []}, 'no "blocks"'),
        ({"blocks": [{"policy": "all"}]}, "names the policy 'all'"),
        ({"policies": {"gemms": {"must_save": ["aten.mmm"]}}}, "no op named"),
        ({"policies": {"gemms": {"must_save": [{"where": "print"}]}}}, "'where' in a rule"),
    ],
)
def test_bad_files_say_what_is_wrong(text, message, tmp_path):
    (tmp_path / "plan.json").write_text(text if isinstance(text, str) else json.dumps(BY_HAND | text))
    with pytest.raises(ValueError, match=rf"plan.json is not a usable plan.*({message})"):
        Plan.load(tmp_path / "plan.json")
