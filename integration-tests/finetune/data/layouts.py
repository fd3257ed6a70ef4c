"""Recognise a row's layout by its columns, and make a text or a chat of it."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from .cells import decoded, listed, messages_in
from .fields import check_the_preferences, is_trained, stop
from .files import DataError
from .lines import Row
from .rows import parse_json

# In the order in which they are preferred, each with the further columns that it reads.
_LAYOUTS = {
    ("messages",): {"tools"},
    ("prompt", "completion"): set(),
    ("text",): set(),
    ("conversations",): {"system", "tools"},
    ("instruction", "output"): {"input", "system", "tools"},
}
COLUMNS = (*(name for layout in _LAYOUTS for name in layout), "input", "system", "tools")
_TOOLS = ("functions", "function", "tool", "available_tools", "available_functions", "tool_definitions")
_TOOLS += ("function_definitions", "tool_schemas", "tool_list", "function_list", "tools_json", "apis")
_BESIDE_THE_LAYOUT = ("system", "system_prompt", "system_message", "input", "history")
_SYNONYMS = {"conversations": ("conversation",), "input": ("context",), "output": ("response",)}
_ROLES = {"human": "user", "observation": "tool", "function_response": "tool", "function_call": "assistant"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai"), "assistant")
_REPLYING = ("assistant", *(role for role, ours in _ROLES.items() if ours == "assistant"))
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
REASONING = ("reasoning_content", "thinking", "reasoning")  # each template reads one of them
LEFT_OUT = "were left out, since a field of theirs says that they are not to be trained on"
_EMPTY = "have an empty reply, and so teach the model to say nothing"

Message = dict[str, Any]


class Text(NamedTuple):
    text: str
    spans: Sequence[tuple[int, int]] | None = None  # of characters that are trained on; None for all
    is_framed: bool = False  # it has the tokens of its start and its end already


class Chat(NamedTuple):
    messages: list[Message]  # with a "weight" of 0, an assistant's is not trained on
    tools: list[Any] | None
    others: Mapping[str, Any]  # the row's other fields, of which the template may read some


def known_names(columns: Mapping[str, str]) -> set[str]:
    return {*COLUMNS, "conversation", "context", "response", *map(str.lower, filter(None, columns.values()))}


def recognise(
    given: Row, columns: Mapping[str, str], ignored: Collection[str], has_template: bool, notes: list[str]
) -> Text | Chat:
    """`columns` gives the row's names for some of ours. `notes` gets what the user should hear of."""
    if not isinstance(row := given.fields, dict):
        raise DataError(f"expected an object with named fields, got {type(row).__name__}.")
    row = _without(row, ignored)
    fields = _fields(row, columns, notes)
    for name in filter(fields.get, ("messages", "conversations", "prompt", "completion")):
        if name != "completion" or given.is_all_text or isinstance(fields.get("prompt"), list):
            fields[name] = _with_messages(name, fields[name], ignored)
    layouts = [layout for layout in _LAYOUTS if any(map(columns.get, layout))] or list(_LAYOUTS)
    # One whose values have the wrong type is taken last, for its error.
    present = [layout for layout in layouts if fields.keys() >= set(layout)]
    layout = max(present, key=lambda each: all(_suits(name, fields[name]) for name in each), default=None)
    if layout is None:
        expected = "; ".join(" and ".join(f'"{columns.get(n, n)}"' for n in each) for each in layouts)
        names = [f'"{name[:40]}"' + " (empty)" * (value is None) for name, value in list(row.items())[:12]]
        raise DataError(
            f"it has {', '.join(names) or 'no fields'}, and needs one of: {expected}. Fill in what is "
            "missing, delete any rows above a header, or name your columns, as in --columns "
            "instruction=question output=answer."
        )
    is_text = layout == ("text",)
    named = {*COLUMNS, *map(str.lower, columns.values())}
    others = {
        name: value for name, value in row.items() if name.strip().lower() not in named and value is not None
    }
    if is_trained(others, is_text=is_text) is False:
        notes.append(LEFT_OUT)
        return Text("", [], is_framed=True)
    if layout[0] in ("text", "instruction") and messages_in(fields[layout[0]], layout[0]):
        raise DataError(
            f'"{layout[0]}" holds a list of messages. Name it, as in --columns messages={layout[0]}.'
        )
    if not is_text:
        check_the_preferences(others, fields[layout[-1]], notes)

    is_chat = layout[0] in ("messages", "prompt") and any(isinstance(fields[name], list) for name in layout)
    read = {*layout, *_LAYOUTS[layout], *({"tools", *columns} if is_chat else ())}
    has_a_place_for_tools = "tools" in read and (has_template or layout[0] != "instruction")
    if not (is_text or has_a_place_for_tools) and listed(fields.get("tools") or [], "tools"):
        name = next(name for name, value in row.items() if value is fields["tools"])
        stop(name, "has tools, for which only a chat template has a place", "Give the row as messages")
    telling = COLUMNS if is_text and not columns else (*_BESIDE_THE_LAYOUT, *REASONING)
    for name in filter(fields.get, telling):
        is_named = name in map(str.lower, columns.values())
        if name not in read and not is_named and (name, layout[0]) != ("history", "instruction"):
            notes.append(
                f'have a "{name}" that is not used, since they are read by their "{layout[0]}". See --columns'
            )
    fields = {name: fields[name] for name in (*read, "history") if name in fields} | {"others": others}
    if layout[0] in ("messages", "conversations"):
        return _chat(_without(listed(fields[layout[0]], layout[0]), ignored), fields, notes)
    if layout[0] == "instruction":
        return _alpaca(fields, has_template, notes)
    return Text(_string(fields, "text")) if is_text else _pair(fields, notes)


