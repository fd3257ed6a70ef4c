"""Put a chat into the model's template, and find the assistant's turns in it.

Templates dress a turn by what follows it, so rendering the chat up to each turn would be wrong as well as
slow. Instead a second rendering has *marks* around all that others say. A turn lies between two marks: after
the *opening* with which the model would be prompted there, and up to its last *end token*.
"""

import bisect
import contextlib
import functools
import inspect
import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jinja2.meta
from transformers import PreTrainedTokenizerBase as Tokenizer

from .cells import decoded, flag_of
from .fields import stop
from .files import DataError
from .layouts import REASONING, Chat, Message, Text, tools_in

_MARK = re.compile(r"@@(\d+)@MARK@@")
_PIECES = re.compile(r"<[^<>]*>|\w+|\W")  # so that <think> and a reply's <b> have nothing in common
_ASK = {"role": "user", "content": "Question"}
_REPLY = {"role": "assistant", "content": "Answer1"}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "probe", "arguments": {"a": "b"}}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_OF_TOOLS = re.compile(r"(?i)(available_)?(tool|function)s?(_?calls?|_?results?|_?responses?)?")
_RESULT = {"role": "tool", "name": "probe", "tool_call_id": "call00001", "content": "Result"}


class Template:
    """Learns from a few small chats how the model's template ends a turn."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if tokenizer.chat_template is None:
            raise DataError(
                'this model has no chat template. Use an instruct model, or "prompt" and "completion".'
            )
        self._tokenizer = tokenizer
        tokens = sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True)
        self._tokens = re.compile("|".join(map(re.escape, tokens)) or "(?!)").findall
        self._takes_json = False
        self._options: dict[str, Any] = {}  # of the chat that is being rendered
        last = self._render([_ASK, _REPLY]).rpartition("Answer1")[2]
        earlier = self._render([_ASK, _REPLY, _ASK, _REPLY]).partition("Answer1")[2].partition("Question")[0]
        self._is_left_open = not last.strip()  # as by GLM, whose turn ends with the next one's role
        self.ends = self._ends_of_replies(earlier, last)
        self._takes_json = self._try([_ASK, _CALLING]) is None  # for a tool's arguments, as DeepSeek's does
        end = "|".join(map(re.escape, filter(None, self.ends + self._ends_of_calls()))) or r"\Z"
        self._end = re.compile(rf"({end})(?:\s*(?:{end}))*")

    def _ends_of_replies(self, earlier: str, last: str) -> list[str]:
        """Choose from what follows a reply amid a chat, and at its end."""
        shared = os.path.commonprefix([last, earlier])  # noqa: RUF071 (these are not paths)
        if self._tokenizer.eos_token in (tokens := self._tokens(shared)):
            return [self._tokenizer.eos_token]
        if tokens:  # Cohere closes with two, and one of Llama's templates always begins the next turn
            return tokens[:1] if self._render([_ASK]) == self._render([_ASK], prompting=True) else tokens[-1:]
        if self._tokens(last) or self._is_left_open:  # gpt-oss has another end for the last turn
            return self._tokens(earlier)[:1] + self._tokens(last)[:1] or [shared]
        return [shared.strip() or last.strip()]

    def _ends_of_calls(self) -> list[str]:
        text = self._try([_ASK, _CALLING]) or ""
        after = (self._try([_ASK, _CALLING, _RESULT]) or "").removeprefix(text) if self._is_left_open else ""
        tokens = self._tokens(text.rpartition("probe")[2] if "probe" in text else "")
        return [] if not tokens or set(tokens) & set(self.ends) else self._tokens(after)[:1] or tokens[-1:]

    def _try(self, messages: list[Message]) -> str | None:
        with contextlib.suppress(DataError):
            return self._render(messages)
        return None

    def text_of(self, chat: Chat, notes: list[str]) -> Text:
        self._options = self._options_in(chat.others)
        messages = [self._without_an_end(message, notes) for message in chat.messages]
        among_options = tools_in(self._options.pop("tools", None) or [], "tools")
        tools = self._tools_in(messages, chat.tools or among_options or None)
        if tools and self._render([_ASK], tools) == self._render([_ASK]):
            raise DataError(
                "the chat template drops the list of tools. Use another model, or --columns tools="
            )
        text = self._render(messages, tools)
        marked = [_marked(messages, n) for n in range(len(messages))]
        parts = _MARK.split(self._render(marked, tools))
        if "".join(parts[::2]) != text:
            raise DataError(
                'its replies cannot be found in the chat template. Use "prompt" and "completion".'
            )
        if self._is_left_open and _is_reply(messages[-1]) and not text.endswith(tuple(self.ends)):
            text += self.ends[0]
        # A message's start has twice its number, and its end one more.
        places = dict(zip(map(int, parts[1::2]), itertools.accumulate(map(len, parts[::2])), strict=False))
        _check_the_others(messages, places, notes)
        limits = [*sorted(places.values()), len(text), len(text)]
        spans = []
        for first, turns in _runs_of_replies(messages):
            if (start := places.get(2 * first - 1)) is None:
                raise DataError("the chat template drops the message before a reply. Add a user's message.")
            limit = limits[bisect.bisect(limits, start, hi=len(limits) - 1)]
            start += self._opening(text, start, _lead_up(marked, first), tools)
            _check_the_replies(turns, text[start:limit], notes)
            found = zip(self._turns(text, start, limit, len(turns)), turns, strict=False)
            spans += [span for span, turn in found if turn.get("weight") != 0]
        return Text(text, spans, is_framed=True)

    @functools.cached_property
    def _variables(self) -> set[str]:
        """Return the options that the template reads, such as `enable_thinking`."""
        templates = self._tokenizer.chat_template
        source = "".join(templates.values()) if isinstance(templates, dict) else templates
        source = re.sub(
            r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}", "", source
        )  # which is transformers' own tag
        tree = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(source)
        # A name that some branch sets is the template's own, unless it asks whether that was given.
        asked = re.findall(r"(\w+)\s*(?:is (?:not )?(?:un)?defined|\|\s*default)", source)
        own = set(re.findall(r"set\s+(\w+)", source)) - set(asked)
        taken = inspect.signature(self._tokenizer.apply_chat_template).parameters.keys() - {"documents"}
        return (
            jinja2.meta.find_undeclared_variables(tree) - own - taken - {"messages", "bos_token", "eos_token"}
        )

    def _options_in(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        options = {}
        for name, value in fields.items():
            if re.fullmatch(r"(chat_)?template_(kwargs|args|options)", name):
                if not isinstance(given := decoded(value, name), dict):
                    raise DataError(f'"{name}" must be an object with the template\'s options.')
                for key, each in given.items():
                    # A switch that the template lacks changes nothing. Anything else would be lost text.
                    if key in self._variables or key == "tools":
                        options[key] = each
                    elif each and not isinstance(each, bool) and key != "reasoning_effort":
                        stop(
                            name,
                            f"has {key}, which this model's chat template would drop",
                            "Use another model",
                        )
            elif name == "documents" and value and value != "[]" and name not in self._variables:
                stop(name, "would be dropped by this model's chat template", "Put them into a message")
            elif name == "chat_template" and value != self._tokenizer.chat_template and "{%" in str(value):
                stop(name, "is another template than the model's", "Give the model that template")
            elif name in self._variables:
                is_spelled = isinstance(value, str) and value.lower() in ("true", "false")
                options[name] = (
                    flag_of(value) if is_spelled else decoded(value, name) if name == "documents" else value
                )
        return options

    def _tools_in(self, messages: list[Message], tools: Any) -> Any:
        """Return the chat's tools, which may stand in a message, where the template may not look."""
        for number, message in enumerate(messages):
            for key in [
                key for key in message if key != "tool_calls" and _OF_TOOLS.fullmatch(key) and message[key]
            ]:
                others = [
                    *messages[:number],
                    {k: v for k, v in message.items() if k != key},
                    *messages[number + 1 :],
                ]
                if self._render(messages, tools) != self._render(others, tools):
                    continue
                if not key.endswith(("tools", "functions")) or tools not in (
                    None,
                    tools_in(message[key], key),
                ):
                    stop(
                        key, "would be dropped by this model's chat template", 'Use "tools" and "tool_calls"'
                    )
                tools = tools_in(message[key], key)
        return tools

    def _without_an_end(self, message: Message, notes: list[str]) -> Message:
        content = message["content"]
        for end in filter(self._tokens, self.ends):
            if _is_reply(message) and content.rstrip().endswith(end):
                content = content.rstrip().removesuffix(end)
            if end in content:
                notes.append(
                    f'hold {end} inside a message. If they are in the template already, name them "text"'
                )
        return message | {"content": content}

    def _opening(self, text: str, start: int, lead_up: list[Message], tools: Any) -> int:
        """Count the characters from `start` that prompting the model would have put there too."""
        at = start
        for piece in _PIECES.findall(_MARK.split(self._render(lead_up, tools, prompting=True))[-1]):
            if not text.startswith(piece, at):
                break
            at += len(piece)
        return at - start

    def _turns(self, text: str, start: int, limit: int, count: int) -> list[tuple[int, int]]:
        ends = list(self._end.finditer(text, start, limit))
        spans = []
        for end in ends[:-1]:
            header = self._header.match(text, end.end(), limit) if len(spans) < count - 1 else None
            if header is not None:
                spans.append((start, end.end(1)))
                start = header.end()
        return [*spans, (start, ends[-1].end(1) if ends else limit)]

    @functools.cached_property
    def _header(self) -> re.Pattern[str]:
        """Match what stands between two turns of the assistant's."""
        between = self._render([_ASK, _REPLY, _ASK, _REPLY]).partition("Question")[2].partition("Answer1")[0]
        return re.compile(r"\s*" + re.escape(self._end.split(between)[-1].lstrip()))

    def _render(self, messages: list[Message], tools: Any = None, prompting: bool = False) -> str:
        messages = list(map(_with_json_arguments, messages)) if self._takes_json else messages
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=prompting, **self._options
            )
        except Exception as error:  # a template is a program, and fails in any way
            raise DataError(f"the chat template refuses it ({error}). Correct or remove it.") from None


