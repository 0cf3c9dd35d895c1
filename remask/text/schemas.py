"""Fits a JSON Schema for llguidance. Whatever is valid afterwards was valid before."""

import copy
import re
from collections.abc import Iterator, Mapping
from typing import Any

from remask_client import InvalidRequest

Schema = dict[str, Any]

# Any other format is only a note, in JSON Schema as here.
_FORMATS = ["date-time", "time", "date", "duration"]
_FORMATS += ["email", "hostname", "ipv4", "ipv6", "uuid", "uri"]
_SINGLE = ["items", "additionalItems", "additionalProperties", "contains", "not", "if", "then"]
_SINGLE += ["else", "propertyNames", "prefixItems", "allOf", "anyOf", "oneOf"]
_NAMED = ("properties", "patternProperties", "definitions", "$defs")
_COMBINING = {"allOf", "oneOf", "not", "if"}
_OF_ROOT = ("$id", "$schema", "x-guidance")
_OPEN = {"additionalProperties", "patternProperties", "minProperties"}
_EXACT = 2**53 - 1  # llguidance holds numbers as floats

# One spelling of whitespace, so that keys and punctuation are forced and cost no pass.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def fit_schema(given: Mapping[str, Any]) -> Schema:
    schema = copy.deepcopy(dict(given))
    nodes = list(_nodes(schema))
    for node in nodes:
        if node.get("format") not in _FORMATS:
            node.pop("format", None)
        if node.get("uniqueItems") is False:
            del node["uniqueItems"]
        _fit_integers(node)
    # A model that may invent keys seldom stops. But parts that combine must stay open.
    if not any(map(_combines, nodes)):
        for node in filter(_names_all_its_keys, nodes):
            node["additionalProperties"] = False
    if "type" not in schema and "properties" in schema:
        schema["type"] = "object"
    return schema | {"x-guidance": _OPTIONS}


def moved(given: Mapping[str, Any], pointer: str) -> Schema:
    """A copy whose references still hold when its root is put at `pointer` in another schema."""
    schema = copy.deepcopy({k: v for k, v in given.items() if k not in _OF_ROOT})
    for node in _nodes(schema):
        if re.match("#(/|$)", str(node.get("$ref"))):
            node["$ref"] = f"#{pointer}{node['$ref'][1:]}"
    return schema


def _nodes(node: Any) -> Iterator[Schema]:
    if isinstance(node, list):
        for each in node:
            yield from _nodes(each)
    elif isinstance(node, dict):
        yield node
        yield from _nodes([node.get(key) for key in _SINGLE])
        for key in _NAMED:
            if isinstance(node.get(key), dict):
                yield from _nodes(list(node[key].values()))


def _fit_integers(node: Schema) -> None:
    """A bound beyond `_EXACT` is narrowed to it. A fixed value beyond it would be rounded."""
    for key in ("const", "enum"):
        if _has_inexact(node.get(key)):
            raise InvalidRequest(
                f"a schema's {key} can't have an integer beyond 2^53: use a string"
            )
    for keys, sign in ((("maximum", "exclusiveMaximum"), 1), (("minimum", "exclusiveMinimum"), -1)):
        for key in keys if node.get("type") == "integer" else ():
            if isinstance(node.get(key), int | float) and sign * node[key] > _EXACT:
                node[key] = sign * _EXACT


def _has_inexact(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_inexact, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > _EXACT + 1


def _combines(node: Schema) -> bool:
    refers, has_keys = node.keys() & {"anyOf", "$ref"}, node.keys() & {"properties", "required"}
    return bool(node.keys() & _COMBINING or (refers and has_keys))


def _names_all_its_keys(node: Schema) -> bool:
    named, required = node.get("properties"), node.get("required", [])
    if not (named and isinstance(named, dict) and isinstance(required, list)):
        return False
    return not node.keys() & (_OPEN | {"const", "enum"}) and all(str(k) in named for k in required)
