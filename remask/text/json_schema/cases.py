"""Splits a JSON Schema into cases of one type each, for syntaxes that llguidance doesn't know."""

from typing import Any

from remask.text.json_schema.schemas import Schema, resolve
from remask_client import InvalidRequest

_TYPES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
    type(None): "null",
}
_ANY_TYPE = [name for name in _TYPES.values() if name != "integer"]
_NOTES = {"title", "description", "default", "examples", "$defs", "definitions", "x-guidance"}
_MOST_STEPS = 4096


def type_of(value: Any) -> str:
    return _TYPES[type(value)]


def cases_of(schema: Schema | bool, root: Schema) -> list[Schema]:
    """Split a schema into cases, each with one `type` and no top-level `$ref` or combinator.

    `oneOf` is read as `anyOf`: llguidance has refused one whose branches overlap.
    """
    cases: list[Schema] = []
    pending = [_merged({}, schema)]
    for _ in range(_MOST_STEPS):
        if not pending:
            return cases
        node = pending.pop(0)
        if node is None:
            continue
        if "$ref" in node:
            target = resolve(node.pop("$ref"), root)
            pending.append(_merged(node, target))
        elif "allOf" in node:
            first, *more = node.pop("allOf") or [True]
            merged = _merged(node, first)
            if merged is not None and more:
                merged["allOf"] = [*merged.get("allOf", ()), *more]
            pending.append(merged)
        elif key := next((key for key in ("anyOf", "oneOf") if key in node), None):
            branches = node.pop(key)
            pending += [_merged(node, branch) for branch in branches]
        else:
            cases += _by_type(node)
    raise InvalidRequest("its $ref, allOf and anyOf go round in a circle, or have too many cases")


def _by_type(node: Schema) -> list[Schema]:
    types = _listed(node.get("type") or ("object" if "properties" in node else _ANY_TYPE))
    if not node.keys() & {"const", "enum"}:
        return [node | {"type": name} for name in types]
    values = [node["const"]] if "const" in node else node["enum"]
    if "type" in node:
        values = [value for value in values if _admits(types, type_of(value))]
    return [{"type": type_of(value), "const": value} for value in values]


def _merged(node: Schema, other: Schema | bool) -> Schema | None:
    """The intersection of two schemas, or None if nothing can match it."""
    if isinstance(other, bool):
        return dict(node) if other else None
    merged = dict(node)
    for key, value in other.items():
        if key in _NOTES:
            continue
        if merged.setdefault(key, value) == value:
            continue
        if key == "required":
            merged[key] = [*merged[key], *value]
        elif key == "properties":
            both = {k: {"allOf": [merged[key][k], v]} for k, v in value.items() if k in merged[key]}
            merged[key] = merged[key] | value | both
        elif key == "type":
            ours, theirs = _listed(merged[key]), _listed(value)
            either = dict.fromkeys([*ours, *theirs])
            merged[key] = [name for name in either if _admits(ours, name) and _admits(theirs, name)]
            if not merged[key]:
                return None
        else:
            raise InvalidRequest(f"it combines two values of {key}")
    return merged


def _admits(types: list[str], name: str) -> bool:
    return name in types or (name == "integer" and "number" in types)


def _listed(types: str | list[str]) -> list[str]:
    return [types] if isinstance(types, str) else types
