"""Exactly the assistant's tokens are trained on, in the chat templates of real models, which TRL ships."""

import re
from pathlib import Path

import pytest
import trl

from finetune.data import chats
from recipe_models import TEMPLATE, byte_tokenizer, json_lines, marked


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def tokenizer_of(family):
    template = (Path(trl.__file__).parent / f"chat_templates/{family}.jinja").read_text()
    tokenizer = byte_tokenizer(template, frame="<s> $A")
    tokenizer.add_tokens(
        sorted(set(re.findall(r"<[|\uff5c/]?[A-Za-z_▁]+[|\uff5c]?>|\[/?[A-Z_]{3,}\]", template)))
    )
    return tokenizer


@pytest.fixture
def trained(load):
    def trained(tokenizer, *messages, **fields):
        (text,) = marked(
            load(json_lines({"messages": messages, **fields}), max_length=9999, tokenizer=tokenizer),
            tokenizer,
        )
        return re.findall("«(.*?)»", text, re.DOTALL), re.sub("[«»]", "", text)

    return trained


TURNS = {
    "smollm2": "{}<|im_end|>",
    "qwen2_5": "{}<|im_end|>",
    "llama3": "{}<|eot_id|>",
    "llama3_1_v2": "{}<|eot_id|>",
    "gemma3": "{}<end_of_turn>",
    "phi3": "{}<|end|>",
    "mistral": " {}</s>",
    "cohere2": "{}<|END_RESPONSE|><|END_OF_TURN_TOKEN|>",
    "deepseekv3": "{}<\uff5cend▁of▁sentence\uff5c>",
    "glm4moe": "\n<think></think>\n{}<|user|>",
}


@pytest.mark.parametrize("family", TURNS)
def test_replies_that_also_stand_in_the_prompt_or_the_header(trained, family):
    tokenizer, trick = tokenizer_of(family), "a" + TURNS[family].format("") + "assistant"
    messages = [
        user(trick),
        assistant("a"),
        user(" "),
        assistant("<b>user"),
        user("a"),
        assistant("assistant"),
    ]
    spans, whole = trained(tokenizer, *messages)
    assert spans == [TURNS[family].format(reply) for reply in ("a", "<b>user", "assistant")]
    assert whole == tokenizer.apply_chat_template(messages, tokenize=False) + "<|user|>" * (
        family == "glm4moe"
    )


@pytest.mark.parametrize("family", ["smollm2", "qwen2_5", "llama3"])
def test_the_masks_are_those_of_trls_own_tagged_templates(load, family):
    messages = [
        {"role": "system", "content": "s"},
        user("x"),
        assistant("y z"),
        assistant("w"),
        user("v"),
        assistant("u"),
    ]
    tagged = tokenizer_of(f"{family}_training")
    expected = tagged.apply_chat_template(messages, return_dict=True, return_assistant_tokens_mask=True)
    (example,) = load(json_lines({"messages": messages}), tokenizer=tokenizer_of(family))
    theirs = [token for token, mask in zip(expected.input_ids, expected.assistant_masks, strict=True) if mask]
    ours = tokenizer_of(family).decode([label for label in example.labels if label != -100])
    assert ours == tagged.decode(theirs).replace("\n", "")  # they train on the line break after the end too


TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "tide",
            "description": "Tides",
            "parameters": {"type": "object", "properties": {}},
        },
    }
]
CALL = {"id": "abcdefghi", "function": {"name": "tide", "arguments": '{"port": "B"}'}}


@pytest.mark.parametrize(
    ("family", "call", "reply"),
    [
        (
            "qwen2_5",
            '<tool_call>\n{"name": "tide", "arguments": {"port": "B"}}\n</tool_call><|im_end|>',
            "2<|im_end|>",
        ),
        ("llama3_1", '{"name": "tide", "parameters": {"port": "B"}}<|eot_id|>', "2<|eot_id|>"),
        ("mistral_medium_3_5", '[TOOL_CALLS]tide[ARGS]{"port": "B"}</s>', "2</s>"),
        (
            "gptoss",
            ' to=functions.tide<|channel|>commentary json<|message|>{"port": "B"}<|call|>',
            "<|channel|>final<|message|>2<|return|>",
        ),
    ],
)
def test_tools(trained, family, call, reply):
    result = {"role": "tool", "tool_call_id": "abcdefghi", "content": {"at": 14}}
    messages = user("When?"), assistant(None, tool_calls=[CALL]), result, assistant("2")
    spans, whole = trained(tokenizer_of(family), *messages, tools=TOOLS)
    assert spans == [call, reply]
    assert "Tides" in whole


@pytest.mark.parametrize("field", ["reasoning_content", "thinking", "reasoning"])
@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("qwen3", "<think>\nIt is 21.\n</think>\n\n21<|im_end|>"),
        ("qwen3_5_think", "It is 21.\n</think>\n\n21<|im_end|>"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>It is 21.<|end|>"
            "<|start|>assistant<|channel|>final<|message|>21<|return|>",
        ),
    ],
)
def test_reasoning(trained, field, family, expected):
    assert trained(tokenizer_of(family), user("?"), assistant("21", **{field: "It is 21."}))[0] == [expected]


def test_messages_that_a_template_looks_into(trained):
    empty = {"role": "system", "content": ""}
    assert trained(tokenizer_of("phi3_5"), empty, user("x"), assistant("a"))[0] == ["a<|end|>"]
    call, result = "<think>\nR\n</think>\n\nc", user("<tool_response>\nx\n</tool_response>")
    spans, _ = trained(tokenizer_of("qwen3"), user("x"), assistant(call), result, assistant("a"))
    assert spans == [call + "<|im_end|>", "<think>\n\n</think>\n\na<|im_end|>"]


def test_reasoning_that_a_template_drops_is_counted(load):
    content = json_lines({"messages": [user("?"), assistant("21", reasoning="It is 21.")]})
    assert load(content).notes().startswith("1 of 1 examples have reasoning")


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TEMPLATE + "{% if not add_generation_prompt %}</s>{% endif %}", ["a</s>", "b</s>"]),
        (
            TEMPLATE.replace("{{ m.c", "{{ '()' if loop.last and m.role != 'user' }}{{ m.c"),
            ["a</s>", "()b</s>"],
        ),
        (TEMPLATE.replace("</s>", " END\n"), ["a END", "b END"]),
    ],
)
def test_templates_with_unusual_ends(trained, template, expected):
    assert (
        trained(byte_tokenizer(template), user("x"), assistant("a"), user("y"), assistant("b"))[0] == expected
    )


def test_rendered_text_gets_no_second_end(load):
    tokenizer = tokenizer_of("gemma3")
    text = tokenizer.apply_chat_template([user("x"), assistant("a")], tokenize=False)
    assert marked(load(json_lines({"text": text}), tokenizer=tokenizer), tokenizer) == [f"«{text}»"]


def test_the_work_grows_in_step_with_the_turns(trained, monkeypatch):
    render, rendered = chats.Template._render, []
    monkeypatch.setattr(
        chats.Template, "_render", lambda s, m, *a, **k: rendered.extend(m) or render(s, m, *a, **k)
    )
    assert len(trained(byte_tokenizer(), *[user("x"), assistant("a")] * 300)[0]) == 300
    assert len(rendered) < 3 * 600
