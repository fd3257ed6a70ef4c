"""Read and write the JSON form of a plan, in which blocks refer to policies by name."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from .._blocks.block import Measured
from .._common.atomic_write import write_atomically
from .._policy import LEVELS, Policy
from .._rules import Rule
from .groups import RowGroups

FORMAT = "leantrain-sac-plan"
VERSION = 4  # Version 3 lacks only `row_groups`, version 2 also `chunk_bytes`, and version 1 also `tiles`.
_FEWEST_CHUNK_BYTES = 1024
MOST_BYTES = 16 * 2**20
FIGURES = ("budget", "predicted_peak", "measured_peak", "chunk_bytes")

_TOP = {"format": str, "version": int, "policies": dict, "blocks": list, "row_groups": list, "notes": object}
_TOP |= dict.fromkeys(FIGURES, int)
_GROUPS = {"class_name": str, "block": int, "rows": int, "sums_in_fp32": bool}
_BLOCK = {"policy": str, "class_name": str, "added_seconds": float} | dict.fromkeys(
    ("parameters", "input_elements", "kept_bytes"), int
)
_POLICY = (
    dict.fromkeys(LEVELS, list)
    | {"default": str, "tiles": int}
    | dict.fromkeys(("strict", "recompute_output", "offload"), bool)
)
_RULE = {"op": object, "module": str, "occurrence": object}
_Measures = tuple[Measured | None, ...]


def policy_names(policies: list[Policy | None]) -> dict[Policy, str]:
    return {policy: f"p{index}" for index, policy in enumerate(dict.fromkeys(filter(None, policies)), 1)}


def write(
    path: str | os.PathLike[str], blocks: list[dict[str, Any]], figures: dict[str, Any], measured: _Measures
) -> None:
    names = policy_names([block["policy"] for block in blocks])
    groups = [each._asdict() for each in figures["row_groups"]]
    document = {
        "format": FORMAT,
        # A plan that does not need the newest version stays readable for earlier releases.
        "version": VERSION if groups else 2 if figures["chunk_bytes"] is None else 3,
        **{name: figures[name] for name in FIGURES if figures[name] is not None or name != "chunk_bytes"},
        **({"row_groups": groups} if groups else {}),
        "policies": {name: _policy_to_json(policy) for policy, name in names.items()},
        "blocks": [block | {"policy": names.get(block["policy"])} for block in blocks],
    }
    if any(measured):
        document["notes"] = {"measured": [_measured_to_json(each) for each in measured]}
    write_atomically(path, (json.dumps(document, indent=2) + "\n").encode())


def read(path: str | os.PathLike[str]) -> tuple[list[dict[str, Any]], dict[str, Any], _Measures]:
    with Path(path).open("rb") as file:
        content = file.read(MOST_BYTES + 1)
    try:
        if len(content) > MOST_BYTES:
            raise ValueError(f"It is larger than {MOST_BYTES >> 20} MiB.")
        return _parse(json.loads(content, object_pairs_hook=_without_repeats))
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(
            f"{path} is not a usable plan. {str(error).rstrip('.')}. Correct it, or plan again."
        ) from None


def _parse(document: object) -> tuple[list[dict[str, Any]], dict[str, Any], _Measures]:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'It lacks "format": "{FORMAT}".')
    if document.get("version") not in range(1, VERSION + 1):
        raise ValueError(
            f"Its version is {document.get('version')!r}, and this release reads up to version {VERSION}."
        )
    top = _fields(document, _TOP, "the plan")
    policies = {name: _policy_from_json(name, fields) for name, fields in top.get("policies", {}).items()}
    blocks = [_fields(block, _BLOCK, f"block {index}") for index, block in enumerate(top.get("blocks", []))]
    if top.get("chunk_bytes", _FEWEST_CHUNK_BYTES) < _FEWEST_CHUNK_BYTES:
        raise ValueError(f'"chunk_bytes" must be at least {_FEWEST_CHUNK_BYTES}.')
    if not blocks:
        raise ValueError('It has no "blocks".')
    for index, block in enumerate(blocks):
        if "policy" in block and block["policy"] not in policies:
            raise ValueError(
                f'Block {index} names the policy {block["policy"]!r}, which is not in "policies".'
            )
        block["policy"] = policies.get(block.get("policy"))
    groups = tuple(_groups_from_json(each, len(blocks)) for each in top.get("row_groups", []))
    figures = {name: top.get(name) for name in FIGURES} | {"row_groups": groups}
    return blocks, figures, _measured_in(top.get("notes"), len(blocks))


def _groups_from_json(document: object, blocks: int) -> RowGroups:
    fields = _fields(document, _GROUPS, 'an entry of "row_groups"')
    if "class_name" not in fields or fields.get("block") not in range(blocks) or fields.get("rows", 0) < 1:
        raise ValueError(
            f'An entry of "row_groups" needs a "class_name", a "block" from 0 to {blocks - 1}, '
            'and "rows" from 1.'
        )
    return RowGroups(**fields)


def _measured_to_json(measured: Measured | None) -> dict[str, Any] | None:
    return measured and measured._asdict() | {"input_shapes": sorted(measured.input_shapes)}


def _measured_in(notes: Any, blocks: int) -> _Measures:
    """Return what `write` has put in the notes. They are free, so anything else there is no error."""
    try:
        entries = [each and (each["input_shapes"], each["found_gradients"]) for each in notes["measured"]]
        measured = tuple(
            Measured(frozenset(tuple(map(int, shape)) for shape in each[0]), bool(each[1]))
            if each and each[0]
            else None
            for each in entries
        )
    except (TypeError, KeyError, ValueError, OverflowError):
        return ()
    return measured if len(measured) == blocks else ()


def _policy_to_json(policy: Policy) -> dict[str, Any]:
    if any(rule.where is not None for _, rule in policy.rules()):
        raise ValueError("A predicate cannot be saved. Select by op, module and occurrence instead.")
    changed = {f.name: v for f in dataclasses.fields(policy) if (v := getattr(policy, f.name)) != f.default}
    return {
        name: list(map(_rule_to_json, value)) if name in LEVELS else value for name, value in changed.items()
    }


def _rule_to_json(rule: Rule) -> dict[str, Any]:
    fields = {"op": rule.op, "module": rule.module, "occurrence": rule.occurrence}
    given = {name: value for name, value in fields.items() if value not in (None, ())}
    return {name: v[0] if isinstance(v, tuple) and len(v) == 1 else v for name, v in given.items()}


def _policy_from_json(name: str, document: Any) -> Policy:
    fields = _fields(document, _POLICY, f"policy {name!r}")
    for level in fields.keys() & set(LEVELS):
        fields[level] = [
            Rule(rule)
            if isinstance(rule, str)
            else Rule(**_fields(rule, _RULE, f"a rule of policy {name!r}"))
            for rule in fields[level]
        ]
    return Policy(**fields)


def _fields(document: object, kinds: dict[str, Any], place: str) -> dict[str, Any]:
    """Check the fields of a JSON object against their types, and return those that are not null."""
    if not isinstance(document, dict):
        raise ValueError(f"Expected an object for {place}, got {document!r:.40}.")
    fields = {}
    for name, value in document.items():
        if name not in kinds:
            raise ValueError(f"{name!r} in {place} is not one of {', '.join(kinds)}.")
        if type(value) in (int, float) and kinds[name] in (int, float) and abs(value) < 2**63:
            value = kinds[name](value) if kinds[name](value) == value else value
        if value is not None and kinds[name] not in (object, type(value)):
            raise ValueError(
                f"{name!r} in {place} must be of type {kinds[name].__name__}, got {value!r:.40}."
            )
        if value is not None:
            fields[name] = value
    return fields


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"{name!r} appears twice in one object.")
        fields[name] = value
    return fields
