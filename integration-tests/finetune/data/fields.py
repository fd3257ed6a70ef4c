"""Honour the fields that say what is to be trained on, and stop at those that cannot be honoured.

Trainers and data sets spell these in many ways. So a field is known by the words of its name.
"""

import contextlib
import re
import shlex
from collections.abc import Mapping
from typing import Any, NoReturn

from .cells import flag_of, messages_in
from .files import DataError

_WORDS = {"train", "training", "trainable", "learn", "loss", "weight", "weights", "mask", "masks", "masked"}
# In these names, a true value means that the turn or row is trained on.
_SAY_TRAIN = re.compile(
    r"((do|is|should|compute|calculate|use_for|use_in|has)_)?(train(ing|able)?(_on)?|learn|loss)|include|keep|use"
    r"|((sample|loss|example)_)?weight|loss_scale|((step|train|turn)_)?(loss|train)_mask"
)
_SAY_LEAVE_OUT = re.compile(r"(is_)?(masked|ignored?|skip|excluded?|rejected|bad)(_(loss|training))?|no_loss")
_VERDICTS = re.compile(
    r"(kto_)?(label|tag)|(is_)?(desirable|correct|good|chosen|accepted|preferred)|thumbs_up"
)
_BAD = ("bad", "rejected", "undesirable", "incorrect", "wrong", "negative", "thumbs_down", "-1", "-1.0")
_CHOSEN = re.compile(r"(chosen|preferred)(_(response|output|answer|messages|completion))?")
_MEDIA = re.compile(
    r"((input|decoded)_)?(image|img|picture|photo|screenshot|video|audio|wav|speech|media|attachment|pixel_value)s?"
    r"(_?(url|uri|path|file|filename|name|byte|b64|base64|data|list)s?)?(_?\d+)?"
)
_RATINGS = ("score", "rating", "reward")


def is_trained(fields: Mapping[str, Any], *, is_text: bool = False) -> bool | None:
    """Tell what a row's or a message's fields say of training on it, or None if they say nothing.

    Beside plain text, a label or a picture says what the text is about.
    """
    answers = []
    for given, value in fields.items():
        if value is None or value in ("", [], {}, "[]"):
            continue
        name = _snake_case(given)
        flag = flag_of(value)
        if _MEDIA.fullmatch(name) and not is_text and flag is not False:
            stop(given, "holds media, and only text can be trained on")
        elif name in ("rejected", "bad") and (flag is None or fields.keys() & {"chosen", "good"}):
            continue  # It holds the other reply of a pair.
        elif _SAY_TRAIN.fullmatch(name) or _SAY_LEAVE_OUT.fullmatch(name):
            if flag is not None:
                answers.append(flag == bool(_SAY_TRAIN.fullmatch(name)))
            elif not isinstance(value, str) or len(value) < 10 or value.startswith("["):
                stop(
                    given, f"says what is trained on or how much, but {value!r:.40} is neither true nor false"
                )
        elif _VERDICTS.fullmatch(name) and not is_text:
            answers += _verdict_of(given, value)
        elif name == "reward" and not is_text and (number := _number_of(value)) is not None and number <= 0:
            stop(given, "marks this reply as a bad one")
        elif name == "labels" and (not is_text or "input_ids" in fields):
            stop(given, "may say which tokens or steps are trained on")
        elif not _WORDS.isdisjoint(name.split("_")) and name != "attention_mask":
            is_a_setting = flag is not None or _number_of(value) is not None or not isinstance(value, str)
            if is_a_setting or name == "mask" or value.startswith("["):
                stop(
                    given,
                    f"may say what is trained on or how much, and its value {value!r:.40} cannot be honoured",
                )
    return all(answers) if answers else None


def _verdict_of(name: str, value: Any) -> list[bool]:
    """KTO's data marks a bad reply by False. A number may as well be the index of a class."""
    text = str(value).strip().lower()
    if text in _BAD or (name.lower() in ("label", "tag") and text in ("0", "0.0")):
        stop(name, f"is {value!r}, which may mark this reply as a bad one")
    # As a label, "no" may be the right answer.
    return [False] if flag_of(value) is False and (text == "false" or name.lower() != "label") else []


def check_the_preferences(row: Mapping[str, Any], trained: Any, notes: list[str]) -> None:
    """Stop if a row holds a preferred reply, and `trained` does not end in that."""
    for name, value in row.items():
        if _CHOSEN.fullmatch(_snake_case(name)) and value and flag_of(value) is None:
            if _last_reply(value, name) != _last_reply(trained, name):
                stop(
                    name,
                    "is the preferred reply, and would not be trained on",
                    f"Name it, as in --columns completion={name}",
                )
        elif name.lower() in _RATINGS and _number_of(value) is not None:
            notes.append(f'have a "{name}", and are trained on whatever it is')


def _last_reply(value: Any, name: str) -> Any:
    value = messages_in(value, name) or value
    value = value[-1] if isinstance(value, list) and value else value
    return value.get("content", value.get("value")) if isinstance(value, dict) else value


def stop(name: str, problem: str, remedy: str = "Remove such rows") -> NoReturn:
    raise DataError(
        f'"{name}" {problem}. {remedy}, or pass --ignore {shlex.quote(name)} to train without it.'
    )


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[ -]", "_", name.strip()).lower()


def _number_of(value: Any) -> float | None:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        return float(value)
    return None