def _without(item: Any, ignored: Collection[str], depth: int = 3) -> Any:
    """Drop the ignored fields from a row, its messages and their parts."""
    if not ignored or not depth:
        return item
    if isinstance(item, list):
        return [_without(each, ignored, depth) for each in item]
    if isinstance(item, dict):
        return {
            k: _without(v, ignored, depth - 1) for k, v in item.items() if k.strip().lower() not in ignored
        }
    return item


def _with_messages(name: str, value: Any, ignored: Collection[str]) -> Any:
    """Read a column's text as the chat that it spells, if it does. An answer may also be about a chat."""
    messages = messages_in(value, name)
    if not messages or (
        name == "completion" and messages[0].get("role", messages[0].get("from")) not in _REPLYING
    ):
        return value
    return _without(messages, ignored)


def _fields(row: dict[str, Any], columns: Mapping[str, str], notes: list[str]) -> dict[str, Any]:
    """Return a row's values under our names."""
    found = {name.strip().lower(): value for name, value in row.items()} | row
    synonyms = {
        ours: found[name]
        for ours, theirs in _SYNONYMS.items()
        for name in theirs
        if name in found and not found.get(ours)
    }
    if not found.get("tools"):  # Such a column may also name the tool that made the row.
        lists = (found[name] for name in _TOOLS if _holds_objects(found.get(name)))
        synonyms["tools"] = next(lists, None)
    named = {ours: found.get(theirs, found.get(theirs.lower())) for ours, theirs in columns.items()}
    notes += [
        f'have no "{columns[ours]}", which --columns names'
        for ours in named
        if columns[ours] and named[ours] is None
    ]
    return {name: value for name, value in (found | synonyms | named).items() if value is not None}


def _holds_objects(value: Any) -> bool:
    return re.match(r"""[\['"\s]*\{\s*\\?['"]""", str(value)) is not None


def _suits(name: str, value: Any) -> bool:
    return isinstance(value, list) if name in ("messages", "conversations") else isinstance(value, str | list)


def _pair(fields: dict[str, Any], notes: list[str]) -> Text | Chat:
    if not any(isinstance(fields[name], list) for name in ("prompt", "completion")):
        prompt = _string(fields, "prompt")
        completion = _string(fields, "completion")
        notes += [] if completion else [_EMPTY]
        return Text(prompt + completion, [(len(prompt), len(prompt + completion))] if prompt else None)
    prompt, completion = (
        fields[name] if isinstance(fields[name], list) else [{"role": role, "content": fields[name]}]
        for name, role in (("prompt", "user"), ("completion", "assistant"))
    )
    return _chat([_message(each) | {"weight": 0} for each in prompt] + completion, fields, notes)


