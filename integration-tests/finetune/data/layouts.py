"""Recognise a row's layout by its columns, and make a text or a chat of it."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .files import DataError
from .rows import parse_json

# In the order in which they are preferred.
_LAYOUTS = (("messages",), ("prompt", "completion"), ("text",), ("conversations",), ("instruction", "output"))
COLUMNS = (*(name for layout in _LAYOUTS for name in layout), "input", "system", "tools")
_SYNONYMS = {"conversations": "conversation", "input": "context", "output": "response", "tools": "functions"}
_ROLES = {"human": "user", "observation": "tool", "function_response": "tool", "function_call": "assistant"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai"), "assistant")
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
REASONING = ("reasoning_content", "thinking", "reasoning")  # each template reads one of them

Message = dict[str, Any]


class Text(NamedTuple):
    text: str
    spans: Sequence[tuple[int, int]] | None = None  # of characters that are trained on; None for all
    is_framed: bool = False  # it has the tokens of its start and its end already


class Chat(NamedTuple):
    messages: list[Message]  # with a "weight" of 0, an assistant's is not trained on
    tools: list[Any] | None


def recognise(row: Any, columns: Mapping[str, str], has_template: bool, notes: list[str]) -> Text | Chat:
    """`columns` gives the row's names for some of ours. `notes` gets what the user should hear of."""
    if not isinstance(row, dict):
        raise DataError(f"expected an object with named fields, got {type(row).__name__}.")
    found = {name.strip().lower(): value for name, value in row.items()} | row
    named = {ours: found.get(theirs, found.get(theirs.lower())) for ours, theirs in columns.items()}
    fields = {ours: found.get(theirs) for ours, theirs in _SYNONYMS.items()} | found | named
    layouts = [layout for layout in _LAYOUTS if columns.keys() & set(layout)] or _LAYOUTS
    present = [layout[0] for layout in layouts if all(fields.get(name) is not None for name in layout)]
    if len(present) > 1 and present[0] == "text":
        flag = f"--columns {present[1]}={present[1]}"
        notes.append(f'are trained on all of their "text". To train on the replies alone, pass {flag}')
    match present:
        case ["messages", *others] if not others or isinstance(fields["messages"], list):
            return _chat(_listed(fields["messages"], "messages"), fields, notes)
        case ["prompt", *_] | ["messages", "prompt", *_]:
            return _pair(fields, notes)
        case ["text", *_] | ["messages", "text", *_]:
            return Text(_string(fields, "text"))
        case ["conversations", *_]:
            return _chat(_listed(fields["conversations"], "conversations"), fields, notes)
        case ["instruction", *_]:
            return _alpaca(fields, has_template, notes)
    expected = "; ".join(" and ".join(f'"{columns.get(n, n)}"' for n in layout) for layout in layouts)
    given = [f'"{name[:40]}"' + " (empty)" * (value is None) for name, value in list(row.items())[:12]]
    raise DataError(
        f"it has {', '.join(given) or 'no fields'}, and needs one of: {expected}. Fill in what is missing, "
        "delete any rows above a header, or name your columns: --columns instruction=question output=answer."
    )


def _pair(fields: dict[str, Any], notes: list[str]) -> Text | Chat:
    if not any(isinstance(fields[name], list) for name in ("prompt", "completion")):
        prompt, completion = _string(fields, "prompt"), _string(fields, "completion")
        notes += [] if completion else ["have an empty completion, and so teach the model to say nothing"]
        return Text(prompt + completion, [(len(prompt), len(prompt + completion))] if prompt else None)
    prompt, completion = (
        fields[name] if isinstance(fields[name], list) else [{"role": role, "content": fields[name]}]
        for name, role in (("prompt", "user"), ("completion", "assistant"))
    )
    return _chat([_message(each) | {"weight": 0} for each in prompt] + completion, fields, notes)


def _alpaca(fields: dict[str, Any], has_template: bool, notes: list[str]) -> Text | Chat:
    prompt = "\n\n".join(_string(fields, name) for name in ("instruction", "input") if fields.get(name))
    history = _listed(fields.get("history") or [], "history")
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
    if fields.get("system") and "system" not in roles:
        messages.insert(0, {"role": "system", "content": _string(fields, "system")})
    return Chat(messages, _listed(fields.get("tools") or [], "tools") or None)


def _message(given: Any) -> Message:
    """Bring a message of ShareGPT's or of an API's to the form that chat templates read."""
    items = given.items() if isinstance(given, dict) else ()
    message = {key: value for key, value in items if value is not None}
    role = message.get("role", message.pop("from", None))
    content = message.get("content", message.pop("value", None))
    calls = _listed(message.pop("tool_calls", None) or message.pop("function_call", []), "tool_calls")
    if role == "function_call":
        content, calls = "", _listed(content, "a function_call")
    if isinstance(role, str):
        role = _ROLES.get(role.strip().lower(), role.strip().lower())
    thoughts = [message[key] for key in REASONING if message.get(key)][:1]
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
    return text


def _call(given: Any) -> dict[str, Any]:
    function = given.get("function", given) if isinstance(given, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise DataError('each tool call needs a "name".')
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = parse_json(arguments, "a tool call's arguments are ", "Correct them.")
    return given | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _listed(value: Any, name: str) -> list[Any]:
    """Take a list, also as the JSON in a table's cell."""
    value = parse_json(value, f"{name} is ", "It must be a list.") if isinstance(value, str) else value
    return list(value) if isinstance(value, list) else [value]


def _string(fields: dict[str, Any], name: str) -> str:
    if not isinstance(value := fields[name], str):
        raise DataError(f'"{name}" must be a string, got {type(value).__name__}. Save it as text, in quotes.')
    return value
