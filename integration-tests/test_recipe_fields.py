"""A field that bears on what is trained is honoured, or stops the run with its name and the remedy."""

import json

import pandas
import pytest

from finetune import data
from recipe_models import TEMPLATE, byte_tokenizer, json_lines, marked

ASK, GOOD, BAD = (
    {"role": role, "content": text}
    for role, text in [("user", "?"), ("assistant", "good"), ("assistant", "bad")]
)
CHAT = "[user]?</s>[assistant]«good</s>»"
FUNCTION = {"name": "tide", "parameters": {}}
READING = byte_tokenizer(
    "{% for tool in tools or [] %}(tool {{ tool.function.name }}){% endfor %}"
    "{% if enable_thinking is defined and not enable_thinking %}(brief){% endif %}"
    "{% for each in documents or [] %}({{ each.text }}){% endfor %}" + TEMPLATE
)
NOT_TRAINED = [
    *({name: 0} for name in ("weight", "loss_mask", "step_loss_mask", "loss_weight")),
    *({name: False} for name in ("weight", "train", "training", "trainable", "loss", "doTrain", "label")),
    *({name: True} for name in ("masked", "ignore", "rejected")),
    {"weight": "0.0"},
]


@pytest.mark.parametrize("field", NOT_TRAINED, ids=str)
def test_a_turn_that_is_not_to_be_trained_on(load, field):
    content = json_lines({"messages": [ASK, BAD | field, ASK, GOOD]})
    assert marked(load(content)) == ["[user]?</s>[assistant]bad</s>" + CHAT]
    assert "«bad" in marked(load(content, ignore=list(field)))[0]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
@pytest.mark.parametrize(
    "field",
    [*NOT_TRAINED, {"kto_tag": False}, {"is_correct": "no"}, {"keep": False}, {"weight": "0E+00"}],
    ids=str,
)
def test_a_row_that_is_not_to_be_trained_on(load, field, name):
    rows = [{"instruction": "?", "output": "bad"} | field, {"instruction": "?", "output": "good"}]
    examples = load(json_lines(*rows) if name == "a.jsonl" else pandas.DataFrame(rows).to_csv(), name)
    assert marked(examples) == [CHAT]
    assert examples.notes() == f"1 of 2 examples {data.layouts.LEFT_OUT}."


@pytest.mark.parametrize(
    "fields",
    [
        {"label": True, "weight": 1.0, "images": [], "constraint": 3, "train_split": "a", "image_id": 7},
        {"label": "arithmetic", "tool": "editor", "chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"rejected_response": "bad", "enable_thinking": False},
        {"chosen": "good", "rejected": "Yes", "skip_prompt_formatting": False},
        {"documents": "[]", "function": "{ return 1; }", "label": "no"},
    ],
)
def test_fields_that_change_nothing(load, fields):
    assert marked(load(json_lines({"messages": [ASK | {"loss_mask": 0}, GOOD]} | fields))) == [CHAT]


@pytest.mark.parametrize(
    ("prompt", "completion"), [(json.dumps([ASK]) + " as YAML: ", "a"), ("messages = ", json.dumps([GOOD]))]
)
def test_text_that_quotes_a_chat_is_text(load, prompt, completion):
    assert marked(load(json_lines({"prompt": prompt, "completion": completion}))) == [
        f"{prompt}«{completion}</s>»"
    ]


def test_a_label_or_a_picture_beside_plain_text_only_describes_it(load):
    assert marked(load(json_lines({"text": "a", "label": 0, "image": "a.png"}))) == ["«a</s>»"]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"functions": [FUNCTION]}, "(tool tide)"),
        ({"available_tools": str([FUNCTION])}, "(tool tide)"),
        ({"messages": [ASK | {"functions": [FUNCTION]}, GOOD]}, "(tool tide)"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "(brief)"),
        ({"chat_template_kwargs": '{"enable_thinking": false}'}, "(brief)"),
        ({"chat_template_kwargs": {"tools": [FUNCTION]}}, "(tool tide)"),
        ({"enable_thinking": "FALSE"}, "(brief)"),
        ({"documents": [{"text": "tides"}]}, "(tides)"),
    ],
)
def test_tools_and_options_reach_the_template_for_their_own_row(load, fields, expected):
    plain = {"messages": [ASK, GOOD]}
    assert marked(load(json_lines(plain | fields, plain), tokenizer=READING)) == [expected + CHAT, CHAT]


@pytest.mark.parametrize(
    ("name", "row"),
    [
        *(
            (name, {"messages": [ASK, GOOD], name: value})
            for name, value in [
                *[("images", ["a.png"]), ("image_url", "a.png"), ("Audio", {"path": "a"}), ("videos", ["a"])],
                *[("weight", 0.5), ("loss_mask", [0, 1]), ("train_on_inputs", True), ("mask", "User")],
                *[("label", 0), ("label", "bad"), ("labels", [True, False]), ("reward", -1)],
                *[("chosen", "better"), ("documents", [{"text": "a"}])],
                *[
                    ("train", "FALSCH"),
                    ("exclude", "x"),
                    ("chat_template_kwargs", {"custom_instructions": "a"}),
                ],
            ]
        ),
        ("images", {"messages": [ASK | {"images": ["a.png"]}, GOOD]}),
        ("train", {"messages": [ASK | {"train": True}, GOOD]}),
        ("weight", {"messages": [ASK, GOOD | {"weight": 2}]}),
        ("train_detail", {"messages": [ASK, GOOD | {"train_detail": [{"begin_offset": 0, "train": False}]}]}),
        ("function_calls", {"messages": [ASK, GOOD | {"function_calls": "tide()"}]}),
        ("loss", {"messages": [ASK, GOOD | {"content": [{"type": "text", "text": "good", "loss": False}]}]}),
        ("functions", {"prompt": "?", "completion": "good", "functions": [FUNCTION]}),
    ],
    ids=lambda value: str(value)[-25:],
)
def test_what_cannot_be_honoured_stops_the_run_until_it_is_ignored(load, name, row):
    with pytest.raises(data.DataError, match=f'line 1: "{name}" .* pass --ignore {name} to train without it'):
        load(json_lines(row))
    assert "«good</s>»" in marked(load(json_lines(row), ignore=[name]))[0]
