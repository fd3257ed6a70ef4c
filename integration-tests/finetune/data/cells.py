"""Read the lists and objects that a table holds as text: in JSON, or as pandas and `datasets` print them."""

import ast
import contextlib
import json
import re
from typing import Any

from .files import DataError
from .rows import parse_json

_BEGINS_A_CHAT = re.compile(r"""\s*(array\()?\[\s*\{\s*['"]\w+['"]\s*:""")
_ROLE = re.compile(r"""['"](role['"]\s*:\s*['"](system|user|assistant)|from['"]\s*:\s*['"](human|gpt))['"]""")
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|(?<=[})])\s+(?=\{|array)""")
_GOES_ON = re.compile(r"\}\s*\]\s*[^\s\]}),]")
_FLAGS = {"true": True, "yes": True, "false": False, "no": False}


def decoded(value: Any, name: str) -> Any:
    if not isinstance(value, str):
        return value
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value)
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return _evaluated(value)
    return parse_json(value, f"{name} is ", "Export the data as JSON lines or Parquet.")


def _evaluated(text: str) -> Any:
    """Read Python's notation for plain data. No code runs."""

    class Arrays(ast.NodeTransformer):
        def visit_Call(self, node: ast.Call) -> ast.AST:
            return self.visit(node.args[0]) if ast.unparse(node.func) == "array" and node.args else node

        def visit_Constant(self, node: ast.Constant) -> ast.AST:
            if node.value is ... or isinstance(node.value, bytes | complex):  # NumPy shortens long lists so.
                raise ValueError(node.value)
            return node

    # NumPy prints no commas between the items of an array.
    tree = ast.parse(_STRING_OR_GAP.sub(lambda found: found[1] or ",", text.strip()), mode="eval")
    return json.loads(json.dumps(ast.literal_eval(Arrays().visit(tree))))


def listed(value: Any, name: str) -> list[Any]:
    value = decoded(value, name)
    return list(value) if isinstance(value, list) else [value]


def messages_in(value: Any, name: str) -> list[dict[str, Any]] | None:
    """Return the messages that a text holds, if it is a list of them and nothing else."""
    if not isinstance(value, str) or not _BEGINS_A_CHAT.match(value):
        return None
    try:
        items = decoded(value, f'the chat in "{name}"')
    except DataError:
        # A prompt may begin by quoting a chat. Otherwise the cell has been cut or damaged.
        if _ROLE.search(value) and (name in ("messages", "conversations") or not _GOES_ON.search(value)):
            raise
        return None
    are_messages = all(isinstance(each, dict) and _is_a_message(each) for each in items)
    return items if are_messages else None


def _is_a_message(item: dict[str, Any]) -> bool:
    return ("role" in item and not item.keys().isdisjoint(("content", "tool_calls"))) or {
        "from",
        "value",
    } <= item.keys()


def flag_of(value: Any) -> bool | None:
    """Read yes or no, also as a spreadsheet spells it. Return None for anything else."""
    if not isinstance(value, str | bool | int | float):
        return None
    with contextlib.suppress(ValueError, OverflowError):
        return {0.0: False, 1.0: True}.get(float(value))
    return _FLAGS.get(str(value).strip().lower())