def _alpaca(fields: dict[str, Any], has_template: bool, notes: list[str]) -> Text | Chat:
    prompt = "\n\n".join(
        _string(fields, name) for name in ("instruction", "input") if fields.get(name, "") != ""
    )
    history = listed(fields.get("history") or [], "history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise DataError('"history" must be a list of pairs, each an instruction and its output.')
    turns = [turn for pair in (*history, (prompt, _string(fields, "output"))) for turn in pair]
    messages = [{"role": ("user", "assistant")[n % 2], "content": turn} for n, turn in enumerate(turns)]
    chat = _chat(messages, fields, notes)
    if has_template:
        return chat
    text = "\n\n".join(message["content"] for message in chat.messages)
    return Text(text, [(len(text) - len(turns[-1]), len(text))])


def _chat(given: list[Any], fields: dict[str, Any], notes: list[str]) -> Chat:
    messages = list(map(_message, given))
    roles = [message["role"] for message in messages]
    for before, role, after in zip([None, *roles], roles, [*roles[1:], None], strict=False):
        if role not in _KNOWN_ROLES:
            if before not in (None, "system", "assistant") and after != "assistant":
                raise DataError(f'the role "{role}" stands where a reply would. Rename it to "assistant".')
            notes.append("have a turn whose role is not known here, and which is not trained on")
    if "assistant" not in roles[1:]:
        raise DataError('no message with the role "assistant" follows another. Add one, or remove the row.')
    replies = [message for message in messages if message["role"] == "assistant"]
    notes += [
        _EMPTY
        for each in replies
        if not (each["content"].strip() or each.keys() & {"tool_calls", *REASONING})
    ]
    if fields.get("system") and "system" in roles:
        notes.append('have a "system" that is not used, since their chat has its own')
    elif fields.get("system"):
        messages.insert(0, {"role": "system", "content": _string(fields, "system")})
    return Chat(messages, tools_in(fields.get("tools") or [], "tools") or None, fields["others"])


def tools_in(value: Any, name: str) -> list[Any]:
    """Give bare functions the form in which templates expect a tool."""
    tools = [decoded(each, name) if _holds_objects(each) else each for each in listed(value, name)]
    return [
        {"type": "function", "function": each}
        if isinstance(each, dict) and "name" in each and "type" not in each
        else each
        for each in tools
    ]


def _message(given: Any) -> Message:
    """Bring a message of ShareGPT's or of an API's to the form that chat templates read."""
    items = given.items() if isinstance(given, dict) else ()
    message = {key: value for key, value in items if value is not None}
    role = message.get("role", message.pop("from", None))
    content = message.get("content", message.pop("value", None))
    calls = listed(message.pop("tool_calls", None) or message.pop("function_call", None) or [], "tool_calls")
    if role == "function_call":
        content, calls = "", listed(content, "a function_call")
    if isinstance(role, str):
        role = _ROLES.get(role.strip().lower(), role.strip().lower())
    thoughts = [message[key] for key in REASONING if message.get(key) and isinstance(message[key], str)][:1]
    if role != "assistant" and is_trained({key: each for key, each in message.items() if key != "weight"}):
        name = next(key for key, each in message.items() if key != "weight" and is_trained({key: each}))
        stop(name, f"asks to train on a turn of the role {role!r:.20}, and only the assistant's can be")
    if role == "assistant" and is_trained(message) is False:
        message["weight"] = 0
    if _has_parts(content):
        thoughts += [_part(part) for part in content if part["type"] in REASONING]
        content = "".join(_part(part) for part in content if part["type"] not in REASONING)
    elif role == "tool" and not isinstance(content, str | None):
        content = json.dumps(content, ensure_ascii=False)
    elif content is None and (calls or thoughts):
        content = ""
    if not all(isinstance(each, str) for each in (role, content, *thoughts)):
        raise DataError('each message needs a "role" and a "content", both strings.')
    message |= dict.fromkeys(REASONING if thoughts else (), "\n".join(thoughts))
    message |= {"tool_calls": list(map(_call, calls))} if calls else {}
    return message | {"role": role, "content": content}


def _has_parts(content: Any) -> bool:
    return (
        bool(content)
        and isinstance(content, list)
        and all(isinstance(part, dict) and "type" in part for part in content)
    )


def _part(part: dict[str, Any]) -> str:
    if not isinstance(text := part.get("text", part.get("thinking")), str):
        raise DataError(f"a message has a part of the type {part['type']!r}. Only text can be trained on.")
    if is_trained(part) is False:
        name = next(key for key, each in part.items() if is_trained({key: each}) is False)
        stop(name, "leaves out a part of a message, and only whole turns can be")
    return text


def _call(given: Any) -> dict[str, Any]:
    function = given.get("function", given) if isinstance(given, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise DataError('each tool call needs a "name".')
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = parse_json(arguments, "a tool call's arguments are ", "Correct them.")
    return given | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _string(fields: dict[str, Any], name: str) -> str:
    if not isinstance(value := fields[name], str):
        raise DataError(f'"{name}" must be a string, got {type(value).__name__}. Save it as text, in quotes.')
    return value