def _is_reply(message: Message) -> bool:
    return message["role"] == "assistant"


def _runs_of_replies(messages: list[Message]) -> Iterator[tuple[int, list[Message]]]:
    """Yield replies that follow one another, and the first one's number. Nothing prompts a chat's start."""
    first = 0
    for are_replies, run in itertools.groupby(messages, _is_reply):
        turns = list(run)
        if are_replies and first:
            yield first, turns
        first += len(turns)


def _marked(messages: list[Message], number: int) -> Message:
    """Mark a message inside its white space and its outer tags, which templates may look at."""
    message = messages[number]
    content = messages[number]["content"]
    if _is_reply(message) or not (content.strip() or any(map(_is_reply, messages[number + 1 : number + 2]))):
        return message
    end = (start := len(content) - len(content.lstrip())) + len(content.strip())
    if tagged := re.fullmatch(r"\s*<(\w+)>(.*)</\1>\s*", content, re.DOTALL):
        start, end = tagged.span(2)
    inside = f"@@{2 * number}@MARK@@{content[start:end]}@@{2 * number + 1}@MARK@@"
    return message | {"content": content[:start] + inside + content[end:]}


def _lead_up(messages: list[Message], reply: int) -> list[Message]:
    """Return a short chat that ends as this one does before a reply."""
    if messages[reply - 1]["role"] == "user":
        return [messages[reply - 1]]
    start = next((n for n in reversed(range(reply)) if _is_reply(messages[n])), 0)
    return [_ASK] * _is_reply(messages[start]) + messages[start:reply]


def _with_json_arguments(message: Message) -> Message:
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def _check_the_others(messages: list[Message], places: dict[int, int], notes: list[str]) -> None:
    for number, message in enumerate(messages):
        if 2 * number + 1 not in places and not _is_reply(message) and message["content"].strip():
            if (role := message["role"]) != "system":
                raise DataError(f'the chat template drops the role "{role}". Use another model, or role.')
            notes.append("have a system message, which the chat template drops")


def _check_the_replies(turns: list[Message], text: str, notes: list[str]) -> None:
    for turn in turns:
        if not all(call["function"]["name"] in text for call in turn.get("tool_calls", ())):
            raise DataError("this model's chat template drops tool calls. Use a model made for tools.")
        if not all(str(turn.get(key) or "").strip() in text for key in ("content", REASONING[0])):
            notes.append("have reasoning or other text in a reply that the chat template drops or changes")
